"""The capacity that a calibration expects on a map, in total and by zone."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pvlight.capacity.array_fit import ArrayCalibration
from pvlight.capacity.existence import Floats
from pvlight.capacity.totals import FAR_PV_SHARE, Estimate

Kwp = tuple[float | None, list[float] | None]
"""An expected capacity in kWp, and its interval."""

# Arrays larger than any in the calibration get a warning once they hold this share of the area found.
_UNSEEN_SHARE = 0.05


class Expectation:
    """Allows for false and missed arrays, given all arrays that were found, before any filter.

    Args:
        areas, searched: The arrays' areas and the area that was searched, in the model's pixels.
        existence: The arrays' existence probabilities.
    """

    def __init__(
        self, fit: ArrayCalibration, areas: Floats, existence: Floats, searched: float, kwp_per_pixel: float
    ) -> None:
        self._capacity, self._searched = fit.capacity if searched else None, searched
        self._areas, self._kwp_per_pixel, self._fitted_share = areas, kwp_per_pixel, fit.pv_share
        self._probabilities = np.where(areas >= fit.min_area, existence, 0)
        self._whole = self._capacity and self._capacity.of_map(self._areas, self._probabilities, searched)

    def kwp(self) -> Kwp:
        return self._in_kwp(self._whole) if self._whole else (None, None)

    def by_zone(self, members: Sequence[NDArray[np.intp]], shares: Floats) -> list[Kwp]:
        """Estimate each zone from the indices of its arrays and its share of the area searched.

        Each zone has its own density of PV. All are then scaled by one factor, to add up to the total.
        """
        if not (self._capacity and self._whole):
            return [(None, None)] * len(members)
        zones = [
            self._capacity.of_map(self._areas[own], self._probabilities[own], share * self._searched)
            for own, share in zip(members, shares, strict=True)
        ]
        total = sum(zone.expected for zone in zones)
        return [self._in_kwp(zone, self._whole.expected / total if total else 1) for zone in zones]

    def _in_kwp(self, estimate: Estimate, scale: float = 1) -> Kwp:
        areas = estimate.expected, *(estimate.interval or ())
        kwp, *ends = (round(area * scale * self._kwp_per_pixel, 2) for area in areas)
        return kwp, ends or None

    def cautions(self) -> Iterator[str]:
        """Yield how the map is unlike the calibration data."""
        if not ((fitted_share := self._fitted_share) and self._searched):
            return
        area = self._whole.expected if self._whole else self._areas.sum()
        if not 1 / FAR_PV_SHARE <= (share := area / self._searched) / fitted_share <= FAR_PV_SHARE:
            causes = "denser here, or many arrays are false"
            if share < fitted_share:
                causes = "sparser here, or many arrays are missed"
            yield (
                f"The density of the PV found, about {share:.2%} of the ground, is far from the "
                f"calibration's {fitted_share:.2%}: either PV is {causes}. The probabilities and the "
                "interval may not hold. Calibrate on tiles like this imagery."
            )
        unseen = self._areas[self._areas > (self._capacity.largest if self._capacity else np.inf)]
        if unseen.sum() > _UNSEEN_SHARE * self._areas.sum():
            yield (
                f"{unseen.sum() / self._areas.sum():.0%} of the area found is in {len(unseen):,} array(s) "
                "larger than any in the calibration, so their existence probability is extrapolated. "
                "Check the largest arrays by eye."
            )
