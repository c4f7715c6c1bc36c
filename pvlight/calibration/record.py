"""The calibration of one set of weights under one way of predicting.

A record is plain values. Its `scaling` applies them in NumPy, and torch is loaded only for tensors.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pvlight import formats
from pvlight.calibration.scaling import METHODS, SOFTMAX_METHODS, Scaling, why_at_bound
from pvlight.calibration.scores import BEST, OPERATING_POINTS, TARGET_RECALL
from pvlight.errors import InputError, check_choice, check_range, warn

if TYPE_CHECKING:
    from torch import Tensor, nn

    from pvlight.calibration.scalers import CalibratedHead

TASKS = ("binary", "multiclass", "multilabel")
Threshold = str | float | Sequence[str | float]
# A record is stored without the fields that have these values.
_UNUSED: dict[str, Any] = {
    "task": "binary",
    "class_names": None,
    "labels": [],
    "chosen_because": None,
    "target_recall": None,
}


@dataclass(frozen=True)
class MethodFit:
    """One method's fitted ``parameters``, and the threshold of each operating point on its probabilities."""

    parameters: dict[str, Any]
    thresholds: dict[str, float]


@dataclass(frozen=True, repr=False)
class CalibrationRecord:
    """The calibration that a checkpoint holds for one mode of test-time augmentation (TTA).

    A record consists of plain values. Get one from `load_calibration`, `CalibrationCallback.record`,
    `fit_calibration` or `Model.record`.

    Attributes:
        fingerprint: The SHA-256 of the weights that gave the logits, or empty if they are not known.
        tta: The TTA mode that gave the logits, or None if it is not known.
        tile_size: The side of the network's input in pixels, or None if it is not known or there is none.
        gsd: The ground resolution of that input in metres per pixel, if it is known.
        method: The key in `methods` that `probabilities` and `mask` apply. A multi-label record has `auto`
            if its labels use different ones.
        methods: Each method's fitted `parameters`, and the `thresholds` of its operating points. A
            multi-class record has no thresholds, and a multi-label record has these in `labels`.
        pixels: The number of labelled pixels that it was fitted to.
        positive_pixels: How many of those are positive, summed over the classes or labels.
        unreliable: Why the fit should not be trusted, or None.
        groups: Salted hashes of the groups of tiles that it was fitted to. The callback stores none.
        channels: The number of channels of the head that the callback saw. A binary head has 1 or 2.
        arrays: The fit to whole objects that `calibrate` adds, as a list of dicts. The callback has none.
        task: `binary`, `multiclass` or `multilabel`.
        class_names: The names that the callback was given, or None.
        labels: The binary record of each label of a multi-label task.
        chosen_because: Why `auto` chose `method`, or None if the method was given.
        target_recall: The mean recall of the operating point `target-recall`, if there is one.
        checksums: Those of the tensors that gave the logits, by which `wrap` tells other weights. They are
            taken from the checkpoint, and are not stored.

    Examples:
        >>> import torch, pvlight
        >>> record = pvlight.load_calibration("best.ckpt")
        >>> logits = torch.tensor([-1.0, 0.0, 1.0])
        >>> torch.equal(record.probabilities(logits), torch.sigmoid(logits / record.temperature))
        True
        >>> record.mask(logits).tolist()
        [False, False, True]
    """

    fingerprint: str
    tta: str | None
    tile_size: int | None
    gsd: float | None
    method: str
    methods: dict[str, MethodFit]
    pixels: int
    positive_pixels: int
    unreliable: str | None
    groups: list[str] = field(default_factory=list)
    channels: int = 1
    arrays: list[dict[str, Any]] = field(default_factory=list)
    task: str = "binary"
    class_names: list[str] | None = None
    labels: list["CalibrationRecord"] = field(default_factory=list)
    chosen_because: str | None = None
    target_recall: float | None = None
    checksums: frozenset[int] | None = field(default=None, compare=False)

    @property
    def stored_under(self) -> str:
        """The TTA mode under which a file keeps the record. One whose mode is unknown is the default."""
        return self.tta or "none"

    @property
    def temperature(self) -> Any:
        """The fitted temperature T*, whichever method is in use. A multi-label record has a list."""
        if self.labels:
            return [one.temperature for one in self.labels]
        return self.methods["temperature"].parameters["temperature"]

    @property
    def decision_threshold(self) -> Any:
        """The threshold τ* on `probabilities`. It is a list for multi-label, and None for multi-class."""
        return self._threshold(None, BEST)

    @property
    def threshold(self) -> Any:
        """The threshold τ* on σ(z / T*). Reading it warns if another method is in use."""
        if self.method != "temperature" and self.task != "multiclass":
            warn(
                f"record.threshold belongs to temperature scaling, but this record uses {self.method}. "
                "The threshold for record.probabilities() is record.decision_threshold."
            )
        return self._threshold("temperature", BEST)

    def probabilities(self, logits: "Tensor", method: str | None = None) -> "Tensor":
        """Return the calibrated probabilities, on the device of `logits`.

        Args:
            logits: Raw logits, whose shape the result has too. A binary record takes any shape, and the
                others take (N, C, ...). If a binary record was fitted to a head with two channels, logits
                of shape (N, 2, ...) give probabilities of shape (N, ...).
            method: A key of `methods`. By default it is the method in use.
        """
        return self._head(method).probabilities(logits)

    def mask(
        self, logits: "Tensor", method: str | None = None, threshold: Threshold | None = None
    ) -> "Tensor":
        """Return where the calibrated probability is above a threshold.

        A multi-class record returns the class with the highest raw logit instead, in shape (N, ...). With a
        bias for each class, that is not always the class with the highest calibrated probability.

        Args:
            logits: Raw logits, shaped as for `probabilities`.
            method: As for `probabilities`.
            threshold: A probability, or the name of an operating point such as `high-recall` or
                `target-recall`. By default it is the method's τ*. A multi-label record also takes a list,
                with one for each label.
        """
        if threshold is not None and self.task == "multiclass":
            raise InputError(
                "A multi-class mask has no threshold. Apply one to record.probabilities(logits)."
            )
        if method in (*OPERATING_POINTS, TARGET_RECALL) or isinstance(method, float):
            raise InputError(f"The second argument is the method. Write mask(logits, threshold={method!r}).")
        wanted = BEST if threshold is None else threshold
        return self._head(method).mask(logits, self._threshold(method, wanted))

    def wrap(
        self, network: "nn.Module", method: str | None = None, *, check_weights: bool = True
    ) -> "nn.Module":
        """Return a module that maps the network's input to calibrated probabilities.

        It can be exported with `torch.export` and `torch.onnx.export`.

        Args:
            network: A module that maps one tensor to the logits. It is shared, not copied, and is put in
                eval mode, in which it was calibrated.
            method: As for `probabilities`.
            check_weights: Whether to refuse a network whose weights the record was not fitted to. Only a
                record from a checkpoint or from the callback knows its weights.

        Examples:
            >>> import torch, pvlight
            >>> calibrated = pvlight.load_calibration("best.ckpt").wrap(pvlight.load_segmenter("best.ckpt"))
            >>> calibrated(torch.rand(2, 3, 64, 64)).shape
            torch.Size([2, 1, 64, 64])
        """
        from pvlight.calibration import scalers  # It loads torch.

        if not hasattr(network, "state_dict"):
            raise InputError(f"record.wrap needs a torch.nn.Module, not a {type(network).__name__}.")
        if check_weights and self.checksums is not None:
            scalers.check_weights(network, self.checksums)
        return self._head(method).after(network)

    def using(self, method: str) -> Self:
        """Return this binary record with another method in use, and with that method's own `unreliable`."""
        self._fit(method)  # It refuses a method that the record lacks.
        # Every reason but a temperature at its bound lies in the data, and so holds for all methods.
        at_bound = why_at_bound(self.temperature)
        shared = None if self.unreliable == at_bound else self.unreliable
        own = at_bound if method == "temperature" else None
        because = self.chosen_because if method == self.method else None
        return replace(self, method=method, unreliable=shared or own, chosen_because=because)

    def of_label(self, number: int) -> "CalibrationRecord":
        """Return the binary record of a label. A binary record is its own only label."""
        return self.labels[number] if self.labels else self

    def scaling(self, method: str) -> Scaling:
        """Return a method's function from raw to calibrated logits, for NumPy arrays."""
        return Scaling(method, self._fit(method).parameters)

    def __repr__(self) -> str:
        shown = [self.task, f"method={self.method!r}"]
        if self.task != "binary":
            shown.append(f"channels={self.channels}")
        if self.task != "multilabel":
            shown.append(f"temperature={self.temperature:.4g}")
        if self.task == "binary":
            shown.append(f"decision_threshold={self.decision_threshold:g}")
        shown += [f"tta={self.tta!r}", f"pixels={self.pixels}"]
        if self.unreliable:
            shown.append("unreliable")
        return f"CalibrationRecord({', '.join(shown)})"

    def to_dict(self) -> dict[str, Any]:
        """Return the record as it is stored in a checkpoint."""
        stored = asdict(self) | {"labels": [one.to_dict() for one in self.labels]}
        del stored["checksums"]
        for name, unused in _UNUSED.items():
            if stored[name] == unused:
                del stored[name]
        return formats.RECORD.stamp(stored)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Read a stored record, or raise KeyError, TypeError or ValueError if it is damaged.

        The record may lack methods and optional fields that were added after it was written. Methods and
        fields that this release does not know are skipped.
        """
        stored = formats.RECORD.migrate(stored)
        known = formats.known_fields(cls, stored)
        known["methods"] = {
            name: MethodFit(fit["parameters"], fit["thresholds"])
            for name, fit in stored["methods"].items()
            if name in (SOFTMAX_METHODS if stored.get("task") == "multiclass" else METHODS)
        }
        known["labels"] = [cls.from_dict(label) for label in stored.get("labels", [])]
        record = cls(**known)
        record._check()
        return record

    def _head(self, method: str | None) -> "CalibratedHead":
        from pvlight.calibration.scalers import CalibratedHead  # It loads torch.

        own = None if method == self.method else method  # For `auto`, each label has its own.
        scalings = [one.scaling(own or one.method) for one in self.labels or [self]]
        return CalibratedHead(self.task, self.channels, scalings)

    def _fit(self, method: str) -> MethodFit:
        if self.labels:
            raise InputError("A multi-label record has a scaler for each label. Take it from record.labels.")
        check_choice("For this record, the method", method, self.methods)
        return self.methods[method]

    def _threshold(self, method: str | None, wanted: Any) -> Any:
        """Return the probability that ``wanted`` stands for. Multi-label has a list, and multi-class None."""
        if self.labels:
            each = list(wanted) if np.ndim(wanted) else [wanted] * len(self.labels)
            if len(each) != len(self.labels):
                raise InputError(f"There are {len(each)} thresholds for {len(self.labels)} labels.")
            own = None if method == self.method else method
            return [one._threshold(own, value) for one, value in zip(self.labels, each, strict=True)]
        if np.ndim(wanted):
            raise InputError("A binary record takes one threshold, and not a list.")
        if not isinstance(wanted, str):
            check_range("threshold", wanted, 0, 1)
            return wanted
        thresholds = self._fit(method or self.method).thresholds
        if wanted == TARGET_RECALL and wanted not in thresholds:
            raise InputError("This record has no target recall. Fit it with target_recall=0.9, for example.")
        if thresholds:
            check_choice("A threshold that is no number", wanted, thresholds)
        return thresholds.get(wanted)

    def _check(self) -> None:
        """Raise if a stored record holds a value that no fit gives."""
        check_choice("The task", self.task, TASKS)
        for field_name in ("tile_size", "gsd", "pixels", "positive_pixels"):
            check_range(field_name, getattr(self, field_name), 0, math.inf)
        if len(self.labels) != (self.channels if self.task == "multilabel" else 0):
            raise InputError(f"A {self.task} head of {self.channels} channels has {len(self.labels)} labels.")
        if "bias" in self.methods and len(self.methods["bias"].parameters["biases"]) != self.channels:
            raise InputError(f"A head of {self.channels} channels needs as many biases.")
        points = () if self.task == "multiclass" else OPERATING_POINTS
        for one in self.labels or [self]:
            for name in {"temperature", one.method, *one.methods}:
                one.scaling(name)  # It checks the parameters.
                for point in {*points, *one.methods[name].thresholds}:
                    check_range(point, one.methods[name].thresholds[point], 0, 1)
