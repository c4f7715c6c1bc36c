"""What is kept of one pass over labelled data, in fixed memory, and the record that is fitted to it.

Sigmoids have one kind of tally, and a softmax another. Both are used alike: `update` with each batch,
`finish` on all ranks, then `fit` and `evaluate`.

The keyword arguments ``described`` are fields of the record, and are stored as they are: `fingerprint`,
`tta`, `tile_size`, `gsd`, `method` and, optionally, `class_names`.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torchmetrics import MetricCollection

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.fitting import fit_scaling, warn_if_unreliable, why_unreliable
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.calibration.metrics import BinaryECE, BinaryMCE
from pvlight.calibration.record import CalibrationRecord, MethodFit
from pvlight.calibration.scaling import METHODS
from pvlight.calibration.scores import GRID, OPERATING_POINTS, Point, Scores, points, score, search
from pvlight.calibration.softmax import (
    LogitSample,
    TopLabelSums,
    fit_temperature,
    pixel_chunks,
    scores_by_class,
)
from pvlight.calibration.tensors import NO_PIXELS, BadValuesError, from_all_ranks

# A warning about a record with many labels gives the reasons for this many of them.
_NAMED_LABELS = 3
_SCORES = ("ece", "mce", "nll", "brier", "foreground_ece")
# With these parameters, each method leaves the logits as they are.
_UNFITTED: dict[str, dict[str, Any]] = {
    "temperature": {"temperature": 1.0},
    "platt": {"a": 1.0, "b": 0.0},
    "isotonic": {"knots": []},
}
_NO_COUNTS = LogitCounts(np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))


def fit_record(counts: LogitCounts, **described: Any) -> CalibrationRecord:
    """Fit every method and its thresholds to the ``counts`` of a binary task."""
    if not counts.has_both_classes:
        raise BadValuesError(
            f"All {counts.pixels:,} labelled pixels are of one class. A calibration needs both classes."
        )
    record = _label_record(counts, described)
    warn_if_unreliable(record.unreliable)
    return record


def score_names(task: str) -> list[str]:
    """Return the names of the figures that exist both raw and calibrated."""
    return [*_SCORES, "classwise_ece"] if task == "multiclass" else list(_SCORES)


def figure_names(task: str) -> list[str]:
    """Return the names of all figures that a pass gives."""
    fitted = ["temperature"] if task == "multiclass" else ["temperature", "threshold"]
    return [*score_names(task), *(f"{name}_calibrated" for name in score_names(task)), *fitted, "iou", "dice"]


@dataclass(frozen=True)
class Evaluation:
    """The figures of one pass, and the data for its charts.

    Attributes:
        figures: A value for each of ``figure_names``. Without a record, the calibrated ones are raw.
        by_class: For each class or label number, the scores of ``raw`` and of the record's method.
        top_label: The same scores for the predicted class. Only a softmax has them.
        thresholds: For each label number, the point at its threshold, and then those of ``GRID``.
    """

    figures: dict[str, float]
    by_class: dict[int, dict[str, Scores]]
    top_label: dict[str, Scores] = field(default_factory=dict)
    thresholds: dict[int, list[Point]] = field(default_factory=dict)


class SigmoidTally:
    """A histogram and the exact raw errors for each label. A binary task has one label."""

    def __init__(self, task: str, channels: int, ignore_index: int | None, device: torch.device) -> None:
        self.task = task
        self.channels = channels
        labels = range(channels if task == "multilabel" else 1)
        options: dict[str, Any] = {"from_logits": True, "ignore_index": ignore_index}
        self._histograms = [LogitHistogram(ignore_index).to(device) for _ in labels]
        self._errors = [
            MetricCollection(
                {"ece": BinaryECE(**options), "mce": BinaryMCE(**options)}, compute_groups=[["ece", "mce"]]
            ).to(device)
            for _ in labels
        ]
        self._counts: dict[int, LogitCounts] = {}
        self._exact: dict[int, dict[str, Tensor]] = {}

    def update(self, logits: Tensor, target: Tensor) -> None:
        for label, (histogram, errors) in enumerate(zip(self._histograms, self._errors, strict=True)):
            pair = (logits[:, label], target[:, label]) if self.task == "multilabel" else (logits, target)
            histogram.update(*pair)
            errors.update(*pair)

    def finish(self) -> None:
        """Add up the ranks. A label whose pixels are all ignored is left out."""
        self._counts = {i: filled_cells(one) for i, one in enumerate(self._histograms) if one.compute().any()}
        if not self._counts:
            raise BadValuesError(NO_PIXELS)
        self._exact = {label: self._errors[label].compute() for label in self._counts}

    def fit(self, **described: Any) -> CalibrationRecord:
        """Fit a record, or raise if no label has both classes."""
        if self.task == "multilabel":
            by_label = [self._counts.get(label, _NO_COUNTS) for label in range(self.channels)]
            return _fit_multilabel_record(by_label, described)
        return replace(fit_record(self._counts[0], **described), channels=self.channels)

    def evaluate(self, record: CalibrationRecord | None) -> Evaluation:
        """Score the pass, raw and with ``record`` if there is one."""
        by_class, thresholds = {}, {}
        rows = []
        for label, counts in self._counts.items():
            exact = self._exact[label]
            scores = {"raw": replace(score(counts), ece=float(exact["ece"]), mce=float(exact["mce"]))}
            temperature, threshold = 1.0, 0.5
            if record:
                own = record.labels[label] if record.labels else record
                temperature, threshold = own.temperature, own.decision_threshold
                counts = counts.scaled(own.scaling(own.method))
                scores[own.method] = score(counts)
            by_class[label] = scores
            thresholds[label] = points(counts, [threshold, *GRID])
            row = _score_figures(scores) | {"temperature": temperature, "threshold": threshold}
            # As with classes, the mean overlap leaves out a label that is neither present nor predicted.
            if counts.positive_pixels or expit(counts.logits[-1]) > threshold:
                chosen = thresholds[label][0]
                row |= {"iou": chosen.iou, "dice": chosen.dice}
            rows.append(row)
        overlap = {"iou": 0.0, "dice": 0.0}
        return Evaluation(overlap | _means(rows), by_class, thresholds=thresholds)


class SoftmaxTally:
    """Exact sums of all pixels at the temperatures that are known beforehand, and a sample for the rest.

    Args:
        temperature: That of a stored record, whose top-label scores are then exact too.
    """

    def __init__(self, classes: int, ignore_index: int | None, temperature: float = 1.0) -> None:
        self.classes = classes
        self.ignore_index = ignore_index
        self._sample = LogitSample(classes)
        self._exact = {one: TopLabelSums(one) for one in (1.0, temperature)}
        self._overlaps = np.zeros((3, classes))  # The labelled, the predicted and the correct pixels.
        self._like_probabilities = True  # The sample keeps only differences of logits, and cannot tell.

    def update(self, logits: Tensor, target: Tensor) -> None:
        if self._like_probabilities and logits.numel():
            self._like_probabilities = bool(logits.min() >= 0 and logits.max() <= 1)
        for pixels in pixel_chunks(logits, target, self.ignore_index):
            self._sample.add(pixels)
            for sums in self._exact.values():
                sums.add(pixels)
            labels, predicted = pixels.labels.cpu().numpy(), pixels.predicted.cpu().numpy()
            self._overlaps[0] += np.bincount(labels, pixels.weights, self.classes)
            self._overlaps[1] += np.bincount(predicted, pixels.weights, self.classes)
            self._overlaps[2] += np.bincount(labels, pixels.weights * (labels == predicted), self.classes)

    def finish(self) -> None:
        """Add up the ranks."""
        self._sample.finish(across_ranks=True)
        self._like_probabilities = all(from_all_ranks(self._like_probabilities))
        self._overlaps = np.sum(from_all_ranks(self._overlaps), axis=0)
        for exact in self._exact.values():
            exact.sums = np.sum(from_all_ranks(exact.sums), axis=0)
            exact.losses = np.sum(from_all_ranks(exact.losses), axis=0)

    def fit(self, **described: Any) -> CalibrationRecord:
        """Fit a record, or raise if only one class is labelled."""
        labelled = self._overlaps[0]
        pixels = int(labelled.sum())
        if np.count_nonzero(labelled) < 2:
            raise BadValuesError(f"All {pixels:,} labelled pixels are of one class. A calibration needs two.")
        temperature, unreliable = fit_temperature(self._sample)
        if self._like_probabilities and not unreliable:
            unreliable = (
                "all logits lie between 0 and 1, like probabilities; pass the values from before the softmax"
            )
        warn_if_unreliable(unreliable)
        return CalibrationRecord(
            **described,
            methods={"temperature": MethodFit({"temperature": temperature}, {})},
            pixels=pixels,
            positive_pixels=pixels,
            unreliable=unreliable,
            channels=self.classes,
            task="multiclass",
        )

    def evaluate(self, record: CalibrationRecord | None) -> Evaluation:
        """Score the pass, raw and with ``record`` if there is one."""
        temperatures = {"raw": 1.0}
        if record:
            temperatures[record.method] = record.temperature
        top_label = {name: self._top_label(one) for name, one in temperatures.items()}
        columns = {name: scores_by_class(self._sample, one) for name, one in temperatures.items()}
        classes = [number for number in range(self.classes) if number != self.ignore_index]
        by_class = {number: {name: column[number] for name, column in columns.items()} for number in classes}
        figures = _score_figures(top_label)
        means = _means([_score_figures(methods) for methods in by_class.values()])
        for suffix in ("", "_calibrated"):
            figures[f"classwise_ece{suffix}"] = means[f"ece{suffix}"]
            figures[f"foreground_ece{suffix}"] = means[f"foreground_ece{suffix}"]
        overlap = _means(
            {"iou": correct / (labelled + predicted - correct), "dice": 2 * correct / (labelled + predicted)}
            for labelled, predicted, correct in self._overlaps.T[classes]
            if labelled + predicted
        )
        figures["temperature"] = record.temperature if record else 1.0
        return Evaluation(figures | overlap, by_class, top_label)

    def _top_label(self, temperature: float) -> Scores:
        """Return the exact scores if this temperature was known beforehand, or else those of the sample."""
        if temperature in self._exact:
            return self._exact[temperature].scores()
        sums = TopLabelSums(temperature)
        for pixels in self._sample.chunks():
            sums.add(pixels)
        return sums.scores()


Tally = SigmoidTally | SoftmaxTally


def _fit_multilabel_record(counts: Sequence[LogitCounts], described: dict[str, Any]) -> CalibrationRecord:
    """Fit a binary record to each label's ``counts``, which are empty if all its pixels are ignored."""
    if not any(one.has_both_classes for one in counts):
        raise BadValuesError(
            "The pixels of each label are all of one class. A calibration needs both classes."
        )
    labels = [_label_record(one, described | {"class_names": None}) for one in counts]
    names = described.get("class_names") or range(len(labels))
    reasons = [
        f"for label {name!r}, {one.unreliable}"
        for name, one in zip(names, labels, strict=True)
        if one.unreliable
    ]
    if len(reasons) > _NAMED_LABELS:
        reasons[_NAMED_LABELS:] = [f"record.labels gives the reasons for {len(reasons) - _NAMED_LABELS} more"]
    unreliable = "; ".join(reasons) or None
    warn_if_unreliable(unreliable)
    return CalibrationRecord(
        **described,
        methods={},
        pixels=max(one.pixels for one in labels),
        positive_pixels=sum(one.positive_pixels for one in labels),
        unreliable=unreliable,
        channels=len(labels),
        task="multilabel",
        labels=labels,
    )


