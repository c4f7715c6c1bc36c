"""The one rule for which values of a mask mean PV, in a data set and in ``vectorize --mask``.

The user may state it, as positive values or as a threshold. Otherwise it is inferred only where that is safe:
from masks that hold nothing but 0, 1 and 255.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import reduce
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import label, maximum_filter

from pvlight.errors import InputError, listed, warn
from pvlight.geo.pixels import TRANSPARENT, brightness, is_colour, read_values
from pvlight.geo.windows import Window

IGNORE_INDEX = 255
"""In a decoded mask, the value of pixels that neither the loss nor any metric counts."""


@dataclass(frozen=True)
class MaskReading:
    """The rule that turns mask values into background, PV and ignored pixels.

    A pixel is PV if its value is above ``threshold`` or, without a threshold, among ``positive_values``. NaN
    is always ignored, and so are ``ignored_values``.
    """

    positive_values: tuple[float, ...] = ()
    threshold: float | None = None
    ignored_values: tuple[float, ...] = (TRANSPARENT,)

    def decode(self, values: NDArray) -> NDArray[np.uint8]:
        """Return 0 for background, 1 for PV and ``IGNORE_INDEX`` for ignored pixels."""
        if self.threshold is None:
            is_pv = _is_among(values, {code for one in self.positive_values for code in _meanings(one)})
        else:
            is_pv = brightness(values) > self.threshold
        is_ignored = np.isnan(values) | _is_among(values, self.ignored_values)
        return np.where(is_ignored, np.uint8(IGNORE_INDEX), is_pv)

    def with_background(self, values: Set[float]) -> Self:
        """Return this reading for a data set's ``values``. If none is background, the ignored ones are.

        That is so where PV is drawn on a transparent layer, or in black on white.
        """
        return self if 0 in self.decode(np.array([*values])) else replace(self, ignored_values=())

    def describe(self, values: Set[float]) -> str:
        """Describe in words how masks that hold ``values`` are read."""
        if self.threshold is not None:
            return f"values up to {self.threshold:g} are background, those above are PV"
        ignored = values & {*self.ignored_values}
        kinds = {
            "background": values - {*self.positive_values, *ignored},
            "PV": set(self.positive_values),
            "ignored": ignored,
        }
        return ", ".join(
            f"{_listed(own)} {'is' if len(own) == 1 else 'are'} {kind}" for kind, own in kinds.items() if own
        )


class Void(IntEnum):
    """The ways in which a mask may leave a pixel empty. Each can mean a gap, or be the mask's background."""

    NONE = 0
    ZERO = 1
    """The value 0, declared as nodata."""
    NODATA = 2
    """Any other nodata, NaN, or a value that is ignored."""
    TRANSPARENT = 3


# A void is the background if it makes up this share of what surrounds the arrays. Many tools declare 0 as
# nodata by default, also beside faint probabilities, so it needs less.
_BACKGROUND_SHARES = {Void.ZERO: 0.1, Void.NODATA: 0.6, Void.TRANSPARENT: 0.6}
# The surroundings reach beyond a blurred edge, and an island is as large as a block of houses at most.
_SURROUNDINGS_M, _LARGEST_ISLAND_M2 = 4, 20_000
# The surroundings of about twenty arrays settle it. So do a few windows without any void.
_ENOUGH_M2, _ENOUGH_WHOLE_WINDOWS = 4000, 4


