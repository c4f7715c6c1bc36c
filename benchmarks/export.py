"""What quantizing costs in accuracy, and what other runtimes make of the quantized file.

python -m benchmarks.export accuracy CHECKPOINT INT8.onnx DATA   on the test split
python -m benchmarks.export runtimes INT8.onnx                   needs `pip install openvino`
"""

import sys
import timeit
from base64 import b64decode
from dataclasses import replace

import numpy as np
import onnxruntime

import pvlight


def accuracy(checkpoint: str, int8: str, data: str) -> None:
    original, quantized = pvlight.load_model(checkpoint, precision=32), pvlight.load_model(int8)
    borrowed = replace(quantized, records=original.records)
    for name, model in {
        "int8 with float32's record": borrowed,
        "int8": quantized,
        "float32": original,
    }.items():
        audit = pvlight.evaluate(data, model).summary
        print(
            f"{name}: ECE {audit['methods'][audit['method']]['ece']:.3%}, IoU {audit['threshold']['iou']:.4f}"
        )


def runtimes(int8: str) -> None:
    """The seconds of one view on one thread, and the probe's drift as a share of its logits' range."""
    import openvino

    model = pvlight.load_model(int8)
    probe = np.frombuffer(b64decode(model.network.probe["rgb"]), np.uint8).reshape(1, 3, 64, 64) / np.float32(
        255
    )
    calibrated = np.frombuffer(b64decode(model.network.probe["logits"]), "<f4")
    tile = np.random.default_rng(0).random((1, 3, model.tile_size, model.tile_size), np.float32)

    def session(level: onnxruntime.GraphOptimizationLevel):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.graph_optimization_level = 1, level
        own = onnxruntime.InferenceSession(int8, options)
        return lambda images: own.run(None, {"images": images})

    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    for name, run in {
        "ONNX Runtime": session(onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL),
        "ONNX Runtime, with float kernels": session(onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL),
        "OpenVINO": openvino.Core().compile_model(int8, "CPU", settings),
    }.items():
        drift = np.abs(run(probe)[0].ravel() - calibrated).mean() / np.ptp(calibrated)
        seconds = min(timeit.repeat(lambda run=run: run(tile), number=1, repeat=9))
        print(f"{name}: {seconds:.3f} s, drift {drift:.2%}")


if __name__ == "__main__":
    {"accuracy": accuracy, "runtimes": runtimes}[sys.argv[1]](*sys.argv[2:])
