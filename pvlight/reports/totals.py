"""A map's capacity and how far it can be trusted, in words: for the terminal, the report and the overlay."""

from collections.abc import Iterator, Mapping
from typing import Any

from pvlight.reports.rounding import rough, rough_kwp
from pvlight.reports.tables import Table

Summary = Mapping[str, Any]

OUTSIDE_THE_INTERVAL = "The interval does not cover errors in the assumed tilt and module power."


def totals_table(summary: Summary) -> Table:
    modules = summary["modules"]
    row = f"{summary['arrays']:,}", rough(summary["area_m2"]), rough(modules, scale=max(modules, 100))
    return Table(["arrays", "area (m²)", "modules", "kWp"], [[*row, rough(summary["kwp"])]], text_columns=0)


def totals_text(summary: Summary) -> str:
    # A map of the first release has none of these fields.
    method = summary["kwp_interval"] and "calibration"
    summary = {"headline": "kwp", "sample": None, "interval_method": method, **summary}
    return "\n".join([str(totals_table(summary)), "", *trust(summary), *assumptions(summary)])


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


def assumptions(summary: Summary) -> Iterator[str]:
    assumed = summary["assumptions"]
    yield (
        "The counts assume modules of {module_length_m:g} × {module_width_m:g} m and {module_wp:g} Wp, "
        "at a tilt of {tilt_deg:g}°."
    ).format(**assumed)
    if not assumed["tilt_deg"]:
        yield "On roofs of 35°, that makes the capacity 18% too low. Set the usual tilt with --tilt."
    if summary["kwp_interval"]:
        yield OUTSIDE_THE_INTERVAL
    unfiltered = ", but not out of the interval" if summary["kwp_interval"] else ""
    if assumed["min_area_m2"]:
        yield f"Arrays under {assumed['min_area_m2']:g} m² are left out of the outlines{unfiltered}."
    if summary["min_existence"]:
        doubtful = f"Arrays with an existence probability under {summary['min_existence']:g}"
        yield f"{doubtful} are left out of the outlines{unfiltered}."
