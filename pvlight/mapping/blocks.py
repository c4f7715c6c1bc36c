"""Splitting a map into blocks that can be processed independently, on any worker."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter
from shapely import Geometry

from pvlight.errors import InputError
from pvlight.geo.clipping import clipped
from pvlight.geo.mosaic import Sheet
from pvlight.geo.raster import burn
from pvlight.geo.vectors import TIE_BREAK_PX
from pvlight.geo.windows import Window, box_of
from pvlight.inference.tiling import Tiling
from pvlight.mapping.extent import AOI_MARGIN_PX, Extent

MIN_BLOCK_SIZE, MAX_BLOCK_SIZE = 16, 8192
MAX_BLOCKS = 1_000_000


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
        touched = burn(shapely.transform(self.area, TIE_BREAK_PX.__add__), (rows, columns), all_touched=True)
        return valid & maximum_filter(touched, 2 * margin + 1)[margin:-margin, margin:-margin]

    def key(self, settings: str) -> str:
        """Return a hash that changes whenever the block's result could change."""
        sheets = [(sheet.stamp, sheet.part, sheet.place) for sheet in self.sheets]
        inputs = (settings, self.core, sheets, self.area and self.area.wkb)
        return hashlib.sha256(repr(inputs).encode()).hexdigest()


class _Axis:
    """The edges of the blocks along one axis.

    Blocks start where tiles start, so a block needs only the overlap of the tiles before it.
    """

    def __init__(self, length: int, window: slice, block_size: int, tile_size: int | None) -> None:
        self.tiling = Tiling(length, tile_size) if tile_size else None
        starts = np.arange(0, length, block_size)
        if self.tiling:
            starts = self.tiling.starts[:: max(1, block_size // self.tiling.size)]
        self.edges = np.r_[
            window.start, starts[(window.start < starts) & (starts < window.stop)], window.stop
        ]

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
        (core, field, context), under = windows[i], [sheets[j] for j in np.sort(tree.query(around[i]))]
        blocks.append(Block(order[i], core, field, context, under, areas[i], float(km2[i])))
    return blocks


def _grown(boxes: NDArray[np.object_], margin: float) -> NDArray[np.object_]:
    return shapely.box(*(shapely.bounds(boxes) + np.repeat([-margin, margin], 2)).T)


def in_squares(blocks: Sequence[Block], side: int) -> list[list[Block]]:
    """Group neighbouring blocks into squares of ``side`` × ``side``, in which no tile is predicted twice."""

    def square(block: Block) -> tuple[int, int]:
        return block.index[0] // side, block.index[1] // side

    return [list(members) for _, members in groupby(sorted(blocks, key=square), key=square)]
