"""``calibrate`` and ``evaluate``."""

import hashlib
import logging
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score, log_loss

import pvlight
from pvlight import InputError, PvlightWarning, load_calibration, load_segmenter
from pvlight.checkpoints.groups import stored_record
from tests.helpers import (
    RELEASED,
    TINY_CHECKPOINT,
    edit_checkpoint,
    fake_model,
    read_json,
    reference_errors,
    save_tiles,
)

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")


def test_calibrate_needs_only_val_spares_its_input_and_keeps_other_modes(roofs, tmp_path, caplog):
    shutil.copytree(roofs / "val", tmp_path / "data/val")
    source, calibrated = TINY_CHECKPOINT, tmp_path / "calibrated.ckpt"
    before = source.read_bytes()
    with caplog.at_level(logging.INFO, "pvlight"):
        audit = pvlight.calibrate(tmp_path / "data", source, tta="flips", method="platt")
    audit.write(tmp_path)
    report, record = read_json(tmp_path / "calibration.json"), load_calibration(calibrated, "flips")
    assert source.read_bytes() == before
    assert stored_record(load_calibration(calibrated, "d4")) == stored_record(load_calibration(source, "d4"))
    without_tta = pvlight.calibrate(tmp_path / "data", source, tta="none").model.record
    assert load_calibration(calibrated).temperature == pytest.approx(without_tta.temperature)
    assert record.temperature != pytest.approx(without_tta.temperature)
    fixed = {
        "format": 1,
        "split": "val",
        "tiles": 9,
        "pixels": 9 * 64 * 64,
        "tta": "flips",
        "method": "platt",
    }
    assert report.items() >= (fixed | {"checkpoint_sha256": hashlib.sha256(before).hexdigest()}).items()
    methods = report["methods"]
    assert methods["temperature"]["temperature"] == record.temperature
    assert methods["platt"]["nll"] <= methods["temperature"]["nll"] < methods["raw"]["nll"]
    assert sum(one["pixels"] for one in methods["platt"]["bins"]) == report["pixels"]
    assert report["threshold"] == report["operating_points"]["max-iou"]
    assert report["threshold"]["iou"] >= max(point["iou"] for point in report["threshold_grid"])
    assert Image.open(tmp_path / "reliability.png").entropy() > 2.2
    for words in ("ECE reduction", "clutter-rejection", "1 groups", "taken to have the model's, 0.2 m"):
        assert words in f"{caplog.text}{audit}"
    with pytest.raises(InputError, match="replace the input"):
        pvlight.calibrate(roofs, calibrated, tta="none").write(tmp_path)


def test_calibrate_leaves_the_model_that_it_is_given_as_it_was(tmp_path):
    model = fake_model(temperature=3.0)
    audit = pvlight.calibrate(save_tiles(tmp_path), model, method="platt")
    assert (model.record.method, model.record.temperature) == ("temperature", 3)
    assert audit.model.record.method == "platt"
    assert audit.model.record.temperature < 1


@pytest.mark.parametrize(
    ("job", "name"), [("calibrate", "calibration.json"), ("evaluate", "evaluation.json")]
)
def test_the_librarys_audit_is_the_commands(command_line, roofs, tmp_path, job, name):
    printed = command_line(job, roofs, TINY_CHECKPOINT, tmp_path, "--tta", "none", "--method", "platt")
    audit = getattr(pvlight, job)(roofs, pvlight.load_model(TINY_CHECKPOINT), tta="none", method="platt")
    assert audit.summary == read_json(tmp_path / name)
    assert str(audit) in printed
    for warning in audit.summary["warnings"]:
        assert f"warning: {warning}" in printed


def test_an_unreadable_record_stops_a_calibrated_map_but_never_a_new_calibration(roofs, tmp_path):
    path, scene = shutil.copy(TINY_CHECKPOINT, tmp_path), RELEASED / "scene.tif"
    edit_checkpoint(path, lambda checkpoint: checkpoint["pvlight_calibration"].update(format=2))
    with pytest.raises(InputError, match=r"cannot be read.*pvlight calibrate"):
        pvlight.vectorize(scene, path)
    assert pvlight.vectorize(scene, path, calibrate=False, tta="none").summary["method"] == "raw"
    with pytest.warns(PvlightWarning, match="earlier calibration cannot be read"):
        audit = pvlight.calibrate(roofs, path, tta="none")
    audit.model.save(tmp_path / "mended.ckpt")
    assert list(pvlight.load_model(tmp_path / "mended.ckpt", calibrate=True).records) == ["none"]


def test_evaluate_reports_what_the_public_functions_give_and_fits_nothing(roofs):
    report, record = (
        pvlight.evaluate(roofs, TINY_CHECKPOINT, tta="none").summary,
        load_calibration(TINY_CHECKPOINT),
    )
    images, masks = (
        np.stack([Image.open(p) for p in sorted((roofs / "test" / k).iterdir())]) for k in ("images", "masks")
    )
    with torch.no_grad():
        logits = load_segmenter(TINY_CHECKPOINT)(torch.from_numpy(images).permute(0, 3, 1, 2) / 255).ravel()
    labels, probabilities = masks.ravel() > 0, record.probabilities(logits.double())
    assert (report["split"], report["positive_pixels"]) == ("test", labels.sum())
    assert report["methods"]["temperature"]["temperature"] == record.temperature
    assert report["methods"]["temperature"]["ece"] == pytest.approx(
        reference_errors(probabilities, labels)[0], abs=2e-4
    )
    assert report["methods"]["raw"]["nll"] == pytest.approx(
        log_loss(labels, logits.double().sigmoid()), rel=1e-3
    )
    assert report["threshold"]["value"] == record.threshold
    assert report["threshold"]["iou"] == pytest.approx(jaccard_score(labels, record.mask(logits)), abs=2e-3)


def test_evaluate_without_a_record_reports_raw_probabilities_at_one_half(tmp_path):
    with pytest.warns(PvlightWarning, match="probabilities are raw"):
        report = pvlight.evaluate(save_tiles(tmp_path, ["test"]), fake_model(modes=[])).summary
    assert (report["method"], list(report["methods"])) == ("raw", ["raw"])
    assert report["threshold"] == {"value": 0.5, "iou": 1, "dice": 1, "precision": 1, "recall": 1}


def test_tiles_of_another_gsd_are_resampled_and_their_own_pixels_counted(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "pvlight"):
        report = pvlight.evaluate(
            save_tiles(tmp_path, ["test"], size=(50, 90)), fake_model(), gsd=0.15
        ).summary
    assert "2 tiles are resampled" in caplog.text
    assert (report["pixels"], report["threshold"]["iou"]) == (2 * 50 * 90, 1)


def test_evaluate_keeps_no_logits_on_disk_and_draws_nothing(tmp_path, monkeypatch):
    data = save_tiles(tmp_path, ["test"])
    monkeypatch.delattr("tempfile.TemporaryFile")
    monkeypatch.delattr("pvlight.calibration.charts.Figure")
    monkeypatch.delattr("pvlight.audit.report.Image")
    assert "IoU with the labels is 1.000" in str(pvlight.evaluate(data, fake_model()))
