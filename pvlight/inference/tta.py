"""Test-time augmentation (TTA): the symmetries of a square that each mode averages over."""

from types import ModuleType
from typing import NamedTuple

from pvlight.inference.backend import Array


class View(NamedTuple):
    """An optional left-right mirroring, followed by quarter turns. ``xp`` is the images' array library."""

    mirrored: bool
    turns: int

    def apply(self, xp: ModuleType, images: Array) -> Array:
        return xp.rot90(xp.flip(images, (-1,)) if self.mirrored else images, self.turns, (-2, -1))

    def undo(self, xp: ModuleType, images: Array) -> Array:
        images = xp.rot90(images, -self.turns, (-2, -1))
        return xp.flip(images, (-1,)) if self.mirrored else images


# Every mode starts with the unchanged view, so one pass also gives the logits of `none`.
VIEWS = {
    "none": [View(False, 0)],
    "flips": [View(mirrored, turns) for mirrored in (False, True) for turns in (0, 2)],
    "rot4": [View(False, turns) for turns in range(4)],
    "d4": [View(mirrored, turns) for mirrored in (False, True) for turns in range(4)],
}
ADAPTIVE = "adaptive"
"""The mode that uses the views of d4 where there might be PV, and only the first view elsewhere."""
VIEWS[ADAPTIVE] = VIEWS["d4"]
