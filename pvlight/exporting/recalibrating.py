"""Fitting a model's records anew to its quantized network, and scoring that beside the float one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pvlight.audit.fitting_records import fit_records
from pvlight.audit.predicting import predict_tiles
from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.fitting import fit_record
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scores import score
from pvlight.calibration.thresholds import points
from pvlight.capacity.array_fit import is_same_cut, raw_cut
from pvlight.data.tiles import Tile
from pvlight.inference.model import Model
from pvlight.inference.onnx_backend import OnnxNetwork
from pvlight.inference.options import ModelOptions

Figures = dict[str, dict[str, float]]


def recalibrated(
    source: Model, network: OnnxNetwork, tiles: Sequence[Tile], chosen_method: str | None
) -> tuple[Model, Figures]:
    """Return ``source`` with the quantized ``network``, and the figures of both in its default mode."""
    card = replace(source.card, tile_size=source.tile_size)
    model = replace(source, network=network, card=card, records={}, file=None, no_records_because=None)
    # Each pass also fits the record of `none`. The default mode comes last.
    default, groups = source.record_tta, [tile.group for tile in tiles]
    for tta in [*(mode for mode in source.records if mode not in ("none", default)), default]:
        old = source.records.get(tta) or source.records.get("none")
        method = chosen_method or (old.method if old else "temperature")
        tile_size = source.options.tile_size or (old and old.tile_size) or source.tile_size
        threshold = source.options.threshold or _own_threshold(old, method)
        model = replace(model, options=ModelOptions(tta, tile_size, threshold=threshold, device="cpu"))
        predictions = predict_tiles(model, tiles, ["none", tta])
        model = fit_records(model, predictions, groups, method)[0]

    # The float network is fitted to the same tiles, so that the figures differ by the quantization alone.
    in_float = replace(source.options, tta=default, tile_size=model.tile_size, precision="32")
    float_counts = predict_tiles(replace(source, options=in_float), tiles, [default]).totals[default]
    float_record = fit_record(
        float_counts, fingerprint="", tta=default, tile_size=None, gsd=None, method=method
    )
    counts = predictions.totals[default]
    return model, {
        "float32": _figures(float_counts, float_record),
        "int8_with_float32_calibration": _figures(counts, float_record),
        "int8": _figures(counts, model.records[default]),
    }


def _own_threshold(record: CalibrationRecord | None, method: str) -> float | None:
    """Return the ``--threshold`` that the arrays were fitted for, unless it is an operating point."""
    if not (record and record.arrays) or record.arrays[0]["method"] != method:
        return None
    cut, named = record.arrays[0]["cut"], record.methods[method].thresholds.values()
    if any(is_same_cut(record, cut, raw_cut(record, method, one)) for one in named):
        return None
    return float(record.scaling(method).probabilities(np.array([cut]))[0])


def _figures(counts: LogitCounts, record: CalibrationRecord) -> dict[str, float]:
    calibrated = counts.scaled(record.scaling(record.method))
    (point,) = points(calibrated, [record.decision_threshold])
    return {
        "temperature": record.temperature,
        "threshold": point.value,
        "iou": point.iou,
        "ece": score(calibrated).ece,
    }
