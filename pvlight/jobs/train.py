"""``pvlight train``: fit the segmenter, then calibrate its best checkpoint."""

import logging
import math
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from hydra.utils import instantiate
from lightning.fabric.utilities.logger import _flatten_dict
from lightning.pytorch import seed_everything
from omegaconf import DictConfig, OmegaConf

from pvlight.audit.auditing import calibrate_on, check_fitting_options
from pvlight.audit.cautions import shared_groups
from pvlight.audit.result import Audit
from pvlight.checkpoints.card import MAX_TILE_SIZE, MIN_TILE_SIZE, Architecture, ModelCard
from pvlight.checkpoints.io import read_checkpoint, write_checkpoint
from pvlight.checkpoints.records import store_records
from pvlight.data.datamodule import TileDataModule
from pvlight.data.loading import DataSet, load_splits
from pvlight.data.masks import IGNORE_INDEX
from pvlight.data.sampling import CropShares
from pvlight.data.tiles import Tile, check_both_classes, log_resolution, typical_gsd, typical_tile_size
from pvlight.errors import InputError, check_range, own_warning_filters, warn, warn_each
from pvlight.files import PathLike, atomic_outputs, check_writable, file_sha256
from pvlight.inference.model import Model, as_model
from pvlight.inference.options import ModelOptions
from pvlight.inference.torch_backend import bound_to
from pvlight.jobs.overrides import compose_config, config_errors, quoted
from pvlight.jobs.printing import evaluate_command, print_closing_lines
from pvlight.jobs.settings import DataSettings, NetworkSettings, typed
from pvlight.jobs.trainer import build_trainer, isolated_process_state
from pvlight.models.adopting import ModelSettings, adopt
from pvlight.models.devices import choose_device, choose_dtype, memory_format
from pvlight.models.segmenter import Segmenter
from pvlight.training.module import SegmentationModule

log = logging.getLogger(__name__)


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
class OptimizerSettings:
    learning_rate: float
    weight_decay: float


@dataclass
class TrainSettings(NetworkSettings):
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


def train(data: PathLike, out: PathLike | None = None, overrides: Sequence[str] = ()) -> Model:
    """Train a segmentation network on labelled tiles, and calibrate its best checkpoint.

    Args:
        data: A folder of labelled tiles, or a `manifest.jsonl`.
        out: The folder for the checkpoints and the logs. Without it nothing is kept on disk, so keep the
            result with `Model.save`.
        overrides: Hydra overrides, as on the command line: `["experiment=cpu", "data.gsd=0.2"]`.

    Returns:
        The model of the best epoch, with its calibration.

    Example:
        >>> import pvlight
        >>> quick = ["init=best.ckpt", "trainer.max_steps=1", "trainer.enable_progress_bar=false", "tta=none"]
        >>> pvlight.train("data", "run", quick).record.tta
        'none'
    """
    with ExitStack() as stack:
        folder = out or stack.enter_context(tempfile.TemporaryDirectory(prefix="pvlight-"))
        paths = [f"data.root={quoted(os.fspath(data))}", f"out={quoted(os.fspath(folder))}"]
        with config_errors():
            result = fit_and_calibrate(compose_config("train", [*paths, *overrides]))
        if result is None:  # Under DDP, only the first rank goes on to calibrate and to run the rest.
            raise SystemExit(0)
        model = result.audit.model
        best = Path(folder, "best.ckpt").absolute()
        return replace(model, file=(best, file_sha256(best))) if out else model


def run(cfg: DictConfig) -> float:
    """Run the command, and return the best value of the monitored figure, for Hydra's sweepers."""
    if (result := fit_and_calibrate(cfg)) is None:
        return math.nan
    print(result.audit)
    print_closing_lines(result.written, evaluate_command(typed(TrainSettings, cfg).data, result.written[0]))
    return result.score


class TrainingResult(NamedTuple):
    audit: Audit
    score: float
    written: list[Path]


