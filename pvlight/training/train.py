"""Training the segmenter from a config, then calibrating its best checkpoint."""

import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from lightning.pytorch import seed_everything
from omegaconf import DictConfig

from pvlight.audit.audit import Audit, calibrate_on, check_fitting_options
from pvlight.audit.report import shared_groups
from pvlight.checkpoints.card import (
    BUILTIN,
    Architecture,
    ModelCard,
    weights_path,
)
from pvlight.checkpoints.groups import hashed_groups
from pvlight.checkpoints.torch_file import read_checkpoint, store_records, write_checkpoint
from pvlight.data.dataset import (
    Tile,
    check_both_classes,
    load_splits,
    log_resolution,
    typical_gsd,
    typical_tile_size,
)
from pvlight.errors import InputError, library_call, warn_each
from pvlight.files import PathLike, file_sha256, is_url
from pvlight.inference.model import Model, ModelOptions, as_model
from pvlight.inference.torch_backend import bound_to
from pvlight.models.devices import choose_device, choose_dtype, memory_format
from pvlight.models.segmenter import Segmenter, adopt
from pvlight.models.settings import ModelSettings
from pvlight.training.augmentation import Augmentation
from pvlight.training.config import (
    compose_config,
    config_errors,
    quoted,
    typed,
)
from pvlight.training.crops import CropShares, TileDataModule
from pvlight.training.module import SegmentationModule
from pvlight.training.run_folder import (
    BEST,
    LAST,
    claimed,
    forget_folders,
    resumed_card,
    save_config,
    starting_point,
    without_folders,
)
from pvlight.training.settings import DataSettings, TrainSettings
from pvlight.training.trainer import build_loss, build_optimizer, build_trainer, isolated_process_state

log = logging.getLogger(__name__)


