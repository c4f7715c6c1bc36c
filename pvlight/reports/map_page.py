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

_MAX_ZONES = 200
# All panels together have at most this many pixels, which is about 4 MB even for pure noise.
_PANEL_PIXELS, _MAX_PANEL_PX = 6_000_000, 1800


class Card(NamedTuple):
    array: Mapping[Any, Any]
    place: str | None
    picture: Image.Image


def map_page(
    summary: totals.Summary,
    zones: DataFrame | None,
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
        totals=totals.totals_table(summary),
        zones=None if shown is None else _zones_table(shown, summary["headline"] == "kwp_expected"),
        zone_count=0 if zones is None else len(zones),
        zone_reasons=[reason for reason in reasons if reason != summary["no_interval_because"]],
        panels=small,
        cards=cards,
    )


def _zones_table(zones: DataFrame, trusts_expected: bool) -> Table:
    rows = []
    for zone in zones.to_dict("records"):
        if isna(zone["arrays"]):
            rows.append([zone["zone"][:200], "not mapped", "", "", "", ""])
            continue
        interval = None if isna(zone["kwp_low"]) else (zone["kwp_low"], zone["kwp_high"])
        is_shown = (interval or trusts_expected) and not isna(zone["kwp_expected"])
        expected, ends = ("", None) if not is_shown else rough_kwp(zone["kwp_expected"], interval)
        share = "" if isna(zone["mapped_share"]) else f"{zone['mapped_share']:.0%}"
        rows.append(
            [zone["zone"][:200], share, f"{zone['arrays']:,}", rough(zone["kwp"]), expected, ends or ""]
        )
    return Table(["zone", "mapped", "arrays", "kWp outlined", "kWp expected", "90% interval"], rows)
