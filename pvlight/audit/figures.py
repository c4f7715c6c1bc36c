"""What a record does to counted pixels. Nothing here fits anything."""

from dataclasses import asdict, dataclass
from typing import Any

from pvlight.calibration.histogram import LogitCounts
from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scores import Scores, scaled, score
from pvlight.calibration.thresholds import GRID, Point, points


@dataclass(frozen=True)
class AuditFigures:
    """Scores and parameters by method; the points are those of the method in use."""

    pixels: int
    positive_pixels: int
    method: str
    scores: dict[str, Scores]
    parameters: dict[str, dict[str, float]]
    threshold: Point
    operating_points: dict[str, Point]
    threshold_grid: list[Point]

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        scores, parameters = fields.pop("scores"), fields.pop("parameters")
        return {"methods": {name: parameters[name] | scores[name] for name in scores}} | fields


def audit_figures(counts: LogitCounts, record: CalibrationRecord | None, threshold: float) -> AuditFigures:
    """Without a record there are only the raw figures, and no operating points."""
    by_method, parameters = {"raw": counts}, {"raw": dict[str, float]()}
    method, thresholds = "raw", {}
    if record:
        by_method |= {name: scaled(counts, record.scaler(name)) for name in record.methods}
        parameters |= {name: fit.parameters for name, fit in record.methods.items()}
        method, thresholds = record.method, record.methods[record.method].thresholds
    in_use = by_method[method]
    return AuditFigures(
        pixels=counts.pixels,
        positive_pixels=counts.positive_pixels,
        method=method,
        scores={name: score(counted) for name, counted in by_method.items()},
        parameters=parameters,
        threshold=points(in_use, [threshold])[0],
        operating_points=dict(zip(thresholds, points(in_use, list(thresholds.values())), strict=True)),
        threshold_grid=points(in_use, GRID),
    )
