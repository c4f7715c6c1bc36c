"""Logistic regression on counted pixels: the weights w that minimize the NLL of σ(features · w)."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from pvlight.calibration.counts import LogitCounts

Floats = NDArray[np.float64]
Solver = Callable[[Floats, Floats, Floats], Floats]
"""A function that returns the weights, given each cell's features, share of positives and share of pixels."""


def logistic_regression(features: Floats, counts: LogitCounts, solver: Solver) -> Floats:
    """Return the fitted weights. ``features`` has one row for each cell of ``counts``."""
    pixels = counts.negatives + counts.positives
    mass = pixels / pixels.sum()
    # Features are normalized, so that the same tolerances work for logits of any scale.
    # A matrix product is avoided here: NumPy's BLAS threads would keep spinning and slow down torch.
    scale = np.average(np.abs(features), axis=0, weights=mass).clip(min=1e-12)
    return solver(features / scale, counts.positives / pixels, mass) / scale


@torch.inference_mode(False)
@torch.enable_grad()
def lbfgs(features: Floats, positive_share: Floats, mass: Floats) -> Floats:
    """Find the weights with torch's L-BFGS, in float64 on the CPU."""
    inputs, target, weight = map(torch.from_numpy, (features, positive_share, mass))
    weights = torch.zeros(features.shape[1], dtype=torch.float64, device="cpu", requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=200, tolerance_grad=1e-10, tolerance_change=1e-15, line_search_fn="strong_wolfe"
    )

    def nll() -> Tensor:
        optimizer.zero_grad()
        loss = binary_cross_entropy_with_logits(inputs @ weights, target, weight=weight, reduction="sum")
        loss.backward()
        return loss

    optimizer.step(nll)
    return weights.detach().numpy()


def newton(features: Floats, positive_share: Floats, mass: Floats) -> Floats:
    """Find the same weights by Newton's method, which is faster for the audit's thousands of refits."""
    weights = np.zeros(features.shape[1])
    for _ in range(50):
        p = expit(features @ weights)
        gradient = (mass * (p - positive_share)) @ features
        step = np.linalg.lstsq(features.T * (mass * p * (1 - p)) @ features, gradient)[0]
        weights -= step
        if gradient @ step < 1e-12:
            break
    return weights
