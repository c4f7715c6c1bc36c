"""The capacity that is really there, in all and by zone."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pvlight.inventory.measuring import Assumptions
from pvlight.capacity.array_fit import ArrayModel
from pvlight.capacity.totals import FAR_PV_SHARE, Estimate
from pvlight.capacity.existence import Floats
from pvlight.mapping.collecting import EXISTENCE, Arrays

Kwp = tuple[float | None, list[float] | None]
"""An expected capacity and its interval."""

# The share of the found area from which arrays of an unseen size matter to a total.
_UNSEEN_SHARE = 0.05


class Expectation:
    """From all ``arrays`` that were found in so many ``searched`` pixels, before any filter."""

    def __init__(
        self, arrays: Arrays, model: ArrayModel, searched: float, pixel_m2: float, assumptions: Assumptions
    ) -> None:
        self._capacity, self._searched = model.capacity if searched else None, searched
        self._kwp_per_pixel = assumptions.kwp_per_m2 * pixel_m2
        self._areas = arrays.columns["area_m2"] / pixel_m2
        self._chances = np.where(self._areas >= model.min_area, arrays.columns[EXISTENCE], 0)
        self._whole = self._capacity and self._capacity.of_map(self._areas, self._chances, searched)

    def kwp(self) -> Kwp:
        return self._in_kwp(self._whole) if self._whole else (None, None)

    def by_zone(self, members: Sequence[NDArray[np.intp]], shares: Floats) -> list[Kwp]:
        """For zones that hold those arrays, and those ``shares`` of the area searched.

        Each has its own density of PV. They are then scaled alike, to add up to the whole.
        """
        if not (self._capacity and self._whole):
            return [(None, None)] * len(members)
        zones = [
            self._capacity.of_map(self._areas[own], self._chances[own], share * self._searched)
            for own, share in zip(members, shares, strict=True)
        ]
        total = sum(zone.expected for zone in zones)
        return [self._in_kwp(zone, self._whole.expected / total if total else 1) for zone in zones]

    def _in_kwp(self, estimate: Estimate, scale: float = 1) -> Kwp:
        areas = estimate.expected, *(estimate.interval or ())
        kwp, *ends = (round(area * scale * self._kwp_per_pixel, 2) for area in areas)
        return kwp, ends or None

    def cautions(self, fitted_share: float | None) -> Iterator[str]:
        """``fitted_share`` is the share of PV in the calibration's pixels."""
        if not (fitted_share and self._searched):
            return
        area = self._whole.expected if self._whole else self._areas.sum()
        if not 1 / FAR_PV_SHARE <= (share := area / self._searched) / fitted_share <= FAR_PV_SHARE:
            causes = "denser here, or many arrays are false"
            if share < fitted_share:
                causes = "sparser here, or many arrays are missed"
            yield (
                f"The density of the PV found, about {share:.2%} of the ground, is far from the "
                f"calibration's {fitted_share:.2%}: either PV is {causes}. Probabilities and an interval "
                "may not hold. Calibrate on tiles like this imagery."
            )
        unseen = self._areas[self._areas > (self._capacity.largest if self._capacity else np.inf)]
        if unseen.sum() > _UNSEEN_SHARE * self._areas.sum():
            yield (
                f"{unseen.sum() / self._areas.sum():.0%} of the area found is in {len(unseen):,} array(s) "
                "larger than any in the calibration, so their chance of being real is extrapolated. "
                "Check the largest arrays by eye."
            )
