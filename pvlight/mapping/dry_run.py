"""How much work a map would be, from a short trial on this machine."""

import math
import time
import timeit
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import product

import numpy as np
import shapely

from pvlight.geo.vectors import clipped
from pvlight.geo.windows import box_of
from pvlight.inference.blender import Tiling
from pvlight.inference.model import Model, export_advice
from pvlight.inference.predictor import ADAPTIVE, VIEWS
from pvlight.mapping.blocks import Block, Extent
from pvlight.mapping.sources import NetworkSource
from pvlight.mapping.worker import Plan, map_blocks


@dataclass(frozen=True)
class Workload:
    """What a dry run finds. ``seconds`` has two values for adaptive TTA: a fifth refined, and all of it."""

    km2: float
    sheets: int
    blocks: int
    tiles: int
    seconds: list[float]
    model: Model | None

    def __str__(self) -> str:
        times = [timedelta(seconds=math.ceil(one)) for one in self.seconds]
        duration = "{} if a fifth is refined, or {} if all is".format(*times) if len(times) > 1 else times[0]
        model = self.model
        tiling = f"of {model.tile_size} px, TTA {model.tta}" if model else "(no network runs)"
        lines = [
            f"Area:   {self.km2:,.4g} km² in {self.sheets:,} sheet(s)",
            f"Blocks: {self.blocks:,}",
            f"Tiles:  {self.tiles:,} {tiling}",
            f"Time:   about {duration} (h:mm:ss, in one process on this machine)",
        ]
        if model and not model.is_onnx and model.predictor.backend.device == "cpu":
            lines.append(export_advice("CHECKPOINT", "DATA"))
        return "\n".join(lines)


def estimate_workload(plan: Plan, blocks: Sequence[Block], extent: Extent) -> Workload:
    model = plan.source.model if isinstance(plan.source, NetworkSource) else None
    fullest = max(blocks, key=lambda block: block.km2)
    started = time.perf_counter()
    if model:  # Its time goes into the views, which are timed below.
        plan.source.read(fullest)
    else:
        list(map_blocks(plan, [fullest]))
    trial_seconds = time.perf_counter() - started
    tiles, seconds = 0, [trial_seconds * sum(block.km2 for block in blocks) / fullest.km2]
    if model:
        tiles, views = _count_tiles(extent, blocks, model.tile_size), len(VIEWS[model.tta])
        cases = [1 + views / 5, views] if model.tta == ADAPTIVE else [views]
        # The next block is read while the network runs, so the slower of the two sets the pace.
        view_seconds = _seconds_per_view(model)
        seconds = [max(seconds[0], tiles * case * view_seconds) for case in cases]
    sheets = len({sheet.name for sheet in extent.mosaic.sheets})
    km2 = extent.footprint.area * extent.grid.pixel_m2 / 1e6
    return Workload(km2, sheets, len(blocks), tiles, seconds, model)


def _count_tiles(extent: Extent, blocks: Sequence[Block], tile_size: int) -> int:
    """Count the tiles to predict, including those that turn out to be nodata."""
    down, across = (Tiling(length, tile_size) for length in extent.grid.shape)
    tiles = {
        tile
        for block in blocks
        for tile in product(down.touching(block.core[0]), across.touching(block.core[1]))
    }
    boxes = np.array([box_of((down.span(row), across.span(column))) for row, column in tiles])
    return int(np.count_nonzero(shapely.area(clipped(boxes, extent.footprint))))


def _seconds_per_view(model: Model) -> float:
    one_view, shape = replace(model.predictor, tta="none", refine_above=None), (model.tile_size,) * 2
    rgb, weights = np.zeros((3, *shape), np.uint8), np.ones(shape, np.float32)
    return min(timeit.repeat(lambda: one_view(rgb, weights), number=1, repeat=4))  # The first call is slow.
