"""A labelled tile, and the typical size and resolution of a set of tiles."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pvlight.checkpoints.card import MIN_TILE_SIZE
from pvlight.data.masks import IGNORE_INDEX, MaskReading, read_mask
from pvlight.errors import InputError
from pvlight.geo.colours import read_rgb
from pvlight.geo.ground import PixelSize, mean_gsd, shape_at
from pvlight.geo.raster import check_size
from pvlight.geo.windows import Shape, Window, window_at

log = logging.getLogger(__name__)

# Larger tiles are cut up unless --tile-size says otherwise: a batch of them would not fit most GPUs.
_LARGEST_TYPICAL_TILE_SIZE = 640

Labelled = tuple[NDArray[np.uint8], NDArray[np.uint8]]
"""RGB (3, H, W) and a mask (H, W) of 0, 1 and ``IGNORE_INDEX``. Nodata pixels have ``IGNORE_INDEX``."""


@dataclass(frozen=True)
class Tile:
    image: Path
    mask: Path
    shape: Shape
    pixel_size: PixelSize | None
    group: str
    synthetic: bool
    reading: MaskReading
    pixels: int
    positive_pixels: int

    def shape_at(self, gsd: float | None) -> Shape:
        shape = shape_at(gsd, self.shape, self.pixel_size)
        check_size(shape, f"At {gsd} m per pixel, {self.image}")
        return shape

    def read(self, gsd: float | None, window: Window | None = None) -> Labelled:
        """Read the tile, or a ``window`` of it, resampled to ``gsd``."""
        shape = self.shape_at(gsd)
        window = window or window_at(0, 0, shape)
        rgb, valid = read_rgb(self.image, shape, window)
        rows, columns = (
            (2 * np.arange(span.start, span.stop) + 1) * old // (2 * new)
            for span, new, old in zip(window, shape, self.shape, strict=True)
        )
        values = read_mask(self.mask, (slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)))
        target = self.reading.decode(values)[rows - rows[0]][:, columns - columns[0]]
        return rgb, np.where(valid, target, np.uint8(IGNORE_INDEX))


def check_both_classes(split: str, tiles: Sequence[Tile]) -> None:
    pv = sum(tile.positive_pixels for tile in tiles)
    if pv in (0, sum(tile.pixels for tile in tiles)):
        raise InputError(
            f"The {split} masks hold no {'background' if pv else 'PV'} pixel. "
            "Add tiles so that the split has both PV and background."
        )


def typical_tile_size(tiles: Sequence[Tile], gsd: float | None) -> int:
    """Return the median of the tiles' longer sides at ``gsd``, limited to a practical input size."""
    side = statistics.median_high(max(tile.shape_at(gsd)) for tile in tiles)
    return max(MIN_TILE_SIZE, min(side, _LARGEST_TYPICAL_TILE_SIZE))


def typical_gsd(tiles: Sequence[Tile]) -> float | None:
    """Return the median resolution of the tiles that state one."""
    stated = sorted(mean_gsd(tile.pixel_size) for tile in tiles if tile.pixel_size)
    return stated[len(stated) // 2] if stated else None


def log_resolution(tiles: Sequence[Tile], gsd: float | None) -> None:
    """Log what is assumed about the tiles' resolution, and whether they are resampled to ``gsd``."""
    if gsd is None:
        log.info("No ground resolution is known for this model, so nothing is resampled. --gsd states one.")
        return
    if unstated := sum(tile.pixel_size is None for tile in tiles):
        log.info(
            "%d tiles state no ground resolution and are taken to have the model's, %g m.", unstated, gsd
        )
    if resampled := sum(tile.shape_at(gsd) != tile.shape for tile in tiles):
        log.info("%d tiles are resampled to the model's ground resolution, %g m.", resampled, gsd)
