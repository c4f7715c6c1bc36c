"""From a checked review to a corrected map, and the capacity of the whole of it.

All shapes are in the pixels of the map's grid.
"""

from collections.abc import Sequence

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, Series, concat

from pvlight.errors import InputError, issued_warnings, library_call, warn, warn_each
from pvlight.files import PathLike
from pvlight.geo.georeference import CRS
from pvlight.geo.vectors import Polygons, Vectors, read_features
from pvlight.inventory.arrays import Assumptions, complete_ids, highest_number, repaired, without_overlaps
from pvlight.inventory.backdrop import Backdrop
from pvlight.inventory.changes import mostly_inside
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.layers import Layers, LayerSources
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.roofs import tilts_of
from pvlight.inventory.summary import Capacity, Check, SampleFigures, provenance_of
from pvlight.inventory.survey import Arrays, Survey
from pvlight.inventory.zones import Zones
from pvlight.review.review import Draw, Review, as_review, checked_draw, cut_by, sampled_map
from pvlight.review.statistics import MIN_PLOTS, Evidence

# Rounding leaves gaps and slivers narrower than this along the plots' edges.
_SLIVER_PX = 0.02
# A house's array. It stands in for the size of missed arrays if the plots hold none at all.
_USUAL_ARRAY_M2 = 30
_AMOUNTS = ["mapped", "checked", "missed", "agreed"]
_ARRAYS = "the review's layer of arrays"
_SAVE = "If that is not what you found, save the layer arrays too: QGIS saves each layer on its own."


@library_call()
def estimate(
    pv_map: PVMap | PathLike,
    review: Review | PathLike,
    *,
    dsm: PathLike | Sequence[PathLike] | None = None,
    dsm_unit: str | None = None,
    buildings: Vectors | None = None,
    building_field: str | None = None,
    weather: PathLike | None = None,
    losses_percent: float | None = None,
    previous: PVMap | PathLike | None = None,
) -> PVMap:
    """Estimate a map's true capacity from its checked plots, with a 90% interval that needs no good model.

    Neither the map nor the review is changed.

    Args:
        pv_map: The map that the review was drawn from, or its folder.
        review: The review, its GeoPackage, or the folder of that. Its first plots must be checked, with
            none skipped.
        dsm: As for `vectorize`. For this and each of the following, None takes the map's own.
        dsm_unit: As for `vectorize`.
        buildings: As for `vectorize`.
        building_field: As for `vectorize`.
        weather: As for `vectorize`.
        losses_percent: As for `vectorize`.
        previous: As for `vectorize`.

    Returns:
        The map with the corrections in it. In its summary, `kwp_expected` and `kwp_interval` are the
        estimate. `sample` has the map's precision and recall, and how many more plots halve the interval.

    Examples:
        >>> import pvlight
        >>> pv_map = pvlight.vectorize("ortho.tif", "best.ckpt")
        >>> review = pvlight.draw_sample(pv_map)
        >>> review.arrays = pvlight.read_map("map").arrays.head(4)  # The fifth array is false.
        >>> review.plots["checked"] = True
        >>> summary = pvlight.estimate(pv_map, review).summary
        >>> summary["arrays"], round(summary["kwp_expected"]), summary["interval_method"]
        (4, 20, 'sample')
    """
    # Verify the sample, and open what the map was made with.
    pv_map, frame = sampled_map(pv_map)
    review = as_review(review)
    draw = checked_draw(review.plots, frame)
    given = {
        "dsm": dsm,
        "dsm_unit": dsm_unit,
        "buildings": buildings,
        "building_field": building_field,
        "weather": weather,
        "losses_percent": losses_percent,
        "previous": previous,
    }
    grid, summary = frame.grid, pv_map.summary
    layers = Layers.open(LayerSources.of_map(pv_map, given), grid)
    survey = Survey(grid, CRS(summary["crs"]), Assumptions(**summary["assumptions"]), frame.zones, layers)
    outlines = grid.to_pixels(pv_map.arrays.geometry.to_numpy(), pv_map.arrays.crs)
    mapped = survey.count_modules(GeoDataFrame(pv_map.arrays.drop(columns="geometry"), geometry=outlines))

    # Put the corrections into the arrays that touch the checked plots.
    plots = frame.polygons(draw.plots)
    is_reviewed = np.isin(np.arange(len(mapped)), cut_by(plots, outlines)["shape"])
    before = mapped.rows(is_reviewed)
    after = survey.measure(_corrected_outlines(before.table, plots, _drawn_outlines(review, frame)))
    kept, _ = survey.select(after)
    corrected = _merged(mapped.rows(~is_reviewed), kept, mapped.table["id"])

    # Estimate the totals from how the plots differ before and after.
    comparison = _Comparison(frame, draw, survey.assumptions, before, after)
    check = comparison.check(mapped, corrected, summary["kwp"])

    changes = None
    if layers.earlier:
        changes = layers.earlier.compare(corrected.table, frame.footprint, own_ids=corrected.table["id"])
        changes = changes.where_searched(_were_searched(changes.gone, pv_map, frame, previous is None))
    _repeat_warnings(summary["warnings"])
    backdrop = pv_map.backdrop or Backdrop.blank(np.array([frame.footprint]), grid)
    return survey.to_map(corrected, provenance_of(summary), backdrop, frame, changes, check)


