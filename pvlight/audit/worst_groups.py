"""Finding the groups with the most wrong pixels, and keeping enough to show their worst tiles."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.scores import score
from pvlight.calibration.thresholds import confusion
from pvlight.data.tiles import Tile
from pvlight.geo.colours import read_rgb
from pvlight.reports.error_picture import error_picture

# The threshold is not known during the pass. Groups are therefore kept by their errors at a logit of 0,
# and many more are kept than are shown.
KEPT_GROUPS, KEPT_TILES = 64, 2
_SHOWN_GROUPS = 5
_MAX_SIDE = 320


@dataclass(frozen=True)
class TilePreview:
    """Evenly spaced pixels of a tile, and the number of wrong pixels in the whole tile."""

    tile: Tile
    logits: NDArray[np.float32]
    target: NDArray[np.uint8]
    errors: int

    @classmethod
    def of(cls, tile: Tile, logits: NDArray[np.float32], target: NDArray[np.uint8]) -> Self:
        stride, errors = math.ceil(max(target.shape) / _MAX_SIDE), int((target == (logits <= 0)).sum())
        return cls(tile, logits[::stride, ::stride].copy(), target[::stride, ::stride].copy(), errors)

    def picture(self, scaling: Scaling, threshold: float) -> Image.Image:
        rgb, _ = read_rgb(self.tile.image, (len(self.target), len(self.target[0])))
        return error_picture(rgb, self.target, scaling.probabilities(self.logits) > threshold)


@dataclass(frozen=True)
class GroupErrors:
    name: str
    tiles: int
    counts: LogitCounts
    previews: list[TilePreview]
    errors: int


def worst_groups(
    candidates: list[GroupErrors], scaling: Scaling, threshold: float
) -> list[tuple[dict[str, Any], list[Image.Image]]]:
    """Return the figures of the worst groups at ``threshold``, each with pictures of its worst tiles."""
    ranked = []
    for group in candidates:
        counts = group.counts.scaled(scaling)
        hits, false, missed = map(int, confusion(counts, threshold))
        if false + missed:
            figures = {
                "name": group.name,
                "tiles": group.tiles,
                "positive_pixels": hits + missed,
                "false_pixels": false,
                "missed_pixels": missed,
                "iou": hits / (hits + false + missed),
                "area_ratio": score(counts).area_ratio,
                "shown": [one.tile.image.name for one in group.previews],
            }
            ranked.append((false + missed, figures, group.previews))
    return [
        (figures, [one.picture(scaling, threshold) for one in previews])
        for _, figures, previews in sorted(ranked, key=lambda row: -row[0])[:_SHOWN_GROUPS]
    ]
