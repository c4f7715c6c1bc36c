"""Static quantization of a graph to int8, with the ranges that it meets on training tiles.

The layers that ONNX Runtime's integer kernels run slowly are rewritten first. No rule changes the result.
"""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from pvlight.checkpoints.card import Architecture
from pvlight.checkpoints.onnx_file import INPUT
from pvlight.data.dataset import Tile
from pvlight.exporting.graph import Editor, quiet_libraries, rewritten
from pvlight.inference.model import Model
from pvlight.inference.onnx_backend import OnnxBackend, OnnxNetwork

# The head computes a block of this side at once. Every U-Net's stride is a multiple of it.
_BLOCK = 4
# The ranges come from crops of about this many pixels in all, which are 32 tiles of 640 px.
_PIXELS, _FEWEST_CROPS = 13_000_000, 8
# In the reduced range, a weight has this many steps on each side of 0.
_STEPS = 64
# These are the convolutions and what lies between two of them. Every other layer stays in float32.
_OPERATORS = [
    *("Conv", "Relu", "Clip", "Add", "Concat", "MaxPool"),
    *("Transpose", "Unsqueeze", "Tile", "Reshape", "Squeeze"),
]


def quantized_network(network: OnnxNetwork, model: Model, tiles: Sequence[Tile]) -> OnnxNetwork:
    """Quantize ``network``, the float32 graph of ``model``."""
    graph = onnx.load_from_string(network.graph)
    architecture = model.card.architecture
    if architecture.classes == 2:
        _subtract_in_the_head(graph)
    weights = {node.input[1] for node in graph.graph.node if node.op_type == "Conv"}
    for tensor in graph.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(numpy_helper.from_array(_rounded(numpy_helper.to_array(tensor)), tensor.name))
    graph = for_integer_kernels(graph, architecture)
    crops = list(_crops(tiles, model.gsd, model.tile_size))
    convolutions = [node for node in graph.graph.node if node.op_type == "Conv"]
    colours = np.float32(([[0], [1]] - np.array(architecture.mean)) / architecture.std)
    logits = np.array([(one.min(), one.max()) for one in map(network.start("cpu", "32"), _batches(crops))])
    whole_ranges = {
        name: [{"rmin": values.min(), "rmax": values.max()}]
        for name, values in ((convolutions[0].input[0], colours), (convolutions[-1].output[0], logits))
    }
    with tempfile.TemporaryDirectory(prefix="pvlight-") as folder, quiet_libraries():
        source, result = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, source)
        quantize_static(
            source,
            result,
            _Reader(_batches(crops)),
            op_types_to_quantize=_OPERATORS,
            per_channel=True,
            # With weights of 8 bits, the sums would saturate on x86 CPUs without VNNI, and only there.
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            extra_options={
                # A layer's range is the mean of its extremes in each crop. One odd crop can drive values
                # to ten times that, and steps that reached so far would be too coarse for all other imagery.
                "CalibMovingAverage": True,
                # Black and white, and the surest logits, are never clipped.
                "TensorQuantOverrides": whole_ranges,
            },
        )
        unprobed = OnnxNetwork(result.read_bytes(), "int8", network.probe)
    return unprobed.calibrated_on(OnnxBackend(unprobed.graph, "int8", "cpu"))


def _subtract_in_the_head(graph: ModelProto) -> None:
    """Make the head's two channels 0 and their difference, the logit, which is all that the graph uses.

    They share one range of values, and what they have in common may be far larger than the logit.
    """
    *_, head = (node for node in graph.graph.node if node.op_type == "Conv")
    for tensor in graph.graph.initializer:
        if tensor.name in head.input[1:]:
            values = numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array(values - values[0], tensor.name))


def _rounded(weight: NDArray[np.float32]) -> NDArray[np.float32]:
    """Round a convolution's weights to the quantizer's steps, so that each kernel keeps its sum.

    Neighbouring pixels have similar values, so an error in a kernel's sum does far more harm than errors that
    cancel. The weights that are nearest to their next step are rounded up, as many as the sum needs.
    """
    step = np.abs(weight).max(axis=tuple(range(1, weight.ndim)), keepdims=True).clip(min=1e-30) / _STEPS
    whole, fraction = np.divmod((weight / step).reshape(*weight.shape[:2], -1), 1)
    is_up = (-fraction).argsort().argsort() < fraction.sum(axis=-1, keepdims=True).round()
    return (whole + is_up).reshape(weight.shape) * step


