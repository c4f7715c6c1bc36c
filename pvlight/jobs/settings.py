"""The types of the config's keys. Hydra reads their values, and their defaults, from ``conf/``."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar, cast

from omegaconf import DictConfig, OmegaConf

T = TypeVar("T")


@dataclass
class NetworkSettings:
    out: str
    device: str
    precision: str
    trust_checkpoint: bool
    tta: str | None
    tile_size: int | None
    method: str | None


@dataclass
class DataSettings:
    root: str
    gsd: float | None
    group_pattern: str | None
    # A user's own config may be older than these keys.
    mask_suffix: str | None = field(default=None, kw_only=True)
    positive_values: Any = field(default=None, kw_only=True)
    mask_threshold: float | None = field(default=None, kw_only=True)


@dataclass
class ImagerySettings:
    image: Any
    gsd: float | None
    origin: list[float] | None
    source_crs: str | None
    bands: list[int] | None
    value_range: list[float] | None
    aoi: str | None

    def __post_init__(self) -> None:
        # Hydra reads a name like 2024 as a number.
        self.image = [str(one) for one in (self.image if isinstance(self.image, list) else [self.image])]


@dataclass
class ModuleSettings:
    size_m: list[float]
    wp: float


@dataclass(kw_only=True)
class LayerSettings:
    # A user's own config may be older than these keys.
    dsm: Any = None
    dsm_unit: str | None = None
    buildings: str | None = None
    building_field: str | None = None
    weather: str | None = None
    losses_percent: float | None = 14.0
    previous: str | None = None

    def layers(self) -> dict[str, Any]:
        """Return these settings by the names of the library's keyword arguments."""
        options = {one.name: getattr(self, one.name) for one in fields(LayerSettings)}
        # Hydra reads a name like 2024 as a number.
        paths = self.dsm if isinstance(self.dsm, list) else [self.dsm]
        return options | {"dsm": None if self.dsm is None else [str(one) for one in paths]}


@dataclass
class MeasuringSettings(LayerSettings):
    min_area_m2: float
    tilt_deg: float
    module: ModuleSettings
    crs: str | None
    formats: list[str]
    zones: str | None
    zone_field: str | None

    def keywords(self) -> dict[str, Any]:
        """Return all settings by the names of the library's keyword arguments."""
        options = asdict(self) | self.layers()
        module = options.pop("module")
        return options | {f"module_{key}": value for key, value in module.items()}


def typed(schema: type[T], cfg: DictConfig) -> T:
    """Return ``cfg`` as an instance of the dataclass ``schema``. An error names the key at fault."""
    return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), cfg)))
