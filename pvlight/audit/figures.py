"""The figures of an audit's pixels: scores, thresholds, cross-validation and bootstrap intervals."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from pvlight.audit import bootstrap
from pvlight.audit.bootstrap import MIN_GROUPS, Intervals
from pvlight.audit.folds import OutOfFold, cross_validate
from pvlight.audit.predicting import Predictions
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.scores import Scores, score
from pvlight.calibration.thresholds import BEST, GRID, Point, near_best, points

_JSON_NAMES = {"positive_share": "pv_share"}


@dataclass(frozen=True)
class AuditFigures:
    """``scores``, ``parameters`` and ``out_of_fold`` cover every method, and the rest the one in use."""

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
        fields = asdict(
            self, dict_factory=lambda pairs: {_JSON_NAMES.get(key, key): one for key, one in pairs}
        )
        methods, parameters, folds = (fields.pop(key) for key in ("scores", "parameters", "out_of_fold"))
        for name, scores in methods.items():
            held = folds.get(name)
            scores |= parameters[name]
            scores["out_of_fold"] = held and {"folds": held["folds"], "iou": held["iou"], **held["scores"]}
        return fields | {"methods": methods}


def audit_figures(
    predictions: Predictions, record: CalibrationRecord | None, threshold: float, *, fitted_here: bool
) -> AuditFigures:
    """Compute the figures. Without a record there are only the raw ones, and no operating points.

    Args:
        fitted_here: Whether the record was fitted to these very pixels. If so, the fit is repeated on folds
            and bootstrap resamples. If not, nothing is fitted.
    """
    counts, groups = predictions.totals[predictions.tta], predictions.groups
    method = record.method if record else "raw"
    fitted = {name: record.scaling(name) for name in record.methods} if record else {}
    scalings = {"raw": Scaling(), **fitted}
    scores = {name: score(counts.scaled(scaling)) for name, scaling in scalings.items()}
    in_use = counts.scaled(scalings[method])
    (point,) = points(in_use, [threshold])
    named = record.methods[method].thresholds if record else {}

    out_of_fold = cross_validate(groups) if fitted_here else {}
    if fitted_here:
        losses = {name: one.losses for name, one in out_of_fold.items()}
    else:
        losses = {name: bootstrap.pool_losses(groups, scaling) for name, scaling in fitted.items()}
    intervals, because = None, None
    if groups.groups < MIN_GROUPS:
        because = f"they need at least {MIN_GROUPS} groups to resample, and these tiles form {groups.groups}"
    else:
        intervals = bootstrap.figure_intervals(groups, scalings[method], scores[method], point)
        if record and fitted_here:
            of_temperature, of_threshold = bootstrap.fit_intervals(
                groups, method, record.temperature, named[BEST]
            )
            intervals = replace(intervals, temperature=of_temperature, threshold=of_threshold)
    return AuditFigures(
        pixels=counts.pixels,
        positive_pixels=counts.positive_pixels,
        groups=groups.groups,
        method=method,
        better_method=bootstrap.clearly_better(losses, than=method),
        scores=scores,
        parameters={name: scaling.parameters for name, scaling in scalings.items()},
        out_of_fold=out_of_fold,
        intervals=intervals,
        no_intervals_because=because,
        threshold=point,
        threshold_range=near_best(in_use),
        operating_points=dict(zip(named, points(in_use, list(named.values())), strict=True)),
        threshold_grid=points(in_use, GRID),
    )
