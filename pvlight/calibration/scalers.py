"""Maps from raw logits to calibrated ones, fitted to the NLL."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import isotonic_regression
from torch import Tensor, nn

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.calibration.regression import Solver, lbfgs, logistic_regression, newton
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.tensors import finite_logits
from pvlight.errors import warn

# Bounds on 1/T and on Platt's a. Only degenerate data reach them: they keep its fit finite and rising.
_MIN_SLOPE, _MAX_SLOPE = 1e-4, 1e3
# The area under the ROC curve below which logits are taken to say nothing. Chance is 0.5.
_MIN_AUC = 0.55
# How near an isotonic probability comes to 0 and to 1, where one wrong pixel would make the NLL infinite.
_ISOTONIC_MARGIN = 1e-6


def why_unreliable(counts: LogitCounts) -> str | None:
    """Why no scaler fitted to ``counts`` should be trusted, if that is so."""
    if not counts.positives.any() or not counts.negatives.any():
        return "the pixels are all of one class"
    background_below = np.cumsum(counts.negatives) - counts.negatives / 2
    auc = np.average(background_below, weights=counts.positives) / counts.negatives.sum()
    if auc < _MIN_AUC:
        return f"the logits hardly rank PV above background (area under the ROC curve {auc:.2f})"
    if counts.logits[counts.positives > 0].min() >= counts.logits[counts.negatives > 0].max():
        return "the logits separate the classes perfectly, so the best fit is infinitely sharp"
    if counts.logits[0] >= 0 and counts.logits[-1] <= 1:
        return "all logits lie from 0 to 1, as probabilities do; give them from before the sigmoid"
    return None


def _parameter(value: float) -> nn.Parameter:
    return nn.Parameter(torch.tensor(value, dtype=torch.float32, device="cpu"), requires_grad=False)


class Scaler(nn.Module):
    """A rising map from logits to logits. This base class leaves them as they are.

    Attributes:
        unreliable: after :meth:`fit`, why the fit should not be trusted, or None.
    """

    method = "raw"
    unreliable: str | None = None

    def forward(self, logits: Tensor) -> Tensor:
        return finite_logits(logits)

    def fit(self, histogram: LogitHistogram | LogitCounts) -> Self:
        """Fit to the counted pixels, in float64 on the CPU. Warns if the fit is unreliable."""
        counts = filled_cells(histogram)
        self._solve(counts, lbfgs)
        self.unreliable = why_unreliable(counts) or self._why_cut_short()
        if self.unreliable:
            warn(f"The calibration is unreliable: {self.unreliable}.")
        return self

    def _solve(self, counts: LogitCounts, solver: Solver) -> None:
        optimum = self._optimum(counts, solver)
        with torch.inference_mode():  # The only mode in which parameters made in any mode can be set.
            for parameter, value in zip(self.parameters(), optimum, strict=True):
                parameter.fill_(value)

    def _optimum(self, counts: LogitCounts, solver: Solver) -> list[float]:
        return []

    def _why_cut_short(self) -> str | None:
        return None

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments that build this scaler again."""
        return {name.lstrip("_"): value.item() for name, value in self.named_parameters()}

    @property
    def scaling(self) -> Scaling:
        """The same function as plain values, for NumPy arrays."""
        return Scaling(self.method, self.arguments())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value:.4g}" for name, value in self.arguments().items())


class TemperatureScaler(Scaler):
    """p = σ(z / T). It keeps the ranking of pixels, and the decision at z = 0.

    >>> histogram = LogitHistogram()
    >>> histogram.update(torch.tensor([1.0] * 4 + [-1.0] * 4), torch.tensor([1, 1, 1, 0, 0, 0, 0, 1]))
    >>> TemperatureScaler().fit(histogram)(torch.tensor(1.0)).sigmoid()
    tensor(0.7500)
    """

    method = "temperature"

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        Scaling(self.method, {"temperature": temperature})  # It checks the value.
        self._temperature = _parameter(temperature)

    @property
    def temperature(self) -> float:
        return self._temperature.item()

    def forward(self, logits: Tensor) -> Tensor:
        return finite_logits(logits) / self._temperature

    def _optimum(self, counts: LogitCounts, solver: Solver) -> list[float]:
        (slope,) = logistic_regression(counts.logits[:, None], counts, solver)
        return [1 / float(slope.clip(_MIN_SLOPE, _MAX_SLOPE))]

    def _why_cut_short(self) -> str | None:
        if _MIN_SLOPE * 1.001 < 1 / self.temperature < _MAX_SLOPE / 1.001:
            return None
        return f"no temperature from {1 / _MAX_SLOPE:g} to {1 / _MIN_SLOPE:g} suits these logits"


