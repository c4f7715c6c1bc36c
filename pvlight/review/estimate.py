"""From a checked review to the capacity of the whole map.

Putting a review's corrections into the arrays of its map. All shapes are in the pixels of one grid.
"""

from typing import Any

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, Series, concat

from pvlight.errors import InputError, check_choice, own_warning_filters, warn
from pvlight.files import PathLike
from pvlight.geo.vectors import Polygons, read_features
from pvlight.inventory.arrays import (
    Assumptions,
    complete_ids,
    highest_number,
    polygonal,
    repaired,
    without_overlaps,
)
from pvlight.inventory.changes import Search, mostly_inside
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.layers import LayerSources, Tables, describe
from pvlight.inventory.measure import finish_map, measure_arrays
from pvlight.inventory.pictures import Backdrop
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.zones import Kwp, Zones
from pvlight.review.review import Draw, Review, as_review, count_checked, sampled_map, verify_plots
from pvlight.review.statistics import MIN_PLOTS, Evidence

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


_AMOUNTS = ["mapped", "checked", "missed", "agreed"]
# A house's array. It stands in for the size of missed arrays if the plots hold none at all.
_USUAL_ARRAY_M2 = 30


class Comparison:
    """The capacity in each checked plot, ``before`` and ``after`` the correction. Shapes are in pixels."""

    def __init__(
        self,
        frame: SamplingFrame,
        draw: Draw,
        before: GeoDataFrame,
        after: GeoDataFrame,
        assumptions: Assumptions,
    ) -> None:
        self._plots, self._assumptions = frame.polygons(draw.plots), assumptions
        self._weights, self._rank = frame.weights[draw.plots], draw.rank
        self._blank_weight = float(np.median(frame.weights))
        self._array = self._kwp(after).median() if len(after) else _USUAL_ARRAY_M2 * assumptions.kwp_per_m2
        mapped, checked = (cut_by(self._plots, one.geometry.to_numpy()) for one in (before, after))
        is_missed = _shared_areas(after, before) == 0
        # Each piece counts at the tilt of its array.
        was, now = (
            assumptions.tilt_factors(before)[mapped["shape"]],
            assumptions.tilt_factors(after)[checked["shape"]],
        )
        pieces = [
            _rows(mapped, before).assign(mapped=mapped.area * was),
            _rows(checked, after).assign(
                checked=checked.area * now,
                missed=checked.area * now * is_missed[checked["shape"]],
                agreed=_shared_areas(checked, before) * now,
            ),
        ]
        self._pieces = concat(pieces, ignore_index=True).reindex(columns=["plot", "zone", *_AMOUNTS])
        steps = frame.grid.ground_steps(shapely.get_coordinates(shapely.centroid(self._plots)))
        self._kwp_per_pixel = np.abs(np.linalg.det(steps)) * assumptions.kwp_per_m2

    def _kwp(self, arrays: DataFrame) -> Series:
        """Return the arrays' capacities, without rounding them to whole modules."""
        return arrays["area_m2"] * self._assumptions.tilt_factors(arrays) * self._assumptions.kwp_per_m2

    def evidence(self, arrays: DataFrame, zone: str | None = None) -> Evidence:
        """Return what the plots say about ``arrays``: all of the map's, or those of one ``zone``."""
        pieces = self._pieces if zone is None else self._pieces[self._pieces["zone"] == zone]
        areas = pieces.groupby("plot")[_AMOUNTS].sum().reindex(range(len(self._plots)), fill_value=0)
        plots = areas.mul(self._kwp_per_pixel, axis=0).assign(weight=self._weights)
        return Evidence(self._kwp(arrays).sum(), plots, self._rank, self._blank_weight, self._array)

    def by_zone(self, zones: Zones, arrays: DataFrame, corrected: DataFrame, total: float) -> list[Kwp]:
        """Estimate each zone, and last what lies in no zone.

        A zone with enough plots is estimated from them alone. The others share what remains of the ``total``,
        in proportion to their corrected outlines.
        """
        plots, polygons = shapely.STRtree(zones.polygons).query(
            shapely.point_on_surface(self._plots), "intersects"
        )
        counts = np.bincount(
            np.unique([zones.owners[polygons], plots], axis=1)[0], minlength=len(zones.names) + 1
        )
        is_census, members = np.isinf(self._rank), zones.members(arrays["zone"])
        own = {
            number: self.evidence(arrays.iloc[members[number]], zones.names[number]).capacity()
            for number in np.flatnonzero(counts >= MIN_PLOTS).tolist()
        }
        areas = np.bincount(zones.numbers(corrected["zone"]), self._kwp(corrected), len(counts))
        areas[list(own)] = 0
        rest = max(0, total - sum(one.expected or 0 for one in own.values()))
        shares = (areas / (areas.sum() or 1) * rest).round(2).tolist()
        because = f"fewer than {MIN_PLOTS} checked plots lie in the zone"
        return [
            own.get(number) or (Kwp(share, [share, share], None) if is_census else Kwp(share, None, because))
            for number, share in enumerate(shares)
        ]


def _shared_areas(shapes: GeoDataFrame, others: GeoDataFrame) -> np.ndarray:
    pieces = cut_by(others.geometry.to_numpy(), shapes.geometry.to_numpy())
    return np.bincount(pieces["shape"], pieces.area, len(shapes))


