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


def capacity_verdict(audit: Audit) -> Iterator[str]:
    """Yield the error of the capacity, which is the figure that users act on."""
    arrays = audit["arrays"]
    if (error := arrays["kwp_error"]) is not None:
        yield f"The capacity of the outlines (kwp) is {_too(error)} than the labelled capacity."
        if not audit["fitted_here"] and (expected := arrays["kwp_expected_error"]) is not None:
            better = "better" if abs(expected) < abs(error) else "no better"
            yield f"The expected capacity (kwp_expected) is {_too(expected)}, which is {better}."


def _too(error: float) -> str:
    return f"{abs(error):.1%} {'higher' if error > 0 else 'lower'}"


def array_verdict(audit: Audit) -> Iterator[str]:
    """Yield the sentences that summarize the existence probabilities and the capacity's interval."""
    arrays = audit["arrays"]
    if because := arrays["no_existence_because"]:
        yield f"Existence probabilities and the expected capacity are not available, because {because}."
    elif arrays["found"]:
        brier, constant = arrays["brier"], arrays["brier_base_rate"]
        yield (
            f"The existence probabilities are off by {arrays['ece']:.1%} (ECE). Their Brier score is "
            f"{brier:.3g}, which is {'better' if brier < constant else 'no better'} than a constant guess "
            f"({constant:.3g}). The mean pixel probability scores {arrays['mean_probability']['brier']:.3g}."
        )
    if held := arrays["out_of_fold"]:
        yield f"On held-out groups, the ECE is {held['ece']:.1%} and the Brier score {held['brier']:.3g}."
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
