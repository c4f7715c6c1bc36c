"""Counts of logits by class, from which every scaler, score and threshold follows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.tensors import IGNORED, BadValuesError, chunks, count, finite_logits
from pvlight.errors import InputError

_CELLS = 2**16
_LARGEST = torch.finfo(torch.float16).max
# Cell i holds the logits whose float16 bit pattern, read as a signed integer, is i - 2¹⁵.
_CELL_LOGITS = np.arange(-_CELLS // 2, _CELLS // 2, dtype=np.int16).view(np.float16)
_ASCENDING = np.argsort(_CELL_LOGITS, kind="stable")


class LogitHistogram(Metric):
    """Counts of background and PV pixels over the float16 grid of logits, in 1 MB.

    The grid widens with the logit, which it keeps to 0.05% up to ±65,504. ±∞ counts as ±16. The counts
    are integers, so batches and ranks add up to the same result in any order.

    >>> histogram = LogitHistogram(ignore_index=255)
    >>> histogram.update(torch.tensor([-2.0, 3.0, 0.5]), torch.tensor([0, 1, 255]))
    >>> histogram.compute().sum(dim=1).tolist()
    [1, 1]
    """

    is_differentiable = False
    full_state_update = False
    counts: Tensor

    def __init__(self, ignore_index: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_index = ignore_index
        self.add_state("counts", torch.zeros(2, _CELLS, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, logits: Tensor, target: Tensor) -> None:
        """Count ``logits`` against a ``target`` of the same shape, or one without the channel axis."""
        # On a copy: a refused batch leaves no trace, and a state made under inference mode is read-only.
        counts = self.counts.clone()
        for part, codes in chunks(logits, target, self.ignore_index):
            rounded = finite_logits(part).clamp_(-_LARGEST, _LARGEST).half()
            cells = rounded.view(torch.int16).int().add_(_CELLS // 2).add_(codes, alpha=_CELLS)
            counts += count(cells, (IGNORED + 1) * _CELLS).view(-1, _CELLS)[:IGNORED].to(counts.device)
        self.counts = counts

    def compute(self) -> Tensor:
        """The counts of all ranks, of shape (2, 65536): background, then PV."""
        if missing := self.counts.cpu().numpy()[:, np.isnan(_CELL_LOGITS)].sum():
            raise BadValuesError(f"{missing:,} logits are NaN. Check whether the network has diverged.")
        return self.counts


def filled_cells(histogram: LogitHistogram | LogitCounts) -> LogitCounts:
    if isinstance(histogram, LogitCounts):
        return histogram
    if not isinstance(histogram, LogitHistogram):
        raise InputError(
            f"Expected a LogitHistogram, not {type(histogram).__name__}. Count the logits with its update()."
        )
    counts = histogram.compute().cpu().numpy()
    cells = _ASCENDING[(counts[0] + counts[1])[_ASCENDING] > 0]
    if not cells.size:
        raise BadValuesError("No pixel was counted: there were none, or every one is ignored.")
    return LogitCounts(_CELL_LOGITS[cells].astype(np.float64), counts[0, cells], counts[1, cells])
