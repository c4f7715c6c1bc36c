"""Extracting one logit and one label per pixel from the validation batch of any LightningModule."""

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from pvlight.calibration.tensors import widened
from pvlight.errors import InputError, warn


def from_outputs(outputs: Any, logits_key: str, target_key: str) -> tuple[Any, Any]:
    """Return the logits and the target from the dict that ``validation_step`` returned."""
    if isinstance(outputs, Mapping) and logits_key in outputs and target_key in outputs:
        return outputs[logits_key], outputs[target_key]
    received = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else type(outputs).__name__
    raise InputError(
        f"CalibrationCallback needs validation_step to return a dict with {logits_key!r} and {target_key!r}, "
        f"but it returned {received}. Return them, set logits_key and target_key, or pass extract=."
    )


def tensor_pair(pair: Any) -> tuple[Tensor, Tensor]:
    """Return ``pair`` as the logits and the target, or raise if it is not two tensors."""
    items = list(pair) if isinstance(pair, tuple | list) else [pair]
    if len(items) != 2 or not all(isinstance(item, Tensor) for item in items):
        received = ", ".join(type(item).__name__ for item in items[:4])
        raise InputError(
            f"CalibrationCallback needs the logits and the target as two tensors, but got: {received}. "
            "Pass an extract= that returns that pair."
        )
    return items[0], items[1]


def head_channels(logits: Tensor, target: Tensor) -> int:
    """Return the number of channels of the logits, 1 or 2. Logits without a channel axis have 1."""
    if logits.shape == target.shape and (
        target.shape[1:2] == (2,) or (target.ndim > 3 and target.shape[1] > 1)
    ):
        raise InputError(
            f"The target has {target.shape[1]} channels (shape {tuple(target.shape)}), so it seems to be "
            "one-hot. Give one label per pixel, such as target[:, 1]."
        )
    has_channels = logits.ndim > 1 and (
        logits.ndim == target.ndim + 1 or (logits.ndim == target.ndim and target.shape[1] == 1)
    )
    if has_channels and logits.shape[1] > 2:
        raise InputError(
            f"The logits have {logits.shape[1]} channels (shape {tuple(logits.shape)}), but calibration is "
            "binary. Give one or two channels, or pass extract= to set one class against the rest."
        )
    return logits.shape[1] if has_channels else 1


def warn_if_softmax(two_channels: Tensor) -> None:
    if (two_channels >= 0).all() and ((widened(two_channels).sum(dim=1) - 1).abs() < 0.01).all():
        warn("The two channels add up to 1, like probabilities. Pass the logits from before the softmax.")


def names_logged_in_steps(trainer: Trainer) -> set[str]:
    """Return the names that ``validation_step`` logged and that a monitor sees without a loader suffix.

    This reads the Trainer's private results, because ``callback_metrics`` does not say who logged a name.
    """
    return {
        meta.name
        for meta in (metric.meta for metric in (trainer._results or {}).values())
        if meta.fx == "validation_step" and not (meta.add_dataloader_idx and meta.dataloader_idx is not None)
    }


def validation_loaders(trainer: Trainer) -> list[Any]:
    """Return the validation loaders of the running loop.

    ``trainer.val_dataloaders`` cannot be used, because it keeps the loaders of an earlier ``fit``.
    """
    loop = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    return loop._combined_loader.flattened if loop._combined_loader else []


def without_padding(logits: Tensor, target: Tensor, loader: Any, batch_idx: int) -> tuple[Tensor, Tensor]:
    """Drop the sample that a DistributedSampler repeats to give every rank the same number of samples."""
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batches is None else batches, "sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return logits, target
    # The sampler assigns indices to ranks in turn, so only a rank's last sample can be a repeat.
    genuine = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    if genuine >= len(sampler) or batch_idx < len(loader) - 1:
        return logits, target
    samples = len(sampler) - batch_idx * getattr(batches, "batch_size", 1)
    if samples > getattr(batches, "batch_size", math.inf):  # drop_last has dropped it already.
        return logits, target
    if samples == 1:
        return logits.reshape(-1)[:0], target.reshape(-1)[:0]
    if len(logits) == samples:
        return logits[:-1], target[:-1]
    warn(
        "A validation sample that DistributedSampler repeats is counted twice, because it cannot be "
        "located in its batch. Return logits whose first axis is the batch, in batches of one size."
    )
    return logits, target
