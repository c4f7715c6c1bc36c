"""The figures of an audit's pixels: scores, thresholds, cross-validation and bootstrap intervals.

The pixels of a scene err together, so whole groups of tiles are the samples. Cross-validation scores each
method on groups that it was not fitted to, and the 95% intervals come from resampling groups.
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

from pvlight.calibration.choice import sigmoid_held_out, why_not_better
from pvlight.calibration.counts import GroupCounts, LogitCounts
from pvlight.calibration.evaluation import warn_if_worse
from pvlight.calibration.fitting import refit_scaling
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scaling import METHODS, Scaling
from pvlight.calibration.scores import BEST, GRID, Point, Scores, confusion, near_best, points, score, search

MIN_GROUPS = 10
"""Fewer groups do not show how much groups vary, so they give no interval."""
RESAMPLES = 1000
MAX_FOLDS = 10

Interval = tuple[float, float]


@dataclass(frozen=True)
class Intervals:
    """The bootstrap intervals of the method in use. Each is None where its figure is undefined.

    The share of PV has one interval for each bin.
    """

    ece: Interval | None
    foreground_ece: Interval | None
    area_ratio: Interval | None
    iou: Interval | None
    pv_share: list[Interval | None]
    temperature: Interval | None = None
    threshold: Interval | None = None


@dataclass(frozen=True)
class OutOfFold:
    """The cross-validated scores of one method.

    Attributes:
        iou: The IoU over all folds, each at the τ* that was fitted without it.
    """

    folds: int
    scores: Scores
    iou: float


@dataclass(frozen=True)
class AuditFigures:
    """``scores``, ``parameters`` and ``out_of_fold`` cover every method, and the rest the one in use."""

    pixels: int
    positive_pixels: int
    groups: int
    method: str
    better_method: str | None
    scores: dict[str, Scores]
    parameters: dict[str, dict[str, Any]]
    out_of_fold: dict[str, OutOfFold]
    intervals: Intervals | None
    no_intervals_because: str | None
    threshold: Point
    threshold_range: tuple[float, float]
    operating_points: dict[str, Point]
    threshold_grid: list[Point]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of an audit's summary, in which each method holds all of its own figures."""
        fields = asdict(self, dict_factory=_with_pv_names)
        scores = fields.pop("scores")
        parameters = fields.pop("parameters")
        folds = fields.pop("out_of_fold")
        fields["methods"] = {name: scores[name] | parameters[name] | {"out_of_fold": None} for name in scores}
        for name, held in folds.items():
            held_out = {"folds": held["folds"], "iou": held["iou"], **held["scores"]}
            fields["methods"][name]["out_of_fold"] = held_out
        return fields


def audit_figures(
    counts: LogitCounts,
    groups: GroupCounts,
    record: CalibrationRecord | None,
    threshold: float,
    *,
    fitted_here: bool,
) -> AuditFigures:
    """Compute the figures. Without a record there are only the raw ones, and no operating points.

    Args:
        fitted_here: Whether the record was fitted to these very pixels. If so, the fit is repeated on folds
            and bootstrap resamples. If not, nothing is fitted.
    """
    method = record.method if record else "raw"
    fitted = {name: record.scaling(name) for name in record.methods} if record else {}
    scalings = {"raw": Scaling(), **fitted}
    scores = {name: score(counts.scaled(scaling)) for name, scaling in scalings.items()}
    in_use = counts.scaled(scalings[method])
    (point,) = points(in_use, [threshold])
    named = record.methods[method].thresholds if record else {}

    if not fitted_here:
        warn_if_worse({"these tiles": {name: scores[name] for name in ("raw", method)}})
    intervals = because = None
    if groups.groups < MIN_GROUPS:
        because = f"they need at least {MIN_GROUPS} groups to resample, and these tiles form {groups.groups}"
    else:
        intervals = _figure_intervals(groups, scalings[method], scores[method], point)
        if record and fitted_here:
            of_temperature, of_threshold = fit_intervals(groups, method, record.temperature, named[BEST])
            intervals = replace(intervals, temperature=of_temperature, threshold=of_threshold)
    return AuditFigures(
        pixels=counts.pixels,
        positive_pixels=counts.positive_pixels,
        groups=groups.groups,
        method=method,
        better_method=_clearly_better(groups, dict.fromkeys(fitted) if fitted_here else fitted, than=method),
        scores=scores,
        parameters={name: scaling.parameters for name, scaling in scalings.items()},
        out_of_fold=cross_validate(groups) if fitted_here else {},
        intervals=intervals,
        no_intervals_because=because,
        threshold=point,
        threshold_range=near_best(in_use),
        operating_points=dict(zip(named, points(in_use, list(named.values())), strict=True)),
        threshold_grid=points(in_use, GRID),
    )


