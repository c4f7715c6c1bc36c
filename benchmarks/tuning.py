"""What the tiles' overlap and the modes of TTA gain in accuracy. Run it on the val scenes.

python -m benchmarks.tuning overlap|modes CHECKPOINT SCENE.tif…    labels in SCENE.geojson
"""

import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import rasterio
import shapely
from rasterio import Affine
from rasterio.features import geometry_mask

from benchmarks.builtin import labels_of
from benchmarks.outlines import iou
from pvlight import load_model, vectorize
from pvlight.geo.ground import shape_at
from pvlight.geo.pixels import read_rgb

BAND_PX = 32


def overlap(checkpoint: str, *scenes: Path) -> None:
    """Two tiles meet on an array. The band about their seam is held against one tile centred on it."""
    model = load_model(checkpoint, tta="none")
    record = model.record
    size, rng, counts = record.tile_size, np.random.default_rng(0), defaultdict(lambda: np.zeros(4))
    for scene in scenes:
        with rasterio.open(scene) as file:
            shape = shape_at(record.gsd, file.shape, file.res)
            transform = file.transform * Affine.scale(file.width / shape[1], file.height / shape[0])
        rgb, labels = read_rgb(scene, shape)[0], labels_of(scene)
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


def modes(checkpoint: str, *scenes: Path) -> None:
    labels = shapely.union_all([labels_of(scene).union_all() for scene in scenes])
    for tta in ("none", "adaptive", "d4"):
        start, pv_map = time.perf_counter(), vectorize(scenes, checkpoint, tta=tta)
        seconds = time.perf_counter() - start
        print(f"{tta}: IoU {iou(pv_map.arrays.union_all(), labels):.3f} in {seconds:.1f} s")


if __name__ == "__main__":
    {"overlap": overlap, "modes": modes}[sys.argv[1]](sys.argv[2], *map(Path, sys.argv[3:]))
