"""From blocks to their outlines: the one function that runs here, and on every worker."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray
from shapely import Polygon

from pvlight.outlines.outliner import outline_of
from pvlight.outlines.tracing import Span, Trace, trace
from pvlight.geo.cog import encoded_part
from pvlight.geo.windows import Window, within
from pvlight.mapping.blocks import Block
from pvlight.mapping.picture import thumbnail
from pvlight.mapping.sources import Advance, Field, Notes, Reading, Source


@dataclass(frozen=True)
class Plan:
    """What all blocks share.

    Attributes:
        window: the extent's.
        step: the 2 × 2 matrix from a step in pixels to metres.
    """

    source: Source
    window: Window
    step: NDArray[np.float64]
    threshold: float
    min_area_px: float
    style: str
    keeps_probabilities: bool

    def outline(self, whole: Trace) -> Polygon:
        return outline_of(whole, self.step, self.style)


@dataclass(frozen=True)
class BlockResult:
    """Each trace has its outline, but for pieces that run on into another block."""

    index: tuple[int, int]
    traces: list[tuple[Trace, Polygon | None]]
    picture: bytes
    probabilities: bytes | None
    notes: Notes


def map_blocks(
    plan: Plan, blocks: Sequence[Block], deliver: Callable[[BlockResult], object], advance: Advance
) -> None:
    """While the network runs on one block, the next is read, and the last is traced and delivered."""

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
    traces = list(trace(field.probabilities, plan.threshold, plan.min_area_px, down, across, field.logits))
    core = within(block.core, block.context)
    reading.notes.pixels, reading.notes.arrays = int(np.count_nonzero(reading.wanted[core])), len(traces)
    return BlockResult(
        block.index,
        [(one, None if one.is_cut else plan.outline(one)) for one in traces],
        thumbnail(
            reading.values[..., *core], reading.wanted[core], plan.source.colours, block.core, plan.window
        ),
        encoded_part(field.probabilities[within(block.core, block.field)])
        if plan.keeps_probabilities
        else None,
        reading.notes,
    )
