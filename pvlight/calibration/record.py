"""The calibration of one set of weights under one way of predicting."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from pvlight.calibration.arrays import ArrayFit
from pvlight.calibration.counting import BadValuesError, channel_difference
from pvlight.calibration.histogram import LogitCounts
from pvlight.calibration.scalers import SCALERS, Scaler
from pvlight.calibration.scores import scaled
from pvlight.calibration.thresholds import BEST, OPERATING_POINTS, search
from pvlight.errors import check_choice, check_range
from pvlight.files import FORMAT

# In calibrated logits: thresholds so close, 0.025 apart at most, outline much the same arrays.
_SAME_CUT = 0.1


@dataclass(frozen=True)
class MethodFit:
    """A scaler's arguments, and the threshold of each operating point on its probabilities."""

    parameters: dict[str, Any]
    thresholds: dict[str, float]


@dataclass(frozen=True)
class CalibrationRecord:
    """What a checkpoint holds for one TTA mode.

    Attributes:
        fingerprint: SHA-256 of the weights that gave the logits.
        tile_size: side of the network's input in pixels; None for a plain classifier.
        gsd: metres per pixel of that input, if known.
        method: the key in ``methods`` that :meth:`probabilities` and :meth:`mask` apply.
        unreliable: why the fit should not be trusted, or None.
        groups: the names of the groups that it was fitted to. The callback knows none.
        channels: of the head that the callback saw, 1 or 2.
        arrays: what is known of whole arrays, for each threshold. The callback knows nothing.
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
    arrays: list[ArrayFit] = field(default_factory=list, repr=False)

    @property
    def temperature(self) -> float:
        """T*, whichever method is in use."""
        return self.methods["temperature"].parameters["temperature"]

    @property
    def threshold(self) -> float:
        """τ* on σ(z / T*), whichever method is in use."""
        return self.methods["temperature"].thresholds[BEST]

    def probabilities(self, logits: Tensor) -> Tensor:
        """Calibrated probabilities by the method in use, on the device of ``logits``.

        If the record is of a head with two channels, logits of shape (N, 2, …) give (N, …).
        """
        logits = torch.as_tensor(logits)
        if self.channels == 2 and logits.shape[1:2] == (2,):
            logits = channel_difference(logits)
        return self.scaler(self.method)(logits).sigmoid()

    def mask(self, logits: Tensor) -> Tensor:
        """Where the calibrated probability is above the τ* of the method in use."""
        return self.probabilities(logits) > self.methods[self.method].thresholds[BEST]

    def scaler(self, method: str) -> Scaler:
        return SCALERS[method](**self.methods[method].parameters)

    def cut(self, method: str, threshold: float) -> float:
        """The raw logit above which the probability by ``method`` is over ``threshold``."""
        logits = self.temperature * torch.linspace(-32, 32, 2**16, dtype=torch.float64)
        above = logits[self.scaler(method)(logits).sigmoid() > threshold]
        return (above[0] if len(above) else logits[-1]).item()

    def same_cut(self, one: float, other: float) -> bool:
        return abs(one - other) <= _SAME_CUT * self.temperature

    def array_fit(self, threshold: float) -> ArrayFit | None:
        """The fit to the arrays that ``threshold`` gives by the method in use."""
        cut = self.cut(self.method, threshold)
        near = (fit for fit in self.arrays if fit.method == self.method and self.same_cut(fit.cut, cut))
        return min(near, key=lambda fit: abs(fit.cut - cut), default=None)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Raises KeyError, TypeError or ValueError unless ``stored`` is a whole, usable record."""
        fields = {name: stored[name] for name in cls.__dataclass_fields__ if name != "arrays"}
        fields["arrays"] = [ArrayFit.from_dict(one) for one in stored.get("arrays", [])]
        fields["methods"] = {name: MethodFit(**stored["methods"][name]) for name in SCALERS}
        record = cls(**fields)
        check_choice("method", record.method, SCALERS)
        for name, fit in record.methods.items():
            record.scaler(name)
            for point in OPERATING_POINTS:
                check_range(point, fit.thresholds[point], 0, 1)
        return record


def fit_record(
    counts: LogitCounts, *, fingerprint: str, tta: str, tile_size: int | None, gsd: float | None, method: str
) -> CalibrationRecord:
    """Fit every method, and each one's thresholds, to ``counts``."""
    if counts.positive_pixels in (0, counts.pixels):
        raise BadValuesError(
            f"All {counts.pixels:,} labelled pixels are of one class. A calibration needs PV and background."
        )
    scalers = {name: kind().fit(counts) for name, kind in SCALERS.items()}
    return CalibrationRecord(
        fingerprint=fingerprint,
        tta=tta,
        tile_size=tile_size,
        gsd=gsd,
        method=method,
        methods={name: MethodFit(s.arguments(), search(scaled(counts, s))) for name, s in scalers.items()},
        pixels=counts.pixels,
        positive_pixels=counts.positive_pixels,
        unreliable=scalers[method].unreliable,
    )
