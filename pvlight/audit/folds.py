"""Cross-validation over groups: each method scored on pixels that it was not fitted to."""

from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

from pvlight.audit.bootstrap import pool_losses
from pvlight.calibration.groups import GroupCounts
from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.scalers import SCALERS, refit
from pvlight.calibration.scores import Scores, score
from pvlight.calibration.thresholds import BEST, confusion, search

MAX_FOLDS = 10


@dataclass(frozen=True)
class OutOfFold:
    """``iou`` is at each fold's own τ*. ``losses`` is the summed NLL of each pool."""

    folds: int
    scores: Scores
    iou: float
    losses: NDArray[np.float64]


def held_out_folds(groups: int) -> list[NDArray[np.bool_]]:
    """Which of so many groups each fold leaves out."""
    folds = min(MAX_FOLDS, groups)
    fold_of = np.random.default_rng(0).permutation(groups) % folds
    return [fold_of == fold for fold in range(folds)]


def cross_validate(groups: GroupCounts) -> dict[str, OutOfFold]:
    """By method. Empty unless every fold leaves both PV and background to fit to."""
    held_out = held_out_folds(groups.pools)
    if not all(groups.counts[~held].sum(axis=(0, 2)).all() for held in held_out):
        return {}
    return {method: _out_of_fold(groups, held_out, method) for method in SCALERS}


def _out_of_fold(groups: GroupCounts, held_out: list[NDArray[np.bool_]], method: str) -> OutOfFold:
    parts, outcomes, losses = [], np.zeros(3), np.zeros(groups.pools)
    for held in held_out:
        rest = groups.total(~held)
        scaler = refit(method, rest)
        parts.append(groups.total(held).scaled(scaler))
        outcomes += confusion(parts[-1], search(rest.scaled(scaler))[BEST])
        losses[held] = pool_losses(groups, scaler)[held]
    logits, background, pv = (np.concatenate(column) for column in zip(*map(astuple, parts), strict=True))
    order = np.argsort(logits)
    scores = score(LogitCounts(logits[order], background[order], pv[order]))
    return OutOfFold(len(held_out), scores, float(outcomes[0] / outcomes.sum()), losses)
