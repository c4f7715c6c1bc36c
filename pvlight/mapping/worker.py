"""From blocks to their outlines and thumbnails. The same code runs in this process and on every worker."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import zip_longest
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from pvlight.geo.cog import encoded_part
from pvlight.geo.georeference import Georeference
from pvlight.geo.pixels import is_blank
from pvlight.geo.raster import touched_squares
from pvlight.geo.windows import Shape, Window, within
from pvlight.inventory.backdrop import cluster_windows, thumbnails
from pvlight.inventory.frame import sum_plots
from pvlight.mapping.blocks import Block, Extent
from pvlight.mapping.sources import Field, Notes, Reading, Source
from pvlight.outlines.outliner import Outliner, Piece
from pvlight.outlines.tracing import Span

Advance = Callable[[float], object]
"""A callback that is given the km² that were done since its last call."""

# Ground is accounted for in squares of this side. It closes the specks of nodata in shadows and highlights.
_SQUARE_M = 1.0


@dataclass(frozen=True)
class Plan:
    """What all blocks share.

    Attributes:
        native_shape: The shape of the mosaic before it is resampled to ``grid``.
        window: The part of ``grid`` that is mapped.
        panels: The parts of ``grid`` that are drawn.
    """

    source: Source
    outliner: Outliner
    keeps_probabilities: bool
    native_shape: Shape
    grid: Georeference
    window: Window
    panels: list[Window]

    @classmethod
    def of(cls, extent: Extent, source: Source, outliner: Outliner, keeps_probabilities: bool) -> Self:
        clusters = cluster_windows(shapely.get_parts(extent.footprint), extent.grid.pixel_m2**0.5)
        panels = clusters if len(clusters) > 1 else [extent.window]
        native_shape = extent.mosaic.georeference.shape
        return cls(source, outliner, keeps_probabilities, native_shape, extent.grid, extent.window, panels)

    def identity(self) -> str:
        """Describe all that a block's result depends on, besides the block's own place and sheets."""
        place = self.grid.to_dict(), self.native_shape, self.window, self.panels
        settings = self.source.settings, self.outliner, self.keeps_probabilities
        return repr((version("pvlight"), place, settings))


class Seen(NamedTuple):
    """The ground on which a block has ``valid`` pixels, and on which they are not all blank."""

    valid: Geometry
    shown: Geometry


@dataclass(frozen=True)
class BlockResult:
    index: tuple[int, int]
    traces: list[Piece]
    picture: bytes
    plot_sums: NDArray[Any]
    seen: Seen
    probabilities: bytes | None
    notes: Notes


def map_blocks(plan: Plan, blocks: Sequence[Block], advance: Advance | None = None) -> Iterator[BlockResult]:
    """Map the blocks. While the network runs on one, the next is read and the previous one is traced."""
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as tracer:
        ahead = reader.submit(plan.source.read, blocks[0])
        behind: list[Future[BlockResult]] = []
        infer = plan.source.start(blocks)
        for block, following in zip_longest(blocks, blocks[1:]):
            reading = ahead.result()
            if following:
                ahead = reader.submit(plan.source.read, following)
            field = infer(block, reading, partial(_report_progress, advance, block))
            behind.append(tracer.submit(_trace, plan, block, reading, field))
            if len(behind) > 1:
                yield behind.pop(0).result()
        del ahead, reading, field  # Saving the last result can then use their memory.
        yield behind.pop().result()


def _report_progress(advance: Advance | None, block: Block, share: float) -> None:
    if advance:
        advance(share * block.km2)


def _trace(plan: Plan, block: Block, reading: Reading, field: Field) -> BlockResult:
    down, across = (
        Span(own.start, own.start < core.start, own.stop < whole.stop)
        for own, core, whole in zip(block.field, block.core, plan.window, strict=True)
    )
    traces = plan.outliner.pieces(field.probabilities, field.logits, down, across)
    core = within(block.core, block.context)
    values, wanted = reading.values[..., *core], reading.wanted[core]
    probabilities = field.probabilities[within(block.core, block.field)]
    valid, is_pv = reading.valid[core], probabilities > plan.outliner.threshold
    is_plain = valid & ~is_pv
    if values.ndim == 3:
        is_plain &= ~is_blank(values)
    side = max(1, round(_SQUARE_M / plan.grid.pixel_m2**0.5))
    notes = replace(
        field.notes,
        checksum=reading.checksum(),
        plain_pixels=int(np.count_nonzero(is_plain)),
        pv_pixels=int(np.count_nonzero(is_pv)),
        arrays=len(traces),
    )
    return BlockResult(
        index=block.index,
        traces=traces,
        picture=thumbnails(values, wanted, block.core, plan.panels),
        plot_sums=sum_plots(probabilities, plan.outliner.threshold, block.core, plan.grid),
        seen=Seen(*(touched_squares(one, block.core, side) for one in (valid, is_plain | is_pv))),
        probabilities=encoded_part(probabilities) if plan.keeps_probabilities else None,
        notes=notes,
    )