def _drawn_outlines(review: Review, frame: SamplingFrame) -> Polygons:
    """Return the review's arrays in the frame's pixels, valid and without overlaps."""
    if not (review.arrays.geometry.notna() & ~review.arrays.is_empty).any():
        return np.array([], dtype=object)
    features = read_features(review.arrays, review.plots.crs, _ARRAYS)
    outlines = repaired(frame.grid.to_pixels(features.geometry.to_numpy(), features.crs), _ARRAYS)
    plots = frame.grid.to_pixels(review.plots.geometry.to_numpy(), review.plots.crs)
    inside = np.unique(shapely.STRtree(plots).query(outlines, predicate="intersects")[0])
    if outside := len(outlines) - len(inside):
        if not len(inside) and not shapely.intersects(frame.footprint, outlines).any():
            raise InputError("The review's arrays all lie outside the map. Check their coordinate system.")
        warn(f"{outside:,} of the review's arrays lie outside every plot, and do not count.")
    return without_overlaps(outlines, _ARRAYS)


def _corrected_outlines(arrays: GeoDataFrame, plots: Polygons, drawn: Polygons) -> GeoDataFrame:
    """Return the ``arrays``, with what was ``drawn`` in the ``plots`` in place of their parts there.

    An array keeps its id and its fields. If it was split, its largest part does, and new arrays get none.
    """
    old = arrays.geometry.to_numpy()
    inside = cut_by(plots, drawn).geometry.to_numpy()
    outside = shapely.difference(old, shapely.union_all(plots).buffer(_SLIVER_PX, join_style="mitre"))
    # Growing the pieces and shrinking their union closes the seams along the plots' edges.
    grown = shapely.buffer([*outside, *inside], 2 * _SLIVER_PX, join_style="mitre")
    new = shapely.get_parts(shapely.union_all(grown).buffer(-2 * _SLIVER_PX, join_style="mitre"))
    new = new[shapely.area(new) > 0]

    heirs, origins = _largest_overlaps(new, old)
    changed_areas = shapely.area(shapely.symmetric_difference(new[heirs], old[origins]))
    is_unchanged = changed_areas < _SLIVER_PX * shapely.length(old[origins])
    new[heirs[is_unchanged]] = old[origins[is_unchanged]]
    if len(old) and not len(inside):
        warn(f"The checked plots hold no array, but the map has {len(old):,} in them. {_SAVE}")
    elif len(old) and is_unchanged.sum() == len(old) == len(new):
        warn(f"No outline in the checked plots was changed. {_SAVE}")

    fields = arrays.drop(columns="geometry").iloc[origins].set_axis(heirs)
    fields["id"] = fields["id"].convert_dtypes()  # Integers then stay integers beside gaps.
    return GeoDataFrame(fields.reindex(range(len(new))), geometry=new)


