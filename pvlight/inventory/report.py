"""A map for people to read: its overlay, and its report.

The report is one HTML file that needs no network and stays under 10 MB. Its text, tables and cards have fixed
limits, and the map that zooms gets the room that they leave.
"""

import io
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import shapely
from geopandas import GeoDataFrame
from pandas import DataFrame, Series, isna
from PIL import Image

from pvlight.geo.georeference import CRS, Georeference
from pvlight.geo.vector_files import as_text
from pvlight.inventory import totals
from pvlight.inventory.array_files import known_of
from pvlight.inventory.arrays import EXISTENCE
from pvlight.inventory.backdrop import Backdrop, Patch
from pvlight.inventory.pictures import CARDS, card_arrays, card_picture, contact_sheet, overlay, shrunk
from pvlight.inventory.summary import Summary
from pvlight.inventory.totals import ESTIMATES, counted, is_checked, rough_count, rough_kwp
from pvlight.inventory.zones import Zones
from pvlight.inventory.zoom_map import page_matrix, zoom_map
from pvlight.pages import Table, embedded, render, rough

# This leaves a margin under 10 MB for the map's legend and notes.
_MAX_BYTES = 9_900_000
_MAX_ZONES, _MAX_BUILDINGS, _MAX_NAME = 200, 20, 80
# The still pictures of all panels have at most this many pixels, which is under 2 MB even for pure noise.
_PANEL_PIXELS = 2_000_000
_FINDINGS = {
    "unregistered": "arrays that are not in the register",
    "not_seen": "plants that were not seen",
    "other_size": "plants of another size",
}


class Drawing(NamedTuple):
    """The ``overlay`` as a PNG file and the ``report`` as HTML. A stored map may lack either."""

    overlay: bytes | None
    report: str | None


class _Figure(NamedTuple):
    """A picture as a data URL, its caption, and its ``bounds`` on the map that zooms."""

    picture: str
    bounds: list[int]
    title: str = ""
    lines: tuple[str, ...] = ()


