"""The file for other programs, whose graph ends in the calibrated probabilities."""

import json
from dataclasses import replace

import onnx
import torch

from pvlight.checkpoints.onnx_file import LOGITS, PROBABILITIES
from pvlight.exporting.converting import declare, traced
from pvlight.inference.model import Model
from pvlight.inference.tiling import least_overlap


def with_probabilities(model: Model) -> bytes:
    """Return the file for an ONNX ``model`` without TTA, with the metadata of the QGIS plugin Deepness."""
    assert model.record
    size, example = model.tile_size, torch.zeros(2, 1, model.tile_size, model.tile_size)
    head = traced(model.record.wrap(torch.nn.Identity()), example, {}, "raw", PROBABILITIES)
    head = onnx.compose.add_prefix(head, "calibration/", rename_outputs=False)
    network = onnx.load_from_string(model.network.graph)
    head.ir_version = network.ir_version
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
