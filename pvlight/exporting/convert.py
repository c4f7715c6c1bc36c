"""Converting a segmenter to an ONNX graph for any batch and size, and checking that graph against torch."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper
from segmentation_models_pytorch.decoders.pspnet.decoder import PSPBlock
from torch import Tensor, nn
from torch.export import Dim
from torch.nn.functional import interpolate

from pvlight.checkpoints.card import Architecture
from pvlight.checkpoints.onnx_file import INPUT, LOGITS, PROBABILITIES
from pvlight.data.synthetic import GSD, village
from pvlight.errors import InputError
from pvlight.exporting.graph import Editor, quiet_libraries, rewritten
from pvlight.inference.blender import least_overlap
from pvlight.inference.model import Model
from pvlight.inference.network import Backend
from pvlight.inference.onnx_backend import PROBE_SHAPE, OnnxBackend, OnnxNetwork
from pvlight.models.segmenter import Segmenter, folded

# Old runtimes read operator set 18. Set 20 has GELU as one operator, which speeds ConvNeXt up by a tenth.
_OPSET, _OPSET_WITH_GELU = 18, 20
# This version of the file format came with set 18. ONNX Runtime reads both from 1.14 on.
_OLD_IR_VERSION = 8
_MAX_WEIGHT_BYTES = 1_900_000_000  # One protobuf message, and so one file, holds at most 2 GiB.
# Rounding in float32 moves a logit by about 1e-5 of the largest one, and a wrong graph by far more.
_MAX_ERROR = 1e-3
# The graph is checked on these batches, heights and widths. Neither is the one that it was traced with.
_CHECKED_SHAPES = [(1, 37, 50), (3, 160, 224)]


def to_graph(segmenter: Segmenter, architecture: Architecture) -> ModelProto:
    """Return the graph that computes what ``segmenter`` does."""
    if sum(tensor.nbytes for tensor in segmenter.state_dict().values()) > _MAX_WEIGHT_BYTES:
        raise InputError("The network has over 1.9 GB of weights, the limit of one ONNX file.")
    network, stride = cast(Segmenter, folded(segmenter)).network, segmenter.stride
    _replace_adaptive_pooling(network)
    # The exporter follows the sizes only if they are whole strides. `_framed` pads the input to those.
    fewest = max(2, segmenter.smallest_input // stride)
    sizes = {2: stride * Dim("rows", min=fewest), 3: stride * Dim("columns", min=fewest)}
    example = torch.zeros(2, 3, stride * (fewest + 4), stride * (fewest + 5))
    has_gelu = any(type(layer).__name__ == "GELU" for layer in network.modules())  # torch's or timm's
    opset = _OPSET_WITH_GELU if has_gelu else _OPSET
    graph = traced(network, example, sizes, "network_input", "network_output", opset)
    if architecture.name == "unet":
        graph = rewritten(graph, _upsample_by_factor)
    return _framed(graph, segmenter, architecture)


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


def with_probabilities(model: Model) -> bytes:
    """Return the file for an ONNX ``model`` without TTA, with the metadata of the QGIS plugin Deepness."""
    assert model.record
    size, example = model.tile_size, torch.zeros(2, 1, model.tile_size, model.tile_size)
    network = _for_old_runtimes(onnx.load_from_string(model.network.graph))
    head = traced(model.record.wrap(torch.nn.Identity()), example, {}, "raw", PROBABILITIES, _OPSET)
    head = _for_old_runtimes(onnx.compose.add_prefix(head, "calibration/", rename_outputs=False))
    graph = onnx.compose.merge_models(network, head, [(LOGITS, "calibration/raw")])
    # The calibration holds for one tile size, and Deepness refuses an input whose size is open.
    declare(graph, PROBABILITIES, size, size)
    settings = {
        "model_type": "Segmentor",
        "class_names": {0: "background", 1: "PV"},
        "tile_size": size,  # Deepness reads this name, though its manual says tiles_size.
        "tiles_overlap": round(100 * least_overlap(size) / size),
        "seg_thresh": model.threshold,
        "seg_small_segment": 0,
    }
    if model.gsd:
        settings["resolution"] = round(100 * model.gsd, 4)  # In centimetres per pixel.
    file = model.network.file(model.card, [model.record], "none")
    file = replace(file, graph=graph.SerializeToString(), output=PROBABILITIES)
    return file.serialize({key: json.dumps(value) for key, value in settings.items()})


def _for_old_runtimes(model: ModelProto) -> ModelProto:
    """Return the graph in operator set 18. The exporter writes no later operator but GELU."""
    model = rewritten(model, _gelu_written_out)
    # The quantizer names further sets, which no node uses and whose versions an old runtime refuses.
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", _OPSET))
    model.ir_version = _OLD_IR_VERSION
    return model


def _gelu_written_out(editor: Editor, node: NodeProto, attributes: dict[str, Any]) -> bool:
    if node.op_type != "Gelu":
        return False
    add, (x,) = editor.add, node.input
    if attributes.get("approximate") == b"tanh":
        cubic = add("Add", x, add("Mul", add("Pow", x, np.float32(3)), np.float32(0.044715)))
        sigmoidal = add("Tanh", add("Mul", cubic, np.float32(np.sqrt(2 / np.pi))))
    else:
        sigmoidal = add("Erf", add("Div", x, np.float32(np.sqrt(2))))
    add("Mul", add("Mul", x, add("Add", sigmoidal, np.float32(1))), np.float32(0.5), output=node.output[0])
    return True


def traced(
    module: nn.Module,
    example: Tensor,
    sizes: Mapping[int, Any],
    input_name: str,
    output_name: str,
    opset: int,
) -> ModelProto:
    """Export ``module`` for any batch, and for the other dynamic ``sizes`` of its input."""
    try:
        with quiet_libraries():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[input_name],
                output_names=[output_name],
                dynamic_shapes=({0: Dim("batch"), **sizes},),
                opset_version=opset,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:200]
        raise InputError(
            f"torch cannot convert this network to ONNX ({cause}). Use its checkpoint."
        ) from error
    model = cast(torch.onnx.ONNXProgram, program).model_proto
    # The exporter notes stack traces, which hold the paths of the user's machine.
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    graph.ClearField("value_info")
    return model


def _replace_adaptive_pooling(network: nn.Module) -> None:
    for name, module in list(network.named_modules()):
        if isinstance(module, PSPBlock):
            network.set_submodule(name, _PyramidLevel(module.pool))
        elif (
            isinstance(module, nn.AdaptiveAvgPool2d)
            and (bins := np.ravel(vars(module)["output_size"])[0]) > 1
        ):
            network.set_submodule(name, _AveragePool(int(bins)))


class _PyramidLevel(nn.Module):
    """Stands in for PSPNet's block, which goes around its own pooling layer during an export."""

    def __init__(self, pool: nn.Module) -> None:
        super().__init__()
        self.pool = pool

    def forward(self, features: Tensor) -> Tensor:
        return interpolate(self.pool(features), features.shape[2:], mode="bilinear", align_corners=True)


