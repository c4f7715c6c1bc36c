"""The size of pixels on the ground, in any coordinate system."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pyproj import CRS, Geod, Transformer
from pyproj.exceptions import ProjError
from rasterio import Affine

from pvlight.errors import InputError
from pvlight.geo.windows import Shape

MIN_GSD, MAX_GSD = 0.002, 2.0
# Resolutions this close count as equal. A projection's scale causes such differences, which networks ignore.
_GSD_TOLERANCE = 0.02

PixelSize = tuple[float, float]
"""The height and the width of a pixel, in metres."""


def check_gsd(gsd: float | None, name: str = "--gsd") -> None:
    if gsd is None or MIN_GSD <= gsd <= MAX_GSD:
        return
    hint = f" If you meant {gsd:g} cm, give {gsd / 100:g}." if MAX_GSD < gsd < math.inf else ""
    raise InputError(f"{name} is in metres per pixel, from {MIN_GSD:g} to {MAX_GSD:g}, but is {gsd:g}.{hint}")


def same_gsd(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_GSD_TOLERANCE)


def mean_gsd(pixel_size: PixelSize) -> float:
    """Return the side of a square pixel of the same area, to 6 significant digits."""
    return float(f"{math.sqrt(pixel_size[0] * pixel_size[1]):.6g}")


def shape_at(gsd: float | None, shape: Shape, pixel_size: PixelSize | None) -> Shape:
    """Return a raster's shape at ``gsd``. The shape is unchanged if either resolution is unknown."""
    if gsd is None or pixel_size is None or all(same_gsd(size, gsd) for size in pixel_size):
        return shape
    return max(1, round(shape[0] * pixel_size[0] / gsd)), max(1, round(shape[1] * pixel_size[1] / gsd))


@lru_cache
def transformer(source: CRS | str, target: CRS | str) -> Transformer:
    try:
        return Transformer.from_crs(source, target, always_xy=True)
    except ProjError as error:
        raise InputError(
            "The raster's coordinate system is not tied to the Earth. Name the right one with --source-crs."
        ) from error


def ground_steps(transform: Affine, crs: CRS | str, pixel_xy: ArrayLike) -> NDArray[np.float64]:
    """Return (N, 2, 2) matrices that map a pixel step (x, y) at N points to metres east and true north."""
    x, y = np.asarray(pixel_xy, dtype=np.float64).reshape(-1, 2).T
    to_degrees = transformer(crs, "EPSG:4326").transform
    start = to_degrees(*(transform * (x, y)))
    columns = []
    for step in ((x + 1, y), (x, y + 1)):
        azimuth, _, metres = Geod(ellps="WGS84").inv(*start, *to_degrees(*(transform * step)))
        radians = np.radians(azimuth)
        columns.append(np.stack([np.sin(radians), np.cos(radians)], axis=-1) * metres[:, None])
    return np.stack(columns, axis=-1)


def pixel_size_of(transform: Affine, crs: CRS | str, shape: Shape) -> PixelSize:
    """Return the size of a pixel on the ground, measured at the raster's centre."""
    across, down = np.linalg.norm(ground_steps(transform, crs, [shape[1] / 2, shape[0] / 2])[0], axis=0)
    return float(down), float(across)
