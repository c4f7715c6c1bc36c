"""The threshold search. A pixel is PV when its probability is above the threshold."""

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

# Sorted by distance from 0.5, so that the first of several equally good thresholds wins the tie.
_CANDIDATES = np.array(sorted(range(10, 991), key=lambda permille: abs(permille - 500))) / 1000


@dataclass(frozen=True)
class Point:
    """What the threshold ``value`` achieves. A ratio of no pixels is 0."""

    value: float
    iou: float
    dice: float
    precision: float
    recall: float


def points(counts: LogitCounts, thresholds: Sequence[float]) -> list[Point]:
    hits, false, missed = confusion(counts, thresholds)
    columns = (
        _share(hits, false + missed),
        _share(2 * hits, false + missed),
        _share(hits, false),
        _share(hits, missed),
    )
    return [Point(*map(float, row)) for row in zip(thresholds, *columns, strict=True)]


def search(counts: LogitCounts) -> dict[str, float]:
    """The threshold in [0.01, 0.99] of each operating point."""
    hits, false, missed = confusion(counts, _CANDIDATES)

    def f_score(beta: float) -> NDArray[np.float64]:
        return _share((1 + beta**2) * hits, false + beta**2 * missed)

    # With no hits, precision and recall are both 0, which is no balance.
    imbalance = np.where(hits > 0, np.abs(_share(hits, false) - _share(hits, missed)), np.inf)
    merits = (f_score(2), -imbalance, _share(hits, false + missed), f_score(0.5), f_score(0.25))
    return {name: float(_CANDIDATES[m.argmax()]) for name, m in zip(OPERATING_POINTS, merits, strict=True)}


def near_best(counts: LogitCounts) -> tuple[float, float]:
    """The lowest and the highest threshold whose IoU is within 0.001 of the best."""
    hits, false, missed = confusion(counts, _CANDIDATES)
    iou = _share(hits, false + missed)
    near = _CANDIDATES[iou >= iou.max() - 0.001]
    return float(near.min()), float(near.max())


def confusion(counts: LogitCounts, thresholds: ArrayLike) -> tuple[NDArray, NDArray, NDArray]:
    """True positives, false positives and false negatives at each threshold."""
    below = np.searchsorted(expit(counts.logits), thresholds, side="right")
    missed, rejected = (
        np.concatenate([[0], np.cumsum(row)])[below] for row in (counts.positives, counts.negatives)
    )
    return counts.positives.sum() - missed, counts.negatives.sum() - rejected, missed


def _share(right: NDArray, wrong: NDArray) -> NDArray[np.float64]:
    return right / np.maximum(right + wrong, 1)
