"""From an outline on the ground to modules and kilowatts."""

import math
from dataclasses import dataclass

import numpy as np
import shapely
from shapely import Polygon

from pvlight.errors import check_range


@dataclass(frozen=True)
class Assumptions:
    """What an outline cannot tell. Every module count and capacity rests on these."""

    module_length_m: float
    module_width_m: float
    module_wp: float
    tilt_deg: float
    min_area_m2: float

    def __post_init__(self) -> None:
        check_range("The module's length in metres", self.module_length_m, 0.1, 5)
        check_range("The module's width in metres", self.module_width_m, 0.1, 5)
        check_range("The module's power in Wp", self.module_wp, 5, 2000)
        check_range("The tilt in degrees", self.tilt_deg, 0, 80)
        check_range("The minimum area in m²", self.min_area_m2, 0, 1e6)

    @property
    def modules_per_m2(self) -> float:
        """Of plan area."""
        return 1 / (math.cos(math.radians(self.tilt_deg)) * self.module_length_m * self.module_width_m)

    @property
    def kwp_per_m2(self) -> float:
        return self.modules_per_m2 * self.module_wp / 1000

    def kwp(self, modules: int) -> float:
        return round(modules * self.module_wp / 1000, 6)


@dataclass(frozen=True)
class ArrayMetrics:
    """``orientation_deg`` is the long axis, from 0 to under 180, clockwise from true north."""

    area_m2: float
    length_m: float
    width_m: float
    orientation_deg: float
    modules: int
    kwp: float


def measure(outline: Polygon, assumptions: Assumptions) -> ArrayMetrics:
    """``outline`` is in metres east and north."""
    corners = shapely.get_coordinates(shapely.oriented_envelope(outline))
    short, long = sorted(np.diff(corners[:3], axis=0), key=lambda side: math.hypot(*side))
    area = round(outline.area, 3)
    modules = round(area * assumptions.modules_per_m2)
    return ArrayMetrics(
        area_m2=area,
        length_m=round(math.hypot(*long), 3),
        width_m=round(math.hypot(*short), 3),
        orientation_deg=round(math.degrees(math.atan2(*long)) % 180, 2) % 180,
        modules=modules,
        kwp=assumptions.kwp(modules),
    )
