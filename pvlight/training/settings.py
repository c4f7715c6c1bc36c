"""The types and the ranges of `train`'s config keys. Their defaults and their meanings are in `conf/`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from pvlight.checkpoints.card import (
    MAX_TILE_SIZE,
    MIN_TILE_SIZE,
)
from pvlight.data.dataset import (
    DataSet,
)
from pvlight.errors import InputError, check_range
from pvlight.models.settings import ModelSettings
from pvlight.training.augmentation import Augmentation
from pvlight.training.crops import CropShares


@dataclass
class DataSettings:
    root: str
    gsd: float | None
    group_pattern: str | None
    mask_suffix: str | None
    positive_values: Any
    mask_threshold: float | None
    crop_size: int | None
    batch_size: int
    num_workers: int | None
    crops_on_pv: float
    crops_on_errors: float
    scale_jitter: float
    colour_jitter: float
    shadows: float
    decoys: float
    dark_modules: float
    pasted_arrays: float

    def data_set(self) -> DataSet:
        masks = self.mask_suffix, self.positive_values, self.mask_threshold
        return DataSet(Path(self.root), self.gsd, self.group_pattern, *masks)

    def shares(self) -> CropShares:
        return CropShares(self.crops_on_pv, self.crops_on_errors)

    def augmentation(self) -> Augmentation:
        return Augmentation(**{one.name: getattr(self, one.name) for one in fields(Augmentation)})


@dataclass
class TrainSettings:
    out: str
    device: str
    precision: str
    trust_checkpoint: bool
    tile_size: int | None
    tta: str
    method: str
    seed: int
    encoder_lr_factor: float
    freeze_norms_after: float
    resume: bool
    init: str | None
    optimizer: dict[str, Any]
    model: ModelSettings
    data: DataSettings
    loss: Any
    trainer: Any
    callbacks: Any = None  # ~callbacks and ~logger remove these keys.
    logger: Any = None

    def __post_init__(self) -> None:
        check_range("data.crop_size", self.data.crop_size, MIN_TILE_SIZE, MAX_TILE_SIZE)
        check_range("data.batch_size", self.data.batch_size, 2, 4096)
        check_range("data.num_workers", self.data.num_workers, 0, 256)
        check_range("encoder_lr_factor", self.encoder_lr_factor, 0, 100)
        check_range("freeze_norms_after", self.freeze_norms_after, 0, 1)
        check_range("seed", self.seed, 0, 2**32 - 1)
        if "lr" in self.optimizer:
            raise InputError("The learning rate's key is optimizer.learning_rate, not optimizer.lr.")
        for key in ("learning_rate", "weight_decay"):
            check_range(f"optimizer.{key}", self.optimizer.get(key), 0, 10)
