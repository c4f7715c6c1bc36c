"""Large inputs, files that change, and other systems."""

import csv
import os
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import psutil
import pytest
import rasterio
import shapely
from distributed import Client, LocalCluster, Nanny
from rasterio import Affine

from pvlight import InputError, PvlightWarning, read_map, vectorize
from pvlight.mapping.store import Store
from pvlight.outlines.straightening import straighten
from tests.helpers import UTM, blobs, box_mask, read_json, save_raster, save_sheets

pytestmark = [pytest.mark.filterwarnings("error::pvlight.PvlightWarning"), pytest.mark.usefixtures("undrawn")]


@pytest.fixture
def image(tmp_path):
    return save_raster(tmp_path / "a.tif", box_mask())


def command(*arguments):
    return [sys.executable, "-m", "pvlight", "vectorize", *map(str, arguments), "--mask"]


@pytest.mark.parametrize("name", ["0_0.tif", "1_1.tif"])
@pytest.mark.parametrize("shape", [(64, 80), (5, 5)])
def test_a_sheet_that_is_replaced_during_a_run_is_unreadable(
    command_line, tmp_path, monkeypatch, name, shape
):
    sheets, save = save_sheets(tmp_path / "sheets", box_mask((128, 160))), Store.save

    def replace_and_save(self, result):
        if not len(self):
            save_raster(tmp_path / name, np.ones(shape, np.uint8)).replace(sheets / name)
        save(self, result)

    monkeypatch.setattr(Store, "save", replace_and_save)
    with pytest.raises(SystemExit, match=r"^3$"):
        command_line("vectorize", sheets, tmp_path / "out", "--mask", "--block-size", 32)
    summary = read_json(tmp_path / "out/summary.json")
    assert (summary["complete"], summary["unreadable"]) == (False, [name])
    assert summary["area_m2"] <= 32


@pytest.mark.parametrize("block_size", [16, 2560])
def test_pinholes_are_filled_in_any_block(tmp_path, block_size):
    mask = box_mask((144, 144), (10, 110), (10, 110))
    mask[15:105:4, 15:60:4] = 0
    mask[30:50, 70:90], mask[62:68, 78:84], mask[64, 80] = 0, 0, 1
    image = save_raster(tmp_path / "a.tif", mask)
    options = {"mask": True, "block_size": block_size, "min_area_m2": 0, "outline": "traced"}
    (array,) = vectorize(image, **options).arrays.geometry
    assert (len(array.interiors), array.area) == (1, pytest.approx(100 - 4, abs=0.01))
    array, _ = vectorize(image, min_hole_m2=0, **options).arrays.geometry
    assert len(array.interiors) == 23 * 12 + 2


