"""A georeferenced probability field's arrays, measured on the ground."""

from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Polygon

from pvlight.arrays.metrics import ArrayMetrics, Assumptions, measure
from pvlight.arrays.outlines import straightened
from pvlight.arrays.tracing import trace
from pvlight.mapping.extent import Extent


@dataclass(frozen=True)
class Array:
    """``outline`` is in the field's pixel coordinates."""

    outline: Polygon
    metrics: ArrayMetrics
    mean_probability: float


def find_arrays(
    probabilities: NDArray[np.floating],
    extent: Extent,
    threshold: float,
    assumptions: Assumptions,
    style: str,
) -> list[Array]:
    """In the order of their first pixel. An array that the area of interest's edge crosses is cut there."""
    grid = extent.grid
    # Straightening may add a little area, so the limit itself is applied to the final outline.
    smallest_px = 0.9 * assumptions.min_area_m2 / np.prod(grid.pixel_size) - 1
    traces = [one for one in trace(probabilities, threshold, smallest_px) if one.polygon.area >= smallest_px]
    outlines = np.array([one.polygon for one in traces], dtype=object)
    if style == "straight":
        outlines = straightened(traces, grid.upright_step())
    if extent.aoi:
        shapely.prepare(extent.aoi)
        crossing = ~shapely.contains(extent.aoi, outlines)
        outlines[crossing] = shapely.intersection(outlines[crossing], extent.aoi)
    parts, owners = shapely.get_parts(outlines, return_index=True)
    parts, owners = parts[shapely.area(parts) > 0], owners[shapely.area(parts) > 0]
    centres = shapely.get_coordinates(shapely.centroid(parts))
    arrays = [
        Array(part, measure(_on_ground(part, centre, step), assumptions), traces[owner].mean_probability)
        for part, owner, centre, step in zip(parts, owners, centres, grid.ground_steps(centres), strict=True)
    ]
    return [array for array in arrays if array.metrics.area_m2 >= assumptions.min_area_m2]


def _on_ground(outline: Polygon, centre: NDArray[np.float64], step: NDArray[np.float64]) -> Polygon:
    return shapely.transform(outline, lambda xy: (xy - centre) @ step.T)


def columns(arrays: list[Array]) -> dict[str, NDArray[Any]]:
    """The fields of the result files, typed even when there is no array."""
    metrics = [asdict(array.metrics) for array in arrays]
    return {
        "id": np.arange(1, len(arrays) + 1),
        **{
            f.name: np.array([one[f.name] for one in metrics], dtype=np.dtype(f.type))
            for f in fields(ArrayMetrics)
        },
        "mean_probability": np.array([array.mean_probability for array in arrays]).round(4),
    }
