"""Which part of a mosaic is mapped, and its blocks, which any worker can process independently."""

import hashlib
import logging
import os
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter
from shapely import Geometry

from pvlight.errors import InputError
from pvlight.files import PathLike
from pvlight.geo.georeference import Georeference
from pvlight.geo.ground import mean_gsd, shape_at
from pvlight.geo.locations import Location, location_of
from pvlight.geo.mosaic import Mosaic
from pvlight.geo.raster import burn
from pvlight.geo.sheets import Sheet
from pvlight.geo.vectors import TIE_BREAK_PX, Vectors, clipped, read_area, source_name, united
from pvlight.geo.windows import Window, box_of, window_at
from pvlight.inference.blender import Tiling

log = logging.getLogger(__name__)

MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 16, 8192
MAX_BLOCKS = 1_000_000
AOI_MARGIN_PX = 8
"""Outlines are found this far beyond the area of interest, and then cut exactly at its edge."""
_SHOWN_MARGIN_PX = 32

Images = PathLike | Iterable[PathLike]


@dataclass(frozen=True)
class Extent:
    """A mosaic on the grid that it is mapped on. All shapes are in the pixels of that grid.

    Attributes:
        grid: The whole mosaic's grid, after resampling.
        window: The part of the grid that the results show.
        sheet_boxes: Where each of the mosaic's sheets lies.
    """

    mosaic: Mosaic
    grid: Georeference
    window: Window
    aoi: Geometry | None
    aoi_name: str | None
    sheet_boxes: np.ndarray

    @cached_property
    def footprint(self) -> Geometry:
        """The area that is mapped: the sheets, as far as they lie in the area of interest."""
        return self._mapped_part(self.sheet_boxes)

    def footprint_without(self, names: Container[str]) -> Geometry:
        kept = [sheet.name not in names for sheet in self.mosaic.sheets]
        return self.footprint if all(kept) else self._mapped_part(self.sheet_boxes[kept])

    def _mapped_part(self, boxes: np.ndarray) -> Geometry:
        sheets = united(boxes).simplify(0, preserve_topology=False)
        return sheets if self.aoi is None else united(clipped(shapely.get_parts(self.aoi), sheets))


def image_paths(image: Images) -> list[Location]:
    given: list[Any] = [image]
    if isinstance(image, Iterable) and not isinstance(image, str):
        given = list(image)
    if not given or not all(isinstance(one, str | os.PathLike) for one in given):
        raise InputError(
            "The image must be the path of a raster or a folder, or a list of paths. "
            "For pixels in memory, use Model.probabilities."
        )
    return [location_of(one) for one in given]


def plan_extent(mosaic: Mosaic, gsd: float | None, aoi: Vectors | None) -> Extent:
    """Resample the mosaic's grid to ``gsd``, and limit it to ``aoi``, where they are given."""
    native = mosaic.georeference
    shape = shape_at(gsd, native.shape, native.pixel_size)
    if shape != native.shape:
        own = mean_gsd(native.pixel_size)
        if own == gsd:
            log.info("Resampling to pixels that are square on the ground, of %.3g m.", gsd)
        else:
            log.info("Resampling from %.3g m per pixel to the model's %.3g m.", own, gsd)
    grid, scale = native.resampled(shape), np.divide(shape, native.shape)[::-1]
    native_boxes = np.array([box_of(sheet.place) for sheet in mosaic.sheets])
    boxes = shapely.transform(native_boxes, lambda xy: xy * scale)
    window, area, name = window_at(0, 0, shape), None, None
    if aoi is not None:
        area, name = read_area(aoi, grid), Path(source_name(aoi)).name
        shown = area.bounds + np.repeat([-_SHOWN_MARGIN_PX, _SHOWN_MARGIN_PX], 2)
        height, width = shape
        left, top, right, bottom = shown.astype(int).clip(0, [width, height, width, height]).tolist()
        window = slice(top, bottom), slice(left, right)
    extent = Extent(mosaic, grid, window, area, name, boxes)
    if not extent.footprint.area:
        raise InputError(
            f"The polygons in {extent.aoi_name} lie outside the image, in gaps between its sheets."
        )
    return extent


