import pytest

from pvlight.inventory.report import Drawing


@pytest.fixture
def undrawn(monkeypatch):
    """Maps are written without their overlay and report, which take most of a small map's time."""
    monkeypatch.setattr("pvlight.inventory.pvmap.draw_map", lambda *_, **__: Drawing(None, None))
