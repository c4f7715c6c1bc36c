"""What an audit says in words and pictures: its text, its HTML page, and its warnings.

The page is one file that needs no network.
"""

import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageColor

from pvlight.audit.predictions import TileErrors
from pvlight.audit.statistics import AuditFigures
from pvlight.calibration.charts import Curve, counted_curves, reliability_diagram, threshold_curves
from pvlight.calibration.choice import Choice
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scores import Bin
from pvlight.checkpoints.groups import known_groups
from pvlight.data.dataset import Tile, typical_gsd
from pvlight.inference.model import Model
from pvlight.pages import Table, render

Summary = Mapping[str, Any]
"""The content of calibration.json or evaluation.json, or a part of it."""

_SCORES = {
    "ece": ("ECE", ".3%"),
    "foreground_ece": ("foreground ECE", ".2%"),
    "mce": ("MCE", ".2%"),
    "nll": ("NLL", ".5f"),
    "brier": ("Brier", ".5f"),
    "area_ratio": ("area ratio", ".3f"),
}
_SCORE_HEADERS = [header for header, _ in _SCORES.values()]
_NAMES = {"temperature": "temperature scaling", "platt": "Platt scaling", "isotonic": "isotonic regression"}
_OUTCOME_COLOURS = {"found": "#56B4E9", "false": "#FF6A1F", "missed": "#F0E442"}

# A house's array is some 300 pixels at 30 cm and 3,000 at 10 cm, and their errors are correlated.
_FEW_PV_PIXELS, _FEW_BIN_PIXELS = 10_000, 1_000
# A share of PV or a resolution that differs from the calibration's by more than this factor is unlike it.
_FAR_PV_SHARE, _FAR_GSD = 2, 1.25
_NEGLIGIBLE_BRIER = 0.005


def report_text(audit: Summary) -> str:
    """Return the tables and the verdict, for a terminal."""
    tables = [
        _methods_table(audit),
        _out_of_fold_table(audit),
        _points_table(audit),
        _arrays_table(audit["arrays"]),
    ]
    sentences = [*_verdict(audit), *_existence_verdict(audit["arrays"])]
    bullets = (textwrap.fill(one, 110, initial_indent="- ", subsequent_indent="  ") for one in sentences)
    return "\n".join([*(str(table) for table in tables if table), "", *bullets])


def report_page(audit: Summary, charts: Mapping[str, Figure], worst: Sequence[Sequence[TileErrors]]) -> str:
    """Render the HTML. ``worst`` has the tiles that are shown for each of the worst groups."""
    return render(
        "audit.html",
        audit=audit,
        verdict=_verdict(audit),
        methods=_methods_table(audit),
        out_of_fold=_out_of_fold_table(audit),
        points=_points_table(audit),
        arrays=_arrays_table(audit["arrays"]),
        existence_verdict=_existence_verdict(audit["arrays"]),
        charts=charts,
        pictures=[[_error_picture(tile) for tile in tiles] for tiles in worst],
        outcomes=_OUTCOME_COLOURS,
    )


def report_charts(audit: Summary, figures: AuditFigures) -> dict[str, Figure]:
    """Draw the page's charts, by the names that its template has for them."""
    title = "{split} split, {tiles:,} tiles, TTA {tta}".format(**audit)
    band = (figures.method, figures.intervals.pv_share) if figures.intervals else None
    charts = {
        "reliability": reliability_diagram(figures.scores, title, band, positive="PV"),
        "thresholds": threshold_curves(
            figures.threshold_grid, figures.threshold, title, figures.threshold_range
        ),
    }
    if figures.out_of_fold:
        held_out = {name: one.scores for name, one in figures.out_of_fold.items()}
        charts["out_of_fold"] = reliability_diagram(held_out, "Out of fold", positive="PV")
    if audit["arrays"]["found"]:
        charts["arrays"] = _existence_diagram(audit["arrays"], title)
    return charts


def shared_groups(tiles: Sequence[Tile], others: Collection[str], used_for: str) -> Iterator[str]:
    """Yield a warning if some of the tiles' groups are also among ``others``, which may be hashed."""
    own = {tile.group: tile for tile in tiles}
    if shared := sorted(known_groups(own, others)):
        names = ", ".join(own[group].group_label for group in shared[:5]) + (", …" if len(shared) > 5 else "")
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


def poor_existence(arrays: Summary) -> Iterator[str]:
    """Yield a warning if the existence probabilities do worse than one probability for all arrays."""
    scores = arrays["out_of_fold"] or arrays
    brier, constant = scores["brier"], arrays["brier_base_rate"]
    # Where nearly all arrays are real, a constant is nearly perfect, and the difference means nothing.
    if brier is not None and brier > constant + _NEGLIGIBLE_BRIER:
        yield (
            f"The existence probabilities have a Brier score of {brier:.3f}, which is worse than a constant "
            f"guess ({constant:.3f}). Do not filter or rank arrays by them. Calibrate on more such tiles."
        )


