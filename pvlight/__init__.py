"""Calibrated segmentation for PyTorch Lightning, and rooftop PV maps made with it.

The names in ``__all__`` are the whole public interface. Each is imported on first use, so that the
callback loads no GDAL and the command line's help no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pvlight.audit.comparison import plot_reliability
    from pvlight.calibration.histogram import LogitHistogram
    from pvlight.calibration.metrics import BinaryECE, BinaryMCE
    from pvlight.calibration.scalers import IsotonicScaler, PlattScaler, TemperatureScaler
    from pvlight.checkpoints.records import load_calibration
    from pvlight.errors import NotCalibratedError
    from pvlight.models.segmenter import load_segmenter
    from pvlight.training.callback import CalibrationCallback

__all__ = [
    "BinaryECE",
    "BinaryMCE",
    "CalibrationCallback",
    "IsotonicScaler",
    "LogitHistogram",
    "NotCalibratedError",
    "PlattScaler",
    "TemperatureScaler",
    "load_calibration",
    "load_segmenter",
    "plot_reliability",
]

_HOMES = {
    "BinaryECE": "calibration.metrics",
    "BinaryMCE": "calibration.metrics",
    "CalibrationCallback": "training.callback",
    "IsotonicScaler": "calibration.scalers",
    "LogitHistogram": "calibration.histogram",
    "NotCalibratedError": "errors",
    "PlattScaler": "calibration.scalers",
    "TemperatureScaler": "calibration.scalers",
    "load_calibration": "checkpoints.records",
    "load_segmenter": "models.segmenter",
    "plot_reliability": "audit.comparison",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pvlight' has no attribute {name!r}")
    return getattr(import_module(f"pvlight.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
