"""Scores of counted pixels: ECE, MCE, NLL, the Brier score, reliability bins, and the best thresholds.

A pixel is predicted positive when its probability is above the threshold.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, log_expit

from pvlight.calibration.counts import LogitCounts

N_BINS = 15
BEST = "max-iou"
OPERATING_POINTS = ("high-recall", "balanced", BEST, "high-precision", "clutter-rejection")
TARGET_RECALL = "target-recall"
"""The operating point that a record has only if it was fitted with a target recall."""
GRID = [percent / 100 for percent in range(1, 100)]
"""The thresholds at which curves are reported. The search is ten times finer."""

# The candidates are sorted by distance from 0.5, so that a tie goes to the threshold nearest to 0.5.
_CANDIDATES = np.array(sorted(range(10, 991), key=lambda permille: abs(permille - 500))) / 1000


@dataclass(frozen=True)
class Bin:
    """One bin of a reliability diagram. In an empty bin, both means are None."""

    lower: float
    upper: float
    pixels: int
    mean_probability: float | None
    positive_share: float | None

    @property
    def gap(self) -> float:
        return abs((self.mean_probability or 0) - (self.positive_share or 0))


@dataclass(frozen=True)
class Scores:
    """The calibration scores of one set of probabilities.

    Attributes:
        foreground_ece: The ECE without the first bin, or None if all pixels are in that bin.
        area_ratio: The summed probability divided by the number of positive pixels, or None if there are
            none.
    """

    ece: float
    mce: float
    nll: float
    brier: float
    foreground_ece: float | None
    area_ratio: float | None
    bins: list[Bin]


@dataclass(frozen=True)
class Point:
    """The scores at the threshold ``value``. A score whose denominator is 0 counts as 0."""

    value: float
    iou: float
    dice: float
    precision: float
    recall: float


def score(counts: LogitCounts) -> Scores:
    """Score the probabilities σ(logit) of the counted pixels against their labels."""
    probabilities = expit(counts.logits)
    pixels = counts.negatives + counts.positives
    log_p, log_not_p = log_expit(counts.logits), log_expit(-counts.logits)
    log_likelihood = counts.positives @ log_p + counts.negatives @ log_not_p
    squared_error = counts.positives @ (1 - probabilities) ** 2 + counts.negatives @ probabilities**2
    sums = _bin_sums(probabilities, pixels, counts.positives, N_BINS)
    return scores_of(sums, -log_likelihood / counts.pixels, squared_error / counts.pixels)


def scores_of(sums: NDArray, nll: float, brier: float) -> Scores:
    """Return the scores, given each bin's pixels, summed probability and positives, in shape (3, bins)."""
    pixels, expected, found = sums
    bins = _bins_of(sums)
    gaps = np.array([one.gap for one in bins])
    return Scores(
        ece=float(gaps @ pixels / pixels.sum()),
        mce=float(gaps.max()),
        nll=float(nll),
        brier=float(brier),
        foreground_ece=_ratio(gaps[1:] @ pixels[1:], pixels[1:].sum()),
        area_ratio=_ratio(expected.sum(), found.sum()),
        bins=bins,
    )


def binned(probabilities: NDArray, pixels: NDArray, positives: NDArray, n_bins: int = N_BINS) -> list[Bin]:
    """Sort pixels into bins, given the number of ``pixels`` and of ``positives`` at each probability."""
    return _bins_of(_bin_sums(probabilities, pixels, positives, n_bins))


def points(counts: LogitCounts, thresholds: Sequence[float]) -> list[Point]:
    """Return the IoU, Dice score, precision and recall at each threshold."""
    tp, fp, fn = confusion(counts, thresholds)
    iou, dice = _share(tp, fp + fn), _share(2 * tp, fp + fn)
    precision, recall = _share(tp, fp), _share(tp, fn)
    return [Point(*map(float, row)) for row in zip(thresholds, iou, dice, precision, recall, strict=True)]


def search(counts: LogitCounts) -> dict[str, float]:
    """Return the best threshold in [0.01, 0.99] for each operating point."""
    tp, fp, fn = confusion(counts, _CANDIDATES)

    def f_score(beta: float) -> NDArray[np.float64]:
        return _share((1 + beta**2) * tp, fp + beta**2 * fn)

    # Without true positives, precision and recall are both 0, which must not count as balanced.
    imbalance = np.where(tp > 0, np.abs(_share(tp, fp) - _share(tp, fn)), np.inf)
    merits = {
        "high-recall": f_score(2),
        "balanced": -imbalance,
        BEST: _share(tp, fp + fn),
        "high-precision": f_score(0.5),
        "clutter-rejection": f_score(0.25),
    }
    return {name: float(_CANDIDATES[merits[name].argmax()]) for name in OPERATING_POINTS}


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


def _bin_sums(probabilities: NDArray, pixels: NDArray, positives: NDArray, n_bins: int) -> NDArray:
    index = np.searchsorted(np.arange(1, n_bins) / n_bins, probabilities)
    return np.array([np.bincount(index, w, n_bins) for w in (pixels, pixels * probabilities, positives)])


def _bins_of(sums: NDArray) -> list[Bin]:
    n_bins = sums.shape[1]
    return [
        Bin(i / n_bins, (i + 1) / n_bins, round(n), _ratio(expected, n), _ratio(found, n))
        for i, (n, expected, found) in enumerate(sums.T.tolist())
    ]


def _ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def _share(right: NDArray, wrong: NDArray) -> NDArray[np.float64]:
    """Return right / (right + wrong), which is 0 where both are 0."""
    return right / np.maximum(right + wrong, 1)
