"""A map's totals in words, and its report.

A map's report, as one HTML file that needs no network and stays under 10 MB.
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

from pvlight.geo.exports import known_of
from pvlight.geo.georeference import CRS, Georeference
from pvlight.inventory.arrays import EXISTENCE
from pvlight.inventory.pictures import Backdrop, Patch, card_picture, contact_sheet, overlay
from pvlight.pages import OUTSIDE_THE_INTERVAL, Table, render, rough, rough_kwp

Summary = Mapping[str, Any]


def totals_table(summary: Summary) -> Table:
    modules = summary["modules"]
    row = f"{summary['arrays']:,}", rough(summary["area_m2"]), rough(modules, scale=max(modules, 100))
    return Table(["arrays", "area (m²)", "modules", "kWp"], [[*row, rough(summary["kwp"])]], text_columns=0)


def totals_text(summary: Summary) -> str:
    # A map of the first release has none of these fields.
    method = summary["kwp_interval"] and "calibration"
    summary = {"headline": "kwp", "sample": None, "interval_method": method, **summary}
    return "\n".join(
        [str(totals_table(summary)), "", *trust(summary), *findings(summary), *assumptions(summary)]
    )


def headline(summary: Summary) -> str:
    """Return the one figure to quote, with its interval if that belongs to it."""
    if summary["headline"] == "kwp":
        return f"{rough(summary['kwp'])} kWp"
    expected, interval = rough_kwp(summary["kwp_expected"], summary["kwp_interval"])
    return f"{expected} kWp (90% interval: {interval})" if interval else f"{expected} kWp"


def trust(summary: Summary) -> Iterator[str]:
    """Yield the capacity, and how far it can be trusted."""
    if not summary["complete"]:
        yield f"The map is incomplete: {len(summary['unreadable']):,} sheet(s) could not be read."
    if summary["sample"]:
        yield from _by_sample(summary, summary["sample"])
    elif summary["headline"] == "kwp_expected":
        yield f"Allowing for false and missed arrays, the calibration expects {headline(summary)}."
    else:
        yield f"The outlines add up to {headline(summary)}."
        if summary["kwp_interval"]:
            expected, interval = rough_kwp(summary["kwp_expected"], summary["kwp_interval"])
            yield (
                f"Allowing for false and missed arrays, the calibration expects {expected} kWp (90% "
                f"interval: {interval}). Its data does not show that this is nearer the truth than the sum."
            )
    if summary["interval_method"] == "calibration":
        yield (
            "The interval holds only for imagery like the calibration data. For one that holds on any "
            "imagery, check a sample of the map: `pvlight sample MAP OUT`."
        )
    if not summary["kwp_interval"]:
        yield f"There is no interval, because {summary['no_interval_because']}."
    if summary["method"] and (because := summary["no_existence_because"]):
        yield f"Existence probabilities are not available, because {because}."


def _by_sample(summary: Summary, sample: Summary) -> Iterator[str]:
    yield f"From {sample['plots']:,} checked plots, the capacity is estimated at {headline(summary)}."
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


def findings(summary: Summary) -> Iterator[str]:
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


def assumptions(summary: Summary) -> Iterator[str]:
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
    if summary["kwp_interval"]:
        yield OUTSIDE_THE_INTERVAL
    unfiltered = ", but not out of the interval" if summary["kwp_interval"] else ""
    if assumed["min_area_m2"]:
        yield f"Arrays under {assumed['min_area_m2']:g} m² are left out of the outlines{unfiltered}."
    if summary["min_existence"]:
        doubtful = f"Arrays with an existence probability under {summary['min_existence']:g}"
        yield f"{doubtful} are left out of the outlines{unfiltered}."


_MAX_ZONES, _MAX_BUILDINGS = 200, 20
# All panels together have at most this many pixels, which is about 4 MB even for pure noise.
_PANEL_PIXELS, _MAX_PANEL_PX = 6_000_000, 1800


class Card(NamedTuple):
    array: Mapping[Any, Any]
    known: list[str]
    place: str | None
    picture: Image.Image


def map_page(
    summary: Summary,
    zones: DataFrame | None,
    buildings: DataFrame | None,
    panels: Sequence[Image.Image],
    cards: Mapping[str, list[Card]],
) -> str:
    side, small = min(_MAX_PANEL_PX, math.isqrt(_PANEL_PIXELS // len(panels))), [one.copy() for one in panels]
    for panel in small:
        panel.thumbnail((side, side))
    shown = zones if zones is None or len(zones) <= _MAX_ZONES else zones.nlargest(_MAX_ZONES, "kwp")
    reasons = [] if shown is None else list(shown["no_interval_because"].dropna().unique()[:5])
    return render(
        "map.html",
        summary=summary,
        version=version("pvlight"),
        headline=headline(summary),
        trust=trust(summary),
        assumptions=assumptions(summary),
        findings=list(findings(summary)),
        buildings=None if buildings is None else _buildings_table(buildings),
        totals=totals_table(summary),
        zones=None if shown is None else _zones_table(shown, summary["headline"] == "kwp_expected"),
        zone_count=0 if zones is None else len(zones),
        zone_reasons=[reason for reason in reasons if reason != summary["no_interval_because"]],
        panels=small,
        cards=cards,
    )


def _zones_table(zones: DataFrame, trusts_expected: bool) -> Table:
    rows, yields = [], {"kWh a year": "kwh_per_year", "peak kW": "peak_kw"} if "peak_kw" in zones else {}
    for zone in zones.to_dict("records"):
        if isna(zone["arrays"]):
            rows.append([zone["zone"][:200], "not mapped", *[""] * (4 + len(yields))])
            continue
        interval = None if isna(zone["kwp_low"]) else (zone["kwp_low"], zone["kwp_high"])
        is_shown = (interval or trusts_expected) and not isna(zone["kwp_expected"])
        expected, ends = ("", None) if not is_shown else rough_kwp(zone["kwp_expected"], interval)
        share = "" if isna(zone["mapped_share"]) else f"{zone['mapped_share']:.0%}"
        rows.append(
            [zone["zone"][:200], share, f"{zone['arrays']:,}", rough(zone["kwp"]), expected, ends or ""]
        )
        rows[-1] += [rough(zone[name]) for name in yields.values()]
    return Table(["zone", "mapped", "arrays", "kWp outlined", "kWp expected", "90% interval", *yields], rows)


def _buildings_table(buildings: DataFrame) -> Table:
    figures = {"kWp": "kwp"} | ({"kWh a year": "kwh_per_year"} if "kwh_per_year" in buildings else {})
    rows = [
        [one["building"][:200], *(rough(one[name]) for name in figures.values())]
        for one in buildings.nlargest(_MAX_BUILDINGS, "kwp").to_dict("records")
    ]
    return Table(["building", *figures], rows)


_CARDS = 8


def card_arrays(arrays: GeoDataFrame) -> dict[str, GeoDataFrame]:
    """Choose the arrays to show: the largest, and those with the most capacity that may be false."""
    chosen = {"The largest arrays": arrays.nlargest(_CARDS, "area_m2")}
    # Another tool's probability raster has only the pixels' probabilities to go by.
    doubt = 1 - arrays[EXISTENCE].fillna(arrays["mean_probability"])
    at_risk = (doubt * arrays["area_m2"] ** 0.5)[doubt > 0].drop(
        chosen["The largest arrays"].index, errors="ignore"
    )
    return chosen | {"The most doubtful of the other arrays": arrays.loc[at_risk.nlargest(_CARDS).index]}


def present(
    arrays: GeoDataFrame,
    zones: DataFrame | None,
    buildings: DataFrame | None,
    summary: Mapping[str, Any],
    grid: Georeference,
    backdrop: Backdrop,
) -> tuple[bytes, str]:
    """Return the overlay as a PNG file and the report as HTML. The ``arrays`` are in pixels of ``grid``."""
    step, patches = grid.upright_step(), [*backdrop.panels, *backdrop.close_ups]
    panels = [_panel(arrays, summary, grid, patch, len(backdrop.panels) == 1) for patch in backdrop.panels]
    png = io.BytesIO()
    with ThreadPoolExecutor(1) as other_core:
        saved = other_core.submit(contact_sheet(panels).save, png, "png", compress_level=1)
        cards = {
            title: [
                Card(
                    one,
                    list(known_of(one, summary)),
                    _place(grid, one["geometry"]),
                    card_picture(one["geometry"], patches, step),
                )
                for one in chosen.to_dict("records")
            ]
            for title, chosen in card_arrays(arrays).items()
        }
        page = map_page(summary, zones, buildings, panels, cards)
        saved.result()
    return png.getvalue(), page


def _panel(
    arrays: GeoDataFrame, summary: Mapping[str, Any], grid: Georeference, patch: Patch, is_whole_map: bool
) -> Image.Image:
    bounds, picture = patch
    if is_whole_map:
        caption = f"{len(arrays):,} arrays, {headline(summary)}"
    else:
        arrays = arrays[arrays.intersects(shapely.box(*bounds))]
        place = _place(grid, shapely.box(*bounds)) or "One part"
        caption = f"{place}: {len(arrays):,} arrays, outlined as {rough(arrays['kwp'].sum())} kWp"
    caption += "" if summary["complete"] else " (incomplete)"
    # An array that a person added has no existence probability, and is drawn as a sure one.
    shades = arrays[EXISTENCE].fillna(1).to_numpy() if arrays[EXISTENCE].notna().any() else None
    side = 10 if is_whole_map else 6
    return overlay(picture, bounds, arrays.geometry.to_numpy(), shades, grid.upright_step(), caption, side)


def _place(grid: Georeference, shape: shapely.Geometry) -> str | None:
    (point,) = grid.project(np.array([shape.centroid]), CRS("EPSG:4326"))
    return f"{point.y:.5f}, {point.x:.5f}" if grid.placed else None
