"""A record's fits to whole arrays, and finding the one that suits a threshold."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit

from pvlight.calibration.record import CalibrationRecord
from pvlight.capacity.existence import MIN_ARRAYS, MIN_REAL_ARRAYS, Existence
from pvlight.capacity.likeness import Likeness
from pvlight.capacity.totals import MIN_GROUPS, MIN_GROUPS_WITH_PV, Capacity, Spread
from pvlight.errors import InputError
from pvlight.formats import known_fields

# In calibrated logits. Thresholds this close differ by at most 0.025, and outline much the same arrays.
_SAME_CUT = 0.1


@dataclass(frozen=True)
class ArrayFit:
    """The fit to the arrays that one method and threshold give.

    Attributes:
        method: The method whose probabilities were outlined. It moves an outline by part of a pixel.
        cut: The raw logit at which the arrays were outlined.
        min_area: The area of the smallest array that counts, in the model's pixels.
        found, real, groups, groups_with_pv: How many of each it was fitted to.
        existence, capacity: The fitted models. Both are None if too few arrays were found.
        likeness: What is usual in the calibration data. The first release did not keep it.
        outline_error: How far the outlines' area was from the labelled area, as a share of that.
    """

    method: str
    cut: float
    min_area: float
    found: int
    real: int
    groups: int
    groups_with_pv: int
    existence: Existence | None
    capacity: Capacity | None
    likeness: Likeness | None = None
    outline_error: float | None = None

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        values = known_fields(cls, stored)
        if stored["existence"]:
            factors = dict(stored["capacity"])
            spread = factors.pop("spread")
            if not all(
                0 <= one < np.inf for one in [stored["min_area"], *(factors | (spread or {})).values()]
            ):
                raise ValueError("a capacity's factors must be finite and not negative")
            values["existence"] = Existence(**stored["existence"])
            values["capacity"] = Capacity(**factors, spread=spread and Spread(**spread))
            counts = stored["found"], stored["real"], stored["groups"], factors["density"]
            usual = stored.get("likeness")
            values["likeness"] = Likeness(**usual) if usual else Likeness.from_counts(*counts)
        return cls(**values)

    @property
    def corrects_a_bias(self) -> bool:
        """Whether the outlines' error lies outside the 90% interval of the scale that corrects it."""
        spread = self.capacity and self.capacity.spread
        return bool(spread and abs(self.outline_error or 0) > spread.quantile * np.sqrt(spread.of_scale))


class ArrayCalibration(NamedTuple):
    """What a calibration can say about the arrays of a map, and why it cannot say the rest.

    ``pv_share`` is the share of PV in the calibration data.
    """

    no_existence_because: str | None
    no_interval_because: str | None
    pv_share: float | None = None
    existence: Existence | None = None
    capacity: Capacity | None = None
    min_area: float = np.inf
    likeness: Likeness | None = None
    corrects_a_bias: bool = False

    @classmethod
    def none(cls, because: str, pv_share: float | None = None) -> Self:
        return cls(because, because, pv_share)


def raw_cut(record: CalibrationRecord, method: str, threshold: float) -> float:
    """Return the raw logit above which the probability by ``method`` exceeds ``threshold``."""
    logits = record.temperature * np.linspace(-32, 32, 2**16)
    above = logits[expit(record.scaling(method).logits(logits)) > threshold]
    return float(above[0] if len(above) else logits[-1])


def is_same_cut(record: CalibrationRecord, one: float, other: float) -> bool:
    return abs(one - other) <= _SAME_CUT * record.temperature


def array_calibration(record: CalibrationRecord | None, tta: str, threshold: float) -> ArrayCalibration:
    """Find the record's fit to the arrays that the mode ``tta`` and ``threshold`` give."""
    if record is None:
        return ArrayCalibration.none("no calibration is in use")
    try:
        fits = [ArrayFit.from_dict(one) for one in record.arrays if one["method"] == record.method]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"The checkpoint's fit to arrays cannot be read ({error}). Calibrate it.") from error
    cut, share = raw_cut(record, record.method, threshold), record.positive_pixels / record.pixels
    fit = min(fits, key=lambda one: abs(one.cut - cut), default=None)
    if record.tta != tta or not record.arrays:
        because = (
            f"the checkpoint has no fit to arrays for TTA {tta}. `pvlight calibrate --tta {tta}` fits it"
        )
    elif not (fit and is_same_cut(record, fit.cut, cut)):
        because = (
            f"the checkpoint has no fit to the arrays that the threshold {threshold:g} gives. Use an "
            f"operating point, or calibrate with --method {record.method} --threshold {threshold:g}"
        )
    elif not fit.capacity:
        because = (
            f"the calibration found {fit.found} arrays, {fit.real} of them real, and at least {MIN_ARRAYS} "
            f"arrays with {MIN_REAL_ARRAYS} real ones are needed. Calibrate on more labelled tiles"
        )
    else:
        too_few = (
            f"the calibration data has {fit.groups} group(s), and {MIN_GROUPS} are needed"
            if fit.groups < MIN_GROUPS
            else f"{fit.groups_with_pv} of the calibration's groups have PV, and {MIN_GROUPS_WITH_PV} must"
        )
        no_interval = None if fit.capacity.spread else too_few
        return ArrayCalibration(
            None,
            no_interval,
            share,
            fit.existence,
            fit.capacity,
            fit.min_area,
            fit.likeness,
            fit.corrects_a_bias,
        )
    return ArrayCalibration.none(because, share)
