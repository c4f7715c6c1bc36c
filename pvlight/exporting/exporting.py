"""From a checkpoint to a calibrated ONNX file."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pvlight.audit.auditing import data_cautions
from pvlight.calibration.scaling import METHODS
from pvlight.checkpoints.onnx_file import LOGITS, PROBABILITIES, require_onnx
from pvlight.checkpoints.storage import is_onnx, is_url, write_file
from pvlight.data.loading import DataSet, load_splits
from pvlight.data.tiles import Tile, check_both_classes, log_resolution
from pvlight.errors import InputError, NotCalibratedError, check_choice, own_warning_filters, warn_each
from pvlight.exporting.recalibrating import Figures, recalibrated
from pvlight.exporting.result import Export
from pvlight.exporting.verifying import verified
from pvlight.files import PathLike, check_not_overwritten, check_path, check_writable
from pvlight.inference.model import Model, as_model
from pvlight.inference.onnx_backend import OnnxNetwork
from pvlight.inference.options import ModelOptions

log = logging.getLogger(__name__)

FILE = "model.onnx"
_MAX_IOU_LOSS = 0.01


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
    if data is None and any(
        one is not None for one in (gsd, group_pattern, mask_suffix, positive_values, mask_threshold)
    ):
        raise InputError("--gsd and the masks' settings describe the tiles of --data. Leave them out.")
    require_onnx("onnx", "onnxruntime", "onnxscript")
    check_path("The output folder", out)
    if is_url(out) or is_onnx(out):
        raise InputError(f"OUT is the local folder that gets {FILE}, so it cannot be {out}.")
    check_writable(Path(out))
    source = as_model(
        model,
        tile_size=tile_size,
        method=None if int8 else method,
        threshold=threshold,
        trust_checkpoint=trust_checkpoint,
    )
    if method is not None:
        check_choice("--method", method, METHODS)
    if source.file:
        check_not_overwritten(source.file[0], [Path(out, FILE)])
    if int8 and source.is_onnx and source.network.precision == "int8":
        raise InputError("The model is already quantized. To calibrate it anew, use `pvlight calibrate`.")
    if probabilities and not int8 and not (source.record and "none" in source.records):
        reason = source.no_records_because or "Leave out calibrate=False."
        raise NotCalibratedError(f"--probabilities needs a calibration. {reason}")

    if data is None:
        (exported, error), figures, cautions = _in_onnx(source), None, []
    else:
        pattern = group_pattern or source.card.group_pattern
        labelled = DataSet(Path(data), gsd, pattern, mask_suffix, positive_values, mask_threshold)
        train, val = _load_tiles(labelled, source.gsd)
        cautions = warn_each(data_cautions(source, val, labelled))
        exported, error = _in_onnx(source)
        exported, figures = _quantized(source, exported.network, train, val, method or source.options.method)
        cautions += warn_each(_quantizing_cautions(figures))
    exported = _write(exported, source, Path(out, FILE), probabilities)
    cautions += warn_each(_file_cautions(exported, source))
    summary: dict[str, Any] = {
        "precision": exported.network.precision,
        "output": PROBABILITIES if probabilities else LOGITS,
        "tta": source.record_tta if figures else exported.tta,
        "tile_size": exported.tile_size,
        "threshold": exported.threshold,
        "largest_error": error,
        "val": figures,
        "warnings": cautions,
    }
    return Export(Path(out, FILE), exported, summary)


def _load_tiles(data: DataSet, gsd: float | None) -> tuple[list[Tile], list[Tile]]:
    splits = load_splits(data, ["train", "val"])
    for split, tiles in splits.items():
        check_both_classes(split, tiles)
    log_resolution([*splits["train"], *splits["val"]], gsd)
    return splits["train"], splits["val"]


# Each of the next three imports a module that needs the extra, once `require_onnx` has found that.
def _in_onnx(source: Model) -> tuple[Model, float | None]:
    """Return the model with its network in ONNX, and the largest difference of its logits from torch's."""
    from pvlight.exporting.converting import to_graph

    network, error, method = source.network, None, source.options.method
    if not source.is_onnx:
        log.info("Converting the network to ONNX.")
        graph = to_graph(network.module, source.card.architecture).SerializeToString()
        network, error = verified(graph, network.start("cpu", "32"))
    records = {tta: one.using(method) if method else one for tta, one in source.records.items()}
    return replace(source, network=network, records=records, file=None), error


def _quantized(
    source: Model, network: OnnxNetwork, train: list[Tile], val: list[Tile], method: str | None
) -> tuple[Model, Figures]:
    from pvlight.exporting.quantizing import quantized_network

    log.info("Quantizing on the train split, and calibrating anew on val.")
    return recalibrated(source, quantized_network(network, source, train), val, method)


def _write(model: Model, source: Model, path: Path, probabilities: bool) -> Model:
    """Write the file, and return the model as the file describes it."""
    from pvlight.exporting.standalone import with_probabilities

    if not probabilities:
        replace(model, options=ModelOptions(source.record_tta)).save(path)
        return as_model(path)
    model = replace(
        model, options=ModelOptions("none", source.options.tile_size, None, source.options.threshold)
    )
    write_file(path, with_probabilities(model))
    return model


def _file_cautions(exported: Model, source: Model) -> Iterator[str]:
    yield from exported.cautions()
    if drift := exported.predictor.backend.drift:
        yield drift
    if source.options.threshold != exported.options.threshold or source.tile_size != exported.tile_size:
        yield (
            f"The file's own threshold is {exported.threshold:g}, in tiles of {exported.tile_size} px. "
            "To map with others, give --threshold and --tile-size to vectorize as well."
        )


def _quantizing_cautions(figures: Figures) -> list[str]:
    before, after = figures["float32"]["iou"], figures["int8"]["iou"]
    if before - after <= _MAX_IOU_LOSS:
        return []
    return [
        f"Quantizing lowers the IoU on val from {before:.3f} to {after:.3f}. Export without --int8 to keep "
        "the accuracy, or train a network that suits int8, such as model=unet_resnet18."
    ]
