"""Mapping the blocks that are not yet done, here or on a cluster, and putting their results together."""

import logging
import math
import random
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
from scipy import ndimage
from shapely import Geometry
from tqdm import tqdm

from pvlight.errors import InputError, UnreadableError, check_range, warn
from pvlight.files import name_of
from pvlight.geo.cog import write_cog
from pvlight.geo.ground import mean_gsd
from pvlight.geo.mosaic import Mosaic
from pvlight.geo.sheets import Faults, Sheet
from pvlight.geo.vectors import clipped, united
from pvlight.geo.windows import Window, box_of, shape_of, within
from pvlight.inventory.arrays import EXISTENCE
from pvlight.inventory.backdrop import Backdrop, assemble_panels
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.pictures import close_ups
from pvlight.inventory.searched import SearchedGround
from pvlight.inventory.summary import Provenance
from pvlight.mapping.blocks import Block, Extent, in_squares
from pvlight.mapping.imagery import imagery_record
from pvlight.mapping.sources import (
    MaskSource,
    NetworkSource,
    Notes,
    Reading,
    check_no_white_collar,
    check_one_pv_value,
)
from pvlight.mapping.store import Store
from pvlight.mapping.worker import Advance, BlockResult, Plan, map_blocks

log = logging.getLogger(__name__)

MAX_ARRAYS = 5_000_000
# Blocks share their tiles within squares of this side. One row of a square's overlaps is in memory.
_SQUARE = 32
_FEWEST_COUNTED = 8
_NAMED_FAULTS = 8
# The share of an area that a service may lack at its edges, and the least of a mask that has values.
_FEW_GAPS, _MOSTLY_GAPS = 0.02, 0.25
# A straightened outline may reach this far beyond the pixels that it was traced from.
_STRAY_PX = 2
# A larger blank patch is a gap in the imagery, even if imagery lies all around it.
_LARGEST_BLANK_ROOF_M2 = 2000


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
    blocks, tally = store.blocks, _resume(store, plan)
    if todo := [block for block in blocks if block.index not in tally.notes]:
        if isinstance(plan.source, MaskSource):
            _count_ahead(plan, todo)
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
                log.info(
                    "%d of %d blocks are saved. The same command goes on from them.",
                    sum(store.notes(block) is not None for block in blocks),
                    len(blocks),
                )
                raise
    notes = list(tally.notes.values())
    faults = extent.mosaic.unreadable | {name: why for one in notes for name, why in one.faults.items()}
    faults |= _changed_sheets(store, plan, [one for one in extent.mosaic.sheets if one.name not in faults])
    finished = FinishedBlocks(store, plan, extent, notes, faults)
    _report_faults(faults, extent.mosaic, finished.ground)
    if not faults:
        _warn_of_gaps(finished)
    return finished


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
        _check_count(self._arrays)
        if notes.drift:
            warn(notes.drift)


def _check_count(arrays: int) -> None:
    if arrays > MAX_ARRAYS:
        raise InputError(
            f"There are over {MAX_ARRAYS:,} arrays, the limit. Raise --min-area, or map in parts."
        )


def _count_ahead(plan: Plan, blocks: Sequence[Block]) -> None:
    """Refuse a mask with too many arrays. Counting them takes a thousandth of the time that outlining does.

    The blocks are counted in a random order, and only for as long as they point to too many.
    """
    smallest_px = max(1, plan.outliner.min_area_px)
    if sum(math.prod(shape_of(block.core)) for block in blocks) <= MAX_ARRAYS * smallest_px:
        return
    arrays = 0
    for done, block in enumerate(random.Random(0).sample(blocks, len(blocks)), start=1):
        reading, core = plan.source.read(block), within(block.core, block.context)
        regions, _ = ndimage.label(reading.wanted[core] & (reading.values[core] > plan.outliner.threshold))
        pixels = np.bincount(regions.ravel())
        pixels[[0, *regions[0], *regions[:, 0]]] = 0  # These may count in the block before.
        arrays += int(np.count_nonzero(pixels >= smallest_px))
        _check_count(arrays)
        if done >= _FEWEST_COUNTED and arrays / done * len(blocks) < MAX_ARRAYS / 4:
            return


