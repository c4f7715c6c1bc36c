import hashlib
import shutil
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import torch
from scipy.special import expit

import pvlight
from pvlight import InputError, NotCalibratedError, PvlightWarning, load_calibration, load_segmenter
from pvlight.checkpoints.groups import hashed_groups
from tests.helpers import RELEASED, TINY_CHECKPOINT, edit_checkpoint, fake_model


@pytest.fixture(scope="module")
def scene():
    with rasterio.open(RELEASED / "scene.tif") as dataset:
        return dataset.read()


@pytest.mark.parametrize(("modes", "temperature"), [(["d4"], 0.5), ([], 1)])
@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (100, 70)])
def test_probabilities_are_calibrated_for_an_image_of_any_size(shape, modes, temperature):
    grey = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    probabilities = fake_model(modes=modes).probabilities(np.broadcast_to(grey, (3, *shape)))
    assert (probabilities.shape, probabilities.dtype) == (shape, np.float32)
    assert np.allclose(probabilities, expit((127.5 - grey) / 36.25 / temperature), atol=1e-5)


@pytest.mark.parametrize("method", ["temperature", "platt", "isotonic"])
def test_the_probabilities_of_one_tile_are_those_of_the_network_and_its_record(scene, method):
    rgb, record = scene[:, 16:80, 32:96], load_calibration(TINY_CHECKPOINT)
    model = pvlight.load_model(TINY_CHECKPOINT, tta="none", method=method, precision=32)
    with torch.no_grad():
        logits = load_segmenter(TINY_CHECKPOINT)(torch.from_numpy(rgb)[None] / 255)[0, 0]
    assert np.allclose(model.probabilities(rgb), record.probabilities(logits, method), atol=1e-3)
    assert model.threshold == record.methods[method].thresholds["max-iou"]


def test_the_probabilities_of_a_scene_are_those_of_its_map(scene):
    probabilities = pvlight.load_model(TINY_CHECKPOINT, precision=32).probabilities(scene)
    with rasterio.open(RELEASED / "map/probabilities.tif") as mapped:
        assert np.allclose(probabilities, mapped.read(1), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((8, 8, 3), "uint8"),
        ((4, 8, 8), "uint8"),
        ((3, 8), "uint8"),
        ((3, 3, 8, 8), "uint8"),
        ((3, 0, 8), "uint8"),
        ((3, 8, 8), "float32"),
        ((3, 8, 8), "uint16"),
    ],
)
def test_an_image_of_another_shape_or_type_is_refused(shape, dtype):
    with pytest.raises(InputError, match=r"uint8 of shape \(3, H, W\)") as refusal:
        fake_model().probabilities(np.zeros(shape, dtype))
    assert f"{dtype} of shape {shape}" in str(refusal.value)


def test_a_saved_model_opens_with_its_card_records_mode_and_probabilities(scene, tmp_path):
    model = pvlight.load_model(TINY_CHECKPOINT, tta="none")
    model.save(tmp_path / "new/model.ckpt")
    saved = pvlight.load_model(tmp_path / "new/model.ckpt")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.ckpt"]
    assert saved.card == replace(model.card, train_groups=hashed_groups(model.card.train_groups))
    assert saved.records == {
        tta: replace(record, groups=hashed_groups(record.groups)) for tta, record in model.records.items()
    }
    assert saved.tta == "none"
    assert saved.sha256 == hashlib.sha256((tmp_path / "new/model.ckpt").read_bytes()).hexdigest()
    assert np.array_equal(saved.probabilities(scene), model.probabilities(scene))


def test_a_checkpoint_without_a_record_warns_unless_told_what_to_do(tmp_path):
    path = shutil.copy(TINY_CHECKPOINT, tmp_path)
    edit_checkpoint(path, lambda checkpoint: checkpoint.pop("pvlight_calibration"))
    with pytest.warns(PvlightWarning, match="probabilities are raw"):
        model = pvlight.load_model(path)
    assert (model.record, model.threshold) == (None, 0.5)
    with pytest.raises(NotCalibratedError, match="pvlight calibrate"):
        pvlight.load_model(path, calibrate=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tta": "d8"}, "none, flips, rot4, d4"),
        ({"threshold": 50}, "between 0 and 1"),
        ({"tile_size": 5}, "from 32"),
        ({"device": "gpu"}, "auto, cuda, mps, cpu"),
        ({"calibrate": False, "method": "platt"}, "needs a calibration record"),
    ],
)
def test_a_bad_option_is_refused_on_loading(options, message):
    with pytest.raises(InputError, match=message):
        pvlight.load_model(TINY_CHECKPOINT, **options)
