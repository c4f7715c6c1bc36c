"""The logits of one tile from any back end, averaged over the views of test-time augmentation (TTA)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pvlight.errors import InputError
from pvlight.geo.windows import Window
from pvlight.inference.network import Array, Backend

# Windows are whole cells, which keeps the network's strides in step and its input sizes few.
_CELL_PX, _MARGIN_CELLS = 32, 2
# Past this share of the tile, windows save too little to be worth their error.
_MOST_WINDOWED = 0.7
# Where sizes must be few, a window is a square with this many cells a side, or a power of two times that.
_SMALLEST_SQUARE = 6
# How far a window's logits may differ from its tile's, as a share of the distance from the tile's median
# logit to ``refine_above``. On the val scenes they differ by about a tenth of it.
_MAX_DRIFT = 1 / 3
# A pixel with less weight than this is decided by the neighbouring tiles, and asks for no more views.
_MIN_WEIGHT = 0.1


class View(NamedTuple):
    """An optional left-right mirroring, followed by quarter turns. ``xp`` is the images' array library."""

    mirrored: bool
    turns: int

    def apply(self, xp: ModuleType, images: Array) -> Array:
        return xp.rot90(xp.flip(images, (-1,)) if self.mirrored else images, self.turns, (-2, -1))

    def undo(self, xp: ModuleType, images: Array) -> Array:
        images = xp.rot90(images, -self.turns, (-2, -1))
        return xp.flip(images, (-1,)) if self.mirrored else images


# Every mode starts with the unchanged view, so one pass also gives the logits of `none`.
VIEWS = {
    "none": [View(False, 0)],
    "flips": [View(mirrored, turns) for mirrored in (False, True) for turns in (0, 2)],
    "rot4": [View(False, turns) for turns in range(4)],
    "d4": [View(mirrored, turns) for mirrored in (False, True) for turns in range(4)],
}
ADAPTIVE = "adaptive"
"""The mode that uses the views of d4 where there might be PV, and only the first view elsewhere."""
VIEWS[ADAPTIVE] = VIEWS["d4"]


class TileLogits(NamedTuple):
    """The logits of the ``first`` view, their ``mean`` over the views, and the share that had all views."""

    first: Array
    mean: Array
    refined_share: float


@dataclass(frozen=True)
class TilePredictor:
    """Shows a network squares of ``tile_size``, in the views of the mode ``tta``.

    DeepLabV3+ pools over its whole input, so its logits depend on the input's size. An image that is smaller
    than a tile is therefore mirrored out to a whole one.

    Attributes:
        refine_above: If set, the other views run only around pixels whose first logit is above it.
    """

    backend: Backend
    tile_size: int
    tta: str
    refine_above: float | None = None

    def __call__(self, rgb: NDArray[np.uint8], weights: NDArray[np.float32]) -> TileLogits:
        """Predict ``rgb`` of shape (3, H, W), whose pixels will be blended with ``weights``."""
        height, width = rgb.shape[1:]
        padding = [(0, self.tile_size - height), (0, self.tile_size - width)]
        image = self.backend.upload(np.pad(rgb, [(0, 0), *padding], "symmetric")) / 255
        views = VIEWS[self.tta]
        if self.refine_above is None:
            logits = self._predict(image, views)
            first, mean, share = logits[0], logits.mean(0), 1.0
        else:
            (first,) = self._predict(image, views[:1])
            refined = self._refine_windows(image, first, np.pad(weights, padding), self.refine_above)
            mean, share = refined or ((first + self._predict(image, views[1:]).sum(0)) / len(views), 1.0)
        return TileLogits(first[:height, :width], mean[:height, :width], share)

    def _refine_windows(
        self, image: Array, first: Array, weights: NDArray[np.float32], bar: float
    ) -> tuple[Array, float] | None:
        """Return the mean logits and the share refined, or None if the whole tile needs the other views.

        A window has less context than its tile, and so other logits. It therefore only tells how far the
        mean of all views lies from the first view, and that difference is added to the tile's first view.
        """
        backend, (unchanged, *others) = self.backend, VIEWS[self.tta]
        plain = backend.download(first)
        candidates = (plain > bar) & (weights > _MIN_WEIGHT)
        if (windows := windows_around(candidates, few_sizes=backend.device == "mps")) is None:
            return None
        mean = backend.upload(plain.copy())
        for window in windows:
            crop = image[:, *window]
            (own,) = self._predict(crop, [unchanged])
            drift = abs(backend.download(own) - plain[window])[candidates[window]].mean()
            if drift > _MAX_DRIFT * (bar - np.median(plain)):
                return None
            # An odd number of turns swaps a window's height and width, so those views are a batch apart.
            for parity in (0, 1):
                views = [view for view in others if view.turns % 2 == parity]
                mean[window] += (self._predict(crop, views) - own).sum(0) / (len(others) + 1)
        return mean, sum(plain[window].size for window in windows) / plain.size

    def _predict(self, image: Array, views: Sequence[View]) -> Array:
        """Return the logits of each view, turned back to match the image, with shape (views, H, W)."""
        xp, logits = self.backend.xp, []
        batch_size = max(1, self.backend.batch_pixels // math.prod(image.shape[1:]))
        for start in range(0, len(views), batch_size):
            batch = views[start : start + batch_size]
            outputs = self.backend(xp.stack([view.apply(xp, image) for view in batch]))
            logits += [view.undo(xp, one) for view, one in zip(batch, outputs, strict=True)]
        if not math.isfinite((stacked := xp.stack(logits)).sum()):
            raise InputError(
                "The network gives logits that are not finite. "
                "Use --precision 32. If they are still not finite, its training has diverged."
            )
        return stacked


def windows_around(candidates: NDArray[np.bool_], few_sizes: bool = False) -> list[Window] | None:
    """Return disjoint windows that hold ``candidates`` with a margin, or None if they fill the tile.

    Args:
        few_sizes: Keep to a few square sizes, for a device that compiles a graph for each shape.
    """
    rows, columns = (np.arange(0, length, _CELL_PX) for length in candidates.shape)
    cells = np.logical_or.reduceat(np.logical_or.reduceat(candidates, rows), columns, axis=1)
    cells = ndimage.maximum_filter(cells, 2 * _MARGIN_CELLS + 1)
    while True:
        boxes = ndimage.find_objects(ndimage.label(cells)[0])
        if few_sizes:
            boxes = [_square_around(box, cells.shape) for box in boxes]
        if all(cells[box].all() for box in boxes):
            break
        for box in boxes:
            cells[box] = True
    if cells.mean() > _MOST_WINDOWED:
        return None
    return [
        (
            slice(down.start * _CELL_PX, down.stop * _CELL_PX),
            slice(across.start * _CELL_PX, across.stop * _CELL_PX),
        )
        for down, across in boxes
    ]


def _square_around(box: Window, shape: tuple[int, ...]) -> Window:
    """Return the smallest allowed square of cells that holds ``box``, as far as the tile has room."""
    side = _SMALLEST_SQUARE
    while side < max(span.stop - span.start for span in box):
        side *= 2
    down, across = (
        max(0, min((span.start + span.stop - side) // 2, length - side))
        for span, length in zip(box, shape, strict=True)
    )
    return slice(down, down + side), slice(across, across + side)
