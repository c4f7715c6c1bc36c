"""From a map and its checked review to the corrected map, and the totals of the whole of it."""

from collections.abc import Sequence

import numpy as np
import shapely

from pvlight.errors import InputError, library_call, listed, warn
from pvlight.files import PathLike
from pvlight.geo.geopackage import lacks_its_log
from pvlight.geo.vectors import Polygons, Vectors
from pvlight.inventory.check import SLIVER_PX, Check, checked_map
from pvlight.inventory.expected import cut_by, shared_areas
from pvlight.inventory.layers import LayerSources
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.statistics import MIN_PLOTS, SQUARES_PER_PLOT, Stratum
from pvlight.inventory.stored import reopen
from pvlight.review.design import PLOT, SQUARE
from pvlight.review.review import (
    Review,
    Sample,
    as_review,
    checked_shapes,
    missing_log,
    review_path,
    sampled_map,
    verify,
)

_LEAST = {PLOT: MIN_PLOTS, SQUARE: round(MIN_PLOTS * SQUARES_PER_PLOT)}
_SAVE = "If that is not what you found, save the layer arrays too: QGIS saves each layer on its own."


@library_call()
def estimate(
    pv_map: PVMap | PathLike,
    review: Review | PathLike,
    *,
    dsm: PathLike | Sequence[PathLike] | None = None,
    dsm_unit: str | None = None,
    dsm_crs: str | None = None,
    buildings: Vectors | None = None,
    building_field: str | None = None,
    weather: PathLike | None = None,
    losses_percent: float | None = None,
    azimuth_deg: float | None = None,
    previous: PVMap | PathLike | None = None,
) -> PVMap:
    """Estimate a map's true totals from its checked plots, with a 90% interval that needs no good model.

    Neither the map nor the review is changed.

    Args:
        pv_map: The map that the review was drawn from, or its folder.
        review: The review, its GeoPackage, or the folder of that. Until all its plots are checked, the
            result has the corrections and no estimate.
        dsm: As for `vectorize`. For this and each of the following, None takes the map's own.
        dsm_unit: As for `vectorize`.
        dsm_crs: As for `vectorize`.
        buildings: As for `vectorize`.
        building_field: As for `vectorize`.
        weather: As for `vectorize`.
        losses_percent: As for `vectorize`.
        azimuth_deg: As for `vectorize`.
        previous: As for `vectorize`.

    Returns:
        The map with the corrections in it. In its summary, `kwp_expected` and `kwp_interval` are the
        estimate, beside `area_m2_expected`, `modules_expected`, and with weather `kwh_expected` and
        `peak_kw_expected`. `sample` has the map's precision and recall.

    Examples:
        >>> import pvlight
        >>> pv_map = pvlight.vectorize("ortho.tif", "best.ckpt", tilt_deg=0, module_wp=400)
        >>> review = pvlight.draw_sample(pv_map)
        >>> review.arrays = pvlight.read_map("map").arrays.head(4)  # The fifth array is false.
        >>> review.plots["checked"] = True
        >>> summary = pvlight.estimate(pv_map, review).summary
        >>> summary["arrays"], round(summary["kwp_expected"]), summary["interval_method"]
        (4, 20, 'sample')
    """
    sources = LayerSources.among(locals())
    pv_map, _ = sampled_map(pv_map)
    read = as_review(review)
    sample = verify(read, pv_map)
    if not read.plots["checked"].any():
        _check_log(review, "No plot is checked.")
    check = _check_of(read, sample)
    survey, mapped = reopen(pv_map, sources)
    # The page saves outlines and ticks together.
    if "seen_in_page" not in read.plots and (sign := _sign_of_lost_corrections(check, mapped.outlines)):
        _check_log(review, sign)
        warn(f"{sign} {_SAVE}")
    return checked_map(survey, mapped, check)


def _check_of(review: Review, sample: Sample) -> Check:
    ground, drawn = checked_shapes(review, sample)
    is_checked, has_squares = review.plots["checked"].to_numpy(), SQUARE in sample.sizes
    last = np.flatnonzero(is_checked)[-1]
    if len(skipped := np.flatnonzero(~is_checked[:last]) + 1):
        raise InputError(
            f"Plot {listed(skipped)} was skipped, but later plots are checked. That biases the estimate. "
            "Check it as well as you can, and tick it."
        )
    # An earlier release's review had no fixed size, so its first plots are a sample of their own.
    sizes = sample.sizes if has_squares else {PLOT: len(ground)}
    strata = {kind: sample.design.draw(kind, size, sample.seed)[1] for kind, size in sizes.items()}
    because = _too_small(strata)
    if has_squares and not is_checked.all():
        because = f"only {len(ground):,} of the review's {len(is_checked):,} plots and squares are checked"
    is_square = (review.plots["kind"] == SQUARE).to_numpy()[is_checked]
    squares = ground[is_square] if has_squares else None
    return Check(
        ground[~is_square], squares, drawn, sample.seed, [] if because else [*strata.values()], because
    )


def _too_small(strata: dict[str, Stratum]) -> str | None:
    """Return why the sample is too small for an estimate, if it is. All the ground of a kind is enough."""
    for kind, stratum in strata.items():
        if len(stratum) < _LEAST[kind] and not stratum.is_whole:
            return f"only {len(stratum)} {kind}s are checked, and {_LEAST[kind]} are needed"
    count = sum(map(len, strata.values()))
    if count < MIN_PLOTS and not all(one.is_whole for one in strata.values()):
        return f"only {count} plots and squares are checked, and {MIN_PLOTS} are needed"
    return None


def _check_log(review: Review | PathLike, sign: str) -> None:
    """Refuse a file that shows a ``sign`` of lost edits, if the log that would hold them is missing."""
    if not isinstance(review, Review) and lacks_its_log(path := review_path(review)):
        raise InputError(f"{sign} {missing_log(path)}")


def _sign_of_lost_corrections(check: Check, outlines: Polygons) -> str | None:
    pieces = cut_by(check.ground, outlines)
    if pieces.empty:
        return None
    old, new = pieces.geometry.to_numpy(), check.drawn
    if not len(new):
        return f"The checked plots hold no array, but the map has {pieces['shape'].nunique():,} in them."
    if _are_covered(old, new) and _are_covered(new, old):
        return "No outline in the checked plots was changed."
    return None


def _are_covered(shapes: Polygons, others: Polygons) -> bool:
    return bool(
        (shapely.area(shapes) - shared_areas(shapes, others) < SLIVER_PX * shapely.length(shapes)).all()
    )