def _crops(tiles: Sequence[Tile], gsd: float | None, size: int) -> Iterator[NDArray[np.uint8]]:
    """Yield crops of tiles from all over the split. Half are of PV, or its values would be out of range."""
    labelled = [tile for tile in tiles if tile.pixels]
    half = min(max(_FEWEST_CROPS, _PIXELS // size**2) // 2, len(labelled))
    for kind in ([tile for tile in labelled if tile.positive_pixels], labelled):
        for number in np.linspace(0, len(kind) - 1, half).astype(int):
            rgb, target = kind[number].read(gsd)
            wanted = np.argwhere(target == 1)
            centre = wanted[len(wanted) // 2] if len(wanted) else np.array(target.shape) // 2
            top, left = np.minimum(centre - size // 2, np.subtract(target.shape, size)).clip(min=0)
            yield rgb[:, top : top + size, left : left + size]


def _batches(crops: Sequence[NDArray[np.uint8]]) -> Iterator[NDArray[np.float32]]:
    return (np.divide(crop[None], 255, dtype=np.float32) for crop in crops)


class _Reader(CalibrationDataReader):
    def __init__(self, batches: Iterator[NDArray[np.float32]]) -> None:
        self._inputs = ({INPUT: batch} for batch in batches)

    def get_next(self) -> dict[str, NDArray] | None:
        return next(self._inputs, None)


def for_integer_kernels(graph: ModelProto, architecture: Architecture) -> ModelProto:
    graph = rewritten(rewritten(graph, _stem_on_blocks), _upsample_by_copying)
    return rewritten(graph, _head_on_blocks) if architecture.name.startswith("unet") else graph


def _stem_on_blocks(editor: Editor, node: NodeProto, attributes: dict[str, Any]) -> bool:
    """Run the first convolution on blocks of 2 × 2 pixels. The fast kernel needs channels in fours."""
    if node.op_type != "Conv" or (weight := editor.constant(node.input[1])) is None:
        return False
    outputs, inputs, side, _ = weight.shape
    margin = side // 2
    usual = {"group": 1, "strides": [2, 2], "dilations": [1, 1], "pads": [margin] * 4}
    if weight.shape[1:] != (3, 2 * margin + 1, side) or any(
        attributes.get(key) != usual[key] for key in usual
    ):
        return False
    # One more row and column of zeros make the kernel start and end on the edge of a block.
    zeros = (margin % 2, 1 - margin % 2)
    blocks = np.pad(weight, [(0, 0), (0, 0), zeros, zeros]).reshape(
        outputs, inputs, margin + 1, 2, margin + 1, 2
    )
    blocks = blocks.transpose(0, 3, 5, 1, 2, 4).reshape(outputs, 4 * inputs, margin + 1, margin + 1)
    before, after = (margin + 1) // 2, margin // 2
    pixels = editor.add("SpaceToDepth", node.input[0], blocksize=2)
    editor.add(
        "Conv", pixels, blocks, *node.input[2:], output=node.output[0], pads=[before] * 2 + [after] * 2
    )
    return True


def _upsample_by_copying(editor: Editor, node: NodeProto, attributes: dict[str, Any]) -> bool:
    """Double the size by copying whole pixels and rows. The integer Resize copies one value at a time."""
    if node.op_type != "Resize" or attributes["mode"] != b"nearest":
        return False
    if (factors := editor.constant(node.input[2])) is None or factors.tolist() != [1, 1, 2, 2]:
        return False
    # The integer kernels keep the channels last, so the runtime cancels both transpositions.
    pixels = editor.add("Unsqueeze", editor.add("Transpose", node.input[0], perm=[0, 2, 3, 1]), [3])
    # In a shape, 0 keeps an axis as it is.
    rows = editor.add("Reshape", editor.add("Tile", pixels, [1, 1, 1, 2, 1]), [0, 0, 1, -1, 0])
    doubled = editor.add("Reshape", editor.add("Tile", rows, [1, 1, 2, 1, 1]), [0, -1, 1, 0, 0])
    editor.add("Transpose", editor.add("Squeeze", doubled, [2]), output=node.output[0], perm=[0, 3, 1, 2])
    return True


def _head_on_blocks(editor: Editor, node: NodeProto, attributes: dict[str, Any]) -> bool:
    """Give the head one channel for each pixel of a block. A kernel takes as long for 1 channel as for 16."""
    if node.op_type != "Conv" or node.output[0] != "network_output":
        return False
    # The exporter drops a bias that is all zeros.
    weight, *bias = (np.asarray(editor.constant(name)) for name in node.input[1:])
    shifted = [
        np.pad(weight, [(0, 0), (0, 0), (row, _BLOCK - 1 - row), (column, _BLOCK - 1 - column)])
        for row, column in product(range(_BLOCK), repeat=2)
    ]
    weight, bias = np.concatenate(shifted), [np.tile(one, _BLOCK**2) for one in bias]
    blocks = editor.add("Conv", node.input[0], weight, *bias, strides=[_BLOCK] * 2, pads=attributes["pads"])
    editor.add("DepthToSpace", blocks, output=node.output[0], blocksize=_BLOCK)
    return True
