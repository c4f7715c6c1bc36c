"""Labelled pixels counted by their logit, in total and by group. Every fit and score starts from these."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pvlight.calibration.scaling import Scaling

MAX_POOLS = 256
"""Beyond this number, neighbouring groups share pools. Pools of independent groups are independent too."""

# Sixteen neighbouring float16 values make one cell, whose logits differ by at most 1.6%.
_DROPPED_BITS = 4
_CELLS = 2 ** (16 - _DROPPED_BITS)


@dataclass(frozen=True)
class LogitCounts:
    """The number of negative and of positive pixels at each of ``logits``, which are in ascending order."""

    logits: NDArray[np.float64]
    negatives: NDArray[np.int64]
    positives: NDArray[np.int64]

    @property
    def pixels(self) -> int:
        return int(self.negatives.sum()) + self.positive_pixels

    @property
    def positive_pixels(self) -> int:
        return int(self.positives.sum())

    @property
    def has_both_classes(self) -> bool:
        return bool(self.negatives.any() and self.positives.any())

    def scaled(self, scaling: Scaling) -> Self:
        """Return the same pixels with their calibrated logits."""
        return replace(self, logits=scaling.logits(self.logits))


@dataclass(frozen=True)
class GroupCounts:
    """Logit counts for each pool of groups, from which folds and bootstrap resamples are drawn.

    The pools are in the order of the groups. Up to ``MAX_POOLS`` groups, each group is its own pool.

    Attributes:
        groups: The number of groups.
        logits: The mean logit of the pixels in each cell.
        counts: Pixel counts of shape (pools, 2, cells): negative pixels, then positive ones.
    """

    groups: int
    logits: NDArray[np.float64]
    counts: NDArray[np.float64]

    @classmethod
    def of(cls, groups: Iterable[LogitCounts]) -> Self:
        """Collect the counts one group at a time, in 17 MB however many groups there are."""
        counts = np.zeros((MAX_POOLS, 2, _CELLS))
        logit_sums = np.zeros(_CELLS)
        seen, groups_per_pool = 0, 1
        for group in groups:
            # Adding 0 turns −0 into +0, so that no two cells have the same logit.
            cells = (group.logits + 0).astype(np.float16).view(np.uint16) >> _DROPPED_BITS
            if seen == MAX_POOLS * groups_per_pool:
                merge_neighbours(counts)
                groups_per_pool *= 2
            pool = seen // groups_per_pool
            counts[pool, 0] += np.bincount(cells, group.negatives, _CELLS)
            counts[pool, 1] += np.bincount(cells, group.positives, _CELLS)
            logit_sums += np.bincount(cells, group.logits * (group.negatives + group.positives), _CELLS)
            seen += 1
        pixels = counts.sum(axis=(0, 1))
        logits = logit_sums / pixels.clip(min=1)
        ascending = np.argsort(logits)
        filled = ascending[pixels[ascending] > 0]
        pools = math.ceil(seen / groups_per_pool)
        return cls(seen, logits[filled], np.ascontiguousarray(counts[:pools, :, filled]))

    @property
    def pools(self) -> int:
        return len(self.counts)

    def total(self, weights: NDArray) -> LogitCounts:
        """Sum the counts of all pools, taking each pool as many times as its weight says."""
        negatives, positives = np.tensordot(weights, self.counts, axes=1).astype(np.int64)
        filled = negatives + positives > 0
        return LogitCounts(self.logits[filled], negatives[filled], positives[filled])


def merge_neighbours(pools: NDArray) -> None:
    """Add up each pair of neighbouring pools in place, which empties the second half of the pools."""
    half = len(pools) // 2
    for pair in range(half):
        pools[pair] = pools[2 * pair] + pools[2 * pair + 1]
    pools[half:] = 0
