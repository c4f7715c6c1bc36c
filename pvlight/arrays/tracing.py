"""Outlines of the regions where a probability field is above a threshold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import contourpy
import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import logit
from shapely import Polygon


@dataclass(frozen=True)
class Trace:
    """``polygon`` is in pixel coordinates: (0, 0) is the outer corner of the first pixel.

    ``steepness`` is the typical step in the logit from a pixel just outside to its neighbour inside.
    """

    polygon: Polygon
    mean_probability: float
    steepness: float


def trace(probabilities: NDArray[np.floating], threshold: float, min_area_px: float = 0) -> Iterator[Trace]:
    """One valid polygon, with its holes, for each region of pixels that share edges, from the top down.

    The outline is the level ``threshold`` of the field, interpolated between pixel centres. Regions that
    cannot reach ``min_area_px`` are skipped; the others may still be smaller. NaN counts as 0.
    """
    labels, _ = ndimage.label(probabilities > threshold)
    height, width = labels.shape
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), start=1):
        if (rows.stop - rows.start + 1) * (columns.stop - columns.start + 1) < min_area_px:
            continue
        # One more pixel on each side. Past the image's edge it repeats the last, and lies on that edge.
        row_index, column_index = (
            np.arange(rows.start - 1, rows.stop + 1),
            np.arange(columns.start - 1, columns.stop + 1),
        )
        window = np.ix_(row_index.clip(0, height - 1), column_index.clip(0, width - 1))
        near = labels[window]
        field = np.nan_to_num(probabilities[window].astype(np.float64))
        # No level may pass through a pixel's centre, where rings would touch.
        field = np.where(near == label, field.clip(min=threshold + 1e-4), field.clip(max=threshold - 1e-4))
        field[(near != label) & (near > 0)] = 0
        x, y = (column_index + 0.5).clip(0, width), (row_index + 0.5).clip(0, height)
        contours: Any = contourpy.contour_generator(x, y, field, fill_type="OuterOffset")
        (points,), (offsets,) = contours.filled(threshold, np.inf)
        shell, *holes = np.split(points, offsets[1:-1])
        mean = probabilities[rows, columns][near[1:-1, 1:-1] == label].mean(dtype=np.float64)
        yield Trace(
            shapely.remove_repeated_points(Polygon(shell, holes)),
            float(mean),
            _steepness(field, near == label),
        )


def _steepness(field: NDArray[np.float64], inside: NDArray[np.bool_]) -> float:
    logits = logit(field.clip(1e-6, 1 - 1e-6))
    steps = np.concatenate([np.diff(logits, axis=axis)[np.diff(inside, axis=axis)] for axis in (0, 1)])
    return float(np.median(np.abs(steps))) if steps.size else np.inf
