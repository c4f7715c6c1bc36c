"""Finding the roof planes in the heights under one array.

A plane is (a, b, c) in z = a × east + b × north + c. RANSAC finds the plane that most points lie on, then the
plane of most of the rest, and so on. Each is refined by least squares on its own points.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy
from numpy.typing import NDArray

from pvlight.geo.surface import Heights

Points: TypeAlias = NDArray[np.float64]
Plane: TypeAlias = NDArray[np.float64]

FEW_PIXELS, POOR_FIT = "few_pixels", "poor_fit"
_MIN_POINTS, _MAX_PLANES = 8, 10
# With half of the points on a plane, 96 random triples all miss it three times in a million.
_TRIPLES = np.random.default_rng(0).random((96, 3))
_SCORED_POINTS = 128
# RANSAC counts the points within this distance of a plane. It is about twice the noise of airborne lidar.
_NEAR_M = 0.12
# The refinement keeps the points within this many standard deviations, and takes at least the least
# noise. Points that scatter by more than the most noise are no roof, but a tree or a mixture.
_KEPT_DEVIATIONS, _LEAST_NOISE_M, _MOST_NOISE_M = 2.5, 0.02, 0.3
# A steeper plane is a wall.
_STEEPEST = math.tan(math.radians(75))
# The fit is poor if the faces hold less than this share of the points, or the tilt is less sure than this.
_MIN_EXPLAINED, _MAX_ERROR_DEG = 0.4, 3
# A further plane needs this share of the points.
_MIN_SHARE = 0.1
# A narrow strip is an outline that lies off its face, unless it has nearly as many points as the first plane.
_NARROW_M, _NEARLY_AS_MANY = 1.2, 0.75
# No outline lies off by the width of a wide plane. Any other must meet the first plane, as at a ridge, or be
# parallel to it, as on stepped terraces. Otherwise it is the ground, a dormer or a chimney.
_WIDE_M, _MAX_GAP_M, _PARALLEL_DEG = 3, 0.5, 10
# No array lies on two faces that are this far above each other.
_FAR_M = 15


class Face(NamedTuple):
    """The ``share`` of an array, seen from above, that lies on one plane. The azimuth is where it faces."""

    share: float
    tilt_deg: float
    azimuth_deg: float
    is_assumed: bool = False


class _Fit(NamedTuple):
    plane: Plane
    members: NDArray[np.bool_]
    noise_m: float


def without_voids(points: Points, far_m: float) -> Points:
    """Return the points that have a height.

    A void that the file does not declare repeats one value, which lies over ``far_m`` from the others.
    """
    points = points[~np.isnan(points[:, 2])]
    if not len(points) or np.ptp(points[:, 2]) <= far_m:
        return points
    values, counts = np.unique(points[:, 2], return_counts=True)
    commonest = values[counts.argmax()]
    others = points[points[:, 2] != commonest]
    return others if abs(np.median(others[:, 2]) - commonest) > far_m else points


def roof_points(heights: Heights) -> Points:
    """Return the points under an array that may lie on its roof. No roof is at a height of exactly 0."""
    return without_voids(heights.points[heights.points[:, 2] != 0], _FAR_M)


def fit_faces(heights: Heights) -> list[Face] | str:
    """Return the faces, the largest first, or else ``FEW_PIXELS`` or ``POOR_FIT``."""
    points = roof_points(heights)
    if len(points) < _MIN_POINTS:
        return FEW_PIXELS
    design, up = np.column_stack([points[:, :2], np.ones(len(points))]), points[:, 2]
    fits: list[_Fit] = []
    is_left = np.ones(len(points), bool)
    while len(fits) < _MAX_PLANES and is_left.sum() >= max(_MIN_POINTS, _MIN_SHARE * len(points)):
        if (plane := _ransac(design[is_left], up[is_left])) is None:
            break
        if not (fit := _refined(plane, design, up, is_left)):
            break
        fits.append(fit)
        is_left &= ~fit.members
    if len(fits) > 1:
        # Near a ridge, the first plane took the points of the second too.
        nearest = np.abs(design @ np.array([fit.plane for fit in fits]).T - up[:, None]).argmin(axis=1)
        fits = [one for i, fit in enumerate(fits) if (one := _refined(fit.plane, design, up, nearest == i))]
        fits.sort(key=lambda fit: -fit.members.sum())
    if not fits or not _error_deg(fits[0], points) <= _MAX_ERROR_DEG:
        return POOR_FIT
    faces = [fits[0], *(fit for fit in fits[1:] if _is_face(fit, fits[0], points, heights.spacing_m))]
    if sum(fit.members.sum() for fit in faces) < _MIN_EXPLAINED * len(points):
        return POOR_FIT
    shares = _shares(faces, points, heights.points) if len(faces) > 1 else [1.0]
    return sorted((_face(share, fit.plane) for share, fit in zip(shares, faces, strict=True)), reverse=True)


def _ransac(design: NDArray[np.float64], up: NDArray[np.float64]) -> Plane | None:
    """Return the plane through three points that the others lie nearest to. The same points give the same."""
    points = np.column_stack([design[:, :2], up])
    first, second, third = points[(_TRIPLES * len(points)).astype(int).T]
    normals = np.cross(second - first, third - first)
    is_roof = np.hypot(normals[:, 0], normals[:, 1]) < _STEEPEST * np.abs(normals[:, 2]) - 1e-6
    if not is_roof.any():
        return None
    slopes, through = -normals[is_roof, :2] / normals[is_roof, 2:], first[is_roof]
    planes = np.column_stack([slopes, through[:, 2] - (slopes * through[:, :2]).sum(axis=1)])
    count = min(len(up), _SCORED_POINTS)
    scored = np.arange(count) * len(up) // count
    distances = (planes @ design[scored].T - up[scored]) / np.hypot(1, np.hypot(*slopes.T))[:, None]
    return planes[np.minimum(distances**2, _NEAR_M**2).sum(axis=1).argmin()]


def _refined(plane: Plane, design: NDArray, up: NDArray, allowed: NDArray[np.bool_]) -> _Fit | None:
    """Refit the plane to those ``allowed`` points that are near it, as the noise around it shows."""
    reach = 2 * _NEAR_M * math.hypot(1, *plane[:2])
    members = np.zeros(len(up), bool)
    for _ in range(3):
        distances = np.abs(design @ plane - up)
        if len(near := distances[allowed & (distances < reach)]) < _MIN_POINTS:
            return None
        # For normal errors, this multiple of the median distance is their standard deviation.
        if (noise := max(1.4826 * np.sort(near)[len(near) // 2], _LEAST_NOISE_M)) > _MOST_NOISE_M:
            return None
        earlier, members = members, allowed & (distances < _KEPT_DEVIATIONS * noise)
        if np.array_equal(earlier, members):
            break
        plane = np.linalg.lstsq(design[members], up[members])[0]
        # The next estimate of the noise also sees the points just outside.
        reach = 1.5 * _KEPT_DEVIATIONS * noise
    is_roof = members.sum() >= _MIN_POINTS and math.hypot(*plane[:2]) < _STEEPEST
    return _Fit(plane, members, noise) if is_roof else None


def _narrowest_spread_m(points: Points) -> float:
    """Return the standard deviation of the points' positions, across their longest extent."""
    offsets = points[:, :2] - points[:, :2].sum(axis=0) / len(points)
    (xx, xy), (_, yy) = (offsets.T @ offsets / len(points)).tolist()
    smaller_eigenvalue = (xx + yy) / 2 - math.hypot((xx - yy) / 2, xy)
    return math.sqrt(max(smaller_eigenvalue, 1e-12))


