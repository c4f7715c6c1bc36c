"""Which pixels are valid, where a raster lies, and what a file that is no image is called."""

import os
import struct
import zipfile
import zlib

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from geopandas import GeoDataFrame
from pyproj import CRS
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.vrt import WarpedVRT

from pvlight import InputError, PvlightWarning, measure, vectorize
from tests.geo.range_server import range_server
from tests.helpers import UTM, box_mask, fake_model, photo_of, save_picture, save_raster

pytestmark = pytest.mark.filterwarnings("error::pvlight.PvlightWarning")
BOUNDS = pytest.approx([680_002, 5_399_993, 680_010, 5_399_997], abs=0.01)
GAUSS_KRUEGER = Affine(0.1, 0, 4_468_000, 0, -0.1, 5_333_000)
OPAQUE = np.broadcast_to(np.arange(160) < 120, (120, 160))


@pytest.mark.parametrize(
    ("extra", "dtype", "white", "profile"),
    [
        (["undefined", "alpha"], "uint8", 255, {}),
        (["alpha", "alpha"], "uint8", 255, {}),
        (["alpha"], "float32", 1, {}),
        (["alpha"], "int16", 32767, {}),
        (["alpha"], "uint16", 4095, {}),
        (["alpha"], "uint8", 254, {}),
        (["alpha"], "uint8", 255, {"nodata": 255}),
    ],
)
def test_alpha_hides_the_black_void_wherever_its_band_is(tmp_path, extra, dtype, white, profile):
    colours = photo_of(box_mask()) / 255 * OPAQUE
    pixels = np.concatenate([colours, colours[: len(extra) - 1], OPAQUE[None]]) * white
    tags = [ColorInterp[name] for name in ("red", "green", "blue", *extra)]
    image = save_raster(tmp_path / "a.tif", pixels.astype(dtype), colorinterp=tags, **profile)
    (area,) = vectorize(image, fake_model(), value_range=[0, white]).arrays["area_m2"]
    assert area == pytest.approx(32, rel=0.01)


def test_a_leading_alpha_band_is_no_colour_and_no_mask_value(tmp_path):
    alpha = OPAQUE[None] * np.uint8(255)
    photo = save_raster(
        tmp_path / "photo.tif",
        np.concatenate([alpha, photo_of(box_mask()) * OPAQUE]),
        colorinterp=[ColorInterp.alpha, *[ColorInterp.undefined] * 3],
        photometric="minisblack",
    )
    assert vectorize(photo, fake_model()).arrays.total_bounds == BOUNDS
    tags = [ColorInterp.alpha, ColorInterp.gray]
    mask = save_raster(tmp_path / "mask.tif", np.stack([alpha[0], box_mask()]), colorinterp=tags)
    assert vectorize(mask, mask=True).arrays.total_bounds == BOUNDS


def test_a_half_transparent_overlay_is_a_mask(tmp_path):
    pixels = np.stack([*np.full((3, 120, 160), 255, np.uint8), box_mask() * 128])
    tags = [ColorInterp[name] for name in ("red", "green", "blue", "alpha")]
    image = save_raster(tmp_path / "a.tif", pixels, colorinterp=tags)
    assert vectorize(image, mask=True).arrays.total_bounds == BOUNDS


def test_a_nodata_colour_is_void(tmp_path):
    image = save_raster(tmp_path / "a.tif", photo_of(box_mask()) * OPAQUE)
    with rasterio.open(image, "r+") as dataset:
        dataset.update_tags(NODATA_VALUES="0 0 0")
    assert vectorize(image, fake_model()).arrays.total_bounds == BOUNDS


@pytest.mark.parametrize("sign", [-1, 1])
def test_an_extreme_float_is_nodata_even_if_stated_with_few_digits(tmp_path, sign):
    pixels = np.where(OPAQUE, box_mask(), sign * np.finfo(np.float32).max)
    image = save_raster(tmp_path / "a.tif", pixels, nodata=sign * 3.40282e38)
    assert vectorize(image, mask=True).arrays.total_bounds == BOUNDS


