"""Mapping the blocks that are not yet done, here or on a cluster, and putting their results together."""

import logging
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from itertools import compress
from pathlib import Path

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from shapely import Geometry
from tqdm import tqdm

from pvlight.errors import InputError, UnreadableError, check_range, warn
from pvlight.geo.cog import write_cog
from pvlight.geo.ground import mean_gsd
from pvlight.geo.mosaic import Faults, Mosaic
from pvlight.geo.raster import burn
from pvlight.geo.vectors import Polygons, clipped
from pvlight.geo.windows import Window, box_of, common, window_at, within
from pvlight.inventory.arrays import EXISTENCE
from pvlight.inventory.backdrop import Backdrop, assemble_panels
from pvlight.inventory.changes import MIN_SEARCHED, mostly_inside
from pvlight.inventory.frame import SamplingFrame, in_whole_plots
from pvlight.inventory.pictures import close_ups
from pvlight.inventory.searched import SearchedGround
from pvlight.inventory.summary import Provenance
from pvlight.inventory.zones import Zones
from pvlight.mapping.blocks import Block, Extent, in_squares
from pvlight.mapping.imagery import imagery_record
from pvlight.mapping.sources import NetworkSource, Notes, Reading, check_one_pv_value
from pvlight.mapping.store import Store
from pvlight.mapping.worker import Advance, BlockResult, Plan, map_blocks

log = logging.getLogger(__name__)

MAX_ARRAYS = 5_000_000
# Blocks share their tiles within squares of this side. One row of a square's overlaps is in memory.
_SQUARE = 32
# At most this much imagery is read again for one array.
_MAX_READ_PX = 2048


@dataclass(frozen=True)
class Runner:
    """Where blocks are mapped: here, by local ``workers``, or on the cluster of a ``scheduler``."""

    workers: int | None
    scheduler: str | None

    def __post_init__(self) -> None:
        check_range("--workers", self.workers, 1, 256)
        if self.workers and self.scheduler:
            raise InputError("--workers starts a cluster and --scheduler joins one. Give only one.")
        if (self.workers or self.scheduler) and not find_spec("distributed"):
            raise InputError(
                "--workers and --scheduler need Dask. Install it with `pip install distributed`."
            )

    def results(
        self, plan: Plan, blocks: Sequence[Block], advance: Advance
    ) -> Generator[BlockResult, None, None]:
        if self.workers or self.scheduler:
            from pvlight.mapping.cluster import map_on_cluster  # Dask is an extra.

            yield from map_on_cluster(plan, blocks, advance, self.workers, self.scheduler)
        else:
            in_order = [block for square in in_squares(blocks, _SQUARE) for block in square]
            yield from map_blocks(plan, in_order, advance)


def finish_blocks(store: Store, plan: Plan, extent: Extent, runner: Runner) -> "FinishedBlocks":
    """Map and save the blocks that the store lacks."""
    blocks, tally = store.blocks, _resume(store)
    if todo := [block for block in blocks if block.index not in tally.notes]:
        with _progress_bar(blocks, todo) as bar:
            # Rounding must not take the bar beyond its end.
            results = runner.results(plan, todo, lambda km2: bar.update(min(km2, bar.total - bar.n)))
            try:
                with closing(results):
                    for result in results:
                        tally.add(result.index, result.notes)
                        store.save(result)
            except KeyboardInterrupt:
                bar.close()
                saved = sum(store.notes(block) is not None for block in blocks)
                log.info("%d of %d blocks are saved. The same command goes on from them.", saved, len(blocks))
                raise
    notes = list(tally.notes.values())
    return FinishedBlocks(store, plan, extent, notes, _unreadable_sheets(store, extent.mosaic, notes))


class _Tally:
    """The notes of the blocks so far, which are checked as they come, so that a mistake ends a run early."""

    def __init__(self) -> None:
        self.notes: dict[tuple[int, int], Notes] = {}
        self._pv_values: set[float] = set()
        self._arrays = 0

    def add(self, index: tuple[int, int], notes: Notes) -> None:
        self.notes[index] = notes
        self._pv_values.update(notes.pv_values)
        check_one_pv_value(self._pv_values)
        self._arrays += notes.arrays
        if self._arrays > MAX_ARRAYS:
            raise InputError(
                f"There are over {MAX_ARRAYS:,} arrays, the limit. Raise --min-area, or map in parts."
            )
        if notes.drift:
            warn(notes.drift)


def _resume(store: Store) -> _Tally:
    saved = {block.index: notes for block in store.blocks if (notes := store.notes(block))}
    if other := len(store) - len(saved):
        log.info("%d saved blocks belong to another input, checkpoint or setting, and are not used.", other)
    tally = _Tally()
    for index, notes in saved.items():
        if not notes.faults:  # A block with an unreadable sheet is tried again.
            tally.add(index, notes)
    if tally.notes:
        log.info("Resuming: %d of %d blocks are already done.", len(tally.notes), len(store.blocks))
    return tally


def _progress_bar(blocks: Sequence[Block], todo: Sequence[Block]) -> tqdm:
    total = sum(block.km2 for block in blocks)
    done = total - sum(block.km2 for block in todo)
    decimals = 4 if total < 0.1 else 2 if total < 100 else 1
    area = f"{{n:,.{decimals}f}} of {total:,.{decimals}f} km²"
    layout = "Mapping: {percentage:3.0f}%|{bar}| " + area + ", {elapsed} gone, {remaining} left"
    return tqdm(total=total, initial=done, bar_format=layout, smoothing=0, miniters=0)


