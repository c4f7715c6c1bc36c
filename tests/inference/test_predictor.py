import numpy as np
import pytest
import torch
from torch import nn

from pvlight import InputError
from pvlight.inference.blender import Blender, logits_by_mode
from pvlight.inference.predictor import VIEWS, TilePredictor
from pvlight.inference.torch_backend import TorchBackend
from tests.helpers import Darkness, Wary, box_mask, photo_of

WHOLE_TILE = np.ones((400, 400), np.float32)


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(3, height, width), dtype=np.uint8)


def predictor_of(network, tta="d4", tile_size=32, refine_above=None):
    return TilePredictor(TorchBackend(network, "cpu", "32"), tile_size, tta, refine_above)


def predict(network, rgb, tta="d4", tile_size=32):
    return logits_by_mode(predictor_of(network, tta, tile_size), rgb)[tta]


@pytest.mark.parametrize("xp", [np, torch])
def test_each_mode_has_its_distinct_symmetries(xp):
    square = np.arange(4).reshape(2, 2)
    turned = [np.rot90(square, turns) for turns in range(4)]
    expected = {
        "none": [square],
        "flips": [square, square[::-1], square[:, ::-1], square[::-1, ::-1]],
        "rot4": turned,
        "d4": turned + [one.T for one in turned],
    }
    for mode in expected:
        seen = [view.apply(xp, xp.asarray(square)).tolist() for view in VIEWS[mode]]
        assert sorted(seen) == sorted(one.tolist() for one in expected[mode])


@pytest.mark.parametrize("tta", VIEWS)
@pytest.mark.parametrize("shape", [(1, 1), (9, 50), (32, 32), (33, 101)])
def test_tiling_views_and_blending_leave_a_pointwise_network_unchanged(tta, shape):
    rgb = noise(*shape)[:1].repeat(3, axis=0)
    assert np.allclose(predict(Darkness(), rgb, tta), (127.5 - rgb[0]) / 36.25, atol=1e-4)


def test_d4_makes_any_network_equivariant_and_the_same_pass_gives_the_plain_view():
    network, rgb = nn.Conv2d(3, 1, 5, padding=2), noise(32, 32)
    logits = logits_by_mode(predictor_of(network), rgb)
    assert np.allclose(predict(network, rgb.transpose(0, 2, 1)), logits["d4"].T, atol=1e-6)
    assert np.allclose(logits["none"], network(torch.from_numpy(rgb) / 255)[0].detach(), atol=1e-6)
    assert not np.allclose(logits["none"], logits["d4"], atol=1e-2)


def test_tiles_that_disagree_are_blended_without_a_step():
    class TileMean(nn.Module):
        def forward(self, images):
            assert images.shape[-2:] == (64, 64)
            return images.mean(dim=(1, 2, 3), keepdim=True).expand(-1, 1, 64, 64)

    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8), (3, 20, 256))
    steps = np.diff(predict(TileMean(), ramp, "none", 64)[0])
    assert steps.min() > -1e-6
    assert steps.max() < 48 / 255 / 6  # Neighbouring tiles differ by 48 / 255.


def test_adaptive_gives_a_local_network_the_logits_of_d4_around_candidates_and_one_view_elsewhere():
    network, rgb = nn.Conv2d(3, 1, 5, padding=2), noise(400, 400) // 8
    nn.init.uniform_(network.weight, 0, 0.1)
    rgb[:, 100:110, 100:150] = rgb[:, 390:, 390:] = 255
    first, full = logits_by_mode(predictor_of(network, "d4", 400), rgb).values()
    found = predictor_of(network, "adaptive", 400, refine_above=1)(rgb, WHOLE_TILE)
    assert np.allclose(found.mean[40:180, 40:180], full[40:180, 40:180], atol=1e-5)
    assert np.allclose(found.mean[340:, 340:], full[340:, 340:], atol=1e-5)
    assert np.array_equal(found.mean[200:310], first[200:310])
    assert not np.allclose(first, full, atol=0.01)
    assert 0.15 < found.refined_share < 0.3


def test_adaptive_refines_the_whole_tile_for_a_network_that_a_window_misleads():
    class BySize(Wary):
        def forward(self, images):
            return super().forward(images) - 3 * (images.shape[-1] < 400)

    rgb = photo_of(box_mask((400, 400)))
    found = predictor_of(BySize(), "adaptive", 400, refine_above=0)(rgb, WHOLE_TILE)
    assert found.refined_share == 1
    assert np.allclose(found.mean, predict(BySize(), rgb, "d4", 400), atol=1e-6)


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
    predictor, rgb = predictor_of(Cramped(room=3)), noise(32, 32)
    predictor.backend.network.batches.clear()
    assert np.array_equal(logits_by_mode(predictor, rgb)["d4"], predict(Darkness(), rgb))
    assert predictor.backend.network.batches == [8, 4, 2, 2, 2, 2]
    with pytest.raises(InputError, match="out of memory for one tile"):
        predict(Cramped(room=0), rgb)


def test_logits_that_are_not_finite_are_an_error_and_not_an_empty_map():
    network = nn.Conv2d(3, 1, 1)
    nn.init.constant_(network.bias, torch.nan)
    with pytest.raises(InputError, match="not finite"):
        predict(network, noise(8, 8))


class NumPyWary:
    """A back end that computes what `Wary` does, with no torch in it."""

    xp, device, precision, batch_pixels, tiles_at_once = np, "cpu", "float32", 3 * 32 * 32, 3

    def upload(self, values):
        return values.astype(np.float32)

    def download(self, values):
        return values

    def __call__(self, images):
        logits = (127.5 - 255 * images.mean(axis=1)) / 36.25 - 255 * abs(images[:, 0] - images[:, 2])
        return logits + 0.3 * np.roll(logits, 1, -1) - images.mean(axis=(1, 2, 3))[:, None, None]


@pytest.mark.parametrize("tta", VIEWS)
def test_a_numpy_back_end_gives_the_logits_of_torch_also_window_by_window(tta):
    rgb, shape = noise(70, 101)[:1].repeat(3, axis=0), (70, 101)
    predictor, expected = TilePredictor(NumPyWary(), 32, tta), predict(Wary(), rgb, tta)
    assert np.allclose(logits_by_mode(predictor, rgb)[tta], expected, atol=1e-4)
    windows = {
        (row, column): (rows, columns)
        for row, rows in enumerate([slice(0, 40), slice(40, 70)])
        for column, columns in enumerate([slice(0, 50), slice(50, 101)])
    }
    blender = Blender(predictor, shape, windows)
    for index, window in windows.items():
        (logits,) = blender.blend(index, np.s_[0:70, 0:101], rgb, *np.ones((2, *shape), bool)).logits
        assert np.allclose(logits, expected[window], atol=1e-4)


def test_a_numpy_back_end_refines_the_same_windows_as_torch():
    rgb = photo_of(box_mask((400, 400)))
    found = TilePredictor(NumPyWary(), 400, "adaptive", refine_above=0)(rgb, WHOLE_TILE)
    expected = predictor_of(Wary(), "adaptive", 400, refine_above=0)(rgb, WHOLE_TILE)
    assert 0 < found.refined_share == expected.refined_share < 1
    assert np.allclose(found.mean, expected.mean, atol=1e-4)
