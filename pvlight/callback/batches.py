"""A step's logits and target: finding them in any LightningModule, and counting them."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from pvlight.calibration.scaling import Scaling
from pvlight.calibration.tallies import Tally
from pvlight.calibration.tasks import FitOptions
from pvlight.calibration.tensors import BadValuesError, Ranks, plain_tensor
from pvlight.callback.gallery import Gallery
from pvlight.callback.records import Weights
from pvlight.errors import InputError, warn

Extract = Callable[[Any, Any, Any], tuple[Tensor, Tensor]]


@dataclass
class LogitSource:
    """One of three sources: what the step returns, a function ``extract``, or the output of a submodule."""

    logits_key: str | int
    target_key: str | int
    extract: Extract | None
    logits_from: str | None
    _attached: ExitStack = field(default_factory=ExitStack)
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
        self._attached.enter_context(submodule.register_forward_hook(self._keep))
        if "forward" not in vars(submodule):
            # A graph that was compiled earlier misses a new hook. It does notice this, and is compiled again.
            submodule.forward = submodule.forward
            self._attached.callback(delattr, submodule, "forward")

    def detach(self) -> None:
        """Stop keeping the submodule's output."""
        self._attached.close()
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
        logits, target = map(plain_tensor, items)
        return logits, target.to(logits.device)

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
        weights: Those which gave the logits, or None if they are sharded.
        tile_size: The longest side of the logits, or None for a plain classifier.
    """

    tally: Tally
    gallery: Gallery
    weights: Weights | None
    tile_size: int | None


@dataclass
class CountingPass:
    """The state of one pass over ``loader``.

    Attributes:
        known: The raw scaling, and that of a stored record. A softmax's scores by them are counted exactly.
        channels: The number of channels of the network's head, or 0 before the first batch.
        fault: Why the pass cannot be used, or None. It is raised only at the end, when all ranks can agree.
    """

    options: FitOptions
    loader_idx: int
    loader: Any
    device: torch.device
    gallery: Gallery
    known: list[Scaling]
    weights: Weights | None = None
    channels: int = 0
    tile_size: int | None = None
    fault: str | None = None
    _ranks: Ranks = field(default_factory=Ranks)
    _tally: Tally | None = None

    def add(self, logits: Tensor, target: Tensor, batch: Any, batch_idx: int) -> None:
        """Count a batch. Wrong shapes and labels raise at once, and NaN logits become the ``fault``."""
        if self._tally is None:
            self.channels = self.options.first_batch(logits, target)
            self._tally = self._new_tally()
        logits, target, _ = self.options.shaped(logits, target, self.channels)
        image_axes = 3 if self.options.task in (None, "binary") else 4  # They are (N, H, W) or (N, C, H, W).
        if logits.ndim >= image_axes:
            self.tile_size = max(self.tile_size or 0, *logits.shape[-2:])
        logits, target = _without_padding(logits, target, self.loader, batch_idx)
        try:
            self.gallery.add(self._tally.update(logits, target), batch, logits, target)
        except BadValuesError as error:
            self.fault = str(error)

    def finish(self) -> Counted:
        """Add up all ranks, even those that had no batch. Raise on all of them if any has a fault."""
        self.channels = max(self._ranks.gathered(self.channels))
        if fault := self._first_of_ranks(self.fault):
            raise BadValuesError(fault)
        if not self.channels:
            raise BadValuesError("The loader gave no batch.")
        tally = self._tally or self._new_tally()
        tally.finish()
        self.gallery.finish(self._ranks)
        tile_size = max(filter(None, self._ranks.gathered(self.tile_size)), default=None)
        return Counted(tally, self.gallery, self._first_of_ranks(self.weights), tile_size)

    def _new_tally(self) -> Tally:
        return self.options.new_tally(self.channels, self._ranks, self.device, self.known)

    def _first_of_ranks(self, value: Any) -> Any:
        """Return the ``value`` of the first rank that has one, or None."""
        return next(filter(None, self._ranks.gathered(value)), None)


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