def unlike_the_record(tiles: Sequence[Tile], model: Model, record: CalibrationRecord) -> Iterator[str]:
    """Yield a warning if the tiles' share of PV or resolution is far from that of the calibration data."""
    share = sum(tile.positive_pixels for tile in tiles) / sum(tile.pixels for tile in tiles)
    fitted_share = record.positive_pixels / record.pixels
    if not 1 / _FAR_PV_SHARE <= share / fitted_share <= _FAR_PV_SHARE:
        yield (
            f"The PV share here is {share:.2%}, but it was {fitted_share:.2%} in the calibration data. The "
            "probabilities hold only for a similar share. Calibrate on tiles like these."
        )
    gsd = typical_gsd(tiles)
    if gsd and model.card.gsd_range:
        yield from model.resolution_caution(gsd)
    elif gsd and record.gsd and not 1 / _FAR_GSD <= gsd / record.gsd <= _FAR_GSD:
        yield (
            f"The GSD here is {gsd:g} m, but the model works at {record.gsd:g} m. Resampled imagery differs "
            "in sharpness, so the calibration holds only if it was fitted to tiles like these."
        )


def _verdict(audit: Summary) -> Iterator[str]:
    """Yield the sentences that summarize the audit. The capacity comes first, since users act on it."""
    error = audit["arrays"]["kwp_error"]
    if error is not None:
        side = "higher" if error > 0 else "lower"
        yield f"The capacity of the outlines (kwp) is {abs(error):.1%} {side} than the labelled capacity."
    if audit["unreliable"]:
        yield f"Do not rely on this calibration: {audit['unreliable']}."
    yield from _pixel_verdict(audit)
    if audit["fitted_here"]:
        temperature = _bracketed(audit, "temperature", audit["methods"]["temperature"]["temperature"], ".3f")
        best = _bracketed(audit, "threshold", audit["operating_points"]["max-iou"]["value"], ".3f")
        held = audit["methods"][audit["method"]]["out_of_fold"]
        yield f"The fit gives T* = {temperature} and τ* = {best}."
        yield f"These figures come from the pixels used for the fit. {_out_of_fold(held)}"
    if because := audit["chosen_because"]:
        yield str(Choice(audit["method"], because))
    if better := audit["better_method"]:
        yield (
            f"On groups that it was not fitted to, {_NAMES[better]} has a clearly lower NLL than "
            f"{_NAMES[audit['method']]}. For imagery like this, use --method {better}."
        )
    if audit["intervals"]:
        yield f"The ranges in brackets are 95% bootstrap intervals over {audit['groups']:,} groups."
    else:
        yield f"These figures have no intervals, because {audit['no_intervals_because']}."


def _pixel_verdict(audit: Summary) -> Iterator[str]:
    method, point = audit["method"], audit["threshold"]
    in_use, raw = audit["methods"][method], audit["methods"]["raw"]
    ece = _bracketed(audit, "ece", in_use["ece"], ".2%")
    if method == "raw":
        yield f"No calibration is in use. Over all pixels, the raw probabilities are off by {ece} (ECE)."
    else:
        yield (
            f"With {_NAMES[method]}, the probabilities are off by {ece} over all pixels (ECE). "
            f"Before calibration, they are off by {raw['ece']:.2%}."
        )
    if in_use["foreground_ece"] is not None:
        foreground = _bracketed(audit, "foreground_ece", in_use["foreground_ece"], ".1%")
        yield (
            f"Among the pixels that might be PV (foreground ECE), they are off by {foreground}, and in the "
            f"worst bin by {in_use['mce']:.1%}."
        )
    if in_use["area_ratio"] is None:
        return
    area = _bracketed(audit, "area_ratio", in_use["area_ratio"], ".0%")
    iou = _bracketed(audit, "iou", point["iou"], ".3f")
    low, high = audit["threshold_range"]
    yield f"The probabilities add up to {area} of the labelled PV area."
    yield (
        f"At the threshold {point['value']:.3f}, the IoU with the labels is {iou}: {point['precision']:.0%} "
        f"of what is found is labelled PV, and {point['recall']:.0%} of the PV is found. On these pixels, "
        f"thresholds from {low:.3f} to {high:.3f} come within 0.001 of the best IoU."
    )
    if method != "raw" and not audit["fitted_here"]:
        yield "The operating points were chosen on the calibration data, and may not be the best here."


def _existence_verdict(arrays: Summary) -> Iterator[str]:
    if because := arrays["no_existence_because"]:
        yield f"Existence probabilities are not available, because {because}."
    elif arrays["found"] and not arrays["brier_base_rate"]:
        yield "The arrays found are all real or all false, so they cannot test the existence probabilities."
    elif arrays["found"]:
        brier, constant = arrays["brier"], arrays["brier_base_rate"]
        yield (
            f"The existence probabilities are off by {arrays['ece']:.1%} (ECE). Their Brier score is "
            f"{brier:.3g}, which is {'better' if brier < constant else 'no better'} than a constant guess "
            f"({constant:.3g}). The mean pixel probability scores {arrays['mean_probability']['brier']:.3g}."
        )
    if held := arrays["out_of_fold"]:
        yield f"On held-out groups, the ECE is {held['ece']:.1%} and the Brier score {held['brier']:.3g}."


