import pytest

from tests.helpers import save_tiles


@pytest.fixture(scope="session")
def tiles(tmp_path_factory):
    """The smallest data set that trains."""
    return save_tiles(tmp_path_factory.mktemp("tiles"))
