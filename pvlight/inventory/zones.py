"""Which zone each array is in, and the totals of each zone."""

from itertools import groupby

import numpy as np
import shapely
from numpy.typing import NDArray
from pandas import DataFrame, Series
from shapely import Geometry

from pvlight.capacity.expectation import Expectation
from pvlight.errors import InputError, warn
from pvlight.geo.clipping import clipped, intersections
from pvlight.geo.georeference import Georeference
from pvlight.geo.vectors import Vectors, read_named, source_name

_OUTSIDE, _UNNAMED = "(no zone)", "(no name)"


class Zones:
    """Named areas in the pixels of a grid. Polygons of one name are one zone, in the order of the source."""

    def __init__(self, source: Vectors, field: str, grid: Georeference) -> None:
        self.name = source_name(source)
        self.polygons, names, areas = read_named(source, field, grid)
        self.numbers: dict[str, int] = {}
        self.owners = np.array(
            [self.numbers.setdefault(name or _UNNAMED, len(self.numbers)) for name in names]
        )
        self.areas = np.bincount(self.owners, areas).clip(min=1e-9)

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
                f"Zones of {self.name} overlap, and {twice:,} arrays lie in several. Each counts once, for "
                "the zone that holds most of it, or else comes first in the file."
            )
        return np.array([*self.numbers, None], dtype=object)[np.where(covered >= areas / 2, zones, -1)]

    def totals(
        self, arrays: DataFrame, kept: Series, expectation: Expectation, mapped: Geometry
    ) -> DataFrame:
        """Return a row for each zone, and one for the arrays outside all zones if there are any."""
        areas = np.bincount(self.owners, shapely.area(clipped(self.polygons, mapped)))
        searched, outside = np.minimum(areas / mapped.area, 1), len(self.numbers)
        owners = arrays["zone"].map(self.numbers).fillna(outside).to_numpy(int)
        sums = arrays[["area_m2", "modules", "kwp"]].assign(arrays=1)[kept].groupby(owners[kept]).sum()
        table = sums.reindex(range(outside + 1), fill_value=0).round({"area_m2": 3, "kwp": 6})
        table = table[["arrays", "area_m2", "modules", "kwp"]]
        table.insert(0, "zone", [*self.numbers, _OUTSIDE])
        table["mapped_share"] = np.r_[np.minimum(areas / self.areas, 1).round(3), np.nan]

        members = np.split(np.argsort(owners), np.cumsum(np.bincount(owners, minlength=outside + 1))[:-1])
        estimates = expectation.by_zone(members, np.r_[searched, max(0, 1 - searched.sum())])
        for unmapped in np.flatnonzero(areas == 0):
            estimates[unmapped] = None, None
        table["kwp_expected"] = np.array([expected for expected, _ in estimates], float)
        table["kwp_interval"] = Series([interval and str(interval) for _, interval in estimates], dtype="str")
        table[["kwp_low", "kwp_high"]] = np.array([one or (None, None) for _, one in estimates], float)
        return table if table["arrays"][outside] or table["kwp_expected"][outside] > 0 else table[:outside]


def read_zones(source: Vectors | None, field: str | None, grid: Georeference) -> Zones | None:
    if source is None and field:
        raise InputError("--zone-field needs the file of zones: --zones FILE.")
    return None if source is None else Zones(source, field or "", grid)
