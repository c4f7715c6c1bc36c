"""How much work a map is, from a short trial on this machine."""

import math
import time
from collections.abc import Callable, Sequence
from copy import copy
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from pvlight.geo.windows import box_of
from pvlight.mapping.blocks import Block
from pvlight.mapping.extent import Extent
from pvlight.mapping.work import Plan, map_blocks
from pvlight.inference.tiling import Tiling

if TYPE_CHECKING:
    from pvlight.inference.predictor import Predictor


def count_tiles(extent: Extent, blocks: Sequence[Block], tile_size: int) -> int:
    """Those that turn out to be all nodata are among them."""
    down, across = (Tiling(length, tile_size) for length in extent.grid.shape)
    tiles = {
        tile
        for block in blocks
        for tile in product(down.touching(block.core[0]), across.touching(block.core[1]))
    }
    boxes = (box_of((down.span(row), across.span(column))).buffer(-0.5) for row, column in tiles)
    return sum(map(extent.footprint.intersects, boxes))


def seconds_without_network(plan: Plan, blocks: Sequence[Block], is_mask: bool) -> float:
    """Of reading all blocks, and for a mask of tracing them too, at the rate of the fullest."""
    block = max(blocks, key=lambda one: one.km2)
    trial: Callable[[], object] = (
        (lambda: map_blocks(plan, [block], id, id)) if is_mask else (lambda: plan.source.read(block))
    )
    return _timed(trial) * sum(one.km2 for one in blocks) / block.km2


def seconds_per_view(predictor: "Predictor") -> float:
    size = predictor.tile_size
    rgb, weights = np.zeros((3, size, size), np.uint8), predictor.weights(*np.ones((2, size), np.float32))
    one_view = copy(predictor)
    one_view.refine_above = math.inf
    one_view.tile(rgb, weights)  # The first call is slow.
    return min(_timed(lambda: one_view.tile(rgb, weights)) for _ in range(3))


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
