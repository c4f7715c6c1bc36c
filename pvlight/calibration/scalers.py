"""Scalers: functions from raw to calibrated logits, fitted by minimizing the negative log-likelihood.

Logistic regression on counted pixels: the weights w that minimize the NLL of σ(features · w).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression
from scipy.special import expit
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.calibration.scaling import MAX_SLOPE, MIN_SLOPE, Scaling, why_at_bound
from pvlight.calibration.softmax import LogitSample, best_temperature
from pvlight.calibration.tensors import as_tensor, finite_logits, pixel_chunks
from pvlight.errors import warn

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


# Below this area under the ROC curve, logits count as uninformative. Random guessing scores 0.5.
_MIN_AUC = 0.55
# A softmax counts as uninformative if its NLL is above this share of a uniform guess's.
_MAX_NLL_SHARE = 0.99
# Isotonic probabilities stay this far from 0 and 1, where one wrong pixel would make the NLL infinite.
_ISOTONIC_MARGIN = 1e-6


def why_unreliable(counts: LogitCounts) -> str | None:
    """Return the reason not to trust a scaler fitted to ``counts``, or None if there is none."""
    if not counts.positives.any() or not counts.negatives.any():
        return "all pixels belong to one class"
    negatives_below = np.cumsum(counts.negatives) - counts.negatives / 2
    auc = np.average(negatives_below, weights=counts.positives) / counts.negatives.sum()
    if auc < _MIN_AUC:
        return f"the logits hardly rank positives above negatives (area under the ROC curve {auc:.2f})"
    if counts.logits[counts.positives > 0].min() >= counts.logits[counts.negatives > 0].max():
        return "the logits separate the classes perfectly, so the best fit is infinitely sharp"
    if counts.logits[0] >= 0 and counts.logits[-1] <= 1:
        return "all logits lie between 0 and 1, like probabilities; pass the values from before the sigmoid"
    return None


def warn_if_unreliable(reason: str | None) -> None:
    if reason:
        warn(f"The calibration is unreliable: {reason}.")


def _parameter(value: float) -> nn.Parameter:
    return nn.Parameter(torch.tensor(value, dtype=torch.float32, device="cpu"), requires_grad=False)


class Scaler(nn.Module):
    """An increasing function from raw logits to calibrated logits. This base class is the identity.

    Attributes:
        unreliable: After `fit`, the reason not to trust the fit, or None.
    """

    method = "raw"
    unreliable: str | None = None

    def forward(self, logits: Tensor) -> Tensor:
        return finite_logits(logits)

    def fit(self, histogram: Any, target: Any = None, *, ignore_index: int | None = None) -> Self:
        """Fit the scaler on the CPU, and return it.

        If the fit is unreliable, this warns and stores the reason in `unreliable`.

        Args:
            histogram: A `LogitHistogram` that has counted the validation logits. Or, with `target`, the
                logits themselves, as a tensor or an array.
            target: The labels of those logits, 0 and 1, in the same shape. A `TemperatureScaler` also takes
                class numbers (N, ...) for logits (N, C, ...), and then fits the temperature of their softmax.
            ignore_index: A label in `target` whose pixels are not counted.
        """
        if target is None:
            self.fit_counts(filled_cells(histogram))
        else:
            self._fit_tensors(as_tensor(histogram), as_tensor(target), ignore_index)
        warn_if_unreliable(self.unreliable)
        return self

    def fit_counts(self, counts: LogitCounts) -> Self:
        """Fit the scaler in float64 and set `unreliable`, without a warning."""
        self._solve(counts, lbfgs)
        self.unreliable = why_unreliable(counts) or self._why_at_bound()
        return self

    def _fit_tensors(self, logits: Tensor, target: Tensor, ignore_index: int | None) -> None:
        histogram = LogitHistogram(ignore_index, sync_on_compute=False)
        histogram.update(logits, target)
        self.fit_counts(filled_cells(histogram))

    def _solve(self, counts: LogitCounts, solver: Solver) -> None:
        self._set(self._optimum(counts, solver))

    def _set(self, values: list[float]) -> None:
        with torch.inference_mode():  # Only this mode can set parameters that were made in any mode.
            for parameter, value in zip(self.parameters(), values, strict=True):
                parameter.fill_(value)

    def _optimum(self, counts: LogitCounts, solver: Solver) -> list[float]:
        return []

    def _why_at_bound(self) -> str | None:
        """Return a reason if the fit stopped at a bound of its parameters, or else None."""
        return None

    def arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that rebuild this scaler."""
        return {name.lstrip("_"): value.item() for name, value in self.named_parameters()}

    @property
    def scaling(self) -> Scaling:
        """The same function as plain values, for NumPy arrays."""
        return Scaling(self.method, self.arguments())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value:.4g}" for name, value in self.arguments().items())