def draw_map(
    arrays: GeoDataFrame,
    zones: DataFrame | None,
    buildings: DataFrame | None,
    summary: Summary,
    grid: Georeference,
    backdrop: Backdrop,
    *,
    zone_shapes: Zones | None = None,
    register: DataFrame | None = None,
) -> Drawing:
    """Draw a map's tables over its ``backdrop``, which lies on ``grid`` as the ``zone_shapes`` do."""
    plants = None if register is None else _findings_in_pixels(register, arrays.crs, grid)
    outlines = grid.to_pixels(arrays.geometry.to_numpy(), arrays.crs)
    arrays = GeoDataFrame(arrays.drop(columns="geometry"), geometry=outlines)
    panels = [_panel(arrays, summary, grid, patch, len(backdrop.panels) == 1) for patch in backdrop.panels]
    png = io.BytesIO()
    with ThreadPoolExecutor(1) as other_core:
        saved = other_core.submit(contact_sheet(panels).save, png, "png", compress_level=1)
        cards, side = _Cards(arrays, summary, grid, backdrop), math.isqrt(_PANEL_PIXELS // len(panels))
        values = {
            **_text(summary, grid),
            "outlines": _outlines_table(arrays, summary),
            "zones": None if zones is None else _zones_table(zones, summary),
            "zone_notes": [] if zones is None else list(_zone_notes(zones, summary)),
            "buildings": None if buildings is None else _buildings_table(buildings),
            "panels": [
                _Figure(embedded(shrunk(panel, side), "jpeg"), _page_bounds(shapely.box(*patch.bounds), grid))
                for panel, patch in zip(panels, backdrop.panels, strict=True)
            ],
            "array_cards": cards.of_arrays(),
            "finding_cards": {} if plants is None else cards.of_findings(plants),
        }
        room = _MAX_BYTES - len(render("map.html", **values, map=None).encode(errors="replace"))
        unseen = None if plants is None else plants[plants["status"] == "not_seen"]
        page = render(
            "map.html", **values, map=zoom_map(arrays, unseen, zone_shapes, summary, grid, backdrop, room)
        )
        saved.result()
    return Drawing(png.getvalue(), page)


def _text(summary: Summary, grid: Georeference) -> dict[str, Any]:
    """Return what the report says from the summary alone."""
    day = date.fromisoformat(summary.get("date") or date.today().isoformat())
    return {
        "summary": summary,
        "title": summary.get("title") or _default_title(grid),
        "date": day,
        "version": version("pvlight"),
        "headline": totals.headline(summary),
        "estimate": totals.estimate_table(summary) if is_checked(summary) else None,
        "trust": list(totals.trust(summary)),
        "warnings": totals.warnings_of(summary),
        "about_outlines": list(totals.about_outlines(summary)),
        "about_register": list(totals.about_register(summary)),
        "assumptions": list(totals.assumptions(summary)),
    }


def _default_title(grid: Georeference) -> str:
    if not grid.placed:
        return "Rooftop PV capacity"
    longitude, latitude = grid.centre_degrees
    north, east = "N" if latitude >= 0 else "S", "E" if longitude >= 0 else "W"
    return f"Rooftop PV around {abs(latitude):.2f}° {north}, {abs(longitude):.2f}° {east}"


def _outlines_table(arrays: GeoDataFrame, summary: Summary) -> Table:
    whole = totals.outlines_table(summary)
    if not summary["sample"]:
        return whole
    is_reviewed, rows = arrays["reviewed"].eq(True), []
    for name, part in (("checked by a person", arrays[is_reviewed]), ("not looked at", arrays[~is_reviewed])):
        area_m2, modules, kwp = part[["area_m2", "modules", "kwp"]].sum()
        rows.append([name, f"{len(part):,}", rough(area_m2), rough_count(modules), rough(kwp)])
    return Table(["outlines", *whole.headers], [*rows, ["all", *whole.rows[0]]])


def _zones_table(zones: DataFrame, summary: Summary) -> Table:
    """Return the zones' estimates if the map has some, and otherwise their outlines. The rows add up."""
    if is_checked(summary):
        columns = {"kWp": "kwp_expected", "90% interval": "kwp_low", **ESTIMATES}
    else:
        columns = {"arrays": "arrays", "kWp": "kwp", "kWh a year": "kwh_per_year", "peak kW": "peak_kw"}
    columns = {
        header: name for header, name in columns.items() if name in zones and zones[name].notna().any()
    }
    sums = [name for name in columns.values() if name != "kwp_low" and not name.startswith("peak")]
    decimals = 1 if summary["kwp"] < 1000 else 0

    def cells(zone: Mapping[Any, Any]) -> Iterator[str]:
        for header, name in columns.items():
            if isna(value := zone.get(name)):
                yield ""
            elif name == "kwp_low":
                yield rough_kwp(zone["kwp_expected"], (zone["kwp_low"], zone["kwp_high"]))[1] or ""
            else:
                yield f"{value:,.{decimals if header in ('kWp', 'peak kW') else 0}f}"

    shown = zones if len(zones) <= _MAX_ZONES else zones.nlargest(_MAX_ZONES, columns.get("kWp", "kwp"))
    rows = [
        [zone["zone"][:_MAX_NAME], _mapped_share(zone), *cells(zone)] for zone in shown.to_dict("records")
    ]
    if len(others := zones.drop(shown.index)):
        rows.append([counted(len(others), "other zone"), "", *cells(others[sums].sum().to_dict())])
    whole = zones[sums].sum().to_dict() | {
        name: summary.get(name) for name in ("peak_kw", "peak_kw_expected")
    }
    return Table(["zone", "mapped", *columns], [*rows, ["all zones", "", *cells(whole)]])


def _mapped_share(zone: Mapping[Any, Any]) -> str:
    if isna(zone["arrays"]):
        return "not mapped"
    return "" if isna(zone["mapped_share"]) else f"{zone['mapped_share']:.0%}"


def _zone_notes(zones: DataFrame, summary: Summary) -> Iterator[str]:
    if len(zones) > _MAX_ZONES:
        yield f"These are the {_MAX_ZONES} largest of {len(zones):,} zones. The file zones.csv has them all."
    if "weather" in summary:
        yield "Zones may peak in different hours, so their peaks need not add up."
    if is_checked(summary):
        for reason in zones["no_interval_because"].dropna().unique()[:5]:
            yield f"A zone has no interval if {reason}."


def _buildings_table(buildings: DataFrame) -> Table:
    figures = {"kWp": "kwp"} | ({"kWh a year": "kwh_per_year"} if "kwh_per_year" in buildings else {})
    rows = [
        [one["building"][:_MAX_NAME], *(rough(one[name]) for name in figures.values())]
        for one in buildings.nlargest(_MAX_BUILDINGS, "kwp").to_dict("records")
    ]
    return Table(["building", *figures], rows)


def _panel(
    arrays: GeoDataFrame, summary: Summary, grid: Georeference, patch: Patch, is_whole_map: bool
) -> Image.Image:
    if is_whole_map:
        state = "estimated at " if is_checked(summary) else "unchecked: "
        caption = f"{counted(len(arrays), 'outline')}, {state}{totals.headline(summary)}"
    else:
        area = shapely.box(*patch.bounds)
        arrays, place = arrays[arrays.intersects(area)], _place(grid, area) or "One part"
        caption = f"{place}: {counted(len(arrays), 'array')}, outlined as {rough(arrays['kwp'].sum())} kWp"
    if not summary["complete"]:
        caption += " (incomplete)"
    # An array that a person added has no existence probability, and is drawn as a sure one.
    shades = arrays[EXISTENCE].fillna(1).to_numpy() if arrays[EXISTENCE].notna().any() else None
    inches = 10 if is_whole_map else 6
    return overlay(patch, arrays.geometry.to_numpy(), shades, grid.upright_step(), caption, inches)


def _findings_in_pixels(register: DataFrame, crs: CRS, grid: Georeference) -> GeoDataFrame:
    """Return the rows that are findings, the largest first. The register's own fields may be private."""
    fields = ["status", "plant", "array", "arrays", "register_kwp", "seen_kwp", "difference_kwp"]
    findings = register[register["status"].isin(_FINDINGS)]
    findings = findings.sort_values("difference_kwp", key=Series.abs, ascending=False, kind="stable")
    points = shapely.points(findings[["x", "y"]].to_numpy(float))
    return GeoDataFrame(findings[fields], geometry=grid.to_pixels(points, crs))


class _Cards:
    """Close-ups with captions. The ``arrays`` are in the pixels of ``grid``."""

    def __init__(
        self, arrays: GeoDataFrame, summary: Summary, grid: Georeference, backdrop: Backdrop
    ) -> None:
        self._arrays, self._summary, self._grid = arrays, summary, grid
        self._patches = [*backdrop.panels, *backdrop.close_ups]

    def of_arrays(self) -> dict[str, list[_Figure]]:
        return {
            title: [self._of_array(array) for array in chosen.to_dict("records")]
            for title, chosen in card_arrays(self._arrays).items()
        }

    def of_findings(self, findings: GeoDataFrame) -> dict[str, list[_Figure]]:
        ids, cards = as_text(self._arrays["id"]), {}
        for status, what in _FINDINGS.items():
            cards[f"The largest {what}"] = [
                self._of_finding(finding, self._arrays[ids.isin(_ids_of(finding))])
                for finding in findings[findings["status"] == status].head(CARDS).to_dict("records")
            ]
        return cards

    def _of_array(self, array: Mapping[Any, Any]) -> _Figure:
        lines = [f"{rough(array['kwp'], 2)} kWp, {rough(array['area_m2'], 2)} m²"]
        is_reviewed = bool(self._summary["sample"] and array["reviewed"])
        if self._summary["sample"]:
            lines.append("Checked by a person" if is_reviewed else "Not looked at")
        if array[EXISTENCE] >= 0 and not is_reviewed:
            lines.append(f"Existence probability {min(array[EXISTENCE], 0.99):.0%}")
        lines += [fact[:1].upper() + fact[1:] for fact in known_of(array, self._summary)]
        return self._card(array["geometry"], f"Array {array['id']}", lines)

    def _of_finding(self, finding: Mapping[Any, Any], arrays: GeoDataFrame) -> _Figure:
        title = (
            f"Array {finding['array']}"
            if finding["status"] == "unregistered"
            else f"Plant {finding['plant']}"
        )
        lines = []
        if not isna(finding["register_kwp"]):
            lines.append(f"Registered: {rough(finding['register_kwp'])} kWp")
        if len(arrays):
            lines.append(f"Seen: about {rough(finding['seen_kwp'], 2)} kWp")
        is_seen_by_a_person = self._summary["sample"] and len(arrays) and arrays["reviewed"].all()
        lines.append("Checked by a person" if is_seen_by_a_person else "A lead, not a fact")
        shape = shapely.GeometryCollection(list(shapely.get_parts(arrays.geometry.to_numpy())))
        return self._card(shape if len(arrays) else finding["geometry"], title, lines)

    def _card(self, shape: shapely.Geometry, title: str, lines: list[str]) -> _Figure:
        picture = card_picture(shape, self._patches, self._grid.upright_step())
        if place := _place(self._grid, shape):
            lines = [*lines, place]
        return _Figure(
            embedded(picture, "jpeg"), _page_bounds(shape, self._grid), title[:_MAX_NAME], tuple(lines)
        )


def _ids_of(finding: Mapping[Any, Any]) -> list[str]:
    return [] if isna(finding["array"]) else [finding["array"], *finding["arrays"].split("; ")]


def _page_bounds(shape: shapely.Geometry, grid: Georeference) -> list[int]:
    matrix = page_matrix(grid)
    return [round(one) for one in shapely.transform(shape, lambda xy: xy @ matrix.T).bounds]


def _place(grid: Georeference, shape: shapely.Geometry) -> str | None:
    """Return the latitude and the longitude of a shape, if the map has a position."""
    if not grid.placed:
        return None
    (point,) = grid.project(np.array([shape.centroid]), CRS("EPSG:4326"))
    return f"{point.y:.5f}, {point.x:.5f}"
