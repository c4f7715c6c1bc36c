import pytest

from pvlight.errors import PvlightWarning, issued_warnings, library_call, warn


@library_call()
def call(*messages, inner=None):
    for message in messages:
        warn(message)
    return (call(*inner) if inner else None), issued_warnings()


def test_a_call_keeps_its_own_warnings_and_those_of_calls_inside_it_and_says_each_once():
    with pytest.warns(PvlightWarning) as caught:
        (_, inner), outer = call("a", "b", "a", inner=["b", "c"])
    assert (inner, outer) == (["b", "c"], ["a", "b", "c"])
    assert [str(one.message) for one in caught] == outer
    assert call() == (None, [])
