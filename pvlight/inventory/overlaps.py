"""Making polygons that people drew fit for adding up."""

from itertools import groupby

import numpy as np
import shapely

from pvlight.errors import warn
from pvlight.geo.clipping import Polygons

# Polygons that were snapped together overlap by rounding. Less than this share of one is not worth a warning.
_SLIVER = 1e-3


def polygonal(shapes: Polygons) -> Polygons:
    """Drop the points and lines that cutting leaves in a shape."""
    return shapely.buffer(shapes, 0, out=shapes.copy(), where=~np.isin(shapely.get_type_id(shapes), (3, 6)))


def repaired(polygons: Polygons, name: str) -> Polygons:
    """Make each invalid polygon the area that its rings enclose, with a warning."""
    if not (is_invalid := ~shapely.is_valid(polygons)).any():
        return polygons
    warn(
        f"{is_invalid.sum():,} polygon(s) in {name} are invalid, as those that cross themselves are. The "
        f"first is in row {is_invalid.argmax() + 1} of its table. Each counts with the area that it encloses."
    )
    polygons = polygons.copy()
    polygons[is_invalid] = shapely.make_valid(polygons[is_invalid], method="structure", keep_collapsed=False)
    return polygons


def without_overlaps(polygons: Polygons, name: str) -> Polygons:
    """Cut from each polygon what earlier ones cover, with a warning. One that they cover becomes empty."""
    later, earlier = shapely.STRtree(polygons).query(polygons, predicate="intersects")
    trimmed = polygons.copy()
    for own, pairs in groupby(
        zip(later[earlier < later], earlier[earlier < later], strict=True), key=lambda pair: pair[0]
    ):
        rest = polygons[own].difference(shapely.union_all(polygons[[other for _, other in pairs]]))
        trimmed[own] = rest if rest.area > _SLIVER * polygons[own].area else shapely.Polygon()
    if (is_cut := shapely.area(trimmed) < (1 - _SLIVER) * shapely.area(polygons)).any():
        warn(
            f"{is_cut.sum():,} polygon(s) in {name} overlap others. The first is in row "
            f"{is_cut.argmax() + 1} of its table. The area that they share counts once."
        )
    return trimmed
