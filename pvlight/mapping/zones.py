"""Which zone each array is in, and the totals of each zone."""

from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import csr_array

from pvlight.arrays.metrics import Assumptions
from pvlight.errors import warn
from pvlight.geo.vectors import read_zones
from pvlight.mapping.arrays import Arrays
from pvlight.mapping.blocks import clipped
from pvlight.mapping.extent import Extent

HEADER = ["zone", "arrays", "area_m2", "modules", "kwp", "mapped_share"]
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
        mapped = np.bincount(self.owners, shapely.area(clipped(self.polygons, extent.footprint)))
        self.mapped_shares = (mapped / np.bincount(self.owners, areas).clip(min=1e-9)).clip(max=1).round(3)

    def of(self, outlines: NDArray[np.object_]) -> NDArray[np.object_]:
        """The name of the zone that holds most of each outline; None if it lies mostly outside all zones."""
        polygons, arrays = shapely.STRtree(outlines).query(self.polygons, predicate="intersects")
        shapely.prepare(self.polygons)
        crossing = ~shapely.contains(self.polygons[polygons], outlines[arrays])
        shares, cut = np.ones(len(arrays)), outlines[arrays[crossing]]
        shares[crossing] = shapely.area(
            shapely.intersection(cut, self.polygons[polygons[crossing]])
        ) / shapely.area(cut)
        table = csr_array((shares, (arrays, self.owners[polygons])), (len(outlines), len(self.numbers)))
        if twice := ((table > 0.6).sum(axis=1) > 1).sum():
            warn(
                f"Zones of {self.path} overlap, and {twice:,} arrays lie in several. Each counts once, for "
                "the zone that holds most of it, or else comes first in the file."
            )
        names = np.array([*self.numbers, None], dtype=object)
        return (
            names[np.where(table.sum(axis=1) >= 0.5, table.argmax(axis=1), -1)]
            if len(outlines)
            else names[:0]
        )

    def totals(self, arrays: Arrays, assumptions: Assumptions) -> list[list[object]]:
        """A row of ``HEADER`` for each zone, and one for the arrays outside all, if there are any."""
        outside = len(self.numbers)
        owners = np.array([self.numbers.get(name, outside) for name in arrays.columns["zone"]], dtype=int)
        sums = (
            np.bincount(owners, weights, outside + 1).tolist()
            for weights in (None, arrays.columns["area_m2"], arrays.columns["modules"])
        )
        rows = [
            [name, count, round(float(area), 3), int(modules), assumptions.kwp(modules), share]
            for name, share, count, area, modules in zip(
                [*self.numbers, _OUTSIDE], [*self.mapped_shares.tolist(), None], *sums, strict=True
            )
        ]
        return rows if outside in owners else rows[:-1]
