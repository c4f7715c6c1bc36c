"""Reliability diagrams, and charts of IoU, precision and recall against the threshold."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from numpy.typing import ArrayLike
from scipy.special import expit

from pvlight.calibration.evaluation import Evaluation
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.calibration.scores import N_BINS, Bin, Point, Scores, binned
from pvlight.calibration.tensors import check_shapes, class_codes
from pvlight.errors import InputError, check_range

# In inches. A fixed layout is drawn several times as fast as one that matplotlib works out.
_PANEL, _GAP, _LEFT, _BOTTOM, _TOP = 1.6, 0.45, 0.75, 1.0, 1.0
_MIN_COLUMNS = 3
_NAME_LENGTH = 24
# A chart shows only the worst classes. More could not be read in a dashboard, and take seconds to draw.
_MAX_PANELS = 25
_MAX_MODELS = 20
# Okabe and Ito's palette, whose colours colour-blind readers can tell apart.
_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv"
# A bias is to a softmax what Platt's fit is to a sigmoid, and is drawn like it.
_STYLES = {"raw": 0, "temperature": 1, "platt": 2, "bias": 2, "isotonic": 3}

Band = tuple[str, Sequence[tuple[float, float] | None]]
"""A method's name, and the interval of the share of positives in each of its bins."""


class Curve(NamedTuple):
    """A curve for `counted_curves`. Each bin's count is written at ``offset`` points from it, if at all."""

    label: str
    bins: Sequence[Bin]
    offset: tuple[float, float] | None = None


def plot_reliability(
    models: Mapping[str, LogitHistogram | tuple[ArrayLike, ArrayLike]], n_bins: int = N_BINS
) -> Figure:
    """Draw the reliability curves of several models on one chart, with their histograms below.

    A curve shows the share of positives against the mean predicted probability in each bin. A perfectly
    calibrated model lies on the diagonal.

    Args:
        models: Up to 20 models by name. Each is a `LogitHistogram`, or a pair `(probabilities, labels)` of
            arrays or tensors. The two have the same shape, apart from a channel axis of length 1, and the
            labels are 0 or 1.
        n_bins: The number of bins. They have equal width and are closed on the right, as in `BinaryECE`.

    Returns:
        A matplotlib figure, which you can save with `savefig`.

    Examples:
        >>> from pvlight import plot_reliability
        >>> figure = plot_reliability({"mine": ([0.1, 0.3, 0.8, 1.0], [0, 1, 1, 1])}, n_bins=2)
        >>> figure.axes[0].lines[-1].get_xydata().tolist()
        [[0.2, 0.5], [0.9, 1.0]]
    """
    if not isinstance(models, Mapping):
        raise InputError("Expected a dict of models by name, such as {'mine': (probabilities, labels)}.")
    check_range("The number of models", len(models), 1, _MAX_MODELS)
    check_range("n_bins", n_bins, 1, 1000)
    bins = {}
    for name, model in models.items():
        try:
            bins[str(name)] = _bins(model, n_bins)
        except InputError as error:
            raise InputError(f"Model {name!r}: {error}") from error
    return _comparison_chart(bins)


def evaluation_charts(
    evaluation: Evaluation, task: str, class_names: Sequence[str] | None, title: str
) -> dict[str, Figure]:
    """Return the charts by the names that they are logged under."""
    in_use = {list(methods)[-1] for methods in evaluation.by_class.values()}
    if in_use == {"temperature"}:
        symbol = "mean T" if task == "multilabel" else "T"
        title += f": {symbol} = {evaluation.figures['temperature']:.3f}"
    elif in_use != {"raw"}:
        title += f": calibrated by {' and '.join(sorted(in_use))}"
    else:
        title += ": not calibrated"
    if task == "binary":
        best, *grid = evaluation.thresholds[0]
        title += f", τ = {best.value:.3f}"
        positive = class_names[-1] if class_names else "positive"
        return {
            "reliability": reliability_diagram(evaluation.by_class[0], title, positive=positive),
            "thresholds": threshold_curves(grid, best, title),
        }
    noun = "class" if task == "multiclass" else "label"
    errors = {number: evaluation.class_figures(number)["foreground_ece"] for number in evaluation.by_class}
    shown = sorted(errors, key=lambda number: 1 if math.isnan(errors[number]) else -errors[number])
    shown = shown[:_MAX_PANELS]
    names = [class_names[number] if class_names else f"{noun} {number}" for number in shown]
    order = "worst first" if len(shown) == len(errors) else f"the worst {len(shown)} of {len(errors)}"
    panels_title = f"{title}\nBy foreground ECE, {order}"
    panels = _class_panels(names, [evaluation.by_class[number] for number in shown], panels_title)
    if task == "multilabel":
        curves = _label_curves(names, [evaluation.thresholds[number] for number in shown], panels_title)
        return {"reliability": panels, "thresholds": curves}
    top_label = reliability_diagram(
        evaluation.top_label,
        title,
        positive="predicted correctly",
        xlabel="Probability of the predicted class",
    )
    return {"reliability": top_label, "reliability_by_class": panels}


