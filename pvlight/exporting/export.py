"""From a checkpoint to a verified and calibrated ONNX file."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pvlight.audit.audit import data_cautions, fit_to_tiles
from pvlight.audit.predictions import predict_tiles
from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scaling import METHODS
from pvlight.calibration.scores import points, score
from pvlight.calibration.tallies import fit_record
from pvlight.checkpoints.card import weights_path
from pvlight.checkpoints.onnx_file import LOGITS, PROBABILITIES
from pvlight.data.dataset import DataSet, Tile, check_both_classes, load_splits, log_resolution
from pvlight.errors import (
    InputError,
    NotCalibratedError,
    check_choice,
    issued_warnings,
    library_call,
    warn_each,
)
from pvlight.exporting.convert import to_graph, verified, with_probabilities
from pvlight.exporting.quantize import quantized_network
from pvlight.files import PathLike, check_path, is_onnx, is_url
from pvlight.folders import check_out, result_folder
from pvlight.inference.model import Model, ModelOptions, as_model
from pvlight.inference.onnx_backend import OnnxNetwork
from pvlight.pages import Table

log = logging.getLogger(__name__)
_ROWS = {
    "float32": "float32",
    "int8_with_float32_calibration": "int8, with float32's calibration",
    "int8": "int8, calibrated anew (exported)",
}
Figures = dict[str, dict[str, float]]
FILE = "model.onnx"
_MAX_IOU_LOSS = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Export:
    """An ONNX file that `export` wrote. Printing it says what was checked, and what quantizing cost.

    Attributes:
        path: The file, `model.onnx`.
        model: The exported network with its calibration, ready for `vectorize` and `evaluate`.
        summary: Its `precision`, `output`, `tta`, `tile_size`, `threshold` and `warnings`.
            `largest_error` is how far the float32 graph's logits were from torch's. After quantizing,
            `val` holds the temperature, threshold, IoU and ECE of both networks.

    Examples:
        >>> import pvlight
        >>> pvlight.export("model.onnx", "out", method="platt")
        Export(out...model.onnx, float32, logits)
    """

    path: Path
    model: Model
    summary: dict[str, Any]

    def __str__(self) -> str:
        summary = self.summary
        lines = ["The model is exported in {precision}, and gives {output}.".format(**summary)]
        if (error := summary["largest_error"]) is not None:
            lines.append(f"The float32 graph gives torch's logits to within {error:.0e}.")
        if figures := summary["val"]:
            cells = "{temperature:.4g} {threshold:.3f} {iou:.4f} {ece:.3%}"
            rows = [[title, *cells.format(**figures[key]).split()] for key, title in _ROWS.items()]
            lines.append(str(Table([f"val, TTA {summary['tta']}", "T", "threshold", "IoU", "ECE"], rows)))
            lines.append("These are the tiles that were fitted to. `pvlight evaluate` scores the test split.")
        if summary["output"] == "probabilities":
            lines.append(
                "The file maps RGB in 0..1 of shape (N, 3, {tile_size}, {tile_size}) to calibrated "
                "probabilities. PV is above {threshold:g}.".format(**summary)
            )
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Export({self.path}, {self.summary['precision']}, {self.summary['output']})"


@library_call()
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
    positive_values: Sequence[float | str] | None = None,
    mask_threshold: float | None = None,
) -> Export:
    """Write a model as one ONNX file, with its description and its calibration inside.

    The file serves wherever a checkpoint does, but for training, and maps without torch.

    Args:
        model: A `Model`, or the path of a checkpoint or of an earlier export, or `builtin`.
        out: The folder for `model.onnx`, which is made if needed. An earlier file is kept, as `model.1.onnx`.
        int8: Quantize the network, which makes it several times as fast on a CPU. This needs `data`.
        data: A folder of labelled tiles, or a `manifest.jsonl`. The network is quantized on its train
            split, and then calibrated anew on its val split.
        probabilities: Write a file for other programs, such as the QGIS plugin Deepness. It maps one tile
            to calibrated probabilities, without TTA.
        tile_size: With `int8` or `probabilities`, the side of the network's input in pixels.
        method: `temperature`, `platt` or `isotonic`. By default it is the one that the calibration chose.
        threshold: With `probabilities`, the threshold to state in the file. With `int8`, the threshold
            at which the existence probabilities are fitted, as in `calibrate`.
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
    check_path("The output folder", out)
    if is_url(out) or is_onnx(out):
        raise InputError(f"OUT is the local folder that gets {FILE}, so it cannot be {out}.")
    check_out(out, [FILE])
    source = as_model(
        model if isinstance(model, Model) else weights_path(model),
        tile_size=tile_size,
        method=None if int8 else method,
        threshold=threshold,
        trust_checkpoint=trust_checkpoint,
    )
    if method is not None:
        check_choice("--method", method, METHODS)
    check_out(out, [FILE], [source.path])
    if int8 and source.is_onnx and source.network.precision == "int8":
        raise InputError("The model is already quantized. To calibrate it anew, use `pvlight calibrate`.")
    if probabilities and not int8 and not (source.record and "none" in source.records):
        reason = source.no_records_because or "Leave out calibrate=False."
        raise NotCalibratedError(f"--probabilities needs a calibration. {reason}")

    if data is None:
        exported, error = _in_onnx(source)
        figures = None
    else:
        pattern = group_pattern or source.card.group_pattern
        labelled = DataSet(Path(data), gsd, pattern, mask_suffix, positive_values, mask_threshold)
        train, val = _load_tiles(labelled, source.gsd)
        warn_each(data_cautions(source, val, labelled))
        exported, error = _in_onnx(source)
        exported, counts = _quantized(source, exported.network, train, val, method or source.options.method)
        figures = _compared(source, exported, counts, val)
        warn_each(_quantizing_cautions(figures))
    exported = _write(exported, source, Path(out, FILE), probabilities)
    warn_each(_file_cautions(exported, source))
    summary: dict[str, Any] = {
        "precision": exported.network.precision,
        "output": PROBABILITIES if probabilities else LOGITS,
        "tta": source.record_tta if figures else exported.tta,
        "tile_size": exported.tile_size,
        "threshold": exported.threshold,
        "largest_error": error,
        "val": figures,
        "warnings": issued_warnings(),
    }
    return Export(Path(out, FILE), exported, summary)


