"""Which mask values mean PV. That is decided once for a data set, never per tile."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pvlight.errors import InputError, listed, warn

IGNORE_INDEX = 255
"""In a decoded mask, the value of pixels that neither the loss nor any metric counts."""


@dataclass(frozen=True)
class MaskReading:
    """0 is background, ``pv`` is PV, and any other value is ignored."""

    pv: int
    description: str

    def decode(self, values: NDArray) -> NDArray[np.uint8]:
        mask = (values == self.pv).astype(np.uint8)
        mask[(values != self.pv) & (values != 0)] = IGNORE_INDEX
        return mask


def choose_reading(values_in: Mapping[Path, Set[float]]) -> MaskReading:
    """The reading of masks that hold these values."""
    for path, values in values_in.items():
        if not values <= {0, 1, 255}:
            raise InputError(
                f"The mask {path} holds the values {listed(values)}. "
                "Save masks without loss, as 0/1, as 0/255, or as 0/1 with 255 for pixels to ignore."
            )
    with_1, with_255 = ([path for path, values in values_in.items() if value in values] for value in (1, 255))
    if not with_255:
        return MaskReading(1, "0 is background, 1 is PV")
    if not with_1:
        return MaskReading(255, "0 is background, 255 is PV")
    if set(with_1).isdisjoint(with_255):
        warn(
            f"{with_1[0]} holds 1 and {with_255[0]} holds 255, but no mask holds both. 255 is ignored; "
            "if it means PV there, save all masks the same way."
        )
    return MaskReading(1, "0 is background, 1 is PV, 255 is ignored")
