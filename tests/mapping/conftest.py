import pytest

from pvlight.geo.locations import PAUSES_S
from tests.inventory.conftest import undrawn  # noqa: F401


@pytest.fixture
def notes(caplog):
    """`caplog`, set to record pvlight's notes."""
    caplog.set_level("INFO", "pvlight")
    return caplog


@pytest.fixture
def impatient(monkeypatch):
    """A server that fails is asked again as often as ever, but at once."""
    monkeypatch.setattr("pvlight.geo.sheets.PAUSES_S", [0] * len(PAUSES_S))
    monkeypatch.setattr("pvlight.geo.sheets._down_until", {})
