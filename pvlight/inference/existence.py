"""A record's fits to whole arrays: the probability that each exists, and the area behind them.

The expected PV area behind a set of found arrays, with an interval.

All areas are in the model's pixels.
"""

from bisect import bisect
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
import shapely
from numpy.typing import NDArray
from scipy.special import expit, stdtrit

from pvlight.calibration.record import CalibrationRecord
from pvlight.errors import InputError
from pvlight.formats import known_fields
from pvlight.outlines.outliner import Outlines

Floats = NDArray[np.float64]

MIN_ARRAYS, MIN_REAL_ARRAYS = 20, 5
"""The fit needs this many found arrays, and this many real ones, to estimate its four parameters."""


def array_features(pixels: Floats, mean_logit: Floats, peak_logit: Floats) -> Floats:
    """Return the (N, 3) features, from each array's area in the model's pixels and its raw logits."""
    return np.column_stack([np.log(np.maximum(pixels, 1)), mean_logit, peak_logit])


@dataclass(frozen=True)
class Existence:
    """The probability that a found array is real: σ(``weights`` · features + ``bias``)."""

    weights: list[float]
    bias: float

    def __post_init__(self) -> None:
        if len(self.weights) != 3 or not np.isfinite([*self.weights, self.bias]).all():
            raise ValueError("the existence probability needs three finite weights and a bias")

    def __call__(self, features: Floats) -> Floats:
        return expit(features @ self.weights + self.bias)

    @classmethod
    def fit(cls, features: Floats, is_real: NDArray[np.bool_]) -> Self | None:
        """Fit the regression, or return None if there are too few arrays.

        The weights of the standardized features have a unit Gaussian prior. Half a real and half a false
        array are added at the mean, so that data without false arrays does not give a probability of 1.
        """
        if len(is_real) < MIN_ARRAYS or is_real.sum() < MIN_REAL_ARRAYS:
            return None
        mean, std = features.mean(axis=0), features.std(axis=0).clip(min=1e-3)
        inputs = np.pad((features - mean) / std, [(0, 1), (0, 0)])
        inputs = np.c_[inputs, np.ones(len(inputs))]
        target, prior = np.r_[is_real, 0.5], np.array([1, 1, 1, 0])

        def loss(w: Floats) -> tuple[float, Floats]:
            z = inputs @ w
            nll = np.logaddexp(0, z).sum() - target @ z
            return nll + prior @ w**2 / 2, (expit(z) - target) @ inputs + prior * w

        *weights, bias = scipy.optimize.minimize(loss, np.zeros(4), jac=True, method="BFGS").x
        return cls((weights / std).tolist(), float(bias - (weights / std) @ mean))


LEVEL = 0.9
MIN_GROUPS, MIN_GROUPS_WITH_PV = 10, 5
"""An interval needs this many groups. Fewer do not show how much the groups vary."""
FAR_PV_SHARE = 2
"""A share of PV that differs from the calibration's by this factor, up or down, counts as unlike it."""
# A prior of this many arrays at the calibration's density steadies the estimate where few are found.
_PRIOR_ARRAYS = 2.0
# The search for log r has this many steps to each unit. SciPy's root finders are slow to import.
_STEPS = 2**24


class Estimate(NamedTuple):
    expected: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Spread:
    """The variance of a total area, as three coefficients.

    Attributes:
        per_pv: The variance per unit of true area, from missed arrays and wrong outlines.
        per_doubt: The variance per unit of Σ p (1 − p) a², from false arrays. Here p is an array's existence
            probability, and a its corrected area.
        of_scale: The variance per unit of squared total, from the error of the scale. This part does not
            average out.
        quantile: The quantile of Student's t for the groups that the coefficients were estimated from.
    """

    per_pv: float
    per_doubt: float
    of_scale: float
    quantile: float

    def interval(self, expected: float, doubt: float) -> tuple[float, float]:
        """Return the range of true areas that lie within ``quantile`` standard deviations of ``expected``.

        Part of the variance grows with the true area, so the upper end is above 0 even if nothing was found.
        ``doubt`` is Σ p (1 − p) a².
        """
        shift = self.quantile**2 * self.per_pv / 2
        variance = self.per_pv * expected + self.per_doubt * doubt + self.of_scale * expected**2
        half = float(np.sqrt(self.quantile**2 * variance + shift**2))
        return max(0.0, expected + shift - half), expected + shift + half


