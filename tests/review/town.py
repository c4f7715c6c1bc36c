"""A town of 400 m × 400 m whose true arrays are known, and an imperfect map of it."""

import numpy as np
import shapely
from geopandas import GeoDataFrame
from rasterio import Affine
from rasterio.features import rasterize

import pvlight
from tests.helpers import FLAT_400, save_raster

WEST, NORTH, CRS = 680_000, 5_400_000, "EPSG:25832"
GRID = Affine(0.5, 0, WEST, 0, -0.5, NORTH)
KWP_PER_M2 = 0.4 / (1.722 * 1.134)


def area(west, north, east, south):
    """A rectangle, in metres from the town's top left corner."""
    return shapely.box(WEST + west, NORTH - south, WEST + east, NORTH - north)


def frame(shapes, **fields):
    return GeoDataFrame(fields, geometry=list(shapes), crs=CRS)


# Arrays of 6 m × 4 m, 33 m apart, so that some of them cross the edges of the plots of 20 m.
_ARRAYS = [area(x, y, x + 6, y + 4) for x in range(5, 390, 33) for y in range(5, 390, 33)]
FALSE, MISSED, FOUND = (
    _ARRAYS[::8],
    _ARRAYS[3::16],
    [a for n, a in enumerate(_ARRAYS) if n % 8 and n % 16 != 3],
)
TRUTH = frame([*FOUND, *MISSED])
TRUE_KWP = TRUTH.area.sum() * KWP_PER_M2


def mapped(folder, arrays=(*FOUND, *FALSE), valid=None, **options):
    mask = (
        rasterize(arrays, (800, 800), transform=GRID, dtype="uint8")
        if arrays
        else np.zeros((800, 800), "uint8")
    )
    path = save_raster(folder / "mask.tif", mask, GRID, valid=valid)
    return pvlight.vectorize(path, mask=True, **FLAT_400 | options)


def checked(review, truth=TRUTH, plots=None):
    """The review as a careful person leaves it, after the first ``plots``."""
    review.plots["checked"] = review.plots["plot"] <= (plots or len(review.plots))
    review.arrays = truth.to_crs(review.plots.crs).clip(
        review.plots[review.plots["checked"]], keep_geom_type=True
    )
    return review
