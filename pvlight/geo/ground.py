"""Measuring on the ground: the size of a pixel in metres, and how well a change of datum keeps positions.

A map's unit is not a metre on the ground: it may be a degree or a foot, or be stretched as in Web Mercator.
So every length here is measured on the WGS 84 ellipsoid. The ground sample distance (GSD) is a pixel's side.
"""

import math
import warnings
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pyproj import CRS, Geod, Transformer
from pyproj.exceptions import ProjError
from pyproj.transformer import AreaOfInterest, TransformerGroup
from rasterio import Affine

from pvlight.errors import InputError
from pvlight.geo.windows import Shape

MIN_GSD, MAX_GSD = 0.002, 2.0
# Resolutions this close count as equal. A projection's scale causes such differences, which networks ignore.
_GSD_TOLERANCE = 0.02
# Most national systems are tied to WGS 84 only this closely, so no grid would do better.
_USUAL_ACCURACY_M = 1.0

PixelSize = tuple[float, float]
"""The height and the width of a pixel, in metres."""


def check_gsd(gsd: float | None, name: str = "--gsd") -> None:
    """Refuse a resolution that no aerial image has. None stands for one that is not stated."""
    if gsd is None or MIN_GSD <= gsd <= MAX_GSD:
        return
    hint = f" If you meant {gsd:g} cm, give {gsd / 100:g}." if MAX_GSD < gsd < math.inf else ""
    raise InputError(f"{name} is in metres per pixel, from {MIN_GSD:g} to {MAX_GSD:g}, but is {gsd:g}.{hint}")


def same_gsd(one: float, other: float) -> bool:
    """Return whether two resolutions are too close for a network to tell apart."""
    return math.isclose(one, other, rel_tol=_GSD_TOLERANCE)


def mean_gsd(pixel_size: PixelSize) -> float:
    """Return the side of a square pixel of the same area, to 6 significant digits."""
    return float(f"{math.sqrt(pixel_size[0] * pixel_size[1]):.6g}")


def shape_at(gsd: float | None, shape: Shape, pixel_size: PixelSize | None) -> Shape:
    """Return a raster's shape at ``gsd``. The shape is unchanged if either resolution is unknown."""
    if gsd is None or pixel_size is None or all(same_gsd(size, gsd) for size in pixel_size):
        return shape
    return max(1, round(shape[0] * pixel_size[0] / gsd)), max(1, round(shape[1] * pixel_size[1] / gsd))


def pixel_size_of(transform: Affine, crs: CRS | str, shape: Shape) -> PixelSize:
    """Return the size of a pixel on the ground, measured at the raster's centre."""
    across, down = np.linalg.norm(ground_steps(transform, crs, [shape[1] / 2, shape[0] / 2])[0], axis=0)
    return float(down), float(across)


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


@lru_cache
def transformer(source: CRS | str, target: CRS | str) -> Transformer:
    """Return the conversion between two systems, which takes x or the longitude first."""
    try:
        return Transformer.from_crs(source, target, always_xy=True)
    except ProjError as error:
        raise InputError(
            "The raster's coordinate system is not tied to the Earth. Name the right one with --source-crs."
        ) from error


def datum_cautions(source: CRS, target: CRS, xy: Sequence[float], what: str, cure: str) -> list[str]:
    """Return a message if PROJ converts ``source`` to ``target`` worse than it could, or else none.

    Args:
        xy: Where the conversion is used, in the coordinates of ``source``.
        what: What is converted, as the subject of the message.
        cure: How to do without the conversion.
    """
    place = transformer(source, "EPSG:4326").transform(xy[0], xy[1])
    if source == target or not np.isfinite(place).all():
        return []
    place = (place[0] + 180) % 360 - 180, place[1]  # Some rasters count longitudes from 0 to 360.
    # Older releases of PROJ find no datum shift for an area that is a single point.
    west, south, east, north = np.clip([place, np.add(place, 1e-4)], (-180, -90), (180, 90)).ravel()
    with warnings.catch_warnings(action="ignore"):  # pyproj warns of a missing grid in its own words.
        group = TransformerGroup(source, target, area_of_interest=AreaOfInterest(west, south, east, north))
    systems = f"from {source.name!r} to {target.name!r}"
    used = group.transformers[0] if group.transformers else None
    # Where it knows no datum shift, PROJ falls back in silence to a "ballpark" operation without one.
    if used is None or "ballpark" in used.description.lower():
        # Systems on the ellipsoids of satellite geodesy nearly always have a datum close to WGS 84.
        is_modern = _has_modern_ellipsoid(source) and _has_modern_ellipsoid(target)
        error = "a metre or two, and rarely far more" if is_modern else "100 m or more"
    elif used.accuracy > _USUAL_ACCURACY_M and not group.best_available:
        error = f"{used.accuracy:g} m"
    else:
        return []
    if not group.best_available:
        grids = [grid.short_name for grid in group.unavailable_operations[0].grids if not grid.available]
        return [
            f"{what} may be off by {error}, because the best datum shift {systems} needs a grid that is "
            f"missing. Put {' and '.join(grids)} from cdn.proj.org into the folder that "
            f"`pyproj -v` shows as user_data_dir, or {cure}."
        ]
    return [
        f"{what} may be off by {error}, because no datum shift is known {systems}. Name a coordinate "
        "system with its datum, by its EPSG code: with --source-crs for an image, or in a vector file."
    ]


def _has_modern_ellipsoid(crs: CRS) -> bool:
    return crs.ellipsoid is not None and crs.ellipsoid.semi_major_metre == 6378137
