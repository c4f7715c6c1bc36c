"""The capacity that is really there, in all and by zone."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pvlight.arrays.metrics import Assumptions
from pvlight.calibration.arrays import ArrayModel
from pvlight.calibration.capacity import FAR_PV_SHARE
from pvlight.mapping.arrays import EXISTENCE, Arrays


class Expectation:
    """From all ``arrays`` that were found in so many ``searched`` pixels, before any filter.

    The chances are adjusted once, for the whole map, so that zones add up to it.
    """

    def __init__(
        self, arrays: Arrays, model: ArrayModel, searched: int, pixel_m2: float, assumptions: Assumptions
    ) -> None:
        self._capacity, self._searched = model.capacity, searched
        self._kwp_per_pixel = assumptions.kwp_per_m2 * pixel_m2
        self._areas, self._chances = arrays.columns["area_m2"] / pixel_m2, np.zeros(len(arrays.outlines))
        if model.capacity:
            counts = self._areas >= model.min_area
            self._chances[counts] = model.capacity.adjusted(arrays.columns[EXISTENCE][counts], searched)

    def kwp(self, members: NDArray[np.intp] | slice = slice(None)) -> tuple[float | None, list[float] | None]:
        """The expected capacity and its interval, where these arrays were found."""
        if not (self._capacity and self._searched):
            return None, None
        expected, interval = self._capacity.estimate(self._areas[members], self._chances[members])
        kwp, *ends = (round(area * self._kwp_per_pixel, 2) for area in (expected, *(interval or ())))
        return kwp, ends or None

    def density_cautions(self, fitted_share: float | None) -> Iterator[str]:
        """``fitted_share`` is the share of PV in the calibration's pixels."""
        if not (fitted_share and self._searched):
            return
        area = (
            self._capacity.estimate(self._areas, self._chances).expected
            if self._capacity
            else self._areas.sum()
        )
        if not 1 / FAR_PV_SHARE <= (share := area / self._searched) / fitted_share <= FAR_PV_SHARE:
            yield (
                f"The PV density here, about {share:.2%} of the ground, is far from the calibration's "
                f"{fitted_share:.2%}, so probabilities read too {'low' if share > fitted_share else 'high'} "
                "and an interval may not hold. Calibrate on tiles like this imagery."
            )
