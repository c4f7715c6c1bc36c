"""What a record does to counted pixels, and how sure that is."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from pvlight.audit.predicting import Counted
from pvlight.audit.folds import OutOfFold, cross_validate
from pvlight.audit.bootstrap import (
    MIN_GROUPS,
    Intervals,
    clearly_better,
    figure_intervals,
    fit_intervals,
    pool_losses,
)
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scalers import Scaler
from pvlight.calibration.scores import Scores, score
from pvlight.calibration.thresholds import BEST, GRID, Point, near_best, points


@dataclass(frozen=True)
class AuditFigures:
    """``scores``, ``parameters`` and ``out_of_fold`` are by method. The rest is of the method in use."""

    pixels: int
    positive_pixels: int
    groups: int
    method: str
    better_method: str | None
    scores: dict[str, Scores]
    parameters: dict[str, dict[str, Any]]
    out_of_fold: dict[str, OutOfFold]
    intervals: Intervals | None
    no_intervals_because: str | None
    threshold: Point
    threshold_range: tuple[float, float]
    operating_points: dict[str, Point]
    threshold_grid: list[Point]

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        methods, parameters, folds = (fields.pop(key) for key in ("scores", "parameters", "out_of_fold"))
        for name, scores in methods.items():
            held = folds.get(name)
            scores |= parameters[name]
            scores["out_of_fold"] = held and {"folds": held["folds"], "iou": held["iou"], **held["scores"]}
        return fields | {"methods": methods}


def audit_figures(
    counted: Counted, record: CalibrationRecord | None, threshold: float, *, fitted_here: bool
) -> AuditFigures:
    """Without a record there are only the raw figures, and no operating points.

    Args:
        fitted_here: whether the record was fitted to these very pixels. If so, the fit is repeated on folds
            and resamples of the groups. If not, nothing is fitted.
    """
    counts, groups = counted.totals[counted.tta], counted.groups
    method = record.method if record else "raw"
    fitted = {name: record.scaler(name) for name in record.methods} if record else {}
    scalers = {"raw": Scaler(), **fitted}
    scores = {name: score(counts.scaled(scaler)) for name, scaler in scalers.items()}
    in_use = counts.scaled(scalers[method])
    (point,) = points(in_use, [threshold])
    named = record.methods[method].thresholds if record else {}

    out_of_fold = cross_validate(groups) if fitted_here else {}
    if fitted_here:
        losses = {name: one.losses for name, one in out_of_fold.items()}
    else:
        losses = {name: pool_losses(groups, scaler) for name, scaler in fitted.items()}
    intervals, because = None, None
    if groups.groups < MIN_GROUPS:
        because = f"they need at least {MIN_GROUPS} groups to resample, and these tiles form {groups.groups}"
    else:
        intervals = figure_intervals(groups, scalers[method], scores[method], point)
        if record and fitted_here:
            of_temperature, of_threshold = fit_intervals(groups, method, record.temperature, named[BEST])
            intervals = replace(intervals, temperature=of_temperature, threshold=of_threshold)
    return AuditFigures(
        pixels=counts.pixels,
        positive_pixels=counts.positive_pixels,
        groups=groups.groups,
        method=method,
        better_method=clearly_better(losses, than=method),
        scores=scores,
        parameters={name: scaler.arguments() for name, scaler in scalers.items()},
        out_of_fold=out_of_fold,
        intervals=intervals,
        no_intervals_because=because,
        threshold=point,
        threshold_range=near_best(in_use),
        operating_points=dict(zip(named, points(in_use, list(named.values())), strict=True)),
        threshold_grid=points(in_use, GRID),
    )