def _resume(store: Store, plan: Plan) -> _Tally:
    """Take up the saved blocks whose files are untouched, or still give the same pixels."""
    saved = [(block, notes) for block in store.blocks if (notes := store.notes(block))]
    tally = _Tally()
    for block, notes in tqdm(saved, "Checking saved blocks", unit="block", delay=2):
        if store.has_same_stamp(block) or plan.source.read(block).checksum() == notes.checksum:
            tally.add(block.index, notes)
    if other := store.whole_blocks() - len(tally.notes):
        log.info("%d saved blocks belong to another input, checkpoint or setting, and are not used.", other)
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


def _changed_sheets(store: Store, plan: Plan, sheets: Sequence[Sheet]) -> Faults:
    """Return the faults of those ``sheets`` that no longer hold the pixels that were mapped."""
    touched = {sheet.name for sheet in sheets if sheet.has_another_stamp()}
    changes: Faults = {}
    files = {sheet.path: sheet for sheet in sheets if sheet.name in touched}  # A VRT is many sheets.
    replaced = {path for path, sheet in files.items() if sheet.has_another_header()}
    for sheet in sheets:
        if sheet.path in replaced:
            changes |= sheet.as_changed()
    for block in store.blocks:
        suspects = [one for one in block.sheets if one.name in touched and one.name not in changes]
        if (
            suspects
            and (notes := store.notes(block))
            and plan.source.read(block).checksum() != notes.checksum
        ):
            for sheet in suspects:
                changes |= sheet.as_changed()
    return changes


def _report_faults(faults: Faults, mosaic: Mosaic, ground: SearchedGround) -> None:
    """Warn of the sheets that failed during the run, and refuse a map of nothing else."""
    if faults and ground.area.is_empty:
        raise UnreadableError(faults[min(faults)])
    names = sorted(faults.keys() - mosaic.unreadable.keys())
    if names and mosaic.is_service:
        warn(f"{len(names):,} of the service's {len(mosaic.sheets):,} tiles failed. {faults[names[0]]}")
        return
    for name in names[:_NAMED_FAULTS]:
        warn(f"{faults[name]} The other sheets are mapped.")
    if len(names) > _NAMED_FAULTS:
        warn(f"{len(names) - _NAMED_FAULTS:,} more sheets could not be read.")