def _unreadable_sheets(store: Store, mosaic: Mosaic, notes: Sequence[Notes]) -> Faults:
    """Return the sheets that failed or changed at any time, and refuse a map without any other."""
    faults = mosaic.unreadable | {name: why for one in notes for name, why in one.faults.items()}
    for sheet in mosaic.sheets:
        faults |= sheet.changes()
    if all(sheet.name in faults for sheet in mosaic.sheets):
        store.discard()
        raise UnreadableError(faults[mosaic.sheets[0].name])
    for name in sorted(faults.keys() - mosaic.unreadable.keys()):
        warn(f"{faults[name]} The other sheets are mapped.")
    if not faults and not any(one.pixels for one in notes):
        warn(f"Every pixel to be mapped is transparent or nodata. Check the mask of {mosaic.first.path}.")
    return faults


@dataclass(frozen=True)
class FinishedBlocks:
    """A store that has every block, and the parts of a map that it gives. Shapes are in the grid's pixels."""

    store: Store
    plan: Plan
    extent: Extent
    notes: list[Notes]
    faults: Faults

    @cached_property
    def footprint(self) -> Geometry:
        """The readable sheets, as far as they lie in the area of interest."""
        return self.extent.footprint_without(self.faults)

    def outlines(self) -> GeoDataFrame:
        """Return the outlines from the top down. Those that cross the area of interest's edge are cut."""
        outlines = self.plan.outliner.complete(self.store.outlines(), self.store.trace)
        fields = {
            "mean_probability": outlines.mean_probability.round(4),
            EXISTENCE: self.plan.source.calibration.probabilities(outlines).round(4),
        }
        found = GeoDataFrame(fields, geometry=outlines.polygons)
        if self.extent.aoi:
            found = found.set_geometry(clipped(outlines.polygons, self.extent.aoi)).explode()
            found = found[found.area > 0]
        left, top, right, bottom = shapely.bounds(found.geometry.to_numpy()).T
        return found.iloc[np.lexsort([bottom, right, left, top.round()])]

    def provenance(self, min_existence: float | None) -> Provenance:
        source = self.plan.source
        is_imagery = isinstance(source, NetworkSource)
        return {
            "imagery": imagery_record(self.extent.mosaic, source.colours) if is_imagery else None,
            "complete": not self.faults,
            "unreadable": sorted(self.faults),
            "aoi": self.extent.aoi_name,
            "gsd": mean_gsd(self.extent.mosaic.georeference.pixel_size),
            "outline": self.plan.outliner.style,
            "min_existence": min_existence,
            **self.plan.source.prediction(self.notes),
        }

    def frame(self, zones: Zones | None) -> SamplingFrame:
        sums = map(self.store.plot_sums, self.store.blocks)
        return SamplingFrame.of(sums, SearchedGround(self.extent.grid, self.footprint), zones)

    def backdrop(self, arrays: GeoDataFrame, places: Iterable[Geometry] = ()) -> Backdrop:
        """Return the panels, and close-ups of the ``places`` and of the ``arrays`` that matter most."""

        def read(window: Window) -> tuple[NDArray, NDArray[np.bool_]]:
            reading = self._read(window)
            return reading.values, reading.valid

        thumbnails = ((block.core, self.store.picture(block)) for block in self.store.blocks)
        panels = assemble_panels(thumbnails, self.plan.panels)
        return Backdrop(panels, close_ups(arrays, panels, self.extent.grid, read, places))

    def has_imagery(self, outlines: Polygons) -> NDArray[np.bool_]:
        """Return which outlines lie in valid imagery. It is read again only where a plot has some nodata."""
        is_inside = mostly_inside(outlines, self.footprint)
        if not is_inside.any():
            return is_inside
        is_sure = in_whole_plots(outlines, map(self.store.plot_sums, self.store.blocks), self.extent.grid)
        for number in np.flatnonzero(is_inside & ~is_sure):
            left, top, right, bottom = np.array(outlines[number].bounds).astype(int).tolist()
            side = min(max(bottom - top, right - left) + 1, _MAX_READ_PX)
            if window := self._on_grid(window_at(top, left, (side, side))):
                valid = self._read(window).valid[burn(outlines[number], window, all_touched=True)]
                is_inside[number] = valid.sum() >= MIN_SEARCHED * len(valid)
        return is_inside

    def write_probabilities(self, path: Path) -> None:
        window = self.extent.window
        parts = [(self.store.probabilities(block), within(block.core, window)) for block in self.store.blocks]
        write_cog(path, parts, self.extent.grid.cropped(window), self.plan.source.threshold)

    def _on_grid(self, window: Window) -> Window | None:
        return common(window, window_at(0, 0, self.extent.grid.shape))

    def _read(self, window: Window) -> Reading:
        # Resampling reads a few pixels beyond the window.
        is_near = shapely.intersects(self.extent.sheet_boxes, box_of(window).buffer(8))
        sheets = list(compress(self.extent.mosaic.sheets, is_near))
        return self.plan.source.read(Block((0, 0), window, window, window, sheets, area=None, km2=0))
