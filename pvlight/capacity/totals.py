"""The expected PV area behind a set of found arrays, with an interval.

All areas are in the model's pixels.
"""

from bisect import bisect
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from pvlight.capacity.existence import Floats

LEVEL = 0.9
MIN_GROUPS, MIN_GROUPS_WITH_PV = 10, 5
"""An interval needs this many groups. Fewer do not show how much the groups vary."""
FAR_PV_SHARE = 2
"""A share of PV that differs from the calibration's by this factor, up or down, counts as unlike it."""
# A prior of this many arrays at the calibration's density steadies the estimate where few are found.
_PRIOR_ARRAYS = 2.0
# The search for log r has this many steps to each unit. SciPy's root finders are slow to import.
_STEPS = 2**24


class Estimate(NamedTuple):
    expected: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Spread:
    """The variance of a total area, as three coefficients.

    Attributes:
        per_pv: The variance per unit of true area, from missed arrays and wrong outlines.
        per_doubt: The variance per unit of Σ p (1 − p) a², from false arrays. Here p is an array's existence
            probability, and a its corrected area.
        of_scale: The variance per unit of squared total, from the error of the scale. This part does not
            average out.
        quantile: The quantile of Student's t for the groups that the coefficients were estimated from.
    """

    per_pv: float
    per_doubt: float
    of_scale: float
    quantile: float

    def interval(self, expected: float, doubt: float) -> tuple[float, float]:
        """Return the range of true areas that lie within ``quantile`` standard deviations of ``expected``.

        Part of the variance grows with the true area, so the upper end is above 0 even if nothing was found.
        ``doubt`` is Σ p (1 − p) a².
        """
        shift = self.quantile**2 * self.per_pv / 2
        variance = self.per_pv * expected + self.per_doubt * doubt + self.of_scale * expected**2
        half = float(np.sqrt(self.quantile**2 * variance + shift**2))
        return max(0.0, expected + shift - half), expected + shift + half


@dataclass(frozen=True)
class Capacity:
    """An estimator of the true PV area from the arrays that were found.

        PV area = Σ existence probability × (scale × area + missed)

    Attributes:
        scale: The factor that corrects the bias of the outlines.
        missed: The area of missed arrays per real array found. Missed arrays are mostly small, so this does
            not grow with the size of the found array.
        density: The number of real arrays found per area searched, in the calibration data.
        largest: The area of the largest array found in the calibration data.
        spread: The variance of a total, or None if there were too few groups to estimate it.
    """

    scale: float
    missed: float
    density: float
    largest: float
    spread: Spread | None

    def _adjusted(self, existence: Floats, searched: float) -> Floats:
        """Adjust the existence probabilities to the density of arrays on this map.

        The number of false arrays grows with the area ``searched``, but that of real ones need not. If real
        arrays are r times as dense as in the calibration, the odds of each array are r times as high. The
        most likely r solves

            Σ r p / (r p + 1 − p) + prior = r × (density × searched + prior)

        An r near 1 mostly shows that some imagery is easier than other imagery. So log r is shrunk: it counts
        half at ``FAR_PV_SHARE``, and in full only far beyond that.
        """

        def adjusted_by(log_ratio: float) -> Floats:
            weighted = np.exp(log_ratio) * existence
            return weighted / (weighted + (1 - existence))

        def shortfall(step: int) -> float:
            assumed_count = np.exp(step / _STEPS) * (self.density * searched + _PRIOR_ARRAYS)
            return assumed_count - adjusted_by(step / _STEPS).sum() - _PRIOR_ARRAYS

        steps = range(-40 * _STEPS, 40 * _STEPS)
        likeliest = steps[bisect(steps, 0.0, key=shortfall) - 1] / _STEPS if len(existence) else 0
        return adjusted_by(likeliest**3 / (likeliest**2 + np.log(FAR_PV_SHARE) ** 2))

    def of_map(
        self, areas: Floats, existence: Floats, searched: float, weights: Floats | float = 1
    ) -> Estimate:
        """Estimate a map's PV area from its arrays' areas and existence probabilities.

        Args:
            weights: How much each array's area counts, for its tilt. Missed arrays are taken to count alike.
        """
        corrected, adjusted = self.scale * areas + self.missed, self._adjusted(existence, searched)
        weighted = corrected * weights
        expected, doubt = float(adjusted @ weighted), float(adjusted * (1 - adjusted) @ weighted**2)
        if not self.spread:
            return Estimate(expected, None)
        # The spread was fitted to areas as they are seen from above.
        weight = expected / float(adjusted @ corrected) if expected else 1
        low, high = (weight * end for end in self.spread.interval(expected / weight, doubt / weight**2))
        # The missed area cannot exceed the area that was searched.
        return Estimate(expected, (low, min(high, expected + weight * float(searched))))

    @classmethod
    def fit(cls, found: NDArray[Any], existence: Floats, searched: Floats, pv: Floats, missed: float) -> Self:
        """Fit the estimator to labelled groups.

        Args:
            found: The ``group``, ``area`` and ``is_real`` of each found array.
            existence: The existence probability of each found array.
            searched: The area searched in each group.
            pv: The labelled PV area in each group.
            missed: The total PV area of the arrays that were missed.
        """
        scale = float((pv.sum() - missed) / (existence @ found["area"]))
        density = float(existence.sum() / searched.sum())
        fit = cls(scale, float(missed / existence.sum()), density, float(found["area"].max()), spread=None)
        if len(pv) < MIN_GROUPS or (with_pv := np.count_nonzero(pv)) < MIN_GROUPS_WITH_PV:
            return fit
        corrected = fit.scale * found["area"] + fit.missed
        variances = existence * (1 - existence)
        counts = np.bincount(found["group"], existence, len(pv))
        expected = np.bincount(found["group"], existence * corrected, len(pv))
        real = np.bincount(found["group"], found["is_real"] * corrected, len(pv))
        # Each group pulls the fit towards itself, which hides this share of its own error.
        leverage = (expected / pv.sum()).clip(max=0.9)
        # Approximate the effect of ``_adjusted`` on each group, at the point where log r counts half.
        expected += (counts - density * searched) * (variances @ corrected) / (existence @ existence) / 2
        squares = (pv - expected) ** 2 / (1 - leverage)
        variance = squares.sum()
        # A few groups hold most of the error, which lowers the effective degrees of freedom.
        degrees_of_freedom = min(with_pv - 1, variance**2 / (squares @ squares))
        false_error, missed_error = ((real - expected) ** 2).sum(), ((pv - real) ** 2).sum()
        false_share = false_error / (false_error + missed_error)
        spread = Spread(
            per_pv=float((1 - false_share) * variance / pv.sum()),
            per_doubt=float(false_share * variance / (variances @ corrected**2)),
            of_scale=float(variance / pv.sum() ** 2),
            quantile=float(stdtrit(degrees_of_freedom, (1 + LEVEL) / 2)),
        )
        return replace(fit, spread=spread)
