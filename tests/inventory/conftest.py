import pytest

from pvlight.inventory.report import Drawing
from tests.inventory import street


@pytest.fixture
def undrawn(monkeypatch):
    """Maps are written without their overlay and report, which take most of a small map's time."""
    monkeypatch.setattr("pvlight.inventory.pvmap.draw_map", lambda *_, **__: Drawing(None, None))


@pytest.fixture(scope="session")
def street_files(tmp_path_factory):
    """The folder of all inputs of the street. Tests copy what they change."""
    return street.save_inputs(tmp_path_factory.mktemp("inputs") / "street")
