import json
import shutil
from itertools import product

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from pvlight.data.dataset import DataSet, load_splits
from pvlight.errors import InputError, PvlightWarning
from tests.helpers import box_mask, photo_of, save_picture, save_raster, save_tiles

MASK = box_mask((64, 64), (8, 24), (4, 28))


def load(root, gsd=None, pattern=None, **options):
    return load_splits(DataSet(root, gsd, pattern, **options), ["val"])["val"]


def target_of(root, **options):
    return load(root, **options)[0].read(None)[1]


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
    assert np.array_equal(target_of(root), MASK)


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
            "values 0, 0x000101",
        ),
        (lambda val: (val / "images/val0-a.png").write_text("x"), r"val0-a\.png cannot be read as an image"),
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


@pytest.mark.parametrize("value", [255, 255.0, "255"])
def test_a_manifest_can_say_that_255_is_ignored(root, value):
    save_picture(root / ROW["mask"], np.eye(64, dtype=np.uint8) * 255)
    (root / "manifest.jsonl").write_text(json.dumps(ROW | {"ignore_value": value}))
    (tile,) = load(root)
    assert (tile.positive_pixels, tile.pixels) == (0, 63 * 64)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{image", "Expecting"),
        ("[]", "one JSON object"),
        (json.dumps({"image": "a"}), '"mask" is missing'),
        (json.dumps(ROW | {"split": "dev"}), "'dev'"),
        (json.dumps(ROW | {"gsd_m": 20}), "20 cm"),
        (json.dumps(ROW | {"gsd_m": "0,2"}), "'0,2'"),
        (json.dumps(ROW | {"ignore_value": 2}), "only 255"),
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


def test_tiles_without_splits_are_dealt_by_group_and_that_is_said(tmp_path, caplog):
    for scene, part in product(range(10), "ab"):
        save_picture(tmp_path / f"images/s{scene}-{part}.png", photo_of(MASK).transpose(1, 2, 0))
        save_picture(tmp_path / f"masks/s{scene}-{part}.png", MASK * (scene < 5))
    data = DataSet(tmp_path, group_pattern="^([^-]+)-")
    with caplog.at_level("INFO"):
        splits = load_splits(data, ["train", "val", "test"])
    assert "seeded split" in caplog.text
    assert "val: 4 tiles in 2 groups, 4.69% PV pixels" in caplog.text
    groups = [{tile.group for tile in tiles} for tiles in splits.values()]
    assert [len(own) for own in groups] == [6, 2, 2]
    assert len(set().union(*groups)) == 10
    assert load_splits(data, ["test"])["test"] == splits["test"]


def test_a_manifest_without_splits_is_dealt_and_lone_tiles_warn(tmp_path):
    save_tiles(tmp_path, ["all"], count=5)
    rows = [{kind: f"all/{kind}s/all{n}-a.png" for kind in ("image", "mask")} for n in range(5)]
    (tmp_path / "manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.warns(PvlightWarning, match="group of its own"):
        assert len(load_splits(DataSet(tmp_path), ["train"])["train"]) == 3


@pytest.mark.parametrize("suffix", ["_label", "_label.bmp"])
@pytest.mark.parametrize("folder", ["masks", "images"])
def test_masks_with_a_suffix_are_read_once_it_is_given(root, folder, suffix):
    shutil.rmtree(root / "val/masks")
    save_picture(root / "val" / folder / "val0-a_label.bmp", MASK * 255)
    with pytest.raises(InputError, match=r"data\.mask_suffix=_label"):
        load(root)
    assert np.array_equal(target_of(root, mask_suffix=suffix), MASK)


def test_a_palettes_classes_are_the_same_in_a_tile_that_lacks_one(root):
    with_palette(MASK, [0, 0, 0, 255, 255, 255, 255, 0, 0]).save(root / "val/masks/val0-a.png")
    assert np.array_equal(target_of(root, positive_values=[1]), MASK)


@pytest.mark.parametrize(
    ("pv", "values", "threshold"), [(1, None, None), (211, [211], None), (211, None, 127)]
)
def test_a_masks_nodata_is_neither_background_nor_pv(root, pv, values, threshold):
    (root / "val/masks/val0-a.png").unlink()
    codes = np.where(np.eye(64), 65535, MASK.astype(np.uint16) * pv)
    save_raster(root / "val/masks/val0-a.tif", codes, nodata=65535)
    (tile,) = load(root, positive_values=values, mask_threshold=threshold)
    assert np.array_equal(tile.read(None)[1], np.where(np.eye(64), 255, MASK))
    assert tile.pixels == 64 * 63


def test_class_codes_are_listed_and_then_read_as_told(root):
    codes = np.where(np.arange(64) < 16, 211, 212) * MASK
    codes[-1], codes[-2] = 255, 7
    save_picture(root / "val/masks/val0-a.png", codes.astype(np.uint8))
    with pytest.raises(InputError, match=r"0, 7, 211, 212, 255.*--positive-values.*--mask-threshold"):
        load(root)
    target = target_of(root, positive_values=[211, 212])
    assert np.array_equal(target[:-1], MASK[:-1])
    assert (target[-1] == 255).all()
    with pytest.warns(PvlightWarning, match="names 213, which no mask holds"):
        target_of(root, positive_values=[211, 213])


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("val0-a.jpg", np.roll(MASK, 3, (0, 1)) * 255),
        ("val0-a.png", gaussian_filter(np.roll(MASK, 3, (0, 1)) * 255, 0.6)),
    ],
)
def test_jpeg_and_anti_aliased_masks_are_never_guessed(root, name, mask):
    (root / "val/masks/val0-a.png").unlink()
    save_picture(root / "val/masks" / name, mask)
    with pytest.raises(InputError, match=r"values 0, .*--positive-values.*--mask-threshold"):
        load(root)
    assert np.array_equal(target_of(root, mask_threshold=127), np.roll(MASK, 3, (0, 1)))


def test_a_split_whose_masks_hold_no_1_is_read_like_the_rest_of_its_data_set(tmp_path):
    save_tiles(tmp_path, ["train", "val"], count=1)
    save_picture(tmp_path / "train/masks/train0-a.png", np.where(np.eye(64), 255, MASK).astype(np.uint8))
    assert np.array_equal(target_of(tmp_path), MASK * 255)