def _warn_of_gaps(finished: "FinishedBlocks") -> None:
    """Warn if far less was searched than the user will expect."""
    extent, searched = finished.extent, finished.ground.area.area
    name = extent.mosaic.first.path
    # A mask without PV may be drawn in its alpha band, which its source warns of.
    is_mask = isinstance(finished.plan.source, MaskSource)
    is_mask_with_pv = is_mask and any(one.pv_pixels for one in finished.notes)
    if not searched:
        warn(f"Every pixel to be mapped is transparent or nodata, or is blank. Check {name}.")
    elif extent.mosaic.is_service and extent.aoi and (missing := 1 - searched / extent.aoi.area) > _FEW_GAPS:
        warn(
            f"The layer {name} is blank in {missing:.0%} of --aoi, which was not searched. If it should have "
            "imagery there, its server is failing: run the command again later."
        )
    elif is_mask_with_pv and searched < _MOSTLY_GAPS * extent.footprint.area:
        warn(
            f"Only {searched / extent.footprint.area:.0%} of {name} was searched, and the rest is taken as "
            "gaps. If that is its background, unset its nodata or its transparency."
        )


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
        """The sheets that count, as far as they lie in the area of interest.

        A file that is damaged or has changed is left out as a whole, so the blocks do not show in the map.
        What a service sent before it failed is as good as the rest.
        """
        return self.extent.footprint_without(() if self.extent.mosaic.is_service else self.faults)

    @cached_property
    def ground(self) -> SearchedGround:
        """The footprint, without its nodata and without the sheets' collars."""
        valid, shown = (
            united(np.array(own)) for own in zip(*map(self.store.seen, self.store.blocks), strict=True)
        )
        # Where little but the arrays has a colour, as in a drawing, black or white is the ground itself.
        if sum(one.plain_pixels for one in self.notes) >= sum(one.pv_pixels for one in self.notes):
            valid = _without_collars(valid, shown, _LARGEST_BLANK_ROOF_M2 / self.extent.grid.pixel_m2)
        area = united(clipped(shapely.get_parts(valid), self.footprint))
        # Without the corners that the blocks left on its edges, it is the same for any size of them.
        area = area.normalize().simplify(0, preserve_topology=False).normalize()
        return SearchedGround(self.extent.grid, area)

    def outlines(self) -> GeoDataFrame:
        """Return the outlines from the top down, cut at the area of interest and at unreadable sheets."""
        outlines = self.plan.outliner.complete(self.store.outlines(), self.store.trace)
        fields = {
            "mean_probability": outlines.mean_probability.round(4),
            EXISTENCE: self.plan.source.calibration.probabilities(outlines).round(4),
        }
        found = GeoDataFrame(fields, geometry=outlines.polygons)
        polygons = outlines.polygons
        check_no_white_collar(polygons, self.extent.grid, self.notes)
        if self.extent.aoi:
            polygons = clipped(polygons, self.extent.aoi)
        if self.faults:
            lost = self.extent.footprint.difference(self.footprint).buffer(-_STRAY_PX, join_style="mitre")
            shapely.prepare(lost)
            is_cut = shapely.intersects(lost, polygons)
            polygons[is_cut] = clipped(polygons[is_cut], self.footprint)
        if self.extent.aoi or self.faults:
            found = found.set_geometry(polygons).explode()
            found = found[found.area > 0]
        left, top, right, bottom = shapely.bounds(found.geometry.to_numpy()).T
        return found.iloc[np.lexsort([bottom, right, left, top.round()])]

    def provenance(self, min_existence: float | None) -> Provenance:
        source, imagery = self.plan.source, None
        if isinstance(source, NetworkSource):
            imagery = imagery_record(self.extent.mosaic, source.colours)
        return {
            "imagery": imagery,
            "complete": not self.faults,
            "unreadable": sorted(map(name_of, self.faults)),
            "aoi": self.extent.aoi_name,
            "gsd": mean_gsd(self.extent.mosaic.georeference.pixel_size),
            "outline": self.plan.outliner.style,
            "min_existence": min_existence,
            **self.plan.source.prediction(self.notes),
        }

    def frame(self) -> SamplingFrame:
        return SamplingFrame.of(map(self.store.plot_sums, self.store.blocks), self.ground)

    def backdrop(self, arrays: GeoDataFrame, places: Iterable[Geometry] = ()) -> Backdrop:
        """Return the panels, and close-ups of the ``places`` and of the ``arrays`` that matter most."""

        def read(window: Window) -> tuple[NDArray, NDArray[np.bool_]]:
            reading = self._read(window)
            return reading.values, reading.valid

        thumbnails = ((block.core, self.store.picture(block)) for block in self.store.blocks)
        panels = assemble_panels(thumbnails, self.plan.panels)
        return Backdrop(panels, close_ups(arrays, panels, self.extent.grid, read, places))

    def write_probabilities(self, path: Path) -> None:
        window = self.extent.window
        parts = [(self.store.probabilities(block), within(block.core, window)) for block in self.store.blocks]
        write_cog(path, parts, self.extent.grid.cropped(window), self.plan.source.threshold)

    def _read(self, window: Window) -> Reading:
        # Resampling reads a few pixels beyond the window.
        is_near = shapely.intersects(self.extent.sheet_boxes, box_of(window).buffer(8))
        sheets = list(compress(self.extent.mosaic.sheets, is_near))
        return self.plan.source.read(Block((0, 0), window, window, window, sheets, area=None, km2=0))


def _without_collars(valid: Geometry, shown: Geometry, largest_roof_px: float) -> Geometry:
    """Return the ``valid`` ground without the blanks at its edge and the large ones. ``shown`` has none."""
    blanks = shapely.get_parts(valid.difference(shown))
    shapely.prepare(valid)
    is_roof = (shapely.area(blanks) <= largest_roof_px) & shapely.contains_properly(valid, blanks)
    return valid if is_roof.all() else valid.difference(united(blanks[~is_roof]))
