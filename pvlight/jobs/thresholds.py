"""Reading ``--threshold``."""

import math
from collections.abc import Collection

from pvlight.errors import InputError


def parse_threshold(setting: str | None, names: Collection[str]) -> float | str | None:
    """A number between 0 and 1, one of ``names``, or None where the setting is left open."""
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
