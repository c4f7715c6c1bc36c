"""The figures of one pass over labelled data, and the warning for a calibration that makes them worse."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from pvlight.calibration.choice import MATTERS
from pvlight.calibration.scores import Point, Scores
from pvlight.errors import warn

CLASS_FIGURES = ("iou", "foreground_ece", "area_ratio")
"""The figures that each class has. The last two are those after calibration."""

_SCORES = ("ece", "mce", "nll", "brier", "foreground_ece", "area_ratio")


@dataclass(frozen=True)
class Evaluation:
    """The figures of one pass, and the data for its charts.

    Attributes:
        figures: A value for each of ``figure_names``. Without a record, the calibrated ones are raw.
        by_class: For each class or label number, the scores of ``raw`` and of the record's method.
        ious: The IoU of each of those that is labelled or predicted.
        top_label: The same scores for the predicted class. Only a softmax has them.
        thresholds: For each label number, the point at its threshold, and then those of ``GRID``.
    """

    figures: dict[str, float]
    by_class: dict[int, dict[str, Scores]]
    ious: dict[int, float]
    top_label: dict[str, Scores] = field(default_factory=dict)
    thresholds: dict[int, list[Point]] = field(default_factory=dict)

    def class_figures(self, number: int) -> dict[str, float]:
        """Return the ``CLASS_FIGURES`` of a class. One that no pixel supports is NaN."""
        scores = score_figures(self.by_class[number]) if number in self.by_class else {}
        calibrated = {name: scores.get(f"{name}_calibrated", math.nan) for name in CLASS_FIGURES}
        return calibrated | {"iou": self.ious.get(number, math.nan)}


def score_names(task: str) -> list[str]:
    """Return the names of the figures that exist both raw and calibrated."""
    return [*_SCORES, "classwise_ece"] if task == "multiclass" else list(_SCORES)


def figure_names(task: str) -> list[str]:
    """Return the names of the figures that a pass gives for all classes together."""
    fitted = ["temperature"] if task == "multiclass" else ["temperature", "threshold"]
    return [*score_names(task), *(f"{name}_calibrated" for name in score_names(task)), *fitted, "iou", "dice"]


def score_figures(methods: Mapping[str, Scores]) -> dict[str, float]:
    """Return the figures of ``raw`` and, as the calibrated ones, those of the last of ``methods``."""
    *_, calibrated = methods.values()
    figures = {}
    for suffix, scores in (("", methods["raw"]), ("_calibrated", calibrated)):
        for name in _SCORES:
            value = getattr(scores, name)
            figures[name + suffix] = math.nan if value is None else value
    return figures


def means(rows: Iterable[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each figure over the rows in which it is a number."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            column = columns.setdefault(name, [])
            if not math.isnan(value):
                column.append(value)
    return {name: fmean(values) if values else math.nan for name, values in columns.items()}


def warn_if_worse(held_out: Mapping[str, Mapping[str, Scores]]) -> None:
    """Warn where a calibration raises the NLL of data that it was not fitted to.

    Args:
        held_out: The scores of ``raw`` and, last, of the method in use, by the words for what they score.
    """
    worse = []
    for name, methods in held_out.items():
        *_, method = methods
        raw, calibrated = methods["raw"].nll, methods[method].nll
        if calibrated > raw * (1 + MATTERS):
            worse.append(f"{method} raises the NLL of {name} from {raw:.3g} to {calibrated:.3g}")
    if worse:
        more = f", and so for {len(worse) - 3} more" if len(worse) > 3 else ""
        warn(
            f"The calibration makes held-out data worse: {'; '.join(worse[:3])}{more}. These images differ "
            "from those that it was fitted to. Calibrate on more images, like those that you will predict."
        )