class PlattScaler(Scaler):
    """p = σ(a z + b), with a > 0. Through b it also learns the PV share of the data that it is fitted to."""

    method = "platt"

    def __init__(self, a: float = 1.0, b: float = 0.0) -> None:
        super().__init__()
        Scaling(self.method, {"a": a, "b": b})  # It checks the values.
        self._a, self._b = _parameter(a), _parameter(b)

    @property
    def a(self) -> float:
        return self._a.item()

    @property
    def b(self) -> float:
        return self._b.item()

    def forward(self, logits: Tensor) -> Tensor:
        return finite_logits(logits) * self._a + self._b

    def _optimum(self, counts: LogitCounts, solver: Solver) -> list[float]:
        centre = np.average(counts.logits, weights=counts.negatives + counts.positives)
        features = np.stack([counts.logits - centre, np.ones_like(counts.logits)], axis=1)
        slope, offset = logistic_regression(features, counts, solver)
        if slope < _MIN_SLOPE:  # No rising map beats the PV share itself.
            slope, (offset,) = _MIN_SLOPE, logistic_regression(features[:, 1:], counts, solver)
        shrink = min(1.0, _MAX_SLOPE / slope)
        return [float(slope * shrink), float((offset - slope * centre) * shrink)]


class IsotonicScaler(Scaler):
    """The rising curve of any shape that fits best. Like Platt, it learns the PV share of its data.

    Attributes:
        knots: pairs of a logit and its probability. The curve is straight between them and level beyond.
            With none, logits stay as they are.
    """

    method = "isotonic"

    def __init__(self, knots: Sequence[Sequence[float]] = ()) -> None:
        super().__init__()
        self.set_extra_state(knots)

    def get_extra_state(self) -> list[list[float]]:
        return self.knots

    def set_extra_state(self, knots: Sequence[Sequence[float]]) -> None:
        self.knots = [[float(logit), float(probability)] for logit, probability in knots]
        Scaling(self.method, self.arguments())  # It checks the knots.

    def forward(self, logits: Tensor) -> Tensor:
        logits = finite_logits(logits)
        if not self.knots:
            return logits
        z, p = logits.new_tensor(self.knots).T.contiguous()
        right = torch.bucketize(logits.contiguous(), z).clamp(1, len(z) - 1)
        along = ((logits - z[right - 1]) / (z[right] - z[right - 1])).clamp(0, 1)
        return p[right - 1].lerp(p[right], along).logit()

    def _solve(self, counts: LogitCounts, solver: Solver) -> None:
        z, cell = np.unique(counts.logits, return_inverse=True)  # −0 and +0 have a cell each.
        pixels = np.bincount(cell, counts.negatives + counts.positives)
        fit = isotonic_regression(np.bincount(cell, counts.positives) / pixels, weights=pixels)
        # A level is often a simple fraction. Just below it, rounding cannot lift it over a threshold of
        # that very value.
        p = (fit.x - _ISOTONIC_MARGIN / 2).clip(_ISOTONIC_MARGIN, 1 - _ISOTONIC_MARGIN)
        ends = np.union1d(fit.blocks[:-1], fit.blocks[1:] - 1)
        self.knots = np.c_[z[ends], p[ends]].tolist()
        if len(ends) == 1:
            self.knots.append([float(z[0]) + 1, float(p[0])])

    def arguments(self) -> dict[str, Any]:
        return {"knots": self.knots}

    def extra_repr(self) -> str:
        return f"{len(self.knots)} knots"


SCALERS: dict[str, type[Scaler]] = {
    "temperature": TemperatureScaler,
    "platt": PlattScaler,
    "isotonic": IsotonicScaler,
}


def refit(method: str, counts: LogitCounts) -> Scaling:
    """The fit to a fold or a resample: quick, and with no warning."""
    scaler = SCALERS[method]()
    scaler._solve(counts, newton)
    return scaler.scaling
