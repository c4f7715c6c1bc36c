"""A mask means the same to `vectorize` as to training, and each message's cure gives the right area."""

import numpy as np
import pytest
from rasterio.enums import ColorInterp

from pvlight import InputError, PvlightWarning, vectorize
from pvlight.data.dataset import DataSet, load_splits
from tests.helpers import box_mask, photo_of, read_json, save_raster

pytestmark = pytest.mark.filterwarnings("error::pvlight.PvlightWarning")
MASK, OTHER = box_mask(), box_mask(rows=(90, 110))
RGBA = {"colorinterp": [ColorInterp[name] for name in ("red", "green", "blue", "alpha")]}
WHITE = np.full_like(MASK, 255)


def painted(*layers):
    return np.uint8(sum(np.multiply.outer(colour, where) for colour, where in layers))


def mapped_pixels(path, **settings):
    return round(vectorize(path, mask=True, **settings).summary["area_m2"] * 100)


def trained_pixels(path, **settings):
    (tile,) = load_splits(DataSet(path.parents[2], **settings), ["val"])["val"]
    target = tile.read(None)[1]
    assert (tile.positive_pixels, tile.pixels) == ((target == 1).sum(), (target != 255).sum())
    assert (target == 0).sum() > target.size / 2
    return tile.positive_pixels


@pytest.fixture
def saved(tmp_path):
    for name in ("images", "masks"):
        (tmp_path / "val" / name).mkdir(parents=True)
    save_raster(tmp_path / "val/images/a.tif", photo_of(MASK))
    return lambda values, **profile: save_raster(tmp_path / "val/masks/a.tif", values, **profile)


@pytest.mark.parametrize("pixels_of", [mapped_pixels, trained_pixels])
@pytest.mark.parametrize(
    ("values", "profile"),
    [
        (MASK + 255 * OTHER, {}),
        (MASK * np.float32(255), {}),
        (np.stack([WHITE, WHITE, WHITE, 255 * MASK]), RGBA),
        (np.stack([*[255 * (MASK + OTHER)] * 3, 255 * (1 - OTHER)]), RGBA),
        (MASK + OTHER, {"valid": OTHER == 0}),
    ],
)
def test_a_plain_mask_needs_no_setting(saved, pixels_of, values, profile):
    assert pixels_of(saved(values, **profile)) == 3200


@pytest.mark.parametrize("pixels_of", [mapped_pixels, trained_pixels])
@pytest.mark.parametrize(
    ("values", "profile", "message", "cure"),
    [
        (MASK, {"nbits": 1, "photometric": "MINISWHITE"}, "83%.*--positive-values 0", {"positive_values": 0}),
        (1 - MASK, {}, "83%.*--positive-values 0", {"positive_values": 0}),
        (np.stack([0 * MASK] * 3 + [255 * MASK]), RGBA, "alpha band.*values 0", {"positive_values": 0}),
        (painted(((250, 50, 83), MASK)), {}, "0, 0xfa3253.*--mask-threshold 0", {"mask_threshold": 0}),
        (painted(((0, 0, 255), MASK), ((255, 0, 0), OTHER)), {}, "0x0000ff", {"positive_values": "0x0000ff"}),
        (
            painted(((255, 0, 0), MASK), ((255,) * 3, 1 - MASK)),
            {},
            "0xff0000",
            {"positive_values": "#FF0000"},
        ),
        (painted(((255, 0, 0), MASK)), {}, "0xff0000", {"positive_values": [0xFF0000]}),
        (MASK * np.arange(160, dtype=np.uint16), {}, "id for each.*threshold 0", {"mask_threshold": 0}),
        (MASK * 7 + OTHER * 3, {}, "0, 3, 7.*--positive-values", {"positive_values": [7]}),
        (MASK * np.float32(8) - 4, {}, "mask.threshold", {"mask_threshold": 0}),
    ],
)
def test_an_unclear_mask_is_named_and_the_cure_works(saved, pixels_of, values, profile, message, cure):
    path = saved(values, **profile)
    with pytest.raises((InputError, PvlightWarning), match=message):
        pixels_of(path)
    assert pixels_of(path, **cure) == 3200


@pytest.mark.parametrize("setting", [["--positive-values", "7"], ["positive_values=[7]"]])
def test_the_command_takes_the_values_as_a_flag_or_a_key(saved, command_line, tmp_path, setting):
    command_line("vectorize", saved(MASK * 7 + OTHER), tmp_path / "out", "--mask", *setting)
    assert read_json(tmp_path / "out/summary.json")["area_m2"] == pytest.approx(32, abs=0.01)


def test_a_stated_value_is_pv_even_if_it_is_declared_as_nodata(saved):
    with pytest.raises(InputError, match=r"positive.values.255"):
        mapped_pixels(path := saved(MASK * 255, nodata=255))
    with pytest.warns(PvlightWarning, match="no mask holds"):
        assert mapped_pixels(path, positive_values=1) == 0
    assert mapped_pixels(path, positive_values=255) == 3200


def test_255_far_from_any_1_is_not_guessed(saved):
    with pytest.raises(InputError, match=r"positive.values.1 if 255 is to be ignored"):
        mapped_pixels(path := saved(MASK + 255 * OTHER), block_size=40)
    assert mapped_pixels(path, block_size=40, positive_values=1) == 3200
    assert mapped_pixels(path, block_size=40, positive_values=[1, 255]) == 4800
