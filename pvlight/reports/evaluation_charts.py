"""The charts of one validation or test, for each task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from pvlight.reports.reliability import class_panels, reliability_diagram
from pvlight.reports.threshold_curves import label_curves, threshold_curves

if TYPE_CHECKING:
    from pvlight.calibration.tallies import Evaluation

# A chart shows no more classes than this, which covers the 150 of ADE20K and the 171 of COCO-Stuff.
_MAX_PANELS = 180


def evaluation_charts(
    evaluation: "Evaluation", task: str, class_names: Sequence[str] | None, title: str
) -> dict[str, Figure]:
    """Return the charts by the names that they are logged under."""
    figures = evaluation.figures
    if any(len(methods) > 1 for methods in evaluation.by_class.values()):
        title += f": {'mean ' if task == 'multilabel' else ''}T = {figures['temperature']:.3f}"
    else:
        title += ": not calibrated"
    if task == "binary":
        best, *grid = evaluation.thresholds[0]
        title, positive = f"{title}, τ = {best.value:.3f}", class_names[-1] if class_names else "positive"
        return {
            "reliability": reliability_diagram(evaluation.by_class[0], title, positive=positive),
            "thresholds": threshold_curves(grid, best, title),
        }
    noun = "class" if task == "multiclass" else "label"
    shown = list(evaluation.by_class)[:_MAX_PANELS]
    names = [class_names[number] if class_names else f"{noun} {number}" for number in shown]
    cut = (
        f", first {len(shown)} of {len(evaluation.by_class)}" if len(shown) < len(evaluation.by_class) else ""
    )
    panels = class_panels(names, [evaluation.by_class[number] for number in shown], title + cut)
    if task == "multilabel":
        curves = label_curves(names, [evaluation.thresholds[number] for number in shown], title + cut)
        return {"reliability": panels, "thresholds": curves}
    top_label = reliability_diagram(
        evaluation.top_label,
        title,
        positive="predicted correctly",
        xlabel="Probability of the predicted class",
    )
    return {"reliability": top_label, "reliability_by_class": panels}
