"""The files of the first release keep working.

Commit a4046d2 wrote everything in ``format-1/``, with a tiny U-Net trained on synthetic roofs.
Never write those files again: a later format gets a folder of its own.
"""

import io
import json
import shutil
from pathlib import Path

import ezdxf
import geopandas
import numpy as np
import pytest
import rasterio
import shapely
import torch
from PIL import Image

import pvlight
from pvlight import CalibrationCallback, load_calibration
from pvlight.data.dataset import DataSet, load_splits
from tests.callback.toy import Toy, loader, trainer
from tests.helpers import TINY_NETWORK, read_arrays, read_json

FILES = Path(__file__).with_name("format-1")
TRAINING = [*TINY_NETWORK, "data.gsd=0.2", "data.group_pattern='^([^-]+)-'", "precision=32", "device=cpu"]
# These came from the calibration alone. A stored map keeps them, and a new one has them after `estimate`.
FROM_THE_CALIBRATION = {"kwp_expected", "kwp_interval", "no_interval_because"}


def test_the_checkpoint_maps_to_the_stored_arrays(command_line, tmp_path):
    flags = ["--precision", 32, "--zones", FILES / "zones.geojson", "--zone-field", "name", "--probabilities"]
    flags += ["--tilt", 0, "--module-wp", 400]  # These are the upgrade step.
    command_line("vectorize", FILES / "scene.tif", tmp_path, "--checkpoint", FILES / "run/best.ckpt", *flags)
    now, then = (geopandas.read_file(folder / "arrays.geojson") for folder in (tmp_path, FILES / "map"))
    assert len(now) == len(then) == 5
    assert now.hausdorff_distance(then).max() < 0.002
    assert now.zone.tolist() == then.zone.tolist()
    for name in then.columns.drop(["zone", "geometry"]):
        assert now[name].tolist() == pytest.approx(then[name].tolist(), rel=1e-3, abs=0.011), name
    summary, released = read_json(tmp_path / "summary.json"), read_json(FILES / "map/summary.json")
    for key in released.keys() - {"format", "files", "dxf_crs", "note", "area_m2", *FROM_THE_CALIBRATION}:
        assert summary[key] == released[key], key
    assert summary["area_m2"] == pytest.approx(released["area_m2"], rel=1e-3)
    with (
        rasterio.open(tmp_path / "probabilities.tif") as a,
        rasterio.open(FILES / "map/probabilities.tif") as b,
    ):
        assert np.allclose(a.read(), b.read(), atol=1e-4)


@pytest.mark.filterwarnings("error::pvlight.PvlightWarning")
@pytest.mark.parametrize("kept", ["gpkg", "geojson", "csv"])
def test_the_map_opens_whole_from_each_file_of_arrays(tmp_path, kept):
    folder = shutil.copytree(FILES / "map", tmp_path / "map", ignore=shutil.ignore_patterns("arrays.*"))
    shutil.copy(FILES / f"map/arrays.{kept}", folder)
    pv_map, (outlines, fields) = pvlight.read_map(folder), read_arrays(FILES / "map")
    assert pv_map.arrays.crs == "EPSG:25832"
    assert shapely.equals_exact(pv_map.arrays.geometry.to_numpy(), outlines, 1e-9).all()
    assert pv_map.arrays[list(fields[0])].to_dict("records") == fields
    assert pv_map.arrays.modules.dtype == pv_map.arrays.id.dtype == np.int64
    released = read_json(folder / "summary.json")
    assert pv_map.summary.items() >= (released | {"format": pv_map.summary["format"]}).items()
    zones = {
        "zone": ["007", "=Süd"],
        "arrays": [3, 2],
        "area_m2": [78.541, 45.452],
        "modules": [41, 23],
        "kwp": [16.4, 9.2],
        "mapped_share": [1, 1],
        "kwp_expected": [16.22, 9.38],
        "kwp_interval": ["[14.99, 17.53]", "[8.48, 10.37]"],
        "kwp_low": [14.99, 8.48],
        "kwp_high": [17.53, 10.37],
    }
    assert pv_map.zones[list(zones)].to_dict("list") == zones
    assert Image.open(io.BytesIO(pv_map.overlay)).tobytes() == Image.open(FILES / "map/overlay.png").tobytes()
    assert pv_map.probabilities.read_bytes() == (FILES / "map/probabilities.tif").read_bytes()


def test_the_drawing_opens_and_is_drawn_again_from_the_map(tmp_path):
    pv_map = pvlight.read_map(FILES / "map")
    pv_map.write(tmp_path, ["dxf"])
    then, now = (ezdxf.readfile(folder / "arrays.dxf").modelspace() for folder in (FILES / "map", tmp_path))
    for drawing in (then, now):
        outlines = [shapely.Polygon(line.get_points("xy")) for line in drawing.query("LWPOLYLINE")]
        assert shapely.hausdorff_distance(outlines, pv_map.arrays.geometry.to_numpy()).max() < 1e-3
    assert [text.dxf.text for text in now.query("TEXT")] == [text.dxf.text for text in then.query("TEXT")]


def test_the_training_resumes(command_line, roofs, tmp_path):
    shutil.copytree(FILES / "run", tmp_path / "run")
    before = torch.load(tmp_path / "run/last.ckpt")
    steps = f"trainer.max_steps={before['global_step'] + 2}"
    command_line("train", roofs, tmp_path / "run", "--resume", "--tta", "none", *TRAINING, steps)
    after = torch.load(tmp_path / "run/last.ckpt")
    assert after["global_step"] == before["global_step"] + 2
    assert after["optimizer_states"][0]["state"][0]["step"] == after["global_step"]
    assert load_calibration(tmp_path / "run/best.ckpt").temperature < 0.6  # Untrained weights give over 1.


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_callbacks_run_resumes_with_its_record(tmp_path):
    resumed = trainer(tmp_path, CalibrationCallback())
    resumed.fit(Toy(), loader(), loader(), ckpt_path=FILES / "callback.ckpt")
    resumed.save_checkpoint(tmp_path / "a.ckpt")
    assert load_calibration(tmp_path / "a.ckpt") == load_calibration(FILES / "callback.ckpt")


def test_the_data_set_of_tile_opens():
    rows = [json.loads(line) for line in (FILES / "tiles/manifest.jsonl").read_text().splitlines()]
    splits = load_splits(DataSet(FILES / "tiles"), ["train", "val", "test"])
    opened = {(tile.image.name, split, tile.group) for split, tiles in splits.items() for tile in tiles}
    assert opened == {(Path(row["image"]).name, row["split"], row["spatial_group"]) for row in rows}