def test_a_long_class_code_is_named_with_all_its_digits(tmp_path):
    image = save_raster(tmp_path / "a.tif", box_mask() * np.int32(1234567))
    with pytest.raises(InputError, match="values 0, 1234567,"):
        vectorize(image, mask=True)
    assert vectorize(image, mask=True, positive_values=[1234567]).arrays.total_bounds == BOUNDS


def test_a_nodata_value_counts_beside_a_mask_band(tmp_path):
    valid = np.broadcast_to(np.arange(120)[:, None] < 100, (120, 160))
    image = save_raster(tmp_path / "a.tif", photo_of(box_mask()) * OPAQUE * valid, valid=valid, nodata=0)
    assert vectorize(image, fake_model()).summary["area_m2"] == pytest.approx(32, rel=0.01)


def test_control_points_are_named_and_warping_places_the_raster(tmp_path):
    points = [GroundControlPoint(r, c, *(UTM * (c, r))) for r in (0, 120) for c in (0, 160)]
    image = save_raster(tmp_path / "a.tif", box_mask(), None, gcps=points)
    with pytest.raises(InputError, match=r"control points.*gdalwarp"):
        vectorize(image, mask=True, gsd=0.1)
    with rasterio.open(image) as source, WarpedVRT(source, src_crs="EPSG:25832") as warped:
        rasterio.shutil.copy(warped, tmp_path / "warped.tif")
    assert vectorize(tmp_path / "warped.tif", mask=True).arrays.total_bounds == BOUNDS


@pytest.mark.parametrize(("top", "crs"), [(0, None), (120, None), (0, "EPSG:25832")])
def test_a_placeholder_transform_is_no_position(tmp_path, top, crs):
    image = save_raster(tmp_path / "a.tif", box_mask(), Affine(1, 0, 0, 0, -1, top), crs)
    with pytest.warns(PvlightWarning, match="has no position"):
        summary = vectorize(image, mask=True, gsd=0.1).summary
    assert (summary["area_m2"], summary["placed"]) == (32, False)


@pytest.mark.parametrize("crs", [None, "EPSG:4326"])
def test_a_missing_datum_is_named_with_its_error(tmp_path, crs):
    no_datum = "+proj=tmerc +lon_0=12 +x_0=4500000 +ellps=bessel"
    image = save_raster(tmp_path / "a.tif", box_mask(), GAUSS_KRUEGER, no_datum)
    with pytest.warns(PvlightWarning, match=r"100 m or more.*no datum shift.*--source-crs"):
        guessed = vectorize(image, mask=True, crs=crs)
    assert "no datum shift" in guessed.summary["warnings"][0]
    with pytest.warns(PvlightWarning, match="replaces"):
        named = vectorize(image, mask=True, source_crs="EPSG:31468")
    assert named.summary["crs"] == "EPSG:31468"
    assert not [warning for warning in named.summary["warnings"] if "datum shift" in warning]


def test_a_missing_grid_is_named_and_the_images_own_system_needs_none(tmp_path):
    image = save_raster(tmp_path / "a.tif", box_mask(), GAUSS_KRUEGER, "EPSG:31468")
    with pytest.warns(PvlightWarning, match=r"off by 3 m.*de_adv_BETA2007\.tif.*--crs"):
        vectorize(image, mask=True, crs="EPSG:4326")
    arrays = vectorize(image, mask=True, crs="EPSG:31468").arrays
    assert arrays.total_bounds[0] == pytest.approx(4_468_002, abs=0.01)
    with pytest.warns(PvlightWarning, match="polygons of the GeoDataFrame may be off by 3 m"):
        vectorize(image, mask=True, aoi=arrays.to_crs(4326))


def test_measure_names_a_missing_grid_and_the_polygons_own_system_needs_none():
    roof = shapely.box(4_468_000, 5_333_000, 4_468_008, 5_333_004)
    with pytest.warns(PvlightWarning, match=r"off by 3 m.*--crs"):
        summary = measure(roof, source_crs="EPSG:31468", crs="EPSG:4326").summary
    assert "off by 3 m" in summary["warnings"][0]
    arrays = measure(roof, source_crs="EPSG:31468", crs="EPSG:31468").arrays
    assert arrays.total_bounds == pytest.approx(roof.bounds, abs=0.01)


