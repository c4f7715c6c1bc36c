import pytest


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    """The bootstrap takes most of a small audit's time."""
    monkeypatch.setattr("pvlight.audit.statistics.RESAMPLES", 200)
