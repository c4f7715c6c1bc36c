"""A fitted calibration as plain values, applied in NumPy.

`fitting` finds these values, and the modules in `scalers` apply the same formulas to tensors.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from pvlight.errors import InputError

METHODS = ("temperature", "platt", "isotonic")
"""The methods of a sigmoid."""
SOFTMAX_METHODS = ("temperature", "bias")
INFINITE_LOGIT = 16.0
"""An infinite logit counts as this. σ(16) is about the last probability that float32 tells from 1."""
MIN_SLOPE, MAX_SLOPE = 1e-4, 1e3
"""Bounds on 1/T and on Platt's a, which keep a fit finite and increasing. Only degenerate data reach them."""


@dataclass(frozen=True)
class Scaling:
    """A function from raw logits to calibrated ones, which increases with each logit.

    Attributes:
        method: One of ``METHODS`` or ``SOFTMAX_METHODS``, or ``raw`` for the function that changes nothing.
        parameters: The keyword arguments of that method's scaler.
    """

    method: str = "raw"
    parameters: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.method in SOFTMAX_METHODS:
            temperature = self.parameters["temperature"]
            if not 0 < temperature < np.inf:
                raise InputError(f"temperature must be positive and finite, not {temperature}.")
            if self.method == "bias" and not np.isfinite(self.parameters["biases"]).all():
                raise InputError("biases must be finite.")
        elif self.method == "platt":
            a, b = self.parameters["a"], self.parameters["b"]
            if not (0 < a < np.inf and np.isfinite(b)):
                raise InputError(f"a must be positive, and a and b finite, not a={a} and b={b}.")
        elif self.method == "isotonic" and self.parameters["knots"]:
            z, p = np.transpose(self.parameters["knots"])
            is_increasing = len(z) > 1 and np.diff(z).min() > 0 and np.diff(p).min() >= 0
            if not (is_increasing and np.isfinite(z).all() and p[0] > 0 and p[-1] < 1):
                raise InputError("knots must be two or more rising pairs of a logit and a p inside (0, 1).")

    def logits(self, raw_logits: NDArray[Any]) -> NDArray[np.float64]:
        """Return the calibrated logits, in float64. Biases are added along axis 1."""
        z = raw_logits.astype(np.float64)
        np.copysign(INFINITE_LOGIT, z, out=z, where=np.isinf(z))
        if self.method == "temperature":
            return z / self.parameters["temperature"]
        if self.method == "bias":
            biases = np.reshape(self.parameters["biases"], (-1, *[1] * (z.ndim - 2)))
            return z / self.parameters["temperature"] + biases
        if self.method == "platt":
            return z * self.parameters["a"] + self.parameters["b"]
        if self.method == "isotonic" and self.parameters["knots"]:
            return logit(np.interp(z, *np.transpose(self.parameters["knots"])))
        return z

    def probabilities(self, raw_logits: NDArray[Any]) -> NDArray[np.float32]:
        """Return a sigmoid's calibrated probabilities. Only a small part is in float64 at any time."""
        with np.nditer(
            [raw_logits, None], ["external_loop", "buffered", "zerosize_ok"], op_dtypes=[None, np.float32]
        ) as parts:
            for raw, calibrated in parts:
                calibrated[...] = expit(self.logits(raw))
            return parts.operands[1]


def why_at_bound(temperature: float) -> str | None:
    """Return a reason not to trust a temperature whose fit stopped at a bound, or else None."""
    if MIN_SLOPE * 1.001 < 1 / temperature < MAX_SLOPE / 1.001:
        return None
    return f"no temperature from {1 / MAX_SLOPE:g} to {1 / MIN_SLOPE:g} fits these logits"


def in_float32(value: float) -> float:
    """Round a parameter as a torch module holds it, so that a record and its module agree exactly."""
    return float(np.float32(value))