@dataclass(frozen=True)
class Block:
    """One unit of mapping work. Its windows are on the extent's grid.

    Attributes:
        index: Its row and column among the blocks.
        core: The pixels that belong to this block alone.
        field: The core plus the last row and column of the preceding blocks, where outlines are joined.
        context: All pixels that are read for it: the field, and every tile that touches the field.
        sheets: The sheets that overlap the context.
        area: The area of interest in and around the context. None means all of the context.
    """

    index: tuple[int, int]
    core: Window
    field: Window
    context: Window
    sheets: list[Sheet]
    area: Geometry | None
    km2: float

    def wanted(self, valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return which of the context's ``valid`` pixels need a probability."""
        if self.area is None:
            return valid
        # The margin is added in pixels, because buffering a detailed polygon is slow.
        margin = AOI_MARGIN_PX
        rows, columns = (slice(span.start - margin, span.stop + margin) for span in self.context)
        touched = burn(
            shapely.transform(self.area, lambda xy: xy + TIE_BREAK_PX), (rows, columns), all_touched=True
        )
        return valid & maximum_filter(touched, 2 * margin + 1)[margin:-margin, margin:-margin]

    def key(self, settings: str) -> str:
        """Return a hash of all that the block's result depends on, besides the pixels that are read."""
        return hashlib.sha256(repr((settings, self.core, self.area and self.area.wkb)).encode()).hexdigest()

    def stamp(self) -> str | None:
        """Return a hash that changes whenever those pixels could, or None if a sheet has no stamp."""
        if any(sheet.stamp is None for sheet in self.sheets):
            return None
        sheets = [(sheet.stamp, sheet.part, sheet.place) for sheet in self.sheets]
        return hashlib.sha256(repr(sheets).encode()).hexdigest()


class _Axis:
    """The edges of the blocks along one axis.

    Blocks start where tiles start, so a block needs only the overlap of the tiles before it.
    """

    def __init__(self, length: int, window: slice, block_size: int, tile_size: int | None) -> None:
        self.tiling = Tiling(length, tile_size) if tile_size else None
        starts = np.arange(0, length, block_size)
        if self.tiling:
            starts = self.tiling.starts[:: max(1, block_size // self.tiling.size)]
        inner = starts[(window.start < starts) & (starts < window.stop)]
        self.edges = np.array([window.start, *inner, window.stop])

    def near(self, low: float, high: float) -> range:
        first, last = np.searchsorted(self.edges, [low - 2, high + 2])
        return range(max(first - 1, 0), min(last, len(self.edges) - 1))

    def spans(self, block: int) -> tuple[slice, slice, slice]:
        """Return the block's core, field and context along this axis."""
        start, stop = self.edges[block : block + 2].tolist()
        context = field = slice(start - 1 if block > 0 else start, stop)
        if self.tiling:
            tiles = self.tiling.touching(field)
            context = slice(self.tiling.span(tiles[0]).start, self.tiling.span(tiles[-1]).stop)
        return slice(start, stop), field, context


def plan_blocks(extent: Extent, block_size: int, tile_size: int | None) -> list[Block]:
    """Return the blocks that have something to map, row by row."""
    down, across = (
        _Axis(*axis, block_size, tile_size) for axis in zip(extent.grid.shape, extent.window, strict=True)
    )
    indices: set[tuple[int, int]] = set()
    for left, top, right, bottom in shapely.bounds(extent.sheet_boxes):
        rows, columns = down.near(top, bottom), across.near(left, right)
        if max(len(indices), len(rows) * len(columns)) > MAX_BLOCKS:
            raise InputError(
                f"The imagery needs more than the limit of {MAX_BLOCKS:,} blocks. Raise --block-size, or map "
                "it in parts."
            )
        indices.update(product(rows, columns))
    order = sorted(indices)
    windows = [tuple(zip(down.spans(row), across.spans(column), strict=True)) for row, column in order]
    cores, fields, contexts = np.array([[box_of(window) for window in own] for own in windows]).T
    km2 = shapely.area(clipped(cores, extent.footprint)) * extent.grid.pixel_m2 / 1e6
    areas, is_needed = np.full(len(order), None), np.ones(len(order), dtype=bool)
    if extent.aoi:
        fields, near = (_grown(boxes, AOI_MARGIN_PX + 1) for boxes in (fields, contexts))
        areas = clipped(near, extent.aoi)
        is_needed = shapely.intersects(fields, areas) & (shapely.area(areas) > 0)
        areas[shapely.equals_exact(areas, near)] = None
    # Resampling reads one pixel of the coarser grid beyond the context.
    around = _grown(contexts, 2 * max(1, *np.divide(extent.grid.shape, extent.mosaic.georeference.shape)))
    tree, sheets = shapely.STRtree(extent.sheet_boxes), extent.mosaic.sheets
    blocks = []
    for i in np.flatnonzero(is_needed).tolist():
        core, field, context = windows[i]
        under = [sheets[j] for j in np.sort(tree.query(around[i]))]
        blocks.append(Block(order[i], core, field, context, under, areas[i], float(km2[i])))
    return blocks


def _grown(boxes: NDArray[np.object_], margin: float) -> NDArray[np.object_]:
    return shapely.box(*(shapely.bounds(boxes) + np.repeat([-margin, margin], 2)).T)


def in_squares(blocks: Sequence[Block], side: int) -> list[list[Block]]:
    """Group neighbouring blocks into squares of ``side`` × ``side``, in which no tile is predicted twice."""

    def square(block: Block) -> tuple[int, int]:
        return block.index[0] // side, block.index[1] // side

    return [list(members) for _, members in groupby(sorted(blocks, key=square), key=square)]
