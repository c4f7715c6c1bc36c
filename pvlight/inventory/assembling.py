"""The last step of every map: from outlines to a PVMap with its totals, its pictures and its report."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, Series
from PIL import Image

from pvlight import formats
from pvlight.capacity.array_fit import ArrayCalibration
from pvlight.capacity.expectation import Expectation
from pvlight.errors import warn_each
from pvlight.geo.clipping import Polygons
from pvlight.geo.exports import rounded
from pvlight.geo.georeference import CRS, Georeference
from pvlight.inventory.backdrop import Backdrop, Bounds, Patch
from pvlight.inventory.changes import Search
from pvlight.inventory.describing import Tables, describe
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.layers import Layers
from pvlight.inventory.measuring import EXISTENCE, Assumptions, measure_outlines
from pvlight.inventory.presenting import card_arrays, present
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.roofs import roof_fields
from pvlight.inventory.zones import Zones
from pvlight.reports.cards import card_bounds
from pvlight.reports.totals import OUTSIDE_THE_INTERVAL

_NO_MODEL = dict.fromkeys(
    ["aoi", "gsd", "outline", "threshold", "tta", "method", "temperature", "checkpoint_sha256"]
)


@dataclass(frozen=True)
class Survey:
    """Where arrays were searched for, in the pixels of ``grid``, and how far what was found can be trusted.

    Attributes:
        panels: A picture of each cluster of sheets.
        provenance: The fields of the summary that say how the arrays were found.
        frame, searched: The plots that were searched, and the number of their valid pixels.
        close_up: Reads the imagery in some bounds, if there is imagery.
        has_imagery: Says which of some outlines lie wholly in valid imagery that was searched.
    """

    grid: Georeference
    calibration: ArrayCalibration
    panels: list[Patch]
    provenance: Mapping[str, Any] = field(default_factory=dict)
    frame: SamplingFrame | None = None
    searched: float = 0
    close_up: Callable[[Bounds], Image.Image | None] = lambda bounds: None
    has_imagery: Callable[[Polygons], NDArray[np.bool_]] = lambda outlines: np.ones(len(outlines), bool)


def measure_arrays(
    found: GeoDataFrame, grid: Georeference, assumptions: Assumptions, zones: Zones | None, layers: Layers
) -> GeoDataFrame:
    """Give outlines in the pixels of ``grid`` their sizes, capacities and zones, before their own fields."""
    outlines = found.geometry.to_numpy()
    roofs = DataFrame(index=range(len(found)))
    if layers.surface or layers.weather:
        roofs = roof_fields(outlines, layers.surface, assumptions.tilt_deg)
    table = measure_outlines(outlines, grid, assumptions, roofs).set_axis(found.index)
    table = table.join(found.drop(columns=["geometry", *table], errors="ignore"))
    if zones:
        table["zone"] = Series(zones.of(outlines), found.index, dtype="str")
    return GeoDataFrame(table, geometry=outlines)


def assemble_map(
    found: GeoDataFrame,
    survey: Survey,
    assumptions: Assumptions,
    min_existence: float | None,
    zones: Zones | None,
    layers: Layers,
    crs: CRS,
) -> PVMap:
    """Measure, filter and total the arrays that were ``found``. Those without an ``id`` are numbered."""
    grid, frame = survey.grid, survey.frame
    measured = measure_arrays(found, grid, assumptions, zones, layers)
    kept = measured["area_m2"] >= assumptions.min_area_m2
    if min_existence:
        kept &= measured[EXISTENCE] >= min_existence
    arrays = measured[kept].reset_index(drop=True)
    arrays.insert(0, "id", arrays.pop("id") if "id" in arrays else np.arange(len(arrays)) + 1)

    areas, existence = measured["area_m2"].to_numpy() / grid.pixel_m2, measured[EXISTENCE].to_numpy()
    kwp_per_pixel = assumptions.kwp_per_m2 * grid.pixel_m2
    expectation = Expectation(
        survey.calibration,
        areas,
        existence,
        survey.searched,
        kwp_per_pixel,
        assumptions.tilt_factors(measured),
    )
    by_zone, whole = None, expectation.total
    if zones:
        mapped = frame.searched_area() if frame else None
        mapped_areas = zones.mapped_areas(mapped)
        shares = np.minimum(mapped_areas / mapped.area, 1) if mapped else np.zeros(len(mapped_areas))
        estimates = expectation.by_zone(
            zones.members(measured["zone"]), np.r_[shares, max(0, 1 - shares.sum())]
        )
        by_zone = zones.totals(arrays, mapped_areas, estimates)
    summary = {
        "kwp_expected": whole.expected,
        "kwp_interval": whole.interval,
        "interval_method": whole.interval and "calibration",
        "headline": "kwp_expected" if expectation.beats_outlines else "kwp",
        "sample": None,
        "no_existence_because": survey.calibration.no_existence_because,
        "no_interval_because": whole.no_interval_because,
        "min_existence": min_existence,
        "assumptions": {name: float(value) for name, value in asdict(assumptions).items()},
        "note": OUTSIDE_THE_INTERVAL,
        "complete": True,
        "unreadable": [],
        "crs": crs.to_string(),
        "placed": grid.placed,
        **_NO_MODEL,
        **survey.provenance,
        "warnings": [*survey.provenance.get("warnings", []), *warn_each(expectation.cautions())],
    }
    squares = (
        card_bounds(one, grid.pixel_m2**0.5) for own in card_arrays(arrays).values() for one in own.geometry
    )
    close_ups = [(square, picture) for square in squares if (picture := survey.close_up(square))]

    def is_searched(earlier: GeoDataFrame) -> NDArray[np.bool_]:
        """An array that was found again and then filtered out, or that is too small to keep, is not gone."""
        result = earlier["area_m2"].to_numpy() >= assumptions.min_area_m2
        result[earlier.sindex.query(measured.geometry[~kept], "intersects")[1]] = False
        result[result] = survey.has_imagery(earlier.geometry.to_numpy()[result])
        return result

    describe(
        tables := Tables(arrays, by_zone, summary),
        layers,
        zones,
        Search(frame and frame.footprint, is_searched),
    )
    return finish_map(tables, grid, Backdrop(survey.panels, close_ups), frame, layers)


def finish_map(
    tables: Tables, grid: Georeference, backdrop: Backdrop, frame: SamplingFrame | None, layers: Layers
) -> PVMap:
    """Add the sums of the arrays to the summary, draw them, and convert them from the pixels of ``grid``."""
    arrays, zones, summary = tables.arrays, tables.zones, tables.summary
    sums = {
        "arrays": len(arrays),
        "area_m2": round(float(arrays["area_m2"].sum()), 3),
        "modules": int(arrays["modules"].sum()),
        "kwp": round(float(arrays["kwp"].sum()), 6),
    }
    # The sums come first in the file, and replace any earlier ones.
    summary, crs = formats.MAP_SUMMARY.stamp({**sums, **summary, **sums}), CRS(summary["crs"])
    overlay, report = present(arrays, zones, tables.buildings, summary, grid, backdrop)

    def projected(shapes: GeoDataFrame) -> GeoDataFrame:
        return shapes.set_geometry(rounded(grid.project(shapes.geometry.to_numpy(), crs), crs), crs=crs)

    return PVMap(
        projected(arrays),
        zones,
        summary,
        overlay,
        report=report,
        frame=frame,
        backdrop=backdrop if frame else None,
        buildings=tables.buildings,
        gone=None if tables.gone is None else projected(tables.gone),
        layers=layers.sources.in_memory(),
    )
