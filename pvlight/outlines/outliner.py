"""From probabilities to the final outlines of arrays. The audit and the map both take this path."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Polygon

from pvlight.outlines.straightening import overlapping, straighten, with_area_of
from pvlight.outlines.tracing import Span, Trace, joined, smallest_trace_px, trace

STYLES = ("straight", "traced")
MIN_HOLE_M2 = 0.5
"""By default smaller holes are filled. They are a network's noise: a missing module leaves 2 m²."""
# An edge is placed no better than the distance over which the logit rises by this much, so finer detail is
# the network's and not the array's. Both were tuned on the South Tyrol val scenes.
_SURE_RISE, _COARSEST_DETAIL_PX = 1.5, 4.0

Piece = tuple[Trace, Polygon | None]
"""A trace with its outline. The outline is None if the trace runs on into another window."""


class Outlines(NamedTuple):
    """Arrays' polygons, and the mean probability, mean logit and peak logit of each."""

    polygons: NDArray[np.object_]
    mean_probability: NDArray[np.float64]
    mean_logit: NDArray[np.float64]
    peak_logit: NDArray[np.float64]


@dataclass(frozen=True)
class Outliner:
    """Outlines the regions above ``threshold``, in one field or in the windows of a large one.

    Attributes:
        min_area_px: Regions well below this area are skipped. The caller applies the exact limit.
        step: The 2 × 2 matrix from a step in pixels to metres, because corners are square on the ground.
        min_hole_px: Holes below this area are filled.
    """

    threshold: float
    min_area_px: float = 0
    style: str = "straight"
    step: NDArray[np.float64] = field(default_factory=lambda: np.eye(2))
    min_hole_px: float = 0

    def outline(self, probabilities: NDArray, logits: NDArray | None = None) -> Outlines:
        """Outline a field that is in memory as a whole."""
        pieces = self.pieces(probabilities, logits, Span(), Span())
        rows = ((number, outline, one.strength) for number, (one, outline) in enumerate(pieces))
        return self.complete(rows, lambda number: pieces[number][0])

    def pieces(self, probabilities: NDArray, logits: NDArray | None, down: Span, across: Span) -> list[Piece]:
        """Trace one window, and outline the traces that lie wholly inside it."""
        smallest = smallest_trace_px(self.min_area_px)
        traces = trace(probabilities, self.threshold, smallest, down, across, logits, self.min_hole_px)
        return [(one, None if one.is_cut else self._outline_of(one)) for one in traces]

    def complete(self, pieces: Iterable[tuple], load_trace: Callable[[int], Trace]) -> Outlines:
        """Join the pieces that windows cut, and keep straightened outlines from overlapping.

        Args:
            pieces: Each piece's number, outline and strength.
            load_trace: Loads a piece's trace by its number. Traces are large, so only a few are loaded.
        """
        rows = np.fromiter(pieces, [("number", int), ("outline", object), ("strength", float, 3)])
        is_cut = shapely.is_missing(rows["outline"])
        cut = [load_trace(number) for number in rows["number"][is_cut].tolist()]
        wholes = list(joined(cut, smallest_trace_px(self.min_area_px), self.min_hole_px))
        rows = rows[~is_cut]
        polygons = np.array([*rows["outline"], *map(self._outline_of, wholes)], dtype=object)
        kept = np.setdiff1d(np.arange(len(polygons)), _islands(polygons, self.min_hole_px))
        polygons = polygons[kept]
        strengths = np.vstack([rows["strength"], *(one.strength for one in wholes)])

        def trace_of(position: int) -> Trace:
            i = kept[position]
            return load_trace(int(rows["number"][i])) if i < len(rows) else wholes[i - len(rows)]

        if self.style == "straight":
            _separate(polygons, trace_of, self.step)
        return Outlines(polygons, *strengths[kept].T)

    def _outline_of(self, whole: Trace) -> Polygon:
        return next(_candidates(whole, self.step)) if self.style == "straight" else whole.polygon


def _islands(outlines: NDArray[np.object_], min_hole_px: float) -> NDArray[np.intp]:
    """Return the indices of the outlines that lay in a hole that was filled, and are now part of another."""
    areas = shapely.area(outlines)
    small = np.flatnonzero(areas < min_hole_px)
    around, inside = shapely.STRtree(shapely.point_on_surface(outlines[small])).query(outlines, "intersects")
    return small[inside][areas[around] > areas[small[inside]]]


def _separate(
    outlines: NDArray[np.object_], trace_of: Callable[[int], Trace], step: NDArray[np.float64]
) -> None:
    """Replace straightened outlines that overlap by closer copies of their traces, until none does."""
    choices: dict[int, Iterator[Polygon]] = {}
    while clashing := overlapping(outlines).tolist():
        has_moved = False
        for i in clashing:
            if i not in choices:  # Its first candidate is the outline that it has.
                choices[i] = islice(_candidates(trace_of(i), step), 1, None)
            if closer := next(choices[i], None):
                outlines[i] = closer
                has_moved = True
        if not has_moved:
            return


def _candidates(trace: Trace, step: NDArray[np.float64]) -> Iterator[Polygon]:
    """Yield valid outlines, each closer to the trace than the one before: straight, simplified, traced."""
    to_square = step.T / np.sqrt(abs(np.linalg.det(step)))
    exact = trace.polygon
    corner = np.array(exact.bounds[:2])
    detail_px = max(1, min(_SURE_RISE / trace.steepness, _COARSEST_DETAIL_PX))
    square = shapely.transform(exact, lambda xy: (xy - corner) @ to_square)
    for unit in dict.fromkeys([detail_px, (detail_px + 1) / 2, 1]):
        fitted = straighten(square, unit)
        if fitted is not None:
            fitted = shapely.transform(fitted, lambda xy: xy @ np.linalg.inv(to_square) + corner)
            if fitted.is_valid:
                yield fitted
    for tolerance_px in (0.5, 0.1):
        simple = with_area_of(exact, exact.simplify(tolerance_px))
        if simple is not None:
            yield simple
    yield exact
