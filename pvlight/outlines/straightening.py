"""Giving a traced outline straight edges and sharp corners.

Dynamic programming splits each ring into runs of points, minimizing the squared distance to a line plus a
cost per edge. Lines are snapped to the array's axes where the data allow it, curves keep their shape, and
neighbouring lines are intersected to give the corners.

Points are complex numbers. Lengths are in units of the finest real detail, which is one pixel where the
probabilities are sharp.
"""

import math
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Polygon

_SPACING = 0.5  # The distance between the points that a ring is resampled to.
# Costs are squared distance summed along the ring, in px³. A network's rounded corner costs about 2, and
# a missing module at 20 cm per pixel at least 12.
_EDGE_COST = 8.0
_SLANT_COST = 8.0
_SLANT_EVIDENCE = 1.5
_ROUNDING = 2.5  # How far from a corner blur bends an edge.
_SMALLEST_STEP = 1.5  # The smallest offset that keeps two parallel edges separate.
_NOISE_VARIANCE = 0.6**2  # Two edges that scatter less than this about one line are one edge.
_CURVE_SAGITTA = 0.2  # How far the pieces of a curve may stray from it.
_SMALLEST_CURVED_RING = 40.0  # Below this perimeter, blur makes any shape round.
_MAX_SPAN = 256  # One run may skip this many candidate corners, which keeps the work linear in the perimeter.
_STRETCH = 8192  # Where work grows faster than a ring's points, it takes only this many at once.
_SAMPLE = 100_000  # Of a huge outline, this many points are enough to find its axis and to check its fit.
_MAX_AREA_CHANGE = 0.01
_MIN_IOU = 0.8

Indices = NDArray[np.intp]
Points = NDArray[np.complex128]


def straighten(trace: Polygon, unit: float) -> Polygon | None:
    """Return ``trace`` with straight edges, or None if the result would be invalid or differ too much.

    Args:
        trace: An outline near the origin, in pixels that are square on the ground.
        unit: The size of the finest detail to keep, in pixels.
    """
    traced = shapely.polygons(shapely.get_rings(trace))
    # Small rings get a smaller unit, so that even the smallest array or hole spans a few units.
    units = (shapely.area(traced) ** 0.5 / 4).clip(1, unit)
    rings = [_Ring(shapely.get_coordinates(one) / own) for one, own in zip(traced, units, strict=True)]
    axis = _commonest_axis(np.concatenate([ring.chords for ring in rings]))
    axis /= abs(axis)
    for ring in rings:
        ring.split(axis)
    lines = [ring.edge_lines() for ring in rings]
    axis = _fitted_axis(_Lines(*map(np.concatenate, zip(*lines, strict=True))), axis)
    shell, *holes = (
        _untangled(np.multiply(ring.corners(one, axis), own))
        for ring, one, own in zip(rings, lines, units, strict=True)
    )
    if shell is None:
        return None
    if holes:
        # A hole that does not fit is only simplified, so that the array still gets straight edges.
        fitted = np.array(holes, dtype=object)
        shapely.prepare(shell)
        misfits = ~shapely.contains_properly(shell, fitted)
        misfits[overlapping(fitted)] = True
        fitted[misfits] = shapely.simplify(traced[1:][misfits], 0.5)
        shell = Polygon(shell.exterior, shapely.get_exterior_ring(fitted).tolist())
    return with_area_of(trace, shell)


def with_area_of(trace: Polygon, polygon: Polygon) -> Polygon | None:
    """Offset the edges of ``polygon`` until its area is nearly that of ``trace``.

    Sharp corners add area. A little of it restores what blur removed, but the rest would inflate the
    capacity. Returns None if the result is not close to ``trace``.
    """
    allowed = _MAX_AREA_CHANGE * trace.area + 0.5
    for _ in range(4):
        if not (isinstance(polygon, Polygon) and polygon.is_valid and polygon.area):
            break
        change = polygon.area - trace.area
        if abs(change) <= allowed:
            is_close = _iou(polygon, trace) > _MIN_IOU
            return polygon if is_close and len(polygon.interiors) == len(trace.interiors) else None
        offset = (math.copysign(0.95 * allowed, change) - change) / polygon.length
        polygon = polygon.buffer(offset, join_style="mitre")
    return None


