"""Windows: rectangles of pixels, as pairs of slices."""

import shapely
from shapely import Polygon

Shape = tuple[int, int]
Window = tuple[slice, slice]
"""A slice of rows and a slice of columns."""


def window_at(top: int, left: int, shape: Shape) -> Window:
    return slice(top, top + shape[0]), slice(left, left + shape[1])


def shape_of(window: Window) -> Shape:
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def within(window: Window, outer: Window) -> Window:
    """Return ``window`` relative to the first pixel of ``outer``."""
    return window_at(window[0].start - outer[0].start, window[1].start - outer[1].start, shape_of(window))


def common(one: Window, other: Window) -> Window | None:
    """Return the intersection of two windows, or None if they do not overlap."""
    rows = slice(max(one[0].start, other[0].start), min(one[0].stop, other[0].stop))
    columns = slice(max(one[1].start, other[1].start), min(one[1].stop, other[1].stop))
    return (rows, columns) if rows.start < rows.stop and columns.start < columns.stop else None


def box_of(window: Window) -> Polygon:
    """Return the window's outline in pixel coordinates."""
    return shapely.box(window[1].start, window[0].start, window[1].stop, window[0].stop)
