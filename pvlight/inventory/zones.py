"""Which zone each array is in, and the totals of each zone."""

from itertools import groupby
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from pvlight.inventory.measuring import Assumptions
from pvlight.errors import warn
from pvlight.geo.vectors import read_zones
from pvlight.mapping.collecting import Arrays
from pvlight.mapping.blocks import clipped
from pvlight.capacity.expectation import Expectation
from pvlight.mapping.extent import Extent

HEADER = ["zone", "arrays", "area_m2", "modules", "kwp", "mapped_share"]
HEADER += ["kwp_expected", "kwp_interval", "kwp_low", "kwp_high"]
_OUTSIDE, _UNNAMED = "(no zone)", "(no name)"


class Zones:
    """Polygons of one name are one zone. Zones keep the file's order."""

    def __init__(self, path: Path, field: str, extent: Extent) -> None:
        self.path = path
        self.polygons, names, areas = read_zones(path, field, extent.grid)
        self.numbers: dict[str, int] = {}
        self.owners = np.array(
            [self.numbers.setdefault(name or _UNNAMED, len(self.numbers)) for name in names]
        )
        self.areas = np.bincount(self.owners, areas).clip(min=1e-9)

    def of(self, outlines: NDArray[np.object_]) -> NDArray[np.object_]:
        """The name of the zone that holds most of each outline; None if it lies mostly outside all zones."""
        polygons, arrays = shapely.STRtree(outlines).query(self.polygons, predicate="intersects")
        pieces, owners = clipped(outlines[arrays], self.polygons[polygons]), self.owners[polygons]
        areas, zones, covered = shapely.area(outlines), np.full(len(outlines), -1), np.zeros(len(outlines))
        zones[arrays], covered[arrays] = owners, shapely.area(pieces)
        # Polygons may overlap or be in the file twice, so an array's pieces are united, never added.
        several, twice = np.flatnonzero(np.bincount(arrays)[arrays] > 1), 0
        for array, members in groupby(sorted(several, key=arrays.__getitem__), key=arrays.__getitem__):
            own = np.array(list(members))
            held = {
                one: shapely.union_all(pieces[own[owners[own] == one]]).area for one in np.unique(owners[own])
            }
            zones[array] = max(held, key=lambda one: round(held[one] / areas[array], 6))
            covered[array] = shapely.union_all(pieces[own]).area
            twice += sum(held.values()) - covered[array] > 0.1 * areas[array]
        if twice:
            warn(
                f"Zones of {self.path} overlap, and {twice:,} arrays lie in several. Each counts once, for "
                "the zone that holds most of it, or else comes first in the file."
            )
        return np.array([*self.numbers, None], dtype=object)[np.where(covered >= areas / 2, zones, -1)]

    def totals(
        self,
        arrays: Arrays,
        kept: NDArray[np.bool_],
        expectation: Expectation,
        assumptions: Assumptions,
        mapped: Geometry,
    ) -> list[list[object]]:
        """A row of ``HEADER`` for each zone, and one for the arrays outside all, if there are any."""
        areas = np.bincount(self.owners, shapely.area(clipped(self.polygons, mapped)))
        shares, searched = areas / self.areas, np.minimum(areas / mapped.area, 1)
        outside = len(self.numbers)
        owners = np.array([self.numbers.get(name, outside) for name in arrays.columns["zone"]], dtype=int)
        members = np.split(np.argsort(owners), np.cumsum(np.bincount(owners, minlength=outside + 1))[:-1])
        rows, estimates = [], expectation.by_zone(members, np.r_[searched, max(0, 1 - searched.sum())])
        for name, share, own, kwp in zip(
            [*self.numbers, _OUTSIDE], [*shares.tolist(), None], members, estimates, strict=True
        ):
            area, modules = (
                arrays.columns[key][own[kept[own]]].sum().item() for key in ("area_m2", "modules")
            )
            expected, interval = kwp if share != 0 else (None, None)
            if share is not None or kept[own].any() or expected:
                found = int(kept[own].sum()), round(area, 3), modules, assumptions.kwp(modules)
                estimate = expected, interval and str(interval), *(interval or (None, None))
                rows.append([name, *found, share and round(min(share, 1.0), 3), *estimate])
        return rows
