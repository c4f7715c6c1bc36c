"""``calibrate`` and ``evaluate``."""

import hashlib
import shutil

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from omegaconf import OmegaConf
from PIL import Image
from sklearn.metrics import jaccard_score, log_loss

from pvlight import load_calibration, load_segmenter
from pvlight.checkpoints.card import ModelCard
from tests.helpers import IMAGENET, read_json, reference_errors, save_stub_checkpoint, save_tiles


def test_calibrate_needs_only_val_spares_its_input_and_keeps_other_modes(
    pvlight, refused, roofs, trained, tmp_path
):
    shutil.copytree(roofs / "val", tmp_path / "data/val")
    source, calibrated = trained / "best.ckpt", tmp_path / "calibrated.ckpt"
    before = source.read_bytes()
    printed = pvlight("calibrate", tmp_path / "data", source, tmp_path, "--tta", "flips", "--method", "platt")
    report, record = read_json(tmp_path / "calibration.json"), load_calibration(calibrated, "flips")
    assert source.read_bytes() == before
    assert load_calibration(calibrated, "d4") == load_calibration(source, "d4")
    assert (
        load_calibration(calibrated).temperature == load_calibration(source).temperature != record.temperature
    )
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
        assert words in printed
    assert "replace the input" in refused("calibrate", roofs, calibrated, tmp_path)


def test_evaluate_reports_what_the_public_functions_give_and_fits_nothing(pvlight, roofs, trained, tmp_path):
    pvlight("evaluate", roofs, trained / "best.ckpt", tmp_path, "--tta", "none")
    report, record = read_json(tmp_path / "evaluation.json"), load_calibration(trained / "best.ckpt")
    images, masks = (
        np.stack([Image.open(p) for p in sorted((roofs / "test" / k).iterdir())]) for k in ("images", "masks")
    )
    with torch.no_grad():
        logits = load_segmenter(trained / "best.ckpt")(
            torch.from_numpy(images).permute(0, 3, 1, 2) / 255
        ).ravel()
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


def test_evaluate_without_a_record_reports_raw_probabilities_at_one_half(pvlight, darkness, tmp_path):
    save_stub_checkpoint(darkness, modes=[])
    assert "raw probabilities" in pvlight("evaluate", save_tiles(tmp_path, ["test"]), darkness, tmp_path)
    report = read_json(tmp_path / "evaluation.json")
    assert (report["method"], list(report["methods"])) == ("raw", ["raw"])
    assert report["threshold"] == {"value": 0.5, "iou": 1, "dice": 1, "precision": 1, "recall": 1}


def test_tiles_of_another_gsd_are_resampled_and_their_own_pixels_counted(pvlight, darkness, tmp_path):
    printed = pvlight(
        "evaluate", save_tiles(tmp_path, ["test"], size=(50, 90)), darkness, tmp_path, "--gsd", 0.15
    )
    report = read_json(tmp_path / "evaluation.json")
    assert "2 tiles are resampled" in printed
    assert (report["pixels"], report["threshold"]["iou"]) == (2 * 50 * 90, 1)


IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def normalized(mean=IMAGENET["mean"], std=IMAGENET["std"]):
    return (IMAGES - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


@pytest.fixture(scope="module")
def network():
    return smp.DeepLabV3Plus("resnet18", encoder_weights=None).eval()


@pytest.fixture
def adopt(pvlight, tmp_path):
    """Calibrates foreign weights. Returns the logits of the result, and what was printed."""

    def run(checkpoint, *settings):
        torch.save(checkpoint, tmp_path / "foreign.pt")
        data = save_tiles(tmp_path / "data", ["val"], count=1)
        printed = pvlight("calibrate", data, tmp_path / "foreign.pt", tmp_path, "--tta", "none", *settings)
        return load_segmenter(tmp_path / "calibrated.ckpt")(IMAGES), printed

    return run


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    ("wrap", "flags"),
    [
        (lambda state: state, []),
        (lambda state: {"net": state, "epoch": 3, "optimizer": {"state": {0: {"step": torch.ones(1)}}}}, []),
        (lambda state: {"state_dict": prefixed("model.", state) | {"loss.weight": torch.ones(1)}}, []),
        (lambda state: prefixed("module._orig_mod.", state), []),
        (
            lambda state: {"model": {k: 0 * v for k, v in state.items()}, "ema": state},
            ["model.weights_key=ema"],
        ),
        (lambda state: {"state_dict": state, "config": OmegaConf.create({"a": 1})}, ["--trust-checkpoint"]),
    ],
)
def test_weights_trained_elsewhere_are_found_however_they_are_wrapped(adopt, network, wrap, flags):
    logits, _ = adopt(wrap(network.state_dict()), "model=deeplabv3plus_resnet18_smp", *flags)
    assert torch.allclose(logits, network(normalized()), atol=1e-6)


