"""95% bootstrap intervals. Whole groups are resampled, because the pixels of a scene are correlated."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_expit, ndtr, stdtrit

from pvlight.calibration.groups import GroupCounts
from pvlight.calibration.scalers import refit
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.scores import Scores, score
from pvlight.calibration.thresholds import BEST, Point, points, search

MIN_GROUPS = 10
RESAMPLES = 1000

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


def figure_intervals(groups: GroupCounts, scaling: Scaling, scores: Scores, point: Point) -> Intervals:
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


def fit_intervals(
    groups: GroupCounts, method: str, temperature: float, threshold: float
) -> tuple[Interval | None, Interval | None]:
    """Bootstrap T*, and the τ* of ``method``, by fitting them again to each resample."""
    temperatures, thresholds = [], []
    for weights in resamples(groups.pools):
        counts = groups.total(weights)
        fits = {name: refit(name, counts) for name in {"temperature", method}}
        temperatures.append(fits["temperature"].parameters["temperature"])
        thresholds.append(search(counts.scaled(fits[method]))[BEST])
    return interval(temperatures, temperature, groups.pools), interval(thresholds, threshold, groups.pools)


def pool_losses(groups: GroupCounts, scaling: Scaling) -> NDArray[np.float64]:
    """Return the NLL of each pool, summed over its pixels."""
    logits = scaling.logits(groups.logits)
    return -(groups.counts[:, 0] @ log_expit(-logits) + groups.counts[:, 1] @ log_expit(logits))


def clearly_better(losses: Mapping[str, NDArray[np.float64]], than: str) -> str | None:
    """Return the method with the lowest loss among those that clearly beat ``than``, or None.

    A method clearly beats another if the paired bootstrap interval of its gain lies above 0.
    """
    if than not in losses or (pools := len(losses[than])) < MIN_GROUPS:
        return None
    gains = {name: losses[than] - own for name, own in losses.items()}
    bounds = {name: interval(resamples(pools) @ gain, gain.sum(), pools) for name, gain in gains.items()}
    better = [name for name, bound in bounds.items() if bound and bound[0] > 0]
    return max(better, key=lambda name: gains[name].sum(), default=None)
