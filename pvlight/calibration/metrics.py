"""Expected and maximum calibration error as torchmetrics metrics."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from pvlight.calibration.scores import N_BINS
from pvlight.calibration.softmax import first_with_one, gaps_of, top_label
from pvlight.calibration.tensors import (
    IGNORED,
    MAX_CLASSES,
    BadValuesError,
    IgnoreIndex,
    as_tensor,
    bin_indices,
    chunks,
    class_chunks,
    finite_logits,
    ignored_labels,
    widened,
)
from pvlight.errors import InputError

# Probabilities are summed as int64 multiples of 2⁻²⁶, so the order does not matter and no device needs
# float64. The rounding error is under 1e-8 per pixel, and a bin can hold 137 billion pixels.
_UNIT = 2**26
# One pass sums a part's pixels in the upper bits of an int64, and their probabilities in the lower ones.
_PART = 2**17
_ONE_PIXEL = 2 * _PART * _UNIT


class _BinnedCalibrationError(Metric):
    """The state that ECE and MCE share: pixel counts by class and bin, and summed probabilities by bin."""

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    _is_maximum = False  # Whether the error is the largest gap of a bin, and not the mean gap.

    pixels: Tensor
    probability_sums: Tensor

    def __init__(
        self, n_bins: int = N_BINS, from_logits: bool = False, ignore_index: IgnoreIndex = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(n_bins, int) or n_bins < 1:
            raise InputError(f"n_bins must be a positive integer, not {n_bins!r}.")
        ignored_labels(ignore_index)  # It checks the labels.
        self.n_bins = n_bins
        self.from_logits = from_logits
        self.ignore_index = ignore_index
        self.add_state("pixels", torch.zeros(2, n_bins, dtype=torch.int64), dist_reduce_fx="sum")
        self.add_state("probability_sums", torch.zeros(n_bins, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Add a batch.

        Args:
            preds: Probabilities, or logits if `from_logits` is set, as a tensor or an array.
            target: Their labels, in the shape that the class describes.
        """
        # MPS cannot scatter int64, so both sums are computed on the CPU, whatever the device.
        pixels, sums = np.zeros((2, (IGNORED + 1) * self.n_bins), np.int64)
        for probabilities, codes in self._outcomes(preds, target):
            cells = bin_indices(probabilities, self.n_bins).add_(codes, alpha=self.n_bins).cpu()
            units = (probabilities * _UNIT).round_().cpu().long().add_(_ONE_PIXEL)
            for start in range(0, len(cells), _PART):
                both = np.zeros_like(pixels)
                torch.from_numpy(both).index_add_(
                    0, cells[start : start + _PART], units[start : start + _PART]
                )
                pixels += both // _ONE_PIXEL
                sums += both % _ONE_PIXEL
        counted, summed = (torch.from_numpy(one).view(-1, self.n_bins)[:IGNORED] for one in (pixels, sums))
        self.pixels = self.pixels + counted.to(self.pixels.device)
        self.probability_sums = self.probability_sums + summed.sum(dim=0).to(self.pixels.device)

    def _outcomes(self, preds: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield flat chunks of probabilities, each with its class codes: 0, 1 or ``IGNORED``."""
        for chunk, codes in chunks(preds, target, self.ignore_index):
            probabilities = finite_logits(chunk).sigmoid_() if self.from_logits else widened(chunk)
            yield _checked(probabilities, codes == IGNORED), codes

    def compute(self) -> Tensor:
        """Return the error as a float32 scalar, or NaN if no pixel was counted."""
        negatives, positives = self.pixels.cpu()
        pixels = negatives + positives
        filled = pixels > 0
        if not filled.any():
            return torch.tensor(torch.nan, device=self.pixels.device)
        # A bin's gap is its excess, |Σp − positive pixels|, divided by its pixels.
        excess = (self.probability_sums.cpu() - positives * _UNIT).abs().double() / _UNIT
        excess, pixels = excess[filled], pixels[filled]
        error = (excess / pixels).max() if self._is_maximum else excess.sum() / pixels.sum()
        return error.float().to(self.pixels.device)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one value or a sequence of values. The default is the current value."""
        return self._plot(val, ax)


class _TopLabelError(_BinnedCalibrationError):
    """Bins the probability of each pixel's predicted class, against whether that class is the true one."""

    def __init__(
        self,
        num_classes: int,
        n_bins: int = N_BINS,
        from_logits: bool = False,
        ignore_index: IgnoreIndex = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(n_bins, from_logits, ignore_index, **kwargs)
        if not isinstance(num_classes, Integral) or not 2 <= num_classes <= MAX_CLASSES:
            raise InputError(
                f"num_classes must be an integer from 2 to {MAX_CLASSES:,}, not {num_classes!r}."
            )
        self.num_classes: int = num_classes

    def _outcomes(self, preds: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        preds = as_tensor(preds)
        if preds.shape[1:2] != (self.num_classes,):
            raise InputError(
                f"The predictions have shape {tuple(preds.shape)}, but axis 1 must hold the "
                f"{self.num_classes} classes."
            )
        for chunk in class_chunks(preds, target, self.ignore_index):
            if self.from_logits:
                confidence, predicted = top_label(gaps_of(chunk))
            else:
                probabilities = _checked(chunk.values, chunk.ignored)
                confidence = probabilities.amax(dim=0)
                gaps = torch.sub(probabilities, confidence, out=chunk.scratch)
                predicted = first_with_one(gaps.sign_().add_(1))
            codes = predicted.int().eq_(chunk.labels.int())
            yield confidence, codes if chunk.ignored is None else codes.masked_fill_(chunk.ignored, IGNORED)


class BinaryECE(_BinnedCalibrationError):
    """The expected calibration error (ECE) of binary predictions, as a torchmetrics metric.

        ECE = Σ over bins of (share of all pixels) × |mean probability − share of positives|

    The bins have equal width and are closed on the right. A probability of 0 belongs to the first bin. The
    metric keeps only sums per bin, so its memory does not grow with the data.

    Predictions and target have the same shape, such as (N,) or (N, H, W). Either may also have a channel axis
    of length 1. The result is a float32 scalar, which is NaN if no pixel was counted.

    Args:
        n_bins: The number of bins, 15 by default.
        from_logits: Whether the predictions are logits. By default they are probabilities.
        ignore_index: A label, or a list of labels, whose pixels are not counted. All others must be 0 or 1.
        **kwargs: Passed on to `torchmetrics.Metric`.

    Examples:
        >>> import torch
        >>> from pvlight import BinaryECE
        >>> BinaryECE(n_bins=10)(torch.tensor([0.95, 1.0]), torch.tensor([1, 0]))
        tensor(0.4750)
    """


class BinaryMCE(_BinnedCalibrationError):
    """The maximum calibration error (MCE) of binary predictions, as a torchmetrics metric.

        MCE = max over bins of |mean probability − share of positives|

    The bins are those of `BinaryECE`, and empty ones are skipped.

    Predictions and target have the same shape, such as (N,) or (N, H, W). Either may also have a channel axis
    of length 1. The result is a float32 scalar, which is NaN if no pixel was counted.

    Args:
        n_bins: The number of bins, 15 by default.
        from_logits: Whether the predictions are logits. By default they are probabilities.
        ignore_index: A label, or a list of labels, whose pixels are not counted. All others must be 0 or 1.
        **kwargs: Passed on to `torchmetrics.Metric`.

    Examples:
        >>> import torch
        >>> from pvlight import BinaryMCE
        >>> BinaryMCE(n_bins=10)(torch.tensor([0.25, 0.95]), torch.tensor([0, 1]))
        tensor(0.2500)
    """

    _is_maximum = True


class MulticlassECE(_TopLabelError):
    """The top-label expected calibration error (ECE) of multi-class predictions, as a torchmetrics metric.

        ECE = Σ over bins of (share of all pixels) × |mean confidence − accuracy|

    A pixel's confidence is its highest probability, and a tie goes to the first class. The bins are those of
    `BinaryECE`. The metric keeps only sums per bin, so its memory does not grow with the data.

    Predictions have shape (N, C, ...). The target holds class numbers in shape (N, ...) or (N, 1, ...), or is
    one-hot. The result is a float32 scalar, which is NaN if no pixel was counted.

    Args:
        num_classes: The number of classes, C.
        n_bins: The number of bins, 15 by default.
        from_logits: Whether the predictions are logits. By default they are probabilities.
        ignore_index: A label, or a list of labels, whose pixels are not counted. All others must be from 0
            to C − 1.
        **kwargs: Passed on to `torchmetrics.Metric`.

    Examples:
        >>> import torch
        >>> from pvlight import MulticlassECE
        >>> MulticlassECE(3)(torch.tensor([[0.9, 0.1, 0.0], [0.2, 0.5, 0.3]]), torch.tensor([0, 2]))
        tensor(0.3000)
    """


class MulticlassMCE(_TopLabelError):
    """The top-label maximum calibration error (MCE) of multi-class predictions, as a torchmetrics metric.

        MCE = max over bins of |mean confidence − accuracy|

    The bins and the shapes are those of `MulticlassECE`, and empty bins are skipped.

    Args:
        num_classes: The number of classes, C.
        n_bins: The number of bins, 15 by default.
        from_logits: Whether the predictions are logits. By default they are probabilities.
        ignore_index: A label, or a list of labels, whose pixels are not counted. All others must be from 0
            to C − 1.
        **kwargs: Passed on to `torchmetrics.Metric`.

    Examples:
        >>> import torch
        >>> from pvlight import MulticlassMCE
        >>> MulticlassMCE(3)(torch.tensor([[0.9, 0.1, 0.0], [0.2, 0.5, 0.3]]), torch.tensor([0, 2]))
        tensor(0.5000)
    """

    _is_maximum = True


def _checked(probabilities: Tensor, ignored: Tensor | None) -> Tensor:
    """Return the probabilities, or raise if one that is not ignored lies outside [0, 1]."""
    low, high = probabilities.aminmax()
    if not (low >= 0 and high <= 1) and ignored is not None:
        probabilities = probabilities.masked_fill(ignored, 0)
        low, high = probabilities.aminmax()
    if low.isnan():
        raise BadValuesError("Some predictions are NaN. Check whether the network has diverged.")
    if low < 0 or high > 1:
        raise BadValuesError(
            f"The predictions range from {low:g} to {high:g}, outside [0, 1]. "
            "If they are logits, pass from_logits=True."
        )
    return probabilities
