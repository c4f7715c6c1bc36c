"""The last step of mapping: from outlines to a PVMap with its totals."""

import io
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import Series
from shapely import Geometry

from pvlight import formats
from pvlight.capacity.array_fit import ArrayCalibration
from pvlight.capacity.expectation import Expectation
from pvlight.errors import warn_each
from pvlight.geo.exports import rounded
from pvlight.geo.georeference import CRS, Georeference
from pvlight.geo.windows import Window
from pvlight.inventory.measuring import Assumptions, measure_outlines
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.zones import Zones
from pvlight.reports.overlay import overlay
from pvlight.reports.totals import OUTSIDE_THE_INTERVAL, caption

EXISTENCE = "existence_probability"


@dataclass(frozen=True)
class Survey:
    """Where arrays were searched for, in the pixels of ``grid``, and how far what was found can be trusted.

    Attributes:
        window, picture: The part of the grid that the overlay shows, and its imagery as RGBA.
        mapped: The readable sheets, as far as they lie in the area of interest.
        searched: The number of valid pixels in that area.
        provenance: The fields of the summary that say how the arrays were found.
    """

    grid: Georeference
    window: Window
    picture: NDArray[np.uint8]
    mapped: Geometry
    searched: float
    calibration: ArrayCalibration
    provenance: Mapping[str, Any]


def assemble_map(
    found: GeoDataFrame,
    survey: Survey,
    assumptions: Assumptions,
    min_existence: float | None,
    zones: Zones | None,
    crs: CRS,
) -> PVMap:
    """Measure, filter and total the arrays that were ``found``, whose outlines are in the survey's pixels."""
    grid, outlines = survey.grid, found.geometry.to_numpy()
    table = measure_outlines(outlines, grid, assumptions).join(found.drop(columns="geometry"))
    if zones:
        table["zone"] = Series(zones.of(outlines), dtype="str")
    kept = table["area_m2"] >= assumptions.min_area_m2
    if min_existence:
        kept &= table[EXISTENCE] >= min_existence
    areas, existence = table["area_m2"].to_numpy() / grid.pixel_m2, table[EXISTENCE].to_numpy()
    kwp_per_pixel = assumptions.kwp_per_m2 * grid.pixel_m2
    expectation = Expectation(survey.calibration, areas, existence, survey.searched, kwp_per_pixel)
    by_zone = zones.totals(table, kept, expectation, survey.mapped) if zones else None

    table, outlines = table[kept].reset_index(drop=True), outlines[kept]
    table.insert(0, "id", np.arange(len(table)) + 1)
    kwp_expected, kwp_interval = expectation.kwp()
    nothing_mapped = "no pixel was mapped" if kwp_expected is None else None
    summary = {
        "arrays": len(table),
        "area_m2": round(float(table["area_m2"].sum()), 3),
        "modules": int(table["modules"].sum()),
        "kwp": round(float(table["kwp"].sum()), 6),
        "kwp_expected": kwp_expected,
        "kwp_interval": kwp_interval,
        "no_existence_because": survey.calibration.no_existence_because,
        "no_interval_because": survey.calibration.no_interval_because or nothing_mapped,
        "min_existence": min_existence,
        "assumptions": {name: float(value) for name, value in asdict(assumptions).items()},
        "note": OUTSIDE_THE_INTERVAL,
        "crs": crs.to_string(),
        "placed": grid.placed,
        **survey.provenance,
    }
    summary["warnings"] = [*summary["warnings"], *warn_each(expectation.cautions())]

    (rows, columns), png = survey.window, io.BytesIO()
    bounds = columns.start, rows.start, columns.stop, rows.stop
    shades = table[EXISTENCE].to_numpy() if survey.calibration.existence else None
    picture = overlay(survey.picture, bounds, outlines, shades, grid.upright_step(), caption(summary))
    picture.save(png, "png", compress_level=3)
    arrays = GeoDataFrame(table, geometry=rounded(grid.project(outlines, crs), crs), crs=crs)
    return PVMap(arrays, by_zone, formats.MAP_SUMMARY.stamp(summary), png.getvalue())