def train(data: PathLike, out: PathLike | None = None, overrides: Sequence[str] = ()) -> Model:
    """Train a segmentation network on labelled tiles, and calibrate its best checkpoint.

    Args:
        data: A folder of labelled tiles, or a `manifest.jsonl`.
        out: The folder for the checkpoints and the logs. Without it nothing is kept on disk, so keep the
            result with `Model.save`.
        overrides: Hydra overrides, as on the command line: `["experiment=cpu", "data.gsd=0.2"]`.

    Returns:
        The model of the best epoch, with its calibration.

    Examples:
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
        best = Path(folder, BEST).absolute()
        return replace(model, file=(best, file_sha256(best))) if out else model


class TrainingResult(NamedTuple):
    audit: Audit
    score: float
    written: list[Path]


@library_call()
@isolated_process_state()
def fit_and_calibrate(cfg: DictConfig) -> TrainingResult | None:
    """Run the training that ``cfg`` describes. Every rank but the first returns None."""
    settings = typed(TrainSettings, cfg)
    if is_url(settings.out):
        raise InputError(f"A run needs a local folder, not {settings.out}. Copy the folder there afterwards.")
    out = Path(settings.out)
    check_fitting_options(settings.tta, settings.method)
    options = ModelOptions(
        settings.tta, settings.tile_size, device=settings.device, precision=settings.precision
    )
    choose_dtype(settings.precision, choose_device(settings.device))  # This refuses bad ones before the work.
    shares = settings.data.shares()
    augmentation = settings.data.augmentation()
    optimizer = build_optimizer(settings.optimizer)
    start = starting_point(out, settings.resume)
    train_tiles, val = _load_tiles(settings.data)
    seed_everything(settings.seed, workers=True, verbose=False)
    segmenter, card = _network(settings, train_tiles, val)
    card = resumed_card(card, optimizer.func.__name__, settings.encoder_lr_factor, start) if start else card
    warn_each(shared_groups(val, card.train_groups, "training"))
    log_resolution(train_tiles + val, card.gsd)

    device = choose_device(settings.device, segmenter)
    trainer = build_trainer(cfg, card.gsd, device, choose_dtype(settings.precision, device))
    datamodule = _datamodule(settings.data, train_tiles, val, card, shares, augmentation, device.type)
    noted = _hyperparameters(settings, card.architecture, datamodule.crops.size, trainer.max_epochs)
    segmenter.to(memory_format=memory_format(device)).train()
    module = SegmentationModule(
        segmenter,
        card,
        build_loss(cfg.loss),
        optimizer,
        without_folders(noted),
        datamodule.sampler,
        settings.encoder_lr_factor,
        settings.freeze_norms_after,
    )
    with claimed(out) if trainer.is_global_zero else nullcontext():
        if trainer.is_global_zero:
            start = starting_point(out, settings.resume)  # Another run may have ended here in the meantime.
            save_config(cfg, out)
            log.info(
                "Training %s on %s, validating in tiles of %d px.",
                card.architecture.encoder,
                device,
                card.tile_size,
            )
        trainer.fit(module, datamodule=datamodule, ckpt_path=start)
        if not trainer.is_global_zero:
            return None
        audit = _calibrate_best(out, options, val, settings.method)
    score = getattr(trainer.checkpoint_callback, "best_model_score", None)
    score = audit.summary["threshold"]["iou"] if score is None else float(score)
    logs = [Path(one.log_dir) for one in trainer.loggers if one.log_dir]
    written = [path for path in (out / BEST, out / LAST, *logs, out / "mlruns") if path.exists()]
    return TrainingResult(audit, score, written)


def _calibrate_best(out: Path, options: ModelOptions, val: list[Tile], method: str) -> Audit:
    """Give ``best.ckpt`` its records, and leave the rest of it as it is."""
    # A run that stops before its first validation has no best checkpoint yet.
    if not (saved := [path for path in (out / BEST, out / LAST) if path.exists()]):
        raise InputError("The run saved no checkpoint. Train for at least one step, and keep callbacks.last.")
    model = as_model(saved[0], **vars(options))
    model = replace(model, options=replace(options, tile_size=model.card.tile_size))
    audit, checkpoint = calibrate_on(model, val, "val", method), read_checkpoint(saved[0])
    store_records(checkpoint, bound_to(checkpoint, audit.model.records.values()), tta=model.tta)
    # In a resumed run, the best checkpoint may still be that of an earlier release.
    model.card.store(checkpoint)
    forget_folders(checkpoint)
    write_checkpoint(out / BEST, checkpoint)
    return audit


def _load_tiles(data: DataSettings) -> tuple[list[Tile], list[Tile]]:
    splits = load_splits(data.data_set(), ["train", "val"], ["test"])
    for split, tiles in splits.items():
        check_both_classes(split, tiles)
    return splits["train"], splits["val"]


def _network(settings: TrainSettings, train: list[Tile], val: list[Tile]) -> tuple[Segmenter, ModelCard]:
    """Return the network to train, new or from ``init``, and its description."""
    if settings.init or _asks_for_builtin(settings.model):
        checkpoint = read_checkpoint(weights_path(settings.init or BUILTIN), settings.trust_checkpoint)
        segmenter, earlier = adopt(checkpoint, settings.model if settings.init else None)
        architecture, earlier_gsd, earlier_groups = earlier.architecture, earlier.gsd, earlier.train_groups
    else:
        architecture, earlier_gsd, earlier_groups = settings.model.architecture(), None, []
        segmenter = Segmenter(
            architecture, pretrained=bool(settings.model.pretrained) and not settings.resume
        )
    gsd = settings.model.gsd or typical_gsd(train) or typical_gsd(val) or earlier_gsd
    return segmenter, ModelCard(
        architecture=architecture,
        tile_size=settings.tile_size or typical_tile_size(val, gsd),
        gsd=gsd,
        group_pattern=settings.data.group_pattern,
        synthetic=all(tile.synthetic for tile in train),
        train_groups=sorted({*hashed_groups(tile.group for tile in train), *hashed_groups(earlier_groups)}),
    )


def _asks_for_builtin(model: ModelSettings) -> bool:
    """Say whether the settings name the built-in weights, and no override has changed the network."""
    if model.pretrained != BUILTIN:
        return False
    builtin = ModelCard.of(read_checkpoint(weights_path(BUILTIN))).architecture
    wanted = replace(model.architecture(), atrous_rates=builtin.atrous_rates)  # A U-Net does not use them.
    return wanted == builtin


def _datamodule(
    data: DataSettings,
    train: list[Tile],
    val: list[Tile],
    card: ModelCard,
    shares: CropShares,
    augmentation: Augmentation,
    device: str,
) -> TileDataModule:
    tile_size, workers = cast(int, card.tile_size), 0 if device == "cpu" else min(4, os.cpu_count() or 1)
    return TileDataModule(
        train,
        val,
        gsd=card.gsd,
        crop_size=data.crop_size or tile_size,
        tile_size=tile_size,
        batch_size=data.batch_size,
        num_workers=workers if data.num_workers is None else data.num_workers,
        shares=shares,
        augmentation=augmentation,
    )


def _hyperparameters(
    settings: TrainSettings, architecture: Architecture, crop_size: int, max_epochs: int | None
) -> dict[str, Any]:
    """Return what the loggers show in their tables of runs."""
    return {
        **{key: value for key, value in settings.optimizer.items() if not key.startswith("_")},
        **{key: getattr(architecture, key) for key in ("encoder", "output_stride")},
        **{f"loss.{key}": value for key, value in settings.loss.items() if not key.startswith("_")},
        "batch_size": settings.data.batch_size,
        "crop_size": crop_size,
        "max_epochs": max_epochs,
        "encoder_lr_factor": settings.encoder_lr_factor,
        "seed": settings.seed,
    }
