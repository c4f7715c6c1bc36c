"""The types of the settings that jobs share. Their defaults are in ``conf/``."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from omegaconf import DictConfig, OmegaConf

T = TypeVar("T")


@dataclass
class JobSettings:
    out: str
    device: str
    precision: str
    trust_checkpoint: bool
    tta: str | None
    tile_size: int | None
    method: str | None


@dataclass
class PredictionSettings(JobSettings):
    checkpoint: str | None
    threshold: str | None


@dataclass
class DataSettings:
    root: str
    gsd: float | None
    group_pattern: str | None
    mask_suffix: str | None = field(default=None, kw_only=True)
    positive_values: Any = field(default=None, kw_only=True)
    mask_threshold: float | None = field(default=None, kw_only=True)


def typed(schema: type[T], cfg: DictConfig) -> T:
    """``cfg`` as an instance of the dataclass ``schema``. A missing value or a wrong type names its key."""
    return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), cfg)))
