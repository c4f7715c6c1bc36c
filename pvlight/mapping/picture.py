"""The overlay's background picture, assembled from a thumbnail of each block."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pvlight.geo.windows import Window, shape_of, within

_MAX_SIDE = 2400


def _place(core: Window, window: Window) -> Window:
    """Return a block's window in the picture, which is at least one pixel in size."""
    scale = min(1, _MAX_SIDE / max(shape_of(window)))
    spans = []
    for span, length in zip(within(core, window), shape_of(window), strict=True):
        size = math.ceil(length * scale)
        start = min(round(span.start * size / length), size - 1)
        spans.append(slice(start, max(start + 1, round(span.stop * size / length))))
    return spans[0], spans[1]


def thumbnail(values: NDArray, valid: NDArray[np.bool_], core: Window, window: Window) -> bytes:
    """Return the block's thumbnail as RGBA bytes, from colours (3, H, W) or probabilities (H, W)."""
    height, width = shape_of(_place(core, window))
    # Sampling 2 × 2 values for each thumbnail pixel is enough to avoid aliasing.
    sampled = np.s_[..., :: max(1, len(valid) // height // 2), :: max(1, valid.shape[1] // width // 2)]
    # Probabilities run from dark grey for 0 to blue for 1.
    rgb = values[sampled] if values.ndim == 3 else np.multiply.outer((20, 90, 190), values[sampled]) + 50
    rgba = np.dstack([*rgb.astype(np.uint8), valid[sampled] * np.uint8(255)])
    return Image.fromarray(rgba).resize((width, height), Image.Resampling.BOX).tobytes()


def assembled(thumbnails: Iterable[tuple[Window, bytes]], window: Window) -> NDArray[np.uint8]:
    """Assemble the RGBA picture (H, W, 4) from each block's core and thumbnail. Gaps are transparent."""
    picture = np.zeros((*shape_of(_place(window, window)), 4), dtype=np.uint8)
    for core, pixels in thumbnails:
        place = _place(core, window)
        picture[place] = np.frombuffer(pixels, np.uint8).reshape(*shape_of(place), 4)
    return picture
