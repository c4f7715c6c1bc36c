"""Roofs whose planes are known. Places are metres east and true north of one point on the ellipsoid."""

import numpy as np
import shapely
from geopandas import GeoDataFrame
from pyproj import CRS, Transformer
from rasterio import Affine

from tests.helpers import save_raster

MODULE_M2 = 1.722 * 1.134


def ground_at(longitude=8.0, latitude=45.0):
    return CRS(f"+proj=aeqd +lon_0={longitude} +lat_0={latitude} +datum=WGS84")


def features(shapes, crs="EPSG:32632", ground=None, **fields):
    return GeoDataFrame(fields, geometry=list(shapes), crs=ground or ground_at()).to_crs(crs)


def rise(degrees):
    return np.tan(np.radians(degrees))


def gable(x, y, south=35, north=35):
    """A house of 16 × 12 m, whose ridge runs from west to east."""
    return np.where((abs(x) < 8) & (abs(y) < 6), 14 - np.where(y < 0, -y * rise(south), y * rise(north)), 0)


def hip(x, y):
    """The same house with faces of 40° to the south and north, and of 50° to the east and west."""
    return np.minimum(gable(x, y, 40, 40), np.maximum(14 - 6 * rise(40) + (8 - abs(x)) * rise(50), 0))


def flat(x, y):
    return gable(x, y, 1, 1)


def save_surface(
    path, heights, crs="EPSG:32632", ground=None, pixel=0.25, side_m=60, scale=1, noise=0.03, **profile
):
    """Write ``heights(x, y)`` with noise. ``pixel`` is in the units of ``crs``."""
    to_map = Transformer.from_crs(ground or ground_at(), crs, always_xy=True)
    west, south, east, north = to_map.transform_bounds(*np.array([-1, -1, 1, 1]) * side_m / 2)
    transform = Affine(pixel, 0, west, 0, -pixel, north)
    rows, columns = np.indices((int((north - south) / pixel), int((east - west) / pixel))) + 0.5
    x, y = to_map.transform(*(transform * (columns, rows)), direction="INVERSE")
    values = (200 + heights(x, y) + np.random.default_rng(0).normal(0, noise, x.shape)) * scale
    dtype = profile.pop("dtype", "float32")
    return save_raster(path, values.astype(dtype), transform, profile.pop("stated_crs", crs), **profile)


SOUTH, NORTH = shapely.box(-4, -5, 4, -1), shapely.box(-4, 1, 4, 5)
