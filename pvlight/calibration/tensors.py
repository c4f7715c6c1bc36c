"""Tensors of logits and targets: checking them, cutting them into chunks, and exchange between ranks."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from pvlight.calibration.scaling import INFINITE_LOGIT
from pvlight.errors import InputError

IGNORED = 2
"""The class code of pixels that are not counted. Negative pixels have 0, and positive ones 1."""
LARGEST_LOGIT = torch.finfo(torch.float16).max
"""Logits are kept as float16, so larger ones count as this."""
NO_PIXELS = "No pixels were counted: either there were none, or all of them are ignored."
MAX_CLASSES = 2**15
"""Labels are kept as int16."""
CPU_CHUNK = 2**18
"""On a CPU, temporaries of this many values stay in the cache, and memory does not grow with the batch."""
# An accelerator needs more values to be kept busy.
_ACCELERATOR_CHUNK = 2**24

T = TypeVar("T")


class BadValuesError(InputError):
    """The tensors have the right shapes but hold values that cannot be counted."""


def chunks(values: Tensor, target: Tensor, ignore_index: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield flat chunks of ``values``, each with its int32 class codes: 0, 1 or ``IGNORED``."""
    values, target = as_tensor(values), as_tensor(target)
    check_shapes(values, target)
    values = values.detach().reshape(-1)
    target = target.detach().reshape(-1).to(values.device)
    size = CPU_CHUNK if values.device.type == "cpu" else 2**30
    for start in range(0, len(values), size):
        yield values[start : start + size], class_codes(target[start : start + size], ignore_index)


