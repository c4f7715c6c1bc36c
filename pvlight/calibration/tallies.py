"""What is kept of one pass over labelled data, in fixed memory, and fitting a record to it.

Fitting a whole calibration record, for each task.

The functions' keyword arguments, ``described``, are fields of the record and are stored as they are:
``fingerprint``, ``tta``, ``tile_size``, ``gsd``, ``method`` and, optionally, ``class_names``.

What is kept of one pass over labelled data, in fixed memory: a tally for sigmoids, and one for a softmax.

Both are used alike: ``update`` with each batch, ``finish`` on all ranks, then ``fit`` and ``evaluate``.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import MetricCollection

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.calibration.metrics import BinaryECE, BinaryMCE
from pvlight.calibration.record import CalibrationRecord, MethodFit
from pvlight.calibration.scalers import SCALERS, TemperatureScaler, warn_if_unreliable
from pvlight.calibration.scores import GRID, OPERATING_POINTS, Point, Scores, points, score, search
from pvlight.calibration.softmax import LogitSample, TopLabelSums, scores_by_class
from pvlight.calibration.tensors import NO_PIXELS, BadValuesError, from_all_ranks, pixel_chunks

# A warning about a record with many labels gives the reasons for this many of them.
_NAMED_LABELS = 3


def fit_record(counts: LogitCounts, **described: Any) -> CalibrationRecord:
    """Fit every method and its thresholds to the ``counts`` of a binary task."""
    if not _has_both_classes(counts):
        raise BadValuesError(
            f"All {counts.pixels:,} labelled pixels are of one class. A calibration needs both classes."
        )
    record = _label_record(counts, described)
    warn_if_unreliable(record.unreliable)
    return record


def fit_multilabel_record(counts: Sequence[LogitCounts | None], **described: Any) -> CalibrationRecord:
    """Fit a binary record to each label's ``counts``, which are None if all its pixels are ignored."""
    if not any(map(_has_both_classes, counts)):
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
    warn_if_unreliable(unreliable := "; ".join(reasons) or None)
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


def fit_multiclass_record(
    sample: LogitSample, labelled: NDArray, like_probabilities: bool, **described: Any
) -> CalibrationRecord:
    """Fit the temperature of a softmax.

    Args:
        labelled: The number of pixels of each class.
        like_probabilities: Whether all logits lay between 0 and 1.
    """
    pixels = int(labelled.sum())
    if np.count_nonzero(labelled) < 2:
        raise BadValuesError(f"All {pixels:,} labelled pixels are of one class. A calibration needs two.")
    scaler = TemperatureScaler().fit_softmax(sample)
    if like_probabilities and not scaler.unreliable:
        scaler.unreliable = (
            "all logits lie between 0 and 1, like probabilities; pass the values from before the softmax"
        )
    warn_if_unreliable(scaler.unreliable)
    return CalibrationRecord(
        **described,
        methods={scaler.method: MethodFit(scaler.arguments(), {})},
        pixels=pixels,
        positive_pixels=pixels,
        unreliable=scaler.unreliable,
        channels=sample.classes,
        task="multiclass",
    )


def _has_both_classes(counts: LogitCounts | None) -> bool:
    return counts is not None and 0 < counts.positive_pixels < counts.pixels


def _label_record(counts: LogitCounts | None, described: dict[str, Any]) -> CalibrationRecord:
    """Fit a binary record. Without both classes, it keeps the raw probabilities and the threshold 0.5."""
    scalers, methods = {name: kind() for name, kind in SCALERS.items()}, {}
    for name, scaler in scalers.items():
        if counts and _has_both_classes(counts):
            thresholds = search(counts.scaled(scaler.fit_counts(counts).scaling))
        else:
            thresholds = dict.fromkeys(OPERATING_POINTS, 0.5)
            scaler.unreliable = "the pixels do not hold both classes, so the probabilities stay raw"
        methods[name] = MethodFit(scaler.arguments(), thresholds)
    return CalibrationRecord(
        **described,
        methods=methods,
        pixels=counts.pixels if counts else 0,
        positive_pixels=counts.positive_pixels if counts else 0,
        unreliable=scalers[described["method"]].unreliable,
    )


