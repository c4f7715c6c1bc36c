"""Expected and maximum calibration error as torchmetrics metrics."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from pvlight.calibration.scores import N_BINS
from pvlight.calibration.tensors import IGNORED, BadValuesError, chunks, finite_logits, widened
from pvlight.errors import InputError

# Probabilities are summed as int64 multiples of 2⁻²⁶. Each is then off by under 1e-8, the sums do not
# depend on their order, a bin holds 137 billion pixels, and no device needs float64.
_UNIT = 2**26


class _BinnedCalibrationError(Metric):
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
        """Add predictions against a ``target`` of the same shape, or one without the channel axis."""
        # MPS cannot scatter int64, so every device leaves the two sums to the CPU.
        pixels, sums = torch.zeros(2, IGNORED + 1, self.n_bins, dtype=torch.int64, device="cpu")
        for part, codes in chunks(preds, target, self.ignore_index):
            probabilities = self._probabilities(part, codes)
            # By the nearest edge: ceil(p × n) would lift some probabilities that lie on an edge over it.
            # The divisor is a tensor, since a GPU multiplies by the reciprocal of a plain number.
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
        """The error as a float32 scalar; NaN if no pixel was counted."""
        background, pv = self.pixels.cpu()
        pixels = background + pv
        filled = pixels > 0
        if not filled.any():
            return torch.tensor(torch.nan, device=self.pixels.device)
        excess = (self.probability_sums.cpu() - pv * _UNIT).abs().double() / _UNIT
        return self._reduce(excess[filled], pixels[filled]).float().to(self.pixels.device)

    def _reduce(self, excess: Tensor, pixels: Tensor) -> Tensor:
        """The error, from each filled bin's |Σp − PV pixels| and its pixel count."""
        raise NotImplementedError

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one value or a sequence of them; by default the current one."""
        return self._plot(val, ax)


class BinaryECE(_BinnedCalibrationError):
    """Expected calibration error: Σ over bins of (share of pixels) × |mean p − share of positives|.

    The ``n_bins`` bins are of equal width and closed on the right; p = 0 joins the first. Predictions are
    probabilities unless ``from_logits`` is set. Targets are 0, 1 or ``ignore_index``. Both have any one
    shape, such as (N,) or (N, H, W), and either may have a channel axis of length 1.

    >>> BinaryECE(n_bins=10)(torch.tensor([0.95, 1.0]), torch.tensor([1, 0]))
    tensor(0.4750)
    """

    def _reduce(self, excess: Tensor, pixels: Tensor) -> Tensor:
        return excess.sum() / pixels.sum()


class BinaryMCE(_BinnedCalibrationError):
    """Maximum calibration error: the largest |mean p − share of positives| of a bin that has pixels.

    Bins, arguments and shapes are those of :class:`BinaryECE`.

    >>> BinaryMCE(n_bins=10)(torch.tensor([0.25, 0.95]), torch.tensor([0, 1]))
    tensor(0.2500)
    """

    def _reduce(self, excess: Tensor, pixels: Tensor) -> Tensor:
        return (excess / pixels).max()
