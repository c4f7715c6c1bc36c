"""An audit's arrays, as a table and in plain sentences."""

from collections.abc import Iterator

from pvlight.capacity.totals import COVERAGE_GROUPS
from pvlight.reports.tables import OUTSIDE_THE_INTERVAL, Audit, Table


def arrays_table(arrays: Audit) -> Table:
    def row(name: str, one: Audit) -> list[str]:
        shares = ("–" if one[key] is None else f"{one[key]:.3f}" for key in ("precision", "recall"))
        return [name, f"{one['found']:,}", f"{one['labelled']:,}", *shares]

    rows = [
        row("{from_m2} to {to_m2} m²".format(**one) if one["to_m2"] else f"from {one['from_m2']} m²", one)
        for one in arrays["by_size"]
    ]
    return Table(["arrays", "found", "labelled", "precision", "recall"], [*rows, row("all", arrays)])


def array_verdict(audit: Audit) -> Iterator[str]:
    arrays = audit["arrays"]
    if because := arrays["no_existence_because"]:
        yield f"Arrays have no chance of being real and no expected capacity, because {because}."
    elif arrays["found"]:
        yield (
            f"An array's chance of being real is off by {arrays['ece']:.1%} (ECE). Its Brier score is "
            f"{arrays['brier']:.3f}, against {arrays['brier_base_rate']:.3f} for one chance for all and "
            f"{arrays['mean_probability']['brier']:.3f} for the mean pixel probability."
        )
    if held := arrays["out_of_fold"]:
        yield "On groups left out of that fit, the ECE is {ece:.1%} and Brier {brier:.3f}.".format(**held)
    if arrays["kwp_error"] is not None:
        error = None if audit["fitted_here"] else arrays["kwp_expected_error"]
        expected = "" if error is None else f", and kwp_expected by {error:+.1%}"
        yield f"In all, kwp misses the labelled capacity by {arrays['kwp_error']:+.1%}{expected}."
    if (sets := arrays["sets_of_ten"]) and sets["interval_width"] is not None:
        yield (
            f"The 90% interval holds the labelled capacity in {arrays['interval_coverage']:.0%} of "
            f"{sets['sets']:,} random sets of ten groups{', which it was fitted to' * audit['fitted_here']}. "
            f"In the median it is {sets['interval_width']:.0%} of that capacity wide, kwp is off by "
            f"{sets['kwp_error']:.1%} and kwp_expected by {sets['kwp_expected_error']:.1%}."
        )
        if audit["groups"] < COVERAGE_GROUPS:
            yield f"Sets of ten out of {audit['groups']} groups are much alike, so that share says little."
        if audit["fitted_here"] and audit["groups"] == audit["tiles"]:
            yield (
                "Each tile counts as a group of its own. If neighbours err together, the interval is too "
                "narrow: name their scenes with data.group_pattern, or in the manifest."
            )
        yield OUTSIDE_THE_INTERVAL
    elif not arrays["no_interval_because"]:
        yield "The capacity's interval is not checked: that takes ten groups, and PV in them."
    elif not because:
        yield f"A capacity has no interval, because {arrays['no_interval_because']}."
