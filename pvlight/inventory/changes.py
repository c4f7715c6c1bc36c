"""Comparing a map's arrays with those of an earlier map. All shapes are in the pixels of one grid."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy
import shapely
from geopandas import GeoDataFrame
from numpy.typing import ArrayLike, NDArray
from pandas import DataFrame, Series, concat, factorize

from pvlight.errors import InputError, warn, warn_each
from pvlight.geo.georeference import Georeference
from pvlight.geo.vector_files import as_text
from pvlight.geo.vectors import Polygons, intersections, near_pairs, vertex_counts
from pvlight.inventory.arrays import (
    GONE_FIELDS,
    complete_ids,
    ground_around,
    highest_number,
    numbers_of,
    repaired,
)
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.searched import SearchedGround

STATUSES = ("unchanged", "extended", "new")
# Between two flights a roof moves by about a metre, as it leans another way. This leaves room beyond that.
_SHIFT_M = 1.5
# Two outlines of the same array differ by up to a band of this width around it, but not by more than this
# share of its area. They may always differ by about one module.
_EDGE_M, _MOST_SHARE, _MODULE_M2 = 0.15, 0.15, 2.5
# Outlines that are laid centre on centre are the same array if they have at least this IoU.
_SAME_IOU = 0.6
# A whole map may lie this far off another, as with old imagery or a rough datum shift.
_MAX_OFFSET_M = 15
# This many arrays vote on that offset. Each supports those that are within this distance of its own.
_VOTERS, _AGREEMENT_M = 500, 0.75
# One sheet of a map may have an offset of its own, which this many neighbouring arrays must share. So many
# such parts are looked for.
_LEAST_IN_PART, _MAX_PARTS = 5, 30
# Of their nearest neighbours, under this share lie in place.
_MOST_IN_PLACE = 0.4
# Two maps that both have this many arrays on common ground share at least this part of them.
_MANY, _LEAST_SHARED = 10, 0.2
# Maps that state no searched ground are of the same place if their arrays come this near.
_SAME_PLACE_M = 100


@dataclass(frozen=True, eq=False)
class Changes:
    """How a map's arrays differ from an earlier map's.

    Attributes:
        fields: Each array's ``id``, ``status`` and ``added_m2``.
        gone: The earlier arrays that the map lacks.
        new_outside_previous: The number of new arrays that the earlier map did not search for.
        highest_id: The highest number that either map, or any before them, has used as an id.
        shift_m: How far the earlier map as a whole lay off, which was taken out.
        not_searched: The number of earlier arrays that were taken out of ``gone``.
    """

    fields: DataFrame
    gone: GeoDataFrame
    added_kwp: float
    new_outside_previous: int
    highest_id: int
    shift_m: float
    not_searched: int = 0

    def where_searched(self, is_searched: NDArray[np.bool_]) -> Self:
        """Keep as gone only the arrays that the map would have, were they still there."""
        gone = self.gone[is_searched].reset_index(drop=True)
        return replace(self, gone=gone, not_searched=self.not_searched + len(self.gone) - len(gone))

    def figures(self, kwp: Series) -> dict[str, Any]:
        """Return the summary's field ``change``, given each array's ``kwp``."""
        groups = {name: kwp[self.fields["status"] == name] for name in STATUSES} | {"gone": self.gone["kwp"]}
        return {
            **{name: {"arrays": len(own), "kwp": round(float(own.sum()), 6)} for name, own in groups.items()},
            "added_kwp": self.added_kwp,
            "shrunk": int((self.fields["added_m2"] < 0).sum()),
            "new_outside_previous": self.new_outside_previous,
            "previous_not_searched": self.not_searched,
            "highest_id": self.highest_id,
            **({"shift_m": self.shift_m} if self.shift_m > _SHIFT_M else {}),
        }


@dataclass(frozen=True, eq=False)
class EarlierMap:
    """The ``arrays`` of an earlier map, and the ground that it ``searched``, if that is known.

    It kept no array under ``min_area_m2``, and found and ``dropped`` these outlines.
    """

    arrays: GeoDataFrame
    searched: SearchedGround | None
    highest_id: int
    grid: Georeference
    min_area_m2: float
    dropped: Polygons

    @classmethod
    def of(cls, pv_map: PVMap, grid: Georeference) -> Self:
        if pv_map.summary["placed"] != grid.placed:
            raise InputError("Only one of this map and --previous has a position. Place both with --origin.")
        given, frame = pv_map.arrays, pv_map.frame
        given = given[given.geometry.notna() & ~given.is_empty].reset_index(drop=True)
        warn_each(grid.datum_cautions(given.crs, "The earlier map's arrays", "make both maps in one system"))
        outlines = grid.to_pixels(given.geometry.to_numpy(), given.crs)
        if not np.isfinite(shapely.bounds(outlines)).all():
            raise _elsewhere()
        arrays = GeoDataFrame(given[GONE_FIELDS], geometry=repaired(outlines, "--previous"))
        searched = frame.ground.on(grid) if frame else None
        ground = np.array([searched.area]) if searched else outlines
        distances_m = shapely.distance(ground, shapely.box(0, 0, *grid.shape[::-1])) * grid.pixel_m2**0.5
        if len(ground) and (distances_m > _SAME_PLACE_M).all():
            raise _elsewhere()
        # The id of an array that went in an earlier round is never given out again.
        highest = max(highest_number(arrays["id"]), pv_map.summary.get("change", {}).get("highest_id", 0))
        dropped = pv_map.survey["dropped"] if pv_map.survey else np.empty(0, object)
        dropped = grid.to_pixels(pv_map.grid.project(dropped, grid.crs), grid.crs)
        return cls(arrays, searched, highest, grid, pv_map.summary["assumptions"]["min_area_m2"], dropped)

    def to_dict(self) -> dict[str, Any]:
        searched = self.searched.to_dict() if self.searched else None
        return vars(self) | {"searched": searched, "grid": self.grid.to_dict()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        searched = SearchedGround.from_dict(stored["searched"]) if stored["searched"] else None
        values: dict[str, Any] = {"searched": searched, "grid": Georeference.from_dict(stored["grid"])}
        return cls(**stored | values)

    def compare(
        self, arrays: GeoDataFrame, searched: SearchedGround | None, own_ids: Series | None = None
    ) -> Changes:
        """Compare the ``arrays`` of a map with the earlier ones.

        Args:
            searched: The ground that the map searched, if that is known.
            own_ids: The ids that new arrays keep, unless an earlier map has used them.
        """
        pixel_m, new = self.grid.pixel_m2**0.5, arrays.geometry.to_numpy()
        shift = _common_shift(new, self.arrays.geometry.to_numpy(), pixel_m)
        old = shapely.transform(self.arrays.geometry.to_numpy(), lambda xy: xy + shift)
        searched_before = _shifted(self.searched, shift) if self.searched else None
        links, old = _with_shifted_parts(_link(new, old, pixel_m), new, old, pixel_m)
        looked_now = searched or ground_around(new, self.grid, _SHIFT_M)
        looked_before = searched_before or ground_around(old, self.grid, _SHIFT_M)
        is_old_in_sight = looked_now.covers(old)
        if links.empty:
            _check_same_place(looked_now, looked_before, are_known=bool(searched and searched_before))
        _check_aligned(links, min(is_old_in_sight.sum(), looked_before.covers(new).sum()))
        count, new_groups, old_groups = _linked_groups(links, len(new), len(old))
        is_unmatched = ~np.isin(new_groups, old_groups)
        is_new = is_unmatched.copy()
        dropped = shapely.transform(self.dropped, lambda xy: xy + shift)
        is_new[shapely.STRtree(dropped).query(new, "intersects")[0]] = False

        # Each array is judged by its whole group, and at the edge of either map only where both looked.
        area_now = np.bincount(new_groups, _areas_in(new, searched_before), count)
        area_before = np.bincount(old_groups, _areas_in(old, searched), count)
        edges = np.bincount(old_groups, shapely.length(old), count)
        growth = (area_now - area_before).astype(float)
        growth[np.abs(growth) <= _tolerance(area_before, edges, pixel_m)] = 0
        whole_areas = np.bincount(new_groups, shapely.area(new), count)
        added_share = np.where(is_unmatched, is_new, growth[new_groups] / whole_areas[new_groups])
        status = np.select([is_new, added_share > 0], ["new", "extended"], "unchanged")
        added_m2 = (arrays["area_m2"].to_numpy() * added_share).round(3)

        unseen = self._count_unsought(arrays[is_new], searched_before)
        ids = self._inherited_ids(links, len(new), own_ids)
        is_missing = ~np.isin(old_groups, new_groups)
        changes = Changes(
            fields=DataFrame({"id": ids, "status": as_text(Series(status)), "added_m2": added_m2}),
            gone=self.arrays[is_missing].reset_index(drop=True),
            added_kwp=round(float(arrays["kwp"].to_numpy() @ added_share.clip(min=0)), 3),
            new_outside_previous=unseen,
            highest_id=max(self.highest_id, highest_number(ids)),
            shift_m=round(float(np.hypot(*shift)) * pixel_m, 2),
        )
        return changes.where_searched(is_old_in_sight[is_missing])

    def _count_unsought(self, new: GeoDataFrame, searched_before: SearchedGround | None) -> int:
        """Count and name the ``new`` arrays that the earlier map would lack even if they were there."""
        is_outside = np.zeros(len(new), bool)
        if searched_before:
            is_outside = ~searched_before.covers(shapely.centroid(new.geometry.to_numpy()))
        if outside := int(is_outside.sum()):
            warn(f"{outside:,} of the new arrays lie where the earlier map did not search. They may be old.")
        if small := int((~is_outside & (new["area_m2"] < self.min_area_m2)).sum()):
            warn(
                f"{small:,} of the new arrays are under the earlier map's minimum area, so they may be old. "
                f"To compare like with like, give --min-area {self.min_area_m2:g}."
            )
        return outside + small

    def _inherited_ids(self, links: DataFrame, count: int, own_ids: Series | None) -> Series:
        """Give each earlier id to the array that overlaps it most, and number the other arrays."""
        heirs = _one_to_one(links, 1 - links["overlap"] / links["overlap"].max())
        earlier_ids = self.arrays["id"].convert_dtypes()  # Integers then stay integers beside gaps.
        ids = earlier_ids.iloc[heirs["old"]].set_axis(heirs["new"]).reindex(range(count))
        if own_ids is not None:
            ids = ids.fillna(own_ids[numbers_of(own_ids) > self.highest_id].astype(ids.dtype))
        return complete_ids(ids, self.highest_id)


def _areas_in(outlines: Polygons, ground: SearchedGround | None) -> NDArray[np.float64]:
    return shapely.area(ground.clip(outlines) if ground else outlines)


def _shifted(ground: SearchedGround, shift: NDArray[np.float64]) -> SearchedGround:
    return replace(ground, area=shapely.transform(ground.area, lambda xy: xy + shift))


def _elsewhere() -> InputError:
    return InputError(
        "The map of --previous lies elsewhere, and has no ground in common with this one. Give a map of the "
        "same place, and check both coordinate systems."
    )


def _check_same_place(now: SearchedGround, before: SearchedGround, are_known: bool) -> None:
    if now.area.is_empty or before.area.is_empty:
        return
    if are_known:
        meet = now.area.intersection(before.area).area > 0
    else:
        meet = shapely.dwithin(now.area, before.area, _SAME_PLACE_M / now.grid.pixel_m2**0.5)
    if not meet:
        raise _elsewhere()


def _check_aligned(links: DataFrame, on_common_ground: int) -> None:
    """Refuse maps that lie so far off each other that their arrays meet only by chance."""
    shared = max(links["new"].nunique(), links["old"].nunique())
    if on_common_ground >= _MANY and shared < _LEAST_SHARED * on_common_ground:
        raise InputError(
            f"This map and that of --previous do not meet: only {shared:,} of {on_common_ground:,} arrays on "
            f"their common ground are in both. One of them may lie over {_MAX_OFFSET_M} m off. Check both "
            "coordinate systems, or leave out --previous."
        )


def _common_shift(new: Polygons, old: Polygons, pixel_m: float) -> NDArray[np.float64]:
    """Return the shift that lays the most ``old`` outlines on ``new`` ones of their size."""
    voters = new[:: len(new) // _VOTERS + 1]
    ours, theirs = _centres(voters) * pixel_m, _centres(old) * pixel_m
    pairs = scipy.spatial.KDTree(ours).sparse_distance_matrix(
        scipy.spatial.KDTree(theirs), _MAX_OFFSET_M, output_type="ndarray"
    )
    areas = np.array([shapely.area(voters)[pairs["i"]], shapely.area(old)[pairs["j"]]])
    pairs = np.sort(pairs[np.ptp(areas, axis=0) <= 2 * _MOST_SHARE * areas[1]], order="v")
    if not len(pairs):
        return np.zeros(2)
    offsets = ours[pairs["i"]] - theirs[pairs["j"]]
    votes = scipy.spatial.KDTree(offsets).query_ball_point(offsets, _AGREEMENT_M, return_length=True)
    from_best = np.hypot(*(offsets - offsets[votes.argmax()]).T)
    # Rows of modules also fit when they are shifted by a row, so a shift must clearly beat staying in place.
    for_staying = votes[(pairs["v"] <= _SHIFT_M) & (from_best > _SHIFT_M)].max(initial=0)
    is_clear = votes.max() > 2 * for_staying and votes.max() >= min(3, max(len(new), len(old)))
    if not is_clear:
        return np.zeros(2)
    return np.median(offsets[from_best <= _SHIFT_M], axis=0) / pixel_m


def _with_shifted_parts(
    links: DataFrame, new: Polygons, old: Polygons, pixel_m: float
) -> tuple[DataFrame, Polygons]:
    """Link the arrays in parts of a map that have a shift of their own. Return all links and old outlines."""
    old, neighbours, count = old.copy(), scipy.spatial.KDTree(_centres(old)), len(links)
    for _ in range(_MAX_PARTS):
        ours = np.setdiff1d(np.arange(len(new)), links["new"])
        theirs = np.setdiff1d(np.arange(len(old)), links["old"])
        if min(len(ours), len(theirs)) < _LEAST_IN_PART:
            break
        shift = _common_shift(new[ours], old[theirs], pixel_m)
        if not shift.any():
            break
        shifted = _moved(old[theirs], np.tile(shift, (len(theirs), 1)))
        more = _link(new[ours], shifted, pixel_m)
        found = more["old"].unique()
        if len(found) < _LEAST_IN_PART:
            break
        # Arrays that went and came among others that stayed in place are no shifted part.
        _, nearest = neighbours.query(_centres(old[theirs[found]]), k=[2, 3])
        if np.isin(nearest, links["old"]).mean() >= _MOST_IN_PLACE:
            break
        old[theirs[found]] = shifted[found]
        links = concat(
            [links, more.assign(new=ours[more["new"]], old=theirs[more["old"]])], ignore_index=True
        )
    if len(links) > count:
        warn(
            f"{len(links) - count:,} arrays lie off their earlier places together, as on a shifted sheet, "
            "and count as the same arrays."
        )
    return links, old


def _linked_groups(links: DataFrame, new: int, old: int) -> tuple[int, NDArray[np.intp], NDArray[np.intp]]:
    """Group the arrays that were joined or split. Return the count, and each new and old one's group."""
    edges = links["new"], new + links["old"]
    graph = scipy.sparse.coo_array((np.ones(len(links)), edges), shape=(new + old, new + old))
    count, groups = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return count, groups[:new], groups[new:]


