"""A hamlet of 60 m × 40 m with its photo, and a map of it that needs each kind of correction once."""

import numpy as np
import shapely
from rasterio import Affine
from rasterio.features import rasterize
from shapely import affinity

import pvlight
from pvlight.review.review import as_review
from tests.helpers import FLAT_400, save_raster
from tests.review.town import NORTH, WEST, area

GRID = Affine(0.125, 0, WEST, 0, -0.125, NORTH)
SHAPE = 320, 480
# In each of two cells, the map has a right array and a false one, and lacks one. So any first plot has these.
RIGHT, FALSE = area(2, 2, 8, 6), area(12, 2, 16, 5)
MISSED = affinity.rotate(area(6, 11, 14, 15), 20)
CELL_OFFSETS_M = 0, 20
FAR = area(45, 25, 53, 30)


def at(east, south):
    """A point, in metres from the hamlet's top left corner."""
    return WEST + east, NORTH - south


def in_cells(*shapes):
    return [affinity.translate(shape, offset) for offset in CELL_OFFSETS_M for shape in shapes]


TRUTH = shapely.union_all([*in_cells(RIGHT, MISSED), FAR])


def photo(arrays, shape=SHAPE, grid=GRID):
    """Blue modules with light frames, on noisy red."""
    rows, columns = np.indices(shape)
    frames = (rows % 13 == 0) | (columns % 8 == 0)
    modules = np.where(frames, 150, np.array([50, 70, 120])[:, None, None])
    colours = np.where(
        rasterize([arrays], shape, transform=grid), modules, np.array([170, 110, 90])[:, None, None]
    )
    return (colours + np.random.default_rng(0).normal(0, 4, colours.shape)).astype(np.uint8)


def write_hamlet(folder):
    """Write photo.tif and the folder map, whose review has two plots and one square."""
    save_raster(folder / "photo.tif", photo(TRUTH), GRID)
    mask = save_raster(
        folder / "mask.tif", rasterize(in_cells(RIGHT, FALSE), SHAPE, transform=GRID, dtype="uint8"), GRID
    )
    return pvlight.vectorize(mask, mask=True, out=folder / "map", **FLAT_400)


def stored(out):
    """Return the ticks in a review's file, and the area of its arrays."""
    review = as_review(out)
    arrays = review.arrays.dropna(subset="geometry").to_crs(review.plots.crs)
    assert arrays.is_valid.all()
    assert np.isclose(arrays.area.sum(), arrays.union_all().area), "Arrays overlap."
    return review.plots["checked"].tolist(), arrays.union_all()


def is_same(shape, *expected, within_m2=1.0):
    return (shape ^ shapely.union_all(expected)).area < within_m2
