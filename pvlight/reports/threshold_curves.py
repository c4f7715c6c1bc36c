"""Charts of IoU, precision and recall against the threshold."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pvlight.calibration.thresholds import Point
from pvlight.reports.panels import panel_grid


def threshold_curves(
    grid: Sequence[Point], chosen: Point, title: str, near_best: tuple[float, float] | None = None
) -> Figure:
    """Plot the scores on ``grid``, with a line at ``chosen`` and the range ``near_best`` shaded."""
    figure = Figure(figsize=(5.6, 4), dpi=110)
    figure.subplots_adjust(left=0.08, right=0.96, bottom=0.2, top=0.92)
    axes = figure.subplots()
    _curves(axes, grid, chosen, f"τ (IoU {chosen.iou:.3f})")
    if near_best:
        axes.axvspan(*near_best, color="0.5", alpha=0.2, linewidth=0)
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="Threshold", title=title)
    axes.grid(alpha=0.25)
    figure.legend(loc="lower center", ncols=4, frameon=False)
    return figure


def label_curves(names: Sequence[str], labels: Sequence[Sequence[Point]], title: str) -> Figure:
    """Plot the same curves in a small panel for each label, whose first point is the chosen one."""
    figure, panels = panel_grid(names, title, "Threshold", "Score")
    for axes, (chosen, *grid) in zip(panels, labels, strict=True):
        _curves(axes, grid, chosen, "τ")
    figure.legend(handles=list(panels[0].lines), loc="lower center", ncols=4, frameon=False)
    return figure


def _curves(axes: Axes, grid: Sequence[Point], chosen: Point, chosen_label: str) -> None:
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
