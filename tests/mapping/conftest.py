import pytest


@pytest.fixture
def notes(caplog):
    """`caplog`, set to record pvlight's notes."""
    caplog.set_level("INFO", "pvlight")
    return caplog
