"""Cross-validation over groups, which scores each method on pixels that it was not fitted to."""

from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

from pvlight.audit.bootstrap import pool_losses
from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.groups import GroupCounts
from pvlight.calibration.scalers import SCALERS, refit
from pvlight.calibration.scores import Scores, score
from pvlight.calibration.thresholds import BEST, confusion, search

MAX_FOLDS = 10


@dataclass(frozen=True)
class OutOfFold:
    """The cross-validated scores of one method.

    Attributes:
        iou: The IoU over all folds, each at the τ* that was fitted without it.
        losses: The summed NLL of each pool.
    """

    folds: int
    scores: Scores
    iou: float
    losses: NDArray[np.float64]


def held_out_folds(groups: int) -> list[NDArray[np.bool_]]:
    """Return, for each fold, a mask of the groups that it holds out."""
    folds = min(MAX_FOLDS, groups)
    fold_of = np.random.default_rng(0).permutation(groups) % folds
    return [fold_of == fold for fold in range(folds)]


def cross_validate(groups: GroupCounts) -> dict[str, OutOfFold]:
    """Cross-validate each method. The result is empty if any fold leaves only one class to fit to."""
    held_out = held_out_folds(groups.pools)
    if not all(groups.counts[~held].sum(axis=(0, 2)).all() for held in held_out):
        return {}
    return {method: _out_of_fold(groups, held_out, method) for method in SCALERS}


def _out_of_fold(groups: GroupCounts, held_out: list[NDArray[np.bool_]], method: str) -> OutOfFold:
    fold_counts, outcomes, losses = [], np.zeros(3), np.zeros(groups.pools)
    for held in held_out:
        rest = groups.total(~held)
        scaling = refit(method, rest)
        fold_counts.append(groups.total(held).scaled(scaling))
        outcomes += confusion(fold_counts[-1], search(rest.scaled(scaling))[BEST])
        losses[held] = pool_losses(groups, scaling)[held]
    logits, negatives, positives = (
        np.concatenate(column) for column in zip(*map(astuple, fold_counts), strict=True)
    )
    order = np.argsort(logits)
    scores = score(LogitCounts(logits[order], negatives[order], positives[order]))
    return OutOfFold(len(held_out), scores, float(outcomes[0] / outcomes.sum()), losses)