def _largest_overlaps(new: Polygons, old: Polygons) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Pair outlines one to one, the largest overlaps first. Return the positions of the new and the old."""
    pairs = DataFrame(shapely.STRtree(old).query(new, predicate="intersects").T, columns=["new", "old"])
    pairs["shared"] = shapely.area(shapely.intersection(new[pairs["new"]], old[pairs["old"]]))
    pairs = pairs[pairs["shared"] > 0].sort_values("shared", ascending=False)
    pairs = pairs.drop_duplicates("new").drop_duplicates("old")
    return pairs["new"].to_numpy(), pairs["old"].to_numpy()


def _merged(untouched: Arrays, reviewed: Arrays, used_ids: Series) -> Arrays:
    """Return all arrays in the order of their ids. New ones are numbered after the ``used_ids``."""
    ids = complete_ids(reviewed.table["id"], highest_number(used_ids))
    tables = [untouched.table.assign(reviewed=False), reviewed.table.assign(id=ids, reviewed=True)]
    table = concat(tables, ignore_index=True).astype({"id": used_ids.dtype})
    merged = Arrays(table, np.concatenate([untouched.roofs, reviewed.roofs]))
    return merged.rows(table["id"].argsort().to_numpy())


def _were_searched(
    missing: GeoDataFrame, pv_map: PVMap, frame: SamplingFrame, is_own_previous: bool
) -> NDArray[np.bool_]:
    """Return which ``missing`` arrays of an earlier map lie where this map looked."""
    if is_own_previous and pv_map.gone is not None:  # The map has checked this in the imagery.
        seen = [*pv_map.gone["id"].astype(str), *pv_map.arrays["id"].astype(str)]
        return missing["id"].astype(str).isin(seen).to_numpy()
    return mostly_inside(missing.geometry.to_numpy(), frame.searched_area)


def _repeat_warnings(of_map: list[str]) -> None:
    """Pass on the map's warnings, because a sample mends neither a wrong position nor a missing sheet."""
    issued = set(issued_warnings())
    warn_each(f"When the map was made: {message}" for message in of_map if message not in issued)


