"""Which ground a map searched, and that its arrays, zones, plots and changes are all of that ground."""

import os

import numpy as np
import pytest
import shapely
from geopandas import GeoDataFrame
from rasterio import Affine
from rasterio.enums import ColorInterp
from scipy.ndimage import gaussian_filter, maximum_filter

from pvlight import IncompleteError, InputError, draw_sample, read_map, vectorize
from tests.helpers import fake_model, photo_of, save_raster

pytestmark = pytest.mark.usefixtures("undrawn")
LEFT, TOP = 680_000, 5_400_000
PLACE = Affine(0.5, 0, LEFT, 0, -0.5, TOP)
RGBA = {"colorinterp": [ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.alpha]}
# On 80 × 120 m, an array of 8 × 4 m in each square of 20 m.
ROWS, COLUMNS = np.indices((160, 240))
PV = (abs(ROWS % 40 - 19.5) < 4) & (abs(COLUMNS % 40 - 19.5) < 8)
WEST = COLUMNS < 160


def box(left, right, bottom=80):
    return shapely.box(LEFT + left, TOP - bottom, LEFT + right, TOP)


def zones():
    areas = GeoDataFrame({"name": ["west", "east"]}, geometry=[box(0, 80), box(80, 120)], crs=25832)
    return {"zones": areas, "zone_field": "name"}


def as_bytes(*bands):
    return np.array(bands, np.uint8).squeeze()


def blurred(pv, sigma=1):
    soft = gaussian_filter(pv.astype(np.float32), sigma)
    return np.where(soft > 0.02, soft, np.float32(np.nan))


# Each makes a mask's pixels, its file's profile and the options to read it, from which pixels are PV.
VOID_BACKGROUNDS = {
    "nodata 0": lambda pv: (as_bytes(pv), {"nodata": 0}, {}),
    "nodata -9999": lambda pv: (np.where(pv, 1, -9999).astype(np.int16), {"nodata": -9999}, {}),
    "alpha": lambda pv: (as_bytes(*[255 * pv] * 4), RGBA, {}),
    "mask band": lambda pv: (as_bytes(pv), {"valid": pv}, {}),
    "NaN around blurred edges": lambda pv: (blurred(pv), {}, {}),
    "NaN around wide blurs": lambda pv: (blurred(pv, 4), {}, {"threshold": 0.4}),
    "255 around roofs": lambda pv: (
        as_bytes(np.where(maximum_filter(pv, 17), 1 + pv, 255)),
        {"nodata": 255},
        {"positive_values": 2},
    ),
    "0 beside other classes": lambda pv: (
        as_bytes(np.where(pv, 7, 3 * (ROWS % 40 < 12))),
        {"nodata": 0},
        {"positive_values": [7]},
    ),
}
# The same for masks whose eastern third is a true gap.
GAPS = {
    "nodata 255": lambda pv: (as_bytes(np.where(WEST, pv, 255)), {"nodata": 255}, {}),
    "NaN": lambda pv: (np.where(WEST, 0.9 * pv + 0.01, np.nan), {}, {}),
    "0 beside probabilities": lambda pv: (WEST * (0.9 * pv + 0.01), {"nodata": 0}, {}),
    "0 beside a class of ground": lambda pv: (
        as_bytes(WEST * (1 + pv)),
        {"nodata": 0},
        {"positive_values": 2},
    ),
    "a mask band beside nodata 0": lambda pv: (as_bytes(pv), {"nodata": 0, "valid": WEST}, {}),
}


@pytest.mark.parametrize("kind", [*VOID_BACKGROUNDS, *GAPS])
def test_a_masks_void_background_is_searched_and_its_gaps_are_not(tmp_path, kind):
    earlier = vectorize(save_raster(tmp_path / "earlier.tif", as_bytes(PV), PLACE), mask=True)
    pixels, profile, options = (VOID_BACKGROUNDS | GAPS)[kind](PV & (ROWS < 80))
    image = save_raster(tmp_path / "a.tif", pixels, PLACE, **profile)
    pv_map = vectorize(image, mask=True, block_size=80, previous=earlier, **zones(), **options)
    columns, east = (4, 0) if kind in GAPS else (6, 1)
    assert (len(pv_map.arrays), len(pv_map.gone)) == (2 * columns, 2 * columns)
    assert pv_map.zones["mapped_share"].tolist() == [1, east]
    assert draw_sample(pv_map).plots.union_all().area == pytest.approx(80 * 20 * columns)


@pytest.mark.parametrize("nodata", [0, None])
def test_a_masks_background_does_not_cover_the_arrays_of_another_sheet(tmp_path, nodata):
    for name, part in (("a.tif", WEST), ("b.tif", ~WEST)):
        save_raster(tmp_path / name, as_bytes(PV & part), PLACE, nodata=nodata)
    assert len(vectorize(tmp_path, mask=True).arrays) == 24


