"""Batches of multi-class predictions, checked and cut into chunks of shape (classes, pixels)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pvlight.calibration.tensors import LARGEST_LOGIT, BadValuesError, as_tensor, comparable
from pvlight.errors import InputError

MAX_CLASSES = 2**15
# On a CPU, temporaries of this many values stay in the cache. An accelerator needs more to be kept busy.
CPU_CHUNK, _ACCELERATOR_CHUNK = 2**18, 2**24
# Lower powers of 2 add nothing to a sum of at least 1, and their squares would be slow denormal numbers.
_LOWEST_EXPONENT = -60.0


@dataclass(frozen=True)
class Pixels:
    """A chunk of labelled pixels. Its shape does not depend on its values, which matters on MPS.

    Attributes:
        gaps: Each logit minus the largest of its pixel, of shape (classes, pixels). The softmax of the gaps
            is that of the logits.
        labels: The true class of each pixel, on the same device.
        weights: How many pixels each one stands for. Ignored pixels have 0.
    """

    gaps: Tensor
    labels: Tensor
    weights: NDArray[np.float64]

    @cached_property
    def true_gaps(self) -> Tensor:
        return self.gaps.gather(0, self.labels[None])[0]

    @cached_property
    def predicted(self) -> Tensor:
        return top_class(self.gaps)

    def weighted_sum(self, values: Tensor) -> float:
        return float((self.weights * values.cpu().numpy()).sum())


def pixel_chunks(logits: Tensor, target: Tensor, ignore_index: int | None) -> Iterator[Pixels]:
    """Yield the pixels of a batch of logits (N, C, ...) and labels (N, ...)."""
    for values, labels, ignored in class_chunks(logits, target, ignore_index):
        yield Pixels(gaps_of(values, ignored), labels, (~ignored).cpu().numpy().astype(np.float64))


def class_chunks(
    values: Tensor, target: Tensor, ignore_index: int | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield a copy of ``values`` in chunks of shape (C, pixels), each with its labels and ignored pixels."""
    values = as_tensor(values).detach()
    target = class_target(values, as_tensor(target).detach().to(values.device))
    classes, area = values.shape[1], max(1, math.prod(values.shape[2:]))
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


def is_one_hot(target: Tensor) -> bool:
    """Return whether every pixel has a single 1 along axis 1, and otherwise only 0."""
    ones = target == 1
    return bool((ones.sum(dim=1) == 1).all() and (ones | (target == 0)).all())


def _class_indices(target: Tensor, classes: int, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """Return the labels as int64, with 0 for those that are ignored, and where they are ignored."""
    target = comparable(target)
    ignored = torch.zeros_like(target, dtype=torch.bool) if ignore_index is None else target == ignore_index
    target = target.masked_fill(ignored, 0)
    labels = target.long().clamp(0, classes - 1)
    if not torch.equal(labels.to(target.dtype), target):
        raise BadValuesError(
            f"The target holds the labels {target[labels != target].unique()[:5].tolist()}. "
            f"Expected 0 to {classes - 1} or ignore_index, which is {ignore_index}."
        )
    return labels, ignored


def gaps_of(logits: Tensor, ignored: Tensor) -> Tensor:
    """Subtract each pixel's largest logit from a chunk, in place. Only ignored pixels may be NaN."""
    top = logits.clamp_(-LARGEST_LOGIT, LARGEST_LOGIT).amax(dim=0)
    if top.sum().isnan():
        top = logits.masked_fill_(ignored, 0).amax(dim=0)
        if top.sum().isnan():
            raise BadValuesError("Some logits are NaN. Check whether the network has diverged.")
    return logits.sub_(top)


def top_class(gaps: Tensor) -> Tensor:
    """Return the first class whose gap is 0. On a CPU this is several times as fast as ``argmax``."""
    countdown = torch.arange(len(gaps), 0, -1, dtype=gaps.dtype, device=gaps.device)[:, None]
    return len(gaps) - gaps.sign().add_(1).mul_(countdown).amax(dim=0).long()


def exponentials(gaps: Tensor, temperature: float = 1.0) -> Tensor:
    """Return the numerators of the softmax. That of the top class is 1."""
    # On an AMD CPU, torch's exp2 is four times as fast as its exp.
    return (gaps * (math.log2(math.e) / temperature)).clamp_(min=_LOWEST_EXPONENT).exp2_()
