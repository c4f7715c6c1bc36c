"""Sheets on a web server that fails, or that does not say when they change."""

import logging
import traceback

import numpy as np
import pytest

from pvlight import InputError, vectorize
from pvlight.geo.raster import forget_cached
from pvlight.mapping.store import Store
from tests.geo.range_server import range_server, set_faults
from tests.helpers import box_mask, read_json, save_raster

pytestmark = pytest.mark.usefixtures("undrawn", "impatient")
# Four arrays of 32 m², each in two blocks of its own.
MASK = np.tile(box_mask((256, 256)), (4, 1)).astype(np.float32)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with range_server(folder) as address:
        yield folder, address


@pytest.fixture
def job(served, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    set_faults(served[0])
    save_raster(served[0] / "a.tif", MASK)
    url = served[1].replace("//", "//me:SECRET@") + "/a.tif?sig=SECRET/SECRET"
    return {"image": url, "mask": True, "block_size": 128, "out": tmp_path}


def after_blocks(monkeypatch, count, action):
    save, saved = Store.save, []

    def save_and_act(self, result):
        saved.append(save(self, result))
        if len(saved) == count:
            action()

    monkeypatch.setattr(Store, "save", save_and_act)


def start_outage(job, folder, requests):
    forget_cached(job["image"])  # GDAL would keep all of so small a file.
    set_faults(folder, failures=requests)


def ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize("server", [{"head": False}, {"etag": False}, {"head": False, "etag": False}])
def test_only_blocks_with_the_same_pixels_are_reused(job, served, notes, monkeypatch, server):
    set_faults(served[0], **server)
    after_blocks(monkeypatch, 12, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        vectorize(**job)
    save_raster(served[0] / "a.tif", np.where(np.arange(1024)[:, None] < 256, np.float32(0), MASK))
    assert vectorize(**job).summary["arrays"] == 3
    assert "Resuming: 11 of 16" in notes.text


def test_a_short_outage_is_waited_out(job, served, monkeypatch):
    after_blocks(monkeypatch, 2, lambda: start_outage(job, served[0], 4))
    assert vectorize(**job).summary["area_m2"] == pytest.approx(128, abs=0.1)
    assert read_json(served[0] / "faults.json")["failures"] == 0


def test_a_long_outage_loses_no_block_and_shows_no_secret(job, served, caplog, capfd, monkeypatch):
    caplog.set_level(logging.DEBUG)
    after_blocks(monkeypatch, 2, lambda: start_outage(job, served[0], 10**6))
    with pytest.raises(InputError, match=r"a\.tif cannot be read.*same command") as stop:
        vectorize(**job)
    said = [*traceback.format_exception(stop.value, limit=0), caplog.text, *capfd.readouterr()]
    assert "SECRET" not in "".join(said)
    (work,) = job["out"].rglob("*.sqlite")
    assert b"SECRET" not in work.read_bytes()
    set_faults(served[0])
    assert vectorize(**job).summary["area_m2"] == pytest.approx(128, abs=0.1)
    assert "Resuming" in caplog.text
    assert not [file for file in job["out"].rglob("*.*") if file.is_file() and b"SECRET" in file.read_bytes()]
