"""Intersecting many polygons with a detailed area, in time that grows with their sum, not their product."""

import numpy as np
import shapely
from numpy.typing import NDArray
from pandas import Series
from shapely import Geometry, MultiPolygon

Polygons = NDArray[np.object_]

# An area with more vertices than this is cut down to the shapes' surroundings first.
_FEW_VERTICES = 256
# The margin is no round number, because a cut exactly through a vertex can leave an invalid polygon.
_MARGINS_PX = np.array([-1, -1, 1, 1]) * np.pi / 3


def clipped(shapes: Polygons, area: Geometry) -> Polygons:
    """Intersect each of ``shapes`` with ``area``. Shapes that lie entirely inside are returned as they are.

    The shapes are halved again and again, as in a k-d tree, and each half keeps only its part of the area.
    """
    result, bounds = shapes.copy(), shapely.bounds(shapes)
    groups = [(np.flatnonzero(~shapely.is_empty(shapes)), area)]
    while groups:
        members, near = groups.pop()
        own = bounds[members]
        if len(members) and shapely.get_num_coordinates(near) > _FEW_VERTICES:
            near = shapely.clip_by_rect(near, *np.r_[own.min(axis=0)[:2], own.max(axis=0)[2:]] + _MARGINS_PX)
        if len(members) > 1 and shapely.get_num_coordinates(near) > _FEW_VERTICES:
            middles = (own[:, :2] + own[:, 2:]) / 2
            order = members[middles[:, np.ptp(middles, axis=0).argmax()].argsort()]
            groups += [(half, near) for half in np.array_split(order, 2)]
        else:
            shapely.prepare(near)
            crossing = members[~shapely.contains(near, shapes[members])]
            result[crossing] = shapely.intersection(shapes[crossing], near)
    return result


def intersections(one: Polygons, other: Polygons) -> Polygons:
    """Intersect two arrays pair by pair, where the same detailed polygon may be in many pairs."""
    is_finer = shapely.get_num_coordinates(one) > shapely.get_num_coordinates(other)
    shapes, areas = np.where(is_finer, other, one), np.where(is_finer, one, other)
    for members in Series(areas).groupby(np.fromiter(map(id, areas), int)).indices.values():
        shapes[members] = clipped(shapes[members], areas[members[0]])
    return shapes


def united(shapes: Polygons) -> Geometry:
    """Return the union of the polygons among ``shapes``. Only those that may touch are overlaid."""
    parts = shapely.get_parts(shapely.get_parts(shapes))
    parts = parts[shapely.area(parts) > 0]
    return shapely.disjoint_subset_union_all(parts) if len(parts) else MultiPolygon()
