"""The further inputs of a map: zones, a surface model, footprints, weather, an earlier map and a register.

A map keeps what it read of each, and their names. Only a surface model is too large for that, so the map
keeps the roofs that were fitted to it.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pvlight.errors import InputError, check_range, issued_warnings, library_call, warn
from pvlight.files import PathLike, check_path, name_of
from pvlight.geo.georeference import Georeference
from pvlight.geo.locations import location_of
from pvlight.geo.surface import SurfaceModel
from pvlight.geo.vectors import Vectors
from pvlight.inventory.buildings import Buildings
from pvlight.inventory.changes import EarlierMap
from pvlight.inventory.map_files import SUMMARY
from pvlight.inventory.pvmap import PVMap, read_map
from pvlight.inventory.register import Register
from pvlight.inventory.weather import Weather
from pvlight.inventory.zones import Zones, read_zones

LOSSES_PERCENT = 14.0
"""The default losses in cables, inverter, soiling and ageing. It is the usual figure of PVWatts and PVGIS."""
INPUTS = ("zones", "dsm", "buildings", "weather", "previous", "register")
TOTALS = "totals"
"""The subject of the warnings that are given anew whenever a map is measured."""
_IN_MEMORY = "(in memory)"
# Each of these settings describes one input's file.
_ABOUT = {
    "zone_field": "zones",
    "dsm_unit": "dsm",
    "dsm_crs": "dsm",
    "building_field": "buildings",
    "register_field": "register",
    "register_crs": "register",
}
# Farther than this, the climate is often another.
_FAR_KM = 100


@dataclass(frozen=True, eq=False)
class LayerSources:
    """The further inputs as the user gave them, by the names of the keyword arguments. None is not given."""

    zones: Vectors | None = None
    zone_field: str | None = None
    dsm: PathLike | Sequence[PathLike] | None = None
    dsm_unit: str | None = None
    dsm_crs: str | None = None
    buildings: Vectors | None = None
    building_field: str | None = None
    weather: PathLike | None = None
    losses_percent: float | None = None
    azimuth_deg: float | None = None
    previous: PVMap | PathLike | None = None
    register: Vectors | None = None
    register_field: str | None = None
    register_crs: str | None = None

    def __post_init__(self) -> None:
        check_range("--azimuth", self.azimuth_deg, 0, 360)
        check_range("--losses", self.losses_percent, 0, 60)
        if self.losses_percent and self.losses_percent < 1:
            raise InputError(
                f"--losses is in percent. If {self.losses_percent:g} is a share, "
                f"give {100 * self.losses_percent:g}."
            )

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick the sources from the keyword ``arguments`` of a public function."""
        return cls(**{name: arguments.get(name) for name in cls.__dataclass_fields__})

    def given(self) -> list[str]:
        return [name for name in INPUTS if getattr(self, name) is not None]

    def files(self) -> list[object]:
        """Return the inputs that a map must not replace."""
        files = [self.zones, *self.dsm_paths(), self.buildings, self.weather, self.register]
        if isinstance(self.previous, PVMap):
            return [*files, *self.previous.own_files()]
        if isinstance(self.previous, str | os.PathLike):
            return [*files, Path(self.previous, SUMMARY)]
        return files

    def dsm_paths(self) -> list[Any]:
        if self.dsm is None:
            return []
        paths = list(self.dsm) if isinstance(self.dsm, list | tuple) and self.dsm else [self.dsm]
        for path in paths:
            check_path("The surface model", path)
        return paths


