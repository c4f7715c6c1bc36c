"""An audit's findings about whole arrays, as a table and in plain sentences."""

from collections.abc import Iterator

from pvlight.reports.tables import Audit, Table
from pvlight.reports.totals import OUTSIDE_THE_INTERVAL

COVERAGE_GROUPS = 20
"""Sets of ten out of fewer groups overlap too much to judge an interval by."""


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
    """Yield the sentences that summarize the existence probabilities and the capacity."""
    arrays = audit["arrays"]
    if because := arrays["no_existence_because"]:
        yield f"Existence probabilities and the expected capacity are not available, because {because}."
    elif arrays["found"]:
        yield (
            f"The existence probabilities are off by {arrays['ece']:.1%} (ECE). Their Brier score (lower is "
            f"better) is {arrays['brier']:.3g}, compared with {arrays['brier_base_rate']:.3g} for a constant "
            f"guess and {arrays['mean_probability']['brier']:.3g} for the mean pixel probability."
        )
    if held := arrays["out_of_fold"]:
        yield f"On held-out groups, the ECE is {held['ece']:.1%} and the Brier score {held['brier']:.3g}."
    if arrays["kwp_error"] is not None:
        error = None if audit["fitted_here"] else arrays["kwp_expected_error"]
        expected = "" if error is None else f", and kwp_expected by {error:+.1%}"
        yield f"In total, kwp differs from the labelled capacity by {arrays['kwp_error']:+.1%}{expected}."
    if (sets := arrays["sets_of_ten"]) and sets["interval_width"] is not None:
        fitted = ", which it was fitted to" if audit["fitted_here"] else ""
        yield (
            f"The 90% interval covers the labelled capacity in {arrays['interval_coverage']:.0%} of "
            f"{sets['sets']:,} random sets of ten groups{fitted}. Its median width is "
            f"{sets['interval_width']:.0%} of that capacity. The median error of kwp is "
            f"{sets['kwp_error']:.1%}, and that of kwp_expected is {sets['kwp_expected_error']:.1%}."
        )
        if audit["groups"] < COVERAGE_GROUPS:
            yield f"With only {audit['groups']} groups, the sets overlap heavily, so that share says little."
        if audit["fitted_here"] and audit["groups"] == audit["tiles"]:
            yield (
                "Each tile counts as a group of its own. If neighbouring tiles have similar errors, the "
                "interval is too narrow. Make larger groups with data.group_pattern or group_size_m."
            )
        yield OUTSIDE_THE_INTERVAL
    elif not arrays["no_interval_because"]:
        yield "The capacity's interval is not checked, because that needs ten groups and some PV."
    elif not because:
        yield f"The capacity has no interval, because {arrays['no_interval_because']}."