def cross_validate(groups: GroupCounts) -> dict[str, OutOfFold]:
    """Cross-validate each method. The result is empty if any fold leaves only one class to fit to."""
    held_out = held_out_folds(groups.pools)
    if not all(groups.counts[~held].sum(axis=(0, 2)).all() for held in held_out):
        return {}
    return {method: _out_of_fold(groups, held_out, method) for method in METHODS}


def held_out_folds(groups: int) -> list[NDArray[np.bool_]]:
    """Return, for each fold, a mask of the groups that it holds out."""
    folds = min(MAX_FOLDS, groups)
    fold_of = np.random.default_rng(0).permutation(groups) % folds
    return [fold_of == fold for fold in range(folds)]


def resamples(pools: int) -> NDArray[np.int64]:
    """Return how often each resample draws each pool. The seed is fixed, so that audits are repeatable."""
    return np.random.default_rng(0).multinomial(pools, np.full(pools, 1 / pools), RESAMPLES)


def interval(values: Iterable[float | None], estimate: float | None, pools: int) -> Interval | None:
    """Return the percentile interval of the bootstrap ``values``, extended to include ``estimate``.

    The extension is needed because resampling noise biases an ECE upwards. Plain percentiles are too narrow
    when there are few groups, so they are moved out as far as Student's t requires.
    """
    drawn = np.array(list(values), dtype=np.float64)
    if estimate is None or np.isnan(drawn).mean() > 0.025:
        return None
    tail = ndtr(np.sqrt(pools / (pools - 1)) * stdtrit(pools - 1, 0.025))
    low, high = np.nanquantile(drawn, [tail, 1 - tail])
    return float(min(low, estimate)), float(max(high, estimate))


def fit_intervals(
    groups: GroupCounts, method: str, temperature: float, threshold: float
) -> tuple[Interval | None, Interval | None]:
    """Bootstrap T*, and the τ* of ``method``, by fitting them again to each resample."""
    temperatures, thresholds = [], []
    for weights in resamples(groups.pools):
        counts = groups.total(weights)
        fits = {name: refit_scaling(name, counts) for name in {"temperature", method}}
        temperatures.append(fits["temperature"].parameters["temperature"])
        thresholds.append(search(counts.scaled(fits[method]))[BEST])
    return interval(temperatures, temperature, groups.pools), interval(thresholds, threshold, groups.pools)


def _figure_intervals(groups: GroupCounts, scaling: Scaling, scores: Scores, point: Point) -> Intervals:
    """Bootstrap ``scores`` and the IoU of ``point``, with the scaling and the threshold held fixed."""
    drawn, ious = [], []
    for weights in resamples(groups.pools):
        counts = groups.total(weights).scaled(scaling)
        drawn.append(score(counts))
        ious.append(points(counts, [point.value])[0].iou)
    return Intervals(
        ece=interval((one.ece for one in drawn), scores.ece, groups.pools),
        foreground_ece=interval((one.foreground_ece for one in drawn), scores.foreground_ece, groups.pools),
        area_ratio=interval((one.area_ratio for one in drawn), scores.area_ratio, groups.pools),
        iou=interval(ious, point.iou, groups.pools),
        pv_share=[
            interval((one.bins[i].positive_share for one in drawn), own.positive_share, groups.pools)
            for i, own in enumerate(scores.bins)
        ],
    )


def _clearly_better(groups: GroupCounts, fitted: Mapping[str, Scaling | None], than: str) -> str | None:
    """Return the method with the lowest held-out NLL of those that beat ``than`` by the rule of `auto`."""
    held_out = sigmoid_held_out(groups, fitted)
    if not held_out:
        return None
    better = [name for name in fitted if not why_not_better(held_out[name], held_out[than])]
    return max(better, key=lambda name: held_out[name].gain(over=held_out[than]), default=None)


def _out_of_fold(groups: GroupCounts, held_out: list[NDArray[np.bool_]], method: str) -> OutOfFold:
    fold_counts = []
    outcomes = np.zeros(3)  # The true positives, false positives and false negatives.
    for held in held_out:
        rest = groups.total(~held)
        scaling = refit_scaling(method, rest)
        fold_counts.append(groups.total(held).scaled(scaling))
        outcomes += confusion(fold_counts[-1], search(rest.scaled(scaling))[BEST])
    logits = np.concatenate([one.logits for one in fold_counts])
    negatives = np.concatenate([one.negatives for one in fold_counts])
    positives = np.concatenate([one.positives for one in fold_counts])
    order = np.argsort(logits)
    scores = score(LogitCounts(logits[order], negatives[order], positives[order]))
    return OutOfFold(len(held_out), scores, float(outcomes[0] / outcomes.sum()))


def _with_pv_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {"pv_share" if key == "positive_share" else key: value for key, value in pairs}
