"""The further inputs of a map: a surface model, footprints, weather and an earlier map."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pvlight.errors import InputError, check_range, warn
from pvlight.files import PathLike, check_path
from pvlight.formats import known_fields
from pvlight.geo.georeference import Georeference
from pvlight.geo.locations import absolute, location_of
from pvlight.geo.surface import SurfaceModel
from pvlight.geo.vectors import Vectors
from pvlight.inventory.buildings import Buildings
from pvlight.inventory.changes import EarlierMap
from pvlight.inventory.energy import Weather
from pvlight.inventory.map_files import SUMMARY
from pvlight.inventory.pvmap import PVMap, read_map

LOSSES_PERCENT = 14.0
"""The default losses in cables, inverter, soiling and ageing. It is the usual figure of PVWatts and PVGIS."""
# Farther than this, the climate is often another.
_FAR_KM = 100
_FILES = ("dsm", "buildings", "weather", "previous")
_IN_MEMORY = "(in memory)"


@dataclass(frozen=True, eq=False)
class LayerSources:
    """The further inputs as the user gave them. The names are those of the keyword arguments."""

    dsm: PathLike | Sequence[PathLike] | None = None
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

    @classmethod
    def of_map(cls, pv_map: PVMap, given: Mapping[str, Any]) -> Self:
        """Return a map's own sources, or in their place those ``given`` that are not None."""
        given = {name: value for name, value in given.items() if value is not None}
        own = known_fields(cls, pv_map.summary.get("layers", {})) | pv_map.layers_in_memory
        if "dsm" in given:  # The unit belongs to the old file.
            own["dsm_unit"] = None
        for name in _FILES:
            if name not in given:
                _check_still_there(name, own.get(name))
        return cls(**(own | given))

    def files(self) -> list[object]:
        """Return the inputs that a map must not replace."""
        earlier = [Path(self.previous, SUMMARY)] if isinstance(self.previous, str | os.PathLike) else []
        return [*self.dsm_paths(), self.buildings, self.weather, *earlier]

    def to_dict(self) -> dict[str, Any] | None:
        """Return the settings from which ``estimate`` reads the same files again, if there are any."""
        if all(getattr(self, name) is None for name in _FILES):
            return None
        return vars(self) | {
            "dsm": [_stored_name(path) for path in self.dsm_paths()] or None,
            "buildings": _stored_name(self.buildings),
            "weather": _stored_name(self.weather),
            "previous": _stored_name(self.previous),
        }

    def in_memory(self) -> dict[str, Any]:
        """Return the sources that have no file to read again."""
        sources = {"buildings": self.buildings, "previous": self.previous}
        return {name: source for name, source in sources.items() if _stored_name(source) == _IN_MEMORY}

    def dsm_paths(self) -> list[Any]:
        if self.dsm is None:
            return []
        paths = list(self.dsm) if isinstance(self.dsm, list | tuple) and self.dsm else [self.dsm]
        for path in paths:
            check_path("The surface model", path)
        return paths


@dataclass(frozen=True)
class Layers:
    """The further inputs, read and laid over one grid."""

    sources: LayerSources
    surface: SurfaceModel | None = None
    buildings: Buildings | None = None
    weather: Weather | None = None
    earlier: EarlierMap | None = None

    @classmethod
    def open(cls, sources: LayerSources, grid: Georeference) -> Self:
        """Read and check the sources, so that a mistake shows before a long run."""
        surface = buildings = weather = earlier = None
        if sources.dsm is not None:
            paths = [location_of(one) for one in sources.dsm_paths()]
            surface = SurfaceModel.open(paths, sources.dsm_unit, grid)
        if sources.buildings is not None:
            buildings = Buildings.read(sources.buildings, sources.building_field or "", grid)
        if sources.weather is not None:
            weather = _read_weather(sources.weather, grid)
        if (previous := sources.previous) is not None:
            earlier = EarlierMap.of(previous if isinstance(previous, PVMap) else read_map(previous), grid)
        return cls(sources, surface, buildings, weather, earlier)


def _stored_name(source: object) -> str | None:
    if source is None:
        return None
    return str(absolute(location_of(source))) if isinstance(source, str | os.PathLike) else _IN_MEMORY


def _check_still_there(flag: str, stored: object) -> None:
    for name in stored if isinstance(stored, list) else [stored]:
        if isinstance(name, str):
            file = location_of(name.partition("|")[0])  # A layer's name may follow the file's.
            if isinstance(file, Path) and not file.exists():
                raise InputError(
                    f"The map was made with --{flag} {name}, which is not there now. Give --{flag} again."
                )


def _read_weather(path: PathLike, grid: Georeference) -> Weather:
    check_path("The weather file", path)
    weather = Weather.read(Path(path))
    if grid.placed and (km := grid.distance_m(weather.longitude, weather.latitude) / 1000) > _FAR_KM:
        warn(
            f"{weather.name} is for latitude {weather.latitude:g}, longitude {weather.longitude:g}, "
            f"which is {km:,.0f} km from the map. The yields hold for that place. Give a nearer file."
        )
    return weather
