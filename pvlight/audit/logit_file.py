"""Keeping the tiles' logits on disk until the threshold that outlines them is known."""

import tempfile
import weakref
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from pvlight.data.tiles import Tile


class LogitFile:
    """A temporary file of logits. They are stored as float16, which is the grid that they are counted on."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._tiles: list[Tile] = []
        weakref.finalize(self, self._file.close)

    def add(self, tile: Tile, logits: NDArray[np.float32]) -> None:
        np.save(self._file, logits.clip(-6e4, 6e4).astype(np.float16))
        self._tiles.append(tile)

    def __iter__(self) -> Iterator[tuple[Tile, NDArray[np.float32]]]:
        self._file.seek(0)
        for tile in tqdm(self._tiles, desc="Outlining", unit="tile", leave=False, delay=2):
            yield tile, np.load(self._file).astype(np.float32)
