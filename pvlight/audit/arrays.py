"""An audit of whole arrays: outlining them as `vectorize` does, and matching them to the labels.

A found array is real when more than half of it is labelled PV. A labelled array is found when outlines cover
more than half of it. The existence probability is fitted to these matches.
"""

import math
from dataclasses import astuple, dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from pvlight.audit.predictions import Logits
from pvlight.audit.statistics import held_out_folds
from pvlight.calibration.fitting import Floats, newton
from pvlight.calibration.scores import binned
from pvlight.data.dataset import Tile
from pvlight.data.masks import IGNORE_INDEX
from pvlight.geo.raster import staircases
from pvlight.inference.existence import (
    MIN_ARRAYS,
    MIN_REAL_ARRAYS,
    ArrayCalibration,
    Existence,
    array_features,
)
from pvlight.inference.model import Model
from pvlight.outlines.outliner import MIN_HOLE_M2, Outliner

Polygons = NDArray[np.object_]
Flags = NDArray[np.bool_]
Rows = NDArray[np.void]

# Arrays count from this area, so that audits compare. Without a resolution, 4 × 4 pixels take its place.
_MIN_AREA_M2, _MIN_AREA_PX = 1.0, 16.0
# The size classes hold roughly a water heater, a house's array, a barn's array and a hall's array.
_SIZES_M2 = (0, 10, 30, 100, math.inf)
# The precision of the Gaussian prior on each weight of the existence probability, for standardized features.
# A calibration often has under 100 arrays from a few sites, and a network's logits are higher or lower at
# other sites, where a steep fit is sure and wrong. This value was chosen on the val splits.
_PRIOR_PRECISION = 5.0
_BINS = 5
_BIN_FIELDS = ("lower", "upper", "arrays", "mean_probability", "real_share")

_LABELLED = np.dtype([("area_m2", float), ("is_found", bool)])
_FOUND = np.dtype(
    [
        ("group", int),
        ("area_m2", float),
        ("is_real", bool),
        ("mean_probability", float),
        ("features", float, 3),
    ]
)


@dataclass(frozen=True)
class Matched:
    """The found and the labelled arrays of some tiles. Their ``area_m2`` is NaN without a resolution.

    Attributes:
        found: A row for each outline.
        labelled: A row for each labelled array that is large enough to find.
        groups: The number of groups of tiles.
        found_px, labelled_px: The area of all outlines and of all labels, in the model's pixels.
    """

    found: Rows
    labelled: Rows
    groups: int
    found_px: float
    labelled_px: float


class ArrayMatcher:
    """Receives each tile's logits, outlines them at the model's threshold, and matches them to its labels."""

    def __init__(self, model: Model) -> None:
        self._gsd = model.gsd
        self._scaling = model.scaling
        min_area_px = _MIN_AREA_M2 / model.gsd**2 if model.gsd else _MIN_AREA_PX
        min_hole_px = min_area_px * MIN_HOLE_M2 / _MIN_AREA_M2
        self._outliner = Outliner(model.threshold, min_area_px, min_hole_px=min_hole_px)
        self._groups: dict[str, int] = {}
        self._found = [np.zeros(0, _FOUND)]
        self._labelled = [np.zeros(0, _LABELLED)]
        self._found_px = self._labelled_px = 0.0

    def add(self, tile: Tile, logits: Logits) -> None:
        _, target = tile.read(None)
        to_model_px = np.divide(logits.shape, tile.shape)[::-1]
        labels = shapely.transform(staircases(target == 1), lambda xy: xy * to_model_px)
        if logits.shape != tile.shape:
            _, target = tile.read(self._gsd)
        outlines, found = self._outline(logits, target == IGNORE_INDEX)

        if tile.pixel_size:
            pixel_m2 = math.prod(tile.pixel_size) / to_model_px.prod()
        else:
            pixel_m2 = self._gsd**2 if self._gsd else math.nan
        found_px, labelled_px = shapely.area(outlines), shapely.area(labels)
        labelled = np.zeros(len(labels), _LABELLED)
        found["is_real"], labelled["is_found"] = match(outlines, labels)
        found["area_m2"] = found_px * pixel_m2
        labelled["area_m2"] = labelled_px * pixel_m2
        found["group"] = self._groups.setdefault(tile.group, len(self._groups))

        self._found.append(found)
        self._labelled.append(labelled[labelled_px >= self._outliner.min_area_px])
        self._found_px += found_px.sum()
        self._labelled_px += labelled_px.sum()

    def matched(self) -> Matched:
        """Return the arrays of all tiles so far."""
        found, labelled = np.concatenate(self._found), np.concatenate(self._labelled)
        return Matched(found, labelled, len(self._groups), float(self._found_px), float(self._labelled_px))

    def _outline(self, logits: Logits, ignored: Flags) -> tuple[Polygons, Rows]:
        """Return the outlines that are large enough, each with a row that holds its features."""
        probabilities = self._scaling.probabilities(logits)
        probabilities[ignored] = np.nan
        outlines = self._outliner.outline(probabilities, logits)
        rows = np.zeros(len(outlines.polygons), _FOUND)
        rows["mean_probability"] = outlines.mean_probability
        rows["features"] = array_features(outlines)
        is_large = shapely.area(outlines.polygons) >= self._outliner.min_area_px
        return outlines.polygons[is_large], rows[is_large]


