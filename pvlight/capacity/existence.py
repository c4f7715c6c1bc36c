"""The existence probability of a found array: a logistic regression on its size and its logits."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy.special import expit

Floats = NDArray[np.float64]

MIN_ARRAYS, MIN_REAL_ARRAYS = 20, 5
"""The fit needs this many found arrays, and this many real ones, to estimate its four parameters."""


def array_features(pixels: Floats, mean_logit: Floats, peak_logit: Floats) -> Floats:
    """Return the (N, 3) features, from each array's area in the model's pixels and its raw logits."""
    return np.column_stack([np.log(np.maximum(pixels, 1)), mean_logit, peak_logit])


@dataclass(frozen=True)
class Existence:
    """The probability that a found array is real: σ(``weights`` · features + ``bias``)."""

    weights: list[float]
    bias: float

    def __post_init__(self) -> None:
        if len(self.weights) != 3 or not np.isfinite([*self.weights, self.bias]).all():
            raise ValueError("the existence probability needs three finite weights and a bias")

    def __call__(self, features: Floats) -> Floats:
        return expit(features @ self.weights + self.bias)

    @classmethod
    def fit(cls, features: Floats, is_real: NDArray[np.bool_]) -> Self | None:
        """Fit the regression, or return None if there are too few arrays.

        The weights of the standardized features have a unit Gaussian prior. Half a real and half a false
        array are added at the mean, so that data without false arrays does not give a probability of 1.
        """
        if len(is_real) < MIN_ARRAYS or is_real.sum() < MIN_REAL_ARRAYS:
            return None
        mean, std = features.mean(axis=0), features.std(axis=0).clip(min=1e-3)
        inputs = np.pad((features - mean) / std, [(0, 1), (0, 0)])
        inputs = np.c_[inputs, np.ones(len(inputs))]
        target, prior = np.r_[is_real, 0.5], np.array([1, 1, 1, 0])

        def loss(w: Floats) -> tuple[float, Floats]:
            z = inputs @ w
            nll = np.logaddexp(0, z).sum() - target @ z
            return nll + prior @ w**2 / 2, (expit(z) - target) @ inputs + prior * w

        *weights, bias = scipy.optimize.minimize(loss, np.zeros(4), jac=True, method="BFGS").x
        return cls((weights / std).tolist(), float(bias - (weights / std) @ mean))
