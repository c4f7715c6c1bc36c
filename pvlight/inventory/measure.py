"""Measuring polygons that come from elsewhere, or a stored map under other assumptions and layers."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from geopandas import GeoDataFrame
from pandas import Series

from pvlight.errors import InputError, library_call, warn, warn_each
from pvlight.files import PathLike
from pvlight.folders import HIDDEN
from pvlight.geo.georeference import grid_over, output_crs, parse_crs
from pvlight.geo.vectors import Vectors, read_features, source_name
from pvlight.inventory.arrays import (
    LAYER_FIELDS,
    MEASURED,
    MODULE_SIZE_M,
    MODULE_WP,
    TILT_DEG,
    Assumptions,
    complete_ids,
    distinct_names,
    repaired,
    without_overlaps,
)
from pvlight.inventory.check import Check, checked_map
from pvlight.inventory.edits import figures_of
from pvlight.inventory.layers import INPUTS, Layers, LayerSources, source_label
from pvlight.inventory.map_files import READABLE, SUMMARY
from pvlight.inventory.pvmap import PVMap, local_paths, open_map, read_map
from pvlight.inventory.stored import (
    open_survey,
    unchecked_arrays,
    with_own_files,
    without_added_fields,
)
from pvlight.inventory.summary import Provenance, without_network
from pvlight.inventory.survey import PROBABILITY_FIELDS, Arrays, Survey, added_fields

# The columns that a CSV file and a GeoPackage add.
_FILE_COLUMNS = ["x", "y", "crs", "wkt", "longitude", "latitude", "fid", "geom", "geometry"]
_DEFAULTS = Assumptions.of(MODULE_SIZE_M, MODULE_WP, TILT_DEG, min_area_m2=0)
# Under the same assumptions, whole modules make two totals differ by less than this share.
_SAME_SHARE = 0.02
_GIVE_THE_MAP = "To keep those, give the map's folder in place of the polygons."


@library_call()
def measure(
    polygons: Vectors | PVMap,
    *,
    source_crs: str | None = None,
    min_area_m2: float | None = None,
    tilt_deg: float | None = None,
    module_size_m: Sequence[float] | None = None,
    module_wp: float | None = None,
    zones: Vectors | None = None,
    zone_field: str | None = None,
    dsm: PathLike | Sequence[PathLike] | None = None,
    dsm_unit: str | None = None,
    dsm_crs: str | None = None,
    buildings: Vectors | None = None,
    building_field: str | None = None,
    weather: PathLike | None = None,
    losses_percent: float | None = None,
    azimuth_deg: float | None = None,
    previous: PVMap | PathLike | None = None,
    register: Vectors | None = None,
    register_field: str | None = None,
    register_crs: str | None = None,
    crs: str | None = None,
    title: str | None = None,
) -> PVMap:
    """Measure polygons as `vectorize` measures the arrays that it finds, or measure a map again.

    Each polygon feature is one array, and keeps its `id` and its other fields. Where polygons overlap, the
    area counts once, for the first of them.

    A map keeps its ids, its pictures, the ground that it searched and a check's corrections, whose estimate
    is made anew. It also keeps every assumption and layer that is not given. No network runs, and none of
    the map's inputs is needed. If its arrays were edited, they are measured as they are now.

    Args:
        polygons: The outlines of PV arrays: a vector file, a GeoDataFrame or a shapely geometry. Or a map:
            a `PVMap`, its folder, or a file of arrays in that folder.
        source_crs: The coordinate system of polygons that name none, such as `EPSG:25833`.
        min_area_m2: The smallest array to keep. By default, all are kept.
        tilt_deg: As for `vectorize`. For this and each of the following, None takes a map's own, and
            otherwise the default of `vectorize`.
        module_size_m: As for `vectorize`.
        module_wp: As for `vectorize`.
        zones: As for `vectorize`: polygons to total the arrays by.
        zone_field: As for `vectorize`.
        dsm: As for `vectorize`: a surface model, which gives each array its own tilt and facing.
        dsm_unit: As for `vectorize`.
        dsm_crs: As for `vectorize`.
        buildings: As for `vectorize`: footprints to total the arrays by.
        building_field: As for `vectorize`.
        weather: As for `vectorize`: an EPW or TMY3 file, which gives each array its yield.
        losses_percent: As for `vectorize`.
        azimuth_deg: As for `vectorize`.
        previous: As for `vectorize`. The polygons' own ids are then kept as `id_given`.
        register: As for `vectorize`: the plants to hold the arrays against.
        register_field: As for `vectorize`.
        register_crs: As for `vectorize`.
        crs: The coordinate system of the result. By default it is the polygons' own if its areas are true,
            and otherwise the local UTM zone.
        title: As for `vectorize`.

    Examples:
        >>> import pvlight, shapely
        >>> roof = shapely.box(680_000, 5_400_000, 680_008, 5_400_004)
        >>> flat = pvlight.measure(roof, source_crs="EPSG:25832", tilt_deg=0, module_wp=400)
        >>> flat.arrays[["area_m2", "modules", "kwp"]]
           area_m2  modules  kwp
        0     32.0       16  6.4
        >>> pvlight.measure(flat, tilt_deg=45)
        PVMap(1 arrays, 9.2 kWp)
    """
    sources = LayerSources.among(locals())
    pv_map = _as_map(polygons)
    own = Assumptions(**pv_map.summary["assumptions"]) if pv_map else _DEFAULTS
    assumptions = Assumptions.of(
        (own.module_length_m, own.module_width_m) if module_size_m is None else module_size_m,
        own.module_wp if module_wp is None else module_wp,
        own.tilt_deg if tilt_deg is None else tilt_deg,
        own.min_area_m2 if min_area_m2 is None else min_area_m2,
    )
    if pv_map is None:
        survey, features = _survey_of_polygons(polygons, source_crs, sources, assumptions)
    elif _has_outgrown_its_grid(pv_map):
        survey, features = _survey_of_arrays(pv_map, sources, assumptions)
        pv_map = None
    else:
        survey, features = open_survey(pv_map, sources, assumptions), pv_map.arrays
    if source_crs and not parse_crs(source_crs, "--source-crs").equals(features.crs, ignore_axis_order=True):
        warn(
            f"--source-crs {source_crs} is not used, because the polygons are in {features.crs.name!r}. If "
            "that is wrong, assign the right coordinate system to the polygons themselves."
        )
    survey = replace(survey, crs=output_crs(survey.grid, crs) if crs else survey.crs)
    cure = "keep the polygons' own system with --crs"
    if crs or pv_map is None:
        warn_each(survey.grid.datum_cautions(survey.crs, "The arrays' positions", cure))
    if title is not None:
        survey = replace(survey, provenance=survey.provenance | {"title": title})

    check = None
    if pv_map is None:
        arrays = _measure_features(features, source_name(polygons), survey)
        if own is _DEFAULTS:
            _check_assumptions(features, arrays, tilt_deg is None and dsm is None, module_wp is None)
    else:
        survey, arrays, check = _measure_again(pv_map, survey)
    arrays, dropped = survey.select(arrays)
    survey = survey.without(dropped)
    if check:
        return checked_map(survey, arrays, check)
    if previous is not None:  # The arrays take the earlier map's ids.
        is_users = survey.provenance["gsd"] is None or _array_file(polygons) is not None
        arrays = _without_ids(arrays, keep_as_given=is_users)
    return survey.to_map(arrays)


def _as_map(source: object) -> PVMap | None:
    """Return the map that ``source`` is, or whose folder or file of arrays it is."""
    if isinstance(source, PVMap):
        return source
    if file := _array_file(source):
        return open_map(file.parent, [file.name])
    if not isinstance(source, str | os.PathLike):
        return None
    # A folder may also hold shapefiles. A map whose writing was stopped may still lack its summary.
    is_map = any(os.path.lexists(Path(source, name)) for name in (SUMMARY, HIDDEN))
    return read_map(source) if is_map else None


def _array_file(source: object) -> Path | None:
    """Return the path of ``source`` if it is a file of arrays that lies in its map's folder."""
    if isinstance(source, str | os.PathLike):
        file = Path(os.fspath(source).removesuffix("|layername=arrays"))
        with suppress(KeyError, OSError, TypeError, ValueError):  # There is no summary, or another program's.
            listed = json.loads(file.with_name(SUMMARY).read_bytes())["files"]
            if file.name in READABLE and file.name in listed and file.is_file():
                return file
    return None


