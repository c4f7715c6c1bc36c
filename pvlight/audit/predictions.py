"""The one pass of the network over labelled tiles, and what is kept of it.

Pixels are counted, in total and by group, and a few tiles with many errors are kept for the report. Memory
does not grow with the number of tiles or groups.
"""

import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import interpolate
from tqdm import tqdm

from pvlight.calibration.counts import GroupCounts, LogitCounts
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.scores import confusion, score
from pvlight.calibration.tensors import LARGEST_LOGIT
from pvlight.data.dataset import Tile
from pvlight.data.masks import IGNORE_INDEX
from pvlight.geo.pixels import read_rgb
from pvlight.inference.blender import logits_by_mode
from pvlight.inference.model import Model

Logits = NDArray[np.float32]

# The threshold is not known during a calibration's pass. Groups are therefore kept by their errors at a logit
# of 0, and many more are kept than are shown.
_KEPT_GROUPS, _SHOWN_GROUPS = 64, 5
_TILES_PER_GROUP = 2
_PREVIEW_PX = 320


class Receiver(Protocol):
    """Takes each tile's logits, at the model's resolution."""

    def add(self, tile: Tile, logits: Logits) -> None: ...


class LogitFile:
    """A receiver that keeps the logits on disk, as float16, until a threshold to outline them is fitted."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._tiles: list[Tile] = []
        weakref.finalize(self, self._file.close)

    def add(self, tile: Tile, logits: Logits) -> None:
        np.save(self._file, logits.clip(-LARGEST_LOGIT, LARGEST_LOGIT).astype(np.float16))
        self._tiles.append(tile)

    def replay(self, receiver: Receiver) -> None:
        """Give ``receiver`` each tile's logits, in the order in which they came."""
        self._file.seek(0)
        for tile in tqdm(self._tiles, desc="Outlining", unit="tile", leave=False, delay=2):
            receiver.add(tile, np.load(self._file).astype(np.float32))


@dataclass(frozen=True)
class Preview:
    """Evenly spaced pixels of a tile, and the number of wrong pixels in the whole tile."""

    tile: Tile
    logits: Logits
    target: NDArray[np.uint8]
    errors: int


@dataclass(frozen=True)
class Group:
    """A group's counts and its wrong pixels at a logit of 0, with the tiles that have most of those."""

    name: str
    tiles: int
    counts: LogitCounts
    errors: int
    previews: list[Preview]


@dataclass(frozen=True)
class Predictions:
    """What a pass keeps. ``totals`` are by TTA mode, and the rest is of the model's own mode."""

    totals: dict[str, LogitCounts]
    groups: GroupCounts
    worst: list[Group]


class TileErrors(NamedTuple):
    """What the picture of a tile's errors is drawn from: RGB (3, H, W), the labels and the found pixels."""

    rgb: NDArray[np.uint8]
    target: NDArray[np.uint8]
    found: NDArray[np.bool_]


class WorstGroup(NamedTuple):
    """A group's entry in the summary, and the tiles that the report shows of it."""

    figures: dict[str, Any]
    tiles: list[TileErrors]


def predict_tiles(
    model: Model, tiles: Sequence[Tile], modes: Sequence[str], receivers: Mapping[str, Receiver] | None = None
) -> Predictions:
    """Predict the tiles, and count their pixels.

    Args:
        modes: The TTA modes to count. They are the model's own, and `none` at no further cost.
        receivers: By mode, who else needs the logits.
    """
    running = _Pass(model, modes, receivers or {})
    labelled = sorted((tile for tile in tiles if tile.pixels), key=attrgetter("group"))
    with tqdm(labelled, desc=f"Predicting ({model.tta})", unit="tile") as progress:
        groups = GroupCounts.of(running.count_groups(progress))
    totals = {mode: filled_cells(histogram) for mode, histogram in running.totals.items()}
    return Predictions(totals, groups, sorted(running.worst, key=attrgetter("name")))


def worst_groups(candidates: Sequence[Group], scaling: Scaling, threshold: float) -> list[WorstGroup]:
    """Return the groups with the most wrong pixels at ``threshold``, each with its worst tiles."""
    wrong = []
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
            wrong.append((false + missed, figures, group.previews))
    return [
        WorstGroup(figures, [_tile_errors(one, scaling, threshold) for one in previews])
        for _, figures, previews in nlargest(_SHOWN_GROUPS, wrong, key=lambda row: row[0])
    ]


class _Pass:
    """The running totals of a pass, and the groups with the most errors so far."""

    def __init__(self, model: Model, modes: Sequence[str], receivers: Mapping[str, Receiver]) -> None:
        self.model = model
        self.receivers = receivers
        self.totals = {mode: _histogram() for mode in modes}
        self.worst: list[Group] = []

    def count_groups(self, tiles: Iterable[Tile]) -> Iterator[LogitCounts]:
        """Yield the counts of each group in turn. The tiles are sorted by group."""
        for _, members in groupby(tiles, key=attrgetter("group")):
            group = self._count_group(members)
            self.worst = nlargest(_KEPT_GROUPS, [*self.worst, group], key=attrgetter("errors"))
            yield group.counts

    def _count_group(self, members: Iterable[Tile]) -> Group:
        own = _histogram()
        tiles = errors = 0
        previews: list[Preview] = []
        for tile in members:
            _, target = tile.read(None)
            logits = self._predict(tile)
            labels = torch.from_numpy(target)
            for mode, histogram in self.totals.items():
                histogram.update(torch.from_numpy(logits[mode]), labels)
            own.update(torch.from_numpy(logits[self.model.tta]), labels)
            preview = _preview(tile, logits[self.model.tta], target)
            previews = nlargest(_TILES_PER_GROUP, [*previews, preview], key=attrgetter("errors"))
            tiles += 1
            errors += preview.errors
        return Group(previews[0].tile.group_label, tiles, filled_cells(own), errors, previews)

    def _predict(self, tile: Tile) -> dict[str, Logits]:
        """Return the tile's logits by mode, on the grid of its mask.

        The network sees the tile at the model's resolution. The logits are resampled back, so that labels are
        never resampled and each labelled pixel counts once.
        """
        logits = logits_by_mode(self.model.predictor, *read_rgb(tile.image, tile.shape_at(self.model.gsd)))
        for mode, receiver in self.receivers.items():
            receiver.add(tile, logits[mode])
        return {mode: _resampled(logits[mode], tile.shape) for mode in self.totals}


def _histogram() -> LogitHistogram:
    return LogitHistogram(IGNORE_INDEX, sync_on_compute=False)


def _resampled(logits: Logits, shape: tuple[int, int]) -> Logits:
    if logits.shape == shape:
        return logits
    batch = torch.from_numpy(logits)[None, None]
    return interpolate(batch, shape, mode="bilinear", antialias=True)[0, 0].numpy()


def _preview(tile: Tile, logits: Logits, target: NDArray[np.uint8]) -> Preview:
    errors = np.count_nonzero(np.where(logits > 0, target == 0, target == 1))
    stride = math.ceil(max(target.shape) / _PREVIEW_PX)
    return Preview(tile, logits[::stride, ::stride].copy(), target[::stride, ::stride].copy(), int(errors))


def _tile_errors(preview: Preview, scaling: Scaling, threshold: float) -> TileErrors:
    height, width = preview.target.shape
    rgb, _ = read_rgb(preview.tile.image, (height, width))
    return TileErrors(rgb, preview.target, scaling.probabilities(preview.logits) > threshold)
