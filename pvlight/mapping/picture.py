"""The imagery of a map's pictures, assembled from thumbnails of its blocks."""

import io
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pvlight.geo.windows import Window, common, shape_of, within
from pvlight.inventory.backdrop import Patch, bounds_of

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