def _survey_of_polygons(
    polygons: Vectors, source_crs: str | None, sources: LayerSources, assumptions: Assumptions
) -> tuple[Survey, GeoDataFrame]:
    name = source_name(polygons)
    features = read_features(polygons, parse_crs(source_crs, "--source-crs") if source_crs else None, name)
    grid = grid_over(features.total_bounds, features.crs)
    if not np.isfinite(grid.pixel_m2):
        raise InputError(f"The coordinates of {name} do not fit {features.crs.name}. Correct its system.")
    provenance: Provenance = {
        "title": None,
        "model": None,
        "polygons": source_label(polygons),
        "imagery": None,
        "complete": True,
        "unreadable": [],
        "aoi": None,
        "gsd": None,
        "outline": None,
        "min_existence": None,
        **without_network("the polygons are taken as they were given"),
    }
    layers, inputs = Layers().updated(sources, grid), local_paths([polygons, *sources.files()])
    return Survey(grid, output_crs(grid, None), assumptions, layers, provenance, inputs), features


def _has_outgrown_its_grid(pv_map: PVMap) -> bool:
    """Return whether an array was added or moved beyond the ground of which the map kept its layers."""
    grid, arrays = pv_map.grid, pv_map.arrays
    centres = shapely.get_coordinates(
        shapely.centroid(grid.to_pixels(arrays.geometry.to_numpy(), arrays.crs))
    )
    return bool(((centres < 0) | (centres > grid.shape[::-1])).any())


