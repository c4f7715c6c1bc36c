"""Checking that a batch's logits and target fit the task, and leaving out the samples that DDP repeats."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from pvlight.calibration.classes import class_target, is_one_hot
from pvlight.calibration.tensors import channel_difference, check_shapes, widened
from pvlight.errors import InputError, warn

MAX_LABELS = 1024
"""Each label of a multi-label task takes 1 MB."""
# Without a task, a target (N, C) up to this wide is taken for classes. A wider one may be flattened pixels.
_LIKELY_CLASSES = 32
_OTHER_TASKS = "task='multiclass' if the classes exclude each other, or task='multilabel' if they do not"


def for_task(task: str | None, logits: Tensor, target: Tensor, is_first: bool) -> tuple[Tensor, Tensor, int]:
    """Return the logits and the target as the task counts them, and the number of the head's channels.

    Args:
        is_first: Whether this is the first batch, whose values are checked for signs of a wrong setup.
    """
    if task == "multiclass":
        target = class_target(logits, target)
        if is_first:
            _warn_if_softmax(logits)
        return logits, target, logits.shape[1]
    if task == "multilabel":
        if logits.shape != target.shape or logits.ndim < 2 or not 1 <= logits.shape[1] <= MAX_LABELS:
            raise InputError(
                f"With task='multilabel', the logits and the target need the same shape (N, labels, ...), "
                f"with at most {MAX_LABELS:,} labels. "
                f"They have {tuple(logits.shape)} and {tuple(target.shape)}."
            )
        return logits, target, logits.shape[1]
    if is_first and logits.shape == target.shape and target.ndim > 1 and target.shape[1] > 1:
        _check_axis_is_not_classes(task, target)
    channels = _binary_channels(logits, target)
    if channels == 2:
        if is_first:
            _warn_if_softmax(logits)
        logits = channel_difference(logits)
    check_shapes(logits, target)
    return logits, target, channels


def _check_axis_is_not_classes(task: str | None, target: Tensor) -> None:
    """Raise or warn if axis 1 of a binary target seems to hold classes, which would all be pooled."""
    shape, width = tuple(target.shape), target.shape[1]
    if target.numel() > width and is_one_hot(target):
        one_hot = (
            f"The target of shape {shape} is one-hot along axis 1. If that axis holds classes, set "
            "task='multiclass' or give one label per pixel, such as target[:, 1]."
        )
        if width == 2:
            raise InputError(one_hot)
        if task is None:
            raise InputError(f"{one_hot} If it holds pixels, set task='binary'.")
        warn(one_hot)  # The mask of a thin line also has one positive pixel in each column.
    if task or (target.ndim == 3 and width > 2):
        return
    ambiguity = (
        f"The logits and the target both have shape {shape}, so axis 1 may hold {width} classes, as in a "
        f"one-hot target. If it does, set {_OTHER_TASKS}. If it holds pixels, set task='binary'."
    )
    if target.ndim > 2 or width <= _LIKELY_CLASSES:
        raise InputError(ambiguity)
    warn(ambiguity)


def _binary_channels(logits: Tensor, target: Tensor) -> int:
    """Return the number of channels of a binary head, 1 or 2. Logits without a channel axis have 1."""
    has_channels = logits.ndim > 1 and (
        logits.ndim == target.ndim + 1 or (logits.ndim == target.ndim and target.shape[1] == 1)
    )
    if has_channels and logits.shape[1] > 2:
        raise InputError(
            f"The logits have {logits.shape[1]} channels (shape {tuple(logits.shape)}), but a binary task "
            f"has one or two. Set {_OTHER_TASKS}."
        )
    return logits.shape[1] if has_channels else 1


def _warn_if_softmax(logits: Tensor) -> None:
    if logits.numel() and logits.min() >= 0 and ((widened(logits).sum(dim=1) - 1).abs() < 0.01).all():
        warn("The channels add up to 1, like probabilities. Pass the logits from before the softmax.")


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
        return torch.atleast_1d(logits)[:0], torch.atleast_1d(target)[:0]
    if len(logits) == samples:
        return logits[:-1], target[:-1]
    warn(
        "A sample that DistributedSampler repeats is counted twice, because it cannot be "
        "located in its batch. Return logits whose first axis is the batch, in batches of one size."
    )
    return logits, target
