"""Fitting a whole calibration record, for each task.

The functions' keyword arguments, ``described``, are fields of the record and are stored as they are:
``fingerprint``, ``tta``, ``tile_size``, ``gsd``, ``method`` and, optionally, ``class_names``.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.record import CalibrationRecord, MethodFit
from pvlight.calibration.sample import LogitSample
from pvlight.calibration.scalers import SCALERS, TemperatureScaler, warn_if_unreliable
from pvlight.calibration.tensors import BadValuesError
from pvlight.calibration.thresholds import OPERATING_POINTS, search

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
