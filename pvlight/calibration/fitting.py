"""Fitting a scaling to counted pixels, by minimizing their negative log-likelihood (NLL).

Temperature and Platt scaling are logistic regressions: they find the weights w with the lowest NLL of
σ(features · w). Each cell of the counts is one row, weighted by its pixels, so a fit takes milliseconds.
Isotonic regression needs no optimizer.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression
from scipy.special import expit
from torch.nn.functional import softplus

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.scaling import MAX_SLOPE, MIN_SLOPE, Scaling, in_float32, why_at_bound
from pvlight.errors import warn

Floats = NDArray[np.float64]
Solver = Callable[[Floats, Floats, Floats], Floats]
"""A function that returns the weights, given each row's features, share of positives and mass."""

LIKE_PROBABILITIES = "all logits lie between 0 and 1, like probabilities; pass the values from before the"

# Below this area under the ROC curve, logits count as uninformative. Random guessing scores 0.5.
_MIN_AUC = 0.55
# Isotonic probabilities stay this far from 0 and 1, where one wrong pixel would make the NLL infinite.
_ISOTONIC_MARGIN = 1e-6


def fit_scaling(method: str, counts: LogitCounts) -> Scaling:
    """Fit one of `METHODS` to the counts, by L-BFGS in float64."""
    return _fit(method, counts, _lbfgs)


def refit_scaling(method: str, counts: LogitCounts) -> Scaling:
    """Find the same fit by Newton's method, which is fast enough for thousands of bootstrap resamples."""
    return _fit(method, counts, newton)


def why_unreliable(scaling: Scaling, counts: LogitCounts) -> str | None:
    """Return the reason not to trust a scaling that was fitted to ``counts``, or None if there is none."""
    if not counts.has_both_classes:
        return "all pixels belong to one class"
    negatives_below = np.cumsum(counts.negatives) - counts.negatives / 2
    auc = np.average(negatives_below, weights=counts.positives) / counts.negatives.sum()
    if auc < _MIN_AUC:
        return f"the logits hardly rank positives above negatives (area under the ROC curve {auc:.2f})"
    if counts.logits[counts.positives > 0].min() >= counts.logits[counts.negatives > 0].max():
        return "the logits separate the classes perfectly, so the best fit is infinitely sharp"
    if counts.logits[0] >= 0 and counts.logits[-1] <= 1:
        return f"{LIKE_PROBABILITIES} sigmoid"
    if scaling.method == "temperature":
        return why_at_bound(scaling.parameters["temperature"])
    return None


def warn_if_unreliable(reason: str | None) -> None:
    """Issue the warning for a reason from `why_unreliable`, if there is one."""
    if reason:
        warn(f"The calibration is unreliable: {reason}.")


def newton(features: Floats, positive_share: Floats, mass: Floats, penalty: Floats | float = 0) -> Floats:
    """Find the weights by Newton's method. ``penalty`` is the precision of each weight's Gaussian prior."""
    weights = np.zeros(features.shape[1])
    prior = penalty * np.eye(len(weights))
    for _ in range(50):
        p = expit(features @ weights)
        gradient = (mass * (p - positive_share)) @ features + prior @ weights
        curvature = features.T * (mass * p * (1 - p)) @ features + prior
        step = np.linalg.lstsq(curvature, gradient)[0]
        weights -= step
        if gradient @ step < 1e-12:
            break
    return weights


def _fit(method: str, counts: LogitCounts, solver: Solver) -> Scaling:
    if method == "temperature":
        (slope,) = _regression(counts.logits[:, None], counts, solver)
        return Scaling(method, {"temperature": in_float32(1 / slope.clip(MIN_SLOPE, MAX_SLOPE))})
    if method == "platt":
        a, b = _slope_and_offset(counts, solver)
        return Scaling(method, {"a": a, "b": b})
    return Scaling(method, {"knots": _isotonic_knots(counts)})


def _slope_and_offset(counts: LogitCounts, solver: Solver) -> tuple[float, float]:
    centre = np.average(counts.logits, weights=counts.negatives + counts.positives)
    features = np.stack([counts.logits - centre, np.ones_like(counts.logits)], axis=1)
    slope, offset = _regression(features, counts, solver)
    if slope < MIN_SLOPE:  # No increasing function beats a constant, so only the offset is fitted.
        slope = MIN_SLOPE
        (offset,) = _regression(features[:, 1:], counts, solver)
    shrink = min(1.0, MAX_SLOPE / slope)
    return in_float32(slope * shrink), in_float32((offset - slope * centre) * shrink)


def _regression(features: Floats, counts: LogitCounts, solver: Solver) -> Floats:
    """Return the fitted weights. ``features`` has one row for each cell of ``counts``."""
    pixels = counts.negatives + counts.positives
    mass = pixels / pixels.sum()
    # Features are normalized, so that the same tolerances work for logits of any scale.
    # A matrix product is avoided here: NumPy's BLAS threads would keep spinning and slow down torch.
    scale = np.average(np.abs(features), axis=0, weights=mass).clip(min=1e-12)
    return solver(features / scale, counts.positives / pixels, mass) / scale


@torch.inference_mode(False)
def _lbfgs(features: Floats, positive_share: Floats, mass: Floats) -> Floats:
    """Find the weights with torch's L-BFGS, on the CPU. SciPy's is 40 times slower when BLAS has threads."""
    inputs, row_mass = torch.from_numpy(features.T.copy()), torch.from_numpy(mass)
    of_positives = (inputs * (row_mass * torch.from_numpy(positive_share))).sum(dim=1)
    weights = torch.zeros(features.shape[1], dtype=torch.float64, device="cpu", requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=200, tolerance_grad=1e-10, tolerance_change=1e-15, line_search_fn="strong_wolfe"
    )

    def nll() -> float:
        """The gradient is written out, for speed."""
        logits = weights.detach() @ inputs
        weights.grad = inputs @ logits.sigmoid().mul_(row_mass) - of_positives
        return float(softplus(logits, threshold=40) @ row_mass - weights.detach() @ of_positives)

    optimizer.step(nll)
    return weights.detach().numpy()


def _isotonic_knots(counts: LogitCounts) -> list[list[float]]:
    """Return the logit and the probability at both ends of each level of the isotonic regression."""
    z, cell = np.unique(counts.logits, return_inverse=True)  # −0 and +0 have a cell each.
    pixels = np.bincount(cell, counts.negatives + counts.positives)
    fit = isotonic_regression(np.bincount(cell, counts.positives) / pixels, weights=pixels)
    # A fitted level is often a simple fraction, and may equal a threshold. It is lowered slightly, so that
    # rounding cannot lift it over that threshold.
    p = (fit.x - _ISOTONIC_MARGIN / 2).clip(_ISOTONIC_MARGIN, 1 - _ISOTONIC_MARGIN)
    ends = np.union1d(fit.blocks[:-1], fit.blocks[1:] - 1)
    knots = np.column_stack([z[ends], p[ends]]).tolist()
    if len(knots) == 1:
        knots.append([float(z[0]) + 1, float(p[0])])
    return knots
