"""A map's totals in words, for the terminal and for the report.

A checked map has two kinds of figures, which are never mixed. The estimate is of the truth on all the ground.
The outlines are corrected only where a person looked, and everywhere else they are as the model drew them.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from pvlight.inventory.summary import OUTSIDE_THE_INTERVAL, SampleFigures, Summary
from pvlight.pages import Table, rough

ESTIMATES = {
    "area (m²)": "area_m2_expected",
    "modules": "modules_expected",
    "kWh a year": "kwh_expected",
    "peak kW": "peak_kw_expected",
}
"""The corrected totals besides the capacity, by their headers."""
# Thousands of sheets can each have a warning. These limits on the characters keep the report small.
_MAX_WARNING, _MAX_WARNINGS = 2000, 200_000


def totals_text(summary: Summary) -> str:
    """Return what a terminal shows of a map."""
    if is_checked(summary):
        estimate, outlines = (
            f"\nThe estimate{estimate_table(summary)}",
            f"\nThe outlines{outlines_table(summary)}",
        )
        parts = [estimate, "", *trust(summary), outlines, "", *about_outlines(summary)]
    else:
        parts = [str(outlines_table(summary)), "", *trust(summary), *about_outlines(summary)]
    parts += [*about_register(summary), *assumptions(summary)]
    if count := len(summary["warnings"]) + len(summary.get("file_warnings", [])):
        parts.append(f"The map has {counted(count, 'warning')}, which its report and its summary list.")
    return "\n".join(parts)


def is_checked(summary: Summary) -> bool:
    return summary["interval_method"] == "sample"


def rough_kwp(value: float, interval: Sequence[float] | None) -> tuple[str, str | None]:
    """Format a capacity and its interval to two digits of the interval's width, and to three at most.

    The ends are rounded outwards, so that the interval never reads narrower than it is.
    """
    if not interval:
        return rough(value), None
    low, high = interval
    scale = max(high - low, high / 10)
    return rough(value, 2, scale), f"{rough(low, 2, scale, math.floor)} to {rough(high, 2, scale, math.ceil)}"


def rough_count(count: float) -> str:
    return rough(count, scale=max(count, 100))


def counted(count: int, noun: str) -> str:
    """Return the count with its noun, as in "1 plot" and "1,200 plots"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def headline(summary: Summary) -> str:
    """Return the one figure to quote, with its interval if a sample gives one."""
    if not is_checked(summary):
        return f"{rough(summary['kwp'])} kWp"
    expected, interval = rough_kwp(summary["kwp_expected"] or 0, summary["kwp_interval"])
    return f"{expected} kWp (90% interval: {interval})"


def estimate_table(summary: Summary) -> Table:
    expected, interval = rough_kwp(summary["kwp_expected"] or 0, summary["kwp_interval"])
    cells = {"kWp": expected, "90% interval": interval or ""}
    for header, name in ESTIMATES.items():
        if isinstance(value := summary.get(name), int | float):
            cells[header] = rough_count(value) if header == "modules" else rough(value)
    return Table(list(cells), [list(cells.values())], text_columns=0)


def outlines_table(summary: Summary) -> Table:
    row = [f"{summary['arrays']:,}", rough(summary["area_m2"]), rough_count(summary["modules"])]
    return Table(["arrays", "area (m²)", "modules", "kWp"], [[*row, rough(summary["kwp"])]], text_columns=0)


def trust(summary: Summary) -> Iterator[str]:
    """Yield the capacity, how far it can be trusted, and the next step."""
    if not summary["complete"]:
        parts = counted(len(summary["unreadable"]), "part")
        yield f"The map is incomplete: {parts} of the imagery could not be read."
    if summary["sample"] and is_checked(summary):
        yield from _checked_total(summary, summary["sample"])
    else:
        yield from _unchecked_total(summary)


