import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from pvlight.data.augment import augment
from pvlight.data.datamodule import GridCrops, RandomCrops
from pvlight.data.tiles import load_splits
from pvlight.errors import InputError, PvlightWarning
from tests.helpers import box_mask, photo_of, save_picture, save_raster, save_tiles

MASK = box_mask((64, 64), (8, 24), (4, 28))


def load(root, gsd=None, pattern=None):
    return load_splits(root, ["val"], gsd, pattern)["val"]


@pytest.fixture
def root(tmp_path):
    return save_tiles(tmp_path, ["val"], count=1)


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours)
    return image


@pytest.mark.parametrize(
    "mask",
    [
        Image.fromarray(MASK),
        Image.fromarray(MASK * 255),
        Image.fromarray(MASK.astype(bool)),
        Image.fromarray(MASK * 255).convert("RGB"),
        Image.fromarray(MASK * 255).convert("RGBA"),
        Image.fromarray(MASK * 255).convert("P"),
        with_palette(MASK, [0, 0, 0, 128, 0, 0]),
        with_palette(1 - MASK, [255, 255, 255, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("suffix", ["png", "tif", "bmp"])
def test_a_mask_has_the_same_pv_however_it_is_saved(root, mask, suffix):
    (root / "val/masks/val0-a.png").unlink()
    mask.save(root / f"val/masks/val0-a.{suffix}")
    assert np.array_equal(load(root)[0].target(), MASK)


def test_255_is_ignored_in_every_tile_once_any_mask_holds_a_1(tmp_path):
    save_tiles(tmp_path, ["val"])
    save_picture(tmp_path / "val/masks/val0-a.png", np.where(np.eye(64), 255, MASK).astype(np.uint8))
    first, second = load(tmp_path)
    assert (first.pixels, second.pixels, second.positive_pixels) == (64 * 63, 64 * 64 - 16 * 24, 0)


def test_masks_that_may_mix_two_conventions_warn(tmp_path):
    save_picture(save_tiles(tmp_path, ["val"]) / "val/masks/val0-a.png", MASK)
    with pytest.warns(PvlightWarning, match="no mask holds both"):
        load(tmp_path)


def test_other_folder_names_and_stray_files_change_nothing(root):
    (root / "val/masks").rename(root / "val/labels")
    Image.open(root / "val/images/val0-a.png").save(root / "val/images/val0-a.JPG")
    (root / "val/images/val0-a.png").unlink()
    for stray in (".DS_Store", "._val0-a.png", "val0-a.tif.aux.xml", "Thumbs.db"):
        (root / "val/images" / stray).write_text("x")
    (root / "val").rename(root / "Validation")
    assert [tile.image.name for tile in load(root)] == ["val0-a.JPG"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, r"no folder .*val\."),
        (lambda val: shutil.rmtree(val / "masks"), "no folder .*masks"),
        (lambda val: (val / "masks/val0-a.png").unlink(), r"val0-a\.png has no mask"),
        (lambda val: save_picture(val / "masks/b.png", MASK), r"b\.png has no image"),
        (lambda val: save_picture(val / "masks/val0-a.tif", MASK), "same name"),
        (
            lambda val: save_picture(val / "masks/val0-a.png", MASK[:50]),
            "64 × 50 pixels and its image 64 × 64",
        ),
        (lambda val: save_picture(val / "masks/val0-a.png", MASK * 211), "values 0, 211"),
        (
            lambda val: save_picture(val / "masks/val0-a.png", np.dstack([0 * MASK, MASK, MASK])),
            "bands .* differ",
        ),
        (lambda val: (val / "images/val0-a.png").write_text("x"), r"val0-a\.png is truncated, damaged"),
    ],
)
def test_a_faulty_data_set_is_named(root, spoil, message):
    spoil(root / "val")
    with pytest.raises(InputError, match=message):
        load(root)


ROW = {"image": "val/images/val0-a.png", "mask": "val/masks/val0-a.png", "split": "val"}


def test_a_manifest_saved_on_windows_is_read(root):
    row = ROW | {
        "mask": "val\\masks\\val0-a.png",
        "split": "Valid",
        "gsd_m": "0.25",
        "spatial_group": "Zürich",
    }
    text = f"\r\n{json.dumps(row, ensure_ascii=False)}\r\n\r\n"
    (root / "manifest.jsonl").write_bytes(text.encode("utf-8-sig"))
    for given in (root, root / "manifest.jsonl"):
        (tile,) = load(given)
        assert (tile.pixel_size, tile.group, tile.positive_pixels) == ((0.25, 0.25), "Zürich", 16 * 24)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{image", "Expecting"),
        ("[]", "one JSON object"),
        (json.dumps({"image": "a"}), '"mask" is missing'),
        (json.dumps(ROW | {"split": "dev"}), "'dev'"),
        (json.dumps(ROW | {"gsd_m": 20}), "20 cm"),
        (json.dumps(ROW | {"gsd_m": "0,2"}), "'0,2'"),
        (json.dumps(ROW | {"image": "b.png"}), r"no file .*b\.png"),
        (json.dumps(ROW | {"split": "train"}), "already listed on line 1"),
    ],
)
def test_a_bad_manifest_row_is_named_by_its_line(root, row, message):
    (root / "manifest.jsonl").write_text(f"{json.dumps(ROW)}\n\n{row}\n")
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        load(root)


def test_a_group_comes_from_the_pattern_or_is_the_tile_alone(tmp_path):
    save_tiles(tmp_path, ["val"])
    assert [tile.group for tile in load(tmp_path, pattern="^([a-z]+)")] == ["val", "val"]
    assert len({tile.group for tile in load(tmp_path)}) == 2


def test_a_georeferenced_tile_states_its_own_gsd_and_void(root):
    (root / "val/images/val0-a.png").unlink()
    save_raster(
        root / "val/images/val0-a.tif", photo_of(MASK), valid=np.arange(64 * 64).reshape(64, 64) >= 64
    )
    (tile,) = load(root)
    assert tile.pixel_size == pytest.approx((0.1, 0.1), rel=1e-4)
    assert tile.pixels == 63 * 64
    with pytest.raises(InputError, match=r"0\.3 m.*0\.1 m"):
        load(root, gsd=0.3)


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


def test_training_crops_keep_image_and_mask_together(root):
    torch.manual_seed(0)
    crops = list(RandomCrops(load(root), 32, None, at_least=40))
    with_pv = [crop for crop in crops if crop["mask"].sum() > 50]
    assert len(crops) == 40
    assert len(with_pv) > 20
    for crop in with_pv:
        grey = crop["image"].mean(dim=0)
        assert ((grey < (grey.min() + grey.max()) / 2) == (crop["mask"] == 1)).float().mean() > 0.98


def test_augmentation_reaches_all_eight_symmetries_and_changes_only_the_images_values():
    torch.manual_seed(0)
    image, mask = torch.full((3, 8, 8), 0.5), torch.arange(64).view(8, 8)
    results = [augment(image, mask) for _ in range(100)]
    assert len({tuple(mask.ravel().tolist()) for _, mask in results}) == 8
    assert torch.stack([image.mean() for image, _ in results]).std() > 0.03
    assert any(image.std() > 0.01 for image, _ in results)
