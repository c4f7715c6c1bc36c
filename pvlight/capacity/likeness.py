"""Testing whether a map is like the calibration data, by how much that data's own groups differ."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pvlight.capacity.existence import Floats
from pvlight.capacity.totals import FAR_PV_SHARE, Capacity

# In standard errors. Imagery that a model has not seen makes it less sure, so that side is tested at 5%.
# Being surer than usual, or having another density, is more often harmless, and is tested at 1%.
_LESS_SURE, _OTHERWISE = 1.645, 2.326
# Arrays larger than any in the calibration matter once they hold this share of the area found.
UNSEEN_SHARE = 0.05
# Like imagery often has an array that is a little larger, so only those this many times as large count.
_FAR_LARGER = 1.5


@dataclass(frozen=True)
class Likeness:
    """What is usual in the calibration data. The variances come from whole groups, whose arrays err together.

    Attributes:
        arrays, searched: The number of arrays found, and the area searched in the model's pixels.
        existence, existence_variance: Their mean existence probability, and its variance times ``arrays``.
        count_variance: The variance of the number of real arrays, per pixel searched.
    """

    arrays: float
    searched: float
    existence: float
    existence_variance: float
    count_variance: float

    @classmethod
    def fit(cls, groups: NDArray[Any], existence: Floats, searched: Floats) -> Self:
        """Fit to each array's group and existence probability, and each group's area ``searched``."""
        excess = np.bincount(groups, existence - existence.mean())
        surplus = np.bincount(groups, existence, len(searched)) - searched * existence.sum() / searched.sum()
        variances = excess @ excess / len(groups), surplus @ surplus / searched.sum()
        return cls(*map(float, (len(groups), searched.sum(), existence.mean(), *variances)))

    @classmethod
    def from_counts(cls, found: int, real: int, groups: int, density: float) -> Self:
        """Stand in for a fit of the first release, which kept only counts.

        Arrays are taken to vary as real and false ones do, and a group's density by as much as its mean.
        """
        mean = (real + 0.5) / (found + 1)
        return cls(found, real / density, mean, mean * (1 - mean), density * real / groups)

    def why_unlike(self, capacity: Capacity, areas: Floats, existence: Floats, searched: float) -> str | None:
        """Return how the arrays that were found in ``searched`` pixels stand out, or None if they do not."""
        if len(existence):
            # A mean of probabilities near 1 can vary so little that a meaningless difference would stand out.
            error = max(np.sqrt(self.existence_variance * (1 / len(existence) + 1 / self.arrays)), 0.01)
            if not -_LESS_SURE <= (existence.mean() - self.existence) / error <= _OTHERWISE:
                here, there = existence.mean(), self.existence
                return f"its mean existence probability is {here:.2f}, and that data's was {there:.2f}"
        count, usual = existence.sum(), capacity.density * searched
        error = np.sqrt(self.count_variance * searched * (1 + searched / self.searched))
        if abs(count - usual) > _OTHERWISE * error and not 1 / FAR_PV_SHARE <= count / usual <= FAR_PV_SHARE:
            return f"it has about {count:,.0f} real arrays where {usual:,.0f} would be usual"
        if (unseen := areas[areas > _FAR_LARGER * capacity.largest].sum()) > UNSEEN_SHARE * areas.sum():
            return f"{unseen / areas.sum():.0%} of its PV is in arrays far larger than any in that data"
        return None
