"""The one pass of the network over labelled tiles, and what is kept of it.

Keeping the tiles' logits on disk until the threshold that outlines them is known.
"""

import math
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import groupby
from operator import attrgetter
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageColor
from torch.nn.functional import interpolate
from tqdm import tqdm

from pvlight.calibration.counts import GroupCounts, LogitCounts
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.scores import confusion, score
from pvlight.data.dataset import Tile
from pvlight.data.masks import IGNORE_INDEX
from pvlight.geo.pixels import read_rgb
from pvlight.inference.blender import logits_by_mode
from pvlight.inference.model import Model
from pvlight.inference.predictor import Backend

OUTCOMES = {"found": "#56B4E9", "false": "#FF6A1F", "missed": "#F0E442"}


def error_picture(rgb: NDArray[np.uint8], target: NDArray[np.uint8], found: NDArray[np.bool_]) -> Image.Image:
    """Draw the tile ``rgb``, of shape (3, H, W), beside a copy that is coloured by outcome.

    Labels other than 0 and 1 are ignored, and drawn black.
    """
    photo = rgb.transpose(1, 2, 0)
    marked = np.where(target[..., None] <= 1, photo.mean(axis=2, keepdims=True) * 0.6, np.zeros(3))
    places = found & (target == 1), found & (target == 0), ~found & (target == 1)
    for colour, where in zip(OUTCOMES.values(), places, strict=True):
        marked[where] = ImageColor.getrgb(colour)
    gap = np.full((len(photo), 2, 3), 255)
    return Image.fromarray(np.hstack([photo, gap, marked]).astype(np.uint8))


class LogitFile:
    """A temporary file of logits. They are stored as float16, which is the grid that they are counted on."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._tiles: list[Tile] = []
        weakref.finalize(self, self._file.close)

    def add(self, tile: Tile, logits: NDArray[np.float32]) -> None:
        np.save(self._file, logits.clip(-6e4, 6e4).astype(np.float16))
        self._tiles.append(tile)

    def __iter__(self) -> Iterator[tuple[Tile, NDArray[np.float32]]]:
        self._file.seek(0)
        for tile in tqdm(self._tiles, desc="Outlining", unit="tile", leave=False, delay=2):
            yield tile, np.load(self._file).astype(np.float32)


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


@dataclass(frozen=True)
class Predictions:
    """What a pass keeps. ``totals`` and ``logits`` are by TTA mode, and the rest is of the mode ``tta``."""

    backend: Backend
    tta: str
    totals: dict[str, LogitCounts]
    logits: dict[str, LogitFile]
    groups: GroupCounts
    worst: list[GroupErrors]


def predict_tiles(model: Model, tiles: Sequence[Tile], modes: Sequence[str]) -> Predictions:
    """Count the logits of ``modes``, in memory that does not grow with the number of tiles or groups."""
    totals, files = {mode: _histogram() for mode in modes}, {mode: LogitFile() for mode in modes}
    worst: list[GroupErrors] = []

    def count_groups() -> Iterator[LogitCounts]:
        labelled = sorted((tile for tile in tiles if tile.pixels), key=attrgetter("group"))
        with tqdm(labelled, desc=f"Predicting ({model.tta})", unit="tile") as progress:
            for name, members in groupby(progress, key=attrgetter("group")):
                own, size, errors = _histogram(), 0, 0
                previews: list[TilePreview] = []
                for tile in members:
                    logits, target = _predict(model, tile, files)
                    for mode, histogram in (*totals.items(), (model.tta, own)):
                        histogram.update(torch.from_numpy(logits[mode]), torch.from_numpy(target))
                    preview = TilePreview.of(tile, logits[model.tta], target)
                    previews = nlargest(KEPT_TILES, [*previews, preview], key=attrgetter("errors"))
                    size, errors = size + 1, errors + preview.errors
                group = GroupErrors(name, size, filled_cells(own), previews, errors)
                worst[:] = nlargest(KEPT_GROUPS, [*worst, group], key=attrgetter("errors"))
                yield group.counts

    groups = GroupCounts.of(count_groups())
    counts = {mode: filled_cells(histogram) for mode, histogram in totals.items()}
    return Predictions(
        model.predictor.backend, model.tta, counts, files, groups, sorted(worst, key=attrgetter("name"))
    )


def _histogram() -> LogitHistogram:
    return LogitHistogram(IGNORE_INDEX, sync_on_compute=False)


def _predict(
    model: Model, tile: Tile, files: dict[str, LogitFile]
) -> tuple[dict[str, NDArray[np.float32]], NDArray[np.uint8]]:
    """Return the tile's logits by mode, and its target.

    The network sees the tile at its own resolution. The logits are then resampled to the mask's grid, so
    that labels are never resampled and each labelled pixel counts once.
    """
    _, target = tile.read(None)
    shape = tile.shape_at(model.gsd)
    logits = logits_by_mode(model.predictor, *read_rgb(tile.image, shape))
    for mode, file in files.items():
        file.add(tile, logits[mode])
        if shape != tile.shape:
            batch = torch.from_numpy(logits[mode])[None, None]
            logits[mode] = interpolate(batch, tile.shape, mode="bilinear", antialias=True)[0, 0].numpy()
    return logits, target
