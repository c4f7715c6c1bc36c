"""From polygons that come from elsewhere to a PVMap."""

from collections.abc import Sequence

import numpy as np
from geopandas import GeoDataFrame
from pandas import Series, to_numeric

from pvlight.errors import InputError, library_call, warn, warn_each
from pvlight.files import PathLike
from pvlight.geo.georeference import grid_over, output_crs, parse_crs
from pvlight.geo.vectors import Vectors, read_features, source_name
from pvlight.inventory.arrays import (
    EXISTENCE,
    LAYER_FIELDS,
    MEASURED,
    MODULE_SIZE_M,
    MODULE_WP,
    TILT_DEG,
    Assumptions,
    complete_ids,
    layer_fields,
    repaired,
    without_overlaps,
)
from pvlight.inventory.backdrop import Backdrop
from pvlight.inventory.layers import LOSSES_PERCENT, Layers, LayerSources
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.summary import Provenance, without_network
from pvlight.inventory.survey import Survey
from pvlight.inventory.zones import read_zones

_PROBABILITIES = ["mean_probability", EXISTENCE]
# The columns that a CSV file and a GeoPackage add.
_FILE_COLUMNS = ["x", "y", "crs", "wkt", "longitude", "latitude", "fid", "geom", "geometry"]


@library_call()
def measure(
    polygons: Vectors,
    *,
    source_crs: str | None = None,
    min_area_m2: float = 0.0,
    tilt_deg: float = TILT_DEG,
    module_size_m: Sequence[float] = MODULE_SIZE_M,
    module_wp: float = MODULE_WP,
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
    assumptions = Assumptions.of(module_size_m, module_wp, tilt_deg, min_area_m2)
    sources = LayerSources(dsm, dsm_unit, buildings, building_field, weather, losses_percent, previous)

    name = source_name(polygons)
    features = _read_polygons(polygons, source_crs, name)
    grid = grid_over(features.total_bounds, features.crs)
    if not np.isfinite(grid.pixel_m2):
        raise InputError(f"The coordinates of {name} do not fit {features.crs.name}. Correct its system.")
    result_crs = output_crs(grid, crs)
    warn_each(
        grid.datum_cautions(result_crs, "The arrays' positions", "keep the polygons' own system with --crs")
    )

    outlines = repaired(grid.to_pixels(features.geometry.to_numpy(), features.crs), name)
    fields = _own_fields(features, zones is not None, sources)
    found = GeoDataFrame(fields, geometry=without_overlaps(outlines, name))
    found = found[found.area > 0]
    if found.empty:
        raise InputError(f"No polygon in {name} has an area. Redraw them.")

    survey = Survey(
        grid, result_crs, assumptions, read_zones(zones, zone_field, grid), Layers.open(sources, grid)
    )
    arrays, dropped = survey.select(survey.measure(found))
    changes = survey.compare(arrays, dropped, area=None)
    provenance: Provenance = {
        "complete": True,
        "unreadable": [],
        "aoi": None,
        "gsd": None,
        "outline": None,
        "min_existence": None,
        **without_network("the polygons are taken as they were given"),
    }
    backdrop = Backdrop.blank(found.geometry.to_numpy(), grid)
    return survey.to_map(arrays, provenance, backdrop, frame=None, changes=changes)


def _read_polygons(polygons: Vectors, source_crs: str | None, name: str) -> GeoDataFrame:
    assumed = parse_crs(source_crs, "--source-crs") if source_crs else None
    features = read_features(polygons, assumed, name)
    if assumed and not assumed.equals(features.crs, ignore_axis_order=True):
        warn(
            f"--source-crs {source_crs} is not used, because {name} is in {features.crs.name!r}. If that "
            "is wrong, assign the right coordinate system to the polygons themselves."
        )
    return features


def _own_fields(features: GeoDataFrame, has_zones: bool, sources: LayerSources) -> dict[str, Series]:
    """Return the fields to keep. One whose name the map needs gets the suffix ``_given``."""
    given = {str(name): column for name, column in features.drop(columns=features.geometry.name).items()}
    # The measurements of one of pvlight's own maps are made anew, and all else of it is kept.
    is_own = {*MEASURED, *_PROBABILITIES} <= given.keys()
    taken = {*MEASURED, *_PROBABILITIES, *_FILE_COLUMNS, *layer_fields(vars(sources))}
    if has_zones:
        taken.add("zone")
    if is_own and "tilt_source" in given:  # The new capacities would contradict these.
        taken |= LAYER_FIELDS["weather"].keys()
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
