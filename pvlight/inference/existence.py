"""The probability that a found array is real, as a record's fit to whole arrays gives it.

It is a logistic regression on an array's size and peak logit, neither of which depends much on the threshold.
`calibrate` therefore fits it once for each record, and it serves the whole range of the operating points.
Earlier releases also used the mean logit, and stored a fit for each operating point.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.special import expit

from pvlight.calibration.record import CalibrationRecord
from pvlight.errors import InputError
from pvlight.outlines.outliner import Outlines

MIN_ARRAYS, MIN_REAL_ARRAYS = 20, 5
"""A fit needs this many found arrays, and this many real ones."""

# In calibrated logits. Thresholds this close differ by at most 0.025, and outline much the same arrays.
_SAME_CUT = 0.1


@dataclass(frozen=True)
class Existence:
    """The probability that a found array is real: σ(``weights`` · features + ``bias``)."""

    weights: list[float]
    bias: float

    def __post_init__(self) -> None:
        if len(self.weights) != 3 or not np.isfinite([*self.weights, self.bias]).all():
            raise ValueError("the existence probability needs three finite weights and a bias")

    def __call__(self, features: NDArray[np.float64]) -> NDArray[np.float64]:
        return expit(features @ self.weights + self.bias)

    @property
    def uses_mean_logit(self) -> bool:
        """Whether it does, and so holds only at the threshold that it was fitted for."""
        return self.weights[1] != 0


@dataclass(frozen=True)
class ArrayFit:
    """An entry of a record's `arrays`.

    Attributes:
        method: The method whose probabilities were outlined. It moves an outline by part of a pixel.
        cut: The raw logit at which the arrays were outlined.
        found, real: How many arrays were found, and how many of them were real.
        existence: The fit, or None if there were too few arrays.
    """

    method: str
    cut: float
    found: int
    real: int
    existence: Existence | None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        existence = Existence(**stored["existence"]) if stored["existence"] else None
        return cls(stored["method"], float(stored["cut"]), stored["found"], stored["real"], existence)


class ArrayCalibration(NamedTuple):
    """A model's existence probability, or the reason why it has none."""

    existence: Existence | None
    no_existence_because: str | None = None

    @classmethod
    def none(cls, because: str) -> Self:
        return cls(None, because)

    def probabilities(self, outlines: Outlines) -> NDArray[np.float64]:
        """Return the existence probability of each outline, or NaN if there is no fit."""
        if self.existence is None:
            return np.full(len(outlines.polygons), np.nan)
        return self.existence(array_features(outlines))


def array_calibration(record: CalibrationRecord | None, tta: str, threshold: float) -> ArrayCalibration:
    """Return the record's fit, if it holds for the arrays that the mode ``tta`` and ``threshold`` give."""
    if record is None:
        return ArrayCalibration.none("no calibration is in use")
    if record.tta != tta or not record.arrays:
        return ArrayCalibration.none(
            f"the checkpoint has no fit to arrays for TTA {tta}. `pvlight calibrate --tta {tta}` fits it"
        )
    cut = raw_cut(record, record.method, threshold)
    fit = _nearest_fit(record, cut)
    if fit.existence is None:
        return ArrayCalibration.none(
            f"the calibration found {fit.found} arrays, {fit.real} of them real, and at least {MIN_ARRAYS} "
            f"arrays with {MIN_REAL_ARRAYS} real ones are needed. Calibrate on more labelled tiles"
        )
    operating_points = record.methods[record.method].thresholds.values()
    is_in_range = min(operating_points) <= threshold <= max(operating_points)
    is_own_cut = abs(fit.cut - cut) <= _SAME_CUT * record.temperature
    if is_own_cut or (is_in_range and not fit.existence.uses_mean_logit):
        return ArrayCalibration(fit.existence)
    return ArrayCalibration.none(
        f"the checkpoint has no fit to the arrays that the threshold {threshold:g} gives. Use an operating "
        f"point, or calibrate with --method {record.method} --threshold {threshold:g}"
    )


def array_features(outlines: Outlines) -> NDArray[np.float64]:
    """Return each array's log area in the model's pixels, its mean raw logit and its peak, as (N, 3)."""
    log_area = np.log(np.maximum(shapely.area(outlines.polygons), 1))
    return np.column_stack([log_area, outlines.mean_logit, outlines.peak_logit])


def raw_cut(record: CalibrationRecord, method: str, threshold: float) -> float:
    """Return the raw logit above which the probability by ``method`` exceeds ``threshold``."""
    logits = record.temperature * np.linspace(-32, 32, 2**16)
    above = logits[expit(record.scaling(method).logits(logits)) > threshold]
    return float(above[0] if len(above) else logits[-1])


def _nearest_fit(record: CalibrationRecord, cut: float) -> ArrayFit:
    """Return the fit whose arrays are most like those at ``cut``."""
    try:
        fits = [ArrayFit.from_dict(stored) for stored in record.arrays]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The checkpoint's fit to arrays cannot be read ({error}). Calibrate it.") from error
    return min(fits, key=lambda fit: (fit.method != record.method, abs(fit.cut - cut)))