def _survey_of_arrays(
    pv_map: PVMap, sources: LayerSources, assumptions: Assumptions
) -> tuple[Survey, GeoDataFrame]:
    """Take a map's arrays as polygons from elsewhere."""
    names = pv_map.summary.get("layers", {}) | {"zones": pv_map.zones}
    lost = [f"--{name}" for name in INPUTS if names.get(name) is not None and name not in sources.given()]
    if lost or pv_map.frame:
        warn(
            "Some arrays now lie beyond the map, so only its assumptions are kept, and the result cannot be "
            "sampled." + (f" Give {', '.join(lost)} again." if lost else "")
        )
    survey, features = _survey_of_polygons(
        without_added_fields(pv_map.arrays, pv_map), None, sources, assumptions
    )
    return replace(survey, inputs=(*survey.inputs, *pv_map.inputs, *pv_map.own_files())), features


def _measure_again(pv_map: PVMap, survey: Survey) -> tuple[Survey, Arrays, Check | None]:
    """Return a map's survey, its arrays before any check, and that check, as far as they still hold."""
    is_edited, stored = pv_map.unedited_rows() is None, pv_map.survey or {}
    has_check = "check" in stored and survey.frame is not None
    if pv_map.summary["sample"] and (is_edited or not has_check):
        why = "its arrays were edited since" if is_edited else "the map holds no copy of it"
        warn(
            f"The outlines keep the corrections of the map's check, but its estimate is lost, because {why}. "
            "For an estimate, measure the map that the sample was drawn from, and run `pvlight estimate`."
        )
        survey = replace(survey, frame=None)  # Its sample is used up, and has left its trace in the outlines.
    if is_edited:
        return *_measure_edited(pv_map, with_own_files(survey, pv_map)), None

    own_m2 = pv_map.summary["assumptions"]["min_area_m2"]
    if survey.assumptions.min_area_m2 < own_m2:
        warn(f"The map kept no array under {own_m2:g} m², so that minimum stays. For less, make it anew.")
        survey = replace(survey, assumptions=replace(survey.assumptions, min_area_m2=own_m2))
    check = Check.from_dict(stored["check"]["evidence"]) if has_check else None
    return survey, unchecked_arrays(pv_map, survey), check


