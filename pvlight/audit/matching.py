"""Outlining the arrays of labelled tiles as ``vectorize`` does, and matching them to the labels."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from pvlight.calibration.scaling import Scaling
from pvlight.capacity.existence import Floats, array_features
from pvlight.data.masks import IGNORE_INDEX
from pvlight.data.tiles import Tile
from pvlight.geo.raster import staircases
from pvlight.outlines.outliner import Outliner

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
    outliner = Outliner(way.threshold, min_area, way.style)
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
