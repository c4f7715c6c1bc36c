"""Input checks and integer counting on any device, shared by the metrics and the histogram."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pvlight.calibration.scaling import INFINITE_LOGIT
from pvlight.errors import InputError

IGNORED = 2
"""The class code of pixels that are not counted. Negative pixels have 0, and positive ones 1."""
LARGEST_LOGIT = torch.finfo(torch.float16).max
"""Logits are kept as float16, so larger ones count as this."""
NO_PIXELS = "No pixels were counted: either there were none, or all of them are ignored."

# On a CPU, temporaries of this size stay in the cache, and memory does not grow with the batch.
_CPU_CHUNK = 2**18


class BadValuesError(InputError):
    """The tensors have the right shapes but hold values that cannot be counted."""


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


def chunks(values: Tensor, target: Tensor, ignore_index: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield flat chunks of ``values``, each with its int32 class codes: 0, 1 or ``IGNORED``."""
    values, target = as_tensor(values), as_tensor(target)
    check_shapes(values, target)
    values, target = values.detach().reshape(-1), target.detach().reshape(-1).to(values.device)
    size = _CPU_CHUNK if values.device.type == "cpu" else 2**30
    for start in range(0, len(values), size):
        yield values[start : start + size], class_codes(target[start : start + size], ignore_index)


def check_shapes(values: Tensor, target: Tensor) -> None:
    """Raise unless the shapes are equal, apart from a channel axis of length 1 on either side."""

    def without_channel(shape: torch.Size) -> torch.Size:
        return shape[:1] + shape[2:] if shape[1:2] == (1,) else shape

    if values.shape not in (target.shape, without_channel(target.shape)) and (
        without_channel(values.shape) != target.shape
    ):
        raise InputError(
            f"The predictions have shape {tuple(values.shape)} and the target {tuple(target.shape)}. "
            "They must be equal, apart from a channel axis of length 1."
        )


def comparable(target: Tensor) -> Tensor:
    """Return labels in a type that holds any ``ignore_index``. As uint8, -1 would wrap around to 255."""
    if target.is_floating_point():
        return widened(target)
    return target if target.dtype == torch.int64 else target.int()


def class_codes(target: Tensor, ignore_index: int | None) -> Tensor:
    """Convert labels to int32 class codes, and raise if a label is not 0, 1 or ``ignore_index``."""
    target = comparable(target)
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


def bin_indices(probabilities: Tensor, n_bins: int) -> Tensor:
    """Return the int32 bin of each probability. Bins are closed on the right, and the first holds 0."""
    # Compare with the nearest edge, since ceil(p × n) puts some values on an edge in the next bin.
    # Divide by a tensor: given a plain number, a GPU multiplies by its inexact reciprocal.
    edge = (probabilities * n_bins).round_()
    above = probabilities > edge / edge.new_full((), n_bins)
    return edge.int().add_(above).sub_(1).clamp_(min=0)


def count(cells: Tensor, size: int) -> Tensor:
    """Count how often each value of ``range(size)`` occurs in ``cells``, as int64."""
    if cells.device.type == "cpu":
        return torch.bincount(cells, minlength=size)
    # bincount has been slow or missing on MPS, where only 32-bit integers add atomically.
    counts = torch.zeros(size, dtype=torch.int32, device=cells.device)
    return counts.scatter_add_(0, cells.long(), torch.ones_like(cells, dtype=torch.int32)).long()
