"""What a block's probabilities can come from: a network, or another tool's raster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pvlight.geo.mosaic import Faults
from pvlight.mapping.blocks import Block

Advance = Callable[[float], object]
"""Told of each km² that is done."""


@dataclass
class Notes:
    """What a block adds to the summary, and to the checks that need all blocks.

    Attributes:
        pixels: of its core, that had a probability.
        arrays: and pieces of arrays.
        tiles: counted by the one block that holds a tile's first wanted pixel.
        pv_values: the integers other than 0 that a mask holds.
    """

    faults: Faults = field(default_factory=dict)
    pixels: int = 0
    arrays: int = 0
    tiles: int = 0
    refined_tiles: float = 0
    precision: str | None = None
    pv_values: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Reading:
    """A block's context: colours (3, H, W) or probabilities (H, W)."""

    values: NDArray
    valid: NDArray[np.bool_]
    wanted: NDArray[np.bool_]
    notes: Notes


class Field(NamedTuple):
    """A block's field: ``probabilities``, with NaN where none is wanted, and a network's raw ``logits``."""

    probabilities: NDArray[np.float32]
    logits: NDArray[np.float32] | None = None


Inference = Callable[[Block, Reading, Advance], Field]


class Source(Protocol):
    def read(self, block: Block) -> Reading: ...

    def start(self, blocks: Sequence[Block]) -> Inference:
        """The inference for these blocks, which come in this order."""

    def colours(self, values: NDArray) -> NDArray[np.uint8]:
        """Values as (3, H, W) for the overlay."""