def voids_in(values: NDArray, known: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Return the ``Void`` of each pixel, given those that are ``known`` to be PV or not."""
    voids = np.where(known, np.uint8(Void.NONE), np.uint8(Void.NODATA))
    voids[~known & (values == 0)] = Void.ZERO
    voids[values == TRANSPARENT] = Void.TRANSPARENT
    return voids


def background_voids(windows: Iterable[tuple[NDArray, NDArray, NDArray]], gsd: float) -> set[Void]:
    """Return the voids that are a mask's background, and so are ground that was searched.

    The background is what the arrays lie in, alone or on islands such as their roofs. A true gap touches few
    of them, and those on one side only.

    Args:
        windows: Parts of the mask, each as its values, which of them are PV, and their ``voids_in``. Only as
            many are read as it takes.
    """
    reach_px, whole_windows = max(2, round(_SURROUNDINGS_M / gsd)), 0
    around, anywhere = np.zeros(len(Void), int), np.zeros(len(Void), int)
    for values, is_pv, voids in windows:
        kinds = np.where((values == 0) & ~is_pv, np.uint8(Void.ZERO), voids)
        anywhere += np.bincount(kinds[~is_pv], minlength=len(Void))
        if voids.any():
            found = is_pv | _islands(voids == Void.NONE, _LARGEST_ISLAND_M2 / gsd**2)
            is_near = maximum_filter(found, 2 * reach_px + 1) & ~found
            around += np.bincount(kinds[is_near], minlength=len(Void))
        else:
            whole_windows += 1
        if around.sum() * gsd**2 > _ENOUGH_M2 or whole_windows == _ENOUGH_WHOLE_WINDOWS:
            break
    if not around.any():  # Without arrays, only a ground of zeros is known to be a background.
        return {Void.ZERO} if anywhere[Void.ZERO] > anywhere[Void.NONE] else set()
    shares = around / around.sum()
    return {void for void, least in _BACKGROUND_SHARES.items() if shares[void] >= least}


def _islands(known: NDArray[np.bool_], largest_px: float) -> NDArray[np.bool_]:
    """Return the small regions that lie wholly in voids. One alone may be all that was photographed."""
    regions, _ = label(known)
    is_island = np.bincount(regions.ravel()) <= largest_px
    is_island[np.r_[0, regions[0], regions[-1], regions[:, 0], regions[:, -1]]] = False
    return is_island[regions] & (is_island.sum() > 1)


def read_mask(path: Path, window: Window | None = None) -> NDArray:
    """Read a mask's values, with NaN for nodata.

    The values 0, 1 and 255 are kept even if they are declared as nodata, which many tools do by default.
    """
    values, nodata = read_values(path, window)
    nodata &= ~np.isin(values, (0, 1, 255))
    return np.where(nodata, np.nan, values) if nodata.any() else values


def distinct(values: NDArray) -> set[float]:
    """Return the different values. Over 256 cannot be class codes, so the first 256 and the largest do."""
    found = np.unique(values[values != 0])  # Most pixels are 0, and sorting them would take the most time.
    others = {*found[:256].tolist(), *found[-1:].tolist()}
    return others if values.all() else others | {0}


def stated_reading(given: Any, threshold: float | None) -> MaskReading | None:
    """Return the reading that the user's settings state, or None if they state none."""
    try:
        positive_values = None if given is None else [_parsed(value) for value in np.atleast_1d(given)]
    except (TypeError, ValueError):
        raise InputError(
            f"--positive-values must be numbers or colours, such as 211,212 or 0xff0000, not {given!r}."
        ) from None
    if positive_values is not None and threshold is not None:
        raise InputError("--positive-values and --mask-threshold both define PV. Give only one.")
    numbers = positive_values if threshold is None else [threshold]
    if numbers is None:
        return None
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError("--positive-values and --mask-threshold need numbers: 211,212, or 127.")
    if positive_values:
        return MaskReading(tuple(positive_values), None, tuple({255, TRANSPARENT} - {*positive_values}))
    return MaskReading(threshold=threshold)


def choose_reading(values_in: Mapping[Any, Set[float]], ignores_255: Callable[[], bool]) -> MaskReading:
    """Infer the reading from the values that each mask holds, by the mask's name.

    Args:
        ignores_255: A function that says whether the rest of the data set shows that 255 is ignored. It is
            called only if these masks leave that open.
    """
    if odd := [path for path, values in values_in.items() if not values <= {0, 1, 255, TRANSPARENT}]:
        found = set().union(*values_in.values()) - {TRANSPARENT}
        up_to = f" up to {brightness(np.array([*found])).max():g}" if len(found) > 8 else ""
        raise InputError(
            f"The masks hold the values {_listed(found)}{up_to}, first in {odd[0]}. Say which are PV: for "
            "class codes or colours, with --positive-values A,B. If all but 0 are PV, as with one "
            "colour or an id for each object, give --mask-threshold 0. JPEG and anti-aliased masks need "
            "that threshold halfway between background and PV."
        )
    with_1 = [path for path, values in values_in.items() if 1 in values]
    with_255 = [path for path, values in values_in.items() if 255 in values]
    if with_255 and not with_1 and not ignores_255():
        return MaskReading((255,))
    if with_1 and with_255 and set(with_1).isdisjoint(with_255) and not ignores_255():
        warn(
            f"{with_1[0]} holds 1 and {with_255[0]} holds 255, but no mask holds both. 255 is ignored; "
            "if it means PV there, give --positive-values 1,255."
        )
    return MaskReading((1,), None, (255, TRANSPARENT))


def check_reading(reading: MaskReading, values: Set[float]) -> None:
    """Warn if a stated reading does not suit the ``values`` that the masks hold."""
    values = values - {TRANSPARENT}
    top = brightness(np.array([*values])).max(initial=0)
    # Masks with an id for each object hold many values too, but seldom end at white.
    holds_ids = reading.threshold == 0 and top > 1 and top not in (255, 65535)
    is_blurred = len(values) > 32 and not holds_ids
    if absent := {one for one in reading.positive_values if values.isdisjoint(_meanings(one))}:
        warn(f"--positive-values names {_listed(absent)}, which no mask holds. They hold {_listed(values)}.")
    if is_blurred and reading.threshold is None:
        warn("The masks hold many values, as blurred or JPEG ones do. If so, use --mask-threshold instead.")
    elif is_blurred and not 0.1 <= (reading.threshold or 0) / (top or 1) <= 0.9:
        warn(
            f"--mask-threshold is {reading.threshold:g}, but the mask values go up to {top:g}. "
            f"Blurred and JPEG masks keep their area only with a threshold halfway, at {top / 2:g}."
        )


def check_pv_share(pv_pixels: int, pixels: int, stated: MaskReading | None, name: str) -> None:
    """Warn if most pixels are PV, unless the user has named the values that are."""
    if pv_pixels > pixels / 2 and not (stated and stated.positive_values):
        warn(
            f"{pv_pixels / pixels:.0%} of the pixels of {name} are read as PV. If the mask is inverted, as "
            "1-bit files that are tagged min-is-white are, give --positive-values 0."
        )


def warn_if_drawn_in_alpha(values: Set[float], name: str) -> None:
    """Warn if the masks hold nothing but black and transparent pixels."""
    if values == {0, TRANSPARENT}:
        warn(
            f"There is no PV in {name}: every pixel is black, or made transparent by an alpha or mask band. "
            "If the mask is drawn in the alpha band, give --positive-values 0."
        )


def _meanings(value: float) -> set[float]:
    """Return a stated value and, as Python makes a number of 0xff0000, the code of the colour it may be."""
    return {value, TRANSPARENT - value} if 255 < value < 2**24 else {value}


def _is_among(values: NDArray, few: Iterable[float]) -> NDArray[np.bool_]:
    """Return ``np.isin(values, few)`` without its copies, which take many times a mask's memory."""
    return reduce(np.logical_or, (values == one for one in few), np.zeros(values.shape, dtype=bool))


def _listed(values: Set[float]) -> str:
    """List values as ``positive_values`` takes them: numbers first, then colours."""
    plain = [one for one in sorted(values) if one != TRANSPARENT and not is_colour(one)]
    numbers = [f"{one:.15g}" if one % 1 == 0 else f"{one:g}" for one in plain]
    colours = [f"0x{int(TRANSPARENT - one):06x}" for one in sorted(values) if is_colour(one)]
    return listed([*numbers, *colours, *(["transparent"] if TRANSPARENT in values else [])])


def _parsed(given: Any) -> float:
    """Return the value of a number, or of a colour that is written as 0xRRGGBB or #RRGGBB."""
    colour = re.fullmatch("(?:0x|#)([0-9a-f]{6})", str(given).lower())
    if not colour:
        return float(given)
    red, green, blue = bytes.fromhex(colour[1])
    return red if red == green == blue else TRANSPARENT - int(colour[1], 16)
