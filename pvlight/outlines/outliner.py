"""The outline that each traced array is given."""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Polygon

from pvlight.outlines.straightening import overlapping, straighten, with_area_of
from pvlight.outlines.tracing import Trace

STYLES = ("straight", "traced")
# An edge is placed no better than the distance over which the logit rises by this much, so finer detail is
# the network's and not the array's. Both were tuned on the South Tyrol val scenes.
_SURE_RISE, _COARSEST_DETAIL_PX = 1.5, 4.0


def outline_of(trace: Trace, step: NDArray[np.float64], style: str) -> Polygon:
    """A valid outline. In the ``straight`` style it is straight, else simplified, else as traced.

    Args:
        step: the 2 × 2 matrix from a step in pixels to metres, since corners are square on the ground.
    """
    return next(_candidates(trace, step)) if style == "straight" else trace.polygon


def separate(
    outlines: NDArray[np.object_], trace_of: Callable[[int], Trace], step: NDArray[np.float64]
) -> None:
    """Replace straightened outlines that overlap by closer copies of their traces, until none does."""
    choices: dict[int, Iterator[Polygon]] = {}
    while len(clashing := overlapping(outlines).tolist()):
        choices |= {i: islice(_candidates(trace_of(i), step), 1, None) for i in clashing if i not in choices}
        if not (moved := {i: other for i in clashing if (other := next(choices[i], None))}):
            return
        outlines[list(moved)] = list(moved.values())


def _candidates(trace: Trace, step: NDArray[np.float64]) -> Iterator[Polygon]:
    """Valid outlines, each closer to the trace than the one before. The last is the trace."""
    to_square = step.T / np.sqrt(abs(np.linalg.det(step)))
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