@dataclass(frozen=True)
class Capacity:
    """An estimator of the true PV area from the arrays that were found.

        PV area = Σ existence probability × (scale × area + missed)

    Attributes:
        scale: The factor that corrects the bias of the outlines.
        missed: The area of missed arrays per real array found. Missed arrays are mostly small, so this does
            not grow with the size of the found array.
        density: The number of real arrays found per area searched, in the calibration data.
        largest: The area of the largest array found in the calibration data.
        spread: The variance of a total, or None if there were too few groups to estimate it.
    """

    scale: float
    missed: float
    density: float
    largest: float
    spread: Spread | None

    def _adjusted(self, existence: Floats, searched: float) -> Floats:
        """Adjust the existence probabilities to the density of arrays on this map.

        The number of false arrays grows with the area ``searched``, but that of real ones need not. If real
        arrays are r times as dense as in the calibration, the odds of each array are r times as high. The
        most likely r solves

            Σ r p / (r p + 1 − p) + prior = r × (density × searched + prior)

        An r near 1 mostly shows that some imagery is easier than other imagery. So log r is shrunk: it counts
        half at ``FAR_PV_SHARE``, and in full only far beyond that.
        """

        def adjusted_by(log_ratio: float) -> Floats:
            weighted = np.exp(log_ratio) * existence
            return weighted / (weighted + (1 - existence))

        def shortfall(step: int) -> float:
            assumed_count = np.exp(step / _STEPS) * (self.density * searched + _PRIOR_ARRAYS)
            return assumed_count - adjusted_by(step / _STEPS).sum() - _PRIOR_ARRAYS

        steps = range(-40 * _STEPS, 40 * _STEPS)
        likeliest = steps[bisect(steps, 0.0, key=shortfall) - 1] / _STEPS if len(existence) else 0
        return adjusted_by(likeliest**3 / (likeliest**2 + np.log(FAR_PV_SHARE) ** 2))

    def of_map(
        self, areas: Floats, existence: Floats, searched: float, weights: Floats | float = 1
    ) -> Estimate:
        """Estimate a map's PV area from its arrays' areas and existence probabilities.

        Args:
            weights: How much each array's area counts, for its tilt. Missed arrays are taken to count alike.
        """
        corrected, adjusted = self.scale * areas + self.missed, self._adjusted(existence, searched)
        weighted = corrected * weights
        expected, doubt = float(adjusted @ weighted), float(adjusted * (1 - adjusted) @ weighted**2)
        if not self.spread:
            return Estimate(expected, None)
        # The spread was fitted to areas as they are seen from above.
        weight = expected / float(adjusted @ corrected) if expected else 1
        low, high = (weight * end for end in self.spread.interval(expected / weight, doubt / weight**2))
        # The missed area cannot exceed the area that was searched.
        return Estimate(expected, (low, min(high, expected + weight * float(searched))))

    @classmethod
    def fit(cls, found: NDArray[Any], existence: Floats, searched: Floats, pv: Floats, missed: float) -> Self:
        """Fit the estimator to labelled groups.

        Args:
            found: The ``group``, ``area`` and ``is_real`` of each found array.
            existence: The existence probability of each found array.
            searched: The area searched in each group.
            pv: The labelled PV area in each group.
            missed: The total PV area of the arrays that were missed.
        """
        scale = float((pv.sum() - missed) / (existence @ found["area"]))
        density = float(existence.sum() / searched.sum())
        fit = cls(scale, float(missed / existence.sum()), density, float(found["area"].max()), spread=None)
        if len(pv) < MIN_GROUPS or (with_pv := np.count_nonzero(pv)) < MIN_GROUPS_WITH_PV:
            return fit
        corrected = fit.scale * found["area"] + fit.missed
        variances = existence * (1 - existence)
        counts = np.bincount(found["group"], existence, len(pv))
        expected = np.bincount(found["group"], existence * corrected, len(pv))
        real = np.bincount(found["group"], found["is_real"] * corrected, len(pv))
        # Each group pulls the fit towards itself, which hides this share of its own error.
        leverage = (expected / pv.sum()).clip(max=0.9)
        # Approximate the effect of ``_adjusted`` on each group, at the point where log r counts half.
        expected += (counts - density * searched) * (variances @ corrected) / (existence @ existence) / 2
        squares = (pv - expected) ** 2 / (1 - leverage)
        variance = squares.sum()
        # A few groups hold most of the error, which lowers the effective degrees of freedom.
        degrees_of_freedom = min(with_pv - 1, variance**2 / (squares @ squares))
        false_error, missed_error = ((real - expected) ** 2).sum(), ((pv - real) ** 2).sum()
        false_share = false_error / (false_error + missed_error)
        spread = Spread(
            per_pv=float((1 - false_share) * variance / pv.sum()),
            per_doubt=float(false_share * variance / (variances @ corrected**2)),
            of_scale=float(variance / pv.sum() ** 2),
            quantile=float(stdtrit(degrees_of_freedom, (1 + LEVEL) / 2)),
        )
        return replace(fit, spread=spread)


