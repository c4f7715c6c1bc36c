"""From blocks to their outlines and thumbnails. The same code runs in this process and on every worker."""

import io
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pvlight.geo.cog import encoded_part
from pvlight.geo.georeference import Georeference
from pvlight.geo.windows import Shape, Window, common, shape_of, within
from pvlight.inventory.frame import sum_plots
from pvlight.inventory.pictures import Patch, bounds_of
from pvlight.mapping.blocks import Block
from pvlight.mapping.sources import Advance, Field, Notes, Reading, Source
from pvlight.outlines.outliner import Outliner, Piece
from pvlight.outlines.tracing import Span

_MAX_SIDE = 2400


def as_picture(values: NDArray, valid: NDArray[np.bool_]) -> Image.Image:
    """Show colours (3, H, W) as they are, and probabilities (H, W) from grey to blue. Nodata is white."""
    rgb = values if values.ndim == 3 else (values * gain + 50 for gain in (20, 90, 190))
    return Image.fromarray(np.dstack([np.where(valid, band.astype(np.uint8), np.uint8(255)) for band in rgb]))


def _place(part: Window, panel: Window, panels: int) -> Window:
    """Return where ``part`` of the grid lies in the picture of ``panel``. It has at least one pixel."""
    scale = min(1, _MAX_SIDE / math.sqrt(panels) / max(shape_of(panel)))
    spans = []
    for span, length in zip(within(part, panel), shape_of(panel), strict=True):
        size = math.ceil(length * scale)
        start = min(round(span.start * size / length), size - 1)
        spans.append(slice(start, max(start + 1, round(span.stop * size / length))))
    return spans[0], spans[1]


def thumbnails(values: NDArray, valid: NDArray[np.bool_], core: Window, panels: Sequence[Window]) -> bytes:
    """Return the RGB bytes of a block's part in each of the ``panels``, one after another."""
    pixels = b""
    for panel in panels:
        if part := common(core, panel):
            size = shape_of(_place(part, panel, len(panels)))
            # Sampling 2 × 2 values for each pixel of the thumbnail is enough to avoid aliasing.
            rows, columns = (
                slice(span.start, span.stop, max(1, (span.stop - span.start) // length // 2))
                for span, length in zip(within(part, core), size, strict=True)
            )
            picture = as_picture(values[..., rows, columns], valid[rows, columns])
            pixels += picture.resize(size[::-1], Image.Resampling.BOX).tobytes()
    return pixels


def assembled(blocks: Iterable[tuple[Window, bytes]], panels: Sequence[Window]) -> list[Patch]:
    """Assemble the picture of each panel from the blocks' cores and thumbnails. Gaps are white."""
    pictures = [Image.new("RGB", shape_of(_place(one, one, len(panels)))[::-1], "white") for one in panels]
    for core, pixels in blocks:
        stream = io.BytesIO(pixels)
        for panel, picture in zip(panels, pictures, strict=True):
            if part := common(core, panel):
                height, width = shape_of(place := _place(part, panel, len(panels)))
                picture.paste(
                    Image.frombytes("RGB", (width, height), stream.read(3 * width * height)), bounds_of(place)
                )
    return list(zip(map(bounds_of, panels), pictures, strict=True))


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
