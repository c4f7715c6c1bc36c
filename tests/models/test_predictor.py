import numpy as np
import pytest
import torch
from torch import nn

from pvlight.errors import InputError
from pvlight.models.devices import choose_device
from pvlight.models.losses import FocalLovaszLoss
from pvlight.models.predictor import Predictor
from pvlight.models.segmenter import Segmenter
from pvlight.models.tta import VIEWS
from tests.helpers import RESNET18, Darkness, drawn

CPU = torch.device("cpu")


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(3, height, width), dtype=np.uint8)


def predict(network, rgb, tta="d4", tile_size=32):
    return Predictor(network, tile_size, tta, CPU).logits(rgb, np.ones(rgb.shape[1:], dtype=bool))


def test_each_mode_has_its_distinct_symmetries():
    square = np.arange(4).reshape(2, 2)
    turned = [np.rot90(square, turns) for turns in range(4)]
    expected = {
        "none": [square],
        "flips": [square, square[::-1], square[:, ::-1], square[::-1, ::-1]],
        "rot4": turned,
        "d4": turned + [one.T for one in turned],
    }
    for mode, views in VIEWS.items():
        seen = [view.apply(torch.from_numpy(square)).tolist() for view in views]
        assert sorted(seen) == sorted(one.tolist() for one in expected[mode])


@pytest.mark.parametrize("tta", VIEWS)
@pytest.mark.parametrize("shape", [(1, 1), (9, 50), (32, 32), (33, 101)])
def test_tiling_views_and_blending_leave_a_pointwise_network_unchanged(tta, shape):
    rgb = noise(*shape)[:1].repeat(3, axis=0)
    assert np.allclose(predict(Darkness(), rgb, tta), (127.5 - rgb[0]) / 36.25, atol=1e-4)


def test_d4_makes_any_network_equivariant_and_the_same_pass_gives_the_plain_view():
    network, rgb = nn.Conv2d(3, 1, 5, padding=2), noise(32, 32)
    logits = Predictor(network, 32, "d4", CPU).logits_by_mode(rgb)
    assert torch.allclose(predict(network, rgb.transpose(0, 2, 1)), logits["d4"].T, atol=1e-6)
    assert torch.allclose(logits["none"], network(torch.from_numpy(rgb) / 255)[0], atol=1e-6)
    assert not torch.allclose(logits["none"], logits["d4"], atol=1e-2)


def test_tiles_that_disagree_are_blended_without_a_step():
    class TileMean(nn.Module):
        def forward(self, images):
            assert images.shape[-2:] == (64, 64)
            return images.mean(dim=(1, 2, 3), keepdim=True).expand(-1, 1, 64, 64)

    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8), (3, 20, 256))
    steps = predict(TileMean(), ramp, "none", 64)[0].diff()
    assert steps.min() > -1e-6
    assert steps.max() < 48 / 255 / 6  # Neighbouring tiles differ by 48 / 255.


def test_tiles_without_a_wanted_pixel_are_skipped():
    network, calls, rgb = Darkness(), [], noise(200, 200)
    network.register_forward_hook(lambda *_: calls.append(1))
    wanted = np.zeros((200, 200), dtype=bool)
    wanted[:4, :4] = True
    logits = Predictor(network, 32, "none", CPU).logits(rgb, wanted)
    assert len(calls) == 1
    assert torch.equal(logits[:4, :4], predict(network, rgb, "none")[:4, :4])


def test_logits_that_are_not_finite_are_an_error_and_not_an_empty_map():
    network = nn.Conv2d(3, 1, 1)
    nn.init.constant_(network.bias, torch.nan)
    with pytest.raises(InputError, match="not finite"):
        predict(network, noise(8, 8))


def test_the_segmenter_takes_any_size():
    assert Segmenter(RESNET18).eval()(torch.rand(1, 3, 45, 70)).shape == (1, 1, 45, 70)


@pytest.mark.parametrize(("cuda", "mps", "expected"), [(1, 1, "cuda"), (0, 1, "mps"), (0, 0, "cpu")])
def test_auto_prefers_cuda_then_mps(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert choose_device("auto").type == expected


def test_the_loss_is_focal_plus_lovasz():
    # One PV pixel at logit 0: focal is (1 - ½)² ln 2, and the hinge is 1 at a Jaccard loss of 1.
    loss = FocalLovaszLoss(255, gamma=2, focal_weight=1, lovasz_weight=3)
    assert loss(torch.zeros(1, 1, 1, 1), torch.ones(1, 1, 1)) == pytest.approx(np.log(2) / 4 + 3)


def test_ignored_pixels_have_no_part_in_the_loss():
    loss, (logits, target) = FocalLovaszLoss(255, 2, 1, 1), drawn((2, 8, 8))
    logits, target[1] = logits[:, None].requires_grad_(), 255
    total = loss(logits, target)
    total.backward()
    assert total == loss(logits[:1], target[:1])
    assert logits.grad[0].any()
    assert not logits.grad[1].any()
    assert loss(logits[1:], target[1:]) == 0
