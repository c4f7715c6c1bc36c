"""Deciding which mask values mean PV. This is done once for a data set, never per tile."""

import math
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pvlight.errors import InputError, listed, warn
from pvlight.geo.raster import read_values
from pvlight.geo.windows import Window

IGNORE_INDEX = 255
"""In a decoded mask, the value of pixels that neither the loss nor any metric counts."""


def read_mask(path: Path, window: Window | None = None) -> NDArray:
    """Read a mask's values, with NaN for nodata.

    The values 0, 1 and 255 are kept even if they are declared as nodata, which many tools do by default.
    """
    values = read_values(path, window)
    nodata = np.ma.getmaskarray(values) & ~np.isin(values.data, (0, 1, 255))
    return np.where(nodata, np.nan, values.data) if nodata.any() else values.data


@dataclass(frozen=True)
class MaskReading:
    """The rule that turns mask values into background, PV and ignored pixels.

    A pixel is PV if its value is above ``threshold`` or, without a threshold, among ``positive_values``. NaN
    is always ignored.
    """

    positive_values: tuple[float, ...] = ()
    threshold: float | None = None
    ignores_255: bool = False

    def decode(self, values: NDArray) -> NDArray[np.uint8]:
        is_pv = np.isin(values, self.positive_values) if self.threshold is None else values > self.threshold
        ignored = np.isnan(values) | (self.ignores_255 and values == 255)
        return np.where(ignored, np.uint8(IGNORE_INDEX), is_pv)

    def describe(self, values: Set[float]) -> str:
        """Describe in words how masks that hold ``values`` are read."""
        if self.threshold is not None:
            return f"values up to {self.threshold:g} are background, those above are PV"
        ignored = values & {255} if self.ignores_255 else set()
        kinds = {
            "background": values - {*self.positive_values, *ignored},
            "PV": set(self.positive_values),
            "ignored": ignored,
        }
        return ", ".join(
            f"{listed(own)} {'is' if len(own) == 1 else 'are'} {kind}" for kind, own in kinds.items() if own
        )


def stated_reading(given: Any, threshold: float | None) -> MaskReading | None:
    """Return the reading that the user's settings state, or None if they state none."""
    try:
        positive_values = None if given is None else [float(value) for value in np.atleast_1d(given)]
    except (TypeError, ValueError):
        raise InputError(f"data.positive_values must be numbers, such as [211,212], not {given!r}.") from None
    if positive_values is not None and threshold is not None:
        raise InputError("data.positive_values and data.mask_threshold both define PV. Give only one.")
    if positive_values == [] or not all(map(math.isfinite, [*(positive_values or []), threshold or 0])):
        raise InputError("data.positive_values and data.mask_threshold need numbers: [211,212], or 127.")
    if positive_values:
        return MaskReading(tuple(positive_values), ignores_255=255 not in positive_values)
    return None if threshold is None else MaskReading(threshold=threshold)


def check_reading(reading: MaskReading, values: Set[float]) -> None:
    """Warn if a stated reading does not suit the ``values`` that the masks hold."""
    is_blurred = len(values) > 32
    if absent := set(reading.positive_values) - values:
        warn(f"data.positive_values names {listed(absent)}, which no mask holds. They hold {listed(values)}.")
    if is_blurred and reading.threshold is None:
        warn(
            "The masks hold many values, as blurred or JPEG ones do. If so, use data.mask_threshold instead."
        )
    elif is_blurred and not 0.1 <= (reading.threshold or 0) / (max(values) or 1) <= 0.9:
        warn(
            f"data.mask_threshold is {reading.threshold:g}, but the mask values go up to {max(values):g}. "
            f"Blurred and JPEG masks keep their area only with a threshold halfway, at {max(values) / 2:g}."
        )


def choose_reading(values_in: Mapping[Path, Set[float]], ignores_255: Callable[[], bool]) -> MaskReading:
    """Infer the reading from the values that each mask holds.

    Args:
        ignores_255: A function that says whether the rest of the data set shows that 255 is ignored. It is
            called only if these masks leave that open.
    """
    if odd := [path for path, values in values_in.items() if not values <= {0, 1, 255}]:
        found = set().union(*values_in.values())
        up_to = f" up to {max(found):g}" if len(found) > 8 else ""
        raise InputError(
            f"The masks hold the values {listed(found)}{up_to}, first "
            f"in {odd[0]}. Say which are PV: for class codes with data.positive_values=[A,B], and for JPEG "
            "or anti-aliased masks with data.mask_threshold=VALUE, halfway between background and PV."
        )
    with_1, with_255 = ([path for path, values in values_in.items() if value in values] for value in (1, 255))
    if with_255 and not with_1 and not ignores_255():
        return MaskReading((255,))
    if with_1 and with_255 and set(with_1).isdisjoint(with_255) and not ignores_255():
        warn(
            f"{with_1[0]} holds 1 and {with_255[0]} holds 255, but no mask holds both. 255 is ignored; "
            "if it means PV there, give data.positive_values=[1,255]."
        )
    return MaskReading((1,), ignores_255=True)