def _unchecked_total(summary: Summary) -> Iterator[str]:
    total = f"The outlines add up to {headline(summary)}. This total is unchecked"
    if summary["sample"]:
        yield f"{total}, because {summary['no_interval_because']}."
        yield "For an estimate, check the remaining plots with `pvlight check MAP OUT`."
    elif summary["gsd"] is None:
        yield f"{total}: the polygons are taken as they were given."
        yield "For an interval, map the imagery, and then run `pvlight check MAP OUT`."
    else:
        yield f"{total}: false and missed arrays can put it far off."
        yield (
            "The next step is `pvlight check MAP OUT`. It shows a sample of the map to correct in the "
            "browser, and gives the capacity with an interval."
        )
    if summary["interval_method"] == "calibration":
        yield "Do not quote its stored interval: that comes from the calibration alone, and often misses."


def _checked_total(summary: Summary, sample: SampleFigures) -> Iterator[str]:
    squares = f" and {counted(count, 'square')}" if (count := sample.get("squares")) else ""
    checked = counted(sample["plots"], "checked plot") + squares
    yield f"From {checked}, the capacity is estimated at {headline(summary)}."
    yield f"Before the check, the map had {rough(sample['mapped_kwp'])} kWp."
    if sample["precision"] is not None and sample["recall"] is not None:
        yield (
            f"About {sample['precision']:.0%} of the area that the map had outlined is PV (precision), and "
            f"about {sample['recall']:.0%} of the PV was outlined (recall)."
        )
    yield from _larger_sample(sample)
    if summary.get("poor_map") and summary["checkpoint_sha256"]:
        yield (
            "The estimate holds, but the model fits this imagery poorly. The next step is `pvlight adapt MAP "
            "REVIEW OUT`, which turns the checked plots into a better model."
        )


def _larger_sample(sample: SampleFigures) -> Iterator[str]:
    plots, squares = sample["more_plots_to_halve"] or 0, sample.get("more_squares_to_halve", 0)
    more = [counted(count, f"more {kind}") for kind, count in (("plot", plots), ("square", squares)) if count]
    if more:
        yield f"An interval half as wide would take about {' and '.join(more)}."
    if "more_squares_to_halve" in sample:
        totals = {"plots": sample["plots"] + plots, "squares": sample["squares"] + squares}
        flags = " ".join(f"--{name} {max(total, 1)}" for name, total in totals.items())
        yield f"`pvlight sample MAP REVIEW {flags}` adds them to the review."


def about_outlines(summary: Summary) -> Iterator[str]:
    """Yield what the outlines are, and what the footprints, the weather and the earlier map say of them."""
    if is_checked(summary):
        yield (
            "The outlines are no estimate. They are corrected only on the checked ground, and elsewhere they "
            "include false arrays and lack missed ones. Each is rounded to whole modules, and the "
            "estimate is not."
        )
    if summary["method"] and (because := summary["no_existence_because"]):
        yield f"Existence probabilities are not available, because {because}."
    if "buildings" in summary:
        on, off = rough(summary["kwp_on_buildings"]), rough(summary["kwp_off_buildings"])
        buildings = counted(summary["buildings"], "building")
        yield f"Of the outlines, {on} kWp are on {buildings}, and {off} kWp on none."
    if "weather" in summary and not is_checked(summary):
        kwh, peak = rough(summary["kwh_per_year"]), rough(summary["peak_kw"])
        yield f"The outlined arrays yield {kwh} kWh in a typical year, and {peak} kW in their best hour."
    if change := summary.get("change"):
        yield (
            f"Arrays since the earlier map: {change['new']['arrays']:,} new and "
            f"{change['extended']['arrays']:,} extended, which adds {rough(change['added_kwp'])} kWp; "
            f"{change['unchanged']['arrays']:,} unchanged; and {change['gone']['arrays']:,} gone, with "
            f"{rough(change['gone']['kwp'])} kWp."
        )
        if shrunk := change["shrunk"]:
            yield f"Unchanged arrays that are clearly smaller, and have a negative added_m2: {shrunk:,}."
        if unsearched := change["previous_not_searched"]:
            yield f"Earlier arrays that were not searched for, and do not count as gone: {unsearched:,}."


