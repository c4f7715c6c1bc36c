"""Where the network's tiles lie along one axis of an image, and how they are blended."""

import math

import numpy as np
from numpy.typing import NDArray


def least_overlap(tile_size: int) -> int:
    """Return a tenth of the tile. More gained little on the val scenes: see docs/benchmarks.md."""
    return max(tile_size // 10, min(32, tile_size // 4))


class Tiling:
    """The fewest tiles that cover ``length`` pixels. They are evenly spread, and none crosses the edge."""

    def __init__(self, length: int, tile_size: int) -> None:
        self.size, self._overlap = min(tile_size, length), least_overlap(tile_size)
        steps = math.ceil((length - self.size) / (tile_size - self._overlap))
        self.starts = np.linspace(0, length - self.size, steps + 1).round().astype(int)

    def __len__(self) -> int:
        return len(self.starts)

    def span(self, tile: int) -> slice:
        return slice(int(self.starts[tile]), int(self.starts[tile]) + self.size)

    def touching(self, span: slice) -> range:
        return range(*np.searchsorted(self.starts, [span.start - self.size + 1, span.stop]))

    def weights(self, tile: int) -> NDArray[np.float32]:
        """Return the tile's blending weights. They fade towards its edges, and add up to 1 over all tiles."""
        neighbours = self.touching(self.span(tile))
        centres = np.arange(self.size) + 0.5 + self.starts[tile] - self.starts[neighbours, None]
        tapers = (np.minimum(centres, self.size - centres) / self._overlap).clip(0, 1) ** 2
        return (tapers[neighbours.index(tile)] / tapers.sum(axis=0)).astype(np.float32)
