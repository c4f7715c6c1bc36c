"""Putting the finished blocks together."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from geopandas import GeoDataFrame

from pvlight.capacity.existence import array_features
from pvlight.errors import UnreadableError, warn
from pvlight.geo.cog import write_cog
from pvlight.geo.ground import mean_gsd
from pvlight.geo.vectors import clipped
from pvlight.geo.windows import within
from pvlight.inventory.assembling import EXISTENCE, Survey
from pvlight.inventory.pvmap import PROBABILITIES
from pvlight.mapping.extent import Extent
from pvlight.mapping.picture import assembled
from pvlight.mapping.sources import Notes
from pvlight.mapping.store import Store
from pvlight.mapping.work import Plan


def collect(store: Store, plan: Plan, extent: Extent, notes: Sequence[Notes]) -> tuple[GeoDataFrame, Survey]:
    """Return the arrays that were found, and where and how they were searched for."""
    mosaic, source, pixels = extent.mosaic, plan.source, sum(one.pixels for one in notes)
    faults = mosaic.unreadable | {name: why for one in notes for name, why in one.faults.items()}
    if all(sheet.name in faults for sheet in mosaic.sheets):
        store.discard()
        raise UnreadableError(faults[mosaic.sheets[0].name])
    for name in sorted(faults.keys() - mosaic.unreadable.keys()):
        warn(f"{faults[name]} The other sheets are mapped.")
    if not pixels:
        warn(f"Every pixel to be mapped is transparent or nodata. Check the mask of {mosaic.first.path}.")
    provenance = {
        "complete": not faults,
        "unreadable": sorted(faults),
        "aoi": extent.aoi_name,
        "gsd": mean_gsd(mosaic.georeference.pixel_size),
        "outline": plan.outliner.style,
        "threshold": source.threshold,
        **source.summarize(notes),
    }
    found, mapped = _collect_arrays(store, plan, extent), extent.footprint_without(faults)
    picture = assembled(((block.core, store.picture(block)) for block in store.blocks), extent.window)
    # The predicted pixels leave out nodata, but they include a margin around an area of interest.
    searched = min(pixels, mapped.area)
    return found, Survey(
        extent.grid, extent.window, picture, mapped, searched, source.calibration, provenance
    )


def _collect_arrays(store: Store, plan: Plan, extent: Extent) -> GeoDataFrame:
    """Return the outlines from the top down. Those that cross the area of interest's edge are cut there."""
    polygons, means, *logits = plan.outliner.complete(store.outlines(), store.trace)
    existence = plan.source.calibration.existence
    is_real = existence(array_features(shapely.area(polygons), *logits)) if existence else means * np.nan
    found = GeoDataFrame({"mean_probability": means.round(4), EXISTENCE: is_real.round(4)}, geometry=polygons)
    if extent.aoi:
        found = found.set_geometry(clipped(polygons, extent.aoi)).explode()
        found = found[found.area > 0]
    left, top, right, bottom = shapely.bounds(found.geometry.to_numpy()).T
    return found.iloc[np.lexsort([bottom, right, left, top.round()])].reset_index(drop=True)


def collect_probabilities(store: Store, plan: Plan, extent: Extent) -> Path:
    """Join the blocks' probabilities into one raster in the store's folder."""
    parts = ((store.probabilities(block), within(block.core, extent.window)) for block in store.blocks)
    write_cog(store.folder / PROBABILITIES, parts, extent.grid.cropped(extent.window), plan.source.threshold)
    return store.folder / PROBABILITIES
