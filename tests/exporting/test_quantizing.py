"""The ranges that quantizing gives the layers."""

from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest

from pvlight.exporting.quantize import quantized_network
from pvlight.inference.onnx_backend import OnnxNetwork

# The logit is the green value. A second hidden channel, which it does not use, is huge on red pixels.
GRAPH = """
<ir_version: 10, opset_import: ["": 18]>
network (float[N, 3, H, W] images) => (float[N, 1, H, W] logits)
<float[2, 3, 1, 1] first = {0, 1, 0, 100, 0, 0}, float[1, 2, 1, 1] last = {1, 0}>
{
    sums = Conv(images, first)
    hidden = Relu(sums)
    logits = Conv(hidden, last)
}
"""


def test_an_odd_crop_does_not_coarsen_the_steps_and_colours_and_logits_keep_their_range():
    pictures = np.zeros((40, 3, 64, 64), np.uint8)
    pictures[:, 1] = 2 * np.arange(64)
    pictures[0, 1] *= 2
    pictures[1, 0, 0, 0] = 255
    tiles = [
        SimpleNamespace(pixels=1, positive_pixels=1, read=lambda gsd, rgb=rgb: (rgb, np.ones((64, 64))))
        for rgb in pictures
    ]
    network = OnnxNetwork.probed(onnx.parser.parse_model(GRAPH).SerializeToString(), "float32", pictures[0])
    card = SimpleNamespace(architecture=SimpleNamespace(name="fpn", classes=1, mean=[0, 0, 0], std=[1, 1, 1]))
    model = SimpleNamespace(card=card, gsd=None, tile_size=64)
    backend = quantized_network(network, model, tiles).start("cpu", "auto")
    images = pictures[:1] / np.float32(255)
    assert backend(images) == pytest.approx(images[:, 1], abs=0.02)
