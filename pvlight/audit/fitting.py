"""Calibrating a checkpoint on labelled tiles."""

from collections.abc import Sequence

from pvlight.audit.counting import count_logits
from pvlight.calibration.histogram import LogitCounts
from pvlight.calibration.record import CalibrationRecord, fit_record
from pvlight.checkpoints.io import Checkpoint, fingerprint
from pvlight.checkpoints.records import store_records, stored_records
from pvlight.data.tiles import Tile
from pvlight.errors import NotCalibratedError
from pvlight.models.predictor import Predictor


def calibrate_checkpoint(
    checkpoint: Checkpoint, predictor: Predictor, tiles: Sequence[Tile], gsd: float | None, method: str
) -> tuple[CalibrationRecord, LogitCounts]:
    """Store the records of ``none`` and of the predictor's mode, and keep the other modes'.

    Returns:
        The record of the predictor's mode, and the counts that it was fitted to.
    """
    try:
        records = stored_records(checkpoint)
    except NotCalibratedError:
        records = {}
    weights = fingerprint(checkpoint["state_dict"])
    counts = count_logits(predictor, tiles, gsd)
    for tta, counted in counts.items():
        records[tta] = fit_record(
            counted, fingerprint=weights, tta=tta, tile_size=predictor.tile_size, gsd=gsd, method=method
        )
    store_records(checkpoint, records.values(), tta=predictor.tta)
    return records[predictor.tta], counts[predictor.tta]
