"""The built-in model: mapping with no option, and the word `builtin` wherever a checkpoint is taken."""

import re
import shutil

import geopandas
import numpy as np
import pytest
import torch
from rasterio import Affine

import pvlight
from pvlight.checkpoints.card import BUILTIN_ONNX, BUILTIN_WEIGHTS
from pvlight.data.synthetic import village
from tests.helpers import RELEASED, TINY_CHECKPOINT, read_json, save_raster, save_tiles

SCENE = RELEASED / "scene.tif"
ONE_STEP = ["trainer.max_steps=1", "data.batch_size=2", "data.crop_size=32", "tta=none", "logger=csv"]


def test_the_files_fit_in_twelve_megabytes_and_hold_no_path_or_group():
    assert sum(path.stat().st_size for path in BUILTIN_ONNX.parent.iterdir()) <= 12_000_000
    for path in (BUILTIN_ONNX, BUILTIN_WEIGHTS):
        model = pvlight.load_model(path, calibrate=True)
        assert (model.builtin_version, model.card.train_groups) == ("1", [])
        assert [record.groups for record in model.records.values()] == [[], []]
        assert not re.search(rb"site-packages|/(work|home|tmp|root)/", path.read_bytes())


def test_both_files_hold_one_network_and_the_precision_chooses_between_them():
    fast, exact = pvlight.load_model(), pvlight.load_model(precision=32)
    assert (fast.is_onnx, exact.is_onnx, fast.tta, exact.tta) == (True, False, "adaptive", "adaptive")
    assert exact.record.tta == "d4"
    assert exact.threshold == pytest.approx(fast.threshold, abs=0.03)
    rgb = village(330, 330, np.random.default_rng(0)).rgb
    one, other = (model.probabilities(rgb) > model.threshold for model in (fast, exact))
    assert (one & other).sum() / (one | other).sum() > 0.9


@pytest.mark.parametrize("path", [BUILTIN_ONNX, BUILTIN_WEIGHTS], ids=["onnx", "ckpt"])
def test_a_copy_of_either_file_maps_in_the_same_way(tmp_path, path):
    copy = pvlight.load_model(shutil.copy(path, tmp_path))
    assert (copy.tta, copy.record.tta, list(copy.cautions())) == ("adaptive", "d4", [])


def test_the_command_maps_with_no_option_and_calls_its_total_unchecked(command_line, tmp_path):
    printed = command_line("vectorize", SCENE, tmp_path)
    summary = read_json(tmp_path / "summary.json")
    assert (summary["builtin_model"], summary["warnings"], summary["kwp_expected"]) == ("1", [], None)
    assert pvlight.read_map(tmp_path).arrays["existence_probability"].between(0, 1).all()
    for text in (printed, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "unchecked" in text.lower()
        assert re.search("pvlight (check|sample)", text)
    assert pvlight.vectorize(SCENE, TINY_CHECKPOINT, tta="none").summary["builtin_model"] is None


def test_it_maps_a_real_scene_of_a_region_that_it_has_not_seen(real_data):
    scene = real_data / "scenes" / "val" / "site03.tif"
    found = pvlight.vectorize(scene).arrays.union_all()
    labelled = geopandas.read_file(scene.with_suffix(".geojson")).make_valid().union_all()
    assert (found & labelled).area / (found | labelled).area > 0.68


@pytest.mark.parametrize(("gsd", "warnings"), [(0.03, 1), (0.05, 0), (0.4, 0), (0.5, 1)])
@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
def test_a_resolution_that_was_not_measured_is_named(tmp_path, gsd, warnings):
    rgb = np.full((3, 100, 100), 120, np.uint8)
    image = save_raster(tmp_path / "a.tif", rgb, Affine(gsd, 0, 680_000, 0, -gsd, 5_400_000))
    issued = pvlight.vectorize(image).summary["warnings"]
    assert sum("measured only from 0.05 to 0.4 m" in one for one in issued) == warnings


def test_the_word_stands_for_a_checkpoint_but_a_path_of_that_name_does_not(tmp_path, monkeypatch):
    assert pvlight.load_calibration("builtin") == pvlight.load_calibration(BUILTIN_WEIGHTS)
    assert pvlight.load_segmenter("builtin")(torch.rand(1, 3, 40, 50)).shape == (1, 1, 40, 50)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "builtin").write_bytes(TINY_CHECKPOINT.read_bytes())
    assert pvlight.load_model("builtin").builtin_version == "1"
    assert pvlight.load_model("./builtin").builtin_version is None


@pytest.mark.parametrize(("gsd", "warnings"), [(0.3, 0), (0.5, 1)])
def test_it_is_evaluated_by_its_name_at_any_measured_resolution(command_line, tmp_path, gsd, warnings):
    data = save_tiles(tmp_path / "data", ["test"], count=1)
    command_line("evaluate", data, "builtin", tmp_path, "--gsd", gsd, "--tta", "none")
    summary = read_json(tmp_path / "evaluation.json")
    assert summary["positive_pixels"] == 16 * 24
    assert sum(f"{gsd} m" in one for one in summary["warnings"]) == warnings


@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
def test_the_loaded_model_is_calibrated_for_the_views_that_it_maps_with(tmp_path):
    audit = pvlight.calibrate(save_tiles(tmp_path, ["val"], count=1), pvlight.load_model(), gsd=0.2)
    assert audit.model.record.tta == "d4"


@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
@pytest.mark.parametrize(
    ("overrides", "starts_from_it"),
    [
        (["experiment=cpu"], True),
        (["init=builtin"], True),
        (["experiment=cpu", "model.pretrained=false"], False),
    ],
)
def test_fine_tuning_starts_from_its_weights_and_gives_a_model_of_ones_own(
    tmp_path, overrides, starts_from_it
):
    model = pvlight.train(
        save_tiles(tmp_path), overrides=[*overrides, *ONE_STEP, "optimizer.learning_rate=0"]
    )
    builtin = pvlight.load_segmenter("builtin")
    assert all(map(torch.equal, model.network.module.parameters(), builtin.parameters())) == starts_from_it
    assert model.builtin_version is None


@pytest.mark.parametrize("override", ["model=unet_resnet18", "model.encoder=tu-resnet18", "model.name=fpn"])
def test_the_recipe_starts_another_network_from_imagenet(tmp_path, monkeypatch, override):
    def create_model(name, encoder, **options):
        raise LookupError(f"weights={options['encoder_weights']}")

    monkeypatch.setattr("segmentation_models_pytorch.create_model", create_model)
    with pytest.raises(pvlight.InputError, match="weights=True"):
        pvlight.train(save_tiles(tmp_path), overrides=["experiment=cpu", override])
