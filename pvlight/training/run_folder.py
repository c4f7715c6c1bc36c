"""The folder of a training run, which one run at a time may use, and resuming from it on any device.

No file of a run names a folder, so a run can be moved, and its model passed on.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch
from filelock import FileLock, Timeout
from omegaconf import DictConfig, OmegaConf
from torch.optim import Optimizer

from pvlight.checkpoints.card import ModelCard
from pvlight.checkpoints.groups import hashed_groups
from pvlight.checkpoints.torch_file import Checkpoint, read_checkpoint
from pvlight.errors import InputError, warn
from pvlight.files import is_url, name_of
from pvlight.folders import check_out, result_folder
from pvlight.training.config import escaped

BEST, LAST = "best.ckpt", "last.ckpt"
_CONFIG, _LOCK = "config.yaml", ".training.lock"
# These settings are paths even where they are relative.
_PATH_KEYS = ("root", "out", "init", "save_dir", "dirpath", "default_root_dir")
# These options choose an optimizer's kernels, and so belong to the device and not to the run.
_KERNEL_OPTIONS = ("fused", "foreach", "capturable")


def starting_point(out: Path, resume: bool) -> Path | None:
    """Return the checkpoint to resume from, or None for a new run. Raise if ``out`` does not suit either."""
    check_out(out, [BEST, LAST, _CONFIG])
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


def save_config(cfg: DictConfig, out: Path) -> None:
    """Write the run's settings, and warn if it is being resumed with other ones."""
    settings = without_folders(OmegaConf.to_container(cfg))
    if cfg.resume and (out / _CONFIG).is_file():
        old = _flattened(without_folders(OmegaConf.to_container(OmegaConf.load(out / _CONFIG))))
        new, free = _flattened(settings), ("resume", "out", "device")
        if lost := [f"{key}={old[key]}" for key in old if key not in free and old[key] != new.get(key)]:
            warn(
                f"The run goes on with other settings than it had: {' '.join(lost)}. "
                "Repeat any that should stay."
            )
    with result_folder(out, "run") as stage:
        OmegaConf.save(settings, stage / _CONFIG)


def without_folders(setting: Any, key: str = "") -> Any:
    """Return nested settings in which each path or URL is only its last name."""
    if isinstance(setting, dict):
        return {name: without_folders(value, name) for name, value in setting.items()}
    if isinstance(setting, list):
        return [without_folders(value, key) for value in setting]
    if not isinstance(setting, str):
        return setting
    is_absolute = PurePosixPath(setting).is_absolute() or PureWindowsPath(setting).is_absolute()
    is_path = key in _PATH_KEYS or is_absolute or is_url(setting)
    return escaped(name_of(setting)) if is_path else setting


def _flattened(nested: Any, prefix: str = "") -> dict[str, Any]:
    """Return the values of nested dicts by their dotted keys."""
    if not isinstance(nested, dict):
        return {prefix.rstrip("."): nested}
    return {k: v for key, value in nested.items() for k, v in _flattened(value, f"{prefix}{key}.").items()}


def forget_folders(checkpoint: Checkpoint) -> None:
    """Make the paths in the state of each ModelCheckpoint relative to that callback's folder."""
    states = checkpoint.get("callbacks", {})
    for key, state in states.items():
        if isinstance(state, dict) and "best_k_models" in state:
            states[key] = _moved(state, "")


def restore_folders(checkpoint: Checkpoint, callbacks: Iterable[Any]) -> None:
    """Put those paths into the present folders. A best checkpoint that is gone no longer has to be beaten."""
    states = checkpoint.get("callbacks", {})
    for callback in callbacks:
        if state := states.pop(callback.state_key, None):
            state = _moved(state, str(callback.dirpath))
            if Path(state["best_model_path"]).is_file():
                states[callback.state_key] = state


def _moved(state: dict[str, Any], folder: str) -> dict[str, Any]:
    def moved(path: str) -> str:
        relative = path.removeprefix(str(state["dirpath"])).lstrip("\\/")
        return relative and os.path.join(folder, relative)  # noqa: PTH118 (Lightning compares the text)

    paths = {key: moved(state[key]) for key in ("best_model_path", "kth_best_model_path", "last_model_path")}
    scores = {moved(path): score for path, score in state["best_k_models"].items()}
    return state | paths | {"dirpath": folder, "best_k_models": scores}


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
    return replace(card, train_groups=hashed_groups([*card.train_groups, *begun.train_groups]))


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
