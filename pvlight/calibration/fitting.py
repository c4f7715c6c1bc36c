"""Fitting a whole calibration record to counted logits."""

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.record import CalibrationRecord, MethodFit
from pvlight.calibration.scalers import SCALERS
from pvlight.calibration.tensors import BadValuesError
from pvlight.calibration.thresholds import search


def fit_record(
    counts: LogitCounts, *, fingerprint: str, tta: str, tile_size: int | None, gsd: float | None, method: str
) -> CalibrationRecord:
    """Fit every method and its thresholds to ``counts``. The other arguments are stored as they are."""
    if counts.positive_pixels in (0, counts.pixels):
        raise BadValuesError(
            f"All {counts.pixels:,} labelled pixels are of one class. A calibration needs both classes."
        )
    scalers = {name: kind().fit(counts) for name, kind in SCALERS.items()}
    methods = {
        name: MethodFit(scaler.arguments(), search(counts.scaled(scaler.scaling)))
        for name, scaler in scalers.items()
    }
    return CalibrationRecord(
        fingerprint=fingerprint,
        tta=tta,
        tile_size=tile_size,
        gsd=gsd,
        method=method,
        methods=methods,
        pixels=counts.pixels,
        positive_pixels=counts.positive_pixels,
        unreliable=scalers[method].unreliable,
    )
