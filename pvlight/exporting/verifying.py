"""Checking a converted graph against torch, and giving it the probe that checks other machines."""

import numpy as np
from numpy.typing import NDArray

from pvlight.data.synthetic import GSD, village
from pvlight.errors import InputError
from pvlight.inference.backend import Backend
from pvlight.inference.onnx_backend import PROBE_SHAPE, OnnxBackend, OnnxNetwork

# Rounding in float32 moves a logit by about 1e-5 of the largest one, and a wrong graph by far more.
_MAX_ERROR = 1e-3
# The graph is checked on these batches, heights and widths. Neither is the one that it was traced with.
_CHECKED_SHAPES = [(1, 37, 50), (3, 160, 224)]


def verified(graph: bytes, original: Backend) -> tuple[OnnxNetwork, float]:
    """Return the graph as a network, and the largest difference of its logits from the ``original``'s."""
    converted, error, rng = OnnxBackend(graph, "float32", "cpu"), 0.0, np.random.default_rng(0)
    for count, height, width in _CHECKED_SHAPES:
        images = converted.upload(np.stack([village(height, width, rng).rgb for _ in range(count)]) / 255)
        expected = original.download(original(original.upload(images)))
        try:
            difference = float(np.abs(converted(images) - expected).max())
        except Exception:  # The runtime's errors have no base class of their own.
            difference = np.inf
        if not difference <= _MAX_ERROR * max(1, np.abs(expected).max()):
            raise InputError(
                f"In ONNX this network does not give torch's logits: for {width} × {height} px they differ "
                f"by {difference:.2g}. Nothing was written. Use its checkpoint."
            )
        error = max(error, difference)
    return OnnxNetwork.probed(graph, "float32", _probe_picture()), error


def _probe_picture() -> NDArray[np.uint8]:
    """Return a synthetic roof with an array at its centre. It keeps the user's imagery out of the file."""
    drawn, side = village(330, 330, np.random.default_rng(0)), PROBE_SHAPE[1]
    x, y = (int(one / GSD) for one in max(drawn.arrays, key=lambda array: array.area).centroid.coords[0])
    padded = np.pad(drawn.rgb, [(0, 0), (side // 2,) * 2, (side // 2,) * 2], "reflect")
    return padded[:, y : y + side, x : x + side]
