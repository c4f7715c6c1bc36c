"""Test-time augmentation: the symmetries of a square."""

from typing import NamedTuple

from torch import Tensor


class View(NamedTuple):
    """A left-right mirroring or none, then quarter turns."""

    mirrored: bool
    turns: int

    def apply(self, images: Tensor) -> Tensor:
        return (images.flip(-1) if self.mirrored else images).rot90(self.turns, (-2, -1))

    def undo(self, images: Tensor) -> Tensor:
        images = images.rot90(-self.turns, (-2, -1))
        return images.flip(-1) if self.mirrored else images


# Every mode starts with the unchanged view, so one pass gives its logits and those of `none`.
VIEWS = {
    "none": [View(False, 0)],
    "flips": [View(mirrored, turns) for mirrored in (False, True) for turns in (0, 2)],
    "rot4": [View(False, turns) for turns in range(4)],
    "d4": [View(mirrored, turns) for mirrored in (False, True) for turns in range(4)],
}
ADAPTIVE = "adaptive"
"""The views of d4 where there might be PV, and the first alone elsewhere."""
VIEWS[ADAPTIVE] = VIEWS["d4"]
