"""The chance that a found array is real: a logistic regression on its size and its logits."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

Floats = NDArray[np.float64]

MIN_ARRAYS, MIN_REAL_ARRAYS = 20, 5
"""Fewer found arrays do not support four weights."""


def array_features(pixels: Floats, mean_logit: Floats, peak_logit: Floats) -> Floats:
    """(N, 3), from each array's area on the model's grid and its raw logits."""
    return np.column_stack([np.log(np.maximum(pixels, 1)), mean_logit, peak_logit])


@dataclass(frozen=True)
class Existence:
    """σ(``weights`` · features + ``bias``)."""

    weights: list[float]
    bias: float

    def __post_init__(self) -> None:
        if len(self.weights) != 3 or not np.isfinite([*self.weights, self.bias]).all():
            raise ValueError("the chance of being real needs three finite weights and a bias")

    def __call__(self, features: Floats) -> Floats:
        return expit(features @ self.weights + self.bias)

    @classmethod
    def fit(cls, features: Floats, is_real: NDArray[np.bool_]) -> Self | None:
        """With a unit Gaussian prior on the weights of the standardized features. None from too few.

        Half an array of each kind is added at the mean, so that a set with no false array is not certain.
        """
        if len(is_real) < MIN_ARRAYS or is_real.sum() < MIN_REAL_ARRAYS:
            return None
        centre, spread = features.mean(axis=0), features.std(axis=0).clip(min=1e-3)
        inputs = np.pad((features - centre) / spread, [(0, 1), (0, 0)])
        inputs = np.c_[inputs, np.ones(len(inputs))]
        target, prior = np.r_[is_real, 0.5], np.array([1, 1, 1, 0])

        def loss(w: Floats) -> tuple[float, Floats]:
            z = inputs @ w
            nll = np.logaddexp(0, z).sum() - target @ z
            return nll + prior @ w**2 / 2, (expit(z) - target) @ inputs + prior * w

        *weights, bias = minimize(loss, np.zeros(4), jac=True, method="BFGS").x
        return cls((weights / spread).tolist(), float(bias - (weights / spread) @ centre))
