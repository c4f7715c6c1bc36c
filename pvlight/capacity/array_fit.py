"""What a record knows of whole arrays, for one threshold."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pvlight.capacity.totals import MIN_GROUPS, MIN_GROUPS_WITH_PV, Capacity, Spread
from pvlight.capacity.existence import MIN_ARRAYS, MIN_REAL_ARRAYS, Existence, Floats


@dataclass(frozen=True)
class ArrayFit:
    """``existence`` and ``capacity`` are None if too few arrays were found.

    Attributes:
        method: whose probabilities were outlined. It moves an outline within the pixels, and so its area.
        cut: the raw logit at which the arrays were outlined.
        min_area: of the arrays that count, in the model's pixels.
        found, real, groups, groups_with_pv: how many it was fitted to.
    """

    method: str
    cut: float
    min_area: float
    found: int
    real: int
    groups: int
    groups_with_pv: int
    existence: Existence | None
    capacity: Capacity | None

    @classmethod
    def fit(
        cls,
        method: str,
        cut: float,
        min_area: float,
        found: NDArray[Any],
        searched: Floats,
        pv: Floats,
        missed: float,
    ) -> Self:
        """``found`` has each array's ``group``, ``area``, ``is_real`` and ``features``."""
        existence, capacity = Existence.fit(found["features"], found["is_real"]), None
        if existence:
            capacity = Capacity.fit(found, existence(found["features"]), searched, pv, missed)
        counts = len(found), int(found["is_real"].sum()), len(pv), int(np.count_nonzero(pv))
        return cls(method, cut, min_area, *counts, existence, capacity)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        fields = stored | {"capacity": stored["existence"] and stored["capacity"]}
        if stored["existence"]:
            factors = dict(stored["capacity"])
            spread = factors.pop("spread")
            numbers = [stored["min_area"], *factors.values(), *(spread or {}).values()]
            if not all(0 <= number < np.inf for number in numbers):
                raise ValueError("a capacity's factors must be finite and not negative")
            fields["existence"] = Existence(**stored["existence"])
            fields["capacity"] = Capacity(**factors, spread=spread and Spread(**spread))
        return cls(**fields)

    def model(self) -> "ArrayModel":
        if not (self.existence and self.capacity):
            return ArrayModel.none(
                f"the calibration found {self.found} arrays, {self.real} of them real, and it takes "
                f"{MIN_ARRAYS} and {MIN_REAL_ARRAYS}. Calibrate on more labelled tiles"
            )
        because = (
            f"the calibration had {self.groups} group(s), {self.groups_with_pv} with PV, and it takes "
            f"{MIN_GROUPS} and {MIN_GROUPS_WITH_PV}. Calibrate on more groups"
        )
        return ArrayModel(
            self.existence, self.capacity, self.min_area, None, None if self.capacity.spread else because
        )


class ArrayModel(NamedTuple):
    """What a job can say of its arrays, and the reason for what it cannot."""

    existence: Existence | None
    capacity: Capacity | None
    min_area: float
    no_existence_because: str | None
    no_interval_because: str | None

    @classmethod
    def none(cls, because: str) -> Self:
        return cls(None, None, np.inf, because, because)
