"""``pvlight train``: fit the segmenter, then calibrate its best checkpoint."""

import logging
import os
import shlex
import statistics
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from hydra.utils import instantiate
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.utilities import disable_possible_user_warnings
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from omegaconf import DictConfig, OmegaConf

from pvlight.audit.counting import say_resolution
from pvlight.audit.figures import audit_figures
from pvlight.audit.fitting import calibrate_checkpoint
from pvlight.calibration.scalers import SCALERS
from pvlight.calibration.thresholds import BEST
from pvlight.checkpoints.card import MAX_TILE_SIZE, MIN_TILE_SIZE, Architecture, ModelCard
from pvlight.checkpoints.io import read_checkpoint, write_checkpoint
from pvlight.data.datamodule import TileDataModule
from pvlight.data.masks import IGNORE_INDEX
from pvlight.data.tiles import Tile, check_both_classes, load_splits, typical_gsd
from pvlight.errors import InputError, check_choice, check_range, warn
from pvlight.files import atomic_outputs, check_writable
from pvlight.jobs.settings import DataSettings, JobSettings, typed
from pvlight.models.devices import choose_device, choose_dtype
from pvlight.models.predictor import Predictor
from pvlight.models.segmenter import Segmenter, segmenter_of
from pvlight.models.tta import VIEWS
from pvlight.reports.tables import closing_lines, methods_table
from pvlight.training.callback import CalibrationCallback
from pvlight.training.checkpoint_io import AtomicCheckpointIO
from pvlight.training.module import SegmentationModule

log = logging.getLogger(__name__)

_LIGHTNING_PRECISION = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
# Larger tiles are cut up unless --tile-size says otherwise: a batch of them would not fit most GPUs.
_LARGEST_OWN_TILE_SIZE = 640


@dataclass
class ModelSettings:
    name: str
    encoder: str
    pretrained: bool
    output_stride: int
    atrous_rates: list[int]
    mean: list[float]
    std: list[float]

    def architecture(self) -> Architecture:
        return Architecture(**{name: value for name, value in asdict(self).items() if name != "pretrained"})


@dataclass
class TrainDataSettings(DataSettings):
    crop_size: int | None
    batch_size: int
    num_workers: int | None


@dataclass
class OptimizerSettings:
    learning_rate: float
    weight_decay: float


@dataclass
class TrainSettings(JobSettings):
    seed: int
    resume: bool
    tile_size: int | None
    tta: str
    method: str
    optimizer: OptimizerSettings
    model: ModelSettings
    data: TrainDataSettings
    loss: Any
    trainer: dict[str, Any]
    callbacks: Any = None
    logger: Any = None

    def __post_init__(self) -> None:
        check_choice("--tta", self.tta, VIEWS)
        check_choice("--method", self.method, SCALERS)
        check_range("--tile-size", self.tile_size, MIN_TILE_SIZE, MAX_TILE_SIZE)
        check_range("data.crop_size", self.data.crop_size, MIN_TILE_SIZE, MAX_TILE_SIZE)
        check_range("data.batch_size", self.data.batch_size, 2, 4096)
        check_range("data.num_workers", self.data.num_workers, 0, 256)
        check_range("optimizer.learning_rate", self.optimizer.learning_rate, 0, 10)
        check_range("optimizer.weight_decay", self.optimizer.weight_decay, 0, 10)
        check_range("seed", self.seed, 0, 2**32 - 1)