def match(outlines: Polygons, labels: Polygons) -> tuple[Flags, Flags]:
    """Return which outlines are real, and which labels are found."""
    of_outline, of_label = shapely.STRtree(labels).query(outlines, predicate="intersects")
    shared = shapely.area(shapely.intersection(outlines[of_outline], labels[of_label]))
    half = 0.5 + 1e-9  # Rounding must not lift exactly half over the limit.
    is_real = np.bincount(of_outline, shared, len(outlines)) > half * shapely.area(outlines)
    is_found = np.bincount(of_label, shared, len(labels)) > half * shapely.area(labels)
    return is_real, is_found


def fit_existence(features: Floats, is_real: Flags) -> Existence | None:
    """Fit the existence probability to found arrays, or return None if there are too few.

    It uses the log area and the peak logit. The mean logit gets no weight: it depends on the threshold, and a
    fit that leans on it fails at other thresholds, and where the network is a little less sure. Half a real
    and half a false array are added at the mean, so that data without false arrays gives no probability of 1.
    """
    if len(is_real) < MIN_ARRAYS or is_real.sum() < MIN_REAL_ARRAYS:
        return None
    log_area, _, peak_logit = features.T
    used = np.column_stack([log_area, peak_logit])
    mean, std = used.mean(axis=0), used.std(axis=0).clip(min=1e-3)
    standardized = (np.vstack([used, mean]) - mean) / std
    ones = np.ones(len(standardized))
    prior = np.array([_PRIOR_PRECISION, _PRIOR_PRECISION, 0])  # The offset has none.
    solution = newton(np.column_stack([standardized, ones]), np.append(is_real, 0.5), ones, prior)
    weights = solution[:2] / std
    of_area, of_peak = weights.tolist()
    return Existence([of_area, 0.0, of_peak], float(solution[2] - weights @ mean))


def array_figures(matched: Matched, calibration: ArrayCalibration, fitted_here: bool) -> dict[str, Any]:
    """Return the `arrays` of an audit's summary."""
    found = matched.found
    is_real = found["is_real"]
    existence = calibration.existence
    return {
        **_counts(found, matched.labelled),
        "by_size": _counts_by_size(found, matched.labelled),
        **_scores(existence(found["features"]) if existence else None, is_real),
        "brier_base_rate": float(is_real.var()) if len(found) else None,
        "mean_probability": _scores(found["mean_probability"], is_real),
        "out_of_fold": _out_of_fold(matched) if fitted_here and existence else None,
        "kwp_error": matched.found_px / matched.labelled_px - 1 if matched.labelled_px else None,
        "no_existence_because": calibration.no_existence_because,
    }


def _counts(found: Rows, labelled: Rows) -> dict[str, Any]:
    precision, recall = _mean(found["is_real"]), _mean(labelled["is_found"])
    return {"found": len(found), "labelled": len(labelled), "precision": precision, "recall": recall}


def _counts_by_size(found: Rows, labelled: Rows) -> list[dict[str, Any]]:
    if np.isnan(found["area_m2"]).any() or np.isnan(labelled["area_m2"]).any():
        return []
    classes = []
    for low, high in pairwise(_SIZES_M2):
        counts = _counts(_of_size(found, low, high), _of_size(labelled, low, high))
        classes.append({"from_m2": low, "to_m2": None if high == math.inf else high, **counts})
    return classes


def _of_size(rows: Rows, low_m2: float, high_m2: float) -> Rows:
    return rows[(rows["area_m2"] >= low_m2) & (rows["area_m2"] < high_m2)]


def _scores(probabilities: Floats | None, is_real: Flags) -> dict[str, Any]:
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
    found = matched.found
    probabilities = np.zeros(len(found))
    for groups in held_out_folds(matched.groups):
        held = groups[found["group"]]
        existence = fit_existence(found["features"][~held], found["is_real"][~held])
        if existence is None:
            return None
        probabilities[held] = existence(found["features"][held])
    return _scores(probabilities, found["is_real"])


def _mean(values: NDArray[Any]) -> float | None:
    return float(values.mean()) if len(values) else None
