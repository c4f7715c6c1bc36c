"""Mapping the blocks that are not yet done, here or on a cluster, and putting them together."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import compress
from pathlib import Path

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from PIL import Image
from shapely import Geometry
from tqdm import tqdm

from pvlight.errors import InputError, UnreadableError, check_range, warn, warn_each
from pvlight.geo.cog import write_cog
from pvlight.geo.ground import mean_gsd
from pvlight.geo.raster import burn
from pvlight.geo.vectors import Polygons, clipped
from pvlight.geo.windows import Window, box_of, common, window_at, within
from pvlight.inventory.arrays import EXISTENCE
from pvlight.inventory.changes import MIN_SEARCHED, mostly_inside
from pvlight.inventory.frame import SamplingFrame, in_whole_plots
from pvlight.inventory.measure import Survey
from pvlight.inventory.pictures import Bounds
from pvlight.inventory.pvmap import PROBABILITIES
from pvlight.inventory.zones import Zones
from pvlight.mapping.blocks import Block, Extent, in_squares
from pvlight.mapping.sources import Advance, Notes, Reading, Source, check_one_pv_value
from pvlight.mapping.store import Store
from pvlight.mapping.worker import BlockResult, Plan, as_picture, assembled, map_blocks

log = logging.getLogger(__name__)

MAX_ARRAYS = 5_000_000
# Blocks share their tiles within squares of this side. One row of a square's overlaps is in memory.
_SQUARE = 32
_BAR = "Mapping: {percentage:3.0f}%|{bar}| {n:,.%df} of {total:,.%df} km², {elapsed} gone, {remaining} left"

Runner = Callable[[Plan, Sequence[Block], Callable[[BlockResult], object], Advance], None]


def map_here(
    plan: Plan, blocks: Sequence[Block], deliver: Callable[[BlockResult], object], advance: Advance
) -> None:
    map_blocks(plan, [block for square in in_squares(blocks, _SQUARE) for block in square], deliver, advance)


def check_runner(workers: int | None, scheduler: str | None) -> None:
    check_range("--workers", workers, 1, 256)
    if workers and scheduler:
        raise InputError("--workers starts a cluster and --scheduler joins one. Give only one.")
    if (workers or scheduler) and not find_spec("distributed"):
        raise InputError("--workers and --scheduler need Dask. Install it with `pip install distributed`.")


def _choose_runner(workers: int | None, scheduler: str | None, plan: Plan) -> Runner:
    if not (workers or scheduler):
        return map_here
    from pvlight.mapping.cluster import joined_cluster, local_cluster, map_on_cluster

    cluster = (
        joined_cluster(scheduler) if scheduler else local_cluster(workers or 1, plan.source.torch_device)
    )
    return partial(map_on_cluster, cluster)


def complete(store: Store, plan: Plan, workers: int | None, scheduler: str | None) -> list[Notes]:
    """Map and save the blocks that the store lacks, and return the notes of all blocks."""
    blocks, runner = store.blocks, _choose_runner(workers, scheduler, plan)
    notes = {block.index: one for block in blocks if (one := store.notes(block))}
    if other := len(store) - len(notes):
        log.info("%d saved blocks belong to another input, checkpoint or setting, and are not used.", other)
    # A block with an unreadable sheet is tried again.
    notes = {index: one for index, one in notes.items() if not one.faults}
    if notes:
        log.info("Resuming: %d of %d blocks are already done.", len(notes), len(blocks))
    pv_values = {value for one in notes.values() for value in one.pv_values}
    drifts = set(warn_each({one.drift for one in notes.values() if one.drift}))
    arrays = sum(one.arrays for one in notes.values())

    def deliver(result: BlockResult) -> None:
        nonlocal arrays
        pv_values.update(result.notes.pv_values)
        check_one_pv_value(pv_values)
        if (arrays := arrays + result.notes.arrays) > MAX_ARRAYS:
            raise InputError(
                f"There are over {MAX_ARRAYS:,} arrays, the limit. Raise --min-area, or map in parts."
            )
        if (drift := result.notes.drift) and drift not in drifts:  # Each worker's machine may be another.
            drifts.add(drift)
            warn(drift)
        store.save(result)
        notes[result.index] = result.notes

    if todo := [block for block in blocks if block.index not in notes]:
        total, left = (sum(block.km2 for block in some) for some in (blocks, todo))
        layout = _BAR.replace("%d", "4" if total < 0.1 else "2" if total < 100 else "1")
        with tqdm(total=total, initial=total - left, bar_format=layout, smoothing=0, miniters=0) as bar:
            try:
                runner(plan, todo, deliver, lambda km2: bar.update(min(km2, total - bar.n)))
            except KeyboardInterrupt:
                bar.close()
                log.info(
                    "%d of %d blocks are saved. The same command goes on from them.", len(notes), len(blocks)
                )
                raise
    return list(notes.values())


_MAX_CLOSE_UP_PX, _KEPT_CLOSE_UP_PX = 2048, 400


def collect(
    store: Store, plan: Plan, extent: Extent, notes: Sequence[Notes], zones: Zones | None
) -> tuple[GeoDataFrame, Survey]:
    """Return the arrays that were found, and where and how they were searched for."""
    mosaic, source, pixels = extent.mosaic, plan.source, sum(one.pixels for one in notes)
    faults = mosaic.unreadable | {name: why for one in notes for name, why in one.faults.items()}
    for sheet in mosaic.sheets:
        faults |= sheet.changes()
    if all(sheet.name in faults for sheet in mosaic.sheets):
        store.discard()
        raise UnreadableError(faults[mosaic.sheets[0].name])
    for name in sorted(faults.keys() - mosaic.unreadable.keys()):
        warn(f"{faults[name]} The other sheets are mapped.")
    if not pixels and not faults:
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
    panels = assembled(((block.core, store.picture(block)) for block in store.blocks), plan.panels)
    frame = SamplingFrame.of(map(store.plot_sums, store.blocks), extent.grid, mapped, zones)
    # The predicted pixels leave out nodata, but they include a margin around an area of interest.
    searched, close_up = min(pixels, mapped.area), partial(_close_up, source, extent)
    has_imagery = partial(_has_imagery, store, source, extent, mapped)
    return found, Survey(
        extent.grid, source.calibration, panels, provenance, frame, searched, close_up, has_imagery
    )


def _has_imagery(
    store: Store, source: Source, extent: Extent, mapped: Geometry, outlines: Polygons
) -> NDArray[np.bool_]:
    """Return which outlines lie in valid imagery. It is read again only where a plot has some nodata."""
    is_inside = mostly_inside(outlines, mapped)
    if not is_inside.any():
        return is_inside
    is_sure = in_whole_plots(outlines, map(store.plot_sums, store.blocks), extent.grid)
    for number in np.flatnonzero(is_inside & ~is_sure):
        left, top, right, bottom = np.array(outlines[number].bounds).astype(int).tolist()
        side = min(max(bottom - top, right - left) + 1, _MAX_CLOSE_UP_PX)
        window = common(window_at(top, left, (side, side)), window_at(0, 0, extent.grid.shape))
        if window and len(
            valid := _read(source, extent, window).valid[burn(outlines[number], window, all_touched=True)]
        ):
            is_inside[number] = valid.mean() >= MIN_SEARCHED
    return is_inside


def _read(source: Source, extent: Extent, window: Window) -> Reading:
    sheets = list(
        compress(extent.mosaic.sheets, shapely.intersects(extent.sheet_boxes, box_of(window).buffer(8)))
    )
    return source.read(Block((0, 0), window, window, window, sheets, area=None, km2=0))


def _close_up(source: Source, extent: Extent, bounds: Bounds) -> Image.Image | None:
    """Read the imagery in ``bounds`` again. Larger bounds get none, because their panel shows them well."""
    left, top, right, bottom = bounds
    window = common((slice(top, bottom), slice(left, right)), window_at(0, 0, extent.grid.shape))
    if not window or right - left > _MAX_CLOSE_UP_PX:
        return None
    reading = _read(source, extent, window)
    picture = Image.new("RGB", (right - left, bottom - top), "white")
    picture.paste(as_picture(reading.values, reading.valid), (window[1].start - left, window[0].start - top))
    picture.thumbnail((_KEPT_CLOSE_UP_PX,) * 2)
    return picture


def _collect_arrays(store: Store, plan: Plan, extent: Extent) -> GeoDataFrame:
    """Return the outlines from the top down. Those that cross the area of interest's edge are cut there."""
    outlines = plan.outliner.complete(store.outlines(), store.trace)
    polygons, means, *_ = outlines
    is_real = plan.source.calibration.probabilities(outlines)
    found = GeoDataFrame({"mean_probability": means.round(4), EXISTENCE: is_real.round(4)}, geometry=polygons)
    if extent.aoi:
        found = found.set_geometry(clipped(polygons, extent.aoi)).explode()
        found = found[found.area > 0]
    left, top, right, bottom = shapely.bounds(found.geometry.to_numpy()).T
    return found.iloc[np.lexsort([bottom, right, left, top.round()])].reset_index(drop=True)


def collect_probabilities(store: Store, plan: Plan, extent: Extent) -> Path:
    """Join the blocks' probabilities into one raster in the store's folder."""
    parts = [(store.probabilities(block), within(block.core, extent.window)) for block in store.blocks]
    write_cog(store.folder / PROBABILITIES, parts, extent.grid.cropped(extent.window), plan.source.threshold)
    return store.folder / PROBABILITIES