def overlapping(polygons: NDArray[np.object_]) -> NDArray[np.intp]:
    """Return the indices of the polygons that intersect another."""
    one, other = shapely.STRtree(polygons).query(polygons, predicate="intersects")
    return np.unique(one[one != other])


class _Lines(NamedTuple):
    """The moments of runs of points z about their ``mean``: ``spread`` is ∫|z|², and ``moment`` is ∫z²."""

    mean: Points
    spread: NDArray[np.float64]
    moment: Points

    @property
    def error(self) -> NDArray[np.float64]:
        """The squared distance to the best-fitting line, summed along each run."""
        return (self.spread - np.abs(self.moment)) / 2

    def slant(self, axis: complex) -> NDArray[np.float64]:
        """Return how much ``error`` grows if the line must be parallel or perpendicular to ``axis``."""
        return (np.abs(self.moment) - np.abs((self.moment / axis**2).real)) / 2


class _Edge(NamedTuple):
    """A straight edge through ``point``. It is ``aligned`` if it follows one of the array's axes."""

    point: complex
    direction: complex
    aligned: bool
    length: float

    def foot_of(self, other: complex) -> complex:
        """Return the point on the edge's line that is nearest to ``other``."""
        return self.point + self.direction * ((other - self.point) / self.direction).real


