"""Rectangles of pixels."""

import shapely
from shapely import Polygon

Shape = tuple[int, int]
Window = tuple[slice, slice]
"""Rows and columns."""


def window_at(top: int, left: int, shape: Shape) -> Window:
    return slice(top, top + shape[0]), slice(left, left + shape[1])


def shape_of(part: Window) -> Shape:
    return part[0].stop - part[0].start, part[1].stop - part[1].start


def within(part: Window, outer: Window) -> Window:
    """``part``, counted from the first pixel of ``outer``."""
    return window_at(part[0].start - outer[0].start, part[1].start - outer[1].start, shape_of(part))


def common(one: Window, other: Window) -> Window | None:
    rows, columns = (
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True)
    )
    return (rows, columns) if rows.start < rows.stop and columns.start < columns.stop else None


def box_of(part: Window) -> Polygon:
    return shapely.box(part[1].start, part[0].start, part[1].stop, part[0].stop)
