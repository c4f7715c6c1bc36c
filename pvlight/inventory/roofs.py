"""Each array's tilt and facing: from a surface model where it shows them, and otherwise assumed."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy
import shapely
from numpy.typing import NDArray
from pandas import DataFrame, Series

from pvlight.geo.surface import Heights, SurfaceModel
from pvlight.geo.vectors import Polygons
from pvlight.inventory.arrays import ROOF_FIELDS
from pvlight.inventory.planes import FEW_PIXELS, POOR_FIT, Face, fit_faces
from pvlight.inventory.summary import Findings

FLAT = "flat"

# On a flatter roof the modules stand on racks, whose tilt the roof does not show.
_FLAT_DEG = 5
# Within this distance of an array, a surface model nearly always shows a wall: a step this high in a metre.
_SURROUNDINGS_M, _WALL_M = 15, 1.5
_SAMPLED_ARRAYS = 40
# Heights in feet that are taken as metres make a roof of 25° steeper than this.
_UNUSUAL_DEG = 55


@dataclass(frozen=True, slots=True)
class Roof:
    """What one array lies on.

    Attributes:
        faces: Its faces, the largest first. One without an azimuth has the assumed tilt.
        tilt_deg: The one tilt that gives the array the area of all its faces.
        azimuth_deg: Where its largest pitched face looks, or NaN if it has none.
        why_assumed: ``FLAT``, ``FEW_PIXELS`` or ``POOR_FIT``, if it has no pitched face.
    """

    faces: list[Face]
    tilt_deg: float
    azimuth_deg: float = math.nan
    pitched_faces: int = 0
    why_assumed: str | None = None


Roofs = NDArray[np.object_]
"""A `Roof` for each array."""


def fit_roofs(outlines: Polygons, surface: SurfaceModel | None, assumed_deg: float) -> Roofs:
    roofs = np.full(len(outlines), _assumed_roof(assumed_deg, FEW_PIXELS))
    if surface:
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
    faces = [face if face in pitched else Face(face.share, assumed_deg, math.nan) for face in fitted]
    tilt_deg = math.degrees(math.acos(min(1, 1 / sum(map(_sloping_share, faces)))))
    return Roof(faces, round(tilt_deg, 2), round(pitched[0].azimuth_deg, 2) % 360, len(pitched))


def _assumed_roof(tilt_deg: float, why: str) -> Roof:
    return Roof([Face(1, tilt_deg, math.nan)], tilt_deg, why_assumed=why)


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


def face_table(roofs: Roofs, kwp: Series) -> DataFrame:
    """Return a row for each face: the position of its ``array``, its tilt, its azimuth and its ``kwp``."""
    rows = [
        (number, _sloping_share(face), face.tilt_deg, face.azimuth_deg)
        for number, roof in enumerate(roofs)
        for face in roof.faces
    ]
    faces = DataFrame(rows, columns=["array", "area", "tilt_deg", "azimuth_deg"], dtype=float)
    faces["array"] = faces["array"].astype(int)
    shares = faces["area"] / faces.groupby("array")["area"].transform("sum")
    return faces.assign(kwp=shares * kwp.to_numpy()[faces["array"]])


def roof_findings(roofs: Roofs, kwp: Series) -> Findings:
    faces, reasons = face_table(roofs, kwp), Counter(roof.why_assumed for roof in roofs)
    assumed, total = faces["kwp"][faces["azimuth_deg"].isna()].sum(), faces["kwp"].sum()
    return Findings(
        assumed_tilt_share=round(float(assumed / total), 4) if total else None,
        assumed_tilt_arrays={why: reasons[why] for why in (FLAT, FEW_PIXELS, POOR_FIT)},
    )


def surface_cautions(surface: SurfaceModel, outlines: Polygons, roofs: Roofs) -> Iterator[str]:
    """Yield the signs that the raster is not a surface model of these roofs."""
    if not len(outlines):
        return
    sample = outlines[np.unique(np.linspace(0, len(outlines) - 1, _SAMPLED_ARRAYS).astype(int))]
    # A point on the outline lies nearer to the roof's edge than the middle of a large array does.
    corners = shapely.get_point(shapely.get_exterior_ring(shapely.get_geometry(sample, 0)), 0)
    around = shapely.buffer(corners, _SURROUNDINGS_M / surface.grid.pixel_m2**0.5)
    surroundings = [heights for _, heights in surface.heights(around)]
    walls = [one for heights in surroundings if (one := _shows_a_wall(heights)) is not None]
    if walls and not any((heights.points[:, 2] % 1 > 0).any() for heights in surroundings):
        yield "The surface model's heights are whole metres, so pitched roofs look flat. Give finer ones."
    tilts = [roof.tilt_deg for roof in roofs if roof.pitched_faces]
    if tilts and (usual := np.median(tilts)) > _UNUSUAL_DEG:
        yield (
            f"The roofs' median tilt is {usual:.0f}°, which is unusually steep. If the heights are in feet, "
            "give --dsm-unit ft."
        )
    if walls and np.mean(walls) < 0.2:
        yield (
            "The surface model shows no buildings around the arrays. If it is a terrain model (DTM), the "
            "tilts are those of the ground: give the surface model (DSM) instead."
        )
    unknown = np.mean([roof.why_assumed in (FEW_PIXELS, POOR_FIT) for roof in roofs])
    if unknown > 0.5:
        yield (
            f"The surface model gives no plane for {unknown:.0%} of the arrays, so they take --tilt. It must "
            "cover them with pixels of 0.5 m or finer, show their roofs, and have the right unit of height."
        )


def _shows_a_wall(heights: Heights) -> bool | None:
    """Return whether neighbouring pixels differ by a wall's height, or None if there are too few to tell."""
    points = heights.points[~np.isnan(heights.points[:, 2])]
    if len(points) < 2:
        return None
    step_m = max(1, heights.spacing_m)
    tree = scipy.spatial.KDTree(points[:, :2])
    _, neighbours = tree.query([points[:, :2] + step for step in np.eye(2) * step_m])
    return bool(np.abs(points[neighbours, 2] - points[:, 2]).max() > _WALL_M * step_m)
