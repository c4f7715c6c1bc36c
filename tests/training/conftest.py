import pytest

from tests.helpers import save_tiles


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    """The smallest data set that trains."""
    return save_tiles(tmp_path_factory.mktemp("tiles"))


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing a validation's charts takes longer than the steps of a tiny network."""
    monkeypatch.setattr("pvlight.callback.callback.evaluation_charts", lambda *_: {})
