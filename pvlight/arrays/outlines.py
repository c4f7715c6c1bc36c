"""The outline that each traced array is given."""

from collections.abc import Iterator, Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Polygon

from pvlight.arrays.straightening import overlapping, straighten, with_area_of
from pvlight.arrays.tracing import Trace

STYLES = ("straight", "traced")
# An edge is placed no better than the distance over which the logit rises by this much, so finer detail is
# the network's and not the array's. Both were tuned on the South Tyrol val scenes.
_SURE_RISE, _COARSEST_DETAIL_PX = 1.5, 4.0


def straightened(traces: Sequence[Trace], step: NDArray[np.float64]) -> NDArray[np.object_]:
    """Valid outlines that do not overlap: each one straight, else simplified, else as traced.

    Args:
        step: the 2 × 2 matrix from a step in pixels to metres, since corners are square on the ground.
    """
    to_square = step.T / np.sqrt(abs(np.linalg.det(step)))
    choices = [_candidates(trace, to_square) for trace in traces]
    outlines = np.array([next(choice) for choice in choices], dtype=object)
    while moved := {i: other for i in overlapping(outlines) if (other := next(choices[i], None))}:
        outlines[list(moved)] = list(moved.values())
    return outlines


def _candidates(trace: Trace, to_square: NDArray[np.float64]) -> Iterator[Polygon]:
    """Valid outlines, each closer to the trace than the one before. The last is the trace."""
    exact, corner = trace.polygon, np.array(trace.polygon.bounds[:2])
    detail_px = max(1, min(_SURE_RISE / trace.steepness, _COARSEST_DETAIL_PX))
    square = shapely.transform(exact, lambda xy: (xy - corner) @ to_square)
    for unit in dict.fromkeys([detail_px, (detail_px + 1) / 2, 1]):
        if (fitted := straighten(square, unit)) is not None:
            fitted = shapely.transform(fitted, lambda xy: xy @ np.linalg.inv(to_square) + corner)
            if fitted.is_valid:
                yield fitted
    for tolerance_px in (0.5, 0.1):
        if (simple := with_area_of(exact, exact.simplify(tolerance_px))) is not None:
            yield simple
    yield exact