# In standard errors. Imagery that a model has not seen makes it less sure, so that side is tested at 5%.
# Being surer than usual, or having another density, is more often harmless, and is tested at 1%.
_LESS_SURE, _OTHERWISE = 1.645, 2.326
# Arrays larger than any in the calibration matter once they hold this share of the area found.
UNSEEN_SHARE = 0.05
# Like imagery often has an array that is a little larger, so only those this many times as large count.
_FAR_LARGER = 1.5


@dataclass(frozen=True)
class Likeness:
    """What is usual in the calibration data. The variances come from whole groups, whose arrays err together.

    Attributes:
        arrays, searched: The number of arrays found, and the area searched in the model's pixels.
        existence, existence_variance: Their mean existence probability, and its variance times ``arrays``.
        count_variance: The variance of the number of real arrays, per pixel searched.
    """

    arrays: float
    searched: float
    existence: float
    existence_variance: float
    count_variance: float

    @classmethod
    def fit(cls, groups: NDArray[Any], existence: Floats, searched: Floats) -> Self:
        """Fit to each array's group and existence probability, and each group's area ``searched``."""
        excess = np.bincount(groups, existence - existence.mean())
        surplus = np.bincount(groups, existence, len(searched)) - searched * existence.sum() / searched.sum()
        variances = excess @ excess / len(groups), surplus @ surplus / searched.sum()
        return cls(*map(float, (len(groups), searched.sum(), existence.mean(), *variances)))

    @classmethod
    def from_counts(cls, found: int, real: int, groups: int, density: float) -> Self:
        """Stand in for a fit of the first release, which kept only counts.

        Arrays are taken to vary as real and false ones do, and a group's density by as much as its mean.
        """
        mean = (real + 0.5) / (found + 1)
        return cls(found, real / density, mean, mean * (1 - mean), density * real / groups)

    def why_unlike(self, capacity: Capacity, areas: Floats, existence: Floats, searched: float) -> str | None:
        """Return how the arrays that were found in ``searched`` pixels stand out, or None if they do not."""
        if len(existence):
            # A mean of probabilities near 1 can vary so little that a meaningless difference would stand out.
            error = max(np.sqrt(self.existence_variance * (1 / len(existence) + 1 / self.arrays)), 0.01)
            if not -_LESS_SURE <= (existence.mean() - self.existence) / error <= _OTHERWISE:
                here, there = existence.mean(), self.existence
                return f"its mean existence probability is {here:.2f}, and that data's was {there:.2f}"
        count, usual = existence.sum(), capacity.density * searched
        error = np.sqrt(self.count_variance * searched * (1 + searched / self.searched))
        if abs(count - usual) > _OTHERWISE * error and not 1 / FAR_PV_SHARE <= count / usual <= FAR_PV_SHARE:
            return f"it has about {count:,.0f} real arrays where {usual:,.0f} would be usual"
        if (unseen := areas[areas > _FAR_LARGER * capacity.largest].sum()) > UNSEEN_SHARE * areas.sum():
            return f"{unseen / areas.sum():.0%} of its PV is in arrays far larger than any in that data"
        return None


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

    def probabilities(self, outlines: Outlines) -> Floats:
        """Return the existence probability of each outline, or NaN if there is no fit."""
        if self.existence is None:
            return np.full(len(outlines.polygons), np.nan)
        pixels = shapely.area(outlines.polygons)
        return self.existence(array_features(pixels, outlines.mean_logit, outlines.peak_logit))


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
