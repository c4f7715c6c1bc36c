"""Each array's tilt and facing: from a surface model where it shows them, and otherwise assumed."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
import scipy
import shapely
from numpy.typing import ArrayLike, NDArray
from pandas import DataFrame, Series

from pvlight.errors import InputError, warn
from pvlight.geo.surface import UNITS, Heights, SurfaceModel
from pvlight.geo.vectors import Polygons
from pvlight.inventory.arrays import ROOF_FIELDS
from pvlight.inventory.planes import FEW_PIXELS, POOR_FIT, Face, fit_faces, roof_points, without_voids
from pvlight.inventory.summary import Findings

FLAT = "flat"

# On a flatter roof the modules stand on racks, whose tilt the roof does not show.
_FLAT_DEG = 5
# Within the first distance of an array, a surface model nearly always shows a wall. On a hall it takes the
# second. A wall is a step this high in a metre.
_SURROUNDINGS_M, _HALL_M, _WALL_M = 15, 60, 1.5
# A model that shows a wall near less than this share of the sampled arrays has no buildings.
_SAMPLED_ARRAYS, _MIN_WALLED = 60, 0.2
# The ground around a house is this percentile of the heights. A value that is this far off is a void.
_GROUND_PERCENTILE, _VOID_M = 20, 80
# A usual roof's height above the ground and its slope, each with the spread of its logarithm. The height is
# that of a house of two storeys. The slope is the median of the 17,365 plants in the French register BDAPPV.
_USUAL_HEIGHT_M, _HEIGHT_SPREAD = 7, 0.4
_USUAL_SLOPE, _SLOPE_SPREAD = math.tan(math.radians(30)), 0.5
# Few pitched roofs are higher than this, whatever their slope.
_MAX_HEIGHT_M = 25


@dataclass(frozen=True, slots=True)
class Roof:
    """What one array lies on.

    Attributes:
        faces: Its faces, the largest first. The azimuth of one whose facing is unknown is NaN.
        pitched_faces: How many of them the surface model shows.
        why_assumed: ``FLAT``, ``FEW_PIXELS`` or ``POOR_FIT``, if it shows none.
    """

    faces: list[Face]
    pitched_faces: int = 0
    why_assumed: str | None = None

    @property
    def tilt_deg(self) -> float:
        """The one tilt that gives the array the area of all its faces."""
        if len(self.faces) == 1 and self.faces[0].is_assumed:
            return self.faces[0].tilt_deg
        return round(_tilt_of(sum(map(_sloping_share, self.faces))), 2)

    @property
    def azimuth_deg(self) -> float:
        """Where its largest pitched face looks, or NaN if it has none."""
        known = [face.azimuth_deg for face in self.faces if not math.isnan(face.azimuth_deg)]
        return round(known[0], 2) % 360 if known else math.nan


Roofs = NDArray[np.object_]
"""A `Roof` for each array."""


def fit_roofs(
    outlines: Polygons, surface: SurfaceModel | None, assumed_deg: float, whole_map: Polygons | None = None
) -> Roofs:
    """Return the roof under each outline, and refuse heights that cannot be those of roofs.

    Args:
        whole_map: If the outlines are only a few of a map's, all of those. The heights are judged by them.
    """
    roofs = np.full(len(outlines), _assumed_roof(assumed_deg, FEW_PIXELS))
    if surface and len(outlines) and _shows_roofs(surface, outlines if whole_map is None else whole_map):
        for number, heights in surface.heights(outlines):
            roofs[number] = _fit_roof(heights, assumed_deg)
    return roofs


def _fit_roof(heights: Heights, assumed_deg: float) -> Roof:
    fitted = fit_faces(heights)
    if isinstance(fitted, str):
        return _assumed_roof(assumed_deg, fitted)
    pitched = [face for face in fitted if face.tilt_deg >= _FLAT_DEG]
    if not pitched:
        return _assumed_roof(assumed_deg, FLAT)
    faces = [face if face in pitched else _assumed_face(face.share, assumed_deg) for face in fitted]
    return Roof(faces, len(pitched))


def _assumed_face(share: float, tilt_deg: float) -> Face:
    return Face(share, tilt_deg, math.nan, is_assumed=True)


def _assumed_roof(tilt_deg: float, why: str) -> Roof:
    return Roof([_assumed_face(1, tilt_deg)], why_assumed=why)


def usual_roof(roofs: Roofs, areas_m2: NDArray[np.float64], assumed_deg: float) -> Roof:
    """Return a roof of unknown facing that holds as many modules in a square metre as these do on average."""
    measured = [
        (area * face.share, area * _sloping_share(face))
        for roof, area in zip(roofs, areas_m2, strict=True)
        for face in roof.faces
        if not face.is_assumed
    ]
    if not measured:
        return _assumed_roof(assumed_deg, FEW_PIXELS)
    level_m2, sloping_m2 = np.sum(measured, axis=0).tolist()
    share = min(1, level_m2 / float(np.sum(areas_m2)))
    faces = [Face(share, _tilt_of(sloping_m2 / level_m2), math.nan), _assumed_face(1 - share, assumed_deg)]
    return Roof(faces, why_assumed=FEW_PIXELS)


def roofs_to_dict(roofs: Roofs) -> dict[str, NDArray]:
    faces = [face for roof in roofs for face in roof.faces]
    return {
        "faces": np.array(faces, float).reshape(-1, len(Face._fields)),
        "face_counts": np.array([len(roof.faces) for roof in roofs], int),
        "pitched_faces": np.array([roof.pitched_faces for roof in roofs], int),
        "why_assumed": np.array([roof.why_assumed or "" for roof in roofs], str),
    }


def roofs_from_dict(stored: Mapping[str, NDArray], assumed_deg: float) -> Roofs:
    """Return stored roofs. The faces whose tilt was assumed now take ``assumed_deg``."""
    faces = (
        _assumed_face(share, assumed_deg) if is_assumed else Face(share, tilt_deg, azimuth_deg)
        for share, tilt_deg, azimuth_deg, is_assumed in stored["faces"].tolist()
    )
    columns = (stored[name].tolist() for name in ("face_counts", "pitched_faces", "why_assumed"))
    rows = zip(*columns, strict=True)
    roofs = [Roof(list(islice(faces, count)), pitched, why or None) for count, pitched, why in rows]
    return np.array(roofs, object)


def roofs_from_fields(table: DataFrame, assumed_deg: float) -> Roofs:
    """Return the roofs that the ``ROOF_FIELDS`` of arrays describe. Those tell of one face only."""
    roofs = np.full(len(table), _assumed_roof(assumed_deg, FEW_PIXELS))
    if ROOF_FIELDS.keys() <= set(table):
        for number, row in enumerate(table[list(ROOF_FIELDS)].to_dict("records")):
            if row["tilt_source"] == "dsm":
                roofs[number] = Roof([Face(1, row["tilt_deg"], row["azimuth_deg"])], row["roof_faces"])
    return roofs


def _tilt_of(sloping_share: float) -> float:
    return math.degrees(math.acos(min(1, 1 / sloping_share)))


def _sloping_share(face: Face) -> float:
    return face.share / math.cos(math.radians(face.tilt_deg))


def tilts_of(roofs: Roofs) -> NDArray[np.float64]:
    return np.array([roof.tilt_deg for roof in roofs], float)


def roof_fields(roofs: Roofs) -> DataFrame:
    rows = [
        (roof.tilt_deg, roof.azimuth_deg, "assumed" if roof.why_assumed else "dsm", roof.pitched_faces)
        for roof in roofs
    ]
    return DataFrame(rows, columns=list(ROOF_FIELDS)).astype(ROOF_FIELDS)


def face_table(roofs: Roofs, kwp: ArrayLike) -> DataFrame:
    """Return a row for each face: the position of its ``array``, its tilt, its azimuth and its ``kwp``."""
    rows = [
        (number, _sloping_share(face), face.tilt_deg, face.azimuth_deg)
        for number, roof in enumerate(roofs)
        for face in roof.faces
    ]
    faces = DataFrame(rows, columns=["array", "area", "tilt_deg", "azimuth_deg"], dtype=float)
    faces["array"] = faces["array"].astype(int)
    shares = faces["area"] / faces.groupby("array")["area"].transform("sum")
    return faces.assign(kwp=shares * np.asarray(kwp)[faces["array"]])


def roof_findings(roofs: Roofs, kwp: Series) -> Findings:
    faces, reasons = face_table(roofs, kwp), Counter(roof.why_assumed for roof in roofs)
    assumed, total = faces["kwp"][faces["azimuth_deg"].isna()].sum(), faces["kwp"].sum()
    return Findings(
        assumed_tilt_share=round(float(assumed / total), 4) if total else None,
        assumed_tilt_arrays={why: reasons[why] for why in (FLAT, FEW_PIXELS, POOR_FIT)},
    )


def _shows_roofs(surface: SurfaceModel, outlines: Polygons) -> bool:
    """Return whether a sample of the arrays has buildings around it, and refuse impossible heights."""
    sample = outlines[:: max(1, math.ceil(len(outlines) / _SAMPLED_ARRAYS))]
    near = _surroundings(surface, sample, _SURROUNDINGS_M)
    _check_fine_enough(near)
    if not _shows_buildings(near) and not _shows_buildings(_surroundings(surface, sample, _HALL_M)):
        warn(
            "The surface model shows no buildings around the arrays, so they all take --tilt. If it is a "
            "terrain model (DTM), give the surface model (DSM) instead."
        )
        return False
    under = dict(surface.heights(sample))
    roofs = {number: _fit_roof(heights, 0) for number, heights in under.items()}
    if surface.is_unit_assumed:
        _check_metres(roofs, under, near)
    with_plane = sum(roof.why_assumed in (None, FLAT) for roof in roofs.values())
    if with_plane < len(sample) / 2:
        warn(
            f"The surface model gives no plane for {1 - with_plane / len(sample):.0%} of the sampled arrays, "
            "so they take --tilt. It must cover them with pixels of 0.5 m or finer, show their roofs, and "
            "have the right unit of height."
        )
    return True


def _surroundings(surface: SurfaceModel, outlines: Polygons, radius_m: float) -> dict[int, Heights]:
    """Return the heights around each outline that has some, by its number."""
    # A point on the outline lies nearer to the roof's edge than the middle of a large array does.
    corners = shapely.get_point(shapely.get_exterior_ring(shapely.get_geometry(outlines, 0)), 0)
    circles = shapely.buffer(corners, radius_m / surface.grid.pixel_m2**0.5)
    return {
        number: Heights(points, heights.spacing_m)
        for number, heights in surface.heights(circles)
        if len(points := without_voids(heights.points, _VOID_M)) > 1
    }


def _shows_buildings(surroundings: Mapping[int, Heights]) -> bool:
    """Return whether enough of the places have a wall. A model that covers none of them has no fault."""
    return sum(map(_shows_a_wall, surroundings.values())) >= _MIN_WALLED * len(surroundings)


def _shows_a_wall(heights: Heights) -> bool:
    points, step_m = heights.points, max(1, heights.spacing_m)
    tree = scipy.spatial.KDTree(points[:, :2])
    _, neighbours = tree.query([points[:, :2] + step for step in np.eye(2) * step_m])
    return bool(np.abs(points[neighbours, 2] - points[:, 2]).max() > _WALL_M * step_m)


def _check_fine_enough(surroundings: Mapping[int, Heights]) -> None:
    """Refuse heights that rise in steps of whole metres. Level roofs alone show no such steps."""
    levels = [np.unique(heights.points[:, 2]) for heights in surroundings.values()]
    if all((one % 1 == 0).all() for one in levels) and any(1 in np.diff(one) for one in levels):
        raise InputError(
            "The surface model's heights are whole metres, too coarse for tilts. Give finer ones, or "
            "--dsm-unit if they are in another unit."
        )


def _check_metres(
    roofs: Mapping[int, Roof], under: Mapping[int, Heights], near: Mapping[int, Heights]
) -> None:
    """Refuse heights whose roofs are more like usual ones if they are read as feet."""
    # A flat roof is flat in any unit.
    above_ground = [
        np.median(roof_points(under[number])[:, 2]) - _ground_level(near[number])
        for number, roof in roofs.items()
        if roof.why_assumed not in (FLAT, FEW_PIXELS) and number in near
    ]
    if not above_ground:
        return
    # The middle of a hall shows no ground, and then only the slope can tell.
    height_m = max(float(np.median(above_ground)), _USUAL_HEIGHT_M)
    tilts = [roof.tilt_deg for roof in roofs.values() if roof.pitched_faces]
    slope = math.tan(math.radians(np.median(tilts))) if tilts else _USUAL_SLOPE
    foot = UNITS["ft"]
    if height_m > _MAX_HEIGHT_M or _oddness(height_m * foot, slope * foot) < _oddness(height_m, slope):
        steep = f" and {np.median(tilts):.0f}° steep" if tilts else ""
        raise InputError(
            "The surface model states no unit, and in metres its roofs would be "
            f"{np.median(above_ground):.0f} m high{steep}. Give --dsm-unit ft if the heights are in feet, or "
            "--dsm-unit m if the roofs are really so."
        )


def _ground_level(around: Heights) -> float:
    up = around.points[:, 2]
    # In a model of heights above the ground, most of them are 0. In any other, 0 is a void.
    return float(np.percentile(up if np.mean(up == 0) > 0.5 else up[up != 0], _GROUND_PERCENTILE))


def _oddness(height_m: float, slope: float) -> float:
    """Return how far a roof is from the usual one, in standard deviations."""
    return math.hypot(
        math.log(height_m / _USUAL_HEIGHT_M) / _HEIGHT_SPREAD, math.log(slope / _USUAL_SLOPE) / _SLOPE_SPREAD
    )