def fastest_onnx(source: Model, iou: float, train: list[Tile], val: list[Tile]) -> Model:
    """Return the model in int8, or in float32 if int8 falls short of ``iou``, the model's own on ``val``."""
    exact, _ = _in_onnx(source)
    quantized, counts = _quantized(source, exact.network, train, val, None)
    loss = iou - _figures(counts, quantized.records[quantized.tta])["iou"]
    return quantized if loss <= _MAX_IOU_LOSS else exact


def _load_tiles(data: DataSet, gsd: float | None) -> tuple[list[Tile], list[Tile]]:
    splits = load_splits(data, ["train", "val"])
    for split, tiles in splits.items():
        check_both_classes(split, tiles)
    log_resolution([*splits["train"], *splits["val"]], gsd)
    return splits["train"], splits["val"]


def _in_onnx(source: Model) -> tuple[Model, float | None]:
    """Return the model with its network in ONNX, and the largest difference of its logits from torch's."""
    network, error, method = source.network, None, source.options.method
    if not source.is_onnx:
        log.info("Converting the network to ONNX.")
        graph = to_graph(network.module, source.card.architecture).SerializeToString()
        network, error = verified(graph, network.start("cpu", "32"))
    records = {tta: one.using(method) if method else one for tta, one in source.records.items()}
    return replace(source, network=network, records=records, file=None), error


def _write(model: Model, source: Model, path: Path, probabilities: bool) -> Model:
    """Write the file, and return the model as the file describes it."""
    if probabilities:
        options = ModelOptions("none", source.options.tile_size, None, source.options.threshold)
    else:
        options = ModelOptions(source.record_tta)
    model = replace(model, options=options)
    content = with_probabilities(model) if probabilities else model.serialize()
    with result_folder(path.parent, "export", keep=True, inputs=[source.path]) as stage:
        (stage / path.name).write_bytes(content)
    return model if probabilities else as_model(path)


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


def _quantized(
    source: Model, exact: OnnxNetwork, train: list[Tile], val: list[Tile], chosen_method: str | None
) -> tuple[Model, LogitCounts]:
    """Return ``source`` with its ``exact`` graph quantized, and its logits on val in its default mode."""
    log.info("Quantizing on the train split, and calibrating anew on val.")
    network = quantized_network(exact, source, train)
    card = replace(source.card, tile_size=source.tile_size)
    model = replace(source, network=network, card=card, records={}, file=None, no_records_because=None)
    # Each pass also fits the record of `none`. The default mode comes last.
    default = source.record_tta
    for tta in [*(mode for mode in source.records if mode not in ("none", default)), default]:
        old = source.records.get(tta) or source.records.get("none")
        method = chosen_method or (old.method if old else "temperature")
        tile_size = source.options.tile_size or (old and old.tile_size) or source.tile_size
        model = replace(
            model, options=ModelOptions(tta, tile_size, threshold=source.options.threshold, device="cpu")
        )
        model, predictions, _ = fit_to_tiles(model, val, method)
    return model, predictions.totals[default]


def _compared(source: Model, quantized: Model, counts: LogitCounts, val: list[Tile]) -> Figures:
    """Fit the float network to the same tiles, so that the figures differ by the quantization alone."""
    tta, record = quantized.tta, quantized.records[quantized.tta]
    in_float = replace(source.options, tta=tta, tile_size=quantized.tile_size, precision="32")
    float_counts = predict_tiles(replace(source, options=in_float), val, [tta]).totals[tta]
    float_record = fit_record(
        float_counts, fingerprint="", tta=tta, tile_size=None, gsd=None, method=record.method
    )
    return {
        "float32": _figures(float_counts, float_record),
        "int8_with_float32_calibration": _figures(counts, float_record),
        "int8": _figures(counts, record),
    }


def _figures(counts: LogitCounts, record: CalibrationRecord) -> dict[str, float]:
    calibrated = counts.scaled(record.scaling(record.method))
    (point,) = points(calibrated, [record.decision_threshold])
    return {
        "temperature": record.temperature,
        "threshold": point.value,
        "iou": point.iou,
        "ece": score(calibrated).ece,
    }
