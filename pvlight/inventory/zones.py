"""Which zone each array is in, and the totals of each zone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from pandas import DataFrame, Index, Series, factorize
from shapely import Geometry

from pvlight.errors import InputError, warn
from pvlight.geo.georeference import Georeference
from pvlight.geo.vector_files import as_text
from pvlight.geo.vectors import Vectors, clipped, intersections, read_named
from pvlight.inventory.searched import SearchedGround
from pvlight.inventory.summary import UNCHECKED

_OUTSIDE, _UNNAMED = "(no zone)", "(no name)"
ZONE_TYPES = {
    "zone": "str",
    "arrays": "Int64",
    "modules": "Int64",
    "modules_expected": "Int64",
    "kwp_interval": "str",
    "no_interval_because": "str",
}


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
        shared = np.flatnonzero(np.bincount(arrays)[arrays] > 1)
        twice = 0
        for array, own in _grouped(shared, arrays):
            held = {zone: shapely.union_all(pieces[parts]).area for zone, parts in _grouped(own, owners)}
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

    def areas_within(self, area: Geometry) -> NDArray[np.float64]:
        return np.bincount(self.owners, shapely.area(clipped(self.polygons, area))).astype(float)

    def totals(
        self, arrays: DataFrame, ground: SearchedGround | None, estimates: DataFrame | None
    ) -> DataFrame:
        """Return a row for each zone, and one for the arrays outside all zones if there are any.

        Args:
            ground: The ground that was searched, if that is known.
            estimates: What a check says: a row for each zone, and a last for what lies in none.
        """
        outside = len(self.names)
        mapped_areas = self.areas_within(ground.area) if ground else np.full(outside, np.nan)
        amounts = arrays.assign(arrays=1)[["arrays", "area_m2", "modules", "kwp"]]
        sums = amounts.groupby(self.numbers(arrays["zone"])).sum()
        table = sums.reindex(range(outside + 1), fill_value=0).round({"area_m2": 3, "kwp": 6})
        table.insert(0, "zone", [*self.names, _OUTSIDE])
        table["mapped_share"] = np.append(np.minimum(mapped_areas / self.areas, 1).round(3), np.nan)
        if estimates is None:
            estimates = without_estimates(outside + 1, UNCHECKED["no_interval_because"])
        table = table.join(estimates)
        has_outside = table["arrays"][outside] > 0 or table["kwp_expected"][outside] > 0
        table = table.astype(
            {name: kind for name, kind in ZONE_TYPES.items() if kind == "Int64" and name in table}
        )
        # Nothing is known of a zone that was not mapped, so it is empty and not 0.
        unmapped = np.flatnonzero(mapped_areas == 0)
        table.loc[unmapped, table.columns.drop(["zone", "mapped_share"])] = np.nan
        table.loc[unmapped, "no_interval_because"] = "the zone was not mapped"
        return table if has_outside else table[:outside]


def without_estimates(rows: int, because: str | None) -> DataFrame:
    """Return the columns of the estimates that every table of zones has, empty."""
    table = DataFrame(np.nan, range(rows), ["kwp_expected", "kwp_interval", "kwp_low", "kwp_high"])
    return table.assign(kwp_interval=as_text(table["kwp_interval"]), no_interval_because=because)


def _grouped(positions: Iterable[int], keys: NDArray[np.intp]) -> Iterator[tuple[int, list[int]]]:
    """Yield each key that ``keys`` has at the ``positions``, in ascending order, with those positions."""
    for key, members in groupby(sorted(positions, key=keys.__getitem__), key=keys.__getitem__):
        yield key, list(members)


def read_zones(source: Vectors | None, field: str | None, grid: Georeference) -> Zones | None:
    if source is None:
        if field:
            raise InputError("--zone-field needs the file of zones: --zones FILE.")
        return None
    polygons, names, areas = read_named(source, "--zone-field", field or "", grid)
    owners, distinct = factorize(Series([name or _UNNAMED for name in names]))
    return Zones(list(distinct), polygons, owners, np.bincount(owners, areas).clip(min=1e-9))
