"""From blocks to their outlines. The same function runs in this process and on every worker."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pvlight.geo.cog import encoded_part
from pvlight.geo.georeference import Georeference
from pvlight.geo.windows import Shape, Window, within
from pvlight.inventory.frame import sum_plots
from pvlight.mapping.blocks import Block
from pvlight.mapping.picture import thumbnails
from pvlight.mapping.sources import Advance, Field, Notes, Reading, Source
from pvlight.outlines.outliner import Outliner, Piece
from pvlight.outlines.tracing import Span


@dataclass(frozen=True)
class Plan:
    """What all blocks share. ``window`` is the part of ``grid`` that is mapped, and ``panels`` are drawn."""

    source: Source
    grid: Georeference
    window: Window
    panels: list[Window]
    outliner: Outliner
    keeps_probabilities: bool

    def identity(self, native_shape: Shape) -> str:
        """Describe all that a block's result depends on, besides the block's own place and sheets."""
        place = self.grid.to_dict(), native_shape, self.window, self.panels
        return repr(
            (version("pvlight"), place, self.source.settings, self.outliner, self.keeps_probabilities)
        )


@dataclass(frozen=True)
class BlockResult:
    index: tuple[int, int]
    traces: list[Piece]
    picture: bytes
    plot_sums: NDArray[Any]
    probabilities: bytes | None
    notes: Notes


def map_blocks(
    plan: Plan,
    blocks: Sequence[Block],
    deliver: Callable[[BlockResult], object] = bool,
    advance: Advance = float,
) -> None:
    """Map the blocks. While the network runs on one, the next is read and the previous one is traced."""

    def finish(block: Block, reading: Reading, field: Field) -> None:
        deliver(_result(plan, block, reading, field))

    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as tracer:
        ahead = reader.submit(plan.source.read, blocks[0])
        behind: Future[None] = tracer.submit(lambda: None)
        infer = plan.source.start(blocks)
        for block, following in zip_longest(blocks, blocks[1:]):
            reading = ahead.result()
            if following:
                ahead = reader.submit(plan.source.read, following)
            field = infer(block, reading, advance)
            behind.result()
            behind = tracer.submit(finish, block, reading, field)
        behind.result()


def _result(plan: Plan, block: Block, reading: Reading, field: Field) -> BlockResult:
    down, across = (
        Span(own.start, own.start < core.start, own.stop < whole.stop)
        for own, core, whole in zip(block.field, block.core, plan.window, strict=True)
    )
    traces = plan.outliner.pieces(field.probabilities, field.logits, down, across)
    core = within(block.core, block.context)
    reading.notes.pixels, reading.notes.arrays = int(np.count_nonzero(reading.wanted[core])), len(traces)
    values, wanted = reading.values[..., *core], reading.wanted[core]
    picture = thumbnails(values, wanted, block.core, plan.panels)
    probabilities = field.probabilities[within(block.core, block.field)]
    raster = encoded_part(probabilities) if plan.keeps_probabilities else None
    plot_sums = sum_plots(probabilities, plan.outliner.threshold, block.core, plan.grid)
    return BlockResult(block.index, traces, picture, plot_sums, raster, reading.notes)
