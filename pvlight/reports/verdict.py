"""An audit's findings in plain sentences."""

from collections.abc import Iterator

from pvlight.reports.tables import Audit

_NAMES = {"temperature": "temperature scaling", "platt": "Platt scaling", "isotonic": "isotonic regression"}


def verdict(audit: Audit) -> Iterator[str]:
    method, point = audit["method"], audit["threshold"]
    own, raw = audit["methods"][method], audit["methods"]["raw"]
    intervals = audit["intervals"] or {}

    def stated(value: float, spec: str, name: str) -> str:
        ends = intervals.get(name)
        return format(value, spec) + (f" ({ends[0]:{spec}} to {ends[1]:{spec}})" if ends else "")

    if audit["unreliable"]:
        yield f"Do not rely on this calibration: {audit['unreliable']}."
    ece = stated(own["ece"], ".2%", "ece")
    if method == "raw":
        yield f"No calibration is in use. Over all pixels, the raw probabilities are off by {ece} (ECE)."
    else:
        yield (
            f"With {_NAMES[method]}, the probabilities are off by {ece} over all pixels (ECE). "
            f"Raw, they are off by {raw['ece']:.2%}."
        )
    if own["foreground_ece"] is not None:
        yield (
            f"Among the pixels that might be PV they are off by "
            f"{stated(own['foreground_ece'], '.1%', 'foreground_ece')}, "
            f"and in the worst bin by {own['mce']:.1%}."
        )
    if own["area_ratio"] is not None:
        yield f"Summed, they give {stated(own['area_ratio'], '.0%', 'area_ratio')} of the labelled PV area."
        iou, (low, high) = stated(point["iou"], ".3f", "iou"), audit["threshold_range"]
        yield (
            f"Cut at {point['value']:.3f}, they match the labels at IoU {iou}: "
            f"{point['precision']:.0%} of what is found is labelled PV, and {point['recall']:.0%} of the PV "
            f"is found. The best thresholds for these very pixels, to 0.001 in IoU, run from {low:.3f} "
            f"to {high:.3f}."
        )
        if method != "raw" and not audit["fitted_here"]:
            yield "The operating points were chosen on the calibration's data, so need not be the best here."
    if audit["fitted_here"]:
        temperature = stated(audit["methods"]["temperature"]["temperature"], ".3f", "temperature")
        best = stated(audit["operating_points"]["max-iou"]["value"], ".3f", "threshold")
        yield f"The fit gives T* = {temperature} and τ* = {best}."
        yield "Those figures come from the pixels that it was fitted to. " + _out_of_fold(own["out_of_fold"])
    if better := audit["better_method"]:
        yield (
            f"On groups that it was not fitted to, {_NAMES[better]} has a clearly lower NLL than "
            f"{_NAMES[method]}. For imagery like this, use --method {better}."
        )
    if intervals:
        yield f"The ranges in brackets are 95% intervals, from resampling {audit['groups']:,} groups."
    else:
        yield f"These figures have no intervals, because {audit['no_intervals_because']}."


def _out_of_fold(held: Audit | None) -> str:
    if held is None:
        return "There are none from other pixels: that takes at least two groups with PV."
    foreground = (
        "" if held["foreground_ece"] is None else f", the foreground ECE {held['foreground_ece']:.1%}"
    )
    return (
        f"On groups left out of the fit, the ECE is {held['ece']:.2%}{foreground}, "
        f"the summed area {held['area_ratio']:.0%} and the IoU {held['iou']:.3f}."
    )
