"""Taking up a stored map again, for `estimate` and `measure`, without any input that it was made from."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from geopandas import GeoDataFrame

from pvlight.errors import InputError, listed, warn
from pvlight.files import name_of
from pvlight.geo.georeference import CRS
from pvlight.geo.locations import location_of
from pvlight.geo.vectors import Polygons
from pvlight.inventory.arrays import Assumptions, distinct_names, layer_fields
from pvlight.inventory.buildings import Buildings
from pvlight.inventory.edits import edited_fields
from pvlight.inventory.layers import TOTALS, Layers, LayerSources
from pvlight.inventory.pvmap import PVMap, local_paths
from pvlight.inventory.roofs import Roofs, fit_roofs, roof_fields, roofs_from_dict, roofs_from_fields
from pvlight.inventory.summary import Summary, layer_paths, provenance_of, without_paths
from pvlight.inventory.survey import (
    PROBABILITY_FIELDS,
    WHEN_MADE,
    Arrays,
    Survey,
    added_fields,
    kept_buildings,
)
from pvlight.inventory.survey_file import same_values

# Another build of the libraries may fit the same heights a little differently.
_SAME_DEG = 0.5


def reopen(pv_map: PVMap, sources: LayerSources) -> tuple[Survey, Arrays]:
    """Return a map's survey and its arrays. A source that is given and differs from its own is named."""
    pv_map.check_unedited()
    survey = open_survey(pv_map, sources, Assumptions(**pv_map.summary["assumptions"]))
    arrays = unchecked_arrays(pv_map, survey)
    for name in sources.given():
        if _differs(name, pv_map, survey, arrays):
            warn(f"--{name} is not what the map was made with. The figures are those of the new one.")
    return with_own_files(survey, pv_map), arrays


def open_survey(pv_map: PVMap, sources: LayerSources, assumptions: Assumptions) -> Survey:
    """Return a map's survey, under these ``assumptions`` and with the ``sources`` in place of its own."""
    stored, summary = pv_map.survey, pv_map.summary
    if stored:
        own = Layers.from_dict(stored["layers"], summary.get("layers", {}))
        _name_edited_fields(pv_map, stored)
    else:
        summary = without_paths(summary)
        own, sources = _read_again(pv_map, summary, sources)
    outdated = {message for name in (TOTALS, *sources.given()) for message in own.cautions.get(name, [])}
    messages = [message.removeprefix(WHEN_MADE) for message in summary["warnings"]]
    survey = Survey(
        pv_map.grid,
        CRS(summary["crs"]),
        assumptions,
        replace(own, cautions=own.cautions | {TOTALS: []}).updated(sources, pv_map.grid),
        provenance_of(summary),
        inputs=(*pv_map.inputs, *pv_map.own_files(), *local_paths(sources.files())),
        frame=pv_map.frame,
        backdrop=pv_map.backdrop,
        dropped=stored["dropped"] if stored else np.empty(0, object),
        known=_known_arrays(pv_map, assumptions.tilt_deg) if own.has("dsm") else None,
        earlier_warnings=tuple(message for message in messages if message not in outdated),
    )
    # An earlier release kept one tilt and one facing of each roof, and not its faces.
    return survey if stored else _with_own_surface(survey, pv_map)


def with_own_files(survey: Survey, pv_map: PVMap) -> Survey:
    """Add what a map does not keep and an added array needs, if it is at hand and unchanged."""
    if not pv_map.survey:  # `open_survey` has read its files.
        return survey
    return _with_own_footprints(_with_own_surface(survey, pv_map), pv_map)


def _with_own_footprints(survey: Survey, pv_map: PVMap) -> Survey:
    """Add the fields of the buildings that had no PV."""
    layers = survey.layers
    if layers.buildings and layers.buildings.lacks_fields:
        for source in _candidates(layers.names["buildings"], pv_map):
            with suppress(InputError):  # The file of that name is something else.
                buildings = Buildings.read(source, layers.names["building_field"], survey.grid)
                if _are_own_buildings(buildings, pv_map):
                    return replace(survey, layers=replace(layers, buildings=buildings))
    return survey


def _with_own_surface(survey: Survey, pv_map: PVMap) -> Survey:
    """Add the map's own surface model, if it is at hand and still shows the map's roofs."""
    known, names = survey.known, survey.layers.names
    if known is None or survey.layers.surface:
        return survey
    is_found = False
    for found in _whereabouts(layer_paths(pv_map.summary)["dsm"], pv_map):
        is_found, own = True, LayerSources(dsm=found, dsm_unit=names["dsm_unit"], dsm_crs=names["dsm_crs"])
        with suppress(InputError):  # The file of that name is something else.
            surface = Layers().updated(own, survey.grid).surface
            if _are_alike(fit_roofs(known.outlines, surface, survey.assumptions.tilt_deg), known.roofs):
                return replace(survey, layers=replace(survey.layers, surface=surface))
    with survey.layers.noting("dsm"):
        if is_found:
            warn(
                f"{listed(names['dsm'])} has changed since the map was made, or is another surface model of "
                "that name. The arrays keep the roofs that were measured then. Give --dsm for new heights."
            )
        if not pv_map.survey and survey.layers.weather and (pv_map.arrays["roof_faces"] > 1).any():
            warn(
                "The map holds only the largest face of each roof, so the yields of arrays on several faces "
                "are rough. Give --dsm again."
            )
    return survey


