"""The finished blocks' arrays, whole and measured on the ground."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Polygon

from pvlight.inventory.measuring import ArrayMetrics, Assumptions, measure
from pvlight.outlines.outliner import separate
from pvlight.outlines.tracing import Trace, joined
from pvlight.capacity.existence import Existence, array_features
from pvlight.mapping.blocks import clipped
from pvlight.mapping.extent import Extent
from pvlight.mapping.store import Store
from pvlight.mapping.work import Plan

EXISTENCE = "existence_probability"


@dataclass(frozen=True)
class Arrays:
    """``outlines`` are in the pixels of the extent's grid. ``columns`` are the fields of the result files."""

    outlines: NDArray[np.object_]
    columns: dict[str, NDArray[Any]]

    def where(self, kept: NDArray[np.bool_]) -> "Arrays":
        """Those that are ``kept``, numbered from 1."""
        columns = {name: column[kept] for name, column in self.columns.items()}
        return Arrays(self.outlines[kept], {"id": np.arange(kept.sum()) + 1, **columns})


def collect_arrays(
    store: Store, plan: Plan, extent: Extent, assumptions: Assumptions, existence: Existence | None
) -> Arrays:
    """All that were traced, from the top down. One that the area of interest's edge crosses is cut there."""
    outlines, strengths = _whole_outlines(store, plan)
    means, *logits = strengths.T
    chances = existence(array_features(shapely.area(outlines), *logits)) if existence else means * np.nan
    owners = np.arange(len(outlines))
    if extent.aoi:
        outlines, owners = shapely.get_parts(clipped(outlines, extent.aoi), return_index=True)
        outlines, owners = outlines[shapely.area(outlines) > 0], owners[shapely.area(outlines) > 0]
    centres = shapely.get_coordinates(shapely.centroid(outlines))
    measured = (
        measure(_on_ground(*one), assumptions)
        for one in zip(outlines, centres, extent.grid.ground_steps(centres), strict=True)
    )
    kinds = np.dtype([(field.name, field.type) for field in fields(ArrayMetrics)])
    metrics = np.fromiter((tuple(vars(one).values()) for one in measured), kinds)
    left, top, right, bottom = shapely.bounds(outlines).T
    order = np.lexsort([bottom, right, left, top.round()])
    columns = {name: metrics[name][order] for name in kinds.names or ()}
    columns |= {"mean_probability": means[owners[order]].round(4), EXISTENCE: chances[owners[order]].round(4)}
    return Arrays(outlines[order], columns)


def _whole_outlines(store: Store, plan: Plan) -> tuple[NDArray[np.object_], NDArray[np.float64]]:
    """With each one's strength. Of the traces, which are far larger, only the cut ones are in memory."""
    rows = np.fromiter(store.outlines(), [("number", int), ("outline", object), ("strength", float, 3)])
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
    return outlines, np.vstack([rows["strength"], *(one.strength for one in wholes)])


def _on_ground(outline: Polygon, centre: NDArray[np.float64], step: NDArray[np.float64]) -> Polygon:
    return shapely.transform(outline, lambda xy: (xy - centre) @ step.T)