def _tolerance(areas: NDArray, edges: NDArray, pixel_m: float) -> NDArray[np.float64]:
    """Return by how much the ``areas`` of arrays with ``edges`` of this length may vary between maps."""
    return np.maximum(np.minimum(edges * _EDGE_M / pixel_m, _MOST_SHARE * areas), _MODULE_M2 / pixel_m**2)


def _link(new: Polygons, old: Polygons, pixel_m: float) -> DataFrame:
    """Return the pairs of ``new`` and ``old`` outlines that show the same modules, with their overlap."""
    reach = _SHIFT_M / pixel_m
    pairs = DataFrame(np.transpose(near_pairs(new, old, reach)), columns=["new", "old"])
    ours, theirs = new[pairs["new"]], old[pairs["old"]]
    offsets = _centres(new)[pairs["new"]] - _centres(old)[pairs["old"]]
    areas = np.array([shapely.area(new)[pairs["new"]], shapely.area(old)[pairs["old"]]])

    # First come the arrays that only moved. Of several that look alike, as rows do, the usual shift decides.
    is_alike = (np.hypot(*offsets.T) <= reach) & (
        np.ptp(areas, axis=0) <= _tolerance(areas[1], shapely.length(old)[pairs["old"]], pixel_m)
    )
    overlap = np.zeros(len(pairs))
    overlap[is_alike] = _overlaps(ours[is_alike], theirs[is_alike], offsets[is_alike])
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
    overlap = np.max([_overlaps(ours[rest], theirs[rest], one) for one in shifts], axis=0)
    return concat([moved, pairs.iloc[rest].assign(overlap=overlap)[overlap >= areas.min(axis=0)[rest] / 2]])


