"""Calibrations as torch modules: the scalers, and a record's head, which ends in probabilities.

They consist only of operations that `torch.export` and ONNX can express.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from pvlight.calibration.fitting import fit_scaling, warn_if_unreliable, why_unreliable
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.calibration.sample import Sampler, fit_temperature
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.softmax import Pixels
from pvlight.calibration.tensors import (
    LARGEST_LOGIT,
    IgnoreIndex,
    Ranks,
    as_tensor,
    channel_difference,
    class_chunks,
    finite_logits,
    plain_tensor,
    widened,
)
from pvlight.errors import InputError, warn

# Fewer logits than this may well lie between 0 and 1 by chance.
_FEWEST_VALUES = 8


class Scaler(nn.Module):
    """An increasing function from raw logits to calibrated logits.

    Attributes:
        unreliable: After `fit`, the reason not to trust the fit, or None.
    """

    method: str
    unreliable: str | None = None

    def fit(self, histogram: Any, target: Any = None, *, ignore_index: IgnoreIndex = None) -> Self:
        """Fit the scaler on the CPU, and return it.

        If the fit is unreliable, this warns and stores the reason in `unreliable`.

        Args:
            histogram: A `LogitHistogram` that has counted the validation logits. Or, with `target`, the
                logits themselves, as a tensor or an array.
            target: The labels of those logits, 0 and 1, in the same shape. A `TemperatureScaler` also takes
                class numbers (N, ...) for logits (N, C, ...), and then fits the temperature of their softmax.
            ignore_index: A label in `target`, or a list of labels, whose pixels are not counted.
        """
        if target is None:
            self._fit_histogram(histogram)
        else:
            self._fit_tensors(plain_tensor(histogram), plain_tensor(target), ignore_index)
        warn_if_unreliable(self.unreliable)
        return self

    @property
    def scaling(self) -> Scaling:
        """The same function as plain values, for NumPy arrays."""
        parameters = {name.lstrip("_"): value.item() for name, value in self.named_parameters()}
        return Scaling(self.method, parameters)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value:.4g}" for name, value in self.scaling.parameters.items())

    def _fit_tensors(self, logits: Tensor, target: Tensor, ignore_index: IgnoreIndex) -> None:
        histogram = LogitHistogram(ignore_index, sync_on_compute=False)
        histogram.update(logits, target)
        self._fit_histogram(histogram)

    def _fit_histogram(self, histogram: LogitHistogram) -> None:
        counts = filled_cells(histogram)
        scaling = fit_scaling(self.method, counts)
        self._set(scaling.parameters)
        self.unreliable = why_unreliable(scaling, counts)

    def _set(self, parameters: Mapping[str, Any]) -> None:
        with torch.inference_mode():  # Only this mode can set parameters that were made in any mode.
            for name, value in parameters.items():
                self.get_parameter(f"_{name}").fill_(value)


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

    def _fit_tensors(self, logits: Tensor, target: Tensor, ignore_index: IgnoreIndex) -> None:
        if logits.numel() <= target.numel() or logits.ndim < 2:
            super()._fit_tensors(logits, target, ignore_index)
            return
        sampler, ranks = Sampler(logits.shape[1]), Ranks(together=False)
        images = ranks.next_images(len(logits))
        for chunk in class_chunks(logits, target, ignore_index):
            sampler.add(Pixels.of(chunk), images[chunk.images], chunk.positions)
        sampler.finish(ranks)
        scaling, self.unreliable = fit_temperature(sampler)
        self._set(scaling.parameters)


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
        self._a = _parameter(a)
        self._b = _parameter(b)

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
        pairs = [[float(logit), float(probability)] for logit, probability in knots]
        Scaling(self.method, {"knots": pairs})  # It checks the knots.
        self.knots = pairs

    def forward(self, logits: Tensor) -> Tensor:
        logits = finite_logits(logits)
        if not self.knots:
            return logits
        z, p = logits.new_tensor(self.knots).T.contiguous()
        right = _next_knots(logits, z)
        along = ((logits - z[right - 1]) / (z[right] - z[right - 1])).clamp(0, 1)
        return p[right - 1].lerp(p[right], along).logit()

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.method, {"knots": self.knots})

    def extra_repr(self) -> str:
        return f"{len(self.knots)} knots"

    def _set(self, parameters: Mapping[str, Any]) -> None:
        self.set_extra_state(parameters["knots"])


class BiasScaler(nn.Module):
    """Maps multi-class logits (N, C, ...) to z / T + b, with a bias for each class."""

    def __init__(self, temperature: float, biases: Sequence[float]) -> None:
        super().__init__()
        self.temperature = temperature
        self.biases = _parameter(biases)

    def forward(self, logits: Tensor) -> Tensor:
        return logits / self.temperature + self.biases.to(logits.device).view(-1, *[1] * (logits.ndim - 2))


class CalibratedHead(nn.Module):
    """Maps raw logits to calibrated probabilities. A multi-label task has a scaling for each label."""

    def __init__(self, task: str, channels: int, scalings: Sequence[Scaling]) -> None:
        super().__init__()
        self.task = task
        self.channels = channels
        self.scalers = nn.ModuleList(map(scaler_of, scalings))

    def forward(self, logits: Tensor) -> Tensor:
        if self.task == "binary":
            if self.channels == 2 and logits.shape[1:2] == (2,):
                logits = channel_difference(logits)
            return self.scalers[0](logits).sigmoid()
        if logits.shape[1:2] != (self.channels,):
            raise InputError(
                f"This {self.task} record needs logits with {self.channels} channels on axis 1, not of shape "
                f"{tuple(logits.shape)}. For a single image, add a batch axis."
            )
        if self.task == "multiclass":
            return self.scalers[0](widened(logits).clamp(-LARGEST_LOGIT, LARGEST_LOGIT)).softmax(dim=1)
        return torch.stack([scaler(logits[:, i]) for i, scaler in enumerate(self.scalers)], dim=1).sigmoid()

    def after(self, network: nn.Module) -> nn.Module:
        """Return ``network`` followed by this head, in eval mode."""
        return CalibratedNetwork(network, self).eval()

    def probabilities(self, logits: Any) -> Tensor:
        """Apply the head to a user's tensor or array, with a warning if that seems not to hold logits."""
        logits = as_tensor(logits)
        _warn_if_probabilities(logits)
        return self(logits)

    def mask(self, logits: Any, threshold: Any) -> Tensor:
        """Return the top class, or where the probability is above the threshold or each label's threshold."""
        probabilities = self.probabilities(logits)
        if self.task == "multiclass":
            # The weights of a loss were chosen for the mask, so biases must not undo them there.
            return as_tensor(logits).argmax(dim=1)
        if self.task == "multilabel":
            return torch.stack([probabilities[:, i] > one for i, one in enumerate(threshold)], dim=1)
        return probabilities > threshold


