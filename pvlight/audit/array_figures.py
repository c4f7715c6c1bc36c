"""How well arrays are found, how true their existence probabilities are, and how often the interval holds."""

from dataclasses import astuple
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pvlight.audit.folds import held_out_folds
from pvlight.audit.matching import Matched
from pvlight.calibration.scores import binned
from pvlight.capacity.array_fit import ArrayCalibration
from pvlight.capacity.existence import Existence, Floats
from pvlight.capacity.totals import Capacity

_BINS = 5
_BIN_FIELDS = ("lower", "upper", "arrays", "mean_probability", "real_share")
# The size classes hold roughly a water heater, a house's array, a barn's array and a hall's array.
_SIZES_M2 = (0, 10, 30, 100, None)
_SETS, _SET_GROUPS = 2000, 10


def array_figures(matched: Matched, model: ArrayCalibration, fitted_here: bool) -> dict[str, Any]:
    """Return the ``arrays`` of an audit. Errors and widths are shares of the labelled capacity."""
    found, labelled, is_real = matched.found, matched.labelled, matched.found["is_real"]
    probabilities = model.existence(found["features"]) if model.existence else None
    expected = sets = None
    if model.capacity and probabilities is not None:
        expected = model.capacity.of_map(found["area"], probabilities, matched.searched.sum()).expected
        sets = _sets(matched, probabilities, model.capacity)
    pv = matched.pv.sum()
    return {
        **_counts(found, labelled),
        "by_size": [
            {
                "from_m2": low,
                "to_m2": high,
                **_counts(*(_sized(rows, low, high) for rows in (found, labelled))),
            }
            for low, high in pairwise(_SIZES_M2)
            if not any(np.isnan(rows["area_m2"]).any() for rows in (found, labelled))
        ],
        **_scores(probabilities, is_real),
        "brier_base_rate": float(is_real.var()) if len(found) else None,
        "mean_probability": _scores(found["mean_probability"], is_real),
        "out_of_fold": _out_of_fold(matched) if fitted_here and model.existence else None,
        "kwp_error": float(found["area"].sum() / pv - 1) if pv else None,
        "kwp_expected_error": float(expected / pv - 1) if pv and expected is not None else None,
        "interval_coverage": sets and sets.pop("coverage"),
        "sets_of_ten": sets,
        "no_existence_because": model.no_existence_because,
        "no_interval_because": model.no_interval_because,
    }


def _mean(values: NDArray[Any]) -> float | None:
    return float(values.mean()) if len(values) else None


def _sized(rows: NDArray[Any], low: float | None, high: float | None) -> NDArray[Any]:
    return rows[(rows["area_m2"] >= (low or 0)) & (rows["area_m2"] < (high or np.inf))]


def _counts(found: NDArray[Any], labelled: NDArray[Any]) -> dict[str, Any]:
    precision, recall = _mean(found["is_real"]), _mean(labelled["is_found"])
    return {"found": len(found), "labelled": len(labelled), "precision": precision, "recall": recall}


def _scores(probabilities: Floats | None, is_real: NDArray[np.bool_]) -> dict[str, Any]:
    if probabilities is None or not len(probabilities):
        return {"ece": None, "brier": None, "bins": []}
    bins = binned(probabilities, np.ones(len(probabilities)), is_real, _BINS)
    return {
        "ece": sum(one.gap * one.pixels for one in bins) / len(probabilities),
        "brier": _mean((probabilities - is_real) ** 2),
        "bins": [dict(zip(_BIN_FIELDS, astuple(one), strict=True)) for one in bins],
    }


def _out_of_fold(matched: Matched) -> dict[str, Any] | None:
    """Cross-validate the existence probabilities. Return None if a fold leaves too few arrays to fit to."""
    found, probabilities = matched.found, np.zeros(len(matched.found))
    for groups in held_out_folds(len(matched.pv)):
        held = groups[found["group"]]
        if not (existence := Existence.fit(found["features"][~held], found["is_real"][~held])):
            return None
        probabilities[held] = existence(found["features"][held])
    return _scores(probabilities, found["is_real"])


def _sets(matched: Matched, probabilities: Floats, capacity: Capacity) -> dict[str, Any] | None:
    """Treat distinct random sets of ten groups as maps of their own. Errors and widths are medians."""
    groups, found, rng = len(matched.pv), matched.found, np.random.default_rng(0)
    if groups < _SET_GROUPS or not capacity.spread or not matched.pv.any():
        return None
    starts = np.cumsum(np.bincount(found["group"], minlength=groups))[:-1]
    members = np.split(np.argsort(found["group"]), starts)
    rows = []
    for own in np.unique(
        [np.sort(rng.choice(groups, _SET_GROUPS, replace=False)) for _ in range(_SETS)], axis=0
    ):
        arrays = np.concatenate([members[group] for group in own])
        areas = found["area"][arrays]
        expected, interval = capacity.of_map(areas, probabilities[arrays], matched.searched[own].sum())
        rows.append((matched.pv[own].sum(), areas.sum(), expected, *(interval or ())))
    pv, plain, expected, low, high = np.array(rows).T

    def median_share(areas: Floats) -> float | None:
        return float(np.median(abs(areas[pv > 0]) / pv[pv > 0])) if pv.any() else None

    return {
        "coverage": _mean((low <= pv) & (pv <= high)),
        "sets": len(rows),
        "interval_width": median_share(high - low),
        "kwp_error": median_share(plain - pv),
        "kwp_expected_error": median_share(expected - pv),
    }
