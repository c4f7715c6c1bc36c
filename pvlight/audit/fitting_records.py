"""Fitting a model's records, for pixels and for whole arrays, to one pass over labelled tiles."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from pvlight.audit.bootstrap import MIN_GROUPS, clearly_better
from pvlight.audit.folds import cross_validate
from pvlight.audit.logit_file import LogitFile
from pvlight.audit.matching import Matched, Outlining, match_arrays
from pvlight.audit.predicting import Predictions
from pvlight.calibration.fitting import fit_record
from pvlight.calibration.groups import GroupCounts
from pvlight.capacity.array_fit import ArrayFit, is_same_cut, raw_cut
from pvlight.capacity.existence import Existence
from pvlight.capacity.likeness import Likeness
from pvlight.capacity.totals import Capacity
from pvlight.errors import listed, warn
from pvlight.inference.model import Model
from pvlight.inference.options import AUTO

log = logging.getLogger(__name__)


def fit_records(
    model: Model, predictions: Predictions, groups: Sequence[str], method: str
) -> tuple[Model, Matched]:
    """Fit the records of ``none`` and of the model's mode, and keep its other records of this resolution.

    Returns:
        The calibrated model, and the arrays that it finds in its own mode.
    """
    records = {tta: one for tta, one in model.records.items() if one.gsd in (None, model.gsd)}
    if predictions.backend.drift:
        if others := records.keys() - predictions.totals.keys():
            warn(f"The record for TTA {listed(sorted(others))} is dropped: it is for another machine.")
        records = {}
    method = choose_method(predictions.groups) if method == AUTO else method
    weights = model.network.fingerprint()
    for tta, counts in predictions.totals.items():  # The model's own mode comes last.
        record = fit_record(
            counts, fingerprint=weights, tta=tta, tile_size=model.tile_size, gsd=model.gsd, method=method
        )
        fitted = replace(model, records={tta: record}, options=replace(model.options, tta=tta))
        fits, matched = _fit_arrays(fitted, predictions.logits[tta])
        records[tta] = replace(record, groups=sorted(set(groups)), arrays=[asdict(one) for one in fits])
    return replace(model, network=model.network.calibrated_on(predictions.backend), records=records), matched


def _fit_arrays(model: Model, logits: LogitFile) -> tuple[list[ArrayFit], Matched]:
    """Fit the arrays of the model's threshold, which are returned too, and of every operating point.

    Straightening takes most of the time and moves the total area by under 1%, so the other fits skip it.
    """
    (record,) = model.records.values()
    own_cut = raw_cut(record, record.method, model.threshold)
    ways = {(record.method, own_cut): Outlining(model.scaling, model.threshold)}
    for method, fit in record.methods.items():
        for threshold in fit.thresholds.values():
            cut = raw_cut(record, method, threshold)
            if not any(name == method and is_same_cut(record, cut, other) for name, other in ways):
                ways[method, cut] = Outlining(record.scaling(method), threshold, "traced")
    matched = match_arrays(logits, record.gsd, list(ways.values()))
    return [fit_to_arrays(*way, one) for way, one in zip(ways, matched, strict=True)], matched[0]


def fit_to_arrays(method: str, cut: float, matched: Matched) -> ArrayFit:
    found, pv, searched = matched.found, matched.pv, matched.searched
    counts = len(found), int(found["is_real"].sum()), len(pv), int(np.count_nonzero(pv))
    if not (existence := Existence.fit(found["features"], found["is_real"])):
        return ArrayFit(method, cut, matched.min_area, *counts, None, None)
    probabilities = existence(found["features"])
    capacity = Capacity.fit(found, probabilities, searched, pv, matched.missed)
    likeness, error = (
        Likeness.fit(found["group"], probabilities, searched),
        float(found["area"].sum() / pv.sum() - 1),
    )
    return ArrayFit(method, cut, matched.min_area, *counts, existence, capacity, likeness, error)


def choose_method(groups: GroupCounts) -> str:
    losses = {name: one.losses for name, one in cross_validate(groups).items()}
    if better := clearly_better(losses, than="temperature"):
        log.info("auto takes %s: its out-of-fold NLL is clearly lower than temperature's.", better)
    elif groups.groups < MIN_GROUPS:
        log.info("auto keeps temperature: a choice needs %d groups, not %d.", MIN_GROUPS, groups.groups)
    else:
        log.info("auto keeps temperature: no other method's out-of-fold NLL is clearly lower.")
    return better or "temperature"
