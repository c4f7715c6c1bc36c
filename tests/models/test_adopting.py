"""Calibrating weights that were trained elsewhere."""

import pytest
import segmentation_models_pytorch as smp
import torch
from omegaconf import OmegaConf

import pvlight
from pvlight import InputError, load_segmenter
from pvlight.checkpoints.card import ModelCard
from tests.helpers import IMAGENET, save_tiles

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
SMP_RESNET18, TIMM_RESNET18 = {"encoder": "resnet18"}, {"encoder": "tu-resnet18.a1_in1k"}
IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def normalized(mean=IMAGENET["mean"], std=IMAGENET["std"]):
    return (IMAGES - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


@pytest.fixture(scope="module")
def network():
    return smp.DeepLabV3Plus("resnet18", encoder_weights=None).eval()


@pytest.fixture
def adopt(tmp_path):
    """Calibrates foreign weights, and returns the logits of the saved result."""

    def run(checkpoint, architecture, **options):
        torch.save(checkpoint, tmp_path / "foreign.pt")
        data = save_tiles(tmp_path / "data", ["val"], count=1)
        audit = pvlight.calibrate(
            data, tmp_path / "foreign.pt", architecture=architecture, tta="none", **options
        )
        audit.model.save(tmp_path / "calibrated.ckpt")
        return load_segmenter(tmp_path / "calibrated.ckpt")(IMAGES)

    return run


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    ("wrap", "settings", "options"),
    [
        (lambda state: state, {}, {}),
        (
            lambda state: {"net": state, "epoch": 3, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
            {},
            {},
        ),
        (lambda state: {"state_dict": prefixed("model.", state) | {"loss.weight": torch.ones(1)}}, {}, {}),
        (lambda state: prefixed("module._orig_mod.", state), {}, {}),
        (
            lambda state: {"model": {k: 0 * v for k, v in state.items()}, "ema": state},
            {"weights_key": "ema"},
            {},
        ),
        (
            lambda state: {"state_dict": state, "config": OmegaConf.create({"a": 1})},
            {},
            {"trust_checkpoint": True},
        ),
    ],
)
def test_weights_trained_elsewhere_are_found_however_they_are_wrapped(
    adopt, network, wrap, settings, options
):
    logits = adopt(wrap(network.state_dict()), SMP_RESNET18 | settings, **options)
    assert torch.allclose(logits, network(normalized()), atol=1e-6)


def test_what_keys_do_not_reveal_can_be_set_and_is_printed_and_stored(command_line, tmp_path):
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
    torch.save(network.state_dict(), tmp_path / "foreign.pt")
    data, flags = save_tiles(tmp_path / "data", ["val"], count=1), ["--tta", "none", "--tile-size", 96]
    printed = command_line(
        "calibrate",
        data,
        tmp_path / "foreign.pt",
        tmp_path,
        "model=deeplabv3plus_resnet18",
        *settings,
        *flags,
    )
    logits = load_segmenter(tmp_path / "calibrated.ckpt")(IMAGES)
    assert torch.allclose(logits[:, 0], network(IMAGES)[:, 1] - network(IMAGES)[:, 0], atol=1e-6)
    assert "model.output_stride=8" in printed
    assert "model.std=[1.0,1.0,1.0]" in printed
    assert ModelCard.of(torch.load(tmp_path / "calibrated.ckpt")).architecture.output_stride == 8
    image = tmp_path / "data/val/images/val0-a.png"
    summary = pvlight.vectorize(image, tmp_path / "calibrated.ckpt", gsd=0.1).summary
    assert (summary["method"], summary["tile_size"], summary["model_gsd"]) == ("temperature", 96, 0.2)
    again = pvlight.calibrate(
        data, tmp_path / "calibrated.ckpt", architecture=TIMM_RESNET18 | {"gsd": 0.4}, tta="none"
    )
    again.model.save(tmp_path / "again.ckpt")
    assert ModelCard.of(torch.load(tmp_path / "again.ckpt")).gsd == 0.4


def test_another_smp_architecture_is_calibrated_too(adopt):
    unet = smp.Unet("resnet18", encoder_weights=None).eval()
    logits = adopt(unet.state_dict(), SMP_RESNET18 | {"name": "unet"})
    assert torch.allclose(logits, unet(normalized()), atol=1e-6)


@pytest.mark.parametrize(
    ("wrap", "architecture", "message"),
    [
        (lambda state: state, None, "does not name its architecture"),
        (lambda state: state, TIMM_RESNET18, "encoder.model.conv1.weight is missing"),
        (lambda state: state, TIMM_RESNET18, "_smp"),
        (lambda state: state, {"encoder": "resnet50"}, "has shape"),
        (
            lambda state: dict(list(state.items())[1:]),
            SMP_RESNET18,
            "encoder.conv1.weight is missing",
        ),
        (lambda state: {"a": state, "b": state}, SMP_RESNET18, "'a', 'b'"),
        (lambda state: {"fc.weight": torch.ones(1)}, SMP_RESNET18, "fc.weight"),
    ],
)
def test_weights_that_do_not_fit_are_never_loaded_in_part(adopt, network, wrap, architecture, message):
    with pytest.raises(InputError, match=message):
        adopt(wrap(network.state_dict()), architecture)


def test_a_misspelt_setting_of_the_architecture_is_named(adopt, network):
    with pytest.raises(InputError, match="encoder_name"):
        adopt(network.state_dict(), {"encoder_name": "resnet18"})