def test_straightening_takes_little_memory_for_each_point():
    outline = shapely.box(0, 0, 50_000, 40)
    tracemalloc.start()
    straight = straighten(outline, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert straight.hausdorff_distance(outline) < 0.1
    assert peak < 150 * 2 * outline.length


def test_an_area_of_many_footprints_cuts_each_array(tmp_path):
    y, x = np.indices((400, 400)) % 40
    image = save_raster(tmp_path / "a.tif", np.uint8((y >= 10) & (y < 30) & (x >= 10) & (x < 30)))
    left, top = UTM * np.mgrid[0:400:40, 0:400:40].reshape(2, -1)
    aoi = shapely.multipolygons(shapely.box(left + 2, top - 3.5, left + 3.5, top - 0.5))
    areas = vectorize(image, mask=True, aoi=aoi, block_size=128).arrays["area_m2"]
    assert areas.tolist() == pytest.approx([2] * 100, abs=0.01)


def test_gaps_between_villages_take_no_room(tmp_path):
    far = UTM * Affine.translation(40_000, 40_000)
    sheets = [save_raster(tmp_path / f"{i}.tif", box_mask(), place) for i, place in enumerate([UTM, far])]
    path = vectorize(sheets, mask=True, probabilities=True, out=tmp_path / "out").probabilities
    assert path.stat().st_size < 200_000
    with rasterio.open(path) as raster:
        assert np.array_equal(raster.read(1, window=((40_000, 40_120), (40_000, 40_160))), box_mask())
        assert np.isnan(raster.read(1, window=((9_000, 9_010), (0, 10)))).all()


def test_an_edited_file_is_kept_under_another_name(image, tmp_path):
    options = {"mask": True, "out": (out := tmp_path / "out"), "formats": ["gpkg", "csv"]}
    vectorize(image, **options)
    arrays = vectorize(image, tilt_deg=30, **options).arrays
    for number in (1, 2):
        arrays.assign(checked=number).to_file(out / "arrays.gpkg")
        edited = (out / "arrays.gpkg").read_bytes()
        with pytest.warns(PvlightWarning, match=f"kept: arrays.gpkg as arrays.edited-{number}.gpkg"):
            vectorize(image, **options)
        assert (out / f"arrays.edited-{number}.gpkg").read_bytes() == edited
    assert len(list(out.glob("*edited*"))) == 2
    assert "checked" not in read_map(out).arrays


def test_too_many_arrays_are_refused_before_they_are_outlined(tmp_path, monkeypatch):
    dots = np.uint8(np.indices((400, 400)).prod(axis=0) % 2)
    image = save_raster(tmp_path / "a.tif", dots)
    monkeypatch.setattr("pvlight.mapping.pipeline.MAX_ARRAYS", 39_000)
    assert vectorize(image, mask=True, block_size=256).arrays.empty  # Under --min-area, they do not count.
    monkeypatch.delattr("pvlight.outlines.outliner.trace")
    for block_size in (100, 2560):
        with pytest.raises(InputError, match=r"over 39,000 arrays.*--min-area"):
            vectorize(image, mask=True, min_area_m2=0, block_size=block_size)


def test_the_csv_file_suits_a_spreadsheet_and_loses_nothing(tmp_path):
    y, x = np.indices((900, 900))
    mask = np.uint8(abs(np.hypot(y - 450, x - 450) - 400) < 10) + box_mask((900, 900), (400, 440), (400, 480))
    pv_map = vectorize(save_raster(tmp_path / "a.tif", mask), mask=True, outline="traced")
    with pytest.warns(PvlightWarning, match=r"1 outline.*too long"):
        pv_map.write(tmp_path / "out", "csv")
    with (tmp_path / "out/arrays.csv").open(newline="") as file:
        ring, box = csv.DictReader(file)
    assert max(map(len, ring.values())) <= 32_767
    inside = pv_map.arrays.to_crs(4326).geometry[1]
    assert shapely.contains_xy(inside, float(box["longitude"]), float(box["latitude"]))
    assert read_map(tmp_path / "out").arrays.geom_equals_exact(pv_map.arrays, 0).all()


def test_a_log_file_in_a_windows_encoding_gets_no_error_and_no_flood(tmp_path):
    image = save_raster(tmp_path / "a.tif", blobs())
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TQDM")}
    arguments = command(image, tmp_path / "Łódź", "--block-size", 32)
    done = subprocess.run(arguments, env=environment | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert done.returncode == 0
    assert b"summary.json" in done.stdout
    assert done.stderr.count(b"Mapping") == 2


@pytest.mark.skipif(sys.platform == "win32", reason="it has no process groups")
def test_ctrl_c_while_workers_start_is_one_line(image, tmp_path):
    arguments = command(image, tmp_path / "out", "--workers", 1)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        signal.signal(signal.SIGINT, handler)
        while len(psutil.Process(process.pid).children()) < 2:  # The resource tracker and the worker.
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT)
        printed = process.stderr.read()
    assert process.returncode == 130
    assert "Interrupted" in printed
    assert "Traceback" not in printed


def test_a_misconfigured_worker_that_joins_late_is_left_out(tmp_path, monkeypatch):
    sheets, save, late = save_sheets(tmp_path / "sheets", blobs()), Store.save, []
    here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **here) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):

        async def start_without_pvlight():
            preload = "import sys; sys.modules['pvlight'] = None"
            return await Nanny(cluster.scheduler_address, nthreads=1, preload=[preload], **here)

        def add_worker_and_save(self, result):
            if not late:
                late.append(client.sync(start_without_pvlight))
            save(self, result)

        expected = vectorize(sheets, mask=True).summary
        monkeypatch.setattr(Store, "save", add_worker_and_save)
        with pytest.warns(PvlightWarning, match=r"is not used\. It needs pvlight"):
            found = vectorize(sheets, mask=True, block_size=32, scheduler=cluster.scheduler_address).summary
        client.sync(late[0].close)
    assert found | {"warnings": []} == expected
    assert "is not used" in found["warnings"][0]
