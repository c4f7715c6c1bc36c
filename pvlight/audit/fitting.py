"""Calibrating a checkpoint on labelled tiles."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from pvlight.audit.counting import Counted, count_logits
from pvlight.audit.folds import cross_validate
from pvlight.audit.resampling import MIN_GROUPS, clearly_better
from pvlight.calibration.groups import GroupCounts
from pvlight.calibration.record import CalibrationRecord, fit_record
from pvlight.checkpoints.io import Checkpoint, fingerprint
from pvlight.checkpoints.records import store_records, stored_records
from pvlight.data.tiles import Tile
from pvlight.errors import NotCalibratedError
from pvlight.models.predictor import Predictor

log = logging.getLogger(__name__)

AUTO = "auto"


def calibrate_checkpoint(
    checkpoint: Checkpoint, predictor: Predictor, tiles: Sequence[Tile], gsd: float | None, method: str
) -> tuple[CalibrationRecord, Counted]:
    """Store the records of ``none`` and of the predictor's mode, and keep the other modes' of this GSD.

    Returns:
        The record of the predictor's mode, and the counts that it was fitted to.
    """
    try:
        records = {tta: one for tta, one in stored_records(checkpoint).items() if one.gsd in (None, gsd)}
    except NotCalibratedError:
        records = {}
    weights = fingerprint(checkpoint["state_dict"])
    counted = count_logits(predictor, tiles, gsd)
    method = choose_method(counted.groups) if method == AUTO else method
    for tta, counts in counted.totals.items():
        record = fit_record(
            counts, fingerprint=weights, tta=tta, tile_size=predictor.tile_size, gsd=gsd, method=method
        )
        records[tta] = replace(record, groups=sorted({tile.group for tile in tiles}))
    store_records(checkpoint, records.values(), tta=predictor.tta)
    return records[predictor.tta], counted


def choose_method(groups: GroupCounts) -> str:
    losses = {name: one.losses for name, one in cross_validate(groups).items()}
    if better := clearly_better(losses, than="temperature"):
        log.info("auto takes %s: its out-of-fold NLL is clearly lower than temperature's.", better)
    elif groups.groups < MIN_GROUPS:
        log.info("auto keeps temperature: a choice needs %d groups, not %d.", MIN_GROUPS, groups.groups)
    else:
        log.info("auto keeps temperature: no other method's out-of-fold NLL is clearly lower.")
    return better or "temperature"
