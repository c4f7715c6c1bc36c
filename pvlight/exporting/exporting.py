"""From a checkpoint to a calibrated ONNX file."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pvlight.audit.auditing import data_cautions
from pvlight.checkpoints.onnx_file import LOGITS, PROBABILITIES, require_onnx
from pvlight.checkpoints.storage import write_file
from pvlight.data.loading import DataSet, load_splits
from pvlight.data.synthetic import village
from pvlight.data.tiles import check_both_classes, log_resolution
from pvlight.errors import InputError, NotCalibratedError, own_warning_filters, warn_each
from pvlight.exporting.recalibrating import Figures, recalibrated
from pvlight.exporting.result import Export
from pvlight.files import PathLike, check_not_overwritten, check_path, check_writable
from pvlight.inference.model import Model, as_model
from pvlight.inference.onnx_backend import PROBE_SHAPE, OnnxBackend, OnnxNetwork
from pvlight.inference.options import ModelOptions

log = logging.getLogger(__name__)

FILE = "model.onnx"
_MAX_IOU_LOSS = 0.01
# Rounding in float32 moves a logit by about 1e-5 of the largest one, and a wrong graph by far more.
_MAX_ERROR = 1e-3
# The graph is checked on these batches, heights and widths. Neither is the one that it was traced with.
_CHECKED_SHAPES = [(1, 37, 50), (3, 160, 224)]


@own_warning_filters()
def export(
    model: Model | PathLike,
    out: PathLike,
    *,
    int8: bool = False,
    data: PathLike | None = None,
    probabilities: bool = False,
    tile_size: int | None = None,
    method: str | None = None,
    threshold: float | str | None = None,
    trust_checkpoint: bool = False,
    gsd: float | None = None,
    group_pattern: str | None = None,
    mask_suffix: str | None = None,
    positive_values: Sequence[float] | None = None,
    mask_threshold: float | None = None,
) -> Export:
    """Write a model as one ONNX file, with its description and its calibration inside.

    The file serves wherever a checkpoint does, but for training, and maps without torch. It needs the
    extra `onnx`.

    Args:
        model: A `Model`, or the path of a checkpoint or of an earlier export.
        out: The folder for `model.onnx`, which is made if needed.
        int8: Quantize the network, which makes it several times as fast on a CPU. This needs `data`.
        data: A folder of labelled tiles, or a `manifest.jsonl`. The network is quantized on its train
            split, and then calibrated anew on its val split.
        probabilities: Write a file for other programs, such as the QGIS plugin Deepness. It maps one tile
            to calibrated probabilities, without TTA.
        tile_size: With `int8` or `probabilities`, the side of the network's input in pixels.
        method: `temperature`, `platt` or `isotonic`. By default it is the one that the calibration chose.
        threshold: With `probabilities`, the threshold to state in the file. With `int8`, a further
            threshold to fit the arrays for, as in `calibrate`.
        trust_checkpoint: Also open a file that holds pickled objects, which can run code.
        gsd: The metres per pixel of tiles that do not state them.
        group_pattern: As for `calibrate`.
        mask_suffix: As for `calibrate`.
        positive_values: As for `calibrate`.
        mask_threshold: As for `calibrate`.

    Raises:
        InputError: If the network cannot be converted, or its graph does not give torch's logits. Nothing
            is then written.

    Examples:
        >>> import pvlight
        >>> fast = pvlight.export("model.onnx", "fast", int8=True, data="data")
        >>> sorted(fast.summary["val"]["int8"])
        ['ece', 'iou', 'temperature', 'threshold']
        >>> pvlight.vectorize("ortho.tif", fast.path).summary["precision"]
        'int8'
    """
    if int8 != (data is not None):
        raise InputError(
            "--int8 and --data DATA go together: the network is quantized and calibrated on DATA."
        )
    if (tile_size or threshold) and not (int8 or probabilities):
        raise InputError(
            "This file takes any tile size and threshold. Give --tile-size and --threshold to vectorize."
        )
    require_onnx("onnx", "onnxruntime", "onnxscript")
    check_path("The output folder", out)
    check_writable(Path(out))
    source = as_model(
        model, tile_size=tile_size, method=method, threshold=threshold, trust_checkpoint=trust_checkpoint
    )
    if source.file:
        check_not_overwritten(source.file[0], [Path(out, FILE)])
    if int8 and source.is_onnx and source.network.precision == "int8":
        raise InputError("The model is already quantized. To calibrate it anew, use `pvlight calibrate`.")
    if probabilities and not int8 and not (source.record and "none" in source.records):
        raise NotCalibratedError(f"--probabilities needs a calibration. {source.no_records_because or ''}")
    cautions, figures = [], None
    if data is not None:
        pattern = group_pattern or source.card.group_pattern
        labelled = DataSet(Path(data), gsd, pattern, mask_suffix, positive_values, mask_threshold)
        tiles = load_splits(labelled, ["train", "val"])
        for split, own in tiles.items():
            check_both_classes(split, own)
        log_resolution([*tiles["train"], *tiles["val"]], source.gsd)
        cautions += warn_each(data_cautions(source, tiles["val"], labelled))

    # These need the extra, which `require_onnx` has looked for.
    from pvlight.exporting.quantizing import quantized_network
    from pvlight.exporting.standalone import with_probabilities

    network, error = (source.network, None) if source.is_onnx else _converted(source)
    if int8:
        log.info("Quantizing on the train split, and calibrating anew on val.")
        exported, figures = recalibrated(
            source, quantized_network(network, source, tiles["train"]), tiles["val"]
        )
        cautions += warn_each(_quantizing_cautions(figures))
    else:
        chosen = source.options.method
        records = {tta: one.using(chosen) if chosen else one for tta, one in source.records.items()}
        exported = replace(source, network=network, records=records, file=None)
    tta = "none" if probabilities else source.record_tta
    kept = ModelOptions(tta, source.options.tile_size, threshold=source.options.threshold)
    exported = replace(exported, options=kept)
    cautions += warn_each(exported.cautions())
    write_file(Path(out, FILE), with_probabilities(exported) if probabilities else exported.serialize())
    summary: dict[str, Any] = {
        "precision": exported.network.precision,
        "output": PROBABILITIES if probabilities else LOGITS,
        "tta": source.record_tta if figures else tta,
        "tile_size": exported.tile_size,
        "threshold": exported.threshold,
        "largest_error": error,
        "val": figures,
        "warnings": cautions,
    }
    return Export(Path(out, FILE), exported, summary)


def _converted(model: Model) -> tuple[OnnxNetwork, float]:
    """Return the model's network in ONNX, and the largest difference of its logits from torch's."""
    from pvlight.exporting.converting import to_graph

    log.info("Converting the network to ONNX.")
    graph = to_graph(model.network.module, model.card.architecture).SerializeToString()
    original, converted = model.network.start("cpu", "32"), OnnxBackend(graph, "float32", "cpu")
    error, rng = 0.0, np.random.default_rng(0)
    for count, height, width in _CHECKED_SHAPES:
        images: NDArray[Any] = np.stack([village(height, width, rng).rgb for _ in range(count)]) / np.float32(
            255
        )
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
    # A synthetic picture keeps the user's imagery out of the file. This part of it shows a roof with PV.
    roof = village(110, 110, np.random.default_rng(0)).rgb[:, 23:, 23:][:, : PROBE_SHAPE[1], : PROBE_SHAPE[2]]
    return OnnxNetwork.probed(graph, "float32", roof), error


def _quantizing_cautions(figures: Figures) -> list[str]:
    before, after = figures["float32"]["iou"], figures["int8"]["iou"]
    if before - after <= _MAX_IOU_LOSS:
        return []
    return [
        f"Quantizing lowers the IoU on val from {before:.3f} to {after:.3f}. Export without --int8 to keep "
        "the accuracy, or train a network that suits int8, such as model=unet_resnet18."
    ]
