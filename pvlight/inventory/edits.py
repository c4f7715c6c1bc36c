"""Whether a map's arrays are still those that were measured.

A GIS that saves a file may sort its rows, turn its rings, round its coordinates, convert them or add fields.
None of that is an edit. Moving, reshaping, adding or deleting an array is, and so is changing a figure.
"""

from collections.abc import Iterable

import numpy as np
import scipy
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, to_numeric

from pvlight.geo.georeference import Georeference
from pvlight.geo.vector_files import as_text
from pvlight.inventory.summary import Summary

# Converting coordinates to another system and back moves them by up to a millimetre or two.
_SAME_M = 0.005
# Areas are stated to three decimals, and are those of outlines whose corners were rounded afterwards.
_SAME_M2, _SAME_SHARE = 0.01, 0.001


def marks_of(arrays: GeoDataFrame, grid: Georeference) -> NDArray[np.float64]:
    """Return the bounds, the centre and the root of the area of each array, in metres on ``grid``."""
    outlines = grid.to_pixels(arrays.geometry.to_numpy(), arrays.crs)
    centres = shapely.bounds(shapely.centroid(outlines))[:, :2]
    marks = np.column_stack([shapely.bounds(outlines), centres, np.sqrt(shapely.area(outlines))])
    return marks * grid.pixel_m2**0.5


def figures_of(arrays: DataFrame, names: Iterable[str]) -> DataFrame:
    """Return these fields as numbers, with NaN for one that is missing or text."""
    columns = DataFrame(arrays).reindex(columns=list(names))
    return DataFrame({name: to_numeric(one, errors="coerce").astype(float) for name, one in columns.items()})


def unedited_rows(
    arrays: GeoDataFrame, grid: Georeference, marks: NDArray[np.float64], fields: DataFrame
) -> NDArray[np.intp] | None:
    """Return the row of each array that had these ``marks`` and ``fields``, or None after an edit."""
    rows = _rows_with(marks, arrays, grid)
    if len(arrays) != len(marks) or (rows < 0).any():
        return None
    return None if _differing(arrays.iloc[rows], fields.select_dtypes("number")) else rows


def edited_fields(
    arrays: GeoDataFrame, grid: Georeference, marks: NDArray[np.float64], fields: DataFrame
) -> list[str]:
    """Return the ``fields`` that were changed in arrays whose outlines were not."""
    rows = _rows_with(marks, arrays, grid)
    return _differing(arrays.iloc[rows[rows >= 0]], fields[rows >= 0])


def _rows_with(marks: NDArray[np.float64], arrays: GeoDataFrame, grid: Georeference) -> NDArray[np.intp]:
    """Return the row of the array that has each of the ``marks``, or -1 if none has."""
    now = marks_of(arrays, grid)
    if now.shape == marks.shape and (np.abs(now - marks) <= _SAME_M).all():
        return np.arange(len(now))
    shaped = np.flatnonzero(np.isfinite(now).all(axis=1))
    _, nearest = scipy.spatial.KDTree(now[shaped]).query(marks, p=np.inf, distance_upper_bound=_SAME_M)
    return np.append(shaped, -1)[nearest]


def _differing(arrays: DataFrame, fields: DataFrame) -> list[str]:
    now, names = DataFrame(arrays).reindex(columns=fields.columns), []
    for name, before in fields.items():
        if before.dtype.kind in "iuf":
            is_same = np.isclose(figures_of(now, [name])[name], before, equal_nan=True)
        else:
            is_same = as_text(now[name]).fillna("").to_numpy() == before.fillna("").to_numpy()
        if not is_same.all():
            names.append(name)
    return names


def fit_their_summary(arrays: GeoDataFrame, grid: Georeference, summary: Summary) -> bool:
    """Return whether the arrays of a map without marks have the areas and the totals that it states."""
    stated = figures_of(arrays, ["area_m2", "modules", "kwp"])
    marks = marks_of(arrays, grid)
    if len(arrays) != summary["arrays"] or not np.isfinite(marks).all():
        return False
    steps = grid.ground_steps(marks[:, 4:6] / grid.pixel_m2**0.5)
    areas = marks[:, 6] ** 2 / grid.pixel_m2 * np.abs(np.linalg.det(steps))
    totals = [summary["area_m2"], summary["modules"], summary["kwp"]]
    has_its_areas = np.allclose(areas, stated["area_m2"], _SAME_SHARE, _SAME_M2)
    return has_its_areas and np.allclose(stated.sum(), totals, 0, _SAME_M2)
