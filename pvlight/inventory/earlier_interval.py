"""The interval of a review that an earlier release drew, so that its stored estimate can be made again.

Such a review has no squares, and sees too little of the ground without outlines to bound what the map misses.
So its interval rests on a prior that the map misses little.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

from pvlight.inventory.statistics import LEVEL, Evidence, Floats, Stratum

# Arrays that the map misses outright, and false ones that it is sure of, each have an exponential prior whose
# mean is this share of the total.
_UNSEEN_SHARE = 0.04
_TAIL = -np.log((1 - LEVEL) / 2)  # An exponential distribution exceeds this many means in 5% of cases.


@dataclass(frozen=True, eq=False)
class EarlierEvidence(Evidence):
    """The evidence of plots alone. ``missed`` is what they hold in arrays that the map does not touch."""

    missed: float

    @cached_property
    def residuals(self) -> Floats:
        return self.checked - self.slopes * self.mapped

    def more_to_halve(self) -> list[int] | None:
        larger = plots = self.strata[0]
        if not (width := sum(self.margins([plots]))):
            return None
        while sum(self.margins([larger])) > width / 2:
            larger = replace(larger, rank=1.05 * larger.rank)
        more = plots.expected_size(larger.rank) - plots.expected_size(plots.rank)
        return [min(max(1, round(float(f"{more:.2g}"))), int(plots.counts.sum()) - len(plots))]

    def margins(self, strata: list[Stratum]) -> tuple[float, float]:
        drawn, inclusion = self.strata[0].inclusion, strata[0].inclusion
        variances = self.residuals**2 * (1 - inclusion) / inclusion / drawn
        sampling = 0.0
        if variances.any():
            degrees_of_freedom = 2 + variances.sum() ** 2 / (variances**2 * drawn / inclusion).sum()
            sampling = stdtrit(degrees_of_freedom, (1 + LEVEL) / 2) * np.sqrt(variances.sum())
        false, missed = self._unseen_false(inclusion), self._unseen_missed(median_inclusion(strata[0]))
        return float(np.hypot(sampling, false)), float(np.hypot(sampling, missed))

    def _unseen_missed(self, blank_inclusion: float) -> float:
        """Bound the arrays that neither the map nor any plot has: the 95% point of their posterior."""
        found = self.checked.sum() - self.missed
        prior_rate = 0
        if found > 0:
            prior_rate = found / self.estimate() / (_UNSEEN_SHARE * found + self.missed + self.array)
        return _TAIL * (1 - blank_inclusion) / (prior_rate + blank_inclusion / self.array)

    def _unseen_false(self, inclusion: Floats) -> float:
        drawn = self.strata[0].inclusion
        unchecked = min((self.mapped * (1 - inclusion) / drawn).sum(), self.total - self.mapped.sum())
        if unchecked <= 0:
            return 0.0
        trials = ((self.mapped > 0) * (inclusion < 1) * inclusion / drawn).sum()
        return _TAIL / (1 / (_UNSEEN_SHARE * self.total) + trials / unchecked)


def median_inclusion(plots: Stratum) -> float:
    """Return the inclusion probability of a usual plot, which is one without outlines."""
    return min(1, plots.rank * float(np.median(np.repeat(plots.levels, plots.counts))))
