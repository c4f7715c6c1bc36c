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
    return _bins_of(_bin_sums(probabilities, pixels, positives, n_bins))


def score(counts: LogitCounts) -> Scores:
    """Score the probabilities σ(logit) of the counted pixels against their labels."""
    probabilities, pixels = expit(counts.logits), counts.negatives + counts.positives
    log_p, log_not_p = log_expit(counts.logits), log_expit(-counts.logits)
    log_likelihood = counts.positives @ log_p + counts.negatives @ log_not_p
    squared_error = counts.positives @ (1 - probabilities) ** 2 + counts.negatives @ probabilities**2
    sums = _bin_sums(probabilities, pixels, counts.positives, N_BINS)
    return scores_of(sums, -log_likelihood / counts.pixels, squared_error / counts.pixels)


def scores_of(sums: NDArray, nll: float, brier: float) -> Scores:
    """Return the scores, given each bin's pixels, summed probability and positives, in shape (3, bins)."""
    bins, (pixels, expected, found) = _bins_of(sums), sums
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