def class_chunks(
    values: Tensor, target: Tensor, ignore_index: int | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield a copy of ``values`` in chunks of shape (C, pixels), each with its labels and ignored pixels."""
    values = as_tensor(values).detach()
    target = class_target(values, as_tensor(target).detach().to(values.device))
    classes = values.shape[1]
    area = max(1, math.prod(values.shape[2:]))
    size = (CPU_CHUNK if values.device.type == "cpu" else _ACCELERATOR_CHUNK) // classes
    samples = max(1, size // area)
    dtype = torch.promote_types(values.dtype, torch.float32)
    for first in range(0, len(values), samples):
        columns = values[first : first + samples].transpose(0, 1).flatten(1)
        labels = target[first : first + samples].flatten()
        for start in range(0, len(labels), size):
            part = slice(start, start + size)
            chunk = columns[:, part].to(dtype, copy=True, memory_format=torch.contiguous_format)
            yield chunk, *_class_indices(labels[part], classes, ignore_index)


def check_shapes(values: Tensor, target: Tensor) -> None:
    """Raise unless the shapes are equal, apart from a channel axis of length 1 on either side."""
    has_extra_axis = _without_channel(values) == target.shape or _without_channel(target) == values.shape
    if values.shape != target.shape and not has_extra_axis:
        raise InputError(
            f"The predictions have shape {tuple(values.shape)} and the target {tuple(target.shape)}. "
            "They must be equal, apart from a channel axis of length 1."
        )


def class_target(values: Tensor, target: Tensor) -> Tensor:
    """Return the labels in shape (N, ...), or raise if they do not go with ``values`` (N, C, ...)."""
    if values.ndim < 2 or not 2 <= values.shape[1] <= MAX_CLASSES:
        raise InputError(
            f"Multi-class predictions need 2 to {MAX_CLASSES:,} classes on axis 1, but their shape is "
            f"{tuple(values.shape)}. A single logit for each pixel is a binary task."
        )
    shape = values.shape[:1] + values.shape[2:]
    if target.shape == values.shape:
        if not is_one_hot(target):
            raise BadValuesError(
                "The target has a channel for each class, but is not one-hot. Give class numbers, or use "
                "task='multilabel' if a pixel can have several labels."
            )
        return target.byte().argmax(dim=1)
    if target.shape not in (shape, (shape[0], 1, *shape[1:])):
        raise InputError(
            f"The predictions have shape {tuple(values.shape)} and the target {tuple(target.shape)}. "
            f"With the classes on axis 1, the target must have shape {tuple(shape)}."
        )
    return target.reshape(shape)


def class_codes(target: Tensor, ignore_index: int | None) -> Tensor:
    """Convert labels to int32 class codes, and raise if a label is not 0, 1 or ``ignore_index``."""
    target = _comparable(target)
    if not target.is_floating_point() and ignore_index not in (0, 1):
        low, high = target.aminmax()
        if low >= 0 and high <= 1:
            return target.int()
    known = (target == 0) | (target == 1)
    codes = target.int()
    if ignore_index is not None:
        ignored = target == ignore_index
        known |= ignored
        codes = codes.masked_fill(ignored, IGNORED)
    if not known.all():
        raise BadValuesError(
            f"The target holds the labels {target[~known].unique()[:5].tolist()}. "
            f"Expected 0, 1 or ignore_index, which is {ignore_index}."
        )
    return codes


def is_one_hot(target: Tensor) -> bool:
    """Return whether every pixel has a single 1 along axis 1, and otherwise only 0."""
    ones = target == 1
    return bool((ones.sum(dim=1) == 1).all() and (ones | (target == 0)).all())


def as_tensor(values: Any) -> Tensor:
    """Return a tensor, an array or a list as a tensor. An array is copied only if torch cannot share it."""
    if isinstance(values, Tensor):
        return values
    if hasattr(values, "__array__"):
        values = np.require(values, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    return torch.as_tensor(values)


def widened(values: Tensor) -> Tensor:
    """Return ``values`` as float32, unless they are float64 already."""
    return values if values.dtype == torch.float64 else values.float()


def finite_logits(logits: Tensor) -> Tensor:
    """Return a copy in at least float32, with ±∞ replaced by ±16. NaN stays NaN."""
    return widened(as_tensor(logits)).nan_to_num(nan=torch.nan, posinf=INFINITE_LOGIT, neginf=-INFINITE_LOGIT)


def channel_difference(logits: Tensor) -> Tensor:
    """Return the binary logit of a two-channel head: the second channel minus the first."""
    return widened(logits[:, 1]) - widened(logits[:, 0])


def bin_indices(probabilities: Tensor, n_bins: int) -> Tensor:
    """Return the int32 bin of each probability. Bins are closed on the right, and the first holds 0."""
    # Compare with the nearest edge, since ceil(p × n) puts some values on an edge in the next bin.
    # Divide by a tensor: given a plain number, a GPU multiplies by its inexact reciprocal.
    edge = (probabilities * n_bins).round_()
    above = probabilities > edge / edge.new_full((), n_bins)
    return edge.int().add_(above).sub_(1).clamp_(min=0)


def own_rank() -> int:
    """Return the rank of this process, which is 0 if it is the only one."""
    return distributed.get_rank() if _is_distributed() else 0


def from_all_ranks(value: T) -> list[T]:
    """Return the ``value`` of each rank, in the order of the ranks. Every rank must call this."""
    if not _is_distributed():
        return [value]
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def _without_channel(values: Tensor) -> tuple[int, ...]:
    """Return the shape without axis 1, if that has length 1."""
    shape = tuple(values.shape)
    return shape[:1] + shape[2:] if shape[1:2] == (1,) else shape


def _comparable(target: Tensor) -> Tensor:
    """Return labels in a type that holds any ``ignore_index``. As uint8, -1 would wrap around to 255."""
    if target.is_floating_point():
        return widened(target)
    return target if target.dtype == torch.int64 else target.int()


def _class_indices(target: Tensor, classes: int, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """Return the labels as int64, with 0 for those that are ignored, and where they are ignored."""
    target = _comparable(target)
    ignored = torch.zeros_like(target, dtype=torch.bool) if ignore_index is None else target == ignore_index
    target = target.masked_fill(ignored, 0)
    labels = target.long().clamp(0, classes - 1)
    if not torch.equal(labels.to(target.dtype), target):
        raise BadValuesError(
            f"The target holds the labels {target[labels != target].unique()[:5].tolist()}. "
            f"Expected 0 to {classes - 1} or ignore_index, which is {ignore_index}."
        )
    return labels, ignored


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()