def _error_deg(fit: _Fit, points: Points) -> float:
    """Return the standard error of the plane's tilt, in the direction in which it is least sure."""
    of_slope = fit.noise_m / (_narrowest_spread_m(points[fit.members]) * math.sqrt(fit.members.sum()))
    return math.degrees(of_slope / (1 + fit.plane[:2] @ fit.plane[:2]))


def _is_face(fit: _Fit, main: _Fit, points: Points, spacing_m: float) -> bool:
    own = points[fit.members]
    width = math.sqrt(12 * _narrowest_spread_m(own) ** 2 + spacing_m**2)
    if len(own) < _MIN_SHARE * len(points) or _error_deg(fit, points) > _MAX_ERROR_DEG:
        return False
    if width < _NARROW_M and len(own) < _NEARLY_AS_MANY * main.members.sum():
        return False
    if width >= _WIDE_M:
        main_up = points[main.members, 2]
        return bool(max(main_up.min() - own[:, 2].max(), own[:, 2].min() - main_up.max()) < _FAR_M)
    normals = [np.append(one.plane[:2], -1) / math.hypot(1, *one.plane[:2]) for one in (fit, main)]
    if normals[0] @ normals[1] > math.cos(math.radians(_PARALLEL_DEG)):
        return True
    # The planes meet if they have the same height where their points come closest.
    distances, nearest = scipy.spatial.KDTree(points[main.members, :2]).query(own[:, :2])
    is_border = distances < distances.min() + spacing_m / 2
    border = (own[is_border, :2] + points[main.members, :2][nearest[is_border]]) / 2
    difference = fit.plane - main.plane
    gap = np.median(np.abs(border @ difference[:2] + difference[2]))
    return bool(gap < _MAX_GAP_M + math.hypot(*difference[:2]) * spacing_m / 2)


def _shares(faces: list[_Fit], points: Points, pixels: Points) -> list[float]:
    """Give every pixel, also under a chimney or with nodata, to the face of the nearest point."""
    owners = np.concatenate([np.full(fit.members.sum(), number) for number, fit in enumerate(faces)])
    tree = scipy.spatial.KDTree(np.concatenate([points[fit.members, :2] for fit in faces]))
    _, nearest = tree.query(pixels[:, :2])
    return (np.bincount(owners[nearest], minlength=len(faces)) / len(pixels)).tolist()


def _face(share: float, plane: Plane) -> Face:
    east, north = plane[:2]
    tilt, azimuth = math.atan(math.hypot(east, north)), math.atan2(-east, -north)
    return Face(share, math.degrees(tilt), math.degrees(azimuth) % 360)
