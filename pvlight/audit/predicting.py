"""The one pass of the network over labelled tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import interpolate
from tqdm import tqdm

from pvlight.audit.logit_file import LogitFile
from pvlight.audit.worst_groups import KEPT_GROUPS, KEPT_TILES, GroupErrors, TilePreview
from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.groups import GroupCounts
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.data.masks import IGNORE_INDEX
from pvlight.data.tiles import Tile
from pvlight.geo.colours import read_rgb
from pvlight.inference.backend import Backend
from pvlight.inference.blending import logits_by_mode
from pvlight.inference.model import Model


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
