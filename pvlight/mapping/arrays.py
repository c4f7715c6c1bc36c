"""The finished blocks' arrays, whole and measured on the ground."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Polygon

from pvlight.arrays.metrics import ArrayMetrics, Assumptions, measure
from pvlight.arrays.outlines import separate
from pvlight.arrays.tracing import Trace, joined
from pvlight.mapping.blocks import clipped
from pvlight.mapping.extent import Extent
from pvlight.mapping.store import Store
from pvlight.mapping.work import Plan


@dataclass(frozen=True)
class Arrays:
    """``outlines`` are in the pixels of the extent's grid. ``columns`` are the fields of the result files."""

    outlines: NDArray[np.object_]
    columns: dict[str, NDArray[Any]]


def smallest_trace_px(assumptions: Assumptions, extent: Extent) -> float:
    """Straightening may add a little area, so the limit itself is applied to the final outline."""
    return 0.9 * assumptions.min_area_m2 / (extent.pixel_km2 * 1e6) - 1


def collect_arrays(store: Store, plan: Plan, extent: Extent, assumptions: Assumptions) -> Arrays:
    """From the top down. An array that the area of interest's edge crosses is cut there."""
    outlines, means = _whole_outlines(store, plan)
    if extent.aoi:
        outlines, owners = shapely.get_parts(clipped(outlines, extent.aoi), return_index=True)
        outlines, means = outlines[shapely.area(outlines) > 0], means[owners][shapely.area(outlines) > 0]
    centres = shapely.get_coordinates(shapely.centroid(outlines))
    measured = (
        measure(_on_ground(*one), assumptions)
        for one in zip(outlines, centres, extent.grid.ground_steps(centres), strict=True)
    )
    kinds = np.dtype([(field.name, field.type) for field in fields(ArrayMetrics)])
    metrics = np.fromiter((tuple(vars(one).values()) for one in measured), kinds)
    left, top, right, bottom = shapely.bounds(outlines).T
    order = np.lexsort([bottom, right, left, top.round()])
    order = order[metrics["area_m2"][order] >= assumptions.min_area_m2]
    columns = {name: metrics[name][order] for name in kinds.names or ()}
    return Arrays(
        outlines[order],
        {"id": np.arange(len(order)) + 1, **columns, "mean_probability": means[order].round(4)},
    )


def _whole_outlines(store: Store, plan: Plan) -> tuple[NDArray[np.object_], NDArray[np.float64]]:
    """With their mean probabilities. Of the traces, which are far larger, only the cut ones are in memory."""
    rows = np.fromiter(store.outlines(), [("number", int), ("outline", object), ("mean", float)])
    is_cut = shapely.is_missing(rows["outline"])
    wholes = list(
        joined([store.trace(number) for number in rows["number"][is_cut].tolist()], plan.min_area_px)
    )
    rows = rows[~is_cut]
    outlines = np.array([*rows["outline"], *map(plan.outline, wholes)], dtype=object)

    def trace_of(i: int) -> Trace:
        return store.trace(int(rows["number"][i])) if i < len(rows) else wholes[i - len(rows)]

    if plan.style == "straight":
        separate(outlines, trace_of, plan.step)
    return outlines, np.r_[rows["mean"], [one.mean_probability for one in wholes]]


def _on_ground(outline: Polygon, centre: NDArray[np.float64], step: NDArray[np.float64]) -> Polygon:
    return shapely.transform(outline, lambda xy: (xy - centre) @ step.T)
