"""From found arrays to the PV area that is really there, give or take. Areas are in the model's pixels."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import stdtrit

from pvlight.calibration.existence import Floats

LEVEL = 0.9
MIN_GROUPS, MIN_GROUPS_WITH_PV = 10, 5
"""Fewer do not show how far groups differ."""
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
        per_doubt: of Σ p (1 − p) area², for false arrays.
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
    """The PV area is ``scale`` × Σ chance × area. The scale makes up for missed arrays and biased outlines.

    Attributes:
        density: real arrays found per area searched, in the calibration.
    """

    scale: float
    density: float
    spread: Spread | None

    def adjusted(self, chances: Floats, searched: float) -> Floats:
        """The chances, given that false arrays grow with the area ``searched`` and real ones need not.

        Where real arrays are r times as dense as in the calibration, each one's odds are r times as high.
        This takes the r at which the chances add up to that density, which is the most likely one.
        """

        def at(log_ratio: float) -> Floats:
            weighted = np.exp(log_ratio) * chances
            return weighted / (weighted + (1 - chances))

        def excess(log_ratio: float) -> float:
            due = np.exp(log_ratio) * (self.density * searched + _PRIOR_ARRAYS)
            return at(log_ratio).sum() + _PRIOR_ARRAYS - due

        return at(brentq(excess, -40, 40))

    def estimate(self, areas: Floats, adjusted: Floats) -> Estimate:
        expected, doubt = self.scale * float(adjusted @ areas), float(adjusted * (1 - adjusted) @ areas**2)
        return Estimate(expected, self.spread.interval(expected, doubt) if self.spread else None)

    @classmethod
    def fit(cls, found: NDArray[Any], chances: Floats, searched: Floats, pv: Floats) -> Self:
        """``found`` has each array's ``group``, ``area`` and ``is_real``. The last two are by group."""
        areas = found["area"]
        weighted, real = (
            np.bincount(found["group"], share * areas, len(pv)) for share in (chances, found["is_real"])
        )
        scale, density = float(pv.sum() / weighted.sum()), float(chances.sum() / searched.sum())
        if len(pv) < MIN_GROUPS or (with_pv := np.count_nonzero(pv)) < MIN_GROUPS_WITH_PV:
            return cls(scale, density, None)
        # A group pulls the scale towards itself, which hides that share of its own error.
        hidden = (weighted / weighted.sum()).clip(max=0.9)
        variance = ((pv - scale * weighted) ** 2 / (1 - hidden)).sum()
        of_false, of_missed = ((scale * (real - weighted)) ** 2).sum(), ((pv - scale * real) ** 2).sum()
        false_share = of_false / (of_false + of_missed)
        spread = Spread(
            per_pv=float((1 - false_share) * variance / pv.sum()),
            per_doubt=float(false_share * variance / (chances * (1 - chances) @ areas**2)),
            of_scale=float(variance / pv.sum() ** 2),
            quantile=float(stdtrit(with_pv - 1, (1 + LEVEL) / 2)),
        )
        return cls(scale, density, spread)