class CalibratedNetwork(nn.Module):
    """A network followed by its calibration: it maps the network's input to calibrated probabilities."""

    def __init__(self, network: nn.Module, head: CalibratedHead) -> None:
        super().__init__()
        self.network = network
        self.head = head

    def forward(self, inputs: Tensor) -> Tensor:
        logits = self.network(inputs)
        if isinstance(logits, Mapping | tuple | list):
            raise InputError(
                f"record.wrap needs a network that returns the logits, but it returned a "
                f"{type(logits).__name__}. Wrap a module whose forward() picks the logits out of that."
            )
        return self.head(logits)


def scaler_of(scaling: Scaling) -> nn.Module:
    """Return the module that applies ``scaling`` to tensors."""
    kinds = {
        "temperature": TemperatureScaler,
        "platt": PlattScaler,
        "isotonic": IsotonicScaler,
        "bias": BiasScaler,
    }
    return kinds[scaling.method](**scaling.parameters)


def weight_checksums(state: Mapping[str, Any]) -> frozenset[int]:
    """Return a checksum of the values of each floating-point tensor, whatever its name, type and device."""
    tensors = (one for one in state.values() if torch.is_tensor(one) and one.is_floating_point())
    return frozenset(
        zlib.crc32(one.detach().cpu().to_dense().float().contiguous().numpy().data) for one in tensors
    )


def metric_prefixes(module: nn.Module) -> tuple[str, ...]:
    """Return how the keys of metrics begin in a state dict. Their states are no weights."""
    modules = module.named_modules(remove_duplicate=False)
    return tuple(f"{name}." for name, one in modules if isinstance(one, Metric))


def check_weights(network: nn.Module, known: frozenset[int]) -> None:
    """Refuse a network with a tensor that is not among the ``known`` checksums."""
    metrics = metric_prefixes(network)
    for name, tensor in network.state_dict().items():
        if not name.startswith(metrics) and not weight_checksums({name: tensor}) <= known:
            raise InputError(
                f"This record was fitted to other weights: the network's {name!r} is not among them. Load "
                "the weights from the record's checkpoint, or calibrate these. If the network only adds "
                "fixed steps or was converted, pass check_weights=False."
            )


def _warn_if_probabilities(logits: Tensor) -> None:
    """Warn if all values lie between 0 and 1. A graph that is being traced has no values to look at."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or logits.is_meta:
        return
    if logits.numel() < _FEWEST_VALUES:
        return
    low, high = logits.detach().aminmax()
    if 0 <= low < high <= 1:
        warn(
            "All these values lie between 0 and 1, so they look like probabilities. "
            "The record needs the logits from before the sigmoid or softmax."
        )


def _next_knots(logits: Tensor, knots: Tensor) -> Tensor:
    """Return the index of the knot that ends each logit's segment, by bisection. ONNX lacks bucketize."""
    left = torch.zeros_like(logits, dtype=torch.int64)
    for bit in reversed(range((len(knots) - 2).bit_length())):
        trial = (left + 2**bit).clamp(max=len(knots) - 2)
        left = torch.where(knots[trial] < logits, trial, left)
    return left + 1


def _parameter(value: float | Sequence[float]) -> nn.Parameter:
    return nn.Parameter(torch.tensor(value, dtype=torch.float32, device="cpu"), requires_grad=False)
