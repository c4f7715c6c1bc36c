"""What is kept of one pass over labelled data, in fixed memory, and the record that is fitted to it.

Sigmoids have one kind of tally, and a softmax another. Both are used alike: `update` with each batch,
`finish` on all ranks, then `fit` and `evaluate`.

The keyword arguments ``described`` are fields of the record, and are stored as they are: `fingerprint`,
`tta`, `tile_size`, `gsd` and, optionally, `class_names`.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor
from torchmetrics import MetricCollection

from pvlight.calibration.choice import AUTO, Choice, choose, choose_for_sigmoid
from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.evaluation import Evaluation, means, score_figures
from pvlight.calibration.fitting import LIKE_PROBABILITIES, fit_scaling, warn_if_unreliable, why_unreliable
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.calibration.images import ImageCounts, images_needed
from pvlight.calibration.metrics import BinaryECE, BinaryMCE
from pvlight.calibration.record import CalibrationRecord, MethodFit
from pvlight.calibration.sample import Sampler, fit_biases, fit_temperature, softmax_held_out
from pvlight.calibration.scaling import METHODS, Scaling
from pvlight.calibration.scores import GRID, OPERATING_POINTS, TARGET_RECALL, Scores, points, score, search
from pvlight.calibration.softmax import Pixels, TopLabelSums, scores_by_class
from pvlight.calibration.tensors import (
    NO_PIXELS,
    BadValuesError,
    IgnoreIndex,
    Ranks,
    class_chunks,
    ignored_labels,
)
from pvlight.errors import listed, warn

# A warning about a record with many labels gives the reasons for this many of them.
_NAMED_LABELS = 3
# With these parameters, each method leaves the logits as they are.
_UNFITTED: dict[str, dict[str, Any]] = {
    "temperature": {"temperature": 1.0},
    "platt": {"a": 1.0, "b": 0.0},
    "isotonic": {"knots": []},
}
_NO_COUNTS = LogitCounts(np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))


def fit_record(counts: LogitCounts, **described: Any) -> CalibrationRecord:
    """Fit every method and its thresholds to the ``counts`` of a binary task. ``method`` is described too."""
    if not counts.has_both_classes:
        raise BadValuesError(
            f"All {counts.pixels:,} labelled pixels are of one class. A calibration needs both classes."
        )
    record = _label_record(counts, described)
    warn_if_unreliable(record.unreliable)
    return record


class SigmoidTally:
    """For each label a histogram, and its counts by image. A binary task has one label.

    Args:
        is_scored: Whether to keep the exact raw errors too, which `evaluate` needs.
    """

    def __init__(
        self,
        task: str,
        channels: int,
        ignore_index: IgnoreIndex,
        target_recall: float | None,
        ranks: Ranks,
        device: torch.device,
        is_scored: bool,
    ) -> None:
        self.task = task
        self.channels = channels
        self.ignore_index = ignore_index
        self.target_recall = None if target_recall is None else float(target_recall)
        self._ranks = ranks
        labels = range(channels if task == "multilabel" else 1)
        options: dict[str, Any] = {"ignore_index": ignore_index, "sync_on_compute": ranks.count > 1}
        self._histograms = [LogitHistogram(**options).to(device) for _ in labels]
        self._images = [ImageCounts(ignore_index, self.target_recall) for _ in labels]
        options["from_logits"] = True
        self._errors = [
            MetricCollection(
                {"ece": BinaryECE(**options), "mce": BinaryMCE(**options)}, compute_groups=[["ece", "mce"]]
            ).to(device)
            for _ in (labels if is_scored else [])
        ]
        self._counts: dict[int, LogitCounts] = {}
        self._exact: list[dict[str, Tensor]] = []

    def update(self, logits: Tensor, target: Tensor) -> None:
        """Count a batch."""
        logits, target = torch.atleast_1d(logits, target)
        numbers = self._ranks.next_images(len(logits))
        if not logits.numel():
            return
        for label, (histogram, images) in enumerate(zip(self._histograms, self._images, strict=True)):
            pair = (logits[:, label], target[:, label]) if self.task == "multilabel" else (logits, target)
            own_logits, own_target = (one.reshape(len(logits), -1) for one in pair)
            histogram.update(own_logits, own_target)
            images.update(own_logits, own_target, numbers)
            if self._errors:
                self._errors[label].update(own_logits, own_target)

    def finish(self) -> None:
        """Add up the ranks. A label whose pixels are all ignored is left out."""
        self._counts = {i: filled_cells(one) for i, one in enumerate(self._histograms) if one.compute().any()}
        if not self._counts:
            raise BadValuesError(NO_PIXELS)
        self._exact = [errors.compute() for errors in self._errors]
        for images in self._images:
            images.finish(self._ranks)

    def fit(self, method: str, **described: Any) -> CalibrationRecord:
        """Fit a record, or raise if no label has both classes."""
        described = described | {"target_recall": self.target_recall}
        own = [described | self._choice(label, method) for label in range(len(self._images))]
        if self.task == "binary":
            record = self._with_target_recall(fit_record(self._counts[0], **own[0]), 0)
            record = replace(record, channels=self.channels)
        else:
            if not any(counts.has_both_classes for counts in self._counts.values()):
                raise BadValuesError(
                    "The pixels of each label are all of one class. A calibration needs both classes."
                )
            labels = []
            for label, fields in enumerate(own):
                one = _label_record(self._counts.get(label, _NO_COUNTS), fields | {"class_names": None})
                labels.append(self._with_target_recall(one, label))
            record = _multilabel_record(labels, described)
        self._warn_if_too_few_images(record.class_names)
        return record

    def evaluate(self, record: CalibrationRecord | None) -> Evaluation:
        """Score the pass, raw and with ``record`` if there is one."""
        by_class, ious, thresholds = {}, {}, {}
        rows = []
        for label, counts in self._counts.items():
            exact = self._exact[label]
            scores = {"raw": replace(score(counts), ece=float(exact["ece"]), mce=float(exact["mce"]))}
            temperature, threshold = 1.0, 0.5
            if record:
                own = record.of_label(label)
                temperature, threshold = own.temperature, own.decision_threshold
                counts = counts.scaled(own.scaling(own.method))
                scores[own.method] = score(counts)
            by_class[label] = scores
            thresholds[label] = points(counts, [threshold, *GRID])
            row = score_figures(scores) | {"temperature": temperature, "threshold": threshold}
            # As with classes, the mean overlap leaves out a label that is neither present nor predicted.
            if counts.positive_pixels or expit(counts.logits[-1]) > threshold:
                chosen = thresholds[label][0]
                ious[label] = chosen.iou
                row |= {"iou": chosen.iou, "dice": chosen.dice}
            rows.append(row)
        overlap = {"iou": 0.0, "dice": 0.0}
        return Evaluation(overlap | means(rows), by_class, ious, thresholds=thresholds)

    def _choice(self, label: int, method: str) -> dict[str, str | None]:
        choice = choose_for_sigmoid(self._images[label].groups()) if method == AUTO else Choice(method)
        return {"method": choice.method, "chosen_because": choice.because}

    def _with_target_recall(self, record: CalibrationRecord, label: int) -> CalibrationRecord:
        if not self.target_recall:
            return record
        methods = {}
        for name, fit in record.methods.items():
            threshold = self._images[label].recall_threshold(record.scaling(name))
            methods[name] = replace(fit, thresholds=fit.thresholds | {TARGET_RECALL: threshold})
        return replace(record, methods=methods)

    def _warn_if_too_few_images(self, class_names: list[str] | None) -> None:
        if not self.target_recall:
            return
        needed = images_needed(self.target_recall)
        if short := [i for i, images in enumerate(self._images) if images.images_with_positives < needed]:
            names = listed([class_names[i] if class_names else str(i) for i in short])
            of_labels = f" of the labels {names}" if self.task == "multilabel" else ""
            warn(
                f"target_recall={self.target_recall:g} needs at least {needed} images with positive pixels"
                f"{of_labels}. With fewer, its threshold is 0, and its mask holds every pixel."
            )


class SoftmaxTally:
    """A sample of the pixels, and exact sums of them all under the scalings that are ``known`` beforehand.

    `evaluate` needs the first of those to be the raw one.
    """

    def __init__(
        self, classes: int, ignore_index: IgnoreIndex, ranks: Ranks, known: Sequence[Scaling]
    ) -> None:
        self.classes = classes
        self.ignore_index = ignore_index
        self._ranks = ranks
        self._sampler = Sampler(classes)
        self._exact = [TopLabelSums(scaling) for scaling in known]
        self._predicted = np.zeros((2, classes))  # The pixels that are predicted as each class, and rightly.
        self._like_probabilities = True  # The sample keeps only differences of logits, and cannot tell.

    def update(self, logits: Tensor, target: Tensor) -> NDArray[np.float64]:
        """Count a batch. Return the summed confidence of the wrong pixels, in shape (images, 1)."""
        if self._like_probabilities and logits.numel():
            self._like_probabilities = bool(logits.min() >= 0 and logits.max() <= 1)
        confident_errors = np.zeros((len(logits), 1))
        numbers = self._ranks.next_images(len(logits))
        for chunk in class_chunks(logits, target, self.ignore_index):
            pixels = Pixels.of(chunk)
            self._sampler.add(pixels, numbers[chunk.images], chunk.positions)
            if self._exact:
                for sums in self._exact[1:]:  # The raw scaling comes last, since it uses up the gaps.
                    sums.add(pixels)
                predicted, confidence = self._exact[0].add(pixels)
                labels = pixels.labels.cpu().numpy()
                right = pixels.weights * (predicted == labels)
                errors = confidence * (pixels.weights - right)
                confident_errors[chunk.images, 0] += errors.reshape(-1, len(chunk.positions)).sum(axis=1)
                self._predicted[0] += np.bincount(predicted, pixels.weights, self.classes)
                self._predicted[1] += np.bincount(labels, right, self.classes)
        return confident_errors

    def finish(self) -> None:
        """Add up the ranks."""
        self._sampler.finish(self._ranks)
        self._like_probabilities = all(self._ranks.gathered(self._like_probabilities))
        self._predicted = self._ranks.summed(self._predicted)
        for exact in self._exact:
            exact.sums = self._ranks.summed(exact.sums)
            exact.losses = self._ranks.summed(exact.losses)

    def fit(self, method: str, **described: Any) -> CalibrationRecord:
        """Fit a record, or raise if only one class is labelled."""
        pixels = int(self._sampler.class_pixels.sum())
        if np.count_nonzero(self._sampler.class_pixels) < 2:
            raise BadValuesError(f"All {pixels:,} labelled pixels are of one class. A calibration needs two.")
        temperature, unreliable = fit_temperature(self._sampler)
        fits = [temperature, fit_biases(self._sampler, temperature)]
        choice = Choice(method)
        if method == AUTO:
            choice = choose(softmax_held_out(self._sampler.small_sample, fits), "bias")
        if self._like_probabilities and not unreliable:
            unreliable = f"{LIKE_PROBABILITIES} softmax"
        warn_if_unreliable(unreliable)
        return CalibrationRecord(
            **described,
            method=choice.method,
            methods={fit.method: MethodFit(fit.parameters, {}) for fit in fits},
            pixels=pixels,
            positive_pixels=pixels,
            unreliable=unreliable,
            channels=self.classes,
            task="multiclass",
            chosen_because=choice.because,
        )

    def evaluate(self, record: CalibrationRecord | None) -> Evaluation:
        """Score the pass, raw and with ``record`` if there is one."""
        scalings = [Scaling(), record.scaling(record.method)] if record else [Scaling()]
        sample = self._sampler.sample
        top_label = {one.method: self._top_label(one) for one in scalings}
        columns = {one.method: scores_by_class(sample.chunks(), self.classes, one) for one in scalings}
        classes = sorted(set(range(self.classes)) - set(ignored_labels(self.ignore_index)))
        by_class = {number: {name: column[number] for name, column in columns.items()} for number in classes}
        figures = score_figures(top_label)
        of_classes = means(score_figures(methods) for methods in by_class.values())
        for suffix in ("", "_calibrated"):
            figures[f"classwise_ece{suffix}"] = of_classes[f"ece{suffix}"]
            figures[f"foreground_ece{suffix}"] = of_classes[f"foreground_ece{suffix}"]
            figures[f"area_ratio{suffix}"] = of_classes[f"area_ratio{suffix}"]
        predicted, correct = self._predicted
        unions = self._sampler.class_pixels + predicted - correct
        ious = {number: float(correct[number] / unions[number]) for number in classes if unions[number]}
        overlap = means({"iou": iou, "dice": 2 * iou / (1 + iou)} for iou in ious.values())
        figures["temperature"] = record.temperature if record else 1.0
        return Evaluation(figures | overlap, by_class, ious, top_label)

    def _top_label(self, scaling: Scaling) -> Scores:
        """Return the exact scores if this scaling was known beforehand, or else those of the sample."""
        for exact in self._exact:
            if exact.scaling == scaling:
                return exact.scores()
        sums = TopLabelSums(scaling)
        for pixels in self._sampler.sample.chunks():
            sums.add(pixels)
        return sums.scores()


Tally = SigmoidTally | SoftmaxTally


def _multilabel_record(labels: list[CalibrationRecord], described: dict[str, Any]) -> CalibrationRecord:
    """Join the binary records of the labels."""
    uses = Counter(one.method for one in labels)
    because = None
    if labels[0].chosen_because:
        because = (
            f"Platt's fit is clearly better on held-out images for {uses['platt']} of {len(labels)} labels, "
            "and record.labels gives the reasons"
        )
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
        method=labels[0].method if len(uses) == 1 else AUTO,
        methods={},
        pixels=max(one.pixels for one in labels),
        positive_pixels=sum(one.positive_pixels for one in labels),
        unreliable=unreliable,
        channels=len(labels),
        task="multilabel",
        labels=labels,
        chosen_because=because,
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
