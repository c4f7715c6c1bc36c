"""Tracing the outlines of the regions where a probability field is above a threshold.

A field may be traced in windows that share their outermost pixels. A region that crosses from one window into
the next is cut along the centres of those pixels. Joining its pieces gives exactly the same outline as
tracing the whole field.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import contourpy
import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage, sparse
from scipy.special import logit
from shapely import Polygon

# Tracing takes about 50 bytes for each pixel of a region's bounding box, so larger regions are cut up.
_WINDOW_PX = 900


@dataclass(frozen=True)
class Trace:
    """A traced region, or a piece of one if ``is_cut`` is set.

    Attributes:
        contour: The outline in pixel coordinates, where (0, 0) is the outer corner of the first pixel. A
            point's z is the difference in logit between the two pixels that it lies between, or 0 at the edge
            of the field.
        probability_sum: The sum of the probabilities of its ``pixels``.
        logit_sum: The sum of the network's raw logits there, or 0 without a network.
        peak_logit: The largest of those logits, or 0 without a network.
    """

    contour: Polygon
    probability_sum: float
    pixels: int
    logit_sum: float
    peak_logit: float
    is_cut: bool = False

    @cached_property
    def polygon(self) -> Polygon:
        return shapely.force_2d(self.contour).normalize()

    @property
    def strength(self) -> tuple[float, float, float]:
        """The mean probability, the mean logit and the peak logit."""
        pixels = max(self.pixels, 1)
        return self.probability_sum / pixels, self.logit_sum / pixels, self.peak_logit

    @property
    def steepness(self) -> float:
        """The median difference in logit between a pixel just outside and its neighbour inside."""
        steps = shapely.get_coordinates(self.contour.normalize(), include_z=True)[:, 2]
        return float(np.median(steps[steps > 0])) if (steps > 0).any() else np.inf


class Span(NamedTuple):
    """Where a window starts along one axis, and whether it shares its first and last pixel with another."""

    start: int = 0
    shares_first: bool = False
    shares_last: bool = False

    def parts(self, length: int) -> Iterator[tuple[slice, "Span"]]:
        """Split ``length`` pixels into small windows, and yield each one's slice and span."""
        for start in range(0, max(length - 1, 1), _WINDOW_PX):
            stop = min(start + _WINDOW_PX + 1, length)
            shares_first = start > 0 or self.shares_first
            shares_last = stop < length or self.shares_last
            yield slice(start, stop), Span(self.start + start, shares_first, shares_last)


_ALONE = Span()


def trace(
    probabilities: NDArray[np.floating],
    threshold: float,
    min_area_px: float = 0,
    down: Span = _ALONE,
    across: Span = _ALONE,
    logits: NDArray[np.floating] | None = None,
    min_hole_px: float = 0,
) -> Iterator[Trace]:
    """Yield one valid polygon, with its holes, for each 4-connected region or cut piece of one.

    The outline is the contour of the field at ``threshold``, interpolated between pixel centres. Uncut
    regions smaller than ``min_area_px`` are skipped, and holes smaller than ``min_hole_px`` are filled. NaN
    counts as 0.
    """
    above = probabilities > threshold
    if not above.any():
        return
    labels, _ = ndimage.label(above)
    height, width = labels.shape
    regions = ndimage.find_objects(labels)
    if max(labels[region].size for region in regions) > (_WINDOW_PX + 1) ** 2:
        del labels
        for (rows, top), (columns, left) in product(down.parts(height), across.parts(width)):
            raw = None if logits is None else logits[rows, columns]
            yield from trace(
                probabilities[rows, columns], threshold, min_area_px, top, left, raw, min_hole_px
            )
        return
    for label, (rows, columns) in enumerate(regions, start=1):
        is_cut = _is_cut(rows, height, down) or _is_cut(columns, width, across)
        if not is_cut and (rows.stop - rows.start + 1) * (columns.stop - columns.start + 1) < min_area_px:
            continue
        row_index, y = _around(rows, height, down)
        column_index, x = _around(columns, width, across)
        window = np.ix_(row_index, column_index)
        contour = _contour(labels[window] == label, probabilities[window], threshold, x, y)
        contour = _tidied(contour, min_hole_px)
        if not is_cut and contour.area < min_area_px:
            continue
        own = _own_part(rows, down), _own_part(columns, across)
        inside = labels[own] == label
        raw = np.zeros(1) if logits is None else logits[own][inside].astype(np.float64)
        yield Trace(
            contour,
            probability_sum=float(probabilities[own][inside].sum(dtype=np.float64)),
            pixels=int(inside.sum()),
            logit_sum=float(raw.sum()),
            peak_logit=float(raw.max(initial=-np.inf)),
            is_cut=is_cut,
        )