def reliability_diagram(
    methods: Mapping[str, Scores],
    title: str,
    band: Band | None = None,
    positive: str = "positive",
    xlabel: str = "Predicted probability",
) -> Figure:
    """Plot each method's share of positives against its mean probability per bin, above the pixel counts."""
    figure = Figure(figsize=(5.6, 7), dpi=110)
    legend_rows = 1 + len(methods) + bool(band)
    figure.subplots_adjust(left=0.12, right=0.97, bottom=0.095 + 0.032 * legend_rows, top=0.95, hspace=0.06)
    curves, counts = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    _frame(curves, f"Share of pixels that are {positive}")
    for position, (name, scores) in enumerate(methods.items()):
        label = f"{name}: ECE {scores.ece:.2%}, MCE {scores.mce:.1%}"
        colour = _curve(curves, scores.bins, _STYLES[name], label).get_color()
        width = 1 / len(scores.bins) / (len(methods) + 1)
        centres = [one.lower + (position + 1) * width for one in scores.bins]
        counts.bar(centres, [one.pixels for one in scores.bins], width, color=colour, log=True)
        if band and band[0] == name:
            pairs = zip(scores.bins, band[1], strict=True)
            rows = np.reshape([(one.mean_probability, *ends) for one, ends in pairs if ends], (-1, 3))
            curves.fill_between(*rows.T, color=colour, alpha=0.2, linewidth=0, label=f"{name}: 95% band")
    curves.set_title(title, parse_math=False)
    figure.legend(loc="lower center", frameon=False)
    counts.minorticks_off()
    counts.yaxis.set_major_formatter(EngFormatter())  # Powers of ten would be typeset, which is slow.
    counts.set(xlabel=xlabel, ylabel="Pixels")
    counts.set_ylim(bottom=0.7)
    return figure


def threshold_curves(
    grid: Sequence[Point], chosen: Point, title: str, near_best: tuple[float, float] | None = None
) -> Figure:
    """Plot the scores on ``grid``, with a line at ``chosen`` and the range ``near_best`` shaded."""
    figure = Figure(figsize=(5.6, 4), dpi=110)
    figure.subplots_adjust(left=0.08, right=0.96, bottom=0.2, top=0.92)
    axes = figure.subplots()
    _score_curves(axes, grid, chosen, f"τ (IoU {chosen.iou:.3f})")
    if near_best:
        axes.axvspan(*near_best, color="0.5", alpha=0.2, linewidth=0)
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="Threshold", title=title)
    axes.grid(alpha=0.25)
    figure.legend(loc="lower center", ncols=4, frameon=False)
    return figure


def counted_curves(curves: Sequence[Curve], title: str, ylabel: str) -> Figure:
    """Plot the reliability curves of a few hundred objects, with the number of objects at each point."""
    figure = Figure(figsize=(5.6, 5.8), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="Predicted probability")
    _frame(axes, ylabel)
    for style, (label, bins, offset) in enumerate(curves):
        colour = _curve(axes, bins, style, label).get_color()
        for one in bins:
            if offset and one.pixels:
                place = (one.mean_probability or 0, one.positive_share or 0)
                axes.annotate(f"{one.pixels:,}", place, offset, textcoords="offset points", color=colour)
    axes.set_ylim(top=1.06)  # Leave room for the top bin's count.
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", frameon=False)
    return figure


def short_name(name: str) -> str:
    return name if len(name) <= _NAME_LENGTH else name[: _NAME_LENGTH - 1] + "…"


def _bins(model: LogitHistogram | tuple[ArrayLike, ArrayLike], n_bins: int) -> list[Bin]:
    """Return the reliability bins of one of the models that `plot_reliability` was given."""
    if isinstance(model, LogitHistogram):
        counts = filled_cells(model)
        return binned(expit(counts.logits), counts.negatives + counts.positives, counts.positives, n_bins)
    if len(model) != 2:
        raise InputError("Expected the pair (probabilities, labels), or a LogitHistogram.")
    values, target = (
        one.detach().cpu().double() if torch.is_tensor(one) else torch.from_numpy(np.array(one, np.float64))
        for one in model
    )
    check_shapes(values, target)
    labels = class_codes(target, None).numpy()
    probabilities = values.numpy().ravel()
    if not (probabilities.size and probabilities.min() >= 0 and probabilities.max() <= 1):
        raise InputError("Expected probabilities from 0 to 1, with no NaN. For logits, pass their sigmoid.")
    return binned(probabilities, np.ones_like(labels), labels, n_bins)