def _rows(pieces: GeoDataFrame, arrays: GeoDataFrame) -> DataFrame:
    zones = arrays["zone"].to_numpy()[pieces["shape"]] if "zone" in arrays else None
    return DataFrame({"plot": pieces["plot"], "zone": zones})


_ARRAYS = "the review's layer of arrays"
_SAVE = "If that is not what you found, save the layer arrays too: QGIS saves each layer on its own."


@own_warning_filters()
def estimate(pv_map: PVMap | PathLike, review: Review | PathLike, **layers: Any) -> PVMap:
    """Estimate a map's true capacity from its checked plots, with a 90% interval that needs no good model.

    Neither the map nor the review is changed.

    Args:
        pv_map: The map that the review was drawn from, or its folder.
        review: The review, its GeoPackage, or the folder of that. Its first plots must be checked, with
            none skipped.
        **layers: Any of `dsm`, `dsm_unit`, `buildings`, `building_field`, `weather`, `losses_percent` and
            `previous`, as for `vectorize`. By default the map's own are read again, from where they were.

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
    for name in layers:
        check_choice("An argument of estimate", name, vars(LayerSources()))
    (pv_map, frame), review = sampled_map(pv_map), as_review(review)
    seed, is_checked = verify_plots(review.plots, frame)
    draw = Draw.of(frame.weights, count_checked(is_checked), seed)
    grid, plots = frame.grid, frame.polygons(draw.plots)
    assumptions = Assumptions(**pv_map.summary["assumptions"])
    outlines = grid.to_pixels(pv_map.arrays.geometry.to_numpy(), pv_map.arrays.crs)
    arrays = GeoDataFrame(pv_map.arrays.drop(columns="geometry"), geometry=outlines)
    opened = LayerSources.of_map(pv_map, layers).open(grid)
    if opened.surface or opened.weather:  # The files do not hold the arrays' single faces.
        measured = measure_arrays(arrays, grid, assumptions, None, opened)
        arrays = measured[list(dict.fromkeys([*arrays, *measured]))]
    replaced = np.unique(cut_by(plots, outlines)["shape"])
    before = arrays.iloc[replaced]
    checked = cut_by(plots, _drawn_outlines(review, frame)).geometry.to_numpy()
    after = corrected_outlines(before, plots, checked)
    if len(before) and not len(checked):
        warn(f"The checked plots hold no array, but the map has {len(before):,} in them. {_SAVE}")
    elif len(before) and set(before.geometry.to_wkb()) == set(after.geometry.to_wkb()):
        warn(f"No outline in the checked plots was changed. {_SAVE}")
    after = measure_arrays(after, grid, assumptions, frame.zones, opened)
    comparison = Comparison(frame, draw, before, after, assumptions)
    evidence = comparison.evidence(arrays)
    total = evidence.capacity()
    summary = {key: value for key, value in pv_map.summary.items() if key not in ("files", "dxf_crs")} | {
        "kwp_expected": total.expected,
        "kwp_interval": total.interval,
        "interval_method": total.interval and "sample",
        "headline": "kwp_expected" if total.interval else "kwp",
        "no_interval_because": total.no_interval_because,
        "sample": {
            "plots": len(plots),
            "seed": seed,
            "mapped_kwp": pv_map.summary["kwp"],
            **evidence.accuracy(),
            "more_plots_to_halve": evidence.more_plots_to_halve(frame.weights) if total.interval else None,
        },
    }
    corrected, zones = corrected_map(arrays, replaced, after, assumptions), None
    if frame.zones:
        estimates = comparison.by_zone(frame.zones, arrays, corrected, evidence.estimate())
        zones = frame.zones.totals(corrected, frame.zones.mapped_areas(frame.searched_area()), estimates)

    def is_searched(earlier: GeoDataFrame) -> NDArray[np.bool_]:
        if (
            pv_map.gone is not None and layers.get("previous") is None
        ):  # The map has checked this in the imagery.
            return (
                earlier["id"]
                .astype(str)
                .isin([*pv_map.gone["id"].astype(str), *arrays["id"].astype(str)])
                .to_numpy()
            )
        return mostly_inside(earlier.geometry.to_numpy(), frame.searched_area())

    describe(
        tables := Tables(corrected, zones, summary),
        opened,
        frame.zones,
        Search(frame.footprint, is_searched),
        corrected["id"],
    )
    return finish_map(tables, grid, pv_map.backdrop or Backdrop.blank([frame.footprint], grid), None, opened)


def _drawn_outlines(review: Review, frame: SamplingFrame) -> NDArray[np.object_]:
    """Return the review's arrays in the frame's pixels, valid and without overlaps."""
    if not (review.arrays.geometry.notna() & ~review.arrays.is_empty).any():
        return np.array([], dtype=object)
    features, name = read_features(review.arrays, review.plots.crs, _ARRAYS), _ARRAYS
    outlines = repaired(frame.grid.to_pixels(features.geometry.to_numpy(), features.crs), name)
    plots = frame.grid.to_pixels(review.plots.geometry.to_numpy(), review.plots.crs)
    inside = np.unique(shapely.STRtree(plots).query(outlines, predicate="intersects")[0])
    if outside := len(outlines) - len(inside):
        if not len(inside) and not shapely.intersects(frame.footprint, outlines).any():
            raise InputError("The review's arrays all lie outside the map. Check their coordinate system.")
        warn(f"{outside:,} of the review's arrays lie outside every plot, and do not count.")
    return without_overlaps(outlines, name)
