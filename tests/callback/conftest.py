import warnings

import pytest

from pvlight import PvlightWarning


@pytest.fixture
def no_warnings():
    """Makes any warning of pvlight's fail the test, even one that the callback would catch as an error."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    assert [str(one.message) for one in caught if one.category is PvlightWarning] == []
