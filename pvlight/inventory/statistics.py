"""The total of a map from a weighted sample of its ground, and the 90% interval of that total.

    estimate = b × the map's total + Σ (checked − b × mapped) / inclusion probability

This is the regression estimator of survey sampling, also known as prediction-powered inference. It needs no
good map: a good one only makes the interval narrow. The slope b is 1 for a map that is right on average, and
falls towards 0 for one whose outlines are mostly false.

A map's large errors are rare, so a sample that met few of them also underrates its own variance. Therefore
what the map lacks and what it has too much are each bounded like a weighted sum of Poisson counts: by a gamma
distribution, whose upper end allows for one more error than the sample met (Fay and Feuer, Statistics in
Medicine 16(7), 1997). The margins of these sums add in squares.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import gammaincinv

Floats = NDArray[np.float64]

LEVEL = 0.9
MIN_PLOTS = 20
"""Fewer plots do not show how much the plots' errors vary."""
SQUARES_PER_PLOT = 0.4


@dataclass(frozen=True, eq=False)
class Stratum:
    """A sample of plots or of squares.

    Attributes:
        weights: The weight of each that was drawn.
        rank: An inclusion probability is a weight times this, or at most 1. It is infinite if all were drawn.
        levels, counts: The weights that occur among all that could be drawn, and how often each does.
    """

    weights: Floats
    rank: float
    levels: Floats
    counts: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.weights)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"rank": None if self.is_whole else self.rank}  # JSON has no infinity.

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), rank=stored["rank"] or np.inf)

    @property
    def is_whole(self) -> bool:
        return bool(np.isinf(self.rank))

    @property
    def inclusion(self) -> Floats:
        return np.minimum(1, self.rank * self.weights)

    def expected_size(self, rank: float) -> float:
        return float(self.counts @ np.minimum(1, rank * self.levels))

    def unseen_per_seen(self) -> float:
        """Return how many errors lie outside the sample for each one inside, if they follow the weights."""
        if self.is_whole:
            return 0.0
        seen = np.average(np.minimum(1, self.rank * self.levels), weights=self.counts * self.levels)
        return float((1 - seen) / seen)

    def enlarged(self, factor: float) -> Self:
        """Return the same units with the inclusion probabilities of a sample ``factor`` times as large."""
        size = factor * self.expected_size(self.rank)
        if size >= self.counts.sum():
            return replace(self, rank=np.inf)
        highest = 2 / self.levels.min()
        return replace(self, rank=brentq(lambda rank: self.expected_size(rank) - size, 0, highest))


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the checked ground says about one total, such as a map's or a zone's capacity.

    Attributes:
        strata: The plots, and then the squares.
        total: The map's own total.
        mapped, checked: What the map and the review have in each plot, and then in each square.
        slopes: As `fit_slopes` gives them. Totals that share their slopes have estimates that add up.
        array: The amount of a typical array.
    """

    strata: list[Stratum]
    total: float
    mapped: Floats
    checked: Floats
    slopes: Floats
    array: float

    @cached_property
    def residuals(self) -> Floats:
        # With the slope of the total, a plot that was certain to be drawn counts as exactly what it holds.
        slopes = np.where(_inclusion(self.strata) == 1, self.slopes.mean(), self.slopes)
        return self.checked - slopes * self.mapped

    def estimate(self) -> float:
        """Return the estimate of the total, which is never less than what was seen."""
        correction = (self.residuals / _inclusion(self.strata)).sum()
        return float(max(self.slopes.mean() * self.total + correction, self.checked.sum()))

    def interval(self) -> tuple[float, float]:
        below, above = self.margins(self.strata)
        return float(max(self.estimate() - below, self.checked.sum())), self.estimate() + above

    def more_to_halve(self) -> list[int] | None:
        """Return about how many more of each stratum would halve the interval, as far as the map has more."""
        if not (width := sum(self.margins(self.strata))):
            return None
        factor = 2.0  # No smaller extension of a finished review is allowed.
        while sum(self.margins([one.enlarged(factor) for one in self.strata])) > width / 2:
            factor *= 1.05
        return [min(math.ceil(factor * len(one)), int(one.counts.sum())) - len(one) for one in self.strata]

    def margins(self, strata: list[Stratum]) -> tuple[float, float]:
        """Return how far the interval reaches below and above the estimate, for these or enlarged strata."""
        below, above = [], []
        ends = np.cumsum([len(one) for one in strata])
        for drawn, stratum, end in zip(self.strata, strata, ends, strict=True):
            if stratum.is_whole:
                continue
            units = slice(end - len(stratum), end)
            # A residual times `unseen` is what it implies for the ground outside the sample.
            unseen = (1 - stratum.inclusion) / drawn.inclusion
            spread = unseen / stratum.inclusion
            lacking, surplus = self.residuals[units].clip(min=0), -self.residuals[units].clip(max=0)

            # One more error: a typical one, on top of the largest that was met, as others may be larger yet.
            scale = np.sqrt(1 - stratum.inclusion) / stratum.inclusion
            one_missed = self.array * stratum.unseen_per_seen() + np.max(lacking * scale)
            one_false = np.max(surplus * scale)
            if drawn is self.strata[0]:
                one_false += self._one_false_plot(stratum)
            less_lacking, more_lacking = _gamma_margins(lacking @ unseen, lacking**2 @ spread, one_missed)
            less_surplus, more_surplus = _gamma_margins(surplus @ unseen, surplus**2 @ spread, one_false)
            below += [less_lacking, more_surplus]
            above += [more_lacking, less_surplus]
        return float(np.linalg.norm(below)), float(np.linalg.norm(above))

    def _one_false_plot(self, plots: Stratum) -> float:
        """Return what a false plot in the sample would imply for the outlines that nobody looked at."""
        drawn = self.strata[0]
        count, size = drawn.counts.sum(), plots.expected_size(plots.rank)
        per_unchecked_plot = max(self.total - self.mapped.sum(), 0) / (count - len(drawn))
        # If few plots are left, that is still one whole plot.
        return float(self.slopes.mean() * per_unchecked_plot * max((count - size) / size, 1))


def fit_slopes(strata: list[Stratum], mapped: Floats, checked: Floats) -> Floats:
    """Return for each plot and square the slope that minimizes the variance, fitted to all other plots.

    Leaving its own out removes nearly all of the estimator's bias, and keeps a residual from looking smaller
    than it is.
    """
    inclusion = _inclusion(strata)
    leverage = (1 - inclusion) / inclusion**2 * mapped
    leverage[len(strata[0]) :] = 0  # A square holds at most slivers of outlines.
    products, squares = (each.sum() - each for each in (leverage * checked, leverage * mapped))
    return np.divide(products, squares, out=np.ones(len(mapped)), where=squares > 1e-6).clip(0, 1)


def _inclusion(strata: list[Stratum]) -> Floats:
    return np.concatenate([one.inclusion for one in strata])


def _gamma_margins(total: float, variance: float, one_more: float) -> tuple[float, float]:
    """Return how far a sum of rare amounts may lie below and above its estimate ``total``."""
    lowest = _gamma_quantile((1 - LEVEL) / 2, total, variance)
    highest = _gamma_quantile((1 + LEVEL) / 2, total + one_more, variance + one_more**2)
    return total - lowest, highest - total


def _gamma_quantile(share: float, mean: float, variance: float) -> float:
    if variance <= 0:
        return mean
    return float(gammaincinv(mean**2 / variance, share) * variance / mean)