class TemperatureScaler(Scaler):
    """Temperature scaling: a module that divides logits by one fitted number.

        p = σ(z / T)   or   p = softmax(z / T)

    It changes neither the ranking of pixels nor the decision at z = 0. Calling it maps raw logits of any
    shape to calibrated logits of the same shape. Apply a sigmoid or a softmax to get probabilities.

    Args:
        temperature: T, which must be positive. `fit` replaces it.

    Examples:
        >>> import torch
        >>> from pvlight import LogitHistogram, TemperatureScaler
        >>> histogram = LogitHistogram()
        >>> histogram.update(torch.tensor([1.0] * 4 + [-1.0] * 4), torch.tensor([1, 1, 1, 0, 0, 0, 0, 1]))
        >>> scaler = TemperatureScaler().fit(histogram)
        >>> round(scaler.temperature, 2)
        0.91
        >>> scaler(torch.tensor(1.0)).sigmoid()
        tensor(0.7500)
        >>> logits = torch.tensor([[1.0, 0.0, 0.0]] * 4)  # Three classes, of which the first is right twice.
        >>> round(TemperatureScaler().fit(logits, torch.tensor([0, 0, 1, 2])).temperature, 2)
        1.44
    """

    method = "temperature"

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        Scaling(self.method, {"temperature": temperature})  # It checks the value.
        self._temperature = _parameter(temperature)

    @property
    def temperature(self) -> float:
        """The temperature T."""
        return self._temperature.item()

    def forward(self, logits: Tensor) -> Tensor:
        return finite_logits(logits) / self._temperature

    def fit_softmax(self, sample: LogitSample) -> Self:
        """Fit the temperature of a softmax to a finished sample and set `unreliable`, without a warning."""
        temperature, nll = best_temperature(sample)
        self._set([temperature])
        self.unreliable = sample.why_degenerate() or self._why_at_bound()
        if nll > _MAX_NLL_SHARE * math.log(sample.classes):
            self.unreliable = f"the logits are hardly better than a uniform guess (NLL {nll:.3f})"
        return self

    def _fit_tensors(self, logits: Tensor, target: Tensor, ignore_index: int | None) -> None:
        if logits.numel() <= target.numel() or logits.ndim < 2:
            super()._fit_tensors(logits, target, ignore_index)
            return
        sample = LogitSample(logits.shape[1])
        for pixels in pixel_chunks(logits, target, ignore_index):
            sample.add(pixels)
        sample.finish()
        self.fit_softmax(sample)

    def _optimum(self, counts: LogitCounts, solver: Solver) -> list[float]:
        (slope,) = logistic_regression(counts.logits[:, None], counts, solver)
        return [1 / float(slope.clip(MIN_SLOPE, MAX_SLOPE))]

    def _why_at_bound(self) -> str | None:
        return why_at_bound(self.temperature)


class PlattScaler(Scaler):
    """Platt scaling: a module that applies a fitted slope and offset to logits.

        p = σ(a z + b)

    Through b, it also learns the share of positives in the data that it is fitted to. Calling it maps raw
    logits of any shape to calibrated logits of the same shape. Apply a sigmoid to get probabilities.

    Args:
        a: The slope, which must be positive. `fit` replaces it.
        b: The offset. `fit` replaces it.

    Examples:
        >>> import torch
        >>> from pvlight import LogitHistogram, PlattScaler
        >>> histogram = LogitHistogram()
        >>> histogram.update(torch.tensor([1.0] * 4 + [-1.0] * 4), torch.tensor([1, 1, 0, 0, 0, 0, 0, 1]))
        >>> PlattScaler().fit(histogram)(torch.tensor([-1.0, 1.0])).sigmoid()
        tensor([0.2500, 0.5000])
    """

    method = "platt"

    def __init__(self, a: float = 1.0, b: float = 0.0) -> None:
        super().__init__()
        Scaling(self.method, {"a": a, "b": b})  # It checks the values.
        self._a, self._b = _parameter(a), _parameter(b)

    @property
    def a(self) -> float:
        """The slope."""
        return self._a.item()

    @property
    def b(self) -> float:
        """The offset."""
        return self._b.item()

    def forward(self, logits: Tensor) -> Tensor:
        return finite_logits(logits) * self._a + self._b

    def _optimum(self, counts: LogitCounts, solver: Solver) -> list[float]:
        centre = np.average(counts.logits, weights=counts.negatives + counts.positives)
        features = np.stack([counts.logits - centre, np.ones_like(counts.logits)], axis=1)
        slope, offset = logistic_regression(features, counts, solver)
        if slope < MIN_SLOPE:  # No increasing function beats a constant, so only the offset is fitted.
            slope, (offset,) = MIN_SLOPE, logistic_regression(features[:, 1:], counts, solver)
        shrink = min(1.0, MAX_SLOPE / slope)
        return [float(slope * shrink), float((offset - slope * centre) * shrink)]