class _Ring:
    """A closed ring of evenly spaced points that starts at its sharpest corner, and its split into edges."""

    def __init__(self, xy: NDArray[np.float64]) -> None:
        closed = xy[:, 0] + 1j * xy[:, 1]
        along = np.concatenate([[0], np.abs(np.diff(closed)).cumsum()])
        spacing = _SPACING if along[-1] < _SAMPLE else 2 * _SPACING  # That halves a solar farm's memory.
        count = max(24, math.ceil(along[-1] / spacing))
        self.length = along[-1]
        self.step = self.length / count
        points = np.interp(np.arange(count) * self.step, along, closed)
        reach = min(round(_ROUNDING / self.step), count // 12)
        chords = np.roll(points, -reach) - points
        first = np.abs(np.angle(chords * np.roll(chords, reach).conj())).argmax()
        self.chords = chords[:: 1 + count // _SAMPLE].copy()
        points = np.concatenate([points[first:], points[: first + 1]])
        self.points = points
        # Running sums of z, |z|² and z² give the line through any run in constant time.
        middles = (points[1:] + points[:-1]) / 2
        self._sums = [np.zeros(count + 1, kind) for kind in (complex, float, complex)]
        np.cumsum(middles, out=self._sums[0][1:])
        np.cumsum(middles.real**2 + middles.imag**2, out=self._sums[1][1:])
        np.cumsum(np.square(middles, out=middles), out=self._sums[2][1:])

    def lines(self, start: Indices, stop: Indices) -> _Lines:
        """Fit a line to each run of points from ``start`` to ``stop``."""
        total, spread, moment = (sums[stop] - sums[start] for sums in self._sums)
        mean = total / np.maximum(stop - start, 1)
        return _Lines(
            mean, (spread - total * mean.conj()).real * self.step, (moment - total * mean) * self.step
        )

    def split(self, axis: complex) -> None:
        """Set ``breaks`` to the indices at which edges meet, and ``curved`` to which edges lie on a curve."""
        self.breaks = self._without_false_corners(self._cheapest_breaks(axis))
        bends = self._bends()
        chords = np.diff(self.points[self.breaks])
        turns = np.angle(chords * np.roll(chords, 1).conj())
        # On a curve, the edges beside a joint bend as much as the joint turns. At a corner they don't.
        smooth = (np.abs(turns) < 1.15) & (np.minimum(bends * turns, np.roll(bends, 1) * turns) > 0)
        smooth &= np.abs(bends + np.roll(bends, 1)) > np.abs(turns)
        curved = smooth | np.roll(smooth, -1) | (abs(bends.sum()) > 0.7 * math.tau)
        curved &= self.length > _SMALLEST_CURVED_RING
        self.curved = curved
        if curved.any():
            sagitta = np.abs(chords) * np.maximum(np.abs(bends), np.abs(bends[curved]).mean()) / 8
            pieces = np.where(curved, np.ceil(np.sqrt(sagitta / _CURVE_SAGITTA)), 1).astype(int)
            pieces = pieces.clip(1, np.diff(self.breaks))
            position = np.concatenate([[0], pieces.cumsum()])
            self.breaks = np.interp(np.arange(position[-1] + 1), position, self.breaks).round().astype(int)
            self.curved = curved.repeat(pieces)

    def _candidate_corners(self) -> Indices:
        """Return the indices of the points that a slight simplification keeps."""
        kept = []
        for start in range(0, len(self.points) - 1, _STRETCH):
            points = self.points[start : start + _STRETCH + 1]
            numbered = shapely.linestrings(points.real, points.imag, start + np.arange(len(points)))
            kept.append(shapely.simplify(numbered, min(0.15, self.length / 400), preserve_topology=False))
        return np.unique(shapely.get_coordinates(kept, include_z=True)[:, 2].astype(int))

    def _cheapest_breaks(self, axis: complex) -> Indices:
        """Return the split into edges that has the lowest cost, by dynamic programming."""
        candidates = self._candidate_corners()
        span = min(_MAX_SPAN, len(candidates) - 1)
        # Edges cost less in a small ring, so that it still gets four of them.
        discount = min(1.0, (self.length / _SMALLEST_CURVED_RING) ** 3 / 2)
        best = np.zeros(span + len(candidates))
        best[:span] = np.inf
        before = [0]
        for block in range(1, len(candidates), _MAX_SPAN):
            ends = np.arange(block, min(block + _MAX_SPAN, len(candidates)))[:, None]
            starts = (ends + np.arange(-span, 0)).clip(min=0)
            lines = self.lines(candidates[starts], candidates[np.broadcast_to(ends, starts.shape)])
            costs = lines.error + np.minimum(lines.slant(axis), _SLANT_COST) + _EDGE_COST * discount
            for end, row in enumerate(costs, start=block):
                totals = best[end : end + span] + row
                choice = totals.argmin()
                best[end + span] = totals[choice]
                before.append(end - span + choice)
        path = [len(candidates) - 1]
        while path[-1]:
            path.append(before[path[-1]])
        return candidates[path[::-1]]

    def _without_false_corners(self, breaks: Indices) -> Indices:
        """Merge edges that differ by no more than a mask's pixel steps or a network's noise."""
        while len(breaks) > 4:
            chords = np.diff(self.points[breaks])
            joined = self.lines(breaks[:-2], breaks[2:])
            variance = joined.error / ((breaks[2:] - breaks[:-2]) * self.step)
            variance[np.abs(np.angle(chords[1:] * chords[:-1].conj())) > 0.35] = np.inf
            if variance.min() > _NOISE_VARIANCE:
                break
            false = variance.argmin(keepdims=True)
            if len(breaks) > _MAX_SPAN:  # One at a time would be quadratic, so each local minimum goes too.
                is_least = (variance < np.roll(variance, 1)) & (variance <= np.roll(variance, -1))
                false = np.append(false, np.flatnonzero(is_least & (variance <= _NOISE_VARIANCE)))
            breaks = np.delete(breaks, false + 1)
        return breaks

    def _bends(self) -> NDArray[np.float64]:
        """Return the angle through which each edge would turn if all of it were curved like its middle."""
        at = self.breaks[:-1] + np.array([[0.2], [0.5], [0.8]]) * np.diff(self.breaks)
        first, second = np.diff(self.points[at.round().astype(int)], axis=0)
        return np.angle(second * first.conj()) / 0.3

    def edge_lines(self) -> _Lines:
        """Fit a line to each edge, leaving out the ends that blur has bent."""
        trim = np.minimum(round(_ROUNDING / self.step), np.diff(self.breaks) * 3 // 10)
        trim[self.curved] = 0
        return self.lines(self.breaks[:-1] + trim, self.breaks[1:] - trim)

    def corners(self, lines: _Lines, axis: complex) -> list[complex]:
        """Snap the edges' ``lines`` to ``axis`` where they allow it, and return where they meet."""
        # The end of a curved row is perpendicular to the row, not to the axis.
        beside_curves = np.roll(self.curved, 1) & np.roll(self.curved, -1)
        aligned = _is_aligned(lines, axis) & ~self.curved & ~beside_curves
        nearest_axis = np.where((lines.moment / axis**2).real > 0, axis, 1j * axis)
        directions = np.where(aligned, nearest_axis, np.exp(0.5j * np.angle(lines.moment)))
        lengths = np.diff(self.breaks) * self.step
        edges = list(map(_Edge, lines.mean.tolist(), directions.tolist(), aligned.tolist(), lengths.tolist()))
        joints = self.points[self.breaks[:-1]].tolist()
        for i in reversed(range(len(edges))):
            if len(edges) > 4 and (merged := _merged(edges[i - 1], edges[i])):
                edges[i - 1] = merged
                del edges[i], joints[i]
        return [corner for i, joint in enumerate(joints) for corner in _join(joint, edges[i - 1], edges[i])]


def _merged(one: _Edge, other: _Edge) -> _Edge | None:
    """Merge two edges that are snapped to the same axis with no real step between them, or return None."""
    if not (one.aligned and other.aligned and one.direction == other.direction):
        return None
    if abs(((other.point - one.point) / one.direction).imag) >= _SMALLEST_STEP:
        return None
    length = one.length + other.length
    return _Edge((one.point * one.length + other.point * other.length) / length, one.direction, True, length)


def _join(joint: complex, one: _Edge, other: _Edge) -> list[complex]:
    """Return the corner where two edges meet near ``joint``, or two corners if an edge must link them."""
    sine = (one.direction.conjugate() * other.direction).imag
    if abs(sine) > 0.3:
        across = ((other.point - one.point).conjugate() * other.direction).imag
        crossing = one.point + one.direction * across / sine
        if abs(crossing - joint) < max(3, min(8, one.length / 2, other.length / 2)):
            return [crossing]
    end, start = one.foot_of(joint), other.foot_of(joint)
    if abs(end - start) > _SMALLEST_STEP or (one.aligned and other.aligned):
        return [end, start]
    if one.aligned:
        return [end]
    return [start if other.aligned else (end + start) / 2]


def _is_aligned(lines: _Lines, axis: complex) -> NDArray[np.bool_]:
    """Return which edges to snap to the axes: those whose slant does not stand out from their scatter."""
    return lines.slant(axis) < _SLANT_EVIDENCE + 2 * lines.error


def _commonest_axis(chords: Points) -> complex:
    """Return the mode of the directions modulo 90°. Slanted edges would bias their mean."""
    folded = np.exp(4j * np.angle(chords[:: 1 + len(chords) // _STRETCH]))
    trials = np.exp(1j * np.linspace(0, math.tau, 36, endpoint=False))
    weights = np.exp(6 * (trials[:, None] * folded.conj()).real)
    mode = complex(weights[weights.sum(axis=1).argmax()] @ folded)
    return mode**0.25 if mode else 1


def _fitted_axis(lines: _Lines, axis: complex) -> complex:
    """Refine ``axis`` by least squares on the edges that are parallel or perpendicular to it."""
    chosen = np.abs(np.angle((lines.moment / axis**2) ** 2)) < 4 * math.radians(8)
    for _ in range(3):
        if not chosen.any():
            break
        moments = lines.moment[chosen]
        axis = complex(np.exp(0.5j * np.angle(moments @ np.sign((moments / axis**2).real))))
        chosen = _is_aligned(lines, axis)
        if not chosen.any():
            chosen[np.abs(lines.moment).argmax()] = True
    return axis


def _untangled(corners: Points) -> Polygon | None:
    """Return the ring's polygon, without the loops that short edges can make where they cross."""
    if len(corners) < 3:
        return None
    polygon = Polygon(np.column_stack([corners.real, corners.imag]))
    if polygon.is_valid:
        return polygon
    parts = shapely.get_parts(shapely.make_valid(polygon, method="structure", keep_collapsed=False))
    largest = max(parts, key=shapely.area, default=Polygon())
    return Polygon(largest.exterior) if largest.area > 0.98 * shapely.area(parts).sum() else None


def _iou(polygon: Polygon, trace: Polygon) -> float:
    if shapely.get_num_coordinates(trace) < _SAMPLE:
        common = polygon.intersection(trace).area
        return common / (polygon.area + trace.area - common)
    # An overlay would take a kilobyte for each time that the two outlines cross.
    x, y = np.random.default_rng(0).uniform(trace.bounds[:2], trace.bounds[2:], (_SAMPLE, 2)).T
    one, other = (shapely.contains_xy(shape, x, y) for shape in (polygon, trace))
    return (one & other).sum() / max((one | other).sum(), 1)
