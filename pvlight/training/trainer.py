"""Building the Lightning Trainer, its checkpoint plugin, the optimizer and the loss from the config."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import instantiate
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import Logger, MLFlowLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities import disable_possible_user_warnings
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.rank_zero import rank_zero_module
from lightning.pytorch.utilities.seed import isolate_rng
from omegaconf import DictConfig

from pvlight.callback.callback import CalibrationCallback
from pvlight.checkpoints.torch_file import Checkpoint, read_checkpoint, write_checkpoint
from pvlight.data.masks import IGNORE_INDEX
from pvlight.errors import InputError

PRECISION_NAMES: dict[torch.dtype, Any] = {
    torch.float32: "32-true",
    torch.bfloat16: "bf16-mixed",
    torch.float16: "16-mixed",
}
# Lightning would fail on other types for these only once it is running.
_COUNTS = ("max_epochs", "max_steps", "accumulate_grad_batches", "num_sanity_val_steps", "log_every_n_steps")


def build_trainer(cfg: DictConfig, gsd: float | None, device: torch.device, dtype: torch.dtype) -> Trainer:
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
    for key in _COUNTS:
        if not isinstance(cfg.trainer.get(key), int | None):
            raise InputError(f"trainer.{key} must be a whole number, not {cfg.trainer[key]!r}.")
    # Paths reach these objects directly: `instantiate` would resolve a "${" in one a second time.
    out = str(cfg.out)
    callbacks = [instantiate(node) for node in (cfg.get("callbacks") or {}).values() if node]
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint):
            callback.dirpath = callback.dirpath or os.path.realpath(out)
        if isinstance(callback, CalibrationCallback):
            callback.gsd = gsd
    if cfg.trainer.get("enable_progress_bar", True):
        callbacks.append(progress_bar())
    arguments = {
        "accelerator": device.type,
        "precision": PRECISION_NAMES[dtype],
        "callbacks": callbacks,
        "logger": _build_logger(cfg.logger, out) if cfg.get("logger") else False,
        "plugins": [AtomicCheckpointIO()],
        "default_root_dir": out,
    }
    try:
        trainer = Trainer(**arguments | instantiate(cfg.trainer, _convert_="all"))
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"Lightning refuses the trainer.* settings: {error}") from error
    if trainer.world_size > 1 and HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN:
        # Each rank is started from the command line, and would run the whole sweep.
        raise InputError(
            "--multirun runs each trial on one device. Set trainer.devices=1, or start runs singly."
        )
    return trainer


def progress_bar() -> TQDMProgressBar:
    """Return a bar that gives a log file a line for each epoch, and not one for each step."""
    return TQDMProgressBar(refresh_rate=1 if sys.stdout.isatty() else sys.maxsize)


def _build_logger(node: DictConfig, out: str) -> Logger:
    """Build the logger, which writes to ``out`` unless the config gives it a ``save_dir``."""
    logger = instantiate(node, _partial_=True, _convert_="all")
    place = {} if node.get("save_dir") else {"save_dir": out}
    if logger.func is MLFlowLogger and not node.get("tracking_uri"):
        place = {"tracking_uri": Path(node.get("save_dir") or Path(out, "mlruns")).absolute().as_uri()}
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # MLflow 3 refuses a folder otherwise.
    try:
        return logger(**place)
    except (ImportError, TypeError) as error:
        raise InputError(f"Cannot build the logger {logger.func.__name__}: {error}") from error


def build_optimizer(settings: dict[str, Any]) -> partial[torch.optim.Optimizer]:
    """Return the optimizer's class with its arguments."""
    renamed = {"lr" if key == "learning_rate" else key: value for key, value in settings.items()}
    optimizer = instantiate(renamed, _partial_=True, _convert_="all")
    try:
        optimizer([torch.zeros(2, 2, requires_grad=True)])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{optimizer.func.__name__} refuses the optimizer.* settings: {error}") from error
    return optimizer


def build_loss(node: DictConfig) -> torch.nn.Module:
    try:
        return instantiate(node, _partial_=True, _convert_="all")(ignore_index=IGNORE_INDEX)
    except TypeError as error:
        raise InputError(
            f"Cannot build the loss: {error}. Its class gets every loss.* key, and "
            f"ignore_index={IGNORE_INDEX}, the label of the pixels that it must leave out."
        ) from error


class AtomicCheckpointIO(TorchCheckpointIO):
    """Stages each checkpoint in its destination folder, so that saving it is atomic.

    Lightning stages it in the system's temporary folder, and a move from there can be interrupted.
    """

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: Any = None) -> None:
        write_checkpoint(path, checkpoint)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> Checkpoint:
        return read_checkpoint(path)


@contextmanager
def isolated_process_state() -> Iterator[None]:
    """Silence Lightning's notes, and afterwards undo that and what seeding and DDP change in the process."""
    # Both copies of Lightning write their notes to the logger of the one that was imported last.
    notes, environment = vars(rank_zero_module)["log"], dict(os.environ)
    level = notes.level
    notes.setLevel(logging.WARNING)
    try:
        with isolate_rng(include_cuda=torch.cuda.is_initialized()):
            yield
    finally:
        notes.setLevel(level)
        os.environ.clear()
        os.environ.update(environment)
