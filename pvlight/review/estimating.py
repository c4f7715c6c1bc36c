"""From a checked review to the capacity of the whole map."""

from typing import Any

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray

from pvlight.errors import InputError, check_choice, noted_warnings, own_warning_filters, warn
from pvlight.files import PathLike
from pvlight.geo.vectors import read_features
from pvlight.inventory.assembling import finish_map, measure_arrays
from pvlight.inventory.backdrop import Backdrop
from pvlight.inventory.changes import Search, mostly_inside
from pvlight.inventory.describing import Tables, describe
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.layers import LayerSources
from pvlight.inventory.measuring import Assumptions
from pvlight.inventory.overlaps import repaired, without_overlaps
from pvlight.inventory.pvmap import PVMap
from pvlight.review.checking import count_checked, verify_plots
from pvlight.review.comparing import Comparison
from pvlight.review.correcting import corrected_map, corrected_outlines, cut_by
from pvlight.review.design import Draw
from pvlight.review.review import Review, as_review
from pvlight.review.sampling import sampled_map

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
    with noted_warnings() as cautions:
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
        # The model's warnings are left out, because the estimate does not rest on the model.
        "warnings": cautions,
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
