"""A pass's logits on disk, until the threshold that outlines them is known."""

import tempfile
import weakref
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pvlight.data.tiles import Tile


class Spool:
    """Holds them as float16, the grid that they are counted on, in a temporary file that goes with it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._tiles: list[Tile] = []
        weakref.finalize(self, self._file.close)

    def add(self, tile: Tile, logits: Tensor) -> None:
        np.save(self._file, logits.clamp(-6e4, 6e4).half().numpy())
        self._tiles.append(tile)

    def __iter__(self) -> Iterator[tuple[Tile, Tensor]]:
        self._file.seek(0)
        for tile in tqdm(self._tiles, desc="Outlining", unit="tile", leave=False, delay=2):
            yield tile, torch.from_numpy(np.load(self._file)).float()
