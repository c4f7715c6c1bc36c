"""Counting one loader's logits during a validation or a test, on every rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pvlight.calibration.ranks import from_all_ranks
from pvlight.calibration.tallies import Tally
from pvlight.calibration.tensors import BadValuesError
from pvlight.errors import InputError
from pvlight.training.batches import for_task, without_padding


@dataclass(frozen=True)
class Head:
    """What the first batch shows of the network: its number of channels, and its weights' fingerprint."""

    channels: int
    fingerprint: str | None


@dataclass
class CountingPass:
    """The state of one pass over ``loader``.

    Attributes:
        new_tally: Makes the tally, once the head is known.
        tile_size: The longest side of the logits, or None for a plain classifier.
        fault: Why the pass cannot be used, or None. It is raised only at the end, when all ranks can agree.
    """

    task: str | None
    loader_idx: int
    loader: Any
    new_tally: Callable[[Head], Tally]
    head: Head | None = None
    tile_size: int | None = None
    fault: str | None = None
    _tally: Tally | None = None

    def add(
        self, logits: Tensor, target: Tensor, batch_idx: int, fingerprint: Callable[[], str | None]
    ) -> None:
        """Count a batch. Wrong shapes raise at once, and wrong values become the ``fault``."""
        try:
            logits, target, channels = for_task(self.task, logits, target, is_first=self.head is None)
            # Weight averaging swaps the weights in the hooks around the batches, so they are read only now.
            self.head = self.head or Head(channels, fingerprint())
            if channels != self.head.channels:
                raise InputError(f"The logits had {self.head.channels} channels, and now have {channels}.")
            self._tally = self._tally or self.new_tally(self.head)
            if logits.ndim > (2 if self.task in (None, "binary") else 3):
                self.tile_size = max(self.tile_size or 0, *logits.shape[-2:])
            self._tally.update(*without_padding(logits, target, self.loader, batch_idx))
        except BadValuesError as error:
            if self.head is None:  # A first batch that does not fit the task is a wrong setup.
                raise
            self.fault = str(error)

    def finish(self) -> tuple[Tally, Head]:
        """Return the tally of all ranks, even of those that had no batch. Raise on all if any has a fault."""
        faults, heads, sizes = zip(*from_all_ranks((self.fault, self.head, self.tile_size)), strict=True)
        if fault := next(filter(None, faults), None):
            raise BadValuesError(fault)
        if not (head := next(filter(None, heads), None)):
            raise BadValuesError("The loader gave no batch.")
        self.tile_size = max(filter(None, sizes), default=None)
        tally = self._tally or self.new_tally(head)
        tally.finish()
        return tally, head
