"""The groups with the most wrong pixels, and what is kept to show their worst tiles."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.scalers import Scaler
from pvlight.calibration.scores import score
from pvlight.calibration.thresholds import confusion
from pvlight.data.tiles import Tile
from pvlight.geo.colours import read_rgb
from pvlight.reports.error_picture import error_picture

# The threshold is not known during the pass, so many more are kept, by their errors at z = 0, than are shown.
KEPT_GROUPS, KEPT_TILES = 64, 2
_SHOWN_GROUPS = 5
_MAX_SIDE = 320


@dataclass(frozen=True)
class Glimpse:
    """Evenly spaced pixels of a tile."""

    tile: Tile
    logits: Tensor
    target: NDArray[np.uint8]
    errors: int


def glimpse(tile: Tile, logits: Tensor, target: NDArray[np.uint8]) -> Glimpse:
    stride = math.ceil(max(target.shape) / _MAX_SIDE)
    errors = int((target == (logits <= 0).numpy()).sum())
    return Glimpse(tile, logits[::stride, ::stride].clone(), target[::stride, ::stride].copy(), errors)


@dataclass(frozen=True)
class Suspect:
    name: str
    tiles: int
    counts: LogitCounts
    glimpses: list[Glimpse]

    @property
    def errors(self) -> int:
        _, false, missed = confusion(self.counts, 0.5)
        return int(false + missed)


@dataclass(frozen=True)
class WorstGroup:
    """``shown`` are the file names of its worst tiles."""

    name: str
    tiles: int
    positive_pixels: int
    false_pixels: int
    missed_pixels: int
    iou: float
    area_ratio: float | None
    shown: list[str]


def worst_groups(
    suspects: list[Suspect], scaler: Scaler, threshold: float
) -> list[tuple[WorstGroup, list[Image.Image]]]:
    """Those with the most wrong pixels at ``threshold``, each with the pictures of its worst tiles."""
    ranked = []
    for suspect in suspects:
        counts = suspect.counts.scaled(scaler)
        hits, false, missed = map(int, confusion(counts, threshold))
        if false + missed:
            iou, shown = hits / (hits + false + missed), [one.tile.image.name for one in suspect.glimpses]
            group = WorstGroup(
                suspect.name,
                suspect.tiles,
                hits + missed,
                false,
                missed,
                iou,
                score(counts).area_ratio,
                shown,
            )
            ranked.append((group, suspect.glimpses))
    ranked.sort(key=lambda pair: -pair[0].false_pixels - pair[0].missed_pixels)

    def picture(one: Glimpse) -> Image.Image:
        rgb, _ = read_rgb(one.tile.image, (len(one.target), len(one.target[0])))
        return error_picture(rgb, one.target, (torch.sigmoid(scaler(one.logits)) > threshold).numpy())

    return [(group, [picture(one) for one in glimpses]) for group, glimpses in ranked[:_SHOWN_GROUPS]]
