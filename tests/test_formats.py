import pytest

from pvlight import InputError
from pvlight.formats import Format

THIRD = Format(
    "diary",
    (
        lambda content: content | {"steps": [*content["steps"], "1 to 2"]},
        lambda content: content | {"steps": [*content["steps"], "2 to 3"]},
    ),
)


@pytest.mark.parametrize(("number", "steps"), [(1, ["1 to 2", "2 to 3"]), (2, ["2 to 3"]), (3, [])])
def test_the_migrations_from_the_stored_number_on_run_in_order(number, steps):
    stored = {"format": number, "steps": []}
    assert THIRD.migrate(stored) == {"format": 3, "steps": steps}
    assert stored == {"format": number, "steps": []}


def test_each_migration_raises_the_number_that_is_written():
    assert Format("diary").stamp({"a": 1}) == {"format": 1, "a": 1}
    assert THIRD.stamp({"a": 1}) == {"format": 3, "a": 1}


@pytest.mark.parametrize("number", [4, 0, 1.5, "1", None])
def test_a_later_or_unknown_number_is_refused(number):
    with pytest.raises(InputError, match=rf"diary has format {number!r}.* 3\. Upgrade"):
        THIRD.migrate({"format": number, "steps": []})
