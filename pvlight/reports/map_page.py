"""A map's report, as one HTML file that needs no network and stays under 10 MB."""

import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from pandas import DataFrame, isna
from PIL import Image

from pvlight.reports import totals
from pvlight.reports.html import render
from pvlight.reports.rounding import rough, rough_kwp
from pvlight.reports.tables import Table

_MAX_ZONES, _MAX_BUILDINGS = 200, 20
# All panels together have at most this many pixels, which is about 4 MB even for pure noise.
_PANEL_PIXELS, _MAX_PANEL_PX = 6_000_000, 1800


class Card(NamedTuple):
    array: Mapping[Any, Any]
    known: list[str]
    place: str | None
    picture: Image.Image


def map_page(
    summary: totals.Summary,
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
        headline=totals.headline(summary),
        trust=totals.trust(summary),
        assumptions=totals.assumptions(summary),
        findings=list(totals.findings(summary)),
        buildings=None if buildings is None else _buildings_table(buildings),
        totals=totals.totals_table(summary),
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
