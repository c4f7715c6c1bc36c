"""Drawing plots by priority sampling, so that the first k plots are a valid sample for every k.

Each plot gets the rank u / weight, with u uniform on (0, 1], and plots are taken from the lowest rank up.
If the first plot that was not taken has the rank r, each plot's inclusion probability counts as
min(1, r × weight). Weighting by its inverse gives unbiased totals and variances (Duffield, Lund and Thorup,
"Priority sampling for estimation of arbitrary subset sums", Journal of the ACM 54(6), 2007).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Draw:
    """The indices of the ``plots`` that were drawn, in their order, and the ``rank`` of the next one."""

    plots: NDArray[np.intp]
    rank: float

    @classmethod
    def of(cls, weights: NDArray[np.float64], count: int, seed: int) -> Self:
        # NumPy keeps a bit generator's raw stream the same in all versions, but not its distributions.
        ranks = (np.random.PCG64(seed).random_raw(len(weights)) + 1.0) / 2.0**64 / weights
        lowest = np.argpartition(ranks, min(count, len(ranks) - 1))[: count + 1]
        order = lowest[np.argsort(ranks[lowest])]
        return cls(order[:count], float(ranks[order[count]]) if count < len(ranks) else np.inf)
