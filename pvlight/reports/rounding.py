"""Rounding the figures that people read to what is known about them."""

import math
from collections.abc import Callable, Sequence


def rough(
    value: float, digits: int = 3, scale: float | None = None, rounding: Callable[[float], int] = round
) -> str:
    """Format ``value`` to as many decimals as give ``scale``, by default itself, that many ``digits``."""
    scale = abs(scale or value)
    decimals = min(digits - 1 - math.floor(math.log10(scale)), 1) if scale else 0
    return f"{rounding(round(value * 10**decimals, 6)) / 10**decimals:,.{max(decimals, 0)}f}"


def rough_kwp(value: float, interval: Sequence[float] | None) -> tuple[str, str | None]:
    """Format a capacity and its interval to two digits of the interval's width, and to three at most.

    The ends are rounded outwards, so that the interval never reads narrower than it is.
    """
    if not interval:
        return rough(value), None
    low, high = interval
    scale = max(high - low, high / 10)
    return rough(value, 2, scale), f"{rough(low, 2, scale, math.floor)} to {rough(high, 2, scale, math.ceil)}"
