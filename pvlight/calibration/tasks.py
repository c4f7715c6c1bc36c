"""The three tasks: the options of a fit, the shapes that each task takes, and the tally that counts it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pvlight.calibration.choice import AUTO
from pvlight.calibration.record import TASKS
from pvlight.calibration.scaling import METHODS, SOFTMAX_METHODS, Scaling
from pvlight.calibration.tallies import SigmoidTally, SoftmaxTally, Tally
from pvlight.calibration.tensors import (
    IgnoreIndex,
    Ranks,
    channel_difference,
    check_shapes,
    class_target,
    ignored_labels,
    is_one_hot,
    shape_error,
    widened,
)
from pvlight.errors import InputError, check_choice, check_range, warn

MAX_LABELS = 1024
"""Each label of a multi-label task takes up to 2 MB."""
_OTHER_TASKS = "task='multiclass' if the classes exclude each other, or task='multilabel' if they do not"


@dataclass(frozen=True)
class FitOptions:
    """The arguments that `CalibrationCallback` and `fit_calibration` share.

    Attributes:
        task: The task that the user named. None is binary, and refuses input that may be of another task.
    """

    task: str | None
    method: str
    ignore_index: IgnoreIndex
    class_names: list[str] | None
    target_recall: float | None

    def __post_init__(self) -> None:
        check_choice("task", "binary" if self.task is None else self.task, TASKS)
        methods = SOFTMAX_METHODS if self.task == "multiclass" else METHODS
        check_choice(f"For a {self.task or 'binary'} task, method", self.method, (AUTO, *methods))
        ignored_labels(self.ignore_index)  # It checks the labels.
        check_range("target_recall", self.target_recall, 0.001, 0.999)
        if self.target_recall and self.task == "multiclass":
            raise InputError(
                "target_recall sets a threshold, and a multi-class mask has none. For the recall of one "
                "class, calibrate that class against the rest as a binary task."
            )

    def first_batch(self, logits: Tensor, target: Tensor) -> int:
        """Return the number of the head's channels. Refuse a setup that would give wrong figures."""
        _, _, channels = self.shaped(logits, target)
        if self.task == "multilabel":
            return channels
        if channels > 1:
            _warn_if_softmax(logits)
        elif logits.shape == target.shape and target.ndim > 1 and target.shape[1] > 1:
            self._check_pooled_axis(target)
        return channels

    def shaped(self, logits: Tensor, target: Tensor, channels: int = 0) -> tuple[Tensor, Tensor, int]:
        """Return the logits and the target as the task counts them, and the number of the head's channels.

        Args:
            channels: That number in earlier batches, if there were any.
        """
        if self.task == "multiclass":
            target, found = class_target(logits, target), logits.shape[1]
        elif self.task == "multilabel":
            if logits.shape != target.shape or logits.ndim < 2 or not 1 <= logits.shape[1] <= MAX_LABELS:
                rule = f"They need the same shape (N, labels, ...), with at most {MAX_LABELS:,} labels."
                raise shape_error(logits, target, rule)
            found = logits.shape[1]
        else:
            found = _binary_channels(logits, target)
            logits = channel_difference(logits) if found == 2 else logits
            check_shapes(logits, target)
        if channels not in (0, found):
            raise InputError(f"The logits had {channels} channels, and now have {found}.")
        return logits, target, found

    def new_tally(self, channels: int, ranks: Ranks, device: torch.device, known: Sequence[Scaling]) -> Tally:
        """Return an empty tally.

        Args:
            known: The scalings whose scores are wanted exactly. Without any, the tally can only be fitted.
        """
        task = self.task or "binary"
        allowed = (1, 2) if task == "binary" else (channels,)
        if self.class_names is not None and len(self.class_names) not in allowed:
            raise InputError(
                f"class_names has {len(self.class_names)} names, but this {task} task has "
                f"{allowed[-1]} classes."
            )
        if task == "multiclass":
            return SoftmaxTally(channels, self.ignore_index, ranks, known)
        return SigmoidTally(task, channels, self.ignore_index, self.target_recall, ranks, device, bool(known))

    def _check_pooled_axis(self, target: Tensor) -> None:
        """A binary task pools axis 1, which is wrong if it holds classes. Masks (N, H, W) plainly do not."""
        one_hot = target.numel() > target.shape[1] and is_one_hot(target)
        is_mask = target.ndim == 3 and target.shape[1] > 2 and not one_hot
        if self.task is None and not is_mask:
            raise InputError(
                f"The logits and the target both have shape {tuple(target.shape)}, so axis 1 may hold "
                f"classes, as in a one-hot target. If it does, set {_OTHER_TASKS}. If it holds pixels, set "
                "task='binary'."
            )
        if one_hot and target.shape[1] == 2:
            raise InputError(
                "The target is one-hot along axis 1. Set task='multiclass', or give one label per pixel, "
                "such as target[:, 1]."
            )


def listed_names(class_names: Sequence[str] | None) -> list[str] | None:
    """Return the user's class names as a list of text."""
    if isinstance(class_names, Mapping | set):
        kind = type(class_names).__name__
        raise InputError(f"class_names must be a list in the order of the channels, not a {kind}.")
    if isinstance(class_names, str):
        return [class_names]
    return None if class_names is None else [str(name) for name in class_names]


def _binary_channels(logits: Tensor, target: Tensor) -> int:
    has_channel_axis = logits.ndim > 1 and (
        logits.ndim == target.ndim + 1 or (logits.ndim == target.ndim and target.shape[1] == 1)
    )
    channels = logits.shape[1] if has_channel_axis else 1
    if channels > 2:
        raise InputError(
            f"The logits have {channels} channels (shape {tuple(logits.shape)}), but a binary task has one "
            f"or two. Set {_OTHER_TASKS}."
        )
    return channels


def _warn_if_softmax(logits: Tensor) -> None:
    if not logits.numel() or logits.min() < 0:
        return
    sums = widened(logits).sum(dim=1)
    if ((sums - 1).abs() < 0.01).all():
        warn("The channels add up to 1, like probabilities. Pass the logits from before the softmax.")
