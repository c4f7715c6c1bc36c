"""Counts per group of tiles, from which the audit takes folds and resamples."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pvlight.calibration.counts import LogitCounts

MAX_POOLS = 256
"""More groups than this are dealt into so many pools. Pools of independent groups are independent too."""

# Sixteen neighbouring float16 values make one cell, whose logits differ by at most 1.6%.
_DROPPED_BITS = 4
_CELLS = 2 ** (16 - _DROPPED_BITS)


@dataclass(frozen=True)
class GroupCounts:
    """``counts`` is (pools, 2, cells): background, then PV. A cell's logit is the mean of its pixels'."""

    groups: int
    logits: NDArray[np.float64]
    counts: NDArray[np.float64]

    @classmethod
    def of(cls, groups: Iterable[LogitCounts]) -> Self:
        """Holds one group at a time, and 17 MB however many there are."""
        counts, logit_sums, seen = np.zeros((MAX_POOLS, 2, _CELLS)), np.zeros(_CELLS), 0
        for group in groups:
            # Adding 0 turns −0 into +0, so that no two cells have the same logit.
            cells = (group.logits + 0).astype(np.float16).view(np.uint16) >> _DROPPED_BITS
            counts[seen % MAX_POOLS] += [
                np.bincount(cells, n, _CELLS) for n in (group.negatives, group.positives)
            ]
            logit_sums += np.bincount(cells, group.logits * (group.negatives + group.positives), _CELLS)
            seen += 1
        pixels = counts.sum(axis=(0, 1))
        logits = logit_sums / pixels.clip(min=1)
        ascending = np.argsort(logits)
        filled = ascending[pixels[ascending] > 0]
        return cls(seen, logits[filled], np.ascontiguousarray(counts[:seen, :, filled]))

    @property
    def pools(self) -> int:
        return len(self.counts)

    def total(self, weights: NDArray) -> LogitCounts:
        """The counts of all pools, each taken so many times."""
        background, pv = np.tensordot(weights, self.counts, axes=1).astype(np.int64)
        filled = background + pv > 0
        return LogitCounts(self.logits[filled], background[filled], pv[filled])