def test_measure_says_that_the_polygons_own_system_overrules_source_crs():
    roofs = GeoDataFrame(geometry=[shapely.box(680_000, 5_400_000, 680_008, 5_400_004)], crs=25832)
    with pytest.warns(PvlightWarning, match="EPSG:25833 is not used"):
        assert measure(roofs, source_crs="EPSG:25833").summary["crs"] == "EPSG:25832"
    assert measure(roofs, source_crs="EPSG:25832").summary["warnings"] == []


def test_longitudes_beyond_180_degrees_need_no_datum_shift(tmp_path):
    image = save_raster(tmp_path / "a.tif", box_mask(), Affine(1e-6, 0, 240, 0, -1e-6, 35), "EPSG:4326")
    summary = vectorize(image, mask=True).summary
    assert (summary["crs"], summary["warnings"]) == ("EPSG:32611", [])


@pytest.mark.parametrize(
    ("code", "x", "y"), [(31468, 4_468_000, 5_333_000), (3035, 4_400_000, 2_800_000), (2193, 1.75e6, 5.43e6)]
)
def test_an_esri_prj_file_keeps_its_own_system(tmp_path, code, x, y):
    (tmp_path / "a.pgw").write_text(f"0.1\n0\n0\n-0.1\n{x + 0.05}\n{y - 0.05}\n")
    (tmp_path / "a.prj").write_text(CRS(code).to_wkt("WKT1_ESRI"))
    arrays = vectorize(save_picture(tmp_path / "a.png", box_mask()), mask=True).arrays
    assert arrays.crs.to_epsg() == code
    assert arrays.total_bounds == pytest.approx([x + 2, y - 7, x + 10, y - 3], abs=0.01)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        (
            "a.gpkg",
            GeoDataFrame(geometry=[shapely.box(0, 0, 1, 1)], crs=4326).to_file,
            "a.gpkg cannot be read as an image",
        ),
        ("a.tif", lambda path: save_raster(path, box_mask().astype(np.complex64)), "complex numbers"),
        (
            "a.doc",
            lambda path: path.write_text("a letter"),
            "a.doc cannot be read as an image.*not recognized",
        ),
    ],
)
def test_a_file_that_is_no_image_is_named_with_the_cause(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=message):
        vectorize(tmp_path / name, mask=True)


def test_a_name_that_is_not_utf_8_is_named(tmp_path):
    image = save_raster(tmp_path / "a.tif", box_mask())
    try:
        image = image.rename(tmp_path / os.fsdecode(b"M\xfchle.tif"))
    except (OSError, UnicodeError):
        pytest.skip("this file system has only Unicode names")
    with pytest.raises(InputError, match=r"M\\xfchle\.tif is not UTF-8"):
        vectorize(image, mask=True)


def test_a_huge_truncated_picture_is_refused_before_any_block_is_read(tmp_path, monkeypatch):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 400_000, 400_000, 8, 0, 0, 0, 0))
    (tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(10**6)))
    )
    monkeypatch.delattr("pvlight.mapping.vectorize.plan_blocks")
    with pytest.raises(InputError, match="cannot be read as an image"):
        vectorize(tmp_path / "a.png", mask=True, gsd=0.1)


def test_a_raster_in_an_archive_is_read_through_gdal(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(save_raster(tmp_path / "a.tif", box_mask()), "in/a.tif")
    assert vectorize(f"/vsizip/{tmp_path}/a.zip/in/a.tif", mask=True).arrays.total_bounds == BOUNDS


@pytest.mark.parametrize("prefix", ["", "/vsicurl/"])
def test_a_cog_at_a_url_is_read_through_gdal(tmp_path, monkeypatch, prefix):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save_raster(tmp_path / "a.tif", box_mask(), driver="COG")
    with range_server(tmp_path) as address:
        url = prefix + address
        assert vectorize(f"{url}/a.tif", mask=True, out=tmp_path / "out").arrays.total_bounds == BOUNDS
        with pytest.raises(InputError, match=r"b\.tif cannot be read.*404"):
            vectorize(f"{url}/b.tif", mask=True)