def _label_record(counts: LogitCounts, described: dict[str, Any]) -> CalibrationRecord:
    """Fit a binary record. Without both classes, it keeps the raw probabilities and the threshold 0.5."""
    if counts.has_both_classes:
        scalings = {name: fit_scaling(name, counts) for name in METHODS}
        methods = {
            name: MethodFit(scaling.parameters, search(counts.scaled(scaling)))
            for name, scaling in scalings.items()
        }
        unreliable = why_unreliable(scalings[described["method"]], counts)
    else:
        methods = {name: MethodFit(_UNFITTED[name], dict.fromkeys(OPERATING_POINTS, 0.5)) for name in METHODS}
        unreliable = "the pixels do not hold both classes, so the probabilities stay raw"
    return CalibrationRecord(
        **described,
        methods=methods,
        pixels=counts.pixels,
        positive_pixels=counts.positive_pixels,
        unreliable=unreliable,
    )


def _score_figures(methods: dict[str, Scores]) -> dict[str, float]:
    """Return the figures of ``raw`` and, as the calibrated ones, those of the last of ``methods``."""
    *_, calibrated = methods.values()
    figures = {}
    for suffix, scores in (("", methods["raw"]), ("_calibrated", calibrated)):
        for name in _SCORES:
            value = getattr(scores, name)
            figures[name + suffix] = math.nan if value is None else value
    return figures


def _means(rows: Iterable[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each figure over the rows in which it is a number."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            column = columns.setdefault(name, [])
            if not math.isnan(value):
                column.append(value)
    return {name: fmean(values) if values else math.nan for name, values in columns.items()}
