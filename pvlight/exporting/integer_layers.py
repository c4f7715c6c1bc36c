"""Rewriting the layers that ONNX Runtime's integer kernels run slowly. No rule changes the result."""

from itertools import product
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto

from pvlight.checkpoints.card import Architecture
from pvlight.exporting.graphs import Editor, rewritten

# The head computes a block of this side at once. Every U-Net's stride is a multiple of it.
_BLOCK = 4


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
