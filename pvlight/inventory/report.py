"""A map for people to read: its totals in words, its overlay, and its report.

The report is one HTML file that needs no network and stays under 10 MB.
"""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import shapely
from geopandas import GeoDataFrame
from pandas import DataFrame, isna
from PIL import Image

from pvlight.geo.georeference import CRS, Georeference
from pvlight.inventory.array_files import known_of
from pvlight.inventory.arrays import EXISTENCE
from pvlight.inventory.backdrop import Backdrop, Patch
from pvlight.inventory.pictures import card_arrays, card_picture, contact_sheet, overlay, shrunk
from pvlight.inventory.summary import OUTSIDE_THE_INTERVAL, SampleFigures, Summary
from pvlight.inventory.zones import Zones
from pvlight.pages import Table, render, rough

# These limits keep the report small.
_CARDS, _MAX_ZONES, _MAX_BUILDINGS, _MAX_NAME = 8, 200, 20, 200
# All panels together have at most this many pixels, which is about 4 MB even for pure noise.
_PANEL_PIXELS, _MAX_PANEL_PX = 6_000_000, 1800


class Drawing(NamedTuple):
    """The ``overlay`` as a PNG file and the ``report`` as HTML. A stored map may lack either."""

    overlay: bytes | None
    report: str | None