def _centres(shapes: Polygons) -> NDArray[np.float64]:
    return shapely.get_coordinates(shapely.centroid(shapes))


def _overlaps(ours: Polygons, theirs: Polygons, offsets: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the area that each pair shares once ``theirs`` is moved by its offset."""
    # The simpler outline is the one to move, because a detailed one may be in thousands of pairs.
    is_simpler = vertex_counts(theirs) <= vertex_counts(ours)
    moved = _moved(np.where(is_simpler, theirs, ours), np.where(is_simpler[:, None], offsets, -offsets))
    return shapely.area(intersections(moved, np.where(is_simpler, ours, theirs)))


def _moved(shapes: Polygons, offsets: NDArray[np.float64]) -> Polygons:
    return shapely.transform(
        shapes, lambda xy: xy + np.repeat(offsets, shapely.get_num_coordinates(shapes), axis=0)
    )


def _one_to_one(pairs: DataFrame, costs: ArrayLike) -> DataFrame:
    """Keep the pairs that match most outlines once each, at the least sum of ``costs``, which are up to 1."""
    is_contested = pairs["new"].duplicated(keep=False) | pairs["old"].duplicated(keep=False)
    if not is_contested.any():
        return pairs
    contested = pairs[is_contested]
    (rows, new), (columns, old) = factorize(contested["new"]), factorize(contested["old"])
    # Each new outline has a column of its own for staying alone, which costs more than any pair.
    alone = np.arange(len(new))
    weights = np.r_[np.asarray(costs)[is_contested] + 0.01, np.full(len(new), 2)]
    graph = scipy.sparse.coo_array(
        (weights, (np.r_[rows, alone], np.r_[columns, len(old) + alone])), (len(new), len(old) + len(new))
    )
    _, partners = scipy.sparse.csgraph.min_weight_full_bipartite_matching(graph.tocsr())
    return concat([pairs[~is_contested], contested[partners[rows] == columns]])
