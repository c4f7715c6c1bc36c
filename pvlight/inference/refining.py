"""Choosing the windows of a tile in which adaptive TTA runs its other views."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pvlight.geo.windows import Window

# Windows are whole cells, which keeps the network's strides in step and its input sizes few.
_CELL_PX, _MARGIN_CELLS = 32, 2
# Past this share of the tile, windows save too little to be worth their error.
_MOST_WINDOWED = 0.7
# Where sizes must be few, a window is a square with this many cells a side, or a power of two times that.
_SMALLEST_SQUARE = 6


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
