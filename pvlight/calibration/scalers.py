"""Maps from raw logits to calibrated ones, fitted to the NLL by L-BFGS."""

from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from pvlight.calibration.counting import finite_logits
from pvlight.calibration.histogram import LogitCounts, LogitHistogram, filled_cells
from pvlight.errors import InputError, warn

# Bounds on 1/T and on Platt's a. Only degenerate data reach them: they keep its fit finite and rising.
_MIN_SLOPE, _MAX_SLOPE = 1e-4, 1e3
# The area under the ROC curve below which logits are taken to say nothing. Chance is 0.5.
_MIN_AUC = 0.55


def why_unreliable(counts: LogitCounts) -> str | None:
    """Why no scaler fitted to ``counts`` should be trusted, if that is so."""
    if not counts.pv.any() or not counts.background.any():
        return "the pixels are all of one class"
    background_below = np.cumsum(counts.background) - counts.background / 2
    auc = np.average(background_below, weights=counts.pv) / counts.background.sum()
    if auc < _MIN_AUC:
        return f"the logits hardly rank PV above background (area under the ROC curve {auc:.2f})"
    if counts.logits[counts.pv > 0].min() >= counts.logits[counts.background > 0].max():
        return "the logits separate the classes perfectly, so the best fit is infinitely sharp"
    return None


@torch.inference_mode(False)
@torch.enable_grad()
def _logistic_regression(features: NDArray[np.float64], counts: LogitCounts) -> NDArray[np.float64]:
    """The weights w that minimize the NLL of σ(features · w), a convex problem."""
    pixels = counts.background + counts.pv
    # Features of unit size let one set of tolerances serve logits of any scale.
    scale = np.average(np.abs(features), weights=pixels, axis=0).clip(min=1e-12)
    inputs, pv_share, mass = map(
        torch.from_numpy, (features / scale, counts.pv / pixels, pixels / pixels.sum())
    )
    weights = torch.zeros(len(scale), dtype=torch.float64, device="cpu", requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=200, tolerance_grad=1e-10, tolerance_change=1e-15, line_search_fn="strong_wolfe"
    )

    def nll() -> Tensor:
        optimizer.zero_grad()
        loss = binary_cross_entropy_with_logits(inputs @ weights, pv_share, weight=mass, reduction="sum")
        loss.backward()
        return loss

    optimizer.step(nll)
    return weights.detach().numpy() / scale


def _parameter(value: float) -> nn.Parameter:
    return nn.Parameter(torch.tensor(value, dtype=torch.float32, device="cpu"), requires_grad=False)


class Scaler(nn.Module):
    """A rising map from logits to logits. This base class leaves them as they are.

    Attributes:
        unreliable: after :meth:`fit`, why the fit should not be trusted, or None.
    """

    unreliable: str | None = None

    def forward(self, logits: Tensor) -> Tensor:
        return finite_logits(logits)

    def fit(self, histogram: LogitHistogram | LogitCounts) -> Self:
        """Fit to the counted pixels, in float64 on the CPU. Warns if the fit is unreliable."""
        counts = filled_cells(histogram)
        with torch.inference_mode():  # The only mode in which parameters made in any mode can be set.
            for parameter, value in zip(self.parameters(), self._optimum(counts), strict=True):
                parameter.fill_(value)
        self.unreliable = why_unreliable(counts)
        if self.unreliable:
            warn(f"The calibration is unreliable: {self.unreliable}.")
        return self

    def _optimum(self, counts: LogitCounts) -> list[float]:
        return []

    def arguments(self) -> dict[str, float]:
        """The keyword arguments that build this scaler again."""
        return {name.lstrip("_"): value.item() for name, value in self.named_parameters()}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value:.4g}" for name, value in self.arguments().items())


class TemperatureScaler(Scaler):
    """p = σ(z / T). It keeps the ranking of pixels, and the decision at z = 0.

    >>> histogram = LogitHistogram()
    >>> histogram.update(torch.tensor([1.0] * 4 + [-1.0] * 4), torch.tensor([1, 1, 1, 0, 0, 0, 0, 1]))
    >>> TemperatureScaler().fit(histogram)(torch.tensor(1.0)).sigmoid()
    tensor(0.7500)
    """

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        if not 0 < temperature < np.inf:
            raise InputError(f"temperature must be positive and finite, not {temperature}.")
        self._temperature = _parameter(temperature)

    @property
    def temperature(self) -> float:
        return self._temperature.item()

    def forward(self, logits: Tensor) -> Tensor:
        return finite_logits(logits) / self._temperature

    def _optimum(self, counts: LogitCounts) -> list[float]:
        (slope,) = _logistic_regression(counts.logits[:, None], counts)
        return [1 / float(slope.clip(_MIN_SLOPE, _MAX_SLOPE))]


class PlattScaler(Scaler):
    """p = σ(a z + b), with a > 0. Through b it also learns the PV share of the data that it is fitted to."""

    def __init__(self, a: float = 1.0, b: float = 0.0) -> None:
        super().__init__()
        if not (0 < a < np.inf and np.isfinite(b)):
            raise InputError(f"a must be positive, and a and b finite, not a={a} and b={b}.")
        self._a, self._b = _parameter(a), _parameter(b)

    @property
    def a(self) -> float:
        return self._a.item()

    @property
    def b(self) -> float:
        return self._b.item()

    def forward(self, logits: Tensor) -> Tensor:
        return finite_logits(logits) * self._a + self._b

    def _optimum(self, counts: LogitCounts) -> list[float]:
        centre = np.average(counts.logits, weights=counts.background + counts.pv)
        features = np.stack([counts.logits - centre, np.ones_like(counts.logits)], axis=1)
        slope, offset = _logistic_regression(features, counts)
        if slope < _MIN_SLOPE:  # No rising map beats the PV share itself.
            slope, (offset,) = _MIN_SLOPE, _logistic_regression(features[:, 1:], counts)
        shrink = min(1.0, _MAX_SLOPE / slope)
        return [float(slope * shrink), float((offset - slope * centre) * shrink)]


SCALERS: dict[str, type[Scaler]] = {"temperature": TemperatureScaler, "platt": PlattScaler}
