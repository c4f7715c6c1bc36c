"""Tensors of logits and targets: checking them, cutting them into chunks, and exchange between ranks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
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
CPU_CHUNK = 2**17
"""On a CPU, temporaries of this many values stay in the cache, and memory does not grow with the batch."""
# An accelerator needs more values to be kept busy.
_ACCELERATOR_CHUNK = 2**24

# A multi-class chunk has this many pixels, unless its logits would no longer fit in the cache.
_CHUNK_PIXELS = 2**16
_CHUNK_LOGITS = 2**20

T = TypeVar("T")
IgnoreIndex = int | Sequence[int] | None
"""One label whose pixels are not counted, several, or none."""


class BadValuesError(InputError):
    """The setup is right, but these tensors hold values that cannot be counted, such as NaN."""


class ClassChunk(NamedTuple):
    """Some pixels of a multi-class batch: the same ``positions`` of each of its ``images``.

    Attributes:
        values: The predictions in shape (classes, pixels). They may be a view of the caller's tensor.
        labels: The class of each pixel as int64, which is 0 where the pixel is ignored.
        ignored: Which pixels are ignored, or None if none are.
        scratch: A tensor like ``values`` to compute in. All chunks of a batch share its memory.
    """

    values: Tensor
    labels: Tensor
    ignored: Tensor | None
    scratch: Tensor
    images: slice
    positions: range


class Ranks:
    """The processes that count one pass, which are all those of DDP if ``together`` is set."""

    def __init__(self, together: bool = True) -> None:
        is_shared = together and distributed.is_available() and distributed.is_initialized()
        self.count = distributed.get_world_size() if is_shared else 1
        self._next_image = distributed.get_rank() if is_shared else 0

    def next_images(self, images: int) -> NDArray[np.int64]:
        """Return the numbers in the data set of this rank's next images. The ranks take images in turn."""
        numbers = self._next_image + self.count * np.arange(images)
        self._next_image += self.count * images
        return numbers

    def gathered(self, value: T) -> list[T]:
        """Return the ``value`` of each rank, in the order of the ranks. Every rank must call this."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value)
        return values

    def summed(self, counts: NDArray) -> NDArray:
        """Return the sum of all ranks' ``counts``. Every rank must call this."""
        return np.sum(self.gathered(counts), axis=0)


def chunks(values: Tensor, target: Tensor, ignore_index: IgnoreIndex) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield flat chunks of ``values``, each with its int32 class codes: 0, 1 or ``IGNORED``."""
    for chunk, labels in flat_parts(values, target, CPU_CHUNK):
        yield chunk, class_codes(labels, ignore_index)


def flat_parts(values: Tensor, target: Tensor, cpu_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield binary predictions and their labels in flat parts. An accelerator gets far larger ones."""
    values, target = plain_tensor(values), plain_tensor(target)
    check_shapes(values, target)
    values = values.reshape(-1)
    target = target.reshape(-1).to(values.device)
    size = cpu_size if values.device.type == "cpu" else 2**30
    for start in range(0, len(values), size):
        yield values[start : start + size], target[start : start + size]


