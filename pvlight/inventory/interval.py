"""The capacity that a calibration expects on a map, in total and by zone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pvlight.inference.existence import FAR_PV_SHARE, UNSEEN_SHARE, ArrayCalibration, Floats

_CURE = "Checking a sample of the map gives one: `pvlight sample MAP OUT`"


class Kwp(NamedTuple):
    """An expected capacity in kWp, and its interval or the reason why it has none."""

    expected: float | None
    interval: list[float] | None
    no_interval_because: str | None


class Expectation:
    """Allows for false and missed arrays, given all arrays that were found, before any filter.

    Args:
        areas, searched: The arrays' areas and the area that was searched, in the model's pixels.
        existence: The arrays' existence probabilities.
        kwp_per_pixel, tilt_factors: The capacity at the assumed tilt, and each array's multiple of it.
    """

    def __init__(
        self,
        fit: ArrayCalibration,
        areas: Floats,
        existence: Floats,
        searched: float,
        kwp_per_pixel: float,
        tilt_factors: Floats,
    ) -> None:
        self._fit, self._searched, self._kwp_per_pixel = fit, searched, kwp_per_pixel
        self._areas, self._existence, self._tilt_factors = areas, existence, tilt_factors
        self.total = self._estimate(np.arange(len(areas)), searched, "map", fit.no_interval_because)

    @property
    def beats_outlines(self) -> bool:
        """Whether the calibration shows that its total is nearer the truth than the sum of the outlines."""
        return bool(self.total.interval) and self._fit.corrects_a_bias

    def by_zone(self, members: Sequence[NDArray[np.intp]], shares: Floats) -> list[Kwp]:
        """Estimate each zone from the indices of its arrays and its share of the area searched.

        Each zone has its own density of PV. All are then scaled by one factor, to add up to the total.
        """
        if self.total.expected is None:
            return [self.total] * len(members)
        zones = [
            self._estimate(own, share * self._searched, "zone", self.total.no_interval_because, digits=9)
            for own, share in zip(members, shares, strict=True)
        ]
        scale = self.total.expected / (sum(zone.expected or 0 for zone in zones) or np.inf) or 1
        return [
            Kwp(
                round((expected or 0) * scale, 2),
                interval and [round(end * scale, 2) for end in interval],
                because,
            )
            for expected, interval, because in zones
        ]

    def _estimate(
        self, arrays: NDArray[np.intp], searched: float, what: str, because: str | None, digits: int = 2
    ) -> Kwp:
        capacity, likeness = self._fit.capacity, self._fit.likeness
        if not self._searched:
            return Kwp(None, None, because or "no pixel was mapped")
        counted = arrays[self._areas[arrays] >= self._fit.min_area]
        areas, existence = self._areas[counted], self._existence[counted]
        if (
            capacity
            and likeness
            and not because
            and (unlike := likeness.why_unlike(capacity, areas, existence, searched))
        ):
            because = f"the {what} is unlike the calibration data: {unlike}"
        if because and not because.endswith(_CURE):
            because = f"{because}. {_CURE}"
        if not capacity:
            return Kwp(None, None, because)
        expected, interval = capacity.of_map(areas, existence, searched, self._tilt_factors[counted])
        kwp, *ends = (round(area * self._kwp_per_pixel, digits) for area in (expected, *(interval or ())))
        return Kwp(kwp, None if because else ends, because)

    def cautions(self) -> Iterator[str]:
        """Yield how the map is unlike the calibration data."""
        if not ((fitted_share := self._fit.pv_share) and self._searched):
            return
        area, counted = self._areas.sum(), self._areas >= self._fit.min_area
        if capacity := self._fit.capacity:
            area = capacity.of_map(self._areas[counted], self._existence[counted], self._searched).expected
        if not 1 / FAR_PV_SHARE <= (share := area / self._searched) / fitted_share <= FAR_PV_SHARE:
            causes = "denser here, or many arrays are false"
            if share < fitted_share:
                causes = "sparser here, or many arrays are missed"
            yield (
                f"The density of the PV found, about {share:.2%} of the ground, is far from the "
                f"calibration's {fitted_share:.2%}: either PV is {causes}. The probabilities "
                "may not hold. Calibrate on tiles like this imagery."
            )
        unseen = self._areas[self._areas > (self._fit.capacity.largest if self._fit.capacity else np.inf)]
        if unseen.sum() > UNSEEN_SHARE * self._areas.sum():
            yield (
                f"{unseen.sum() / self._areas.sum():.0%} of the area found is in {len(unseen):,} array(s) "
                "larger than any in the calibration, so their existence probability is extrapolated. "
                "Check the largest arrays by eye."
            )
