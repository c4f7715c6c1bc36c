"""An audit's findings in plain sentences."""

from collections.abc import Iterator

from pvlight.reports.array_findings import capacity_verdict
from pvlight.reports.tables import Audit

_NAMES = {"temperature": "temperature scaling", "platt": "Platt scaling", "isotonic": "isotonic regression"}


def verdict(audit: Audit) -> Iterator[str]:
    """Yield the sentences that summarize the audit: first the capacity, then the pixels."""
    yield from capacity_verdict(audit)
    method, point = audit["method"], audit["threshold"]
    in_use, raw = audit["methods"][method], audit["methods"]["raw"]
    intervals = audit["intervals"] or {}

    def with_interval(value: float, spec: str, name: str) -> str:
        """Format ``value``, followed by its bootstrap interval if it has one."""
        ends = intervals.get(name)
        return format(value, spec) + (f" ({ends[0]:{spec}} to {ends[1]:{spec}})" if ends else "")

    if audit["unreliable"]:
        yield f"Do not rely on this calibration: {audit['unreliable']}."
    ece = with_interval(in_use["ece"], ".2%", "ece")
    if method == "raw":
        yield f"No calibration is in use. Over all pixels, the raw probabilities are off by {ece} (ECE)."
    else:
        yield (
            f"With {_NAMES[method]}, the probabilities are off by {ece} over all pixels (ECE). "
            f"Before calibration, they are off by {raw['ece']:.2%}."
        )
    if in_use["foreground_ece"] is not None:
        yield (
            f"Among the pixels that might be PV (foreground ECE), they are off by "
            f"{with_interval(in_use['foreground_ece'], '.1%', 'foreground_ece')}, "
            f"and in the worst bin by {in_use['mce']:.1%}."
        )
    if in_use["area_ratio"] is not None:
        area = with_interval(in_use["area_ratio"], ".0%", "area_ratio")
        yield f"The probabilities add up to {area} of the labelled PV area."
        iou, (low, high) = with_interval(point["iou"], ".3f", "iou"), audit["threshold_range"]
        yield (
            f"At the threshold {point['value']:.3f}, the IoU with the labels is {iou}: "
            f"{point['precision']:.0%} of what is found is labelled PV, and {point['recall']:.0%} of the PV "
            f"is found. On these pixels, thresholds from {low:.3f} to {high:.3f} come within 0.001 of "
            "the best IoU."
        )
        if method != "raw" and not audit["fitted_here"]:
            yield "The operating points were chosen on the calibration data, and may not be the best here."
    if audit["fitted_here"]:
        temperature = with_interval(audit["methods"]["temperature"]["temperature"], ".3f", "temperature")
        best = with_interval(audit["operating_points"]["max-iou"]["value"], ".3f", "threshold")
        yield f"The fit gives T* = {temperature} and τ* = {best}."
        yield "These figures come from the pixels used for the fit. " + _out_of_fold(in_use["out_of_fold"])
    if better := audit["better_method"]:
        yield (
            f"On groups that it was not fitted to, {_NAMES[better]} has a clearly lower NLL than "
            f"{_NAMES[method]}. For imagery like this, use --method {better}."
        )
    if intervals:
        yield f"The ranges in brackets are 95% bootstrap intervals over {audit['groups']:,} groups."
    else:
        yield f"These figures have no intervals, because {audit['no_intervals_because']}."


def _out_of_fold(held: Audit | None) -> str:
    if held is None:
        return "Cross-validation is not possible, because it needs at least two groups with PV."
    foreground_ece = held["foreground_ece"]
    foreground = "" if foreground_ece is None else f", the foreground ECE {foreground_ece:.1%}"
    return (
        f"On groups left out of the fit, the ECE is {held['ece']:.2%}{foreground}, "
        f"the summed area {held['area_ratio']:.0%} and the IoU {held['iou']:.3f}."
    )