_SCORES = ("ece", "mce", "nll", "brier", "foreground_ece")


def score_names(task: str) -> list[str]:
    """Return the names of the figures that exist both raw and calibrated."""
    return [*_SCORES, "classwise_ece"] if task == "multiclass" else list(_SCORES)


def figure_names(task: str) -> list[str]:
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
        self.task, self.channels = task, channels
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
        self._exact = {i: {k: float(v) for k, v in self._errors[i].compute().items()} for i in self._counts}

    def fit(self, **described: Any) -> CalibrationRecord:
        if self.task == "multilabel":
            return fit_multilabel_record([self._counts.get(i) for i in range(self.channels)], **described)
        return replace(fit_record(self._counts[0], **described), channels=self.channels)

    def evaluate(self, record: CalibrationRecord | None) -> Evaluation:
        by_class, thresholds, rows = {}, {}, []
        for label, counts in self._counts.items():
            scores = by_class[label] = {"raw": replace(score(counts), **self._exact[label])}  # type: ignore[arg-type]
            temperature, threshold = 1.0, 0.5
            if own := record and (record.labels or [record])[label]:
                temperature, threshold = own.temperature, own.decision_threshold
                counts = counts.scaled(own.scaling(own.method))
                scores[own.method] = score(counts)
            best, *_ = thresholds[label] = points(counts, [threshold, *GRID])
            row = _score_figures(scores) | {"temperature": temperature, "threshold": threshold}
            # As with classes, the mean overlap leaves out a label that is neither present nor predicted.
            is_absent = not counts.positive_pixels and counts.logits[-1] <= math.log(
                threshold / (1 - threshold)
            )
            rows.append(row if is_absent else row | {"iou": best.iou, "dice": best.dice})
        overlap = {"iou": 0.0, "dice": 0.0}
        return Evaluation(overlap | _means(rows), by_class, thresholds=thresholds)


class SoftmaxTally:
    """Exact sums of all pixels at the temperatures that are known beforehand, and a sample for the rest.

    Args:
        temperature: That of a stored record, whose top-label scores are then exact too.
    """

    def __init__(self, classes: int, ignore_index: int | None, temperature: float = 1.0) -> None:
        self.classes, self.ignore_index = classes, ignore_index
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
        for totals in (
            self._overlaps,
            *(part for one in self._exact.values() for part in (one.sums, one.losses)),
        ):
            totals[:] = np.sum(from_all_ranks(totals), axis=0)

    def fit(self, **described: Any) -> CalibrationRecord:
        return fit_multiclass_record(self._sample, self._overlaps[0], self._like_probabilities, **described)

    def evaluate(self, record: CalibrationRecord | None) -> Evaluation:
        temperatures = {"raw": 1.0} | ({record.method: record.temperature} if record else {})
        top_label = {name: self._top_label(one) for name, one in temperatures.items()}
        columns = {name: scores_by_class(self._sample, one) for name, one in temperatures.items()}
        classes = [number for number in range(self.classes) if number != self.ignore_index]
        by_class = {number: {name: column[number] for name, column in columns.items()} for number in classes}
        figures, means = _score_figures(top_label), _means(map(_score_figures, by_class.values()))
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
        if not (sums := self._exact.get(temperature)):
            sums = TopLabelSums(temperature)
            for pixels in self._sample.chunks():
                sums.add(pixels)
        return sums.scores()


Tally = SigmoidTally | SoftmaxTally


def _score_figures(methods: dict[str, Scores]) -> dict[str, float]:
    """Return the figures of ``raw`` and, as the calibrated ones, those of the last of ``methods``."""
    *_, calibrated = methods.values()
    return {
        name + suffix: math.nan if (value := getattr(scores, name)) is None else value
        for suffix, scores in (("", methods["raw"]), ("_calibrated", calibrated))
        for name in _SCORES
    }


def _means(rows: Iterable[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each figure over the rows in which it is a number."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).extend([] if math.isnan(value) else [value])
    return {name: fmean(values) if values else math.nan for name, values in columns.items()}
