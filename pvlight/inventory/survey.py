"""From outlines to a PVMap: the steps that `vectorize`, `measure` and `estimate` share.

They measure the outlines, select the arrays to keep, compare them with an earlier map, and total them.
All shapes are in the pixels of one grid, until the last step converts them.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, Series
from shapely import Geometry

from pvlight.errors import warn_each
from pvlight.geo.exports import rounded
from pvlight.geo.georeference import CRS, Georeference
from pvlight.geo.vectors import Polygons
from pvlight.inventory.arrays import EXISTENCE, MEASURED, ROOF_FIELDS, Assumptions, measure_sizes
from pvlight.inventory.backdrop import Backdrop
from pvlight.inventory.changes import Changes
from pvlight.inventory.energy import Weather, yearly_output
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.layers import Layers
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.roofs import (
    Roofs,
    face_table,
    fit_roofs,
    roof_fields,
    roof_findings,
    surface_cautions,
    tilts_of,
)
from pvlight.inventory.summary import UNCHECKED, Check, Findings, Provenance, summarize
from pvlight.inventory.zones import Zones


@dataclass(frozen=True, eq=False)
class Arrays:
    """Measured arrays: a row of the ``table`` for each, indexed from 0, and the roof that each lies on."""

    table: GeoDataFrame
    roofs: Roofs

    def __len__(self) -> int:
        return len(self.table)

    @property
    def outlines(self) -> Polygons:
        return self.table.geometry.to_numpy()

    def rows(self, chosen: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        """Return the arrays that a mask or a list of positions chooses."""
        return type(self)(self.table.iloc[chosen].reset_index(drop=True), self.roofs[chosen])


class _Yields(NamedTuple):
    kwh: NDArray[np.float64]
    by_zone: DataFrame
    findings: Findings


@dataclass(frozen=True, eq=False)
class Survey:
    """All that a map needs besides its outlines. They lie on ``grid``, and the map will be in ``crs``."""

    grid: Georeference
    crs: CRS
    assumptions: Assumptions
    zones: Zones | None
    layers: Layers

    def measure(self, found: GeoDataFrame) -> Arrays:
        """Give outlines their sizes, zones, tilts and capacities. They keep their other fields."""
        outlines = found.geometry.to_numpy()
        table = found.reset_index(drop=True).assign(**measure_sizes(outlines, self.grid))
        if self.zones:
            table["zone"] = Series(self.zones.of(outlines), dtype="str")
        return self.count_modules(table)

    def count_modules(self, table: GeoDataFrame) -> Arrays:
        """Give arrays that have their sizes their tilts, and the modules and the capacity at those."""
        roofs = fit_roofs(table.geometry.to_numpy(), self.layers.surface, self.assumptions.tilt_deg)
        per_m2 = self.assumptions.modules_per_m2(tilts_of(roofs))
        modules = (table["area_m2"] * per_m2).round().astype("int64")
        table = table.assign(modules=modules, kwp=(modules * self.assumptions.module_wp / 1000).round(6))
        if self._states_tilts:
            table = table.assign(**roof_fields(roofs))
        return Arrays(table, roofs)

    def select(self, arrays: Arrays, min_existence: float | None = None) -> tuple[Arrays, Arrays]:
        """Return the arrays that are large and likely enough to keep, and those that are dropped."""
        is_kept = arrays.table["area_m2"] >= self.assumptions.min_area_m2
        if min_existence:
            is_kept &= arrays.table[EXISTENCE] >= min_existence
        return arrays.rows(is_kept.to_numpy()), arrays.rows(~is_kept.to_numpy())

    def compare(self, kept: Arrays, dropped: Arrays, area: Geometry | None) -> Changes | None:
        """Compare the arrays of a map that covers ``area`` with the earlier map's, if there is one."""
        if not self.layers.earlier:
            return None
        changes = self.layers.earlier.compare(kept.table, area)
        # An array that is too small to keep, or that was found again and then dropped, is not gone.
        is_gone = changes.gone["area_m2"].to_numpy() >= self.assumptions.min_area_m2
        _, found_again = changes.gone.sindex.query(dropped.outlines, "intersects")
        is_gone[found_again] = False
        return changes.where_searched(is_gone)

    def to_map(
        self,
        arrays: Arrays,
        provenance: Provenance,
        backdrop: Backdrop,
        frame: SamplingFrame | None,
        changes: Changes | None,
        check: Check | None = None,
    ) -> PVMap:
        """Add yields, buildings and changes to the arrays, and total them. They are numbered if need be."""
        layers, table, findings = self.layers, arrays.table.copy(), Findings()
        if "id" not in table:
            table["id"] = np.arange(len(table)) + 1
        zones = self._zone_totals(table, frame, check)
        buildings = None
        if sources := layers.sources.to_dict():
            findings["layers"] = sources
        if layers.surface:
            warn_each(surface_cautions(layers.surface, arrays.outlines, arrays.roofs))
            findings |= roof_findings(arrays.roofs, table["kwp"])
        if layers.weather:
            yields = self._yields(arrays, layers.weather)
            table["kwh_per_year"] = yields.kwh
            findings |= yields.findings
            if zones is not None:  # A zone that was not mapped stays empty.
                zones = zones.join(yields.by_zone.reindex(zones.index[zones["arrays"].notna()]))
        if layers.buildings:
            totals = layers.buildings.totals(table, self.zones is not None, layers.weather is not None)
            table["building"] = totals.main
            buildings = totals.table
            findings |= totals.findings
        if changes:
            table = table.assign(**changes.fields)
            findings["change"] = changes.figures(table["kwp"])

        crs_name, is_placed = self.crs.to_string(), self.grid.placed
        return PVMap(
            self._projected(self._in_order(table)),
            zones,
            summarize(table, self.assumptions, crs_name, is_placed, provenance, findings, check),
            buildings=buildings,
            gone=self._projected(changes.gone) if changes else None,
            frame=None if check else frame,  # A corrected map cannot be sampled again.
            grid=self.grid,
            backdrop=backdrop,
            layers_in_memory=layers.sources.in_memory(),
        )

    @property
    def _states_tilts(self) -> bool:
        return bool(self.layers.surface or self.layers.weather)

    def _zone_totals(
        self, table: DataFrame, frame: SamplingFrame | None, check: Check | None
    ) -> DataFrame | None:
        if not self.zones:
            return None
        estimates = check.zones if check else [UNCHECKED] * (len(self.zones.names) + 1)
        return self.zones.totals(table, frame.searched_area if frame else None, estimates)

    def _yields(self, arrays: Arrays, weather: Weather) -> _Yields:
        zone_numbers, zone_count = np.zeros(len(arrays), int), 1
        if self.zones:
            zone_numbers, zone_count = self.zones.numbers(arrays.table["zone"]), len(self.zones.names) + 1
        faces, losses = face_table(arrays.roofs, arrays.table["kwp"]), self.layers.sources.losses_percent
        output = yearly_output(weather, faces, zone_numbers, zone_count, losses)
        kwh = output.kwh.round(1)
        by_zone = {
            "kwh_per_year": np.bincount(zone_numbers, kwh, zone_count).round(1),
            "peak_kw": output.zone_peaks_kw.round(2),
        }
        findings = Findings(
            kwh_per_year=round(float(kwh.sum()), 1),
            peak_kw=round(output.peak_kw, 2),
            weather={
                "file": weather.name,
                "latitude": weather.latitude,
                "longitude": weather.longitude,
                "losses_percent": float(losses),
                "assumed_azimuth_deg": weather.assumed_azimuth_deg,
            },
        )
        return _Yields(kwh, DataFrame(by_zone, dtype=float), findings)

    def _in_order(self, table: GeoDataFrame) -> GeoDataFrame:
        first = ["id", *MEASURED, *(ROOF_FIELDS if self._states_tilts else [])]
        return table[[*first, *table.columns.drop([*first, "geometry"]), "geometry"]]

    def _projected(self, shapes: GeoDataFrame) -> GeoDataFrame:
        on_map = rounded(self.grid.project(shapes.geometry.to_numpy(), self.crs), self.crs)
        return shapes.set_geometry(on_map, crs=self.crs)
