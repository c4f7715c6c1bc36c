"""The pass through the network over labelled tiles."""

import logging
from collections.abc import Sequence

import torch
from torch.nn.functional import interpolate
from tqdm import tqdm

from pvlight.calibration.histogram import LogitCounts, LogitHistogram, filled_cells
from pvlight.data.masks import IGNORE_INDEX
from pvlight.data.tiles import Tile
from pvlight.geo.colours import read_rgb
from pvlight.models.predictor import Predictor

log = logging.getLogger(__name__)


def count_logits(predictor: Predictor, tiles: Sequence[Tile], gsd: float | None) -> dict[str, LogitCounts]:
    """Counts for ``none`` and for the predictor's TTA mode.

    The network sees each tile at ``gsd``. Its logits return to the mask's own grid, so that labels are never
    resampled and each labelled pixel counts once.
    """
    histograms = {
        mode: LogitHistogram(IGNORE_INDEX, sync_on_compute=False) for mode in ("none", predictor.tta)
    }
    for tile in tqdm(tiles, desc=f"Predicting ({predictor.tta})", unit="tile"):
        rgb, valid = read_rgb(tile.image)
        if (shape := tile.shape_at(gsd)) != tile.shape:
            rgb, _ = read_rgb(tile.image, shape)
        target = tile.target()
        target[~valid] = IGNORE_INDEX
        for mode, logits in predictor.logits_by_mode(rgb).items():
            if shape != tile.shape:
                logits = interpolate(logits[None, None], tile.shape, mode="bilinear", antialias=True)[0, 0]
            histograms[mode].update(logits, torch.from_numpy(target))
    return {mode: filled_cells(histogram) for mode, histogram in histograms.items()}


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
