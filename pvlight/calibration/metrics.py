"""Expected and maximum calibration error as torchmetrics metrics."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from pvlight.calibration.scores import N_BINS
from pvlight.calibration.tensors import IGNORED, BadValuesError, chunks, finite_logits, widened
from pvlight.errors import InputError

# Probabilities are summed as int64 multiples of 2⁻²⁶, so the order does not matter and no device needs
# float64. The rounding error is under 1e-8 per pixel, and a bin can hold 137 billion pixels.
_UNIT = 2**26


class _BinnedCalibrationError(Metric):
    """The state that ECE and MCE share: pixel counts by class and bin, and summed probabilities by bin."""

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0

    pixels: Tensor
    probability_sums: Tensor

    def __init__(
        self, n_bins: int = N_BINS, from_logits: bool = False, ignore_index: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(n_bins, int) or n_bins < 1:
            raise InputError(f"n_bins must be a positive integer, not {n_bins!r}.")
        self.n_bins = n_bins
        self.from_logits = from_logits
        self.ignore_index = ignore_index
        self.add_state("pixels", torch.zeros(2, n_bins, dtype=torch.int64), dist_reduce_fx="sum")
        self.add_state("probability_sums", torch.zeros(n_bins, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Add a batch.

        Args:
            preds: Probabilities of any shape, or logits if `from_logits` is set.
            target: Labels of the same shape, apart from a channel axis of length 1 on either side.
        """
        # MPS cannot scatter int64, so both sums are computed on the CPU, whatever the device.
        pixels, sums = torch.zeros(2, IGNORED + 1, self.n_bins, dtype=torch.int64, device="cpu")
        for chunk, codes in chunks(preds, target, self.ignore_index):
            probabilities = self._probabilities(chunk, codes)
            # Compare with the nearest edge, since ceil(p × n) puts some values on an edge in the next bin.
            # Divide by a tensor: given a plain number, a GPU multiplies by its inexact reciprocal.
            edge = (probabilities * self.n_bins).round_()
            above = probabilities > edge / edge.new_full((), self.n_bins)
            bins = edge.int().add_(above).sub_(1).clamp_(min=0)
            cells = bins.add_(codes, alpha=self.n_bins).cpu()
            units = (probabilities * _UNIT).round_().int().cpu()
            pixels += torch.bincount(cells, minlength=pixels.numel()).view_as(pixels)
            sums.view(-1).scatter_add_(0, cells.long(), units.long())
        self.pixels = self.pixels + pixels[:IGNORED].to(self.pixels.device)
        self.probability_sums = self.probability_sums + sums[:IGNORED].sum(dim=0).to(self.pixels.device)

    def _probabilities(self, preds: Tensor, codes: Tensor) -> Tensor:
        probabilities = finite_logits(preds).sigmoid_() if self.from_logits else widened(preds)
        low, high = probabilities.aminmax()
        if not (low >= 0 and high <= 1):
            probabilities = probabilities.masked_fill(codes == IGNORED, 0)
            low, high = probabilities.aminmax()
        if low.isnan():
            raise BadValuesError("Some predictions are NaN. Check whether the network has diverged.")
        if low < 0 or high > 1:
            raise BadValuesError(
                f"The predictions range from {low:g} to {high:g}, outside [0, 1]. "
                "If they are logits, pass from_logits=True."
            )
        return probabilities

    def compute(self) -> Tensor:
        """Return the error as a float32 scalar, or NaN if no pixel was counted."""
        negatives, positives = self.pixels.cpu()
        pixels = negatives + positives
        filled = pixels > 0
        if not filled.any():
            return torch.tensor(torch.nan, device=self.pixels.device)
        excess = (self.probability_sums.cpu() - positives * _UNIT).abs().double() / _UNIT
        return self._reduce(excess[filled], pixels[filled]).float().to(self.pixels.device)

    def _reduce(self, excess: Tensor, pixels: Tensor) -> Tensor:
        """Return the error, given |Σp − positive pixels| and the pixel count of each filled bin."""
        raise NotImplementedError

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one value or a sequence of values. The default is the current value."""
        return self._plot(val, ax)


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
        ignore_index: A label whose pixels are not counted. All other labels must be 0 or 1.
        **kwargs: Passed on to `torchmetrics.Metric`.

    Examples:
        >>> import torch
        >>> from pvlight import BinaryECE
        >>> BinaryECE(n_bins=10)(torch.tensor([0.95, 1.0]), torch.tensor([1, 0]))
        tensor(0.4750)
    """

    def _reduce(self, excess: Tensor, pixels: Tensor) -> Tensor:
        return excess.sum() / pixels.sum()


class BinaryMCE(_BinnedCalibrationError):
    """The maximum calibration error (MCE) of binary predictions, as a torchmetrics metric.

        MCE = max over bins of |mean probability − share of positives|

    The bins are those of `BinaryECE`, and empty ones are skipped.

    Predictions and target have the same shape, such as (N,) or (N, H, W). Either may also have a channel axis
    of length 1. The result is a float32 scalar, which is NaN if no pixel was counted.

    Args:
        n_bins: The number of bins, 15 by default.
        from_logits: Whether the predictions are logits. By default they are probabilities.
        ignore_index: A label whose pixels are not counted. All other labels must be 0 or 1.
        **kwargs: Passed on to `torchmetrics.Metric`.

    Examples:
        >>> import torch
        >>> from pvlight import BinaryMCE
        >>> BinaryMCE(n_bins=10)(torch.tensor([0.25, 0.95]), torch.tensor([0, 1]))
        tensor(0.2500)
    """

    def _reduce(self, excess: Tensor, pixels: Tensor) -> Tensor:
        return (excess / pixels).max()