class _Comparison:
    """The capacity in each checked plot, ``before`` and ``after`` the correction."""

    def __init__(
        self, frame: SamplingFrame, draw: Draw, assumptions: Assumptions, before: Arrays, after: Arrays
    ) -> None:
        self._frame, self._draw, self._assumptions = frame, draw, assumptions
        self._plots = frame.polygons(draw.plots)
        steps = frame.grid.ground_steps(shapely.get_coordinates(shapely.centroid(self._plots)))
        self._pixel_m2 = np.abs(np.linalg.det(steps))
        self._blank_weight = float(np.median(frame.weights))
        self._usual_kwp = float(_USUAL_ARRAY_M2 * assumptions.kwp_per_m2(assumptions.tilt_deg))
        if len(after):
            self._usual_kwp = float(np.median(self._kwp(after)))

        mapped, checked = self._pieces_of(before), self._pieces_of(after)
        mapped["mapped"] = mapped.area * mapped["kwp_per_pixel"]
        checked["checked"] = checked.area * checked["kwp_per_pixel"]
        checked["agreed"] = (
            _shared_areas(checked.geometry.to_numpy(), before.outlines) * checked["kwp_per_pixel"]
        )
        is_missed = _shared_areas(after.outlines, before.outlines) == 0
        checked["missed"] = checked["checked"] * is_missed[checked["shape"]]
        self._pieces = concat([mapped, checked], ignore_index=True)[["plot", "zone", *_AMOUNTS]]

    def check(self, mapped: Arrays, corrected: Arrays, mapped_kwp: float) -> Check:
        """Estimate the totals of the whole map, given all its arrays before and after the correction."""
        evidence = self._evidence(self._kwp(mapped).sum(), self._pieces)
        total, zones = evidence.capacity(), self._frame.zones
        precision, recall = evidence.precision_and_recall()
        sample = SampleFigures(
            plots=len(self._plots),
            seed=self._draw.seed,
            mapped_kwp=mapped_kwp,
            precision=precision,
            recall=recall,
            more_plots_to_halve=evidence.more_plots_to_halve(self._frame.weights) if total.interval else None,
        )
        by_zone = self._by_zone(zones, mapped, corrected, evidence.estimate()) if zones else []
        return Check(total, by_zone, sample)

    def _by_zone(self, zones: Zones, mapped: Arrays, corrected: Arrays, total: float) -> list[Capacity]:
        """Estimate each zone, and last what lies in no zone.

        A zone with enough plots is estimated from them alone. The others share what remains of the ``total``,
        in proportion to their corrected outlines.
        """
        rows = len(zones.names) + 1
        middles = shapely.point_on_surface(self._plots)
        plots, polygons = shapely.STRtree(zones.polygons).query(middles, "intersects")
        zone_of_each_plot, _ = np.unique([zones.owners[polygons], plots], axis=1)
        mapped_kwp = np.bincount(zones.numbers(mapped.table["zone"]), self._kwp(mapped), rows)
        own = {}
        for number in np.flatnonzero(np.bincount(zone_of_each_plot) >= MIN_PLOTS).tolist():
            pieces = self._pieces[self._pieces["zone"] == zones.names[number]]
            own[number] = self._evidence(mapped_kwp[number], pieces).capacity()

        outlined = np.bincount(zones.numbers(corrected.table["zone"]), self._kwp(corrected), rows)
        outlined[list(own)] = 0
        rest = max(0, total - sum(one.expected or 0 for one in own.values()))
        shares = rest * outlined / outlined.sum() if outlined.any() else np.zeros(rows)
        return [own.get(number) or self._share(kwp) for number, kwp in enumerate(shares.round(2).tolist())]

    def _share(self, kwp: float) -> Capacity:
        if np.isinf(self._draw.rank):  # Every plot of the map is checked.
            return Capacity(kwp, [kwp, kwp], None)
        return Capacity(kwp, None, f"fewer than {MIN_PLOTS} checked plots lie in the zone")

    def _evidence(self, mapped_kwp: float, pieces: DataFrame) -> Evidence:
        plots = pieces.groupby("plot")[_AMOUNTS].sum().reindex(range(len(self._plots)), fill_value=0)
        plots["weight"] = self._frame.weights[self._draw.plots]
        return Evidence(mapped_kwp, plots, self._draw.rank, self._blank_weight, self._usual_kwp)

    def _pieces_of(self, arrays: Arrays) -> GeoDataFrame:
        """Cut the arrays by the plots. Each piece has the zone of its array, and counts at its tilt."""
        pieces = cut_by(self._plots, arrays.outlines)
        kwp_per_m2 = self._assumptions.kwp_per_m2(tilts_of(arrays.roofs))
        return pieces.assign(
            zone=arrays.table["zone"].to_numpy()[pieces["shape"]] if self._frame.zones else None,
            kwp_per_pixel=self._pixel_m2[pieces["plot"]] * kwp_per_m2[pieces["shape"]],
        )

    def _kwp(self, arrays: Arrays) -> NDArray[np.float64]:
        """Return the arrays' capacities, without rounding them to whole modules."""
        return arrays.table["area_m2"].to_numpy() * self._assumptions.kwp_per_m2(tilts_of(arrays.roofs))


def _shared_areas(shapes: Polygons, others: Polygons) -> NDArray[np.float64]:
    pieces = cut_by(others, shapes)
    return np.bincount(pieces["shape"], pieces.area, len(shapes)).astype(float)
