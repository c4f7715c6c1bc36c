"""The further inputs of a map (a surface model, footprints, weather, an earlier map) and what they add."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from geopandas import GeoDataFrame
from pandas import DataFrame, Series

from pvlight.errors import InputError, check_range, warn, warn_each
from pvlight.files import PathLike, check_path
from pvlight.formats import known_fields
from pvlight.geo.georeference import Georeference
from pvlight.geo.locations import absolute, location_of
from pvlight.geo.surface import SurfaceModel
from pvlight.geo.vectors import Vectors
from pvlight.inventory.buildings import Buildings, building_totals, main_buildings
from pvlight.inventory.changes import EarlierMap, Search
from pvlight.inventory.pvmap import SUMMARY, PVMap, read_map
from pvlight.inventory.roofs import FACES, WHY_ASSUMED, face_table, roof_summary, surface_cautions
from pvlight.inventory.zones import Zones

if TYPE_CHECKING:
    from pvlight.inventory.energy import Weather


LOSSES_PERCENT = 14.0
"""The default losses in cables, inverter, soiling and ageing. It is the usual figure of PVWatts and PVGIS."""
# Farther than this, the climate is often another.
_FAR_KM = 100
_FILES = ("dsm", "buildings", "weather", "previous")
_IN_MEMORY = "(in memory)"


@dataclass(frozen=True)
class Layers:
    """The further inputs, read and laid over one grid. ``cautions`` are the warnings that this gave."""

    sources: "LayerSources"
    surface: SurfaceModel | None = None
    buildings: Buildings | None = None
    weather: "Weather | None" = None
    earlier: EarlierMap | None = None
    cautions: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class LayerSources:
    """The further inputs as the user gave them. The names are those of the keyword arguments."""

    dsm: PathLike | Iterable[PathLike] | None = None
    dsm_unit: str | None = None
    buildings: Vectors | None = None
    building_field: str | None = None
    weather: PathLike | None = None
    losses_percent: float = LOSSES_PERCENT
    previous: PVMap | PathLike | None = None

    def __post_init__(self) -> None:
        check_range("--losses", self.losses_percent, 0, 60)
        if 0 < self.losses_percent < 1:
            raise InputError(
                f"--losses is in percent. If {self.losses_percent:g} is a share, "
                f"give {100 * self.losses_percent:g}."
            )
        for flag, is_set, needed in (
            ("--dsm-unit", self.dsm_unit, "dsm"),
            ("--building-field", self.building_field, "buildings"),
            ("--losses", self.losses_percent != LOSSES_PERCENT, "weather"),
        ):
            if is_set and getattr(self, needed) is None:
                raise InputError(f"{flag} needs --{needed} FILE.")

    def __bool__(self) -> bool:
        return any(getattr(self, name) is not None for name in _FILES)

    def inputs(self) -> list[object]:
        """Return the files that a map must not replace."""
        earlier = [Path(self.previous, SUMMARY)] if _is_path(self.previous) else []  # type: ignore[arg-type]
        return [*self._dsm_paths(), self.buildings, self.weather, *earlier]

    def to_dict(self) -> dict[str, Any]:
        """Return the settings for a summary, from which ``estimate`` reads the same files again."""
        stored = {one.name: getattr(self, one.name) for one in fields(self)}
        for name in ("buildings", "weather", "previous"):
            if (source := stored[name]) is not None:
                stored[name] = str(absolute(location_of(source))) if _is_path(source) else _IN_MEMORY
        return stored | {"dsm": [str(absolute(location_of(one))) for one in self._dsm_paths()] or None}

    @classmethod
    def of_map(cls, pv_map: PVMap, given: Mapping[str, Any]) -> Self:
        """Return a map's own sources, or in their place those ``given`` that are not None."""
        stored = known_fields(cls, pv_map.summary.get("layers", {})) | dict(pv_map.layers or {})
        if given.get("dsm") is not None:  # The unit belongs to the old file.
            stored["dsm_unit"] = None
        sources = stored | {name: value for name, value in given.items() if value is not None}
        for name in _FILES:
            own = sources.get(name) if given.get(name) is None else None
            for path in own if isinstance(own, list) else [own]:
                location = location_of(path.partition("|")[0]) if isinstance(path, str) else None
                if isinstance(location, Path) and not location.exists():
                    raise InputError(
                        f"The map was made with --{name} {path}, which is not there now. Give --{name} again."
                    )
        return cls(**sources)

    def in_memory(self) -> dict[str, Any]:
        """Return the sources that have no file to read again."""
        return {
            name: one
            for name in ("buildings", "previous")
            if not _is_path(one := getattr(self, name)) and one is not None
        }

    def open(self, grid: Georeference) -> Layers:
        """Read and check the sources, so that a mistake shows before a long run."""
        layers = Layers(self)
        if self.dsm is not None:
            locations = [location_of(one) for one in self._dsm_paths()]
            layers = replace(layers, surface=SurfaceModel.open(locations, self.dsm_unit, grid))
        if self.buildings is not None:
            layers = replace(
                layers, buildings=Buildings.read(self.buildings, self.building_field or "", grid)
            )
        if self.weather is not None:
            layers = replace(layers, weather=_read_weather(self.weather, grid))
        if self.previous is not None:
            earlier = self.previous if isinstance(self.previous, PVMap) else read_map(self.previous)
            layers = replace(layers, earlier=EarlierMap.of(earlier, grid))
        return layers

    def _dsm_paths(self) -> list[Any]:
        if self.dsm is None:
            return []
        paths = list(self.dsm) if isinstance(self.dsm, list | tuple) and self.dsm else [self.dsm]
        for path in paths:
            check_path("The surface model", path)
        return paths


