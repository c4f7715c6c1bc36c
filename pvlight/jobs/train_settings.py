"""The types and the ranges of ``train``'s config keys."""

from dataclasses import dataclass
from typing import Any

from pvlight.checkpoints.card import MAX_TILE_SIZE, MIN_TILE_SIZE
from pvlight.errors import InputError, check_range
from pvlight.jobs.settings import DataSettings, NetworkSettings
from pvlight.models.adopting import ModelSettings


@dataclass
class TrainDataSettings(DataSettings):
    crop_size: int | None
    batch_size: int
    num_workers: int | None
    # A user's own config may be older than these keys.
    crops_on_pv: float = 0.5
    crops_on_errors: float = 0.25
    scale_jitter: float = 0.0


@dataclass
class TrainSettings(NetworkSettings):
    tta: str
    method: str
    seed: int
    resume: bool
    init: str | None
    optimizer: dict[str, Any]
    model: ModelSettings
    data: TrainDataSettings
    loss: Any
    trainer: Any
    callbacks: Any = None
    logger: Any = None

    def __post_init__(self) -> None:
        check_range("data.crop_size", self.data.crop_size, MIN_TILE_SIZE, MAX_TILE_SIZE)
        check_range("data.batch_size", self.data.batch_size, 2, 4096)
        check_range("data.num_workers", self.data.num_workers, 0, 256)
        check_range("data.scale_jitter", self.data.scale_jitter, 0, 1)
        check_range("seed", self.seed, 0, 2**32 - 1)
        if "lr" in self.optimizer:
            raise InputError("The learning rate's key is optimizer.learning_rate, not optimizer.lr.")
        for key in ("learning_rate", "weight_decay"):
            check_range(f"optimizer.{key}", self.optimizer.get(key), 0, 10)