def about_register(summary: Summary) -> Iterator[str]:
    if not (register := summary.get("register")):
        return
    yield (
        f"Plants in the register: {register['matched']:,} matched, {register['other_size']:,} of another "
        f"size, and {register['not_seen']:,} not seen, with {rough(register['not_seen_kwp'])} kWp."
    )
    yield (
        f"Arrays that are not in the register: {register['unregistered']:,}, with about "
        f"{rough(register['unregistered_kwp'])} kWp."
    )
    if excess_kwp := min(register["unplaced_kwp"], register["unregistered_kwp"]):
        yield (
            f"That total may be too high by up to {rough(excess_kwp)} kWp, because it includes any arrays "
            "of the entries without a position of their own."
        )
    if register["at_edge"]:
        yield (
            "Matched plants whose size was not compared, because the edge of the searched ground cuts their "
            f"arrays: {register['at_edge']:,}."
        )
    if register["not_searched"]:
        outside = register["not_searched"] - register["without_position"] - register["at_centre"]
        yield (
            f"Entries that were not searched for: {register['without_position']:,} without a position, "
            f"{register['at_centre']:,} placed at a centre, and {outside:,} outside the searched ground or "
            "at its edge."
        )
    if register["wp_per_m2"]:
        yield (
            f"The matched plants have {register['wp_per_m2']:.0f} Wp for each m² seen from above, and the "
            "findings are valued by that."
        )
    if is_checked(summary):
        yield "A finding on ground that nobody looked at is a lead, not a fact."
    else:
        yield "The map is unchecked, so each finding is a lead, not a fact."


def assumptions(summary: Summary) -> Iterator[str]:
    assumed, tilt = summary["assumptions"], summary["assumptions"]["tilt_deg"]
    module = "{module_length_m:g} × {module_width_m:g} m and {module_wp:g} Wp".format(**assumed)
    if "assumed_tilt_share" not in summary:
        yield f"The counts assume modules of {module}, at a tilt of {tilt:g}°."
    elif share := summary["assumed_tilt_share"]:
        why = summary["assumed_tilt_arrays"]
        yield (
            f"The counts assume modules of {module}. The tilts come from the surface model, but {share:.1%} "
            f"of the capacity rests on an assumed tilt of {tilt:g}°: {counted(why['flat'], 'array')} on "
            f"flat roofs, {why['few_pixels']:,} with too few heights, and {why['poor_fit']:,} with no plane "
            "that fits."
        )
    else:
        yield f"The counts assume modules of {module}. Every tilt comes from the surface model."
    if weather := summary.get("weather"):
        azimuth = weather["assumed_azimuth_deg"]
        facing = (
            "the mix of facings of installed plants" if azimuth is None else f"an azimuth of {azimuth:g}°"
        )
        yield (
            f"The yields are for the weather in {weather['file']}, with losses of "
            f"{weather['losses_percent']:g}%. Shading, snow and the inverters' limits are left out. An array "
            f"without a known facing counts with {facing}."
        )
    if is_checked(summary):
        yield OUTSIDE_THE_INTERVAL
        yield "Nor does it cover outlines that were accepted although they are a little off."
    unfiltered = ", but not out of the interval" if is_checked(summary) else ""
    if assumed["min_area_m2"]:
        yield f"Arrays under {assumed['min_area_m2']:g} m² are left out of the outlines{unfiltered}."
    if summary["min_existence"]:
        doubtful = f"Arrays with an existence probability under {summary['min_existence']:g}"
        yield f"{doubtful} are left out of the outlines{unfiltered}."


def warnings_of(summary: Summary) -> list[str]:
    warnings = [one[:_MAX_WARNING] for one in [*summary["warnings"], *summary.get("file_warnings", [])]]
    count = sum(length <= _MAX_WARNINGS for length in accumulate(map(len, warnings)))
    if count == len(warnings):
        return warnings
    return [*warnings[:count], f"The file summary.json has {counted(len(warnings) - count, 'more warning')}."]
