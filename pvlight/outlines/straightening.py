"""Straight edges and sharp corners from a traced outline.

Each ring is split into runs by dynamic programming, on squared distance to a line plus a cost per edge.
Lines that the data allow are turned onto the array's axes, curves keep their form, and neighbouring lines
are intersected. Points are complex numbers, and lengths are in units of the finest real detail: pixels,
where the probabilities are sharp.
"""

import math
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Polygon

_SPACING = 0.5  # Of the points that a ring is resampled to.
# Costs are squared distance summed along the ring, in px³. A network's rounded corner costs about 2, and
# a missing module at 20 cm per pixel at least 12.
_EDGE_COST = 8.0
_SLANT_COST = 8.0
_SLANT_EVIDENCE = 1.5
_ROUNDING = 2.5  # How far from a corner blur bends an edge.
_SMALLEST_STEP = 1.5  # Between two edges of one direction.
_CURVE_SAGITTA = 0.2  # How far the pieces of a curve may stray from it.
_SMALLEST_CURVED_RING = 40.0  # Below this perimeter, blur makes any shape round.
_MAX_SPAN = 256  # Candidate corners that one run may pass, which keeps the work linear in the perimeter.
_MAX_AREA_CHANGE = 0.01
_MIN_IOU = 0.8

Indices = NDArray[np.intp]
Points = NDArray[np.complex128]


class _Lines(NamedTuple):
    """Moments of runs of points z about their ``mean``: ``spread`` is ∫|z|² and ``moment`` is ∫z²."""

    mean: Points
    spread: NDArray[np.float64]
    moment: Points

    @property
    def error(self) -> NDArray[np.float64]:
        """Squared distance to the best line."""
        return (self.spread - np.abs(self.moment)) / 2

    def slant(self, axis: complex) -> NDArray[np.float64]:
        """How much that grows if the line must run along or across ``axis``."""
        return (np.abs(self.moment) - np.abs((self.moment / axis**2).real)) / 2


