"""What a sigmoid's fit needs to know of single images, in fixed memory: their order, and their recalls.

The threshold for a target recall is that of conformal risk control (Angelopoulos et al., 2022). An image's
loss is the share of its positive pixels that it misses. Given n images, take the highest threshold at which

    (the sum of their losses + 1) / (n + 1) ≤ 1 − target recall

Then the expected recall of a new image is at least the target, provided that it is exchangeable with those n.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from pvlight.calibration.counts import GroupCounts, merge_neighbours
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.tensors import (
    CPU_CHUNK,
    IGNORED,
    LARGEST_LOGIT,
    IgnoreIndex,
    Ranks,
    class_codes,
    count_cells,
    finite_logits,
)

_POOLS = 32
# A cell is 64 neighbouring float16 values, which differ by up to 6%. That is enough to compare two methods.
_DROPPED_BITS = 6
_CELLS = 2 ** (16 - _DROPPED_BITS)
_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16)
_ASCENDING = np.argsort(_FLOAT16, kind="stable")
_CELL_LOGITS = _FLOAT16[2 ** (_DROPPED_BITS - 1) :: 2**_DROPPED_BITS]


class ImageCounts:
    """Coarse counts of the logits in pools of consecutive images. Pools merge in pairs as images arrive.

    Args:
        target_recall: If it is given, the mean recall of the images is kept too, at every float16 logit.
    """

    def __init__(self, ignore_index: IgnoreIndex, target_recall: float | None) -> None:
        self.ignore_index = ignore_index
        self.target_recall = target_recall
        self._counts = np.zeros((_POOLS, 2, _CELLS))
        self._images_per_pool = 1
        # For each float16 value, the sum over the images of the share of their positives that have it.
        self._shares = np.zeros(len(_FLOAT16) if target_recall else 0)

    @property
    def images_with_positives(self) -> int:
        return round(self._shares.sum())

    def update(self, logits: Tensor, target: Tensor, numbers: NDArray[np.int64]) -> None:
        """Count logits and labels of shape (images, pixels), given the images' ascending ``numbers``."""
        while numbers[-1] >= _POOLS * self._images_per_pool:
            self._merge_pools()
        step = max(1, CPU_CHUNK // logits.shape[1]) if logits.device.type == "cpu" else len(logits)
        for first in range(0, len(logits), step):
            part = slice(first, first + step)
            rounded = finite_logits(logits[part]).clamp_(-LARGEST_LOGIT, LARGEST_LOGIT).half()
            codes = class_codes(target[part], self.ignore_index)
            self._count(rounded, codes, numbers[part] // self._images_per_pool)
            if self.target_recall:
                self._add_shares(rounded.cpu().numpy(), (codes == 1).cpu().numpy())

    def finish(self, ranks: Ranks) -> None:
        """Add up the ranks."""
        widest = max(ranks.gathered(self._images_per_pool))
        while self._images_per_pool < widest:
            self._merge_pools()
        self._counts = ranks.summed(self._counts)
        self._shares = ranks.summed(self._shares)

    def groups(self) -> GroupCounts:
        """Return the pools that have pixels."""
        counts = self._counts[self._counts.any(axis=(1, 2))]
        ascending = np.argsort(_CELL_LOGITS)
        filled = ascending[counts.sum(axis=(0, 1))[ascending] > 0]
        return GroupCounts(len(counts), _CELL_LOGITS[filled].astype(np.float64), counts[:, :, filled])

    def recall_threshold(self, scaling: Scaling) -> float:
        """Return the threshold on the probabilities of ``scaling``. It is 0 if there are too few images."""
        assert self.target_recall
        allowed = (1 - self.target_recall) * (self.images_with_positives + 1) - 1 + 1e-9
        if allowed < 0 or not self.images_with_positives:
            return 0.0
        cells = _ASCENDING[self._shares[_ASCENDING] > 0]
        missed = np.cumsum(self._shares[cells])
        lowest_needed = _FLOAT16[cells[np.searchsorted(missed, allowed, side="right")]]
        # That logit must stay above the threshold, though it was rounded up, or its probability down.
        below = np.nextafter(lowest_needed, np.float16(-np.inf))
        return float(expit(scaling.logits(np.array([below])))[0] * (1 - 1e-5))

    def _count(self, rounded: Tensor, codes: Tensor, pools: NDArray[np.int64]) -> None:
        cells = rounded.view(torch.int16).int().bitwise_right_shift_(_DROPPED_BITS).bitwise_and_(_CELLS - 1)
        first, last = int(pools[0]), int(pools[-1])
        rows = torch.from_numpy((pools - first).astype(np.int32)).to(cells.device)[:, None]
        cells.add_(codes, alpha=_CELLS).add_(rows, alpha=(IGNORED + 1) * _CELLS)
        counted = count_cells(cells.reshape(-1), (last - first + 1) * (IGNORED + 1) * _CELLS)
        self._counts[first : last + 1] += counted.cpu().numpy().reshape(-1, IGNORED + 1, _CELLS)[:, :IGNORED]

    def _add_shares(self, rounded: NDArray[np.float16], is_positive: NDArray[np.bool_]) -> None:
        positives = is_positive.sum(axis=1)
        shares = np.repeat(1 / positives.clip(min=1), positives)
        np.add.at(self._shares, rounded[is_positive].view(np.uint16), shares)

    def _merge_pools(self) -> None:
        merge_neighbours(self._counts)
        self._images_per_pool *= 2


def images_needed(target_recall: float) -> int:
    """Return the fewest images with positives that can give a threshold for ``target_recall``."""
    return math.ceil(target_recall / (1 - target_recall) - 1e-9)
