"""Putting a review's corrections into the arrays of its map. All shapes are in the pixels of one grid."""

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, concat

from pvlight.geo.clipping import Polygons
from pvlight.inventory.ids import complete_ids, highest_number
from pvlight.inventory.measuring import Assumptions
from pvlight.inventory.overlaps import polygonal

# Rounding leaves gaps and slivers narrower than this along the plots' edges.
_SLIVER_PX = 0.02


def cut_by(plots: Polygons, shapes: Polygons) -> GeoDataFrame:
    """Return the piece of each ``shape`` in each ``plot`` that it overlaps."""
    shape, plot = shapely.STRtree(plots).query(shapes, predicate="intersects")
    pieces = polygonal(shapely.intersection(plots[plot], shapes[shape]))
    return GeoDataFrame({"plot": plot, "shape": shape}, geometry=pieces)[shapely.area(pieces) > 0]


def corrected_outlines(arrays: GeoDataFrame, plots: Polygons, checked: Polygons) -> GeoDataFrame:
    """Return the arrays that lie in ``plots``, with the ``checked`` pieces in place of their parts there.

    An array keeps its id and its fields. If it was split, its largest part does, and new arrays get none.
    """
    outlines, area = (
        arrays.geometry.to_numpy(),
        shapely.union_all(plots).buffer(_SLIVER_PX, join_style="mitre"),
    )
    parts = shapely.buffer(
        [*shapely.difference(outlines, area), *checked], 2 * _SLIVER_PX, join_style="mitre"
    )
    joined = shapely.get_parts(shapely.union_all(parts).buffer(-2 * _SLIVER_PX, join_style="mitre"))
    joined = joined[shapely.area(joined) > 0]

    new, old = shapely.STRtree(outlines).query(joined, predicate="intersects")
    pairs = DataFrame(
        {"new": new, "old": old, "shared": shapely.area(shapely.intersection(joined[new], outlines[old]))}
    )
    pairs = (
        pairs[pairs["shared"] > 0]
        .sort_values("shared", ascending=False)
        .drop_duplicates("new")
        .drop_duplicates("old")
    )
    new, old = pairs["new"].to_numpy(), pairs["old"].to_numpy()
    difference = shapely.area(joined[new]) + shapely.area(outlines[old]) - 2 * pairs["shared"].to_numpy()
    joined[new] = np.where(
        difference < _SLIVER_PX * shapely.length(outlines[old]), outlines[old], joined[new]
    )
    fields = arrays.drop(columns="geometry").iloc[old].set_axis(new)
    fields = fields.assign(id=fields["id"].convert_dtypes()).reindex(range(len(joined)))
    return GeoDataFrame(fields, geometry=joined)


def corrected_map(
    arrays: GeoDataFrame, replaced: NDArray[np.intp], corrected: GeoDataFrame, assumptions: Assumptions
) -> GeoDataFrame:
    """Return the map's arrays, with the ``corrected`` ones in place of the rows ``replaced``."""
    corrected = corrected[corrected["area_m2"] >= assumptions.min_area_m2].copy()
    corrected["id"] = complete_ids(corrected["id"], highest_number(arrays["id"]))
    merged = concat(
        [arrays.drop(arrays.index[replaced]).assign(reviewed=False), corrected.assign(reviewed=True)]
    )
    return merged.astype({"id": arrays["id"].dtype}).sort_values("id", ignore_index=True)
