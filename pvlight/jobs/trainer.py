"""Building the Lightning Trainer from the config."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import instantiate
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.utilities import disable_possible_user_warnings
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.seed import isolate_rng
from omegaconf import DictConfig

from pvlight.errors import InputError
from pvlight.inference.options import AUTO
from pvlight.training.callback import CalibrationCallback
from pvlight.training.checkpoint_io import AtomicCheckpointIO

_PRECISION = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
# Lightning would fail on other types for these only once it is running.
_COUNTS = ("max_epochs", "max_steps", "accumulate_grad_batches", "num_sanity_val_steps", "log_every_n_steps")


@contextmanager
def isolated_process_state() -> Iterator[None]:
    """Silence Lightning's notes, and afterwards undo that and what seeding and DDP change in the process."""
    notes, environment = logging.getLogger("lightning.pytorch.utilities.rank_zero"), dict(os.environ)
    level = notes.level
    notes.setLevel(logging.WARNING)
    try:
        with isolate_rng(include_cuda=torch.cuda.is_initialized()):
            yield
    finally:
        notes.setLevel(level)
        os.environ.clear()
        os.environ.update(environment)


def build_trainer(cfg: DictConfig, gsd: float | None, device: torch.device, dtype: torch.dtype) -> Trainer:
    disable_possible_user_warnings()
    warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
    for key in _COUNTS:
        if not isinstance(cfg.trainer.get(key), int | None):
            raise InputError(f"trainer.{key} must be a whole number, not {cfg.trainer[key]!r}.")
    # Paths reach these objects directly: `instantiate` would resolve a "${" in one a second time.
    out = str(cfg.out)
    callbacks = [
        instantiate(node, **{"method": "temperature"} if node.get("method") == AUTO else {})
        for node in (cfg.get("callbacks") or {}).values()
        if node
    ]
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint):
            callback.dirpath = callback.dirpath or os.path.realpath(out)
        if isinstance(callback, CalibrationCallback):
            callback.gsd = gsd
    if cfg.trainer.get("enable_progress_bar", True):
        callbacks.append(TQDMProgressBar())
    arguments = {
        "accelerator": device.type,
        "precision": _PRECISION[dtype],
        "callbacks": callbacks,
        "logger": instantiate(cfg.logger, _partial_=True)(save_dir=out) if cfg.get("logger") else False,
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