def unchecked_arrays(pv_map: PVMap, survey: Survey) -> Arrays:
    """Return the arrays of an unedited map as they were before any check, measured by ``survey``."""
    stored, roofs = pv_map.survey or {}, None if survey.known is None else survey.known.roofs
    if (check := stored.get("check")) and survey.frame:
        table, roofs = check["table"], roofs_from_dict(check["roofs"], survey.assumptions.tilt_deg)
    else:
        fields = pv_map.arrays.iloc[pv_map.unedited_rows()].reset_index(drop=True)
        outlines = stored["outlines"] if stored else _outlines(fields, pv_map)
        table = GeoDataFrame(fields.drop(columns="geometry"), geometry=outlines)
    if roofs is None or survey.layers.surface:
        roofs = survey.roofs_under(table.geometry.to_numpy())
    table = without_added_fields(table, pv_map)
    free_names = distinct_names(table.columns, added_fields(survey.layers))
    return survey.count_modules(table.set_axis(free_names, axis="columns"), roofs)


def without_added_fields(table: GeoDataFrame, pv_map: PVMap) -> GeoDataFrame:
    """Drop the fields that a map's further inputs gave its arrays, because they are made anew."""
    names = pv_map.summary.get("layers", {})
    zone = ["zone"] if names.get("zones") or pv_map.zones is not None else []
    return table.drop(columns=[*zone, *layer_fields(names)], errors="ignore")


def _name_edited_fields(pv_map: PVMap, stored: dict[str, Any]) -> None:
    edited = edited_fields(pv_map.arrays, pv_map.grid, stored["marks"], stored["fields"])
    if lost := [name for name in edited if name not in PROBABILITY_FIELDS]:
        warn(
            f"The edits of the arrays' {listed(lost)} are dropped, because pvlight derives that from the "
            "outlines, the assumptions and the layers. Change those, or use a field of your own."
        )


def _known_arrays(pv_map: PVMap, tilt_deg: float) -> Arrays:
    if stored := pv_map.survey:
        return Arrays(GeoDataFrame(geometry=stored["outlines"]), roofs_from_dict(stored["roofs"], tilt_deg))
    arrays = pv_map.arrays[pv_map.arrays["tilt_deg"].notna() & pv_map.arrays.is_valid]
    return Arrays(GeoDataFrame(geometry=_outlines(arrays, pv_map)), roofs_from_fields(arrays, tilt_deg))


def _outlines(arrays: GeoDataFrame, pv_map: PVMap) -> Polygons:
    return pv_map.grid.to_pixels(arrays.geometry.to_numpy(), arrays.crs)


def _are_alike(roofs: Roofs, others: Roofs) -> bool:
    ours, theirs = (roof_fields(one)[["tilt_deg", "azimuth_deg"]].fillna(-90) for one in (roofs, others))
    angles = (ours - theirs + 180) % 360 - 180
    return bool((angles.abs() <= _SAME_DEG).all(axis=None))


def _differs(name: str, pv_map: PVMap, survey: Survey, arrays: Arrays) -> bool:
    """Return whether an input that was given again is not the one that the map had."""
    if name == "dsm":
        return survey.known is not None and not _are_alike(arrays.roofs, survey.known.roofs)
    key = "earlier" if name == "previous" else name
    if not (own := pv_map.survey and pv_map.survey["layers"][key]):
        return False
    given = getattr(survey.layers, key)
    return not (
        _are_own_buildings(given, pv_map) if name == "buildings" else same_values(own, given.to_dict())
    )


def _are_own_buildings(buildings: Buildings, pv_map: PVMap) -> bool:
    stored = (pv_map.survey or {})["layers"]["buildings"]
    own, ground = Buildings.from_dict(stored), pv_map.frame.ground if pv_map.frame else None
    return same_values(stored, kept_buildings(buildings, ground, own.names[own.fields.index]).to_dict())


def _read_again(pv_map: PVMap, summary: Summary, given: LayerSources) -> tuple[Layers, LayerSources]:
    """Return the layers of a map without a survey, and add the files that it lacks to the sources."""
    names = summary.get("layers", {}) | {"register": None, "zones": None}
    if weather := summary.get("weather"):
        names["azimuth_deg"] = weather["assumed_azimuth_deg"]
    zones, wanted = pv_map.zone_shapes, layer_paths(pv_map.summary)
    wanted.pop("dsm", None)
    if pv_map.zones is not None and not zones:
        wanted["zones"] = []
    if pv_map.register is not None:
        wanted["register"] = []
    for name in (one for one in wanted if one not in given.given()):
        if found := next(_whereabouts(wanted[name], pv_map), None):
            warn(f"The map holds no copy of its --{name}, so {name_of(found[0])} is read as it is now.")
            given = replace(given, **{name: found[0]})
        else:
            warn(f"The map holds no copy of its --{name}, so that is left out. Give --{name} again.")
            names[name] = None
    return Layers(names, zones=zones), given


def _whereabouts(paths: list[str], pv_map: PVMap) -> Iterator[tuple[Any, ...]]:
    """Yield each guess at where all these inputs are now."""
    return zip(*(_candidates(path, pv_map) for path in paths), strict=False)


def _candidates(path: str, pv_map: PVMap) -> Iterator[str]:
    if isinstance(location_of(path), str):  # Only earlier releases stored URLs.
        yield path
    else:
        name, bar, layer = name_of(path).partition("|")
        yield from (f"{place}{bar}{layer}" for place in pv_map.find_inputs(name))
