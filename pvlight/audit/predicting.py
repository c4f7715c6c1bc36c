"""The pass through the network over labelled tiles."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import interpolate
from tqdm import tqdm

from pvlight.audit.spool import Spool
from pvlight.audit.suspects import KEPT_GROUPS, KEPT_TILES, Glimpse, Suspect, glimpse
from pvlight.calibration.groups import GroupCounts
from pvlight.calibration.counts import LogitCounts
from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.data.masks import IGNORE_INDEX
from pvlight.data.tiles import Tile
from pvlight.geo.colours import read_rgb
from pvlight.inference.predictor import Predictor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Counted:
    """``totals`` and ``logits`` are those of ``none`` and of the mode ``tta``. All else is that mode's."""

    tta: str
    totals: dict[str, LogitCounts]
    logits: dict[str, Spool]
    groups: GroupCounts
    suspects: list[Suspect]


def count_logits(predictor: Predictor, tiles: Sequence[Tile], gsd: float | None) -> Counted:
    """One pass, group by group, in memory that does not grow with the number of tiles or groups."""
    totals = {mode: _histogram() for mode in ("none", predictor.tta)}
    spools = {mode: Spool() for mode in totals}
    suspects: dict[str, tuple[int, Suspect]] = {}

    def groups() -> Iterator[LogitCounts]:
        labelled = sorted((tile for tile in tiles if tile.pixels), key=attrgetter("group"))
        with tqdm(labelled, desc=f"Predicting ({predictor.tta})", unit="tile") as progress:
            for name, members in groupby(progress, key=attrgetter("group")):
                own, size = _histogram(), 0
                worst: list[Glimpse] = []
                for tile in members:
                    logits, target = _predict(predictor, tile, gsd, spools)
                    for mode, histogram in (*totals.items(), (predictor.tta, own)):
                        histogram.update(logits[mode], torch.from_numpy(target))
                    seen = glimpse(tile, logits[predictor.tta], target)
                    worst, size = nlargest(KEPT_TILES, [*worst, seen], key=attrgetter("errors")), size + 1
                suspect = Suspect(name, size, filled_cells(own), worst)
                suspects[name] = suspect.errors, suspect
                if len(suspects) > KEPT_GROUPS:
                    del suspects[min(suspects, key=lambda key: suspects[key][0])]
                yield suspect.counts

    grouped = GroupCounts.of(groups())
    counts = {mode: filled_cells(histogram) for mode, histogram in totals.items()}
    return Counted(predictor.tta, counts, spools, grouped, [suspect for _, suspect in suspects.values()])


def _histogram() -> LogitHistogram:
    return LogitHistogram(IGNORE_INDEX, sync_on_compute=False)


def _predict(
    predictor: Predictor, tile: Tile, gsd: float | None, spools: dict[str, Spool]
) -> tuple[dict[str, Tensor], NDArray[np.uint8]]:
    """The logits by mode, and the target.

    The network sees the tile at ``gsd``. Its logits return to the mask's own grid, so that labels are never
    resampled and each labelled pixel counts once.
    """
    rgb, target = tile.read(None)
    shape = tile.shape_at(gsd)
    by_mode = predictor.logits_by_mode(rgb if shape == tile.shape else read_rgb(tile.image, shape)[0])
    for mode, logits in by_mode.items():
        spools[mode].add(tile, logits)
        if shape != tile.shape:
            by_mode[mode] = interpolate(logits[None, None], tile.shape, mode="bilinear", antialias=True)[0, 0]
    return by_mode, target


def say_resolution(tiles: Sequence[Tile], gsd: float | None) -> None:
    """Say what is assumed of the tiles' resolution, and what is done about it."""
    if gsd is None:
        log.info("No ground resolution is known for this model, so nothing is resampled. --gsd states one.")
        return
    if unstated := sum(tile.pixel_size is None for tile in tiles):
        log.info(
            "%d tiles state no ground resolution and are taken to have the model's, %g m.", unstated, gsd
        )
    if resampled := sum(tile.shape_at(gsd) != tile.shape for tile in tiles):
        log.info("%d tiles are resampled to the model's ground resolution, %g m.", resampled, gsd)