@own_warning_filters()
@isolated_process_state()
def fit_and_calibrate(cfg: DictConfig) -> TrainingResult | None:
    """Run the training that ``cfg`` describes. Every rank but the first returns None."""
    settings = typed(TrainSettings, cfg)
    out = Path(settings.out)
    check_fitting_options(settings.tta, settings.method)
    options = ModelOptions(
        settings.tta, settings.tile_size, device=settings.device, precision=settings.precision
    )
    device = choose_device(settings.device)
    dtype = choose_dtype(settings.precision, device)
    shares = CropShares(settings.data.crops_on_pv, settings.data.crops_on_errors)
    _check_out(out, settings.resume)
    stated = {one.name: getattr(settings.data, one.name) for one in fields(DataSettings)}
    splits = load_splits(DataSet(**stated | {"root": Path(stated["root"])}), ["train", "val"], ["test"])
    for split, tiles in splits.items():
        check_both_classes(split, tiles)
    train_tiles, val = splits["train"], splits["val"]
    seed_everything(settings.seed, workers=True, verbose=False)
    if settings.init:
        start = read_checkpoint(settings.init, settings.trust_checkpoint)
        segmenter, earlier = adopt(start, settings.model)
        architecture = earlier.architecture
    else:
        architecture, earlier = settings.model.architecture(), None
        segmenter = Segmenter(architecture, pretrained=settings.model.pretrained and not settings.resume)
    card = _model_card(settings, architecture, earlier, train_tiles, val)
    tile_size = cast(int, card.tile_size)
    warn_each(shared_groups(val, card.train_groups, "training"))
    log_resolution(train_tiles + val, card.gsd)

    trainer = build_trainer(cfg, card.gsd, device, dtype)
    loss = instantiate(cfg.loss, ignore_index=IGNORE_INDEX)
    crop_size = settings.data.crop_size or tile_size
    noted = {
        **{key: getattr(architecture, key) for key in ("encoder", "output_stride")},
        **{f"loss.{key}": value for key, value in settings.loss.items() if not key.startswith("_")},
        "batch_size": settings.data.batch_size,
        "crop_size": crop_size,
        "max_epochs": trainer.max_epochs,
        "seed": settings.seed,
    }
    segmenter.to(memory_format=memory_format(device))
    workers = 0 if device.type == "cpu" else min(4, os.cpu_count() or 1)
    datamodule = TileDataModule(
        train_tiles,
        val,
        gsd=card.gsd,
        crop_size=crop_size,
        tile_size=tile_size,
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
        log.info("Training %s on %s, validating in tiles of %d px.", architecture.encoder, device, tile_size)
    trainer.fit(module, datamodule=datamodule, ckpt_path=out / "last.ckpt" if settings.resume else None)
    if not trainer.is_global_zero:
        return None
    audit = _calibrate_best(out, options, val, settings.method)
    score = getattr(trainer.checkpoint_callback, "best_model_score", None)
    logs = [Path(one.log_dir) for one in trainer.loggers if one.log_dir]
    score = audit.summary["threshold"]["iou"] if score is None else float(score)
    return TrainingResult(audit, score, [out / "best.ckpt", out / "last.ckpt", *logs])


def _calibrate_best(out: Path, options: ModelOptions, val: list[Tile], method: str) -> Audit:
    """Give ``best.ckpt`` its records, and leave the rest of it as it is."""
    # A run that stops before its first validation has no best checkpoint yet.
    if not (saved := [path for path in (out / "best.ckpt", out / "last.ckpt") if path.exists()]):
        raise InputError("The run saved no checkpoint. Train for at least one step, and keep callbacks.last.")
    model = as_model(saved[0], **vars(options))
    model = replace(model, options=replace(options, tile_size=model.card.tile_size))
    audit, checkpoint = calibrate_on(model, val, "val", method, []), read_checkpoint(saved[0])
    store_records(checkpoint, bound_to(checkpoint, audit.model.records.values()), tta=model.tta)
    with atomic_outputs(out) as stage:
        write_checkpoint(stage / "best.ckpt", checkpoint)
    return audit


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


def _model_card(
    settings: TrainSettings,
    architecture: Architecture,
    earlier: ModelCard | None,
    train: list[Tile],
    val: list[Tile],
) -> ModelCard:
    """Describe the network. ``earlier`` is the card of the checkpoint that is being fine-tuned."""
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
