"""A quick conversion to ONNX, for tests whose subject is what happens around it."""

import warnings
from io import BytesIO

import onnx
import torch


def quickly_traced(module, example, sizes, input_name, output_name, opset):
    """Stands in for `pvlight.exporting.convert.traced`, with torch's earlier and much faster exporter."""
    file, axes = BytesIO(), {input_name: [0, *sizes], output_name: [0, *sizes]}
    names = {"input_names": [input_name], "output_names": [output_name]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, example, file, dynamo=False, dynamic_axes=axes, opset_version=opset, **names
        )
    return onnx.load_from_string(file.getvalue())
