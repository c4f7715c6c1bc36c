"""An audit's tables, findings and warnings: for the terminal, and as one HTML file that needs no network.

Warnings about the conditions under which an audit's figures cannot be trusted.
"""

import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from pvlight.audit.predictions import OUTCOMES
from pvlight.audit.statistics import AuditFigures
from pvlight.calibration.record import CalibrationRecord
from pvlight.data.dataset import Tile, typical_gsd
from pvlight.inference.existence import FAR_PV_SHARE
from pvlight.pages import OUTSIDE_THE_INTERVAL, Table, render

Audit = Mapping[str, Any]
"""The content of calibration.json or evaluation.json."""

_SCORES = {
    "ece": ("ECE", ".3%"),
    "foreground_ece": ("foreground ECE", ".2%"),
    "mce": ("MCE", ".2%"),
    "nll": ("NLL", ".5f"),
    "brier": ("Brier", ".5f"),
    "area_ratio": ("area ratio", ".3f"),
}
_SCORE_HEADERS = [header for header, _ in _SCORES.values()]


def _score_cells(scores: Mapping[str, Any]) -> list[str]:
    return ["–" if scores[key] is None else format(scores[key], spec) for key, (_, spec) in _SCORES.items()]


def methods_table(audit: Audit) -> Table:
    raw, rows = audit["methods"]["raw"], []
    for name, one in audit["methods"].items():
        symbols = {"temperature": "T", "a": "a", "b": "b"}
        parameters = ", ".join(f"{symbol}={one[key]:.4g}" for key, symbol in symbols.items() if key in one)
        reduction = f"{1 - one['ece'] / raw['ece']:.1%}" if one is not raw and raw["ece"] else ""
        knots = f"{len(one['knots'])} knots" if "knots" in one else ""
        rows.append([name, parameters or knots, *_score_cells(one), reduction])
    return Table(["method", "parameters", *_SCORE_HEADERS, "ECE reduction"], rows, text_columns=2)


def out_of_fold_table(audit: Audit) -> Table | None:
    held = {name: one["out_of_fold"] for name, one in audit["methods"].items() if one["out_of_fold"]}
    rows = [[name, *_score_cells(one), f"{one['iou']:.3f}"] for name, one in held.items()]
    return Table(["out of fold", *_SCORE_HEADERS, "IoU"], rows) if rows else None


def points_table(audit: Audit) -> Table:
    points = audit["operating_points"] | {f"in use ({audit['method']})": audit["threshold"]}
    rows = [[name, *(f"{figure:.3f}" for figure in one.values())] for name, one in points.items()]
    return Table(["operating point", "threshold", "IoU", "Dice", "precision", "recall"], rows)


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


# A house's array is some 300 pixels at 30 cm and 3,000 at 10 cm, and their errors are correlated.
_FEW_PV_PIXELS, _FEW_BIN_PIXELS = 10_000, 1_000
# A resolution that differs from the calibration's by more than this factor counts as unlike it.
_FAR_GSD = 1.25
_LOW_COVERAGE = 0.8
_NEGLIGIBLE_BRIER = 0.005


def shared_groups(tiles: Sequence[Tile], others: Collection[str], used_for: str) -> Iterator[str]:
    """Yield a warning if some of the tiles' groups are also among ``others``."""
    own = {tile.group for tile in tiles}
    if shared := sorted(own & set(others)):
        names = ", ".join(shared[:5]) + (", …" if len(shared) > 5 else "")
        yield (
            f"{len(shared):,} of these {len(own):,} groups ({names}) were also used for {used_for}, so the "
            "figures are too optimistic. Keep each group in one split."
        )


def thin_evidence(figures: AuditFigures) -> Iterator[str]:
    """Yield a warning for each figure that is based on too few pixels."""
    if figures.positive_pixels < _FEW_PV_PIXELS:
        yield (
            f"There are only {figures.positive_pixels:,} PV pixels, too few for stable figures. "
            f"Label enough tiles for at least {_FEW_PV_PIXELS:,}."
        )
    scores = figures.scores[figures.method]
    worst = max(scores.bins, key=lambda one: one.gap)
    if worst.pixels < _FEW_BIN_PIXELS and scores.mce > 0.001:
        yield (
            f"The MCE of {scores.mce:.1%} comes from a bin of only {worst.pixels:,} pixels, from "
            f"{worst.lower:.2f} to {worst.upper:.2f}. Use the foreground ECE instead."
        )


def narrow_interval(coverage: float | None, groups: int) -> Iterator[str]:
    """Yield a warning if the capacity's interval covers the labelled capacity too rarely."""
    if coverage is not None and coverage < _LOW_COVERAGE and groups >= COVERAGE_GROUPS:
        yield (
            f"The capacity's 90% interval covers the labels in only {coverage:.0%} of sets of ten groups, so "
            "it is too narrow for such tiles. Look at the worst groups, and calibrate on more like them."
        )


def poor_existence(arrays: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning if the existence probabilities do worse than one probability for all arrays."""
    brier, constant = (arrays["out_of_fold"] or arrays)["brier"], arrays["brier_base_rate"]
    # Where nearly all arrays are real, a constant is nearly perfect, and the difference means nothing.
    if brier is not None and brier > constant + _NEGLIGIBLE_BRIER:
        yield (
            f"The existence probabilities have a Brier score of {brier:.3f}, which is worse than a constant "
            f"guess ({constant:.3f}). Do not filter or rank arrays by them. Calibrate on more such tiles."
        )


def unlike_the_record(tiles: Sequence[Tile], record: CalibrationRecord) -> Iterator[str]:
    """Yield a warning if the tiles' share of PV or resolution is far from that of the calibration data."""
    share = sum(tile.positive_pixels for tile in tiles) / sum(tile.pixels for tile in tiles)
    fitted_share = record.positive_pixels / record.pixels
    if not 1 / FAR_PV_SHARE <= share / fitted_share <= FAR_PV_SHARE:
        yield (
            f"The PV share here is {share:.2%}, but it was {fitted_share:.2%} in the calibration data. The "
            "probabilities hold only for a similar share. Calibrate on tiles like these."
        )
    if (gsd := typical_gsd(tiles)) and record.gsd and not 1 / _FAR_GSD <= gsd / record.gsd <= _FAR_GSD:
        yield (
            f"The GSD here is {gsd:g} m, but it was {record.gsd:g} m in the calibration data. Resampled "
            "imagery differs in sharpness, so the calibration may not hold. Calibrate on tiles like these."
        )


def report_text(audit: Audit) -> str:
    tables = (
        methods_table(audit),
        out_of_fold_table(audit),
        points_table(audit),
        arrays_table(audit["arrays"]),
    )
    sentences = [*verdict(audit), *array_verdict(audit)]
    bullets = (textwrap.fill(one, 110, initial_indent="- ", subsequent_indent="  ") for one in sentences)
    return "\n".join([*(str(table) for table in tables if table), "", *bullets])


def report_page(audit: Audit, charts: Mapping[str, Figure], pictures: Sequence[Sequence[Image.Image]]) -> str:
    """Render the HTML. ``pictures`` has the tiles that are shown for each of the worst groups."""
    return render(
        "audit.html",
        audit=audit,
        verdict=verdict(audit),
        methods=methods_table(audit),
        out_of_fold=out_of_fold_table(audit),
        points=points_table(audit),
        arrays=arrays_table(audit["arrays"]),
        array_verdict=array_verdict(audit),
        charts=charts,
        pictures=pictures,
        outcomes=OUTCOMES,
    )
