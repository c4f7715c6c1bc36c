"""Bilinear resampling that gives each pixel the same value, whichever window is read.

GDAL's resampling does not: it depends on the window and on overviews, stops at the borders of sheets, and
uses an infrared band that is tagged as alpha for weights.
"""

import math
from collections.abc import Callable
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from pvlight.geo.windows import Shape, Window, shape_of, within

Pixels = tuple[NDArray[np.uint8], NDArray[np.bool_]]
"""RGB (3, H, W), and the mask of valid pixels (H, W)."""

# The side of the source window that is read at once, and the rows that are held as floats at once.
_READ_PX, _STRIP_PX = 4096, 256
# Weights are whole multiples of 1 / _UNIT, so that they add up to exactly 1 in float32.
_UNIT = 2**16


def source_part(window: Window, shape: Shape, source: Shape) -> Window:
    """Return the window of the grid ``source`` that is needed to compute ``window`` of the grid ``shape``."""
    if shape == source:
        return window
    rows, columns = (_reach(*axis) for axis in zip(window, shape, source, strict=True))
    return rows, columns


def resampled(read: Callable[[Window], Pixels], source: Shape, shape: Shape, window: Window) -> Pixels:
    """Read a ``window`` of a raster as if the raster were resampled from ``source`` to ``shape``.

    ``read`` reads a window of the original raster. Nodata pixels get no weight.
    """
    if shape == source:
        return read(window)
    rgb, valid = np.empty((3, *shape_of(window)), dtype=np.uint8), np.empty(shape_of(window), dtype=bool)
    strides = (
        _split(span, _READ_PX * new // old) for span, new, old in zip(window, shape, source, strict=True)
    )
    for rows, columns in product(*strides):
        around = source_part((rows, columns), shape, source)
        colours, known = read(around)
        across, nearest_columns = _kernel(columns, shape[1], source[1])
        for strip in _split(rows, _STRIP_PX * shape[0] // source[0]):
            down, nearest_rows = _kernel(strip, shape[0], source[0])
            near = within((_reach(strip, shape[0], source[0]), around[1]), around)
            here, mask = within((strip, columns), window), known[near]
            *sums, weight = ((across @ (down @ band).T).T for band in (*(colours[:, *near] * mask), mask))
            rgb[:, *here] = (sums / weight.clip(min=1e-9)).round()
            valid[here] = mask[nearest_rows][:, nearest_columns]
    return rgb, valid


def _split(span: slice, step: int) -> list[slice]:
    step = max(1, step)
    return [slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step)]


def _reach(span: slice, new: int, old: int) -> slice:
    """Return the source pixels that contribute to ``span``, on an axis resampled from ``old`` to ``new``."""
    radius = math.ceil(old / new)
    return slice(max(0, span.start * old // new - radius), min(old, span.stop * old // new + radius + 1))


def _kernel(span: slice, new: int, old: int) -> tuple[csr_array, NDArray[np.intp]]:
    """Return the weights from the pixels of ``_reach`` to ``span``, and each pixel's nearest source pixel."""
    reach, radius = _reach(span, new, old), max(1, old / new)
    centres = (np.arange(span.start, span.stop) + 0.5) * (old / new)
    nearest = centres.astype(int)
    taps = nearest[:, None] + np.arange(-math.ceil(radius), math.ceil(radius) + 1)
    weights = (radius - np.abs(taps + 0.5 - centres[:, None])).clip(min=0) * ((taps >= 0) & (taps < old))
    whole = np.diff((weights.cumsum(axis=1) / weights.sum(axis=1)[:, None] * _UNIT).round(), prepend=0)
    rows, used = whole.nonzero()
    entries = (whole[rows, used] / _UNIT).astype(np.float32), (rows, taps[rows, used] - reach.start)
    return csr_array(entries, shape=(len(centres), reach.stop - reach.start)), nearest - reach.start
