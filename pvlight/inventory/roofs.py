"""Each array's tilt and facing: from a surface model where it shows them, and otherwise assumed."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy
import shapely
from geopandas import GeoDataFrame
from pandas import DataFrame

from pvlight.geo.surface import Heights, SurfaceModel
from pvlight.geo.vectors import Polygons
from pvlight.inventory.planes import FEW_PIXELS, POOR_FIT, Face, fit_faces

FLAT = "flat"
FACES, WHY_ASSUMED = "_faces", "_why_assumed"
"""These columns travel with the arrays until the map is finished. A face without an azimuth is assumed."""

# On a flatter roof the modules stand on racks, whose tilt the roof does not show.
_FLAT_DEG = 5
# Within this distance of an array, a surface model nearly always shows a wall: a step this high in a metre.
_SURROUNDINGS_M, _WALL_M = 15, 1.5
_SAMPLED_ARRAYS = 40
# Heights in feet that are taken as metres make a roof of 25° steeper than this.
_UNUSUAL_DEG = 55


def roof_fields(outlines: Polygons, surface: SurfaceModel | None, assumed_deg: float) -> DataFrame:
    """Return the tilt, the azimuth and their source for each outline, and the faces behind them."""
    found: list[list[Face] | str] = [FEW_PIXELS] * len(outlines)
    for number, heights in surface.heights(outlines) if surface else ():
        found[number] = fit_faces(heights)
    columns = ["tilt_deg", "azimuth_deg", "tilt_source", "roof_faces", FACES, WHY_ASSUMED]
    table = DataFrame([_row(one, assumed_deg) for one in found], columns=columns)
    return table.astype(
        {"tilt_deg": float, "azimuth_deg": float, "tilt_source": "str", "roof_faces": "int64"}
    )


def _row(found: list[Face] | str, assumed_deg: float) -> tuple[Any, ...]:
    if isinstance(found, str):
        return assumed_deg, math.nan, "assumed", 0, [Face(1, assumed_deg, math.nan)], found
    faces = [one if one.tilt_deg >= _FLAT_DEG else Face(one.share, assumed_deg, math.nan) for one in found]
    if not (pitched := [one for one in faces if not math.isnan(one.azimuth_deg)]):
        return _row(FLAT, assumed_deg)
    # This is the one tilt that gives the array the area of all its faces.
    tilt = math.degrees(math.acos(min(1, 1 / sum(map(_sloping_share, faces)))))
    return round(tilt, 2), round(pitched[0].azimuth_deg, 2) % 360, "dsm", len(pitched), faces, None


def _sloping_share(face: Face) -> float:
    return face.share / math.cos(math.radians(face.tilt_deg))


def face_table(arrays: DataFrame) -> DataFrame:
    """Return a row for each face: the position of its ``array``, its tilt, its azimuth and its ``kwp``."""
    rows = [(i, _sloping_share(face), *face[1:]) for i, own in enumerate(arrays[FACES]) for face in own]
    faces = DataFrame(rows, columns=["array", "area", "tilt_deg", "azimuth_deg"], dtype=float).astype(
        {"array": int}
    )
    shares = faces["area"] / faces.groupby("array")["area"].transform("sum")
    return faces.assign(kwp=shares * arrays["kwp"].to_numpy()[faces["array"]])


def roof_summary(arrays: DataFrame) -> dict[str, Any]:
    faces, reasons = face_table(arrays), arrays[WHY_ASSUMED].value_counts()
    assumed, total = faces["kwp"][faces["azimuth_deg"].isna()].sum(), faces["kwp"].sum()
    return {
        "assumed_tilt_share": round(float(assumed / total), 4) if total else None,
        "assumed_tilt_arrays": {why: int(reasons.get(why, 0)) for why in (FLAT, FEW_PIXELS, POOR_FIT)},
    }


def surface_cautions(surface: SurfaceModel, arrays: GeoDataFrame) -> Iterator[str]:
    """Yield the signs that the raster is not a surface model of these roofs."""
    if not len(outlines := arrays.geometry.to_numpy()):
        return
    sample = outlines[np.unique(np.linspace(0, len(outlines) - 1, _SAMPLED_ARRAYS).astype(int))]
    # A point on the outline lies nearer to the roof's edge than the middle of a large array does.
    corners = shapely.get_point(shapely.get_exterior_ring(shapely.get_geometry(sample, 0)), 0)
    around = shapely.buffer(corners, _SURROUNDINGS_M / surface.grid.pixel_m2**0.5)
    surroundings = [heights for _, heights in surface.heights(around)]
    walls = [one for heights in surroundings if (one := _shows_a_wall(heights)) is not None]
    if walls and not any((heights.points[:, 2] % 1 > 0).any() for heights in surroundings):
        yield "The surface model's heights are whole metres, so pitched roofs look flat. Give finer ones."
    if (usual := arrays["tilt_deg"][arrays["tilt_source"] == "dsm"].median()) > _UNUSUAL_DEG:
        yield (
            f"The roofs' median tilt is {usual:.0f}°, which is unusually steep. If the heights are in feet, "
            "give --dsm-unit ft."
        )
    if walls and np.mean(walls) < 0.2:
        yield (
            "The surface model shows no buildings around the arrays. If it is a terrain model (DTM), the "
            "tilts are those of the ground: give the surface model (DSM) instead."
        )
    if (unknown := arrays[WHY_ASSUMED].isin([FEW_PIXELS, POOR_FIT]).mean()) > 0.5:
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
