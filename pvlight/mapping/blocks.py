"""Splitting a map into blocks that can be processed independently, on any worker."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, product

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from pvlight.errors import InputError
from pvlight.geo.mosaic import Sheet
from pvlight.geo.raster import burn
from pvlight.geo.vectors import clipped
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
        area: The area of interest with its margin, clipped to the context. None means all of the context.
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
        return valid if self.area is None else valid & burn(self.area, self.context)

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
    sheets = shapely.STRtree(extent.sheet_boxes)
    wanted = extent.aoi and extent.aoi.buffer(AOI_MARGIN_PX)
    shapely.prepare(wanted)
    # Resampling reads one pixel of the coarser grid beyond the context.
    reach = 2 * max(1, *np.divide(extent.grid.shape, extent.mosaic.georeference.shape))
    blocks = []
    for index in sorted(indices):
        core, field, context = zip(down.spans(index[0]), across.spans(index[1]), strict=True)
        if wanted and not wanted.intersection(box_of(field)).area:
            continue
        around = box_of(context).buffer(reach).envelope
        under = [extent.mosaic.sheets[i] for i in np.sort(sheets.query(around))]
        area = None if not wanted or wanted.contains(around) else wanted.intersection(around).buffer(0)
        km2 = clipped(np.array([box_of(core)]), extent.footprint)[0].area * extent.grid.pixel_m2 / 1e6
        blocks.append(Block(index, core, field, context, under, area, km2))
    return blocks


def in_squares(blocks: Sequence[Block], side: int) -> list[list[Block]]:
    """Group neighbouring blocks into squares of ``side`` × ``side``, in which no tile is predicted twice."""

    def square(block: Block) -> tuple[int, int]:
        return block.index[0] // side, block.index[1] // side

    return [list(members) for _, members in groupby(sorted(blocks, key=square), key=square)]
