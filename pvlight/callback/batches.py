"""A step's logits and target: finding them in any LightningModule, checking them, and counting them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from torch.utils.hooks import RemovableHandle

from pvlight.calibration.tallies import SigmoidTally, SoftmaxTally, Tally
from pvlight.calibration.tensors import (
    BadValuesError,
    channel_difference,
    check_shapes,
    class_target,
    from_all_ranks,
    is_one_hot,
    widened,
)
from pvlight.errors import InputError, warn

Extract = Callable[[Any, Any, Any], tuple[Tensor, Tensor]]

MAX_LABELS = 1024
"""Each label of a multi-label task takes 1 MB."""
_OTHER_TASKS = "task='multiclass' if the classes exclude each other, or task='multilabel' if they do not"


@dataclass
class LogitSource:
    """One of three sources: what the step returns, a function ``extract``, or the output of a submodule."""

    logits_key: str | int
    target_key: str | int
    extract: Extract | None
    logits_from: str | None
    _hook: RemovableHandle | None = None
    _outputs: list[Any] = field(default_factory=list)

    def attach(self, module: LightningModule) -> None:
        """Start to keep the output of the submodule ``logits_from``, if there is one."""
        if self.logits_from is None:
            return
        try:
            submodule = module.get_submodule(self.logits_from)
        except AttributeError as error:
            raise InputError(
                f"logits_from is {self.logits_from!r}, but {type(module).__name__} has no such submodule. "
                f"Its submodules are: {', '.join(name for name, _ in module.named_children())}."
            ) from error
        self._hook = submodule.register_forward_hook(self._keep)

    def detach(self) -> None:
        """Stop keeping the submodule's output."""
        if self._hook:
            self._hook.remove()
        self._hook = None
        self.forget()

    def forget(self) -> None:
        """Drop the outputs of earlier steps."""
        self._outputs.clear()

    def _keep(self, module: nn.Module, inputs: Any, output: Any) -> None:
        logits = output if isinstance(output, Tensor) else _item(output, self.logits_key)
        # The step may go on to change its logits in place, as with sigmoid_().
        self._outputs.append(logits.detach().clone() if isinstance(logits, Tensor) else output)

    def pair(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the logits and the target of the step that has just returned ``outputs``."""
        pair: Any
        if self.extract:
            precision = trainer.precision_plugin
            with precision.test_step_context() if trainer.testing else precision.val_step_context():
                pair = self.extract(module, outputs, batch)
        elif self.logits_from is not None:
            pair = self._kept_logits(), self._target_in(batch)
        else:
            pair = _item(outputs, self.logits_key), _item(outputs, self.target_key)
            if pair[0] is None or pair[1] is None:
                step = "test_step" if trainer.testing else "validation_step"
                raise InputError(
                    f"CalibrationCallback needs {step} to return a dict with {self.logits_key!r} and "
                    f"{self.target_key!r}, but it returned {_described(outputs)}. Return them, set "
                    "logits_key and target_key, name the network with logits_from=, or pass extract=."
                )
        items = list(pair) if isinstance(pair, tuple | list) else [pair]
        if len(items) != 2 or not all(isinstance(item, Tensor) for item in items):
            received = ", ".join(type(item).__name__ for item in items[:4])
            raise InputError(
                f"CalibrationCallback needs the logits and the target as two tensors, but got: {received}. "
                "Pass an extract= that returns that pair."
            )
        return items[0], items[1].to(items[0].device)

    def _kept_logits(self) -> Tensor:
        if len(self._outputs) != 1:
            raise InputError(
                f"The submodule {self.logits_from!r} was called {len(self._outputs)} times in one step, and "
                "logits_from needs exactly one call. A call of its forward() does not count. Name another "
                "submodule, or return the logits from the step."
            )
        output = self._outputs.pop()
        if not isinstance(output, Tensor):
            raise InputError(
                f"The submodule {self.logits_from!r} returned {_described(output)}, with no tensor at "
                f"{self.logits_key!r}. Set logits_key to the key or the index of the logits."
            )
        return output

    def _target_in(self, batch: Any) -> Any:
        target = _item(batch, self.target_key)
        if target is None:
            raise InputError(
                f"The batch has no {self.target_key!r}: it is {_described(batch)}. "
                "Set target_key to the key or the index of the labels."
            )
        return target


class Counted(NamedTuple):
    """A finished pass, which is the same on all ranks.

    Attributes:
        fingerprint: That of the weights which gave the logits, or None if they are sharded.
        tile_size: The longest side of the logits, or None for a plain classifier.
    """

    tally: Tally
    fingerprint: str | None
    tile_size: int | None


@dataclass
class CountingPass:
    """The state of one pass over ``loader``.

    Attributes:
        task: The task that the user named. None is binary, and refuses input that may be of another task.
        temperature: That of a stored record. A softmax's scores at it are counted exactly.
        channels: The number of channels of the network's head, once there has been a batch.
        fault: Why the pass cannot be used, or None. It is raised only at the end, when all ranks can agree.
    """

    task: str | None
    class_names: list[str] | None
    ignore_index: int | None
    loader_idx: int
    loader: Any
    device: torch.device
    temperature: float = 1.0
    fingerprint: str | None = None
    channels: int | None = None
    tile_size: int | None = None
    fault: str | None = None
    _tally: Tally | None = None

    def add(self, logits: Tensor, target: Tensor, batch_idx: int) -> None:
        """Count a batch. Wrong shapes raise at once, and wrong values become the ``fault``."""
        if self._tally is None:  # A first batch that does not fit the task is a wrong setup.
            _, _, self.channels = _shaped(self.task, logits, target)
            _check_first_batch(self.task, logits, target, self.channels)
            self._tally = self._new_tally(self.channels)
        try:
            logits, target, channels = _shaped(self.task, logits, target)
            if channels != self.channels:
                raise InputError(f"The logits had {self.channels} channels, and now have {channels}.")
            image_axes = 3 if self.task in (None, "binary") else 4  # They are (N, H, W) or (N, C, H, W).
            if logits.ndim >= image_axes:
                self.tile_size = max(self.tile_size or 0, *logits.shape[-2:])
            self._tally.update(*_without_padding(logits, target, self.loader, batch_idx))
        except BadValuesError as error:
            self.fault = str(error)

    def finish(self) -> Counted:
        """Add up all ranks, even those that had no batch. Raise on all of them if any has a fault."""
        if fault := _first_of_ranks(self.fault):
            raise BadValuesError(fault)
        channels = _first_of_ranks(self.channels)
        if not channels:
            raise BadValuesError("The loader gave no batch.")
        tally = self._tally or self._new_tally(channels)
        tally.finish()
        tile_size = max(filter(None, from_all_ranks(self.tile_size)), default=None)
        return Counted(tally, _first_of_ranks(self.fingerprint), tile_size)

    def _new_tally(self, channels: int) -> Tally:
        task = self.task or "binary"
        allowed = (1, 2) if task == "binary" else (channels,)
        if self.class_names is not None and len(self.class_names) not in allowed:
            raise InputError(
                f"class_names has {len(self.class_names)} names, but this {task} task has "
                f"{allowed[-1]} classes."
            )
        if task == "multiclass":
            return SoftmaxTally(channels, self.ignore_index, self.temperature)
        return SigmoidTally(task, channels, self.ignore_index, self.device)


def _item(container: Any, key: str | int) -> Any:
    """Return the item of a dict, a sequence, a named tuple or a dataclass, or None if there is none."""
    if isinstance(container, Mapping):
        return container.get(key)
    if isinstance(key, str):
        return getattr(container, key, None)
    is_inside = isinstance(container, tuple | list) and -len(container) <= key < len(container)
    return container[key] if is_inside else None


def _described(container: Any) -> str:
    if isinstance(container, Mapping):
        return f"a dict with the keys {list(container)}"
    if isinstance(container, tuple | list):
        return f"a {type(container).__name__} of {len(container)} items"
    return "None" if container is None else f"a {type(container).__name__}"


def _shaped(task: str | None, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return the logits and the target as the task counts them, and the number of the head's channels."""
    if task == "multiclass":
        return logits, class_target(logits, target), logits.shape[1]
    if task == "multilabel":
        if logits.shape != target.shape or logits.ndim < 2 or not 1 <= logits.shape[1] <= MAX_LABELS:
            raise InputError(
                f"With task='multilabel', the logits and the target need the same shape (N, labels, ...), "
                f"with at most {MAX_LABELS:,} labels. "
                f"They have {tuple(logits.shape)} and {tuple(target.shape)}."
            )
        return logits, target, logits.shape[1]
    has_channel_axis = logits.ndim > 1 and (
        logits.ndim == target.ndim + 1 or (logits.ndim == target.ndim and target.shape[1] == 1)
    )
    channels = logits.shape[1] if has_channel_axis else 1
    if channels > 2:
        raise InputError(
            f"The logits have {channels} channels (shape {tuple(logits.shape)}), but a binary task has one "
            f"or two. Set {_OTHER_TASKS}."
        )
    if channels == 2:
        logits = channel_difference(logits)
    check_shapes(logits, target)
    return logits, target, channels


def _check_first_batch(task: str | None, logits: Tensor, target: Tensor, channels: int) -> None:
    """Refuse or warn of a setup that would give wrong figures in silence."""
    if task == "multilabel":
        return
    if channels > 1:
        _warn_if_softmax(logits)
    elif logits.shape == target.shape and target.ndim > 1 and target.shape[1] > 1:
        # A binary task pools axis 1, which is wrong if it holds classes. Masks (N, H, W) plainly do not.
        one_hot = target.numel() > target.shape[1] and is_one_hot(target)
        is_mask = target.ndim == 3 and target.shape[1] > 2 and not one_hot
        if task is None and not is_mask:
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


def _warn_if_softmax(logits: Tensor) -> None:
    if not logits.numel() or logits.min() < 0:
        return
    sums = widened(logits).sum(dim=1)
    if ((sums - 1).abs() < 0.01).all():
        warn("The channels add up to 1, like probabilities. Pass the logits from before the softmax.")


def _without_padding(logits: Tensor, target: Tensor, loader: Any, batch_idx: int) -> tuple[Tensor, Tensor]:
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


def _first_of_ranks(value: Any) -> Any:
    """Return the ``value`` of the first rank that has one, or None."""
    return next(filter(None, from_all_ranks(value)), None)
