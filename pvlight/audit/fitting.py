"""Calibrating a checkpoint on labelled tiles."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from pvlight.audit.predicting import Counted, count_logits
from pvlight.audit.folds import cross_validate
from pvlight.audit.matching import Matched, Outlining, match_arrays
from pvlight.audit.bootstrap import MIN_GROUPS, clearly_better
from pvlight.audit.spool import Spool
from pvlight.capacity.array_fit import ArrayFit
from pvlight.calibration.groups import GroupCounts
from pvlight.calibration.fitting import fit_record
from pvlight.calibration.record import CalibrationRecord
from pvlight.checkpoints.io import Checkpoint, fingerprint
from pvlight.checkpoints.records import store_records, stored_records
from pvlight.data.tiles import Tile
from pvlight.errors import NotCalibratedError
from pvlight.inference.predictor import Predictor

log = logging.getLogger(__name__)

AUTO = "auto"


def calibrate_checkpoint(
    checkpoint: Checkpoint,
    predictor: Predictor,
    tiles: Sequence[Tile],
    gsd: float | None,
    method: str,
    threshold_of: Callable[[CalibrationRecord], float],
) -> tuple[CalibrationRecord, Counted, Matched]:
    """Store the records of ``none`` and of the predictor's mode, and keep the other modes' of this GSD.

    Returns:
        The record of the predictor's mode, and the counts and the arrays that it was fitted to.
    """
    try:
        records = {tta: one for tta, one in stored_records(checkpoint).items() if one.gsd in (None, gsd)}
    except NotCalibratedError:
        records = {}
    weights = fingerprint(checkpoint["state_dict"])
    counted = count_logits(predictor, tiles, gsd)
    method = choose_method(counted.groups) if method == AUTO else method
    matched = {}
    for tta, counts in counted.totals.items():
        record = fit_record(
            counts, fingerprint=weights, tta=tta, tile_size=predictor.tile_size, gsd=gsd, method=method
        )
        fits, matched[tta] = _fit_arrays(record, counted.logits[tta], threshold_of(record))
        records[tta] = replace(record, groups=sorted({tile.group for tile in tiles}), arrays=fits)
    store_records(checkpoint, records.values(), tta=predictor.tta)
    return records[predictor.tta], counted, matched[predictor.tta]


def _fit_arrays(record: CalibrationRecord, logits: Spool, threshold: float) -> tuple[list[ArrayFit], Matched]:
    """A fit for ``threshold``, whose arrays come with it, and for every method's operating points.

    Straightening takes most of the time and moves the total area by under 1%, so the others go without.
    """
    ways = {
        (record.method, record.cut(record.method, threshold)): Outlining(
            record.scaler(record.method), threshold
        )
    }
    for method, fit in record.methods.items():
        for point in fit.thresholds.values():
            cut = record.cut(method, point)
            if not any(name == method and record.same_cut(cut, other) for name, other in ways):
                ways[method, cut] = Outlining(record.scaler(method), point, "traced")
    matched = match_arrays(logits, record.gsd, list(ways.values()))
    fits = [
        ArrayFit.fit(*key, one.min_area, one.found, one.searched, one.pv, one.missed)
        for key, one in zip(ways, matched, strict=True)
    ]
    return fits, matched[0]


def choose_method(groups: GroupCounts) -> str:
    losses = {name: one.losses for name, one in cross_validate(groups).items()}
    if better := clearly_better(losses, than="temperature"):
        log.info("auto takes %s: its out-of-fold NLL is clearly lower than temperature's.", better)
    elif groups.groups < MIN_GROUPS:
        log.info("auto keeps temperature: a choice needs %d groups, not %d.", MIN_GROUPS, groups.groups)
    else:
        log.info("auto keeps temperature: no other method's out-of-fold NLL is clearly lower.")
    return better or "temperature"