def test_a_mask_that_is_mostly_gaps_says_so(tmp_path):
    image = save_raster(tmp_path / "a.tif", as_bytes(PV), PLACE, valid=COLUMNS < 40)
    with pytest.warns(match=r"Only 17% of .*a\.tif was searched"):
        vectorize(image, mask=True)


def test_one_sheet_may_have_a_void_background_and_another_a_gap(tmp_path):
    save_raster(tmp_path / "a.tif", as_bytes(np.where(ROWS < 120, PV, 9)[:, :160]), PLACE, nodata=9)
    east = as_bytes(np.where(PV, 1, 9)[:, 160:])
    save_raster(tmp_path / "b.tif", east, PLACE * Affine.translation(160, 0), nodata=9)
    assert vectorize(tmp_path, mask=True, **zones()).zones["mapped_share"].tolist() == [0.75, 1]


def test_a_masks_white_collar_is_refused_and_both_cures_work(tmp_path):
    image = save_raster(tmp_path / "a.tif", as_bytes(255 * (PV | (COLUMNS >= 200))), PLACE)
    with pytest.raises(InputError, match=r"collar.*--aoi.*--positive-values 255"):
        vectorize(image, mask=True)
    assert len(vectorize(image, mask=True, aoi=box(0, 99)).arrays) == 20
    assert len(vectorize(image, mask=True, positive_values=255).arrays) == 21


@pytest.mark.parametrize("block_size", [48, 2560])
def test_a_sheet_that_is_readable_in_part_is_left_out_of_everything(tmp_path, block_size):
    # An array lies across the border of the sheets, at 90 m.
    save_raster(tmp_path / "a.tif", as_bytes(PV[:, :180]), PLACE)
    east = save_raster(
        tmp_path / "b.tif", as_bytes(PV[:, 180:]), PLACE * Affine.translation(180, 0), blockysize=8
    )
    os.truncate(east, east.stat().st_size * 2 // 3)
    with pytest.raises(IncompleteError), pytest.warns(match=r"b\.tif"):
        vectorize(tmp_path, mask=True, block_size=block_size, out=tmp_path / "map", **zones())
    pv_map = read_map(tmp_path / "map")
    assert pv_map.zones["mapped_share"].tolist() == [1, 0.25]
    assert pv_map.zones["area_m2"].tolist() == pytest.approx([16 * 32, 4 * 16], rel=0.01)
    plots = draw_sample(pv_map).plots.union_all()
    assert plots.symmetric_difference(box(0, 90)).area < 1
    assert pv_map.arrays.within(plots.buffer(0.01)).all()


@pytest.mark.parametrize(
    ("colour", "profile"),
    [(0, {}), (255, {}), ([255, 0, 255], {}), (0, {"compress": "jpeg", "jpeg_quality": 95, "tiled": True})],
)
@pytest.mark.parametrize("is_on_top", [True, False])
def test_imagery_beats_a_collar_that_is_not_declared(tmp_path, colour, profile, is_on_top):
    photo = photo_of(PV)
    save_raster(tmp_path / "b.tif", photo[..., 160:], PLACE * Affine.translation(160, 0))
    collared = np.where(WEST, photo, np.uint8(colour).reshape(-1, 1, 1))
    save_raster(tmp_path / ("c.tif" if is_on_top else "a.tif"), collared, PLACE, **profile)
    summary = vectorize(tmp_path, fake_model(gsd=0.5), tta="none").summary
    assert (summary["arrays"], summary["area_m2"]) == (24, pytest.approx(24 * 32, rel=0.01))


def test_a_collar_is_not_searched_and_a_white_roof_is(tmp_path):
    model = fake_model(gsd=0.5)
    earlier = vectorize(save_raster(tmp_path / "a.tif", photo_of(PV), PLACE), model, tta="none")
    photo = np.where(WEST, photo_of(PV), np.uint8(255))
    photo[:, 50:70, 50:70] = 255
    image = save_raster(tmp_path / "b.tif", photo, PLACE)
    pv_map = vectorize(image, model, tta="none", previous=earlier, **zones())
    assert (len(pv_map.arrays), len(pv_map.gone)) == (15, 1)
    assert pv_map.zones["mapped_share"].tolist() == [1, 0]


def test_the_ground_is_the_same_in_any_blocks_and_has_no_specks(tmp_path):
    valid = (ROWS + COLUMNS < 300) & ((ROWS % 7 > 0) | (COLUMNS % 5 > 0))
    image = save_raster(tmp_path / "a.tif", as_bytes(PV), PLACE, valid=valid)
    whole, cut = (vectorize(image, mask=True, block_size=size).frame.ground for size in (2560, 37))
    assert whole.area.wkb == cut.area.wkb
    assert whole.area_m2 == pytest.approx(80 * 120 - 50 * 50 / 2, rel=0.01)
