"""The folder of a training run, which one run at a time may use, and resuming from it on any device."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch.optim import Optimizer

from pvlight.checkpoints.card import ModelCard
from pvlight.checkpoints.torch_file import read_checkpoint
from pvlight.errors import InputError
from pvlight.files import check_writable

BEST, LAST = "best.ckpt", "last.ckpt"
_LOCK = ".training.lock"
# These options choose an optimizer's kernels, and so belong to the device and not to the run.
_KERNEL_OPTIONS = ("fused", "foreach", "capturable")


def starting_point(out: Path, resume: bool) -> Path | None:
    """Return the checkpoint to resume from, or None for a new run. Raise if ``out`` does not suit either."""
    check_writable(out)
    # A run that was killed at the end of its first epoch has written only the best checkpoint.
    saved = next((out / name for name in (LAST, BEST) if (out / name).is_file()), None)
    if resume and not saved:
        raise InputError(f"There is no {out / LAST} to resume from. Leave out --resume.")
    if saved and not resume:
        raise InputError(
            f"{out} already holds a trained model. Choose another folder, or go on with --resume."
        )
    return saved


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Keep other trainings out of the folder, and clear what a killed one left half-written.

    The operating system holds the lock, so it ends with the process however that ends.
    """
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(
            f"Another training is running in {out}. Choose another folder, or wait for it to end."
        ) from error
    try:
        for staging in [*out.glob(".partial-*"), *out.glob("csv/*/.partial-*")]:
            shutil.rmtree(staging, ignore_errors=True)
        yield
    finally:
        lock.release()
        with suppress(OSError):
            (out / _LOCK).unlink()


def resumed_card(card: ModelCard, optimizer: str, encoder_lr_factor: float, path: Path) -> ModelCard:
    """Add the run's earlier training groups to ``card``, or raise if the run cannot go on in this way."""
    checkpoint = read_checkpoint(path)
    if not checkpoint.get("optimizer_states"):
        raise InputError(
            f"{path} holds no optimizer state to resume from. Fine-tune it into another folder with --init."
        )
    begun = ModelCard.of(checkpoint)
    fixed = ("architecture", "tile_size", "gsd", "group_pattern")
    changed = [name for name in fixed if getattr(card, name) != getattr(begun, name)]
    # The first release stored neither setting, and always trained with these values.
    noted = {"optimizer": "AdamW", "encoder_lr_factor": 1} | checkpoint.get("hyper_parameters", {})
    if noted["optimizer"] != optimizer:
        changed.append("optimizer")
    if noted["encoder_lr_factor"] != encoder_lr_factor:
        changed.append("encoder_lr_factor")
    if changed:
        raise InputError(
            f"The run in {path.parent} had another {' and '.join(changed)}. "
            "Repeat its command with --resume added; its config.yaml lists the settings."
        )
    return replace(card, train_groups=sorted({*card.train_groups, *begun.train_groups}))


def adapt_to_this_device(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Return a saved optimizer state with this optimizer's kernels, and in its parameters' memory layout.

    A fused kernel takes the layout for granted, and the CPU's differs from an accelerator's.
    """
    groups, states = [], dict(saved["state"])
    for own, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        groups.append(group | {key: own[key] for key in _KERNEL_OPTIONS if key in own})
        for parameter, index in zip(own["params"], group["params"], strict=True):
            if index in states:
                states[index] = {key: _laid_out(value, parameter) for key, value in states[index].items()}
    return {"state": states, "param_groups": groups}


def _laid_out(value: Any, parameter: torch.Tensor) -> Any:
    if torch.is_tensor(value) and value.ndim and value.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(value)
    return value
