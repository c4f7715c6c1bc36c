"""Reliability diagrams."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pvlight.calibration.scores import Bin, Scores
from pvlight.reports.panels import panel_grid

# Okabe and Ito's palette, whose colours colour-blind readers can tell apart.
_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv"
_METHODS = ("raw", "temperature", "platt", "isotonic")

Band = tuple[str, Sequence[tuple[float, float] | None]]
"""A method's name, and the interval of the share of positives in each of its bins."""


def reliability_diagram(
    methods: Mapping[str, Scores],
    title: str,
    band: Band | None = None,
    positive: str = "positive",
    xlabel: str = "Predicted probability",
) -> Figure:
    """Plot each method's share of positives against its mean probability per bin, above the pixel counts."""
    figure = Figure(figsize=(5.6, 7), dpi=110, layout="constrained")
    curves, counts = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    _frame(curves, f"Share of pixels that are {positive}")
    for position, (name, scores) in enumerate(methods.items()):
        label = f"{name}: ECE {scores.ece:.2%}, MCE {scores.mce:.1%}"
        colour = _curve(curves, scores.bins, _METHODS.index(name), label).get_color()
        width = 1 / len(scores.bins) / (len(methods) + 1)
        centres = [one.lower + (position + 1) * width for one in scores.bins]
        counts.bar(centres, [one.pixels for one in scores.bins], width, color=colour, log=True)
        if band and band[0] == name:
            pairs = zip(scores.bins, band[1], strict=True)
            rows = np.reshape([(one.mean_probability, *ends) for one, ends in pairs if ends], (-1, 3))
            curves.fill_between(*rows.T, color=colour, alpha=0.2, linewidth=0, label=f"{name}: 95% band")
    curves.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", frameon=False)
    counts.set(xlabel=xlabel, ylabel="Pixels")
    counts.set_ylim(bottom=0.7)
    return figure


def class_panels(names: Sequence[str], classes: Sequence[Mapping[str, Scores]], title: str) -> Figure:
    """Plot a small reliability diagram for each class, from the scores of each of its methods."""
    figure, panels = panel_grid(names, title, "Predicted probability", "Share that has the class")
    for axes, methods in zip(panels, classes, strict=True):
        _diagonal(axes)
        for name, scores in methods.items():
            _curve(axes, scores.bins, _METHODS.index(name), name).set_markersize(2.5)
        errors = " → ".join(f"{scores.ece:.1%}" for scores in methods.values())
        axes.text(0.04, 0.9, f"ECE {errors}", fontsize="small", backgroundcolor=(1, 1, 1, 0.8))
    figure.legend(handles=list(panels[0].lines), loc="lower center", ncols=3, frameon=False)
    return figure


def comparison_chart(models: Mapping[str, Sequence[Bin]]) -> Figure:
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


def existence_diagram(arrays: Mapping[str, Any], title: str) -> Figure:
    """Plot the share of real arrays against their existence probability and mean pixel probability."""
    figure = Figure(figsize=(5.6, 5.8), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="Predicted probability")
    _frame(axes, "Share of arrays that are real")
    curves = {
        "mean_probability": arrays["mean_probability"],
        "existence_probability": arrays,
        "existence_probability, out of fold": arrays["out_of_fold"],
    }
    for style, (name, scores) in enumerate(curves.items()):
        if bins := [Bin(*one.values()) for one in (scores["bins"] if scores else []) if one["arrays"]]:
            line = _curve(axes, bins, style, f"{name}: ECE {scores['ece']:.1%}, Brier {scores['brier']:.3f}")
            if name.endswith("out of fold"):
                continue
            offset = (5, -10) if name == "mean_probability" else (-16, 5)
            for one in bins:
                place = (one.mean_probability or 0, one.positive_share or 0)
                axes.annotate(
                    f"{one.pixels:,}", place, offset, textcoords="offset points", color=line.get_color()
                )
    axes.set_ylim(top=1.06)  # Leave room for the top bin's count.
    axes.set_title(title, parse_math=False)
    figure.legend(loc="outside lower center", frameon=False)
    return figure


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
