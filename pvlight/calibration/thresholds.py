"""The threshold search. A pixel is predicted positive when its probability is above the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

from pvlight.calibration.counts import LogitCounts

BEST = "max-iou"
OPERATING_POINTS = ("high-recall", "balanced", BEST, "high-precision", "clutter-rejection")
GRID = [percent / 100 for percent in range(1, 100)]
"""The thresholds at which curves are reported. The search is ten times finer."""

# The candidates are sorted by distance from 0.5, so that a tie goes to the threshold nearest to 0.5.
_CANDIDATES = np.array(sorted(range(10, 991), key=lambda permille: abs(permille - 500))) / 1000


@dataclass(frozen=True)
class Point:
    """The scores at the threshold ``value``. A score whose denominator is 0 counts as 0."""

    value: float
    iou: float
    dice: float
    precision: float
    recall: float


def points(counts: LogitCounts, thresholds: Sequence[float]) -> list[Point]:
    """Return the IoU, Dice score, precision and recall at each threshold."""
    tp, fp, fn = confusion(counts, thresholds)
    columns = (
        _share(tp, fp + fn),
        _share(2 * tp, fp + fn),
        _share(tp, fp),
        _share(tp, fn),
    )
    return [Point(*map(float, row)) for row in zip(thresholds, *columns, strict=True)]


def search(counts: LogitCounts) -> dict[str, float]:
    """Return the best threshold in [0.01, 0.99] for each operating point."""
    tp, fp, fn = confusion(counts, _CANDIDATES)

    def f_score(beta: float) -> NDArray[np.float64]:
        return _share((1 + beta**2) * tp, fp + beta**2 * fn)

    # Without true positives, precision and recall are both 0, which must not count as balanced.
    imbalance = np.where(tp > 0, np.abs(_share(tp, fp) - _share(tp, fn)), np.inf)
    merits = (f_score(2), -imbalance, _share(tp, fp + fn), f_score(0.5), f_score(0.25))
    return {name: float(_CANDIDATES[m.argmax()]) for name, m in zip(OPERATING_POINTS, merits, strict=True)}


def near_best(counts: LogitCounts) -> tuple[float, float]:
    """Return the lowest and the highest threshold whose IoU is within 0.001 of the best."""
    tp, fp, fn = confusion(counts, _CANDIDATES)
    iou = _share(tp, fp + fn)
    near = _CANDIDATES[iou >= iou.max() - 0.001]
    return float(near.min()), float(near.max())


def confusion(counts: LogitCounts, thresholds: ArrayLike) -> tuple[NDArray, NDArray, NDArray]:
    """Count the true positives, false positives and false negatives at each threshold."""
    below = np.searchsorted(expit(counts.logits), thresholds, side="right")
    fn = np.concatenate([[0], np.cumsum(counts.positives)])[below]
    tn = np.concatenate([[0], np.cumsum(counts.negatives)])[below]
    return counts.positives.sum() - fn, counts.negatives.sum() - tn, fn


def _share(right: NDArray, wrong: NDArray) -> NDArray[np.float64]:
    return right / np.maximum(right + wrong, 1)