@dataclass(frozen=True)
class Layers:
    """The further inputs, read and laid over one grid.

    Attributes:
        names: The name of each input and the settings that go with it, as the summary's ``layers`` has them.
        cautions: The warnings that each input has given. They no longer hold once it is replaced.
        surface: It may be None although ``names`` has a surface model, if that is not at hand.
    """

    names: dict[str, Any] = field(default_factory=dict)
    cautions: dict[str, list[str]] = field(default_factory=dict)
    zones: Zones | None = None
    surface: SurfaceModel | None = None
    buildings: Buildings | None = None
    weather: Weather | None = None
    earlier: EarlierMap | None = None
    register: Register | None = None

    @property
    def losses_percent(self) -> float:
        return self.names.get("losses_percent", LOSSES_PERCENT)

    @property
    def azimuth_deg(self) -> float | None:
        """The facing of arrays whose own is unknown, or None for a mix of facings."""
        return self.names.get("azimuth_deg")

    def has(self, name: str) -> bool:
        return self.names.get(name) is not None

    def updated(self, sources: LayerSources, grid: Georeference) -> Self:
        """Read the sources that are given, in place of these layers' own. A mistake shows at once."""
        cautions = {name: said for name, said in self.cautions.items() if name not in sources.given()}
        layers = replace(self, names=self._names_with(sources), cautions=cautions)
        for name in sources.given():
            with layers.noting(name):
                layers = replace(layers, **_read(name, sources, layers.names, grid))
        return layers

    @contextmanager
    def noting(self, subject: str) -> Iterator[None]:
        """Add the block's warnings to the ``cautions`` of this input, or of the ``TOTALS``."""
        with library_call():
            yield
            self.cautions[subject] = [*self.cautions.get(subject, []), *issued_warnings()]

    def to_dict(self) -> dict[str, Any]:
        return {
            "cautions": self.cautions,
            "zones": self.zones and self.zones.to_dict(),
            "buildings": self.buildings and self.buildings.to_dict(),
            "weather": self.weather and self.weather.to_dict(),
            "earlier": self.earlier and self.earlier.to_dict(),
            "register": self.register and self.register.to_dict(),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any], names: dict[str, Any]) -> Self:
        return cls(
            names,
            stored["cautions"],
            zones=stored["zones"] and Zones.from_dict(stored["zones"]),
            buildings=stored["buildings"] and Buildings.from_dict(stored["buildings"]),
            weather=stored["weather"] and Weather.from_dict(stored["weather"]),
            earlier=stored["earlier"] and EarlierMap.from_dict(stored["earlier"]),
            register=stored["register"] and Register.from_dict(stored["register"]),
        )

    def _names_with(self, sources: LayerSources) -> dict[str, Any]:
        names = dict.fromkeys(vars(sources)) | {"losses_percent": LOSSES_PERCENT} | self.names
        names |= {name: source_label(getattr(sources, name)) for name in sources.given()}
        if sources.dsm is not None:
            names["dsm"] = [name_of(path) for path in sources.dsm_paths()]
        for setting, needed in _ABOUT.items():
            value, is_new = getattr(sources, setting), needed in sources.given()
            if value and not is_new:
                raise InputError(f"--{setting.replace('_', '-')} needs --{needed} FILE.")
            # Another edition of a file has the same fields, but its unit and system are not known.
            if value or (is_new and not setting.endswith("_field")):
                names[setting] = value and str(value)
        for setting in ("losses_percent", "azimuth_deg"):
            if (value := getattr(sources, setting)) not in (None, names[setting]):
                if names["weather"] is None:
                    raise InputError(f"--{setting.partition('_')[0]} needs --weather FILE.")
                names[setting] = float(value)
        return names


def source_label(source: object) -> str:
    """Return what a summary calls an input."""
    return name_of(source) if isinstance(source, str | os.PathLike) else _IN_MEMORY


def _read(name: str, sources: LayerSources, names: dict[str, Any], grid: Georeference) -> dict[str, Any]:
    """Read one input, and return it as the field of `Layers` that it belongs in."""
    source = getattr(sources, name)
    match name:
        case "zones":
            return {"zones": read_zones(source, names["zone_field"], grid)}
        case "dsm":
            paths = [location_of(one) for one in sources.dsm_paths()]
            return {"surface": SurfaceModel.open(paths, sources.dsm_unit, grid, sources.dsm_crs)}
        case "buildings":
            return {"buildings": Buildings.read(source, names["building_field"] or "", grid)}
        case "weather":
            return {"weather": _read_weather(source, grid)}
        case "previous":
            return {"earlier": EarlierMap.of(source if isinstance(source, PVMap) else read_map(source), grid)}
    return {"register": Register.read(source, names["register_field"] or "", grid, sources.register_crs)}


def _read_weather(path: PathLike, grid: Georeference) -> Weather:
    check_path("The weather file", path)
    weather = Weather.read(Path(path))
    if grid.placed and (km := grid.distance_m(weather.longitude, weather.latitude) / 1000) > _FAR_KM:
        warn(
            f"{weather.name} is for latitude {weather.latitude:g}, longitude {weather.longitude:g}, "
            f"which is {km:,.0f} km from the map. The yields hold for that place. Give a nearer file."
        )
    return weather
