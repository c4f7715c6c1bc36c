"""How true a set of counted probabilities is."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import expit, log_expit

from pvlight.calibration.histogram import LogitCounts
from pvlight.calibration.metrics import N_BINS
from pvlight.calibration.scalers import Scaler


@dataclass(frozen=True)
class Bin:
    """One bin of a reliability diagram. An empty bin has no means."""

    lower: float
    upper: float
    pixels: int
    mean_probability: float | None
    pv_share: float | None


@dataclass(frozen=True)
class Scores:
    """``foreground_ece`` is None if all pixels are in the first bin, ``area_ratio`` if none is PV."""

    ece: float
    mce: float
    nll: float
    brier: float
    foreground_ece: float | None
    area_ratio: float | None
    bins: list[Bin]


def scaled(counts: LogitCounts, scaler: Scaler) -> LogitCounts:
    return replace(counts, logits=scaler(torch.from_numpy(counts.logits)).numpy())


def score(counts: LogitCounts) -> Scores:
    probabilities = expit(counts.logits)
    weights = counts.background + counts.pv
    edges = np.arange(N_BINS + 1) / N_BINS
    index = np.searchsorted(edges[1:-1], probabilities)
    pixels, expected, pv = (
        np.bincount(index, w, N_BINS) for w in (weights, weights * probabilities, counts.pv)
    )
    excess = np.abs(expected - pv)
    log_likelihood = counts.pv @ log_expit(counts.logits) + counts.background @ log_expit(-counts.logits)
    squared_error = counts.pv @ (1 - probabilities) ** 2 + counts.background @ probabilities**2
    return Scores(
        ece=float(excess.sum() / counts.pixels),
        mce=float((excess / pixels.clip(min=1)).max()),
        nll=float(-log_likelihood / counts.pixels),
        brier=float(squared_error / counts.pixels),
        foreground_ece=_ratio(excess[1:].sum(), pixels[1:].sum()),
        area_ratio=_ratio(expected.sum(), pv.sum()),
        bins=[
            Bin(float(edges[i]), float(edges[i + 1]), int(n), _ratio(expected[i], n), _ratio(pv[i], n))
            for i, n in enumerate(pixels)
        ],
    )


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
