"""A histogram of logits by class, from which every scaler, score and threshold is computed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.tensors import (
    IGNORED,
    LARGEST_LOGIT,
    NO_PIXELS,
    BadValuesError,
    IgnoreIndex,
    chunks,
    count_cells,
    finite_logits,
    flat_parts,
    ignored_labels,
)
from pvlight.errors import InputError

_CELLS = 2**16
# Each count starts from a new table of all cells, so on a CPU it takes many more values than that.
_COUNTED_AT_ONCE = 2**20
# Cell i holds the logits whose float16 bit pattern, read as a signed integer, is i - 2¹⁵.
_CELL_LOGITS = np.arange(-_CELLS // 2, _CELLS // 2, dtype=np.int16).view(np.float16)
_ASCENDING = np.argsort(_CELL_LOGITS, kind="stable")
_INFINITE_CELLS = np.flatnonzero(np.isinf(_CELL_LOGITS)).tolist()
_NAN_CELLS = np.flatnonzero(np.isnan(_CELL_LOGITS))


class LogitHistogram(Metric):
    """A metric that counts negative and positive pixels by their logit, in a constant 1 MB of memory.

    Scalers are fitted to this histogram, so no logits have to be kept. It has one cell for each float16
    value, which preserves a logit to within 0.05% up to ±65,504. An infinite logit counts as ±16. The counts
    are integers, so batches and ranks add up to the same result in any order.

    `update` takes logits and a target of the same shape, such as (N,) or (N, H, W). Either may also have a
    channel axis of length 1. `compute` returns the int64 counts, of shape (2, 65536).

    Args:
        ignore_index: A label, or a list of labels, whose pixels are not counted. All other labels must be
            0 or 1.
        **kwargs: Passed on to `torchmetrics.Metric`.

    Examples:
        >>> import torch
        >>> from pvlight import LogitHistogram
        >>> histogram = LogitHistogram(ignore_index=255)
        >>> histogram.update(torch.tensor([-2.0, 3.0, 0.5]), torch.tensor([0, 1, 255]))
        >>> histogram.compute().sum(dim=1).tolist()
        [1, 1]
    """

    is_differentiable = False
    full_state_update = False
    counts: Tensor

    def __init__(self, ignore_index: IgnoreIndex = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        ignored_labels(ignore_index)  # It checks the labels.
        self.ignore_index = ignore_index
        self.add_state("counts", torch.zeros(2, _CELLS, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, logits: Tensor, target: Tensor) -> None:
        """Add a batch to the counts.

        Args:
            logits: Raw logits of any shape.
            target: Labels of the same shape, apart from a channel axis of length 1 on either side.
        """
        # Nothing is added in place: a refused batch must change nothing, and inference mode makes states
        # read-only.
        counts = self.counts
        for values, labels in flat_parts(logits, target, _COUNTED_AT_ONCE):
            counted = self._count(values, labels)
            if counted[:, _INFINITE_CELLS].any():  # This is rare, so no pass is spent on it beforehand.
                counted = self._count(finite_logits(values).clamp_(-LARGEST_LOGIT, LARGEST_LOGIT), labels)
            counts = counted.to(counts.device, torch.int64).add_(counts)
        self.counts = counts

    def compute(self) -> Tensor:
        """Return the counts of all ranks, of shape (2, 65536): negative pixels, then positive ones."""
        nan_count = self.counts.cpu().numpy()[:, _NAN_CELLS].sum()
        if nan_count:
            raise BadValuesError(f"{nan_count:,} logits are NaN. Check whether the network has diverged.")
        return self.counts

    def _count(self, logits: Tensor, target: Tensor) -> Tensor:
        """Count the negative and the positive pixels of flat tensors in each cell."""
        # Only one tensor is large, and of one size. More would come fresh from the system for each batch,
        # which costs more than the count.
        cells = torch.empty(max(len(logits), _COUNTED_AT_ONCE), dtype=torch.int32, device=logits.device)
        end = 0
        for chunk, codes in chunks(logits, target, self.ignore_index):
            start, end = end, end + len(chunk)
            own = cells[start:end].copy_(chunk.half().view(torch.int16))
            own.add_(_CELLS // 2).add_(codes, alpha=_CELLS)
        return count_cells(cells[:end], (IGNORED + 1) * _CELLS).view(-1, _CELLS)[:IGNORED]


def filled_cells(histogram: LogitHistogram | LogitCounts) -> LogitCounts:
    """Return the counts of the cells that are not empty, in ascending order of their logits."""
    if isinstance(histogram, LogitCounts):
        return histogram
    if not isinstance(histogram, LogitHistogram):
        raise InputError(
            f"Expected a LogitHistogram, not {type(histogram).__name__}. Give one, or logits and a target."
        )
    counts = histogram.compute().cpu().numpy()
    pixels = counts[0] + counts[1]
    cells = _ASCENDING[pixels[_ASCENDING] > 0]
    if not cells.size:
        raise BadValuesError(NO_PIXELS)
    return LogitCounts(_CELL_LOGITS[cells].astype(np.float64), counts[0, cells], counts[1, cells])