class _Ring:
    """Evenly spaced points from the sharpest corner round to it again, and their split into edges."""

    def __init__(self, xy: NDArray[np.float64]) -> None:
        closed = xy[:, 0] + 1j * xy[:, 1]
        along = np.concatenate([[0], np.abs(np.diff(closed)).cumsum()])
        count = max(24, math.ceil(along[-1] / _SPACING))
        self.length, self.step = along[-1], along[-1] / count
        points = np.interp(np.arange(count) * self.step, along, closed)
        reach = min(round(_ROUNDING / self.step), count // 12)
        self.chords = np.roll(points, -reach) - points
        first = np.abs(np.angle(self.chords * np.roll(self.chords, reach).conj())).argmax()
        self.points = np.concatenate([points[first:], points[: first + 1]])
        middles = (self.points[1:] + self.points[:-1]) / 2
        self._sums = np.zeros((3, count + 1), dtype=complex)
        np.cumsum([middles, middles * middles.conj(), middles**2], axis=1, out=self._sums[:, 1:])

    def lines(self, start: Indices, stop: Indices) -> _Lines:
        total, spread, moment = self._sums[:, stop] - self._sums[:, start]
        mean = total / np.maximum(stop - start, 1)
        return _Lines(
            mean, (spread - total * mean.conj()).real * self.step, (moment - total * mean) * self.step
        )

    def split(self, axis: complex) -> None:
        """Set ``breaks``, the indices at which edges meet, and ``curved``, which edges lie on a curve."""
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

    def _cheapest_breaks(self, axis: complex) -> Indices:
        numbered = shapely.linestrings(self.points.real, self.points.imag, np.arange(len(self.points)))
        kept = shapely.simplify(numbered, min(0.15, self.length / 400), preserve_topology=False)
        candidates = shapely.get_coordinates(kept, include_z=True)[:, 2].astype(int)
        span = min(_MAX_SPAN, len(candidates) - 1)
        # Small rings must still afford four edges.
        discount = min(1.0, (self.length / _SMALLEST_CURVED_RING) ** 3 / 2)
        best, before = np.zeros(span + len(candidates)), [0]
        best[:span] = np.inf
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
        """Join edges that differ by no more than the steps of a mask's pixels, or a network's wobble."""
        while len(breaks) > 4:
            chords = np.diff(self.points[breaks])
            joined = self.lines(breaks[:-2], breaks[2:])
            variance = joined.error / ((breaks[2:] - breaks[:-2]) * self.step)
            variance[np.abs(np.angle(chords[1:] * chords[:-1].conj())) > 0.35] = np.inf
            if variance.min() > 0.6**2:
                break
            breaks = np.delete(breaks, variance.argmin() + 1)
        return breaks

    def _bends(self) -> NDArray[np.float64]:
        """The angle through which each edge would turn if all of it were curved like its middle."""
        at = self.breaks[:-1] + np.array([[0.2], [0.5], [0.8]]) * np.diff(self.breaks)
        first, second = np.diff(self.points[at.round().astype(int)], axis=0)
        return np.angle(second * first.conj()) / 0.3

    def edge_lines(self) -> _Lines:
        """Each edge's line, fitted without the ends that blur has bent."""
        trim = np.minimum(round(_ROUNDING / self.step), np.diff(self.breaks) * 3 // 10) * ~self.curved
        return self.lines(self.breaks[:-1] + trim, self.breaks[1:] - trim)

    def corners(self, lines: _Lines, axis: complex) -> list[complex]:
        # The end of a curved row is square to the row, not to the axis.
        beside_curves = np.roll(self.curved, 1) & np.roll(self.curved, -1)
        aligned = _is_aligned(lines, axis) & ~self.curved & ~beside_curves
        nearest_axis = np.where((lines.moment / axis**2).real > 0, axis, 1j * axis)
        directions = np.where(aligned, nearest_axis, np.exp(0.5j * np.angle(lines.moment)))
        lengths = np.diff(self.breaks) * self.step
        edges = list(
            zip(lines.mean.tolist(), directions.tolist(), aligned.tolist(), lengths.tolist(), strict=True)
        )
        joints = self.points[self.breaks[:-1]].tolist()
        for i in reversed(range(len(edges))):
            if len(edges) > 4 and (merged := _merged(edges[i - 1], edges[i])):
                edges[i - 1] = merged
                del edges[i], joints[i]
        return [corner for i, joint in enumerate(joints) for corner in _join(joint, edges[i - 1], edges[i])]


_Edge = tuple[complex, complex, bool, float]
"""A point on it, its direction, whether that is an axis, and its length."""


def _merged(one: _Edge, other: _Edge) -> _Edge | None:
    """One edge for two that were turned onto the same axis, with no real step between them."""
    (p, u, p_aligned, p_length), (q, v, q_aligned, q_length) = one, other
    if p_aligned and q_aligned and u == v and abs(((q - p) / u).imag) < _SMALLEST_STEP:
        return (p * p_length + q * q_length) / (p_length + q_length), u, True, p_length + q_length
    return None


def _join(joint: complex, one: _Edge, other: _Edge) -> list[complex]:
    """The corner at which two edges meet near ``joint``, or two corners where a short edge must link them."""
    (p, u, p_aligned, p_length), (q, v, q_aligned, q_length) = one, other
    if abs(sine := (u.conjugate() * v).imag) > 0.3:
        crossing = p + u * ((q - p).conjugate() * v).imag / sine
        if abs(crossing - joint) < max(3, min(8, p_length / 2, q_length / 2)):
            return [crossing]
    end, start = p + u * ((joint - p) / u).real, q + v * ((joint - q) / v).real
    if abs(end - start) > _SMALLEST_STEP or (p_aligned and q_aligned):
        return [end, start]
    return [end if p_aligned else start if q_aligned else (end + start) / 2]


def _is_aligned(lines: _Lines, axis: complex) -> NDArray[np.bool_]:
    """An edge keeps a slant only if that stands out from its own scatter."""
    return lines.slant(axis) < _SLANT_EVIDENCE + 2 * lines.error


def _commonest_axis(chords: Points) -> complex:
    """The mode of the directions modulo 90°. Their mean would be pulled aside by slanted edges."""
    folded = np.exp(4j * np.angle(chords))
    trials = np.exp(1j * np.linspace(0, math.tau, 36, endpoint=False))
    weights = np.exp(6 * (trials[:, None] * folded.conj()).real)
    return complex(weights[weights.sum(axis=1).argmax()] @ folded) ** 0.25 or 1


def _fitted_axis(lines: _Lines, axis: complex) -> complex:
    """The least-squares axis of the edges that lie along or across it."""
    chosen = np.abs(np.angle((lines.moment / axis**2) ** 2)) < 4 * math.radians(8)
    for _ in range(3):
        if not chosen.any():
            break
        moments = lines.moment[chosen]
        axis = complex(np.exp(0.5j * np.angle(moments @ np.sign((moments / axis**2).real))))
        chosen = _is_aligned(lines, axis)
        chosen[np.abs(lines.moment).argmax()] |= not chosen.any()
    return axis


def straighten(trace: Polygon, unit: float) -> Polygon | None:
    """``trace`` with straight edges, or None where they would not be a valid, close copy of it.

    Coordinates are in pixels that are square on the ground, and near the origin. ``unit`` is the finest
    detail to keep, in pixels.
    """
    traced = shapely.polygons(shapely.get_rings(trace))
    # Even the smallest array or hole spans a few details.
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
        # One awkward hole need not cost a large array its straight edges.
        fitted = np.array(holes, dtype=object)
        awkward = ~shapely.contains_properly(shell, fitted)
        awkward[overlapping(fitted)] = True
        fitted[awkward] = shapely.simplify(traced[1:][awkward], 0.5)
        shell = Polygon(shell.exterior, shapely.get_exterior_ring(fitted).tolist())
    return with_area_of(trace, shell)


def _untangled(corners: Points) -> Polygon | None:
    """The ring's polygon, without the loops that short edges can make where they cross."""
    if len(corners) < 3:
        return None
    polygon = Polygon(np.c_[corners.real, corners.imag])
    if polygon.is_valid:
        return polygon
    parts = shapely.get_parts(shapely.make_valid(polygon, method="structure", keep_collapsed=False))
    largest = max(parts, key=shapely.area, default=Polygon())
    return Polygon(largest.exterior) if largest.area > 0.98 * shapely.area(parts).sum() else None


def overlapping(polygons: NDArray[np.object_]) -> NDArray[np.intp]:
    one, other = shapely.STRtree(polygons).query(polygons, predicate="intersects")
    return np.unique(one[one != other])


def with_area_of(trace: Polygon, polygon: Polygon) -> Polygon | None:
    """``polygon``, its edges moved until its area is nearly the trace's. None unless that is a close copy.

    Sharp corners add area. A little of that is what blur took; the rest would inflate the capacity.
    """
    allowed = _MAX_AREA_CHANGE * trace.area + 0.5
    for _ in range(4):
        if not (isinstance(polygon, Polygon) and polygon.is_valid and polygon.area):
            break
        if abs(change := polygon.area - trace.area) <= allowed:
            common = polygon.intersection(trace).area
            is_close = common > _MIN_IOU * (polygon.area + trace.area - common)
            return polygon if is_close and len(polygon.interiors) == len(trace.interiors) else None
        offset = (math.copysign(0.95 * allowed, change) - change) / polygon.length
        polygon = polygon.buffer(offset, join_style="mitre")
    return None
