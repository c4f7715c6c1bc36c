import numpy as np
import pytest
import torch

from pvlight.data.dataset import DataSet, load_splits
from pvlight.training.augmentation import Augmentation, _tint_shadows, paste_arrays, resize_and_turn
from pvlight.training.crops import CellSampler, CropShares, GridCrops, RandomCrops
from tests.helpers import save_picture, save_tiles


def augmentation(**settings):
    return Augmentation(**dict.fromkeys(Augmentation.__annotations__, 0) | settings)


def load(root, gsd=None):
    return load_splits(DataSet(root, gsd), ["val"])["val"]


@pytest.fixture
def root(tmp_path):
    return save_tiles(tmp_path, ["val"], count=1)


@pytest.mark.parametrize("size", [(30, 41), (64, 64), (100, 70)])
def test_validation_crops_hold_each_pixel_once_and_ignore_the_padding(tmp_path, size):
    masks = torch.stack(
        [crop["mask"] for crop in GridCrops(load(save_tiles(tmp_path, ["val"], 1, size)), 64, None)]
    )
    assert (masks != 255).sum() == size[0] * size[1]
    assert (masks == 1).sum() == 16 * 24


def test_tiles_of_another_gsd_are_resampled_with_their_masks(root):
    (crop,) = GridCrops(load(root, gsd=0.1), 32, 0.2)
    assert crop["mask"].sum() == 8 * 12
    assert torch.equal(crop["image"][0] < 0.5, crop["mask"] == 1)


@pytest.mark.parametrize("jitter", [0, 0.5])
def test_training_crops_keep_image_and_mask_together(root, jitter):
    torch.manual_seed(0)
    crops = RandomCrops(load(root), 32, None, augmentation(scale_jitter=jitter))
    assert (crops.pv.sum(), crops.labelled.sum()) == (16 * 24, 64 * 64)
    drawn = [crops[0] for _ in range(30)]
    assert (len({int(crop["mask"].sum()) for crop in drawn}) > 3) == bool(jitter)
    for crop in drawn:
        grey = crop["image"].mean(dim=0)
        assert ((grey < (grey.min() + grey.max()) / 2) == (crop["mask"] == 1)).float().mean() > 0.97


def test_crops_are_the_same_from_memory_and_from_the_files(root, monkeypatch):
    def drawn():
        torch.manual_seed(0)
        return torch.stack(
            [crop["image"] for crop in RandomCrops(load(root), 32, None, augmentation(scale_jitter=0.2))]
        )

    kept = drawn()
    monkeypatch.setattr("pvlight.training.crops._KEPT_PIXELS", 0)
    assert torch.equal(drawn(), kept)


def test_cells_are_drawn_on_pv_on_errors_and_anywhere_that_is_labelled():
    labelled, pv = torch.tensor([10, 10, 10, 10, 0]), torch.tensor([9, 1, 0, 0, 0])
    sampler = CellSampler(labelled, pv, CropShares(0.4, 0.2), 1000)

    def counts():
        return torch.bincount(torch.tensor(list(sampler)), minlength=5).tolist()

    assert counts() == pytest.approx([300 + 150, 100 + 150, 150, 150, 0], abs=1)
    sampler.note(torch.tensor([2, 3]), torch.tensor([5, 0]))
    assert counts() == pytest.approx([300 + 100, 100 + 100, 200 + 100, 100, 0], abs=1)


def test_augmentation_reaches_all_eight_symmetries_and_changes_only_the_images_values():
    torch.manual_seed(0)
    image, mask = torch.full((3, 8, 8), 0.5), torch.arange(64).view(8, 8)
    varied = augmentation(colour_jitter=0.25)
    results = [resize_and_turn(varied.vary(image, mask), mask, 8) for _ in range(100)]
    assert len({tuple(mask.ravel().tolist()) for _, mask in results}) == 8
    assert torch.stack([image.mean() for image, _ in results]).std() > 0.03
    assert any(image.std() > 0.01 for image, _ in results)


def mean_change(varied, image, mask):
    torch.manual_seed(0)
    return torch.stack([varied.vary(image, mask) for _ in range(100)]).mean(dim=(0, 1)) - image.mean(dim=0)


def test_only_modules_are_darkened_and_a_shadow_falls_on_anything():
    image, mask = torch.full((3, 32, 32), 0.6), torch.zeros(32, 32, dtype=torch.uint8)
    mask[8:24, 8:24] = 1
    darkened = mean_change(augmentation(dark_modules=1), image, mask)
    assert darkened[12:20, 12:20].max() < -0.3
    assert darkened[:4].abs().max() < 0.01
    assert mean_change(augmentation(shadows=1), image, mask).max() < -0.02


def test_a_pasted_array_brings_its_pixels_and_its_label_and_nothing_else():
    source = torch.zeros(3, 2, 2), torch.tensor([[1, 0], [255, 0]], dtype=torch.uint8)
    ground = torch.ones(3, 2, 2), torch.tensor([[0, 1], [0, 255]], dtype=torch.uint8)
    image, mask = paste_arrays(source, onto=ground)
    assert image[0].tolist() == [[0, 1], [1, 1]]
    assert mask.tolist() == [[1, 1], [0, 255]]


def test_crops_show_mirrored_imagery_in_place_of_nodata_and_ignore_it(root):
    (path,) = root.glob("val/images/*")
    rgba = np.full((64, 64, 4), 255, np.uint8)
    rgba[..., :3] = 100 + np.arange(64)[:, None]
    rgba[:, 48:] = 0
    path.unlink()
    save_picture(path.with_suffix(".png"), rgba)
    (crop,) = GridCrops(load(root), 64, None)
    assert (crop["mask"][:, 48:] == 255).all()
    assert (crop["image"][0, 30, 48:] * 255).round().tolist() == list(range(146, 130, -1))
    torch.manual_seed(0)
    assert RandomCrops(load(root), 64, None, augmentation())[0]["image"].min() > 0.25


def test_shadows_turn_blue_and_what_is_lit_keeps_its_colour():
    image = torch.full((3, 16, 16), 0.6)
    image[..., :8] = 0.05
    torch.manual_seed(0)
    red, green, blue = tinted = _tint_shadows(image)
    assert red[8, 2] < green[8, 2] < blue[8, 2]
    assert torch.equal(tinted[..., 10:], image[..., 10:])


def test_a_decoy_covers_only_background():
    image, mask = torch.zeros(3, 32, 32), torch.zeros(32, 32, dtype=torch.uint8)
    mask[:, 16:] = 1
    change = mean_change(augmentation(decoys=1), image, mask)
    assert change[:, :14].min() > 0.05
    assert change[:, 19:].max() < 0.01
