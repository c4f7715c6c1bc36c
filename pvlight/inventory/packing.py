"""Choosing among competing explanations, so that each item is explained once at most.

An option is a set of items, with the odds that it explains them rather than none. This is weighted set
packing, of which the assignment problem is the case of two items to an option. Loopy belief propagation gives
each option's probability in linear time, as it does for data association in tracking (Williams and Lau,
2014). Choosing by those probabilities gets more options right than the one likeliest packing does.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

_ITERATIONS = 25
# The surest options are settled first, and the others are weighed again without their rivals.
_SURE_ENOUGH = (0.8, 0.5)


@dataclass(frozen=True, eq=False)
class Options:
    """Which ``items`` belong to which of the ``owners``, pair by pair. Both are numbered from 0."""

    owners: NDArray[np.intp]
    items: NDArray[np.intp]

    def probabilities(self, log_odds: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return how likely each option is, given all its rivals."""
        # For each item of an option, the logarithm of the odds against its being free of the rivals.
        contested = np.zeros(len(self.items))
        for _ in range(_ITERATIONS):
            own_odds = log_odds - np.bincount(self.owners, contested, len(log_odds))
            claims = np.exp(np.minimum(own_odds[self.owners] + contested, 30))
            rivals = np.maximum(np.bincount(self.items, claims)[self.items] - claims, 0)
            contested = (contested + 3 * np.log1p(rivals)) / 4  # Undamped, it may swing between two states.
        own_odds = log_odds - np.bincount(self.owners, contested, len(log_odds))
        return 1 / (1 + np.exp(np.minimum(-own_odds, 700)))

    def choose(self, log_odds: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Return which options are chosen. They share no item, and no other that is worth it can be added."""
        is_chosen, is_open = np.zeros(len(log_odds), bool), log_odds > 0
        bars = iter(_SURE_ENOUGH)
        while is_open.any():
            rest = self._among(is_open)
            probabilities = rest.probabilities(log_odds[is_open])
            is_settled = rest._unbeaten(probabilities) & (probabilities >= next(bars, 0))
            is_chosen[np.flatnonzero(is_open)[is_settled]] = True
            is_open[self.owners[np.isin(self.items, self.items[is_chosen[self.owners]])]] = False
        return is_chosen

    def _among(self, is_kept: NDArray[np.bool_]) -> Self:
        own = is_kept[self.owners]
        return type(self)((np.cumsum(is_kept) - 1)[self.owners[own]], self.items[own])

    def _unbeaten(self, probabilities: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Return which options are the likeliest for each of their items. Of equals, the first is."""
        ranks = np.argsort(np.argsort(-probabilities, kind="stable"))[self.owners]
        best = np.full(self.items.max() + 1, len(probabilities))
        np.minimum.at(best, self.items, ranks)
        return np.bincount(self.owners, ranks > best[self.items], len(probabilities)) == 0
