"""An audit of whole arrays: outlining them, matching them to the labels, and scoring the result.

Outlining the arrays of labelled tiles as ``vectorize`` does, and matching them to the labels.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from pvlight.audit.statistics import held_out_folds
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.scores import binned
from pvlight.data.dataset import Tile
from pvlight.data.masks import IGNORE_INDEX
from pvlight.geo.raster import staircases
from pvlight.inference.existence import ArrayCalibration, Capacity, Existence, Floats, array_features
from pvlight.outlines.outliner import MIN_HOLE_M2, Outliner

# This is the default of vectorize. Where no resolution is known, 4 × 4 pixels take its place.
_MIN_AREA_M2, _MIN_AREA_PX = 1.0, 16.0

_LABELLED = np.dtype([("area_m2", float), ("is_found", bool)])
_FOUND_FIELDS = {"group": int, "area": float, "area_m2": float, "is_real": bool, "mean_probability": float}
_FOUND = np.dtype([*_FOUND_FIELDS.items(), ("features", float, 3)])


class Outlining(NamedTuple):
    scaling: Scaling
    threshold: float
    style: str = "straight"


@dataclass(frozen=True)
class Matched:
    """Found and labelled arrays. Areas are in the model's pixels; ``area_m2`` is NaN without a resolution.

    Attributes:
        found: A row for each outline.
        labelled: A row for each labelled array that is large enough to find.
        searched: Each group's area that is labelled as PV or as background.
        pv: Each group's area that is labelled as PV.
        missed: The area of the labelled arrays that no real outline overlaps.
    """

    found: NDArray[Any]
    labelled: NDArray[Any]
    searched: Floats
    pv: Floats
    missed: float
    min_area: float


def match_arrays(
    fields: Iterable[tuple[Tile, NDArray[np.float32]]], gsd: float | None, ways: Sequence[Outlining]
) -> list[Matched]:
    """Match the arrays of each of the ``ways``. ``fields`` has each tile with its logits at ``gsd``."""
    min_area = _MIN_AREA_M2 / gsd**2 if gsd else _MIN_AREA_PX
    groups: dict[str, int] = {}
    found, labelled = ([[np.zeros(0, kind)] for _ in ways] for kind in (_FOUND, _LABELLED))
    totals, missed = [], np.zeros(len(ways))
    for tile, logits in fields:
        group, (_, target) = groups.setdefault(tile.group, len(groups)), tile.read(None)
        # From the mask's pixels to the model's, as (x, y).
        scale = np.divide(logits.shape, tile.shape)[::-1]
        pixel_m2 = math.prod(tile.pixel_size) / scale.prod() if tile.pixel_size else (gsd or math.nan) ** 2
        ignored = (target if logits.shape == tile.shape else tile.read(gsd)[1]) == IGNORE_INDEX
        labels = shapely.transform(staircases(target == 1), scale.__mul__)
        label_areas = shapely.area(labels)
        totals.append((group, tile.pixels * scale.prod(), label_areas.sum()))
        for number, way in enumerate(ways):
            outlines, rows = _outlined(logits, ignored, way, min_area)
            rows["group"], rows["area_m2"] = group, rows["area"] * pixel_m2
            rows["is_real"], is_found, is_missed = _match(outlines, labels)
            found[number].append(rows)
            missed[number] += label_areas[is_missed].sum()
            truths = np.fromiter(zip(label_areas * pixel_m2, is_found, strict=True), _LABELLED)
            labelled[number].append(truths[label_areas >= min_area])
    owners, searched, pv = np.array(totals).T
    searched, pv = (np.bincount(owners.astype(int), column).astype(float) for column in (searched, pv))
    return [
        Matched(np.concatenate(own_found), np.concatenate(own_labelled), searched, pv, own_missed, min_area)
        for own_found, own_labelled, own_missed in zip(found, labelled, missed.tolist(), strict=True)
    ]


def _outlined(
    logits: NDArray[np.float32], ignored: NDArray[np.bool_], way: Outlining, min_area: float
) -> tuple[NDArray[np.object_], NDArray[Any]]:
    probabilities = way.scaling.probabilities(logits)
    probabilities[ignored] = np.nan
    outliner = Outliner(way.threshold, min_area, way.style, min_hole_px=min_area * MIN_HOLE_M2 / _MIN_AREA_M2)
    outlines, mean_probability, means, peaks = outliner.outline(probabilities, logits)
    rows = np.zeros(len(outlines), _FOUND)
    rows["mean_probability"], rows["area"] = mean_probability, shapely.area(outlines)
    rows["features"] = array_features(rows["area"], means, peaks)
    return outlines[rows["area"] >= min_area], rows[rows["area"] >= min_area]


def _match(outlines: NDArray[np.object_], labels: NDArray[np.object_]) -> tuple[NDArray[np.bool_], ...]:
    """Return which outlines are real and labels found (over half of their area), and which are missed."""
    pairs = shapely.STRtree(labels).query(outlines, predicate="intersects")
    shared = shapely.area(shapely.intersection(outlines[pairs[0]], labels[pairs[1]]))
    is_real, is_found = (
        np.bincount(owners, shared, len(shapes)) > shapely.area(shapes) * (0.5 + 1e-9)
        for shapes, owners in zip((outlines, labels), pairs, strict=True)
    )
    return is_real, is_found, np.bincount(pairs[1], shared * is_real[pairs[0]], len(labels)) == 0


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
