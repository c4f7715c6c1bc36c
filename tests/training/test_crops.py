import pytest
import torch

from pvlight.data.dataset import DataSet, load_splits
from pvlight.training.crops import CellSampler, CropShares, GridCrops, RandomCrops, augment
from tests.helpers import save_tiles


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
    crops = RandomCrops(load(root), 32, None, jitter)
    assert (crops.pv.sum(), crops.labelled.sum()) == (16 * 24, 64 * 64)
    drawn = [crops[0] for _ in range(30)]
    assert (len({int(crop["mask"].sum()) for crop in drawn}) > 3) == bool(jitter)
    for crop in drawn:
        grey = crop["image"].mean(dim=0)
        assert ((grey < (grey.min() + grey.max()) / 2) == (crop["mask"] == 1)).float().mean() > 0.97


def test_crops_are_the_same_from_memory_and_from_the_files(root, monkeypatch):
    def drawn():
        torch.manual_seed(0)
        return torch.stack([crop["image"] for crop in RandomCrops(load(root), 32, None, 0.2)])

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
    results = [augment(image, mask, 8) for _ in range(100)]
    assert len({tuple(mask.ravel().tolist()) for _, mask in results}) == 8
    assert torch.stack([image.mean() for image, _ in results]).std() > 0.03
    assert any(image.std() > 0.01 for image, _ in results)
