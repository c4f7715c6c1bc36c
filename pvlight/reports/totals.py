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
