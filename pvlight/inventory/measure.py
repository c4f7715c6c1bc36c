"""From outlines to a PVMap, whether pvlight traced them or they come from elsewhere."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, Series, to_numeric
from PIL import Image

from pvlight import formats
from pvlight.errors import InputError, issued_warnings, own_warning_filters, warn, warn_each
from pvlight.files import PathLike
from pvlight.geo.exports import rounded
from pvlight.geo.georeference import CRS, Georeference, grid_over, output_crs, parse_crs
from pvlight.geo.vectors import Polygons, Vectors, read_features, source_name
from pvlight.inference.existence import ArrayCalibration
from pvlight.inventory.arrays import (
    EXISTENCE,
    MEASURED,
    Assumptions,
    complete_ids,
    layer_fields,
    measure_outlines,
    repaired,
    without_overlaps,
)
from pvlight.inventory.changes import Search
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.layers import LOSSES_PERCENT, Layers, LayerSources, Tables, describe
from pvlight.inventory.pictures import Backdrop, Bounds, Patch, card_bounds
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.report import OUTSIDE_THE_INTERVAL, card_arrays, present
from pvlight.inventory.roofs import FACES, WHY_ASSUMED, roof_fields
from pvlight.inventory.zones import Kwp, Zones, read_zones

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

    by_zone, whole = None, Kwp(None, None, "no sample of the map has been checked")
    if zones:
        mapped_areas = zones.mapped_areas(frame.searched_area() if frame else None)
        by_zone = zones.totals(arrays, mapped_areas, [whole] * (len(zones.names) + 1))
    summary = {
        "kwp_expected": whole.expected,
        "kwp_interval": whole.interval,
        "interval_method": None,
        "headline": "kwp",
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
    summary, crs = (
        formats.MAP_SUMMARY.stamp({**sums, **summary, **sums, "warnings": issued_warnings()}),
        CRS(summary["crs"]),
    )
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


_PROBABILITIES = ["mean_probability", EXISTENCE]
_CSV_COLUMNS = ["x", "y", "crs", "wkt", "longitude", "latitude"]


@own_warning_filters()
def measure(
    polygons: Vectors,
    *,
    source_crs: str | None = None,
    min_area_m2: float = 0.0,
    tilt_deg: float = 0.0,
    module_size_m: Sequence[float] = (1.722, 1.134),
    module_wp: float = 400.0,
    zones: Vectors | None = None,
    zone_field: str | None = None,
    dsm: PathLike | Sequence[PathLike] | None = None,
    dsm_unit: str | None = None,
    buildings: Vectors | None = None,
    building_field: str | None = None,
    weather: PathLike | None = None,
    losses_percent: float = LOSSES_PERCENT,
    previous: PVMap | PathLike | None = None,
    crs: str | None = None,
) -> PVMap:
    """Measure the modules and the capacity of polygons, as `vectorize` does for the arrays that it finds.

    Each feature is one array, and keeps its `id` and its other fields. Where polygons overlap, the area
    counts once, for the first of them.

    Args:
        polygons: The outlines of PV arrays: a vector file, a GeoDataFrame or a shapely geometry.
        source_crs: The coordinate system of polygons that name none, such as `EPSG:25833`.
        min_area_m2: The smallest array to keep.
        tilt_deg: The assumed tilt of the modules from the horizontal.
        module_size_m: The assumed length and width of a module.
        module_wp: The assumed peak power of a module.
        zones: Polygons to total the arrays by, given like `polygons`.
        zone_field: The field that names the zones.
        dsm: As for `vectorize`: a surface model, which gives each array its own tilt and facing.
        dsm_unit: As for `vectorize`.
        buildings: As for `vectorize`: footprints to total the arrays by.
        building_field: As for `vectorize`.
        weather: As for `vectorize`: an EPW or TMY3 file, which gives each array its yield.
        losses_percent: As for `vectorize`.
        previous: As for `vectorize`. The polygons' own ids are then kept as `id_given`. There is no imagery
            to say what was searched, so every earlier array that the polygons lack counts as gone.
        crs: The coordinate system of the result. By default it is the polygons' own if its areas are true,
            and otherwise the local UTM zone.

    Examples:
        >>> import pvlight, shapely
        >>> roof = shapely.box(680_000, 5_400_000, 680_008, 5_400_004)
        >>> pvlight.measure(roof, source_crs="EPSG:25832").arrays[["area_m2", "modules", "kwp"]]
           area_m2  modules  kwp
        0     32.0       16  6.4
    """
    assumptions, name = Assumptions.of(module_size_m, module_wp, tilt_deg, min_area_m2), source_name(polygons)
    sources = LayerSources(dsm, dsm_unit, buildings, building_field, weather, losses_percent, previous)
    assumed = parse_crs(source_crs, "--source-crs") if source_crs else None
    features = read_features(polygons, assumed, name)
    if assumed and not assumed.equals(features.crs, ignore_axis_order=True):
        warn(
            f"--source-crs {source_crs} is not used, because {name} is in {features.crs.name!r}. If that "
            "is wrong, assign the right coordinate system to the polygons themselves."
        )
    grid = grid_over(features.total_bounds, features.crs)
    if not np.isfinite(grid.pixel_m2):
        raise InputError(f"The coordinates of {name} do not fit {features.crs.name}. Correct its system.")
    result_crs, cure = output_crs(grid, crs), "keep the polygons' own system with --crs"
    warn_each(grid.datum_cautions(result_crs, "The arrays' positions", cure))
    outlines = repaired(grid.to_pixels(features.geometry.to_numpy(), features.crs), name)
    found = GeoDataFrame(
        _own_fields(features, zones is not None, sources), geometry=without_overlaps(outlines, name)
    )
    if (is_empty := found.area == 0).all():
        raise InputError(f"No polygon in {name} has an area. Redraw them.")
    found = found[~is_empty].reset_index(drop=True)

    panels = Backdrop.blank(found.geometry.to_numpy(), grid).panels
    survey = Survey(
        grid,
        ArrayCalibration.none("the polygons are taken as they were given"),
        panels,
        {},
    )
    zoning = read_zones(zones, zone_field, grid)
    return assemble_map(found, survey, assumptions, None, zoning, sources.open(grid), result_crs)


def _own_fields(features: GeoDataFrame, has_zones: bool, sources: LayerSources) -> dict[str, Series]:
    """Return the fields to keep. One whose name the map needs gets the suffix ``_given``."""
    given = {str(name): column for name, column in features.drop(columns=features.geometry.name).items()}
    # The measurements of one of pvlight's own maps are made anew, and all else of it is kept.
    is_own = {*MEASURED, *_PROBABILITIES} <= given.keys()
    taken = {
        *MEASURED,
        *_PROBABILITIES,
        *_CSV_COLUMNS,
        "fid",
        "geom",
        "geometry",
        *(["zone"] if has_zones else []),
        *layer_fields(vars(sources)),
        FACES,
        WHY_ASSUMED,
    }
    if is_own and "tilt_source" in given:  # The new capacities would contradict these.
        taken |= layer_fields({"weather": True}).keys()
        if sources.dsm is None and (given["tilt_source"] == "dsm").any():
            warn("These arrays had their own tilts, and now all take --tilt. To keep them, give --dsm.")
    fields: dict[str, Series] = {}
    for name, column in given.items():
        if is_own and name.lower() in taken:
            continue
        if name.lower() == "id":
            name = "id" if sources.previous is None else "id_given"
        # A GeoPackage's field names must differ in more than their letter case.
        while name.lower() in taken | {one.lower() for one in fields}:
            name += "_given"
        # GDAL's integer fields are read as floats if they have gaps.
        fields[name] = column.convert_dtypes() if column.dtype.kind == "f" and column.hasnans else column
    for name in _PROBABILITIES:
        fields[name] = to_numeric(given[name], errors="coerce") if is_own else Series(np.nan, features.index)
    ids = complete_ids(fields.get("id", Series(np.nan, features.index)))
    if ids.duplicated().any():
        warn(f"Several polygons have the id {ids[ids.duplicated()].iloc[0]}. Each counts, and keeps its id.")
    return fields | {"id": ids}
