"""A street of twelve houses with an array of 8 × 4 m each, and every further input of a map of it."""

import numpy as np
import shapely
from geopandas import GeoDataFrame
from pandas.testing import assert_frame_equal
from rasterio import Affine
from rasterio.features import rasterize

import pvlight
from tests.helpers import FLAT_400, save_raster
from tests.inventory.weather_files import save_epw

GRID, SHAPE = Affine(0.5, 0, 500_000, 0, -0.5, 5_400_000), (120, 160)


def box(left, top, width, height):
    """A rectangle, in metres from the top left corner."""
    return shapely.box(GRID.c + left, GRID.f - top - height, GRID.c + left + width, GRID.f - top)


def features(shapes, **fields):
    return GeoDataFrame(fields, geometry=list(shapes), crs=25832)


TRUTH = [box(left + 6, top + 8, 8, 4) for top in (0, 20, 40) for left in (0, 20, 40, 60)]
FOUND = TRUTH[:-1]
"""The mask misses the last array."""
ZONES = features([box(0, 0, 40, 60), box(40, 0, 40, 60)], name=["007", "12-01-05"])


def kwp_at(tilt_deg, module_wp=400):
    """The capacity of one array."""
    return round(32 / np.cos(np.radians(tilt_deg)) / (1.722 * 1.134)) * module_wp / 1000


def mask_of(arrays):
    return rasterize(arrays, SHAPE, transform=GRID, dtype="uint8")


def save_mask(path, arrays=FOUND):
    return save_raster(path, mask_of(arrays), GRID)


def save_heights(path, tilt_deg=40, last_tilt_deg=None):
    """Each house has a roof that faces south."""
    y, x = (np.indices(SHAPE) + 0.5) / 2
    tilts = np.where((y > 40) & (x > 60), last_tilt_deg or tilt_deg, tilt_deg)
    is_house = (abs(y % 20 - 10) < 4) & (abs(x % 20 - 10) < 6)
    heights = 100.013 + is_house * (3 + (14 - y % 20) * np.tan(np.radians(tilts)))
    return save_raster(path, heights.astype("float32"), GRID)


def save_inputs(folder):
    folder.mkdir()
    save_mask(folder / "mask.tif")
    save_heights(folder / "dsm.tif")
    save_epw(folder / "year.epw", latitude=48.7)
    ZONES.to_file(folder / "zones.gpkg")
    houses = [one.buffer(2, join_style="mitre") for one in TRUTH]
    features(houses, name=[f"{number:03}" for number in range(12)]).to_file(folder / "houses.gpkg")
    features(shapely.centroid(TRUTH[2:]), kwp=np.linspace(7.5, 8.5, 10)).to_file(folder / "plants.gpkg")
    earlier = features([*TRUTH[3:], box(1, 1, 3, 3)], id=np.arange(10) + 101)
    pvlight.measure(earlier, **FLAT_400).write(folder / "earlier")
    return folder


def layers(folder):
    """The keyword arguments that give every further input."""
    return {
        "zones": folder / "zones.gpkg",
        "zone_field": "name",
        "dsm": folder / "dsm.tif",
        "buildings": folder / "houses.gpkg",
        "building_field": "name",
        "weather": folder / "year.epw",
        "previous": folder / "earlier",
        "register": folder / "plants.gpkg",
        "register_field": "kwp",
    }


def mapped(folder, **options):
    return pvlight.vectorize(folder / "mask.tif", mask=True, **FLAT_400 | options)


def review_of(pv_map, truth=TRUTH):
    """A review of all the ground, as a careful person leaves it."""
    review = pvlight.draw_sample(pv_map)
    review.plots["checked"] = True
    review.arrays = features(truth).to_crs(review.plots.crs)
    return review


def assert_same_map(one, other, but=()):
    ignored = {"files", "warnings", *but}
    assert {key: one.summary[key] for key in one.summary.keys() - ignored} == {
        key: other.summary[key] for key in other.summary.keys() - ignored
    }
    for name in ("arrays", "zones", "buildings", "gone", "register"):
        ours, theirs = getattr(one, name), getattr(other, name)
        assert (ours is None) == (theirs is None), name
        if ours is not None:
            assert_frame_equal(ours, theirs, check_exact=True, obj=name)
