"""Choosing the windows of a tile in which adaptive TTA runs its other views."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pvlight.geo.windows import Window

# Windows are whole cells, which keeps the network's strides in step and its input sizes few.
_CELL_PX, _MARGIN_CELLS = 32, 2
# Past this share of the tile, windows save too little to be worth their error.
_MOST_WINDOWED = 0.7


def windows_around(candidates: NDArray[np.bool_]) -> list[Window] | None:
    """Return disjoint windows that hold ``candidates`` with a margin, or None if they fill the tile."""
    rows, columns = (np.arange(0, length, _CELL_PX) for length in candidates.shape)
    cells = np.logical_or.reduceat(np.logical_or.reduceat(candidates, rows), columns, axis=1)
    cells = ndimage.maximum_filter(cells, 2 * _MARGIN_CELLS + 1)
    while True:
        boxes = ndimage.find_objects(ndimage.label(cells)[0])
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
