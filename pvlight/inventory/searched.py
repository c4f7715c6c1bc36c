"""The ground that a map searched: the one account of it, which arrays, zones, samples and changes all use.

Ground was searched if it lies in the area of interest, on a sheet that could be read, and shows something.
Every array of a map lies on it. Nothing is known of any other ground: no array there is missed, or gone.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from pvlight.geo.georeference import Georeference
from pvlight.geo.vectors import Polygons, clipped, united

# A shape was searched if this share of it was. Outlines of one array differ by about the rest.
_MIN_SHARE = 0.9
# A straight edge in one coordinate system is curved in another, by a millimetre over this length.
_STRAIGHT_M = 100


@dataclass(frozen=True, eq=False)
class SearchedGround:
    """The ``area`` that was searched. It and all other shapes are in the pixels of ``grid``."""

    grid: Georeference
    area: Geometry

    @property
    def area_m2(self) -> float:
        return self.area.area * self.grid.pixel_m2

    def clip(self, shapes: Polygons) -> Polygons:
        """Return the part of each shape that was searched."""
        return clipped(shapes, self.area)

    def covers(self, shapes: NDArray[np.object_]) -> NDArray[np.bool_]:
        """Return which points were searched, and which polygons were, but for a tenth at most."""
        parts = self.clip(shapes)
        return ~shapely.is_empty(parts) & (shapely.area(parts) >= _MIN_SHARE * shapely.area(shapes))

    def on(self, grid: Georeference) -> Self:
        """Return the same ground in the pixels of another grid."""
        parts = shapely.get_parts(self.area)
        if grid.crs != self.grid.crs:
            parts = shapely.segmentize(parts, _STRAIGHT_M / self.grid.pixel_m2**0.5)
        parts = grid.to_pixels(self.grid.project(parts, grid.crs), grid.crs)
        parts = parts[np.isfinite(shapely.bounds(parts)).all(axis=1)]
        return type(self)(grid, united(shapely.make_valid(parts, method="structure")))

    def to_dict(self) -> dict[str, Any]:
        return {"grid": self.grid.to_dict(), "area": self.area.wkb_hex}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(Georeference.from_dict(stored["grid"]), shapely.from_wkb(stored["area"]))
