"""The outline that each traced array is given."""

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Polygon

from pvlight.arrays.straightening import straighten

STYLES = ("straight", "traced")
_SIMPLIFIED_AREA_CHANGE = 0.01


def straightened(traces: NDArray[np.object_], step: NDArray[np.float64]) -> NDArray[np.object_]:
    """Valid outlines that do not overlap: each one straight, else simplified, else as traced.

    Args:
        traces: valid polygons in pixel coordinates, which do not overlap.
        step: the 2 × 2 matrix from a step in pixels to metres, since corners are square on the ground.
    """
    to_square = step.T / np.sqrt(abs(np.linalg.det(step)))
    from_square = np.linalg.inv(to_square)

    def straight(trace: Polygon) -> Polygon:
        corner = np.array(trace.bounds[:2])
        fitted = straighten(shapely.transform(trace, lambda xy: (xy - corner) @ to_square))
        if fitted is not None:
            fitted = shapely.transform(fitted, lambda xy: xy @ from_square + corner)
        return fitted if shapely.is_valid(fitted) else _simplified(trace)

    outlines = np.array([straight(trace) for trace in traces], dtype=object)
    setbacks = np.zeros(len(traces), dtype=int)
    while len(clashing := [i for i in _overlapping(outlines) if setbacks[i] < 2]):
        for i in clashing:
            outlines[i] = traces[i] if setbacks[i] else _simplified(traces[i])
        setbacks[clashing] += 1
    return outlines


def _simplified(trace: Polygon) -> Polygon:
    for tolerance_px in (0.5, 0.25, 0.1):
        simple = trace.simplify(tolerance_px)
        if simple.is_valid and abs(simple.area - trace.area) <= _SIMPLIFIED_AREA_CHANGE * trace.area:
            return simple
    return trace


def _overlapping(polygons: NDArray[np.object_]) -> NDArray[np.intp]:
    one, other = shapely.STRtree(polygons).query(polygons, predicate="intersects")
    return np.unique(one[one != other])
