"""From found arrays to the PV area that is really there, give or take. Areas are in the model's pixels."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import stdtrit

from pvlight.capacity.existence import Floats

LEVEL = 0.9
MIN_GROUPS, MIN_GROUPS_WITH_PV = 10, 5
"""Fewer do not show how far groups differ."""
COVERAGE_GROUPS = 20
"""Sets of ten out of fewer groups are too much alike to judge an interval by."""
FAR_PV_SHARE = 2
"""The ratio, either way, from which a share of PV is no longer like that of the calibration."""
# Where only a few arrays are found, so many at the calibration's density steady the density.
_PRIOR_ARRAYS = 2.0


class Estimate(NamedTuple):
    expected: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Spread:
    """The variance of a total, as three factors, and the t ``quantile`` for the groups that they come from.

    Attributes:
        per_pv: of the true area, for missed arrays and wrong outlines.
        per_doubt: of Σ p (1 − p) worth², for false arrays.
        of_scale: of the squared total, for the error of the scale, which does not average out.
    """

    per_pv: float
    per_doubt: float
    of_scale: float
    quantile: float

    def interval(self, expected: float, doubt: float) -> tuple[float, float]:
        """The true areas from which ``expected`` is within the quantile. So finding nothing proves little."""
        shift = self.quantile**2 * self.per_pv / 2
        variance = self.per_pv * expected + self.per_doubt * doubt + self.of_scale * expected**2
        half = float(np.sqrt(self.quantile**2 * variance + shift**2))
        return max(0.0, expected + shift - half), expected + shift + half


@dataclass(frozen=True)
class Capacity:
    """The PV area is Σ chance × (``scale`` × area + ``missed``), over the arrays that were found.

    Attributes:
        scale: makes up for biased outlines.
        missed: the area of missed arrays, for each real one that is found. They are mostly small, so a
            hall's array stands for no more of them than a house's.
        density: real arrays found per area searched, in the calibration.
        largest: the area of the largest array found there.
    """

    scale: float
    missed: float
    density: float
    largest: float
    spread: Spread | None

    def _adjusted(self, chances: Floats, searched: float) -> Floats:
        """The chances, given that false arrays grow with the area ``searched`` and real ones need not.

        Where real arrays are r times as dense as in the calibration, each one's odds are r times as high.
        The likeliest r is that at which the chances add up to that density. Near 1 it mostly shows that some
        imagery is easier than other, so log r counts half at ``FAR_PV_SHARE``, and in full only far beyond.
        """

        def at(log_ratio: float) -> Floats:
            weighted = np.exp(log_ratio) * chances
            return weighted / (weighted + (1 - chances))

        def excess(log_ratio: float) -> float:
            due = np.exp(log_ratio) * (self.density * searched + _PRIOR_ARRAYS)
            return at(log_ratio).sum() + _PRIOR_ARRAYS - due

        likeliest = brentq(excess, -40, 40) if len(chances) else 0
        return at(likeliest**3 / (likeliest**2 + np.log(FAR_PV_SHARE) ** 2))

    def of_map(self, areas: Floats, chances: Floats, searched: float) -> Estimate:
        worth, adjusted = self.scale * areas + self.missed, self._adjusted(chances, searched)
        expected, doubt = float(adjusted @ worth), float(adjusted * (1 - adjusted) @ worth**2)
        if not self.spread:
            return Estimate(expected, None)
        low, high = self.spread.interval(expected, doubt)
        # No more can have been missed than would cover the ground.
        return Estimate(expected, (low, min(high, expected + float(searched))))

    @classmethod
    def fit(cls, found: NDArray[Any], chances: Floats, searched: Floats, pv: Floats, missed: float) -> Self:
        """``found`` has each array's ``group``, ``area`` and ``is_real``.

        ``searched`` and ``pv`` are areas by group, and ``missed`` is the part of all PV in missed arrays.
        """
        scale, density = (pv.sum() - missed) / (chances @ found["area"]), chances.sum() / searched.sum()
        fit = cls(
            float(scale), float(missed / chances.sum()), float(density), float(found["area"].max()), None
        )
        if len(pv) < MIN_GROUPS or (with_pv := np.count_nonzero(pv)) < MIN_GROUPS_WITH_PV:
            return fit
        worth, doubts = fit.scale * found["area"] + fit.missed, chances * (1 - chances)
        counts, expected, real = (
            np.bincount(found["group"], each, len(pv))
            for each in (chances, chances * worth, found["is_real"] * worth)
        )
        # A group pulls the fit towards itself, which hides that share of its own error.
        hidden = (expected / pv.sum()).clip(max=0.9)
        # Roughly what ``_adjusted`` makes of a group's part in a map's density, where that counts half.
        expected += (counts - density * searched) * (doubts @ worth) / (chances @ chances) / 2
        squares = (pv - expected) ** 2 / (1 - hidden)
        variance = squares.sum()
        # A few groups hold most of the error, so the variance rests on fewer than there are.
        freedom = min(with_pv - 1, variance**2 / (squares @ squares))
        of_false, of_missed = ((real - expected) ** 2).sum(), ((pv - real) ** 2).sum()
        false_share = of_false / (of_false + of_missed)
        spread = Spread(
            per_pv=float((1 - false_share) * variance / pv.sum()),
            per_doubt=float(false_share * variance / (doubts @ worth**2)),
            of_scale=float(variance / pv.sum() ** 2),
            quantile=float(stdtrit(freedom, (1 + LEVEL) / 2)),
        )
        return replace(fit, spread=spread)
