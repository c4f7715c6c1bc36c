"""From outlines to a PVMap: the steps that `vectorize`, `measure` and `estimate` share.

They measure the outlines, select the arrays to keep, add what each further input says, and total them.
All shapes are in the pixels of one grid, until the last step converts them.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, Series

from pvlight.errors import issued_warnings, warn, warn_each
from pvlight.geo.exports import rounded
from pvlight.geo.georeference import CRS, Georeference
from pvlight.geo.vector_files import as_text
from pvlight.geo.vectors import Polygons, intersections
from pvlight.inventory.arrays import (
    EXISTENCE,
    MEASURED,
    ROOF_FIELDS,
    Assumptions,
    layer_fields,
    measure_sizes,
)
from pvlight.inventory.backdrop import Backdrop
from pvlight.inventory.buildings import Buildings
from pvlight.inventory.changes import Changes, EarlierMap
from pvlight.inventory.edits import marks_of
from pvlight.inventory.energy import yearly_output
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.layers import INPUTS, TOTALS, Layers
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.roofs import (
    Roofs,
    face_table,
    fit_roofs,
    roof_fields,
    roof_findings,
    roofs_to_dict,
    tilts_of,
    usual_roof,
)
from pvlight.inventory.searched import SearchedGround
from pvlight.inventory.summary import UNCHECKED, Estimates, Findings, Provenance, summarize
from pvlight.inventory.weather import Weather
from pvlight.inventory.zones import Zones

PROBABILITY_FIELDS = ["mean_probability", EXISTENCE]
WHEN_MADE = "When the map was made: "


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


class Checked(NamedTuple):
    """What a checked sample adds to a map.

    Attributes:
        mapped, evidence: The arrays before the check, and what the person saw. The map stores both, so that
            it can be estimated again under other assumptions.
        findings, zones: The corrected totals of the map, and of each zone.
    """

    mapped: Arrays
    evidence: dict[str, Any]
    findings: Estimates
    zones: DataFrame | None


class _Tables(NamedTuple):
    """A map's tables, with shapes in pixels, and the summary's fields that come with them."""

    arrays: GeoDataFrame
    zones: DataFrame | None
    buildings: DataFrame | None
    gone: GeoDataFrame | None
    register: DataFrame | None
    findings: Findings


@dataclass(frozen=True, eq=False)
class Survey:
    """All of a map but its outlines. They lie on ``grid``, and the map will be in ``crs``.

    Attributes:
        inputs: The files that the map must not replace.
        dropped: The outlines that were found, but are too small or too doubtful to keep.
        known: The arrays of a stored map whose roofs came from a surface model.
        earlier_warnings: Those of a stored map that still hold.
    """

    grid: Georeference
    crs: CRS
    assumptions: Assumptions
    layers: Layers
    provenance: Provenance
    inputs: tuple[Path, ...]
    frame: SamplingFrame | None = None
    backdrop: Backdrop | None = None
    dropped: Polygons = field(default_factory=lambda: np.empty(0, object))
    known: Arrays | None = None
    earlier_warnings: tuple[str, ...] = ()

    @property
    def zones(self) -> Zones | None:
        return self.layers.zones

    @property
    def ground(self) -> SearchedGround | None:
        """The ground that was searched. That is not known of polygons from elsewhere."""
        return self.frame.ground if self.frame else None

    def measure(self, found: GeoDataFrame) -> Arrays:
        """Give outlines their sizes, zones, tilts and capacities. They keep their other fields."""
        outlines = found.geometry.to_numpy()
        table = found.reset_index(drop=True).assign(**measure_sizes(outlines, self.grid))
        return self.count_modules(table, self.roofs_under(outlines))

    def roofs_under(self, outlines: Polygons) -> Roofs:
        if self.known is not None and not self.layers.surface:
            return self._known_roofs(outlines, self.known)
        whole_map = None if self.known is None else self.known.outlines
        with self.layers.noting("dsm"):
            return fit_roofs(outlines, self.layers.surface, self.assumptions.tilt_deg, whole_map)

    def count_modules(self, table: GeoDataFrame, roofs: Roofs) -> Arrays:
        """Give arrays that have their sizes their zones, and the modules and the capacity on ``roofs``."""
        per_m2 = self.assumptions.modules_per_m2(tilts_of(roofs))
        modules = (table["area_m2"] * per_m2).round().astype("int64")
        table = table.assign(modules=modules, kwp=(modules * self.assumptions.module_wp / 1000).round(6))
        if self._states_tilts:
            table = table.assign(**roof_fields(roofs))
        if self.zones:
            with self.layers.noting(TOTALS):
                table["zone"] = as_text(Series(self.zones.of(table.geometry.to_numpy())))
        return Arrays(table, roofs)

    def select(self, arrays: Arrays, min_existence: float | None = None) -> tuple[Arrays, Arrays]:
        """Return the arrays that are large and likely enough to keep, and those that are dropped."""
        is_kept = arrays.table["area_m2"] >= self.assumptions.min_area_m2
        if min_existence:
            is_kept &= arrays.table[EXISTENCE] >= min_existence
        return arrays.rows(is_kept.to_numpy()), arrays.rows(~is_kept.to_numpy())

    def without(self, dropped: Arrays) -> Self:
        """Note that these arrays were found and not kept, so that they do not count as gone."""
        return replace(self, dropped=np.concatenate([self.dropped, dropped.outlines]))

    def to_map(self, arrays: Arrays, checked: Checked | None = None) -> PVMap:
        """Add what the further inputs say to the arrays, and total them. They are numbered if need be."""
        with self.layers.noting(TOTALS):
            tables = self._tables(arrays, checked)
        issued = set(issued_warnings())
        warn_each(WHEN_MADE + message for message in self.earlier_warnings if message not in issued)
        summary = summarize(
            tables.arrays,
            self.assumptions,
            self.crs.to_string(),
            self.grid.placed,
            self.provenance,
            tables.findings,
            checked.findings if checked else UNCHECKED,
        )
        on_map = self._projected(self._in_order(tables.arrays))
        return PVMap(
            on_map,
            tables.zones,
            summary,
            grid=self.grid,
            buildings=tables.buildings,
            gone=None if tables.gone is None else self._projected(tables.gone),
            register=tables.register,
            frame=self.frame,
            survey=self._to_dict(arrays, on_map, tables.buildings, checked),
            backdrop=self.backdrop or Backdrop.blank(self._shown(arrays), self.grid),
            inputs=self.inputs,
        )

    @property
    def _states_tilts(self) -> bool:
        return self.layers.has("dsm") or self.layers.has("weather")

    def _known_roofs(self, outlines: Polygons, known: Arrays) -> Roofs:
        """Give each outline the roof of the known array that it overlaps most, or else the usual roof."""
        usual = usual_roof(known.roofs, shapely.area(known.outlines), self.assumptions.tilt_deg)
        new, old = shapely.STRtree(known.outlines).query(outlines, "intersects")
        shared = shapely.area(intersections(outlines[new], known.outlines[old]))
        pairs = DataFrame({"new": new, "old": old, "shared": shared})[shared > 0]
        pairs = pairs.sort_values("shared").drop_duplicates("new", keep="last")
        roofs = np.full(len(outlines), usual)
        roofs[pairs["new"]] = known.roofs[pairs["old"]]
        if added := len(outlines) - len(pairs):
            with self.layers.noting("dsm"):
                warn(
                    f"The surface model is not at hand, so {added:,} added array(s) take the usual tilt of "
                    f"the map's roofs, {usual.tilt_deg:.0f}°. Give --dsm for their own."
                )
        return roofs

    def _tables(self, arrays: Arrays, checked: Checked | None) -> _Tables:
        layers, table, findings = self.layers, arrays.table.copy(), Findings()
        zones = buildings = gone = register = None
        if any(map(layers.has, INPUTS)):
            findings["layers"] = layers.names
        if layers.earlier:
            changes = self._changes(table, layers.earlier)
            table, gone = table.assign(**changes.fields), changes.gone
            findings["change"] = changes.figures(table["kwp"])
        if "id" not in table:
            table["id"] = np.arange(len(table)) + 1
        if self.zones:
            zones = self.zones.totals(table, self.ground, checked.zones if checked else None)
        if layers.has("dsm"):
            findings |= roof_findings(arrays.roofs, table["kwp"])
        if layers.weather:
            table["kwh_per_year"], by_zone, of_weather = self._yields(arrays, layers.weather)
            findings |= of_weather
            if zones is not None:  # A zone that was not mapped stays empty.
                zones = zones.join(by_zone.reindex(zones.index[zones["arrays"].notna()]))
        if layers.register:
            fields, register, of_register = layers.register.match(
                self._own(table), layers.buildings, self.ground, self.grid, self.crs, self.dropped
            )
            table = table.assign(**fields)
            findings["register"] = of_register["register"]
        if layers.buildings:
            fields, buildings, of_buildings = layers.buildings.totals(
                self._own(table), self.grid, self.crs, register
            )
            table = table.assign(**fields)
            findings |= of_buildings
        return _Tables(table, zones, buildings, gone, register, findings)

    def _changes(self, table: GeoDataFrame, earlier: EarlierMap) -> Changes:
        changes = earlier.compare(table, self.ground, table.get("id"))
        # An array that is too small to keep, or that was found again and then dropped, is not gone.
        is_gone = changes.gone["area_m2"].to_numpy() >= self.assumptions.min_area_m2
        _, found_again = changes.gone.sindex.query(self.dropped, "intersects")
        is_gone[found_again] = False
        return changes.where_searched(is_gone)

    def _yields(self, arrays: Arrays, weather: Weather) -> tuple[NDArray[np.float64], DataFrame, Findings]:
        """Return each array's kWh, each zone's kWh and peak, and those of the whole map."""
        numbers, count = np.zeros(len(arrays), int), 1
        if self.zones:
            numbers, count = self.zones.numbers(arrays.table["zone"]), len(self.zones.names) + 1
        losses, azimuth = self.layers.losses_percent, self.layers.azimuth_deg
        faces = face_table(arrays.roofs, arrays.table["kwp"])
        output = yearly_output(weather, faces, numbers, count, losses, azimuth)
        kwh = output.kwh.round(1)
        by_zone = {
            "kwh_per_year": np.bincount(numbers, kwh, count).round(1),
            "peak_kw": output.zone_peaks_kw.round(2),
        }
        findings = Findings(
            kwh_per_year=round(float(kwh.sum()), 1),
            peak_kw=round(output.peak_kw, 2),
            weather={
                "file": weather.name,
                "latitude": weather.latitude,
                "longitude": weather.longitude,
                "losses_percent": losses,
                "assumed_azimuth_deg": azimuth,
            },
        )
        return kwh, DataFrame(by_zone, dtype=float), findings

    def _own(self, table: GeoDataFrame) -> GeoDataFrame:
        """Leave out a user's fields, which may be named like those of an input that this map lacks."""
        own = ["id", *MEASURED, *added_fields(self.layers), "geometry"]
        return table[[name for name in own if name in table]]

    def _in_order(self, table: GeoDataFrame) -> GeoDataFrame:
        first = ["id", *MEASURED, *(ROOF_FIELDS if self._states_tilts else [])]
        last = [
            name for name in (*added_fields(self.layers), "reviewed") if name in table.columns.drop(first)
        ]
        return table[[*first, *table.columns.drop([*first, *last, "geometry"]), *last, "geometry"]]

    def _projected(self, shapes: GeoDataFrame) -> GeoDataFrame:
        on_map = rounded(self.grid.project(shapes.geometry.to_numpy(), self.crs), self.crs)
        return shapes.set_geometry(on_map, crs=self.crs)

    def _shown(self, arrays: Arrays) -> Polygons:
        return arrays.outlines if len(arrays) else np.array([shapely.box(0, 0, *self.grid.shape[::-1])])

    def _to_dict(
        self, arrays: Arrays, on_map: GeoDataFrame, listed: DataFrame | None, checked: Checked | None
    ) -> dict[str, Any]:
        """Return what `reopen` needs beside the map's other files, and no field that those do not show."""
        layers = self.layers
        if layers.buildings and listed is not None:
            layers = replace(
                layers, buildings=kept_buildings(layers.buildings, self.ground, listed["building"])
            )
        stored = {
            "grid": self.grid.to_dict(),
            "layers": layers.to_dict(),
            "outlines": arrays.outlines,
            "roofs": roofs_to_dict(arrays.roofs) if self.layers.has("dsm") else None,
            "dropped": self.dropped,
            "marks": marks_of(on_map, self.grid),
            "fields": DataFrame(on_map[[*MEASURED, *PROBABILITY_FIELDS, *added_fields(layers)]]),
        }
        if checked:
            roofs = roofs_to_dict(checked.mapped.roofs)
            stored["check"] = {"table": checked.mapped.table, "roofs": roofs, "evidence": checked.evidence}
        return stored


def added_fields(layers: Layers) -> dict[str, str]:
    """Return the fields that these layers give each array, with their types."""
    return ({"zone": "str"} if layers.zones else {}) | layer_fields(layers.names)


def kept_buildings(buildings: Buildings, ground: SearchedGround | None, listed: Series) -> Buildings:
    """Return what a map keeps: the footprints near its ``ground``, and the fields of the ``listed`` ones."""
    return (buildings.near(ground.area) if ground else buildings).with_fields_of(listed)