def _bracketed(audit: Summary, name: str, value: float, spec: str) -> str:
    """Format ``value``, followed by the bootstrap interval ``name`` if the audit has it."""
    if not (audit["intervals"] and audit["intervals"][name]):
        return format(value, spec)
    low, high = audit["intervals"][name]
    return f"{value:{spec}} ({low:{spec}} to {high:{spec}})"


def _out_of_fold(held: Summary | None) -> str:
    if held is None:
        return "Cross-validation is not possible, because it needs at least two groups with PV."
    foreground_ece = held["foreground_ece"]
    foreground = "" if foreground_ece is None else f", the foreground ECE {foreground_ece:.1%}"
    return (
        f"On groups left out of the fit, the ECE is {held['ece']:.2%}{foreground}, "
        f"the summed area {held['area_ratio']:.0%} and the IoU {held['iou']:.3f}."
    )


def _score_cells(scores: Mapping[str, Any]) -> list[str]:
    return ["–" if scores[key] is None else format(scores[key], spec) for key, (_, spec) in _SCORES.items()]


def _methods_table(audit: Summary) -> Table:
    raw = audit["methods"]["raw"]
    symbols = {"temperature": "T", "a": "a", "b": "b"}
    rows = []
    for name, one in audit["methods"].items():
        parameters = ", ".join(f"{symbol}={one[key]:.4g}" for key, symbol in symbols.items() if key in one)
        reduction = f"{1 - one['ece'] / raw['ece']:.1%}" if one is not raw and raw["ece"] else ""
        knots = f"{len(one['knots'])} knots" if "knots" in one else ""
        rows.append([name, parameters or knots, *_score_cells(one), reduction])
    return Table(["method", "parameters", *_SCORE_HEADERS, "ECE reduction"], rows, text_columns=2)


def _out_of_fold_table(audit: Summary) -> Table | None:
    held = {name: one["out_of_fold"] for name, one in audit["methods"].items() if one["out_of_fold"]}
    rows = [[name, *_score_cells(one), f"{one['iou']:.3f}"] for name, one in held.items()]
    return Table(["out of fold", *_SCORE_HEADERS, "IoU"], rows) if rows else None


def _points_table(audit: Summary) -> Table:
    points = audit["operating_points"] | {f"in use ({audit['method']})": audit["threshold"]}
    rows = [[name, *(f"{figure:.3f}" for figure in one.values())] for name, one in points.items()]
    return Table(["operating point", "threshold", "IoU", "Dice", "precision", "recall"], rows)


def _arrays_table(arrays: Summary) -> Table:
    def row(name: str, one: Summary) -> list[str]:
        shares = ("–" if one[key] is None else f"{one[key]:.3f}" for key in ("precision", "recall"))
        return [name, f"{one['found']:,}", f"{one['labelled']:,}", *shares]

    rows = []
    for one in arrays["by_size"]:
        low, high = one["from_m2"], one["to_m2"]
        rows.append(row(f"{low} to {high} m²" if high else f"from {low} m²", one))
    rows.append(row("all", arrays))
    return Table(["arrays", "found", "labelled", "precision", "recall"], rows)


def _existence_diagram(arrays: Summary, title: str) -> Figure:
    """Plot the share of real arrays against their existence probability and mean pixel probability."""
    curves = []
    for name, scores, offset in (
        ("mean_probability", arrays["mean_probability"], (5, -10)),
        ("existence_probability", arrays, (-16, 5)),
        ("existence_probability, out of fold", arrays["out_of_fold"], None),
    ):
        if scores and scores["bins"]:
            label = f"{name}: ECE {scores['ece']:.1%}, Brier {scores['brier']:.3f}"
            curves.append(Curve(label, [Bin(*one.values()) for one in scores["bins"]], offset))
    return counted_curves(curves, title, "Share of arrays that are real")


def _error_picture(tile: TileErrors) -> Image.Image:
    """Draw the tile beside a copy that is coloured by outcome. Ignored pixels are black."""
    rgb, target, found = tile
    photo = rgb.transpose(1, 2, 0)
    marked = np.where(target[..., None] <= 1, photo.mean(axis=2, keepdims=True) * 0.6, np.zeros(3))
    marked[found & (target == 1)] = ImageColor.getrgb(_OUTCOME_COLOURS["found"])
    marked[found & (target == 0)] = ImageColor.getrgb(_OUTCOME_COLOURS["false"])
    marked[~found & (target == 1)] = ImageColor.getrgb(_OUTCOME_COLOURS["missed"])
    gap = np.full((len(photo), 2, 3), 255)
    return Image.fromarray(np.hstack([photo, gap, marked]).astype(np.uint8))