def _measure_edited(pv_map: PVMap, survey: Survey) -> tuple[Survey, Arrays]:
    name = "the map's arrays"
    features = read_features(without_added_fields(pv_map.arrays, pv_map), None, name)
    arrays = _measure_features(features, name, survey)
    if survey.frame is None:
        return survey, arrays
    if outside := int((~survey.frame.ground.covers(arrays.outlines)).sum()):
        warn(
            f"{outside:,} array(s) now lie outside the ground that was searched, so the new map cannot be "
            "sampled."
            + (" It kept no footprints there: give --buildings again." if survey.layers.buildings else "")
        )
        return replace(survey, frame=None), arrays
    return replace(survey, frame=survey.frame.renewed(arrays.outlines)), arrays


def _measure_features(features: GeoDataFrame, name: str, survey: Survey) -> Arrays:
    outlines = repaired(survey.grid.to_pixels(features.geometry.to_numpy(), features.crs), name)
    found = GeoDataFrame(_own_fields(features, survey.layers), geometry=without_overlaps(outlines, name))
    found = found[found.area > 0]
    if found.empty:
        raise InputError(f"No polygon in {name} has an area. Redraw them.")
    return survey.measure(found)


def _is_from_a_map(features: GeoDataFrame) -> bool:
    return {*MEASURED, *PROBABILITY_FIELDS} <= set(features.columns)


def _own_fields(features: GeoDataFrame, layers: Layers) -> dict[str, Series]:
    """Return the fields to keep. One whose name the map needs gets the suffix ``_given``."""
    given = {str(name): column for name, column in features.drop(columns=features.geometry.name).items()}
    taken = {*MEASURED, *PROBABILITY_FIELDS, *_FILE_COLUMNS, *added_fields(layers)}
    probabilities = figures_of(features if _is_from_a_map(features) else features[[]], PROBABILITY_FIELDS)
    if _is_from_a_map(features):  # Its measurements are made anew, and all else of it is kept.
        if "tilt_source" in given:  # The new capacities would contradict these.
            taken |= LAYER_FIELDS["weather"].keys()
            if not layers.has("dsm") and (given["tilt_source"] == "dsm").any():
                warn(f"These arrays had their own tilts, and now all take --tilt. {_GIVE_THE_MAP}")
        given = {name: column for name, column in given.items() if name.lower() not in taken}
    names = distinct_names(("id" if name.lower() == "id" else name for name in given), taken)
    fields = {}
    for name, column in zip(names, given.values(), strict=True):
        # GDAL's integer fields are read as floats if they have gaps.
        fields[name] = column.convert_dtypes() if column.dtype.kind == "f" and column.hasnans else column
    ids = complete_ids(fields.get("id", Series(np.nan, features.index)))
    if ids.duplicated().any():
        warn(f"Several polygons have the id {ids[ids.duplicated()].iloc[0]}. Each counts, and keeps its id.")
    return fields | dict(probabilities.items()) | {"id": ids}


def _without_ids(arrays: Arrays, keep_as_given: bool) -> Arrays:
    table = arrays.table.drop(columns="id")
    if keep_as_given:
        (name,) = distinct_names(["id_given"], table.columns.str.lower())
        table[name] = arrays.table["id"]
    return Arrays(table, arrays.roofs)


def _check_assumptions(
    features: GeoDataFrame, arrays: Arrays, is_tilt_open: bool, is_power_open: bool
) -> None:
    """Warn if arrays that were copied out of a map rested on other assumptions than the defaults in use."""
    if not _is_from_a_map(features):
        return
    before, now = (
        figures_of(one, ["area_m2", "modules", "kwp"]).dropna().sum() for one in (features, arrays.table)
    )
    changes = now / before
    has_other_tilt = is_tilt_open and abs(changes["modules"] / changes["area_m2"] - 1) > _SAME_SHARE
    has_other_power = is_power_open and abs(changes["kwp"] / changes["modules"] - 1) > _SAME_SHARE
    if has_other_tilt or has_other_power:
        warn(
            f"These arrays come from a map that gave them {before['kwp']:,.1f} kWp under assumptions of its "
            f"own, and now take default ones. {_GIVE_THE_MAP}"
        )