def _comparison_chart(models: Mapping[str, Sequence[Bin]]) -> Figure:
    """Plot all models' reliability curves on one chart, above a histogram of each model's probabilities."""
    rows, columns = math.ceil(len(models) / 2), min(2, len(models))
    figure = Figure(figsize=(7.5, 6 + 1.7 * rows), dpi=110, layout="constrained")
    grid = figure.add_gridspec(1 + rows, columns, height_ratios=[4.5] + [1] * rows)
    curves = figure.add_subplot(grid[0, :], xlabel="Mean predicted probability")
    _frame(curves, "Share of positives")
    for position, (name, bins) in enumerate(models.items()):
        colour = _curve(curves, bins, position, name).get_color()
        counts = figure.add_subplot(
            grid[columns + position], xlim=(0, 1), xlabel="Probability", ylabel="Count"
        )
        sizes = [one.pixels for one in bins]
        # A segmenter's first bin holds nearly all pixels. Only a log scale then shows the other bins.
        counts.bar([one.lower for one in bins], sizes, 1 / len(bins), align="edge", color=colour)
        counts.set_yscale("log" if max(sizes) > 0.8 * sum(sizes) else "linear")
        counts.set_title(name, fontsize="medium", parse_math=False)
    # The labels are passed explicitly, since matplotlib otherwise skips those that start with an underscore.
    legend = curves.legend(curves.lines, [str(line.get_label()) for line in curves.lines], loc="upper left")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _class_panels(names: Sequence[str], classes: Sequence[Mapping[str, Scores]], title: str) -> Figure:
    """Plot a small reliability diagram for each class, from the scores of each of its methods."""
    figure, panels = _panel_grid(names, title, "Predicted probability", "Share that has the class")
    for axes, methods in zip(panels, classes, strict=True):
        _diagonal(axes)
        for name, scores in methods.items():
            _curve(axes, scores.bins, _STYLES[name], name).set_markersize(2.5)
        errors = (scores.foreground_ece for scores in methods.values())
        text = " → ".join("none" if error is None else f"{error:.1%}" for error in errors)
        axes.text(0.5, 1.03, text, fontsize="small", horizontalalignment="center")
    lines = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="lower center", ncols=4, frameon=False)
    return figure


def _label_curves(names: Sequence[str], labels: Sequence[Sequence[Point]], title: str) -> Figure:
    """Plot the same curves in a small panel for each label, whose first point is the chosen one."""
    figure, panels = _panel_grid(names, title, "Threshold", "Score")
    for axes, (chosen, *grid) in zip(panels, labels, strict=True):
        _score_curves(axes, grid, chosen, "τ")
    figure.legend(handles=list(panels[0].lines), loc="lower center", ncols=4, frameon=False)
    return figure


def _panel_grid(names: Sequence[str], title: str, xlabel: str, ylabel: str) -> tuple[Figure, list[Axes]]:
    """Return a figure with a panel from 0 to 1 for each name, and with room for a legend below."""
    columns = max(_MIN_COLUMNS, math.ceil(math.sqrt(len(names))))
    rows = math.ceil(len(names) / columns)
    pitch = _PANEL + _GAP
    width, height = _LEFT + columns * pitch, _BOTTOM + rows * pitch - _GAP + _TOP
    figure = Figure(figsize=(width, height), dpi=100)
    panels = []
    for position, name in enumerate(names):
        row, column = divmod(position, columns)
        left, bottom = _LEFT + column * pitch, _BOTTOM + (rows - 1 - row) * pitch
        axes = figure.add_axes((left / width, bottom / height, _PANEL / width, _PANEL / height))
        ticks = [0, 0.5, 1]
        is_lowest = position + columns >= len(names)
        axes.set(xlim=(0, 1), ylim=(0, 1), xticks=ticks if is_lowest else [], yticks=[] if column else ticks)
        axes.set_title(short_name(name), fontsize="medium", y=1, pad=15, parse_math=False)
        panels.append(axes)
    figure.suptitle(title, y=1 - 0.12 / height, parse_math=False)
    figure.supxlabel(xlabel, y=0.48 / height, fontsize="medium")
    figure.supylabel(ylabel, x=0.1 / width, y=(height + _BOTTOM - _TOP) / 2 / height, fontsize="medium")
    return figure, panels


def _diagonal(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], "--", color="0.5", linewidth=1, label="perfectly calibrated")


def _frame(axes: Axes, ylabel: str) -> None:
    _diagonal(axes)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.set_ylabel(ylabel, parse_math=False)
    axes.grid(alpha=0.25)


def _curve(axes: Axes, bins: Sequence[Bin], style: int, label: str) -> Line2D:
    x, y = np.transpose(np.array([(one.mean_probability, one.positive_share) for one in bins if one.pixels]))
    colour, marker = _COLOURS[style % len(_COLOURS)], _MARKERS[style % len(_MARKERS)]
    return axes.plot(x, y, color=colour, marker=marker, markersize=4, clip_on=False, label=label)[0]


def _score_curves(axes: Axes, grid: Sequence[Point], chosen: Point, chosen_label: str) -> None:
    for label, colour, style in (
        ("IoU", "#0072B2", "-"),
        ("precision", "#009E73", "--"),
        ("recall", "#D55E00", "-."),
    ):
        # Precision is left out at thresholds where no positive pixel is found.
        shown = [point for point in grid if point.recall or label != "precision"]
        values = [getattr(point, label.lower()) for point in shown]
        axes.plot([point.value for point in shown], values, style, color=colour, label=label)
    axes.axvline(chosen.value, color="0.4", linewidth=1, label=chosen_label)