def test_what_keys_do_not_reveal_can_be_set_and_is_printed_and_stored(adopt, pvlight, tmp_path):
    network = smp.DeepLabV3Plus(
        "tu-resnet18", encoder_weights=None, encoder_output_stride=8, classes=2
    ).eval()
    settings = [
        "model.output_stride=8",
        "model.classes=2",
        "model.mean=[0,0,0]",
        "model.std=[1,1,1]",
        "model.gsd=0.2",
    ]
    logits, printed = adopt(
        network.state_dict(), "model=deeplabv3plus_resnet18", *settings, "--tile-size", 96
    )
    assert torch.allclose(logits[:, 0], network(IMAGES)[:, 1] - network(IMAGES)[:, 0], atol=1e-6)
    assert "model.output_stride=8" in printed
    assert "model.std=[1.0,1.0,1.0]" in printed
    assert ModelCard.of(torch.load(tmp_path / "calibrated.ckpt")).architecture.output_stride == 8
    image = tmp_path / "data/val/images/val0-a.png"
    pvlight("vectorize", image, tmp_path, "--checkpoint", tmp_path / "calibrated.ckpt", "--gsd", 0.1)
    summary = read_json(tmp_path / "summary.json")
    assert (summary["method"], summary["tile_size"], summary["model_gsd"]) == ("temperature", 96, 0.2)
    again = [tmp_path / "data", tmp_path / "calibrated.ckpt", tmp_path / "again", "--tta", "none"]
    pvlight("calibrate", *again, "model=deeplabv3plus_resnet18", "model.gsd=0.4")
    assert ModelCard.of(torch.load(tmp_path / "again/calibrated.ckpt")).gsd == 0.4


def test_another_smp_architecture_is_calibrated_too(adopt):
    unet = smp.Unet("resnet18", encoder_weights=None).eval()
    logits, _ = adopt(unet.state_dict(), "model=deeplabv3plus_resnet18_smp", "model.name=unet")
    assert torch.allclose(logits, unet(normalized()), atol=1e-6)


@pytest.mark.parametrize(
    ("wrap", "model", "message"),
    [
        (lambda state: state, None, "does not name its architecture"),
        (lambda state: state, "deeplabv3plus_resnet18", "encoder.model.conv1.weight is missing"),
        (lambda state: state, "deeplabv3plus_resnet18", "_smp"),
        (lambda state: state, "deeplabv3plus_resnet50_smp", "has shape"),
        (
            lambda state: dict(list(state.items())[1:]),
            "deeplabv3plus_resnet18_smp",
            "encoder.conv1.weight is missing",
        ),
        (lambda state: {"a": state, "b": state}, "deeplabv3plus_resnet18_smp", "'a', 'b'"),
        (lambda state: {"fc.weight": torch.ones(1)}, "deeplabv3plus_resnet18_smp", "fc.weight"),
    ],
)
def test_weights_that_do_not_fit_are_never_loaded_in_part(
    refused, network, roofs, tmp_path, wrap, model, message
):
    torch.save(wrap(network.state_dict()), tmp_path / "a.pt")
    assert message in refused(
        "calibrate", roofs, tmp_path / "a.pt", tmp_path, *[f"model={model}"] * bool(model)
    )
