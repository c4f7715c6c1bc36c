"""Comparing a map's arrays with those of an earlier map. All shapes are in the pixels of one grid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import ArrayLike, NDArray
from pandas import DataFrame, Series, concat, factorize
from scipy import sparse
from shapely import Geometry

from pvlight.errors import InputError, warn_each
from pvlight.geo.georeference import Georeference
from pvlight.geo.vectors import Polygons, clipped, intersections
from pvlight.inventory.arrays import GONE_FIELDS, complete_ids, highest_number, numbers_of, repaired
from pvlight.inventory.pvmap import PVMap

STATUSES = ("unchanged", "extended", "new")
# Between two flights a roof moves by about a metre, as it leans another way. This leaves room beyond that.
_SHIFT_M = 1.5
# Two outlines of the same array differ by up to a band of this width around it, but not by more than this
# share of its area. They may always differ by about one module.
_EDGE_M, _MOST_SHARE, _MODULE_M2 = 0.15, 0.15, 2.5
# Outlines that are laid centre on centre are the same array if they have at least this IoU.
_SAME_IOU = 0.6

# An earlier array was searched for if this share of it lies in valid imagery.
MIN_SEARCHED = 0.9


class Search(NamedTuple):
    """Where the new map looked.

    Attributes:
        area: The ground that it covers, if that is known.
        would_find: Says for each of some earlier arrays whether the map would have it, were it still there.
    """

    area: Geometry | None
    would_find: Callable[[GeoDataFrame], NDArray[np.bool_]]


def mostly_inside(outlines: Polygons, area: Geometry) -> NDArray[np.bool_]:
    return _areas_in(outlines, area) >= MIN_SEARCHED * shapely.area(outlines)


def _areas_in(outlines: Polygons, area: Geometry | None) -> NDArray[np.float64]:
    return shapely.area(outlines if area is None else clipped(outlines, area))


class Changes(NamedTuple):
    """Each array's ``id``, ``status`` and ``added_m2``, the arrays that are gone, and the summary's entry."""

    fields: DataFrame
    gone: GeoDataFrame
    summary: dict[str, Any]


@dataclass(frozen=True, eq=False)
class EarlierMap:
    """The ``arrays`` of an earlier map, and the ground that it ``searched``, if that is known."""

    arrays: GeoDataFrame
    searched: Geometry | None
    highest_id: int
    pixel_m: float

    @classmethod
    def of(cls, pv_map: PVMap, grid: Georeference) -> Self:
        if pv_map.summary["placed"] != grid.placed:
            raise InputError("Only one of this map and --previous has a position. Place both with --origin.")
        given, frame = pv_map.arrays, pv_map.frame
        given = given[given.geometry.notna() & ~given.is_empty].reset_index(drop=True)
        warn_each(grid.datum_cautions(given.crs, "The earlier map's arrays", "make both maps in one system"))
        outlines = grid.to_pixels(given.geometry.to_numpy(), given.crs)
        if not np.isfinite(shapely.bounds(outlines)).all():
            raise InputError("The map of --previous lies far from this one. Give a map of the same place.")
        arrays = GeoDataFrame(given[GONE_FIELDS], geometry=repaired(outlines, "--previous"))
        searched = None
        if frame:
            (searched,) = grid.to_pixels(
                frame.grid.project(np.array([frame.searched_area()]), grid.crs), grid.crs
            )
            shapely.prepare(searched)
        # The id of an array that went in an earlier round is never given out again.
        highest = max(highest_number(arrays["id"]), pv_map.summary.get("change", {}).get("highest_id", 0))
        return cls(arrays, searched, highest, grid.pixel_m2**0.5)

    def compare(self, arrays: GeoDataFrame, search: Search, own_ids: Series | None = None) -> Changes:
        """Compare the ``arrays``. Those that are new keep their ``own_ids``, if no earlier array had them."""
        new, old = arrays.geometry.to_numpy(), self.arrays.geometry.to_numpy()
        links = _link(new, old, self.pixel_m)
        # Arrays that were joined or split since are judged together.
        graph = sparse.coo_array(
            (np.ones(len(links)), (links["new"], len(new) + links["old"])), (len(new) + len(old),) * 2
        )
        count, groups = sparse.csgraph.connected_components(graph, directed=False)
        now, then = groups[: len(new)], groups[len(new) :]
        is_new = ~np.isin(now, then)
        # An array at the edge of either map is compared only where both looked.
        area, before, edges = (
            np.bincount(owners, values, count)[now]
            for owners, values in (
                (now, _areas_in(new, self.searched)),
                (then, _areas_in(old, search.area)),
                (then, shapely.length(old)),
            )
        )
        growth = (area - before) * (np.abs(area - before) > _tolerance(before, edges, self.pixel_m))
        status = np.select([is_new, growth > 0], ["new", "extended"], "unchanged")
        added_share = np.where(is_new, 1, growth / np.bincount(now, shapely.area(new), count)[now])
        added = arrays["area_m2"].to_numpy() * added_share

        heirs = _one_to_one(links, 1 - links["overlap"] / links["overlap"].max())
        ids = (
            self.arrays["id"]
            .convert_dtypes()
            .iloc[heirs["old"]]
            .set_axis(heirs["new"])
            .reindex(range(len(new)))
        )
        if own_ids is not None:
            ids = ids.fillna(own_ids[numbers_of(own_ids) > self.highest_id].astype(ids.dtype))
        ids = complete_ids(ids, self.highest_id)
        fields = DataFrame({"id": ids, "status": Series(status, dtype="str"), "added_m2": added.round(3) + 0})

        missing = self.arrays[~np.isin(then, now)]
        gone = missing[search.would_find(missing)].reset_index(drop=True)
        kwp = arrays["kwp"].to_numpy()
        unseen = (
            0
            if self.searched is None
            else np.sum(~shapely.intersects(self.searched, shapely.centroid(new[is_new])))
        )
        totals = {name: kwp[status == name] for name in STATUSES} | {"gone": gone["kwp"].to_numpy()}
        summary = {
            name: {"arrays": len(own), "kwp": round(float(own.sum()), 6)} for name, own in totals.items()
        }
        return Changes(
            fields,
            gone,
            {
                **summary,
                "added_kwp": round(float(kwp @ added_share.clip(min=0)), 3),
                "shrunk": int(np.sum(added < 0)),
                "new_outside_previous": int(unseen),
                "previous_not_searched": len(missing) - len(gone),
                "highest_id": max(self.highest_id, highest_number(ids)),
            },
        )


def _tolerance(areas: NDArray, edges: NDArray, pixel_m: float) -> NDArray[np.float64]:
    """Return by how much the ``areas`` of arrays with ``edges`` of this length may vary between maps."""
    return np.maximum(np.minimum(edges * _EDGE_M / pixel_m, _MOST_SHARE * areas), _MODULE_M2 / pixel_m**2)


def _link(new: Polygons, old: Polygons, pixel_m: float) -> DataFrame:
    """Return the pairs of ``new`` and ``old`` outlines that show the same modules, with their overlap."""
    reach = _SHIFT_M / pixel_m
    pairs = DataFrame(shapely.STRtree(old).query(new, "dwithin", reach).T, columns=["new", "old"])
    ours, theirs = new[pairs["new"]], old[pairs["old"]]
    offsets = shapely.get_coordinates(shapely.centroid(ours)) - shapely.get_coordinates(
        shapely.centroid(theirs)
    )
    areas = shapely.area([ours, theirs])

    # First come the arrays that only moved. Of several that look alike, as rows do, the usual shift decides.
    is_alike = (np.hypot(*offsets.T) <= reach) & (
        np.ptp(areas, axis=0) <= _tolerance(areas[1], shapely.length(theirs), pixel_m)
    )
    overlap = np.zeros(len(pairs))
    overlap[is_alike] = shapely.area(
        shapely.intersection(ours[is_alike], _moved(theirs[is_alike], offsets[is_alike]))
    )
    is_alike &= overlap >= _SAME_IOU * (areas.sum(axis=0) - overlap)
    is_sure = is_alike & (np.bincount(pairs["new"], is_alike)[pairs["new"]] == 1)
    is_sure &= np.ptp(areas, axis=0) * pixel_m**2 <= _MODULE_M2
    usual = np.median(offsets[is_sure], axis=0) if is_sure.any() else np.zeros(2)
    misfit = (np.hypot(*(offsets - usual).T) / reach / 2) ** 2
    moved = _one_to_one(pairs.assign(overlap=overlap)[is_alike], misfit[is_alike])

    # Of the rest, two outlines belong together if the smaller can be shifted to lie mostly in the larger.
    # One that has only moved is not shifted at will, or it would take in the arrays beside it.
    is_free = [~pairs[side].isin(moved[side]).to_numpy() for side in ("new", "old")]
    rest = np.flatnonzero(is_free[0] | is_free[1])
    towards = offsets * np.minimum(1, 2 / 3 * reach / np.hypot(*offsets.T).clip(min=1e-9))[:, None]
    shifts = [
        np.where((is_free[0] & is_free[1])[rest, None], one, usual) for one in (0, usual, towards[rest])
    ]
    overlap = np.max(
        [shapely.area(intersections(ours[rest], _moved(theirs[rest], one))) for one in shifts], axis=0
    )
    return concat([moved, pairs.iloc[rest].assign(overlap=overlap)[overlap >= areas.min(axis=0)[rest] / 2]])


def _moved(shapes: Polygons, offsets: NDArray[np.float64]) -> Polygons:
    return shapely.transform(
        shapes, lambda xy: xy + np.repeat(offsets, shapely.get_num_coordinates(shapes), axis=0)
    )


def _one_to_one(pairs: DataFrame, costs: ArrayLike) -> DataFrame:
    """Keep the pairs that match most outlines once each, at the least sum of ``costs``, which are up to 1."""
    is_contested = pairs["new"].duplicated(keep=False) | pairs["old"].duplicated(keep=False)
    contested = pairs[is_contested]
    (rows, new), (columns, old) = factorize(contested["new"]), factorize(contested["old"])
    # Each new outline has a column of its own for staying alone, which costs more than any pair.
    alone = np.arange(len(new))
    weights = np.r_[np.asarray(costs)[is_contested] + 0.01, np.full(len(new), 2)]
    graph = sparse.coo_array(
        (weights, (np.r_[rows, alone], np.r_[columns, len(old) + alone])), (len(new), len(old) + len(new))
    )
    partners = sparse.csgraph.min_weight_full_bipartite_matching(graph.tocsr())[1] if len(new) else alone
    return concat([pairs[~is_contested], contested[partners[rows] == columns]])
