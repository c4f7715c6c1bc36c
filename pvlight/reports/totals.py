"""A map's totals in words: for the terminal, a notebook and the overlay's caption."""

import base64
import html
from collections.abc import Iterator, Mapping
from typing import Any

from pvlight.reports.tables import Table

Summary = Mapping[str, Any]

OUTSIDE_THE_INTERVAL = "The interval does not cover errors in the assumed tilt and module power."


def totals_text(summary: Summary) -> str:
    totals = "{arrays:,} {area_m2:,.1f} {modules:,} {kwp:,.1f}".format(**summary).split()
    table = Table(["arrays", "area (m²)", "modules", "kWp"], [totals], text_columns=0)
    return "\n".join([str(table), "", *_sentences(summary)])


def totals_html(summary: Summary, overlay_png: bytes | None) -> str:
    text = "\n".join([totals_text(summary), *(f"Warning: {one}" for one in summary["warnings"])])
    page = f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'
    if overlay_png:
        source = f"data:image/png;base64,{base64.b64encode(overlay_png).decode()}"
        page += f'<img src="{source}" alt="The outlines of the arrays" style="max-width: 100%">'
    return page


def caption(summary: Summary) -> str:
    text = "{arrays:,} arrays, {area_m2:,.0f} m², {modules:,} modules, {kwp:,.1f} kWp".format(**summary)
    if summary["kwp_expected"] is not None:
        text += f"; expected {summary['kwp_expected']:,.1f}"
    if summary["kwp_interval"]:
        text += " (90%: {:,.1f} to {:,.1f})".format(*summary["kwp_interval"])
    return text if summary["complete"] else f"{text} (incomplete)"


def _sentences(summary: Summary) -> Iterator[str]:
    if summary["kwp_expected"] is not None:
        expected = f"Allowing for false and missed arrays, expect {summary['kwp_expected']:,.1f} kWp"
        if interval := summary["kwp_interval"]:
            yield "{}, with a 90% interval of {:,.1f} to {:,.1f} kWp.".format(expected, *interval)
            yield OUTSIDE_THE_INTERVAL
        else:
            yield f"{expected}. There is no interval, because {summary['no_interval_because']}."
    elif summary["method"] and (because := summary["no_existence_because"]):
        yield f"Existence probabilities and an expected capacity are not available, because {because}."
    yield (
        "The counts assume modules of {module_length_m:g} × {module_width_m:g} m and {module_wp:g} Wp at a "
        "tilt of {tilt_deg:g}°. Arrays under {min_area_m2:g} m² are left out.".format(
            **summary["assumptions"]
        )
    )
    if summary["min_existence"]:
        yield f"Arrays with an existence probability under {summary['min_existence']:g} are left out too."
    if not summary["assumptions"]["tilt_deg"]:
        yield "On roofs of 35°, that makes the capacity 18% too low. Set the usual tilt with --tilt."
    if not summary["complete"]:
        yield f"The map is incomplete: {len(summary['unreadable']):,} sheet(s) could not be read."
