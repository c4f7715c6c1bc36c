"""What the tiles' overlap and the bar of adaptive TTA cost in accuracy. Run it on the val scenes.

python -m benchmarks.tuning overlap|adaptive CHECKPOINT SCENE.tif…    labels in SCENE.geojson
"""

import contextlib
import io
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import geopandas
import numpy as np
import rasterio
import torch
from rasterio import Affine
from rasterio.features import geometry_mask

from benchmarks.vectorize import scene_iou
from pvlight import load_calibration, load_segmenter
from pvlight.cli import main
from pvlight.geo.colours import read_rgb
from pvlight.geo.ground import shape_at
from pvlight.models.devices import choose_dtype
from pvlight.inference.predictor import Predictor

BAND_PX = 32


def overlap(checkpoint: Path, *scenes: Path) -> None:
    """Two tiles meet on an array. The band about their seam is held against one tile centred on it."""
    record, cpu = load_calibration(checkpoint), torch.device("cpu")
    size, rng, counts = record.tile_size, np.random.default_rng(0), defaultdict(lambda: np.zeros(4))
    predictor = Predictor(load_segmenter(checkpoint), size, "none", cpu, choose_dtype("auto", cpu))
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
                with patch("pvlight.inference.tiling.least_overlap", return_value=min(pixels, size // 2)):
                    logits = predictor.logits_by_mode(rgb[:, rows, x - half : x + half])["none"]
                found = masks[pixels] = record.mask(logits[:, half - BAND_PX : half + BAND_PX]).numpy()
                others = truth[rows, x - BAND_PX : x + BAND_PX], masks[size]
                counts[pixels] += [
                    join(found, other).sum() for other in others for join in (np.minimum, np.maximum)
                ]
    for pixels, (a, b, c, d) in counts.items():
        print(f"overlap {pixels:3} px: IoU {a / b:.3f} with the labels, {c / d:.3f} with the centred tile")


def adaptive(checkpoint: Path, *scenes: Path) -> None:
    predict, seen = Predictor._predict, {}

    def remembered(self: Predictor, image: torch.Tensor, views: list) -> torch.Tensor:
        key = hash(image.numpy().tobytes()), *views
        if key not in seen:
            seen[key] = predict(self, image, views)
        return seen[key]

    for scene in scenes:
        seen.clear()
        for chance in (0, 0.05, 0.2):
            with (
                tempfile.TemporaryDirectory() as out,
                patch.object(Predictor, "_predict", remembered),
                patch("pvlight.jobs.prediction._least_chance", lambda one, *_, p=chance: logit_of(one, p)),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                main(["vectorize", str(scene), out, "--checkpoint", str(checkpoint), "--tta", "adaptive"])
                summary, score = (
                    json.loads(Path(out, "summary.json").read_bytes()),
                    scene_iou(Path(out), scene),
                )
            print(f"{scene.stem}, bar {chance}: {summary['refined_share']:.0%} refined, IoU {score:.4f}")


def logit_of(record, probability: float) -> float:
    return record.temperature * torch.tensor(float(probability)).logit(1e-30).item()


if __name__ == "__main__":
    {"overlap": overlap, "adaptive": adaptive}[sys.argv[1]](*map(Path, sys.argv[2:]))