def run(cfg: DictConfig) -> float:
    """Returns the IoU of ``best.ckpt`` on val."""
    settings = typed(TrainSettings, cfg)
    out = Path(settings.out)
    device, dtype = choose_device(settings.device), choose_dtype(settings.precision)
    architecture = settings.model.architecture()
    _check_out(out, settings.resume)
    train, val = _load_tiles(settings.data)
    card = _model_card(settings, architecture, train, val)
    say_resolution(train + val, card.gsd)

    seed_everything(settings.seed, workers=True, verbose=False)
    trainer = _trainer(cfg, settings, card, device, dtype)
    segmenter = Segmenter(architecture, pretrained=settings.model.pretrained and not settings.resume)
    loss = instantiate(cfg.loss, ignore_index=IGNORE_INDEX)
    module = SegmentationModule(segmenter, card, loss, **asdict(settings.optimizer))
    workers = 0 if device.type == "cpu" else min(4, os.cpu_count() or 1)
    datamodule = TileDataModule(
        train,
        val,
        gsd=card.gsd,
        crop_size=settings.data.crop_size or card.tile_size,
        tile_size=card.tile_size,
        batch_size=settings.data.batch_size,
        num_workers=workers if settings.data.num_workers is None else settings.data.num_workers,
    )
    if trainer.is_global_zero:
        with atomic_outputs(out) as stage:
            OmegaConf.save(cfg, stage / "config.yaml")
    log.info("Training %s on %s, validating in tiles of %d px.", architecture.encoder, device, card.tile_size)
    trainer.fit(module, datamodule=datamodule, ckpt_path=out / "last.ckpt" if settings.resume else None)
    trainer.save_checkpoint(out / "last.ckpt", weights_only=False)
    if not trainer.is_global_zero:
        return float("nan")

    # A run that stops before its first validation has no best checkpoint yet.
    best = out / "best.ckpt"
    checkpoint = read_checkpoint(best if best.exists() else out / "last.ckpt")
    predictor = Predictor(segmenter_of(checkpoint), card.tile_size, settings.tta, device, dtype)
    record, counts = calibrate_checkpoint(checkpoint, predictor, val, card.gsd, settings.method)
    with atomic_outputs(out) as stage:
        write_checkpoint(stage / best.name, checkpoint)

    figures = audit_figures(counts, record, record.methods[record.method].thresholds[BEST])
    print(methods_table(figures.scores, figures.parameters))
    print(
        f"\nOn val with TTA {record.tta}: IoU {figures.threshold.iou:.3f} at τ* = {figures.threshold.value:.3f}."
    )
    written = [best, out / "last.ckpt", *(Path(one.log_dir) for one in trainer.loggers if one.log_dir)]
    following = ["pvlight", "evaluate", settings.data.root, str(best), str(out / "evaluation")]
    print(closing_lines(written, shlex.join(following)))
    return figures.threshold.iou


def _check_out(out: Path, resume: bool) -> None:
    check_writable(out)
    if resume and not (out / "last.ckpt").is_file():
        raise InputError(f"There is no {out / 'last.ckpt'} to resume from. Leave out --resume.")
    if not resume and any((out / name).exists() for name in ("best.ckpt", "last.ckpt")):
        raise InputError(
            f"{out} already holds a trained model. Choose another folder, or go on with --resume."
        )


def _load_tiles(data: DataSettings) -> tuple[list[Tile], list[Tile]]:
    splits = load_splits(Path(data.root), ["train", "val"], data.gsd, data.group_pattern)
    for split, tiles in splits.items():
        check_both_classes(split, tiles)
    if shared := sorted({tile.group for tile in splits["train"]} & {tile.group for tile in splits["val"]}):
        warn(
            f"{len(shared)} group(s) are in both train and val ({', '.join(shared[:5])}), so the validation "
            "figures and T* will flatter the model. Keep each group in one split."
        )
    return splits["train"], splits["val"]


def _model_card(
    settings: TrainSettings, architecture: Architecture, train: list[Tile], val: list[Tile]
) -> ModelCard:
    gsd = settings.data.gsd or typical_gsd(train) or typical_gsd(val)
    own_size = statistics.median_high(max(tile.shape_at(gsd)) for tile in val)
    card = ModelCard(
        architecture=architecture,
        tile_size=settings.tile_size or max(MIN_TILE_SIZE, min(own_size, _LARGEST_OWN_TILE_SIZE)),
        gsd=gsd,
        group_pattern=settings.data.group_pattern,
        synthetic=all(tile.synthetic for tile in train),
    )
    if (
        settings.resume
        and (earlier := ModelCard.of(read_checkpoint(Path(settings.out, "last.ckpt")))) != card
    ):
        changed = [name for name, value in asdict(card).items() if value != asdict(earlier)[name]]
        raise InputError(
            f"The run in {settings.out} had another {' and '.join(changed)}. "
            "Resume it with the settings in its config.yaml."
        )
    return card


def _trainer(
    cfg: DictConfig, settings: TrainSettings, card: ModelCard, device: torch.device, dtype: torch.dtype
) -> Trainer:
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
    # Paths reach these objects directly: `instantiate` would resolve a "${" in one a second time.
    callbacks = [instantiate(node) for node in (cfg.get("callbacks") or {}).values() if node]
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint):
            callback.dirpath = callback.dirpath or os.path.realpath(settings.out)
        if isinstance(callback, CalibrationCallback):
            callback.gsd = card.gsd
    if settings.trainer.get("enable_progress_bar", True):
        callbacks.append(TQDMProgressBar())
    arguments = {
        "accelerator": device.type,
        "precision": _LIGHTNING_PRECISION[dtype],
        "callbacks": callbacks,
        "logger": instantiate(cfg.logger, _partial_=True)(save_dir=settings.out)
        if settings.logger
        else False,
        "plugins": [AtomicCheckpointIO()],
        "default_root_dir": settings.out,
    }
    try:
        return Trainer(**arguments | instantiate(cfg.trainer, _convert_="all"))
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"Lightning refuses the trainer.* settings: {error}") from error