def joined(pieces: Sequence[Trace], min_area_px: float, min_hole_px: float = 0) -> Iterator[Trace]:
    """Join cut ``pieces`` into whole regions, and fill the small holes that were cut with them."""
    if not pieces:
        return
    contours = np.array([piece.contour for piece in pieces], dtype=object)
    pairs = shapely.STRtree(contours).query(contours, predicate="intersects")
    _, regions = sparse.csgraph.connected_components(
        sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs))), directed=False
    )
    for (members,) in ndimage.value_indices(regions).values():
        own = [pieces[i] for i in members]
        probability_sum = sum(one.probability_sum for one in own)
        pixels = sum(one.pixels for one in own)
        logit_sum = sum(one.logit_sum for one in own)
        peak_logit = max(one.peak_logit for one in own)
        # The union has several polygons only if a sheet was readable in some blocks and not in others.
        for part in shapely.get_parts(shapely.union_all(contours[members])):
            contour = _tidied(part, min_hole_px)
            if contour.area >= min_area_px:
                yield Trace(contour, probability_sum, pixels, logit_sum, peak_logit)


def smallest_trace_px(min_area_px: float) -> float:
    """Return the area below which a trace can be dropped before straightening.

    It is below ``min_area_px`` because straightening may add a little area. The limit itself is applied to
    the final outline.
    """
    return 0.9 * min_area_px - 1


def _is_cut(region: slice, length: int, span: Span) -> bool:
    return (span.shares_first and region.start == 0) or (span.shares_last and region.stop == length)


def _own_part(region: slice, span: Span) -> slice:
    """Return the pixels that this window counts. A shared one counts in the window in which it comes last."""
    return slice(max(region.start, 1), region.stop) if span.shares_first else region


def _around(region: slice, length: int, span: Span) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """Return the indices and centres of the region's pixels, plus one more pixel on each side.

    Beyond the edge of the whole field, the extra pixel repeats the last one, and its centre is on the edge.
    """
    lowest = 0 if span.shares_first else -1
    highest = length - 1 if span.shares_last else length
    index = np.arange(max(region.start - 1, lowest), min(region.stop, highest) + 1)
    return index.clip(0, length - 1), (index + 0.5).clip(0, length) + span.start


def _contour(
    inside: NDArray[np.bool_], field: NDArray[np.floating], threshold: float, x: NDArray, y: NDArray
) -> Polygon:
    """Return the outline of the region ``inside``, whose pixels have their centres at ``x`` and ``y``."""
    # The mask decides which pixels the outline passes between, and the level 0.75 separates pixels that
    # touch only at a corner. The field then positions each point, identically in whichever window it lies.
    contours: Any = contourpy.contour_generator(z=inside, fill_type="OuterOffset")
    (points,), (offsets,) = contours.filled(0.75, np.inf)
    left, top = np.floor(points).astype(int).T
    right, bottom = np.ceil(points).astype(int).T
    is_inside = np.stack([inside[top, left], inside[bottom, right]])
    ends = np.nan_to_num(np.stack([field[top, left], field[bottom, right]]).astype(np.float64))
    # The contour must not pass through a pixel's centre, where rings would touch.
    ends = np.where(is_inside, ends.clip(min=threshold + 1e-4), ends.clip(max=threshold - 1e-4))
    first, last = ends
    along = np.divide(threshold - first, last - first, out=np.zeros_like(first), where=first != last)
    (steps,) = np.abs(np.diff(logit(ends.clip(1e-6, 1 - 1e-6)), axis=0))
    xs = x[left] + along * (x[right] - x[left])
    ys = y[top] + along * (y[bottom] - y[top])
    xyz = np.column_stack([xs, ys, steps])
    rings = shapely.linearrings(xyz, indices=np.arange(len(offsets) - 1).repeat(np.diff(offsets)))
    return shapely.polygons(rings, indices=np.zeros(len(rings), int))[0]


def _tidied(polygon: Polygon, min_hole_px: float) -> Polygon:
    """Fill the small holes, and drop the points inside runs along a row or a column that have the same z."""
    rings = shapely.get_rings(polygon)
    is_kept = shapely.area(shapely.polygons(rings)) >= min_hole_px
    tidy = []
    for ring in [rings[0], *rings[1:][is_kept[1:]]]:
        xyz = shapely.get_coordinates(ring, include_z=True)[:-1]
        is_same = (xyz == np.roll(xyz, 1, axis=0)) & (xyz == np.roll(xyz, -1, axis=0))
        tidy.append(xyz[~(is_same[:, :2].any(axis=1) & is_same[:, 2])])
    return Polygon(tidy[0], tidy[1:])
