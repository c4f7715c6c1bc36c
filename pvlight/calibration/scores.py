"""Calibration scores of counted pixels: ECE, MCE, NLL, the Brier score and the reliability bins."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_expit

from pvlight.calibration.counts import LogitCounts

N_BINS = 15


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


def binned(probabilities: NDArray, pixels: NDArray, positives: NDArray, n_bins: int = N_BINS) -> list[Bin]:
    """Sort pixels into bins, given the number of ``pixels`` and of ``positives`` at each probability."""
    edges = (np.arange(n_bins + 1) / n_bins).tolist()
    index = np.searchsorted(edges[1:-1], probabilities)
    sums = (np.bincount(index, w, n_bins).tolist() for w in (pixels, pixels * probabilities, positives))
    return [
        Bin(edges[i], edges[i + 1], int(n), _ratio(expected, n), _ratio(found, n))
        for i, (n, expected, found) in enumerate(zip(*sums, strict=True))
    ]


def score(counts: LogitCounts) -> Scores:
    """Score the probabilities σ(logit) of the counted pixels against their labels."""
    probabilities, pixels = expit(counts.logits), counts.negatives + counts.positives
    bins = binned(probabilities, pixels, counts.positives)
    gaps, sizes = np.array([(one.gap, one.pixels) for one in bins]).T
    log_p, log_not_p = log_expit(counts.logits), log_expit(-counts.logits)
    log_likelihood = counts.positives @ log_p + counts.negatives @ log_not_p
    squared_error = counts.positives @ (1 - probabilities) ** 2 + counts.negatives @ probabilities**2
    return Scores(
        ece=float(gaps @ sizes / sizes.sum()),
        mce=float(gaps.max()),
        nll=float(-log_likelihood / sizes.sum()),
        brier=float(squared_error / sizes.sum()),
        foreground_ece=_ratio(gaps[1:] @ sizes[1:], sizes[1:].sum()),
        area_ratio=_ratio(pixels @ probabilities, counts.positive_pixels),
        bins=bins,
    )


def _ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