class IsotonicScaler(Scaler):
    """Isotonic regression: a module that applies the best-fitting non-decreasing curve of any shape.

    The probability is interpolated linearly between the knots, and is constant beyond the first and the last.
    Like `PlattScaler`, it learns the share of positives in the data that it is fitted to. Calling it maps raw
    logits of any shape to calibrated logits of the same shape. Apply a sigmoid to get probabilities.

    Args:
        knots: Pairs of a raw logit and its probability, in ascending order. Without knots, logits are not
            changed. `fit` replaces them.

    Examples:
        >>> import torch
        >>> from pvlight import IsotonicScaler, LogitHistogram
        >>> histogram = LogitHistogram()
        >>> histogram.update(torch.tensor([1.0] * 4 + [-1.0] * 4), torch.tensor([1, 1, 1, 0, 0, 0, 0, 1]))
        >>> IsotonicScaler().fit(histogram)(torch.tensor([-1.0, 0.0, 5.0])).sigmoid()
        tensor([0.2500, 0.5000, 0.7500])
    """

    method = "isotonic"

    def __init__(self, knots: Sequence[Sequence[float]] = ()) -> None:
        super().__init__()
        self.set_extra_state(knots)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.knots, dtype=torch.float64, device="cpu")  # Tracing takes only tensors.

    def set_extra_state(self, knots: Sequence[Sequence[float]]) -> None:
        self.knots = [[float(logit), float(probability)] for logit, probability in knots]
        Scaling(self.method, self.arguments())  # It checks the knots.

    def forward(self, logits: Tensor) -> Tensor:
        logits = finite_logits(logits)
        if not self.knots:
            return logits
        z, p = logits.new_tensor(self.knots).T.contiguous()
        right = _next_knots(logits, z)
        along = ((logits - z[right - 1]) / (z[right] - z[right - 1])).clamp(0, 1)
        return p[right - 1].lerp(p[right], along).logit()

    def _solve(self, counts: LogitCounts, solver: Solver) -> None:
        z, cell = np.unique(counts.logits, return_inverse=True)  # −0 and +0 have a cell each.
        pixels = np.bincount(cell, counts.negatives + counts.positives)
        fit = isotonic_regression(np.bincount(cell, counts.positives) / pixels, weights=pixels)
        # A fitted level is often a simple fraction, and may equal a threshold. It is lowered slightly, so
        # that rounding cannot lift it over that threshold.
        p = (fit.x - _ISOTONIC_MARGIN / 2).clip(_ISOTONIC_MARGIN, 1 - _ISOTONIC_MARGIN)
        ends = np.union1d(fit.blocks[:-1], fit.blocks[1:] - 1)
        self.knots = np.c_[z[ends], p[ends]].tolist()
        if len(ends) == 1:
            self.knots.append([float(z[0]) + 1, float(p[0])])

    def arguments(self) -> dict[str, Any]:
        return {"knots": self.knots}

    def extra_repr(self) -> str:
        return f"{len(self.knots)} knots"


def _next_knots(logits: Tensor, knots: Tensor) -> Tensor:
    """Return the index of the knot that ends each logit's segment, by bisection. ONNX lacks bucketize."""
    left = torch.zeros_like(logits, dtype=torch.int64)
    for bit in reversed(range((len(knots) - 2).bit_length())):
        trial = (left + 2**bit).clamp(max=len(knots) - 2)
        left = torch.where(knots[trial] < logits, trial, left)
    return left + 1


SCALERS: dict[str, type[Scaler]] = {
    "temperature": TemperatureScaler,
    "platt": PlattScaler,
    "isotonic": IsotonicScaler,
}


def refit(method: str, counts: LogitCounts) -> Scaling:
    """Fit ``method`` to a fold or a bootstrap resample, with the faster solver and without warnings."""
    scaler = SCALERS[method]()
    scaler._solve(counts, newton)
    return scaler.scaling
