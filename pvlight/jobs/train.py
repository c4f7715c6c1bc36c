"""``pvlight train``: fit the segmenter, then calibrate its best checkpoint."""

import logging
import math
import os
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from hydra.utils import instantiate
from lightning.fabric.utilities.logger import _flatten_dict
from lightning.pytorch import Trainer, seed_everything
from omegaconf import DictConfig, OmegaConf

from pvlight.audit.array_figures import array_figures
from pvlight.audit.cautions import shared_groups, thin_evidence
from pvlight.audit.predicting import say_resolution
from pvlight.audit.figures import audit_figures
from pvlight.audit.fitting import calibrate_checkpoint
from pvlight.checkpoints.card import MAX_TILE_SIZE, MIN_TILE_SIZE, Architecture, ModelCard
from pvlight.checkpoints.io import read_checkpoint, write_checkpoint
from pvlight.data.datamodule import TileDataModule
from pvlight.data.loading import load_splits
from pvlight.data.masks import IGNORE_INDEX
from pvlight.data.sampling import CropShares
from pvlight.data.tiles import Tile, check_both_classes, typical_gsd, typical_tile_size
from pvlight.errors import InputError, check_range, warn, warn_each
from pvlight.files import atomic_outputs, check_writable
from pvlight.jobs.audit_outputs import print_audit
from pvlight.jobs.labelled import data_set, mask_overrides
from pvlight.jobs.prediction import Model, check_network_settings, threshold_for
from pvlight.jobs.settings import DataSettings, JobSettings, typed
from pvlight.jobs.trainer import build_trainer
from pvlight.jobs.weights import ModelSettings, adopt
from pvlight.models.devices import choose_dtype, keep_freed_memory, memory_format
from pvlight.inference.predictor import Predictor
from pvlight.models.segmenter import Segmenter, segmenter_of
from pvlight.reports.tables import closing_lines
from pvlight.training.module import SegmentationModule

log = logging.getLogger(__name__)


@dataclass
class TrainDataSettings(DataSettings):
    crop_size: int | None
    batch_size: int
    num_workers: int | None
    # For a config of the user's own that does not know these keys.
    crops_on_pv: float = 0.5
    crops_on_errors: float = 0.25
    scale_jitter: float = 0.0


@dataclass
class OptimizerSettings:
    learning_rate: float
    weight_decay: float


@dataclass
class TrainSettings(JobSettings):
    tta: str
    method: str
    seed: int
    resume: bool
    init: str | None
    optimizer: OptimizerSettings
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
        check_range("optimizer.learning_rate", self.optimizer.learning_rate, 0, 10)
        check_range("optimizer.weight_decay", self.optimizer.weight_decay, 0, 10)
        check_range("seed", self.seed, 0, 2**32 - 1)


def run(cfg: DictConfig) -> float:
    """Returns the best value of the monitored figure, for Hydra's sweepers."""
    settings = typed(TrainSettings, cfg)
    out = Path(settings.out)
    device, dtype = check_network_settings(settings, fits=True)
    shares = CropShares(settings.data.crops_on_pv, settings.data.crops_on_errors)
    _check_out(out, settings.resume)
    train, val = _load_tiles(settings.data)
    seed_everything(settings.seed, workers=True, verbose=False)
    if settings.init:
        start = read_checkpoint(settings.init, settings.trust_checkpoint)
        segmenter, architecture, earlier = adopt(start, settings.model)
    else:
        architecture, earlier = settings.model.architecture(), None
        segmenter = Segmenter(architecture, pretrained=settings.model.pretrained and not settings.resume)
    card = _model_card(settings, architecture, earlier, train, val)
    warn_each(*shared_groups(val, card.train_groups, "training"))
    say_resolution(train + val, card.gsd)

    trainer = build_trainer(cfg, card.gsd, device, choose_dtype(settings.precision, fastest_on=device))
    loss = instantiate(cfg.loss, ignore_index=IGNORE_INDEX)
    crop_size = settings.data.crop_size or card.tile_size
    noted = {
        **{key: getattr(architecture, key) for key in ("encoder", "output_stride")},
        **{f"loss.{key}": value for key, value in settings.loss.items() if not key.startswith("_")},
        "batch_size": settings.data.batch_size,
        "crop_size": crop_size,
        "max_epochs": trainer.max_epochs,
        "seed": settings.seed,
    }
    segmenter.to(memory_format=memory_format(device))
    keep_freed_memory()
    workers = 0 if device.type == "cpu" else min(4, os.cpu_count() or 1)
    datamodule = TileDataModule(
        train,
        val,
        gsd=card.gsd,
        crop_size=crop_size,
        tile_size=card.tile_size,
        batch_size=settings.data.batch_size,
        num_workers=workers if settings.data.num_workers is None else settings.data.num_workers,
        shares=shares,
        scale_jitter=settings.data.scale_jitter,
    )
    module = SegmentationModule(
        segmenter.train(), card, loss, **asdict(settings.optimizer), noted=noted, sampler=datamodule.sampler
    )
    if trainer.is_global_zero:
        if settings.resume and (out / "config.yaml").is_file():
            _warn_of_changes(OmegaConf.load(out / "config.yaml"), cfg)
        with atomic_outputs(out) as stage:
            OmegaConf.save(cfg, stage / "config.yaml")
        log.info(
            "Training %s on %s, validating in tiles of %d px.", architecture.encoder, device, card.tile_size
        )
    trainer.fit(module, datamodule=datamodule, ckpt_path=out / "last.ckpt" if settings.resume else None)
    score = getattr(trainer.checkpoint_callback, "best_model_score", None)
    if not trainer.is_global_zero:
        return math.nan
    iou = _calibrate_best(settings, trainer, card, val, device, dtype)
    return iou if score is None else float(score)


