"""What overlap, the bar of adaptive TTA and stopping early cost in accuracy. Run it on the val scenes.

python -m benchmarks.tuning overlap|adaptive|early CHECKPOINT SCENE.tif…    labels in SCENE.geojson
"""

import sys
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import geopandas
import numpy as np
import rasterio
from rasterio import Affine
from rasterio.features import geometry_mask

from benchmarks.outlines import iou
from pvlight import load_model, vectorize
from pvlight.geo.ground import shape_at
from pvlight.geo.pixels import read_rgb
from pvlight.inference.existence import raw_cut
from pvlight.inference.predictor import VIEWS, TilePredictor, windows_around

BAND_PX = 32


def overlap(checkpoint: Path, *scenes: Path) -> None:
    """Two tiles meet on an array. The band about their seam is held against one tile centred on it."""
    model = load_model(checkpoint, tta="none")
    record = model.record
    size, rng, counts = record.tile_size, np.random.default_rng(0), defaultdict(lambda: np.zeros(4))
    for scene in scenes:
        with rasterio.open(scene) as file:
            shape = shape_at(record.gsd, file.shape, file.res)
            transform = file.transform * Affine.scale(file.width / shape[1], file.height / shape[0])
        rgb, labels = read_rgb(scene, shape)[0], geopandas.read_file(scene.with_suffix(".geojson")).geometry
        truth = geometry_mask(labels, shape, transform, invert=True)
        places = np.array([~transform * point.coords[0] for point in labels.representative_point()]).astype(
            int
        )
        for x, y in rng.permutation(places[(size <= places[:, 0]) & (places[:, 0] <= shape[1] - size)])[:15]:
            top = min(max(0, y - size // 2), shape[0] - size)
            rows, masks = slice(top, top + size), {}
            for pixels in (size, 2, size // 40, size // 20, size // 10, size // 4):
                half = size - pixels // 2
                with patch("pvlight.inference.blender.least_overlap", return_value=min(pixels, size // 2)):
                    probabilities = model.probabilities(rgb[:, rows, x - half : x + half])
                found = masks[pixels] = probabilities[:, half - BAND_PX : half + BAND_PX] > model.threshold
                others = truth[rows, x - BAND_PX : x + BAND_PX], masks[size]
                counts[pixels] += [
                    join(found, other).sum() for other in others for join in (np.minimum, np.maximum)
                ]
    for pixels, (a, b, c, d) in counts.items():
        print(f"overlap {pixels:3} px: IoU {a / b:.3f} with the labels, {c / d:.3f} with the centred tile")


def adaptive(checkpoint: Path, *scenes: Path) -> None:
    for scene in scenes:
        labels = geopandas.read_file(scene.with_suffix(".geojson")).make_valid().union_all()
        for bar in (0, 0.05, 0.2):
            with patch("pvlight.inference.model._CANDIDATE_PROBABILITY", bar):
                pv_map = vectorize(scene, checkpoint, tta="adaptive")
            score, refined = iou(pv_map.arrays.union_all(), labels), pv_map.summary["refined_share"]
            print(f"{scene.stem}, bar {bar}: {refined:.0%} refined, IoU {score:.4f}")


def early(checkpoint: Path, *scenes: Path) -> None:
    """Stopping in each window whose first two views differ in under a tenth of its PV pixels."""
    model, views = (
        load_model(checkpoint, tta="adaptive"),
        sorted(VIEWS["d4"], key=lambda view: view.turns % 2),
    )
    cut = raw_cut(model.record, model.record.method, model.threshold)

    def refine(predictor, image, first, weights, bar):
        counts.append([first.size, 0, 0, 0])
        windows = windows_around((first > bar) & (weights > 0.1))
        for window in [np.s_[:, :]] if windows is None else windows:
            logits = np.concatenate(
                [predictor._predict(image[:, *window], one) for one in (views[:4], views[4:])]
            )
            one, other, both, every = (
                (part.mean(0) - logits[0] + first[window] > cut) & (weights[window] > 0.1)
                for part in (logits[:1], logits[1:2], logits[:2], logits)
            )
            stops = (one ^ other).sum() < 0.1 * (one | other).sum()
            counts.append([8 * one.size, 6 * one.size * stops, every.sum(), (both ^ every).sum() * stops])
        return first, 0

    for scene in scenes:
        counts = []
        with patch.object(TilePredictor, "_refine_windows", refine):
            vectorize(scene, model)
        work, saved, pv, changed = np.sum(counts, axis=0)
        print(f"{scene.stem}: {saved / work:.0%} less work for the network, {changed / pv:.1%} of PV changed")


if __name__ == "__main__":
    {"overlap": overlap, "adaptive": adaptive, "early": early}[sys.argv[1]](*map(Path, sys.argv[2:]))
