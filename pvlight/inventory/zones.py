"""Which zone each array is in, and the totals of each zone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from pandas import DataFrame, Index, Series, factorize
from shapely import Geometry

from pvlight.errors import InputError, warn
from pvlight.geo.georeference import Georeference
from pvlight.geo.vectors import Vectors, clipped, intersections, read_named

_OUTSIDE, _UNNAMED = "(no zone)", "(no name)"
ZONE_TYPES = {
    "zone": "str",
    "arrays": "Int64",
    "modules": "Int64",
    "kwp_interval": "str",
    "no_interval_because": "str",
}


class Kwp(NamedTuple):
    """An expected capacity in kWp, and its interval or the reason why it has none."""

    expected: float | None
    interval: list[float] | None
    no_interval_because: str | None


@dataclass(frozen=True, eq=False)
class Zones:
    """Named areas in the pixels of a grid. Polygons of one name are one zone, in the order of the source.

    Attributes:
        polygons, owners: The polygons as far as they lie on the grid, and the number of each one's zone.
        areas: Each zone's whole area, beyond the grid too.
    """

    names: list[str]
    polygons: NDArray[np.object_]
    owners: NDArray[np.intp]
    areas: NDArray[np.float64]

    def to_dict(self) -> dict[str, Any]:
        polygons = shapely.to_wkb(self.polygons, hex=True).tolist()
        return {
            "names": self.names,
            "polygons": polygons,
            "owners": self.owners.tolist(),
            "areas": self.areas.tolist(),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(
            stored["names"],
            shapely.from_wkb(stored["polygons"]),
            np.array(stored["owners"]),
            np.array(stored["areas"]),
        )

    def of(self, outlines: NDArray[np.object_]) -> NDArray[np.object_]:
        """Return the zone that holds most of each outline, or None if it lies mostly outside all zones."""
        polygons, arrays = shapely.STRtree(outlines).query(self.polygons, predicate="intersects")
        pieces, owners = intersections(outlines[arrays], self.polygons[polygons]), self.owners[polygons]
        areas, zones, covered = shapely.area(outlines), np.full(len(outlines), -1), np.zeros(len(outlines))
        zones[arrays], covered[arrays] = owners, shapely.area(pieces)
        # Polygons may overlap or be in the file twice, so an array's pieces are united, never added.
        several, twice = np.flatnonzero(np.bincount(arrays)[arrays] > 1), 0
        for array, members in groupby(sorted(several, key=arrays.__getitem__), key=arrays.__getitem__):
            own = np.array(list(members))
            by_zone = groupby(sorted(own, key=owners.__getitem__), key=owners.__getitem__)
            held = {zone: shapely.union_all(pieces[list(parts)]).area for zone, parts in by_zone}
            zones[array] = max(held, key=lambda one: round(held[one] / areas[array], 6))
            covered[array] = shapely.union_all(pieces[own]).area
            twice += sum(held.values()) - covered[array] > 0.1 * areas[array]
        if twice:
            warn(
                f"The zones overlap, and {twice:,} arrays lie in several. Each counts once, for "
                "the zone that holds most of it, or else comes first in the file."
            )
        return np.array([*self.names, None], dtype=object)[np.where(covered > 0.499999 * areas, zones, -1)]

    def numbers(self, names: Series) -> NDArray[np.intp]:
        """Return the number of each zone in ``names``. No zone at all is the number after the last."""
        return Index(self.names).get_indexer(names) % (len(self.names) + 1)

    def members(self, names: Series) -> list[NDArray[np.intp]]:
        """Return the positions in ``names`` of each zone, and last those that lie in no zone."""
        owners = self.numbers(names)
        return np.split(
            np.argsort(owners), np.cumsum(np.bincount(owners, minlength=len(self.names) + 1))[:-1]
        )

    def mapped_areas(self, mapped: Geometry | None) -> NDArray[np.float64]:
        """Return how much of each zone lies in ``mapped``, or NaN if it is not known what was mapped."""
        if mapped is None:
            return np.full(len(self.names), np.nan)
        return np.bincount(self.owners, shapely.area(clipped(self.polygons, mapped))).astype(float)

    def totals(
        self, arrays: DataFrame, mapped_areas: NDArray[np.float64], estimates: Sequence[Kwp]
    ) -> DataFrame:
        """Return a row for each zone, and one for the arrays outside all zones if there are any."""
        outside = len(self.names)
        sums = (
            arrays[["area_m2", "modules", "kwp"]].assign(arrays=1).groupby(self.numbers(arrays["zone"])).sum()
        )
        table = sums.reindex(range(outside + 1), fill_value=0).round({"area_m2": 3, "kwp": 6})
        table = table[["arrays", "area_m2", "modules", "kwp"]].assign(
            mapped_share=np.r_[np.minimum(mapped_areas / self.areas, 1).round(3), np.nan],
            kwp_expected=np.array([one.expected for one in estimates], float),
            kwp_interval=[one.interval and str(one.interval) for one in estimates],
        )
        table[["kwp_low", "kwp_high"]] = np.array([one.interval or (None, None) for one in estimates], float)
        table["no_interval_because"] = [one.no_interval_because for one in estimates]
        table.insert(0, "zone", [*self.names, _OUTSIDE])
        has_outside = table["arrays"][outside] or table["kwp_expected"][outside] > 0
        # Nothing is known of a zone that was not mapped, so it is empty and not 0.
        table, unmapped = table.astype(ZONE_TYPES), np.flatnonzero(mapped_areas == 0)
        table.loc[unmapped, table.columns.drop(["zone", "mapped_share"])] = None
        table.loc[unmapped, "no_interval_because"] = "the zone was not mapped"
        return table if has_outside else table[:outside]


def read_zones(source: Vectors | None, field: str | None, grid: Georeference) -> Zones | None:
    if source is None:
        if field:
            raise InputError("--zone-field needs the file of zones: --zones FILE.")
        return None
    polygons, names, areas = read_named(source, "--zone-field", field or "", grid)
    owners, distinct = factorize(Series([name or _UNNAMED for name in names]))
    return Zones(list(distinct), polygons, owners, np.bincount(owners, areas).clip(min=1e-9))
