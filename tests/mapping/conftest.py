import pytest

from tests.inventory.conftest import undrawn  # noqa: F401


@pytest.fixture
def notes(caplog):
    """`caplog`, set to record pvlight's notes."""
    caplog.set_level("INFO", "pvlight")
    return caplog