def _is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def _read_weather(path: PathLike, grid: Georeference) -> "Weather":
    check_path("The weather file", path)
    if not find_spec("pvlib"):
        raise InputError(
            '--weather needs the extra `yield`. In the folder of pvlight, run `pip install ".[yield]"`.'
        )
    from pvlight.inventory.energy import Weather

    weather = Weather.read(Path(path))
    if grid.placed and (km := grid.distance_m(weather.longitude, weather.latitude) / 1000) > _FAR_KM:
        warn(
            f"{weather.name} is for latitude {weather.latitude:g}, longitude {weather.longitude:g}, "
            f"which is {km:,.0f} km from the map. The yields hold for that place. Give a nearer file."
        )
    return weather


@dataclass
class Tables:
    """A map's tables, with their shapes still in pixels."""

    arrays: GeoDataFrame
    zones: DataFrame | None
    summary: dict[str, Any]
    buildings: DataFrame | None = field(default=None, kw_only=True)
    gone: GeoDataFrame | None = field(default=None, kw_only=True)


def describe(
    tables: Tables,
    layers: Layers,
    zones: Zones | None,
    search: Search,
    own_ids: Series | None = None,
) -> None:
    """Add to ``tables``, whose arrays have been measured with the same ``layers``.

    Args:
        own_ids: The ids that arrays keep if the earlier map does not have them.
    """
    if not layers.sources:
        return
    arrays, summary, cautions = tables.arrays, tables.summary, list(layers.cautions)
    outlines = arrays.geometry.to_numpy()
    summary["layers"] = layers.sources.to_dict()
    if layers.surface:
        summary |= roof_summary(arrays)
        cautions += warn_each(surface_cautions(layers.surface, arrays))
    if layers.weather:
        _add_yields(tables, layers, zones)
    if layers.buildings:
        shares = layers.buildings.shares(outlines)
        arrays["building"] = main_buildings(shares, len(arrays))
        tables.buildings, totals = building_totals(
            arrays, shares, has_zones=zones is not None, has_yields=bool(layers.weather)
        )
        summary |= totals
    if layers.earlier:
        changes = layers.earlier.compare(arrays, search, own_ids)
        arrays[list(changes.fields)], tables.gone, summary["change"] = changes
        if unseen := changes.summary["new_outside_previous"]:
            cautions += warn_each(
                [f"{unseen:,} of the new arrays lie where the earlier map did not search. They may be old."]
            )
    kept = arrays.columns.drop([FACES, WHY_ASSUMED, "geometry"], errors="ignore")
    tables.arrays = arrays[[*kept, "geometry"]]


def _add_yields(tables: Tables, layers: Layers, zones: Zones | None) -> None:
    from pvlight.inventory.energy import assumed_azimuth_deg, yearly_output  # These need the extra `yield`.

    assert layers.weather
    arrays, weather, losses = tables.arrays, layers.weather, layers.sources.losses_percent
    numbers = zones.numbers(arrays["zone"]) if zones else np.zeros(len(arrays), int)
    count = len(zones.names) + 1 if zones else 1
    output = yearly_output(weather, face_table(arrays), numbers, count, losses)
    arrays["kwh_per_year"] = output.kwh.round(1)
    if (table := tables.zones) is not None:
        by_zone = {
            "kwh_per_year": np.bincount(numbers, arrays["kwh_per_year"], count).round(1),
            "peak_kw": output.zone_peaks_kw.round(2),
        }
        for name, values in by_zone.items():
            table[name] = Series(values, dtype=float).reindex(table.index).mask(table["arrays"].isna())
    tables.summary |= {
        "kwh_per_year": round(float(arrays["kwh_per_year"].sum()), 1),
        "peak_kw": round(output.peak_kw, 2),
        "weather": {
            "file": weather.name,
            "latitude": weather.latitude,
            "longitude": weather.longitude,
            "losses_percent": float(losses),
            "assumed_azimuth_deg": assumed_azimuth_deg(weather),
        },
    }
