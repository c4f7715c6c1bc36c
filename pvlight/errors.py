"""The errors and warnings that users are shown. Each message names the cause and the cure."""

import warnings
from collections.abc import Collection


class PvlightError(Exception):
    """A fault that the user can mend. The command line prints it as one line."""


class InputError(PvlightError, ValueError):
    """A file, argument or setting cannot be used as given."""


class UnreadableError(InputError):
    """A raster file is missing or damaged."""


class IncompleteError(PvlightError):
    """The results are written, but leave out part of the input."""


class NotCalibratedError(PvlightError):
    """There is no calibration record for these weights. The message says why."""


class PvlightWarning(UserWarning):
    """The work goes on, under an assumption that the user should check."""


def warn(message: str) -> None:
    warnings.warn(message, PvlightWarning, stacklevel=2)


def warn_each(*messages: str) -> list[str]:
    for message in messages:
        warn(message)
    return list(messages)


def listed(values: Collection[float]) -> str:
    """The smallest few of ``values``, for a message."""
    return ", ".join(f"{value:g}" for value in sorted(values)[:8]) + (", …" if len(values) > 8 else "")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    """Refuse NaN and values outside [low, high]. None stands for a setting left open."""
    if value is not None and not low <= value <= high:
        raise InputError(f"{name} must be from {low:g} to {high:g}, not {value:g}.")