def _calibrate_best(
    settings: TrainSettings,
    trainer: Trainer,
    card: ModelCard,
    val: list[Tile],
    device: torch.device,
    dtype: torch.dtype,
) -> float:
    """Give ``best.ckpt`` its records, and return its IoU on val."""
    out = Path(settings.out)
    best, last = out / "best.ckpt", out / "last.ckpt"
    if not (best.exists() or last.exists()):
        raise InputError("The run saved no checkpoint. Train for at least one step, and keep callbacks.last.")
    # A run that stops before its first validation has no best checkpoint yet.
    checkpoint = read_checkpoint(best if best.exists() else last)
    predictor = Predictor(segmenter_of(checkpoint), card.tile_size, settings.tta, device, dtype)
    threshold_of = partial(threshold_for, None)
    record, counted, matched = calibrate_checkpoint(
        checkpoint, predictor, val, card.gsd, settings.method, threshold_of
    )
    with atomic_outputs(out) as stage:
        write_checkpoint(stage / best.name, checkpoint)

    model = Model("", card, predictor, record, threshold_of(record), [])
    figures = audit_figures(counted, record, model.threshold, fitted_here=True)
    warn_each(*thin_evidence(figures))
    arrays = array_figures(matched, model.arrays, fitted_here=True)
    about = {"fitted_here": True, "tiles": len(val), "unreliable": record.unreliable}
    print_audit({**about, "arrays": arrays, **figures.to_dict()})
    written = [best, last, *(Path(one.log_dir) for one in trainer.loggers if one.log_dir)]
    following = ["pvlight", "evaluate", settings.data.root, best, out / "evaluation"]
    print(closing_lines(written, [*following, *mask_overrides(settings.data)]))
    return figures.threshold.iou


def _check_out(out: Path, resume: bool) -> None:
    check_writable(out)
    if resume and not (out / "last.ckpt").is_file():
        raise InputError(f"There is no {out / 'last.ckpt'} to resume from. Leave out --resume.")
    if not resume and any((out / name).exists() for name in ("best.ckpt", "last.ckpt")):
        raise InputError(
            f"{out} already holds a trained model. Choose another folder, or go on with --resume."
        )


def _warn_of_changes(earlier: Any, now: DictConfig) -> None:
    old, new = (_flatten_dict(cast(dict, OmegaConf.to_container(one)), ".") for one in (earlier, now))
    if lost := [
        f"{key}={old[key]}" for key in old if key not in ("resume", "out") and old[key] != new.get(key)
    ]:
        warn(
            f"The run goes on with other settings than it had: {' '.join(lost)}. Repeat any that should stay."
        )


def _load_tiles(data: DataSettings) -> tuple[list[Tile], list[Tile]]:
    splits = load_splits(data_set(data), ["train", "val"], also_say=["test"])
    for split, tiles in splits.items():
        check_both_classes(split, tiles)
    return splits["train"], splits["val"]


def _model_card(
    settings: TrainSettings,
    architecture: Architecture,
    earlier: ModelCard | None,
    train: list[Tile],
    val: list[Tile],
) -> ModelCard:
    """``earlier`` is the card of the checkpoint that is fine-tuned, if it has one."""
    gsd = settings.model.gsd or typical_gsd(train) or typical_gsd(val) or (earlier.gsd if earlier else None)
    card = ModelCard(
        architecture=architecture,
        tile_size=settings.tile_size or typical_tile_size(val, gsd),
        gsd=gsd,
        group_pattern=settings.data.group_pattern,
        synthetic=all(tile.synthetic for tile in train),
        train_groups=sorted({*(tile.group for tile in train), *(earlier.train_groups if earlier else [])}),
    )
    if settings.resume:
        begun = ModelCard.of(read_checkpoint(Path(settings.out, "last.ckpt")))
        card = replace(card, train_groups=sorted({*card.train_groups, *begun.train_groups}))
        fixed = ("architecture", "tile_size", "gsd", "group_pattern")
        if changed := [name for name in fixed if getattr(card, name) != getattr(begun, name)]:
            raise InputError(
                f"The run in {settings.out} had another {' and '.join(changed)}. "
                "Repeat its command with --resume added; its config.yaml lists the settings."
            )
    return card
