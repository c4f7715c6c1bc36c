import numpy as np
import pytest
import torch
from torch import nn

from pvlight.errors import InputError
from pvlight.models.devices import choose_device, choose_dtype
from pvlight.models.folding import folded
from pvlight.models.losses import FocalLovaszLoss
from pvlight.inference.predictor import Predictor
from pvlight.models.segmenter import Segmenter
from pvlight.inference.tta import VIEWS
from tests.helpers import RESNET18, Darkness, Wary, box_mask, drawn, photo_of

CPU = torch.device("cpu")


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(3, height, width), dtype=np.uint8)


def predict(network, rgb, tta="d4", tile_size=32):
    return Predictor(network, tile_size, tta, CPU).logits_by_mode(rgb)[tta]


def test_each_mode_has_its_distinct_symmetries():
    square = np.arange(4).reshape(2, 2)
    turned = [np.rot90(square, turns) for turns in range(4)]
    expected = {
        "none": [square],
        "flips": [square, square[::-1], square[:, ::-1], square[::-1, ::-1]],
        "rot4": turned,
        "d4": turned + [one.T for one in turned],
    }
    for mode in expected:
        seen = [view.apply(torch.from_numpy(square)).tolist() for view in VIEWS[mode]]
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


def test_adaptive_gives_a_local_network_the_logits_of_d4_around_candidates_and_one_view_elsewhere():
    network, rgb = nn.Conv2d(3, 1, 5, padding=2), noise(400, 400) // 8
    nn.init.uniform_(network.weight, 0, 0.1)
    rgb[:, 100:110, 100:150] = rgb[:, 390:, 390:] = 255
    first, full = Predictor(network, 400, "d4", CPU).logits_by_mode(rgb).values()
    found = Predictor(network, 400, "adaptive", CPU, refine_above=1).tile(rgb, torch.ones(400, 400))
    assert torch.allclose(found.mean[40:180, 40:180], full[40:180, 40:180], atol=1e-5)
    assert torch.allclose(found.mean[340:, 340:], full[340:, 340:], atol=1e-5)
    assert torch.equal(found.mean[200:310], first[200:310])
    assert not torch.allclose(first, full, atol=0.01)
    assert 0.15 < found.refined < 0.3


def test_adaptive_refines_the_whole_tile_for_a_network_that_a_window_misleads():
    class BySize(Wary):
        def forward(self, images):
            return super().forward(images) - 3 * (images.shape[-1] < 400)

    rgb = photo_of(box_mask((400, 400)))
    found = Predictor(BySize(), 400, "adaptive", CPU, refine_above=0).tile(rgb, torch.ones(400, 400))
    assert found.refined == 1
    assert torch.allclose(found.mean, predict(BySize(), rgb, "d4", 400), atol=1e-6)


class Cramped(Darkness):
    def __init__(self, room):
        super().__init__()
        self.room, self.batches = room, []

    def forward(self, images):
        self.batches.append(len(images))
        if len(images) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(images)


def test_the_batch_is_halved_until_it_fits_in_memory():
    predictor, rgb = Predictor(Cramped(room=3), 32, "d4", CPU), noise(32, 32)
    predictor.network.batches.clear()
    assert torch.equal(predictor.logits_by_mode(rgb)["d4"], predict(Darkness(), rgb))
    assert predictor.network.batches == [8, 4, 2, 2, 2, 2]
    with pytest.raises(InputError, match="out of memory for one tile"):
        predict(Cramped(room=0), rgb)


def with_learnt_norms(network):
    for _ in range(3):
        network.train()(torch.rand(2, 3, 64, 64))
    return network.eval()


def test_folding_removes_every_batch_norm_of_a_copy_and_keeps_the_logits():
    network, images = with_learnt_norms(Segmenter(RESNET18)), torch.rand(1, 3, 48, 80)
    fast = folded(network)
    norms = [sum(isinstance(one, nn.BatchNorm2d) for one in net.modules()) for net in (network, fast)]
    assert norms == [29, 0]
    assert torch.allclose(fast(images), network(images), atol=1e-4)


def test_a_norm_that_does_not_follow_its_neighbour_is_not_folded():
    class Backwards(nn.Sequential):
        def forward(self, images):
            return self[0](self[1](images))

    network = with_learnt_norms(Backwards(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)))
    images = torch.rand(1, 3, 8, 8)
    assert torch.equal(folded(network)(images), network(images))


@pytest.mark.parametrize(
    ("device", "hardware", "expected"),
    [
        ("cpu", True, torch.bfloat16),
        ("cpu", False, torch.float32),
        ("cuda", (9, 0), torch.bfloat16),
        ("cuda", (7, 5), torch.float16),
        ("cuda", (6, 1), torch.float32),
        ("mps", True, torch.float32),
    ],
)
def test_auto_takes_half_precision_only_where_it_is_native(monkeypatch, device, hardware, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: hardware)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: hardware)
    assert choose_dtype("auto", torch.device(device)) == expected
    assert choose_dtype("32", torch.device(device)) == choose_dtype("auto") == torch.float32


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
