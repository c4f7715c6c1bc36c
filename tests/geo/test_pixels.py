import numpy as np
import pytest
import rasterio.shutil
from PIL import Image
from rasterio.enums import ColorInterp

from pvlight.errors import InputError
from pvlight.geo.mosaic import assemble
from pvlight.geo.pixels import Colours, check_colours, read_mosaic, read_rgb
from pvlight.geo.raster import describe
from pvlight.geo.windows import window_at
from tests.helpers import UTM, save_picture, save_raster

RGB = np.random.default_rng(0).integers(1, 256, size=(3, 40, 60), dtype=np.uint8)
INFRARED = np.random.default_rng(1).integers(0, 256, size=(1, 40, 60), dtype=np.uint8)
INFRARED[:, 10:20, 10:30] = 0  # Modules are dark in the infrared.
VALID = np.broadcast_to(np.arange(60) >= 20, (40, 60))
RED, GREEN, BLUE, ALPHA = ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.alpha


def read_as(path, **settings):
    mosaic, colours = assemble([path], None, None, None), Colours(**settings)
    check_colours(mosaic.sheets, colours)
    shape = mosaic.georeference.shape
    return read_mosaic(mosaic.sheets, shape, shape, window_at(0, 0, shape), colours, {})


@pytest.mark.parametrize("shape", [(13, 17), (27, 41), (55, 83), (200, 61)])
def test_resampling_is_pillows_bilinear_and_the_same_in_any_part(tmp_path, monkeypatch, shape):
    path = save_raster(tmp_path / "a.tif", RGB)
    whole = read_rgb(path, shape)[0]
    expected = Image.fromarray(RGB.transpose(1, 2, 0)).resize(shape[::-1], Image.Resampling.BILINEAR)
    assert np.abs(whole.transpose(1, 2, 0).astype(int) - expected).max() <= 1
    monkeypatch.setattr("pvlight.geo.pixels._READ_PX", 16)
    monkeypatch.setattr("pvlight.geo.pixels._STRIP_PX", 5)
    part = slice(3, shape[0]), slice(5, 16)
    assert np.array_equal(read_rgb(path, shape, part)[0], whole[:, *part])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {"driver": "COG"}),
        ("a.jp2", {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100}),
        ("a.vrt", {"driver": "VRT"}),
        ("a.png", {"driver": "PNG"}),
        ("zip+file: a?b#c!.tif", {"driver": "GTiff"}),
    ],
)
def test_every_format_gives_the_same_pixels_and_position(tmp_path, name, options):
    rasterio.shutil.copy(save_raster(tmp_path / "source.tif", RGB), tmp_path / f"copy{name[-4:]}", **options)
    for path in tmp_path.glob("copy*"):
        path.rename(tmp_path / path.name.replace("copy", name[:-4]))
    assert np.array_equal(read_rgb(tmp_path / name)[0], RGB)
    assert describe(tmp_path / name).transform.almost_equals(UTM)


@pytest.mark.parametrize(
    "tags", [[RED, GREEN, BLUE, ALPHA], [ColorInterp.gray] + [ColorInterp.undefined] * 3]
)
@pytest.mark.parametrize("shape", [None, (20, 30), (57, 85)])
def test_infrared_is_neither_colour_nor_transparency(tmp_path, tags, shape):
    path = save_raster(
        tmp_path / "a.tif", np.concatenate([RGB, INFRARED]), colorinterp=tags, photometric="MINISBLACK"
    )
    rgb, valid = read_rgb(path, shape)
    assert valid.all()
    plain = save_raster(tmp_path / "b.tif", RGB)
    assert rgb.astype(int) == pytest.approx(read_rgb(plain, shape)[0], abs=1)
    part = slice(7, 18), slice(5, 29)
    assert read_rgb(path, shape, part)[0].astype(int) == pytest.approx(rgb[:, *part], abs=1)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: save_raster(
            path, np.concatenate([RGB * VALID, VALID[None] * np.uint8(255)]), alpha="YES"
        ),
        lambda path: save_raster(path, RGB * VALID, nodata=0),
        lambda path: save_raster(path, RGB * VALID, valid=VALID),
    ],
)
def test_alpha_nodata_and_a_mask_band_all_mark_the_void(tmp_path, save):
    rgb, valid = read_rgb(save(tmp_path / "a.tif"))
    assert np.array_equal(valid, VALID)
    assert np.array_equal(rgb[:, VALID], RGB[:, VALID])
    assert rgb[:, ~VALID].min() > 100


@pytest.mark.parametrize("shape", [(27, 41), (55, 83)])
def test_resampling_draws_no_dark_line_along_the_void(tmp_path, shape):
    rgb, valid = read_rgb(save_raster(tmp_path / "a.tif", np.full_like(RGB, 200) * VALID, valid=VALID), shape)
    assert valid.mean() == pytest.approx(2 / 3, abs=0.02)
    assert (rgb[:, valid] == 200).all()


def test_one_band_at_the_nodata_value_makes_no_void(tmp_path):
    assert read_rgb(save_raster(tmp_path / "a.tif", RGB * np.uint8([[[0]], [[1]], [[1]]]), nodata=0))[1].all()


def test_bands_come_from_their_tags_or_from_the_user(tmp_path):
    tagged = save_raster(
        tmp_path / "a.tif", RGB[::-1], colorinterp=[BLUE, GREEN, RED], photometric="MINISBLACK"
    )
    many = save_raster(tmp_path / "b.tif", np.concatenate([INFRARED, RGB[::-1], INFRARED]))
    assert np.array_equal(read_rgb(tagged)[0], RGB)
    assert np.array_equal(read_as(many, bands=[4, 3, 2])[0], RGB)
    with pytest.raises(InputError, match="--bands R,G,B"):
        read_rgb(many)
    with pytest.raises(InputError, match="1 to 5"):
        read_as(many, bands=[1, 2, 6])


@pytest.mark.parametrize(("dtype", "white"), [("uint16", 65535), ("uint16", 4095), ("float32", 1)])
def test_deep_pixels_ask_for_their_range_and_then_equal_8_bits(tmp_path, dtype, white):
    path = save_raster(tmp_path / "a.tif", (RGB * (white / 255)).astype(dtype))
    with pytest.raises(InputError, match="--value-range"):
        read_rgb(path)
    assert np.array_equal(read_as(path, value_range=[0, white])[0], RGB)
    for wrong in (white * 16, white / 255):
        with pytest.raises(InputError, match="nearly all black or white"):
            read_as(path, value_range=[0, wrong])


def test_nan_is_void(tmp_path):
    path = save_raster(tmp_path / "a.tif", np.where(VALID, RGB / 255, np.nan))
    assert np.array_equal(read_as(path, value_range=[0, 1])[1], VALID)


def test_a_palette_picture_gives_its_colours(tmp_path):
    picture = Image.fromarray(RGB.transpose(1, 2, 0)).quantize(50)
    picture.save(tmp_path / "a.png")
    assert np.array_equal(read_rgb(tmp_path / "a.png")[0].transpose(1, 2, 0), picture.convert("RGB"))


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "jp2"])
def test_a_truncated_image_is_an_error(tmp_path, suffix):
    path = save_picture(tmp_path / f"a.{suffix}", np.tile(RGB.transpose(1, 2, 0), (5, 5, 1)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match="cannot be read as an image"):
        read_rgb(path)
