"""What a block's probabilities can come from: a network, or another tool's raster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pvlight.capacity.array_fit import ArrayCalibration
from pvlight.geo.mosaic import Faults
from pvlight.mapping.blocks import Block

Advance = Callable[[float], object]
"""A progress callback, which is given the km² that were done since its last call."""


@dataclass
class Notes:
    """What a block adds to the summary, and to the checks that need all blocks.

    Attributes:
        pixels: The number of pixels in its core that have a probability.
        arrays: The number of arrays and pieces of arrays.
        tiles: The number of tiles whose first wanted pixel lies in its core, so that each counts once.
        drift: The warning of a back end that does not give the calibrated logits.
        mask_values: A selection of the values that a mask holds.
        pv_values: Those of them that were taken as PV without a setting that says so.
        mask_pixels, pv_pixels: The number of a mask's pixels that were read, and that are PV.
    """

    faults: Faults = field(default_factory=dict)
    pixels: int = 0
    arrays: int = 0
    tiles: int = 0
    refined_tiles: float = 0
    precision: str | None = None
    drift: str | None = None
    mask_values: list[float] = field(default_factory=list)
    pv_values: list[float] = field(default_factory=list)
    mask_pixels: int = 0
    pv_pixels: int = 0


@dataclass(frozen=True)
class Reading:
    """The pixels of a block's context: colours (3, H, W) or probabilities (H, W)."""

    values: NDArray
    valid: NDArray[np.bool_]
    wanted: NDArray[np.bool_]
    notes: Notes


class Field(NamedTuple):
    """A block's ``probabilities``, with NaN where none is wanted, and a network's raw ``logits``."""

    probabilities: NDArray[np.float32]
    logits: NDArray[np.float32] | None = None


Inference = Callable[[Block, Reading, Advance], Field]


class Source(ABC):
    """The probabilities of a mosaic, and what is known about them.

    Attributes:
        gsd, tile_size: The resolution and the tiles that the source works in, if it needs any.
        torch_device: The device that it asks torch for, if it runs on torch.
        settings: Everything about the source that a block's result depends on.
    """

    threshold: float
    settings: object
    calibration = ArrayCalibration.none("--mask runs no network")
    gsd: float | None = None
    tile_size: int | None = None
    torch_device: str | None = None

    def for_workers(self) -> "Source":
        """Return what is sent to the workers of a cluster."""
        return self

    @abstractmethod
    def summarize(self, notes: Sequence[Notes]) -> dict[str, Any]:
        """Return the source's fields of the summary, given the notes of all blocks."""

    @abstractmethod
    def read(self, block: Block) -> Reading: ...

    @abstractmethod
    def start(self, blocks: Sequence[Block]) -> Inference:
        """Return the function that infers these blocks. It will be given them in this order."""