class _AveragePool(nn.Module):
    """Adaptive average pooling as two matrix products. The exporter's own holds for one input size only."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins

    def forward(self, features: Tensor) -> Tensor:
        return self._weights(features.shape[-2]) @ features @ self._weights(features.shape[-1]).T

    def _weights(self, length: int) -> Tensor:
        """Return each pixel's weight in each bin. A bin holds every pixel that it overlaps."""
        pixels, bins = torch.arange(length), torch.arange(self.bins)[:, None]
        overlaps = ((pixels + 1) * self.bins > bins * length) & (pixels * self.bins < (bins + 1) * length)
        return overlaps.float() / overlaps.float().sum(dim=1, keepdim=True)


def _upsample_by_factor(editor: Editor, node: NodeProto, attributes: dict[str, Any]) -> bool:
    """State a U-Net's upsampling as the factor 2. With a target size, the runtime changes its layout."""
    if not (node.op_type == "Resize" and attributes["mode"] == b"nearest" and len(node.input) == 4):
        return False
    factors = np.array([1, 1, 2, 2], np.float32)
    editor.add("Resize", node.input[0], "", factors, output=node.output[0], **attributes)
    return True


def _framed(graph: ModelProto, segmenter: Segmenter, architecture: Architecture) -> ModelProto:
    """Put the steps of ``Segmenter.forward`` around the network: normalizing, padding and cropping."""
    editor, axes = Editor(graph, "frame"), [2, 3]
    add = editor.add
    size = add("Shape", INPUT, start=2)
    to_stride = add("Mod", add("Neg", size), segmenter.stride)
    padding = add("Concat", [0, 0], add("Max", to_stride, add("Sub", segmenter.smallest_input, size)), axis=0)
    normalized = add("Div", add("Sub", INPUT, segmenter.mean.numpy()), segmenter.std.numpy())
    add("Pad", normalized, padding, "", axes, mode="edge", output=graph.graph.input[0].name)
    for node in graph.graph.node:
        editor.keep(node)
    logits = graph.graph.output[0].name
    if architecture.classes == 2:
        logits = add("Sub", add("Gather", logits, [1], axis=1), add("Gather", logits, [0], axis=1))
    add("Slice", logits, [0, 0], size, axes, output=LOGITS)
    declare(editor.model, LOGITS, "height", "width")
    return editor.model


def declare(model: ModelProto, output: str, height: int | str, width: int | str) -> None:
    """Name the graph's one input and one output, and state their shapes."""
    for end, name, channels in ((model.graph.input[0], INPUT, 3), (model.graph.output[0], output, 1)):
        end.CopyFrom(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", channels, height, width])
        )


def _probe_picture() -> NDArray[np.uint8]:
    """Return a synthetic roof with an array at its centre. It keeps the user's imagery out of the file."""
    drawn, side = village(330, 330, np.random.default_rng(0)), PROBE_SHAPE[1]
    x, y = (int(one / GSD) for one in max(drawn.arrays, key=lambda array: array.area).centroid.coords[0])
    padded = np.pad(drawn.rgb, [(0, 0), (side // 2,) * 2, (side // 2,) * 2], "reflect")
    return padded[:, y : y + side, x : x + side]