def class_chunks(values: Tensor, target: Tensor, ignore_index: IgnoreIndex) -> Iterator[ClassChunk]:
    """Yield the pixels of predictions (N, C, ...) and labels (N, ...), in at least float32."""
    values = plain_tensor(values)
    target = class_target(values, plain_tensor(target).to(values.device))
    if not target.numel():
        return
    classes, area = values.shape[1], math.prod(values.shape[2:])
    size = chunk_pixels(classes) if values.device.type == "cpu" else _ACCELERATOR_CHUNK // classes
    size = min(size, target.numel())
    dtype = torch.promote_types(values.dtype, torch.float32)
    memory = torch.empty(classes * size, dtype=dtype, device=values.device)
    for images in _ranges(len(values), max(1, size // area)):
        columns = values[images.start : images.stop].transpose(0, 1).flatten(1)
        labels = target[images.start : images.stop].flatten()
        for positions in _ranges(area, size):
            part = slice(positions.start, positions.stop * len(images))
            chunk = columns[:, part].to(dtype)
            if chunk.stride(1) != 1:
                chunk = chunk.contiguous()
            scratch = memory[: chunk.numel()].view(chunk.shape)
            indices, ignored = _class_indices(labels[part], classes, ignore_index)
            yield ClassChunk(chunk, indices, ignored, scratch, slice(images.start, images.stop), positions)


def chunk_pixels(classes: int) -> int:
    """Return how many pixels a chunk has on a CPU."""
    return min(_CHUNK_PIXELS, _CHUNK_LOGITS // classes)


def check_shapes(values: Tensor, target: Tensor) -> None:
    """Raise unless the shapes are equal, apart from a channel axis of length 1 on either side."""
    has_extra_axis = _without_channel(values) == target.shape or _without_channel(target) == values.shape
    if values.shape != target.shape and not has_extra_axis:
        raise shape_error(values, target, "They must be equal, apart from a channel axis of length 1.")


def shape_error(values: Tensor, target: Tensor, rule: str) -> InputError:
    """Return the error for shapes that break ``rule``, with the cure if the images only differ in size."""
    message = f"The predictions have shape {tuple(values.shape)} and the target {tuple(target.shape)}. {rule}"
    axes = 3 if values.ndim == 5 else 2
    own, wanted = tuple(values.shape[-axes:]), tuple(target.shape[-axes:])
    are_images = min(values.ndim, target.ndim) > axes and len(values) == len(target)
    has_classes_last = values.shape[:-1] == target.shape
    if are_images and own != wanted and not has_classes_last:
        mode = "trilinear" if axes == 3 else "bilinear"
        message += (
            " If the network predicts at another resolution, resize its logits with "
            f"torch.nn.functional.interpolate(logits, size={wanted}, mode={mode!r}). For "
            "CalibrationCallback, return them so from the step, or do it in extract=."
        )
    return InputError(message)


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
            raise InputError(
                "The target has a channel for each class, but is not one-hot. Give class numbers, with "
                "ignore_index for pixels of no class, or use task='multilabel' if a pixel can have several."
            )
        return target.byte().argmax(dim=1)
    if target.shape not in (shape, (shape[0], 1, *shape[1:])):
        rule = f"With the classes on axis 1, the target must have shape {tuple(shape)}."
        raise shape_error(values, target, rule)
    return target.reshape(shape)


def class_codes(target: Tensor, ignore_index: IgnoreIndex) -> Tensor:
    """Convert labels to int32 class codes, and raise if a label is not 0, 1 or ignored."""
    if _are_all_counted(target, 2, ignore_index):
        return target.int()
    target = _comparable(target)
    ignored = is_ignored(target, ignore_index)
    known = (target == 0) | (target == 1) | ignored
    if not known.all():
        raise _unknown_labels(target[~known], "0 or 1", ignore_index)
    return target.int().masked_fill(ignored, IGNORED)


def ignored_labels(ignore_index: IgnoreIndex) -> list[int]:
    """Return the labels that ``ignore_index`` names, or raise if it is not made of whole numbers."""
    if ignore_index is None:
        return []
    try:
        labels = list(ignore_index)  # type: ignore[arg-type]
    except TypeError:
        labels = [ignore_index]  # type: ignore[list-item]
    try:
        whole = [int(label) for label in labels]
    except (TypeError, ValueError):
        whole = []
    if whole != labels:
        raise InputError(f"ignore_index must be a label or a list of labels, not {ignore_index!r}.")
    return whole


def is_ignored(target: Tensor, ignore_index: IgnoreIndex) -> Tensor:
    """Return which of the labels are ignored."""
    target = _comparable(target)
    ignored = torch.zeros_like(target, dtype=torch.bool)
    for label in ignored_labels(ignore_index):
        ignored |= target == label
    return ignored


def count_cells(cells: Tensor, size: int) -> Tensor:
    """Count how often each value of ``range(size)`` occurs in the int32 ``cells``, which hold no other."""
    if cells.device.type == "cpu":
        return cells.bincount(minlength=size)
    # bincount has been slow or missing on MPS, where only 32-bit integers add atomically.
    counts = torch.zeros(size, dtype=torch.int32, device=cells.device)
    return counts.scatter_add_(0, cells.long(), torch.ones_like(cells, dtype=torch.int32))


def is_one_hot(target: Tensor) -> bool:
    """Return whether every pixel has a single 1 along axis 1, and otherwise only 0."""
    ones = target == 1
    return bool((ones.sum(dim=1) == 1).all() and (ones | (target == 0)).all())


def as_tensor(values: Any) -> Tensor:
    """Return a tensor, an array or a list as a tensor. An array is copied only if torch cannot share it."""
    if isinstance(values, Tensor):
        return values
    if hasattr(values, "__array__"):
        values = np.asarray(values)
        values = np.require(values, values.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE"])
    return torch.as_tensor(values)


def plain_tensor(values: Any) -> Tensor:
    """Return a detached tensor of torch's own class. MONAI's MetaTensor, for one, breaks on reshaping."""
    values = as_tensor(values)
    # A subclass with a dispatch of its own, such as DTensor, holds no values without it.
    if type(values).__torch_dispatch__ is Tensor.__torch_dispatch__:
        values = values.as_subclass(Tensor)
    return values.detach()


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
    above = (probabilities - edge / edge.new_full((), n_bins)).ceil_()
    return edge.add_(above).sub_(1).clamp_(min=0).int()


def _without_channel(values: Tensor) -> tuple[int, ...]:
    """Return the shape without axis 1, if that has length 1."""
    shape = tuple(values.shape)
    return shape[:1] + shape[2:] if shape[1:2] == (1,) else shape


def _comparable(target: Tensor) -> Tensor:
    """Return labels in a type that holds any ``ignore_index``. As uint8, -1 would wrap around to 255."""
    if target.is_floating_point():
        return widened(target)
    return target if target.dtype == torch.int64 else target.int()


def _class_indices(target: Tensor, classes: int, ignore_index: IgnoreIndex) -> tuple[Tensor, Tensor | None]:
    """Return the labels as int64, with 0 for those that are ignored, and where they are ignored."""
    if _are_all_counted(target, classes, ignore_index):
        return target.long(), None
    ignored = is_ignored(target, ignore_index)
    target = _comparable(target).masked_fill(ignored, 0)
    labels = target.long().clamp(0, classes - 1)
    if not torch.equal(labels.to(target.dtype), target):
        raise _unknown_labels(target[labels != target], f"0 to {classes - 1}", ignore_index)
    return labels, ignored


def _are_all_counted(target: Tensor, classes: int, ignore_index: IgnoreIndex) -> bool:
    """Return whether one quick pass shows that every label is a class, and that none is ignored."""
    if target.is_floating_point() or not target.numel():
        return False
    low, high = map(int, _comparable(target).aminmax())
    return low >= 0 and high < classes and not any(low <= one <= high for one in ignored_labels(ignore_index))


def _unknown_labels(labels: Tensor, expected: str, ignore_index: IgnoreIndex) -> InputError:
    unknown = labels.unique()[:5].tolist()
    message = (
        f"The target holds the labels {unknown}. Expected {expected}, and ignore_index is {ignore_index}."
    )
    if not all(float(label).is_integer() for label in unknown):
        return InputError(f"{message} Labels are whole numbers: round them, and resize by nearest neighbour.")
    wanted = [*ignored_labels(ignore_index), *map(int, unknown)]
    return InputError(
        f"{message} If they mark pixels that have no label, set "
        f"ignore_index={wanted[0] if len(wanted) == 1 else wanted}. If they are classes, recode them."
    )


def _ranges(length: int, most: int) -> Iterator[range]:
    """Divide ``range(length)`` into as few ranges as have at ``most`` that many numbers."""
    step = math.ceil(length / math.ceil(length / most))
    return (range(start, min(start + step, length)) for start in range(0, length, step))
