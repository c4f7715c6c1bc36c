"""The user's choices of how a model predicts."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

from pvlight.calibration.scaling import METHODS
from pvlight.calibration.thresholds import OPERATING_POINTS
from pvlight.checkpoints.card import MAX_TILE_SIZE, MIN_TILE_SIZE
from pvlight.errors import InputError, check_choice, check_range
from pvlight.inference.tta import VIEWS

AUTO = "auto"


@dataclass(frozen=True)
class ModelOptions:
    """The keyword arguments of ``load_model``. None leaves a choice to the checkpoint."""

    tta: str | None = None
    tile_size: int | None = None
    method: str | None = None
    threshold: float | str | None = None
    calibrate: bool | None = None
    device: str = AUTO
    precision: str | int = AUTO
    trust_checkpoint: bool = False

    def __post_init__(self) -> None:
        if self.method == AUTO:
            raise InputError("--method auto chooses while it fits. Give it to calibrate or train instead.")
        for flag, value, choices in (("--tta", self.tta, VIEWS), ("--method", self.method, METHODS)):
            if value is not None:
                check_choice(flag, value, choices)
        check_range("--tile-size", self.tile_size, MIN_TILE_SIZE, MAX_TILE_SIZE)
        parse_threshold(self.threshold, OPERATING_POINTS)

    def updated(self, **changes: Any) -> Self:
        """Return these options with every one of ``changes`` that is not None."""
        if unknown := sorted(changes.keys() - vars(self).keys()):
            raise InputError(f"There is no argument {unknown[0]!r}. Check its spelling with help().")
        return replace(self, **{name: value for name, value in changes.items() if value is not None})


def parse_threshold(setting: float | str | None, names: Collection[str]) -> float | str | None:
    """Return a number between 0 and 1, one of ``names``, or None if the setting was left open."""
    if setting is None or setting in names:
        return setting
    try:
        number = float(setting)
    except ValueError:
        number = math.nan
    if not 0 < number < 1:
        choices = f" or one of {', '.join(names)}" if names else ""
        raise InputError(f"--threshold must be a number between 0 and 1{choices}, not {setting!r}.")
    return number
