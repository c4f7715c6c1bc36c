"""Blending overlapping tiles into the logits of an image, or of one window of it after another."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_cdt

from pvlight.geo.windows import Shape, Window, common, shape_of, window_at, within
from pvlight.inference.network import Array
from pvlight.inference.predictor import TilePredictor

Index = tuple[int, int]
# The later windows that one tile can reach, in rows and columns from the current window.
_NEIGHBOURS = list(product((0, 1, 2), (-2, -1, 0, 1, 2)))


class Blended(NamedTuple):
    """A window's logits.

    Attributes:
        logits: The mean over the views and, if it was asked for, the first view, as (1 or 2, H, W).
        tiles: For each tile that was used, its first wanted pixel and the share of it that had all views.
    """

    logits: NDArray[np.float32]
    tiles: list[tuple[Window, float]]


class _WeightedTile(NamedTuple):
    window: Window
    logits: Array
    refined_share: float


class Blender:
    """Blends the tiles of an image of ``shape`` in ``windows``, which are keyed by row and column.

    The blender keeps what a tile adds to the windows still to come, so that no tile is predicted twice.
    """

    def __init__(
        self, predictor: TilePredictor, shape: Shape, windows: Mapping[Index, Window], layers: int = 1
    ) -> None:
        self._predictor, self._backend, self._layers = predictor, predictor.backend, layers
        self._down, self._across = (Tiling(length, predictor.tile_size) for length in shape)
        self._to_come = dict(windows)
        self._kept: defaultdict[Index, dict[Index, _WeightedTile]] = defaultdict(dict)

    def blend(
        self,
        index: Index,
        context: Window,
        rgb: NDArray[np.uint8],
        valid: NDArray[np.bool_],
        wanted: NDArray[np.bool_],
        shares_tiles: bool = True,
        progress: Callable[[float], object] | None = None,
    ) -> Blended:
        """Blend the window ``index``.

        Args:
            context: The place of ``rgb`` and its two masks, which covers every tile that touches the window.
            valid: The pixels that are not nodata.
            wanted: The pixels that need a logit. Tiles without any are skipped.
            shares_tiles: False if other windows may see other pixels in the same tiles.
            progress: Called after each tile with that tile's share of the work.
        """
        window, kept = self._to_come.pop(index), self._kept.pop(index, {})
        kept = kept if shares_tiles else {}
        total, used = self._backend.upload(np.zeros((self._layers, *shape_of(window)), np.float32)), []
        tiles = list(product(self._down.touching(window[0]), self._across.touching(window[1])))

        def weigh(tile: Index) -> _WeightedTile | None:
            place = self._place(tile)
            if not ((overlap := common(place, window)) and wanted[within(overlap, context)].any()):
                return None
            here = within(place, context)
            if tile in kept:
                return kept[tile]
            return self._predict(tile, place, mirror_into_nodata(rgb[:, *here], valid[here]), wanted[here])

        # The tiles are added in their order, so the sum does not depend on which thread is first.
        with _threads(self._backend.tiles_at_once) as in_threads:
            for tile, weighted in zip(tiles, in_threads(weigh, tiles), strict=True):
                place = self._place(tile)
                if weighted and (overlap := common(place, window)):
                    if shares_tiles and tile not in kept:
                        self._keep(index, tile, weighted)
                    part = weighted.logits[:, *within(overlap, weighted.window)]
                    total[:, *within(overlap, window)] += part
                    row, column = divmod(int(wanted[within(place, context)].argmax()), shape_of(place)[1])
                    first_pixel = window_at(place[0].start + row, place[1].start + column, (1, 1))
                    used.append((first_pixel, weighted.refined_share))
                if progress:
                    progress(1 / len(tiles))
        return Blended(self._backend.download(total), used)

    def _place(self, tile: Index) -> Window:
        return self._down.span(tile[0]), self._across.span(tile[1])

    def _predict(
        self, tile: Index, place: Window, rgb: NDArray[np.uint8], wanted: NDArray[np.bool_]
    ) -> _WeightedTile:
        weights = np.outer(self._down.weights(tile[0]), self._across.weights(tile[1])) * wanted
        logits = self._predictor(rgb, weights)
        layers = self._backend.xp.stack([logits.mean, logits.first][: self._layers])
        return _WeightedTile(place, layers * self._backend.upload(weights), logits.refined_share)

    def _keep(self, index: Index, tile: Index, weighted: _WeightedTile) -> None:
        for rows, columns in _NEIGHBOURS:
            later = index[0] + rows, index[1] + columns
            if later in self._to_come and (needed := common(weighted.window, self._to_come[later])):
                # A copy frees the rest of the tile.
                part = self._backend.xp.asarray(
                    weighted.logits[:, *within(needed, weighted.window)], copy=True
                )
                self._kept[later][tile] = _WeightedTile(needed, part, weighted.refined_share)


def logits_by_mode(
    predictor: TilePredictor, rgb: NDArray[np.uint8], valid: NDArray[np.bool_] | None = None
) -> dict[str, NDArray[np.float32]]:
    """Return the logits (H, W) of ``none`` and of the predictor's mode, from one pass over ``rgb``."""
    shape = rgb.shape[1], rgb.shape[2]
    whole = window_at(0, 0, shape)
    blender = Blender(predictor, shape, {(0, 0): whole}, layers=2)
    everywhere = np.ones(shape, bool)
    mean, first = blender.blend((0, 0), whole, rgb, everywhere if valid is None else valid, everywhere).logits
    return {"none": first, predictor.tta: mean}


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


def least_overlap(tile_size: int) -> int:
    """Return a tenth of the tile. More gains little, as benchmarks/tuning.py shows."""
    return max(tile_size // 10, min(32, tile_size // 4))


def mirror_into_nodata(rgb: NDArray[np.uint8], valid: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Fill the nodata of ``rgb`` (3, H, W) with the mirror image of the imagery beside it.

    A network has never seen an area of one flat colour, and may take its whole border for an array.
    """
    if valid.all() or not valid.any():
        return rgb
    nearest = distance_transform_cdt(~valid, return_distances=False, return_indices=True)
    opposite = np.ravel_multi_index(2 * nearest - np.indices(valid.shape, np.int32), valid.shape, mode="clip")
    # Where the opposite pixel is nodata too, its own nearest valid pixel stands in.
    return rgb.reshape(3, -1).take(np.ravel_multi_index(nearest, valid.shape).take(opposite), axis=1)


@contextmanager
def _threads(count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a ``map`` that runs in ``count`` threads. After an error or Ctrl-C it starts no further call."""
    pool = ThreadPoolExecutor(count)
    try:
        yield pool.map if count > 1 else map
    finally:
        pool.shutdown(cancel_futures=True)