class _Card(NamedTuple):
    array: Mapping[Any, Any]
    known: list[str]
    place: str | None
    picture: Image.Image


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
    """Draw a map's tables over its ``backdrop``, which lies on ``grid``."""
    outlines = grid.to_pixels(arrays.geometry.to_numpy(), arrays.crs)
    arrays = GeoDataFrame(arrays.drop(columns="geometry"), geometry=outlines)
    panels = [_panel(arrays, summary, grid, patch, len(backdrop.panels) == 1) for patch in backdrop.panels]
    panel_side = min(_MAX_PANEL_PX, math.isqrt(_PANEL_PIXELS // len(panels)))
    png = io.BytesIO()
    with ThreadPoolExecutor(1) as other_core:
        saved = other_core.submit(contact_sheet(panels).save, png, "png", compress_level=1)
        cards = {
            title: [_card(array, summary, grid, backdrop) for array in chosen.to_dict("records")]
            for title, chosen in card_arrays(arrays).items()
        }
        page = render(
            "map.html",
            summary=summary,
            version=version("pvlight"),
            is_checked=_is_checked(summary),
            headline=_headline(summary),
            trust=_trust(summary),
            warnings=[*summary["warnings"], *summary.get("file_warnings", [])],
            assumptions=_assumptions(summary),
            findings=list(_findings(summary)),
            totals=_totals_table(summary),
            zones=None if zones is None else _zones_table(zones, _is_checked(summary)),
            zone_count=0 if zones is None else len(zones),
            zone_reasons=_zone_reasons(zones) if _is_checked(summary) else [],
            buildings=None if buildings is None else _buildings_table(buildings),
            panels=[shrunk(panel, panel_side) for panel in panels],
            cards=cards,
        )
        saved.result()
    return Drawing(png.getvalue(), page)


def totals_text(summary: Summary) -> str:
    """Return what a terminal shows of a map."""
    sentences = [*_trust(summary), *_findings(summary), *_assumptions(summary)]
    return "\n".join([str(_totals_table(summary)), "", *sentences])


def rough_kwp(value: float, interval: Sequence[float] | None) -> tuple[str, str | None]:
    """Format a capacity and its interval to two digits of the interval's width, and to three at most.

    The ends are rounded outwards, so that the interval never reads narrower than it is.
    """
    if not interval:
        return rough(value), None
    low, high = interval
    scale = max(high - low, high / 10)
    return rough(value, 2, scale), f"{rough(low, 2, scale, math.floor)} to {rough(high, 2, scale, math.ceil)}"


def _is_checked(summary: Summary) -> bool:
    return summary["interval_method"] == "sample"


def _headline(summary: Summary) -> str:
    """Return the one figure to quote, with its interval if a sample gives one."""
    if not _is_checked(summary):
        return f"{rough(summary['kwp'])} kWp"
    expected, interval = rough_kwp(summary["kwp_expected"] or 0, summary["kwp_interval"])
    return f"{expected} kWp (90% interval: {interval})"


def _trust(summary: Summary) -> Iterator[str]:
    """Yield the capacity, and how far it can be trusted."""
    if not summary["complete"]:
        yield f"The map is incomplete: {len(summary['unreadable']):,} sheet(s) could not be read."
    if summary["sample"] and _is_checked(summary):
        yield from _checked_total(summary, summary["sample"])
    else:
        yield from _unchecked_total(summary)
    if summary["method"] and (because := summary["no_existence_because"]):
        yield f"Existence probabilities are not available, because {because}."


def _unchecked_total(summary: Summary) -> Iterator[str]:
    total = f"The outlines add up to {_headline(summary)}. This total is unchecked"
    if summary["sample"]:
        yield f"{total}, because {summary['no_interval_because']}."
        yield "Check more plots, and run `pvlight estimate` again. `pvlight sample` draws further ones."
    elif summary["gsd"] is None:
        yield f"{total}: the polygons are taken as they were given."
        yield "For an interval, map the imagery, then run `pvlight sample` and `pvlight estimate`."
    else:
        yield f"{total}: false and missed arrays can put it far off."
        yield (
            "To check it, draw plots with `pvlight sample MAP OUT`, correct them, and run "
            "`pvlight estimate`, which gives the capacity with an interval."
        )
    if summary["interval_method"] == "calibration":
        yield "Do not quote its stored interval: that comes from the calibration alone, and often misses."


def _checked_total(summary: Summary, sample: SampleFigures) -> Iterator[str]:
    yield f"From {sample['plots']:,} checked plots, the capacity is estimated at {_headline(summary)}."
    yield (
        f"Before the check, the map had {rough(sample['mapped_kwp'])} kWp. The outlines now add up to "
        f"{rough(summary['kwp'])} kWp, but they are corrected only inside the checked plots."
    )
    if sample["precision"] is not None and sample["recall"] is not None:
        yield (
            f"About {sample['precision']:.0%} of the area that the map had outlined is PV (precision), and "
            f"about {sample['recall']:.0%} of the PV was outlined (recall)."
        )
    if more := sample["more_plots_to_halve"]:
        yield f"About {more:,} more plots would halve the interval."


def _findings(summary: Summary) -> Iterator[str]:
    """Yield what the footprints, the weather and the earlier map say about the outlines."""
    if "buildings" in summary:
        on, off = rough(summary["kwp_on_buildings"]), rough(summary["kwp_off_buildings"])
        yield f"Of the outlines, {on} kWp are on {summary['buildings']:,} buildings, and {off} kWp on none."
    if "weather" in summary:
        kwh, peak = rough(summary["kwh_per_year"]), rough(summary["peak_kw"])
        yield f"The outlined arrays yield {kwh} kWh in a typical year, and {peak} kW in their best hour."
    if change := summary.get("change"):
        yield (
            f"Since the earlier map, {change['new']['arrays']:,} arrays are new and "
            f"{change['extended']['arrays']:,} are extended, which adds {rough(change['added_kwp'])} kWp. "
            f"{change['unchanged']['arrays']:,} are unchanged, and {change['gone']['arrays']:,} with "
            f"{rough(change['gone']['kwp'])} kWp are gone."
        )
        if shrunk := change["shrunk"]:
            yield f"{shrunk:,} of the unchanged arrays are clearly smaller: their added_m2 is negative."
        if unsearched := change["previous_not_searched"]:
            yield f"{unsearched:,} earlier arrays were not searched for, and do not count as gone."


def _assumptions(summary: Summary) -> Iterator[str]:
    assumed, tilt = summary["assumptions"], summary["assumptions"]["tilt_deg"]
    module = "{module_length_m:g} × {module_width_m:g} m and {module_wp:g} Wp".format(**assumed)
    if "assumed_tilt_share" not in summary:
        yield f"The counts assume modules of {module}, at a tilt of {tilt:g}°."
        if not tilt:
            yield "On roofs of 35°, that makes the capacity 18% too low. Give --dsm, or the usual --tilt."
    elif share := summary["assumed_tilt_share"]:
        why = summary["assumed_tilt_arrays"]
        yield (
            f"The counts assume modules of {module}. The tilts come from the surface model, but {share:.1%} "
            f"of the capacity rests on an assumed tilt of {tilt:g}°: {why['flat']:,} arrays are on flat "
            f"roofs, {why['few_pixels']:,} have too few heights, and {why['poor_fit']:,} fit no plane."
        )
    else:
        yield f"The counts assume modules of {module}. Every tilt comes from the surface model."
    if weather := summary.get("weather"):
        facing = "south" if weather["assumed_azimuth_deg"] else "north"
        yield (
            f"The yields are for the weather in {weather['file']}, with losses of "
            f"{weather['losses_percent']:g}%. Shading, snow and the inverters' limits are left out. An array "
            f"without a known facing is taken to face {facing}."
        )
    if _is_checked(summary):
        yield OUTSIDE_THE_INTERVAL
    unfiltered = ", but not out of the interval" if _is_checked(summary) else ""
    if assumed["min_area_m2"]:
        yield f"Arrays under {assumed['min_area_m2']:g} m² are left out of the outlines{unfiltered}."
    if summary["min_existence"]:
        doubtful = f"Arrays with an existence probability under {summary['min_existence']:g}"
        yield f"{doubtful} are left out of the outlines{unfiltered}."


def _totals_table(summary: Summary) -> Table:
    modules = summary["modules"]
    row = f"{summary['arrays']:,}", rough(summary["area_m2"]), rough(modules, scale=max(modules, 100))
    return Table(["arrays", "area (m²)", "modules", "kWp"], [[*row, rough(summary["kwp"])]], text_columns=0)


def _zones_table(zones: DataFrame, is_checked: bool) -> Table:
    yields = {"kWh a year": "kwh_per_year", "peak kW": "peak_kw"} if "peak_kw" in zones else {}
    estimates = ["kWp expected", "90% interval"] if is_checked else []
    headers = ["zone", "mapped", "arrays", "kWp outlined", *estimates, *yields]
    shown = zones if len(zones) <= _MAX_ZONES else zones.nlargest(_MAX_ZONES, "kwp")
    rows = []
    for zone in shown.to_dict("records"):
        name = zone["zone"][:_MAX_NAME]
        if isna(zone["arrays"]):
            rows.append([name, "not mapped", *[""] * (len(headers) - 2)])
            continue
        share = "" if isna(zone["mapped_share"]) else f"{zone['mapped_share']:.0%}"
        row = [name, share, f"{zone['arrays']:,}", rough(zone["kwp"])]
        if is_checked:
            interval = None if isna(zone["kwp_low"]) else (zone["kwp_low"], zone["kwp_high"])
            expected, ends = rough_kwp(zone["kwp_expected"], interval)
            row += [expected, ends or ""]
        rows.append([*row, *(rough(zone[column]) for column in yields.values())])
    return Table(headers, rows)


def _zone_reasons(zones: DataFrame | None) -> list[str]:
    return [] if zones is None else list(zones["no_interval_because"].dropna().unique())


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
        caption = f"{len(arrays):,} arrays, {_headline(summary)}"
        if not _is_checked(summary):
            caption += ", unchecked"
    else:
        area = shapely.box(*patch.bounds)
        arrays, place = arrays[arrays.intersects(area)], _place(grid, area) or "One part"
        caption = f"{place}: {len(arrays):,} arrays, outlined as {rough(arrays['kwp'].sum())} kWp"
    if not summary["complete"]:
        caption += " (incomplete)"
    # An array that a person added has no existence probability, and is drawn as a sure one.
    shades = arrays[EXISTENCE].fillna(1).to_numpy() if arrays[EXISTENCE].notna().any() else None
    inches = 10 if is_whole_map else 6
    return overlay(patch, arrays.geometry.to_numpy(), shades, grid.upright_step(), caption, inches)


def _card(array: Mapping[Any, Any], summary: Summary, grid: Georeference, backdrop: Backdrop) -> _Card:
    outline = array["geometry"]
    picture = card_picture(outline, [*backdrop.panels, *backdrop.close_ups], grid.upright_step())
    return _Card(array, list(known_of(array, summary)), _place(grid, outline), picture)


def _place(grid: Georeference, shape: shapely.Geometry) -> str | None:
    """Return the latitude and the longitude of a shape, if the map has a position."""
    if not grid.placed:
        return None
    (point,) = grid.project(np.array([shape.centroid]), CRS("EPSG:4326"))
    return f"{point.y:.5f}, {point.x:.5f}"
