"""The total of a map from a weighted sample of its plots, and the 90% interval of that total.

    estimate = b × the map's total + Σ (checked − b × mapped) / inclusion probability

This is the regression estimator of survey sampling, also known as prediction-powered inference. It needs no
good map: a good one only makes the interval narrow. The slope b is 1 for a map that is right on average, and
falls towards 0 for one whose outlines are mostly false.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pandas import DataFrame
from scipy.special import stdtrit

from pvlight.inventory.summary import Capacity

Floats = NDArray[np.float64]

LEVEL = 0.9
MIN_PLOTS = 20
"""Fewer plots do not show how much the plots' errors vary."""

# A sample easily overlooks arrays that the map misses outright, and false ones that it is sure of. Before any
# plot is checked, each kind has an exponential prior whose mean is this share of the total.
_UNSEEN_SHARE = 0.04
_TAIL = -np.log((1 - LEVEL) / 2)  # An exponential distribution exceeds this many means in 5% of cases.


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the checked plots say about one total. All amounts are capacities.

    Attributes:
        total: The map's own total.
        plots: Each plot's ``weight``, what the map has in it (``mapped``) and what the review has
            (``checked``). Of the latter, ``agreed`` is also mapped, and ``missed`` is in arrays that the map
            does not touch.
        rank: A plot's inclusion probability is its weight times this, or at most 1.
        blank_weight: The weight of a plot in which the map shows nothing.
        array: The capacity of a typical array.
    """

    total: float
    plots: DataFrame
    rank: float
    blank_weight: float
    array: float

    def capacity(self) -> Capacity:
        if len(self.plots) < MIN_PLOTS and np.isfinite(self.rank):
            return Capacity(
                None, None, f"only {len(self.plots)} plots are checked, and {MIN_PLOTS} are needed"
            )
        return Capacity(round(self.estimate(), 2), [round(end, 2) for end in self.interval()], None)

    def estimate(self, amount: str = "checked") -> float:
        """Estimate the total of one of the plots' columns. It is never less than what was seen."""
        slope, residuals = self._regress(amount)
        return float(max(slope * self.total + (residuals / self._inclusion).sum(), self.plots[amount].sum()))

    def interval(self) -> tuple[float, float]:
        below, above = self._margins(self.rank)
        estimate, seen = self.estimate(), self.plots["checked"].sum()
        return float(max(estimate - below, seen)), float(estimate + above)

    def precision_and_recall(self) -> tuple[float | None, float | None]:
        """Return those of the map, by area."""
        mapped, true = self.total, self.estimate()
        agreed = min(self.estimate("agreed"), mapped, true)
        return round(agreed / mapped, 3) if mapped else None, round(agreed / true, 3) if true else None

    def more_plots_to_halve(self, weights: Floats) -> int | None:
        """Return how many more plots would halve the interval, given the ``weights`` of the whole frame."""
        if not (width := sum(self._margins(self.rank))):
            return None
        rank = self.rank
        while sum(self._margins(rank)) > width / 2:
            rank *= 1.05
        more = np.minimum(1, rank * weights).sum() - np.minimum(1, self.rank * weights).sum()
        return min(max(1, round(float(f"{more:.2g}"))), len(weights) - len(self.plots))

    @cached_property
    def _inclusion(self) -> Floats:
        return np.minimum(1, self.rank * self.plots["weight"].to_numpy())

    def _regress(self, amount: str) -> tuple[float, Floats]:
        """Return the slope that minimizes the variance, and the plots' residuals.

        Each residual is from a slope that was fitted without its own plot. That removes nearly all of the
        estimator's bias, and keeps the residuals from looking smaller than they are.
        """
        mapped, true = self.plots["mapped"].to_numpy(), self.plots[amount].to_numpy()
        leverage = (1 - self._inclusion) / self._inclusion**2 * mapped
        products, squares = (each.sum() - each for each in (leverage * true, leverage * mapped))
        slopes = np.divide(products, squares, out=np.ones(len(true)), where=squares > 1e-6).clip(0, 1)
        return slopes.mean(), true - slopes * mapped

    def _margins(self, rank: float) -> tuple[float, float]:
        """Return how far the interval reaches below and above the estimate, for this or a larger sample."""
        inclusion = np.minimum(1, rank * self.plots["weight"].to_numpy())
        variances = self._regress("checked")[1] ** 2 * (1 - inclusion) / inclusion / self._inclusion
        sampling = 0.0
        if variances.any():
            # A few plots hold most of the variance, so it has few degrees of freedom. This formula gives too
            # few, a third for normal errors. Adding 2 kept the coverage above 90% on the val scenes.
            effective = variances.sum() ** 2 / (variances**2 * self._inclusion / inclusion).sum()
            sampling = stdtrit(effective + 2, (1 + LEVEL) / 2) * np.sqrt(variances.sum())
        false, missed = self._unseen_false(inclusion), self._unseen_missed(min(1, rank * self.blank_weight))
        return float(np.hypot(sampling, false)), float(np.hypot(sampling, missed))

    def _unseen_missed(self, blank_inclusion: float) -> float:
        """Bound the capacity of the arrays that neither the map nor any plot has.

        The plots would have met such arrays at the rate ``blank_inclusion`` / ``array`` per kWp. That they
        met none adds this rate to that of the exponential prior, so the bound shrinks as the sample grows.
        The prior grows with the misses that the plots did show, and is flat if the map found nothing in them.
        """
        missed = self.plots["missed"].sum()
        found = self.plots["checked"].sum() - missed
        prior_rate = 0
        if found > 0:
            prior_rate = found / self.estimate() / (_UNSEEN_SHARE * found + missed + self.array)
        return _TAIL * (1 - blank_inclusion) / (prior_rate + blank_inclusion / self.array)

    def _unseen_false(self, inclusion: Floats) -> float:
        """Bound the capacity of false arrays outside the plots, in the same way."""
        mapped = self.plots["mapped"].to_numpy()
        unchecked = min((mapped * (1 - inclusion) / self._inclusion).sum(), self.total - mapped.sum())
        if unchecked <= 0:
            return 0.0
        trials = ((mapped > 0) * (inclusion < 1) * inclusion / self._inclusion).sum()
        return _TAIL / (1 / (_UNSEEN_SHARE * self.total) + trials / unchecked)
