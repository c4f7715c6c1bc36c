"""Stored checkpoints and ONNX files open with their records, and give the figures that they gave."""

import json
import shutil
from pathlib import Path

import geopandas
import numpy as np
import onnxruntime
import pytest
import rasterio
import torch

import pvlight
from tests.helpers import RELEASED, TINY_ONNX, flattened, read_json

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")

FOLDER = Path(__file__).parent
SECOND = FOLDER / "release-2"
# The audit no longer has an interval on the capacity, and fits the existence probabilities in another way.
CHANGED = ("arrays.",)
KEPT = ("arrays.kwp_error",)


def assert_opens_whole(path, records):
    """The fit to arrays is left out here. The maps' existence probabilities show that it is read."""
    assert records
    for stored in records:
        loaded = flattened(pvlight.load_calibration(path, stored["tta"]).to_dict())
        kept = {key: value for key, value in stored.items() if key not in ("format", "arrays")}
        assert loaded.items() >= flattened(kept).items()


def stored_figures(path):
    figures = flattened(read_json(path))
    return {key: value for key, value in figures.items() if key in KEPT or not key.startswith(CHANGED)}


@pytest.mark.parametrize("path", sorted(FOLDER.rglob("*.ckpt")), ids=lambda path: "/".join(path.parts[-3:]))
def test_every_record_of_a_checkpoint_opens_whole(path):
    assert_opens_whole(path, list(torch.load(path)["pvlight_calibration"]["records"].values()))


@pytest.mark.parametrize("path", [TINY_ONNX, SECOND / "onnx/int8.onnx"], ids=["float32", "int8"])
def test_every_record_of_an_onnx_file_opens_whole(path):
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert_opens_whole(path, json.loads(metadata["pvlight"])["records"])


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_a_record_of_several_classes_gives_its_stored_probabilities(task):
    stored = read_json(SECOND / "callback/applied.json")[task]
    record, logits = (
        pvlight.load_calibration(SECOND / f"callback/{task}.ckpt"),
        torch.tensor(stored["logits"]),
    )
    assert np.allclose(record.probabilities(logits), stored["probabilities"], atol=1e-6)
    assert record.mask(logits).tolist() == stored["mask"]


def test_the_int8_model_maps_to_its_stored_arrays():
    now = pvlight.vectorize(RELEASED / "scene.tif", SECOND / "onnx/int8.onnx", tta="none").arrays
    then = geopandas.read_file(SECOND / "onnx/map/arrays.geojson")
    # Integer kernels differ a little between CPUs.
    assert now["area_m2"].tolist() == pytest.approx(then["area_m2"].tolist(), rel=0.02)


def test_the_file_for_other_programs_gives_its_checkpoints_probabilities_and_says_what_it_is():
    with (
        rasterio.open(RELEASED / "scene.tif") as scene,
        rasterio.open(RELEASED / "map/probabilities.tif") as pv,
    ):
        row, column = np.argwhere(pv.read(1)[32:-32, 32:-32] > 0.9)[0]
        rgb = scene.read()[:, row : row + 64, column : column + 64]
    path = SECOND / "onnx/probabilities.onnx"
    (given,) = onnxruntime.InferenceSession(path).run(None, {"images": rgb[None] / np.float32(255)})
    model = pvlight.load_model(SECOND / "calibration/calibrated.ckpt", tta="none", precision=32)
    assert given.max() > 0.9
    assert np.allclose(given[0, 0], model.probabilities(rgb), atol=1e-3)
    with pytest.raises(pvlight.InputError, match="--probabilities"):
        pvlight.load_model(path)


@pytest.mark.parametrize(
    ("release", "checkpoint"), [("format-1", "run/best.ckpt"), ("release-2", "calibration/calibrated.ckpt")]
)
def test_a_checkpoint_evaluates_to_its_stored_figures(data, release, checkpoint):
    now = flattened(pvlight.evaluate(data, FOLDER / release / checkpoint, precision=32).summary)
    then = stored_figures(FOLDER / release / "evaluation/evaluation.json")
    assert now.keys() >= then.keys()
    for key, value in then.items():
        if isinstance(value, float) and not key.endswith("mce"):
            assert now[key] == pytest.approx(value, abs=2e-3), key


def test_calibrating_again_gives_the_stored_fields_and_fit(data):
    audit = pvlight.calibrate(data, RELEASED / "run/best.ckpt", tta="none", method="isotonic", precision=32)
    now, then = flattened(audit.summary), stored_figures(SECOND / "calibration/calibration.json")
    assert now.keys() >= then.keys()
    for key in ("methods.temperature.temperature", "methods.platt.a", "threshold.iou", *KEPT):
        assert now[key] == pytest.approx(then[key], abs=2e-3), key


def test_a_fine_tuning_resumes(roofs, tmp_path):
    run = shutil.copytree(SECOND / "run", tmp_path / "run")
    steps = torch.load(run / "last.ckpt")["global_step"] + 1
    start = f"init='{RELEASED / 'run/best.ckpt'}'"
    pvlight.train(
        roofs, run, [start, "resume=true", "tta=none", "precision=32", f"trainer.max_steps={steps}"]
    )
    after = torch.load(run / "last.ckpt")
    assert after["global_step"] == after["optimizer_states"][0]["state"][0]["step"] == steps
