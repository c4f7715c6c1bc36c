"""The calibration of one set of weights under one way of predicting."""

import math
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Self

from pvlight import formats
from pvlight.calibration.scaling import METHODS, Scaling
from pvlight.calibration.thresholds import BEST, OPERATING_POINTS
from pvlight.errors import check_choice, check_range

if TYPE_CHECKING:
    from torch import Tensor

    from pvlight.calibration.scalers import Scaler


@dataclass(frozen=True)
class MethodFit:
    """One method's fitted ``parameters``, and the threshold of each operating point on its probabilities."""

    parameters: dict[str, Any]
    thresholds: dict[str, float]


@dataclass(frozen=True)
class CalibrationRecord:
    """The calibration that a checkpoint holds for one mode of test-time augmentation (TTA).

    A record consists of plain values. Get one from `load_calibration` or `Model.record`.

    Attributes:
        fingerprint: The SHA-256 of the weights that gave the logits.
        tta: The TTA mode that gave the logits. The callback's is `none`.
        tile_size: The side of the network's input in pixels, or None for a plain classifier.
        gsd: The ground resolution of that input in metres per pixel, if it is known.
        method: The key in `methods` that `probabilities` and `mask` apply.
        methods: Each method's fitted `parameters`, and the `thresholds` of its operating points.
        pixels: The number of labelled pixels that it was fitted to.
        positive_pixels: How many of those are positive.
        unreliable: Why the fit should not be trusted, or None.
        groups: The names of the groups of tiles that it was fitted to. The callback stores none.
        channels: The number of channels of the head that the callback saw, 1 or 2.
        arrays: The fits to whole objects that `calibrate` adds, as dicts. The callback stores none.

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
    tta: str
    tile_size: int | None
    gsd: float | None
    method: str
    methods: dict[str, MethodFit]
    pixels: int
    positive_pixels: int
    unreliable: str | None
    groups: list[str] = field(default_factory=list, repr=False)
    channels: int = 1
    arrays: list[dict[str, Any]] = field(default_factory=list, repr=False)

    @property
    def temperature(self) -> float:
        """The fitted temperature T*, whichever method is in use."""
        return self.methods["temperature"].parameters["temperature"]

    @property
    def threshold(self) -> float:
        """The threshold τ* on σ(z / T*), whichever method is in use."""
        return self.methods["temperature"].thresholds[BEST]

    def probabilities(self, logits: "Tensor") -> "Tensor":
        """Return the calibrated probabilities by the method in use, on the device of `logits`.

        Args:
            logits: Raw logits of any shape, which the result has too. If the record was fitted to a head
                with two channels, logits of shape (N, 2, ...) give probabilities of shape (N, ...).
        """
        import torch

        from pvlight.calibration.tensors import channel_difference

        logits = torch.as_tensor(logits)
        if self.channels == 2 and logits.shape[1:2] == (2,):
            logits = channel_difference(logits)
        return self.scaler(self.method)(logits).sigmoid()

    def mask(self, logits: "Tensor") -> "Tensor":
        """Return where the calibrated probability is above the τ* of the method in use.

        Args:
            logits: Raw logits, shaped as for `probabilities`.
        """
        return self.probabilities(logits) > self.methods[self.method].thresholds[BEST]

    def scaling(self, method: str) -> Scaling:
        """Return a method's function from raw to calibrated logits, for NumPy arrays."""
        return Scaling(method, self.methods[method].parameters)

    def scaler(self, method: str) -> "Scaler":
        """Return a method's function from raw to calibrated logits, as a torch module."""
        from pvlight.calibration.scalers import SCALERS

        return SCALERS[method](**self.methods[method].parameters)

    def to_dict(self) -> dict[str, Any]:
        """Return the record as it is stored in a checkpoint."""
        return formats.RECORD.stamp(asdict(self))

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
            if name in METHODS
        }
        record = cls(**known)
        for name in ("tile_size", "gsd", "pixels", "positive_pixels"):
            check_range(name, stored[name], 0, math.inf)
        for needed in ("temperature", record.method):
            check_choice("The method", needed, record.methods)
        for name, fit in record.methods.items():
            record.scaling(name)
            for point in OPERATING_POINTS:
                check_range(point, fit.thresholds[point], 0, 1)
        return record
