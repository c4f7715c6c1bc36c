"""Speed and memory of `pvlight vectorize` as a whole command, on one sheet and on ten.

python -m benchmarks.vectorize masks              sheets of 10,000² px
python -m benchmarks.vectorize scene SCENE.tif    copies of the scene, with the built-in model
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
import torch
import ttach
from monai.inferers import sliding_window_inference
from rasterio import Affine

from benchmarks.measured import measured
from pvlight import load_calibration, load_segmenter
from pvlight.geo.ground import shape_at
from pvlight.geo.pixels import read_rgb
from pvlight.inference.allocator import keep_freed_memory
from pvlight.inference.blender import mirror_into_nodata

# This runs the command, and notes the seconds that the bare network takes of each core that runs one.
COMMAND = """
import pathlib, sys, time
from pvlight.cli import main
from pvlight.inference.model import Model

seconds, predictor = [], Model.predictor.func

def timed_predictor(model):
    backend = (result := predictor(model)).backend
    owner, name = (backend, "_run") if model.is_onnx else (backend.network, "forward")
    run = getattr(owner, name)

    def timed(images):
        start, logits = time.perf_counter(), run(images)
        seconds.append((time.perf_counter() - start) / backend.tiles_at_once)
        return logits

    setattr(owner, name, timed)
    return result

Model.predictor.func = timed_predictor
note = sys.argv.pop(1)
main()
pathlib.Path(note).write_text(str(sum(seconds)))
"""


class Run(NamedTuple):
    seconds: float
    megabytes: float
    network_share: float
    summary: dict


def vectorize(images: list[Path], out: Path, *flags: object) -> Run:
    with tempfile.NamedTemporaryFile("r") as note:
        command = [sys.executable, "-c", COMMAND, note.name, "vectorize", *images, out, *flags]
        seconds, megabytes = measured(*command)
        network_share = float(note.read()) / seconds
    return Run(seconds, megabytes, network_share, json.loads((out / "summary.json").read_bytes()))


def save(path: Path, pixels: np.ndarray, transform: Affine, valid: np.ndarray | None = None) -> Path:
    count, height, width = pixels.shape
    profile = {"count": count, "height": height, "width": width, "dtype": pixels.dtype, "tiled": True}
    profile |= {"crs": "EPSG:25832", "transform": transform, "compress": "deflate", "zlevel": 1}
    with rasterio.open(path, "w", **profile) as file:
        file.write(pixels)
        if valid is not None:
            file.write_mask(valid)
    return path


@torch.inference_mode()
def peer_seconds(checkpoint: Path, scenes: list[Path]) -> float:
    """Return the seconds that MONAI's sliding window takes with ttach's eight views, for inference alone."""
    keep_freed_memory()
    record, seconds = load_calibration(checkpoint), 0.0
    network = ttach.SegmentationTTAWrapper(load_segmenter(checkpoint), ttach.aliases.d4_transform())
    for scene in scenes:
        with rasterio.open(scene) as file:
            shape = shape_at(record.gsd, file.shape, file.res)
        image = torch.from_numpy(mirror_into_nodata(*read_rgb(scene, shape)))[None] / 255
        start = time.perf_counter()
        sliding_window_inference(image, (record.tile_size,) * 2, 1, network, overlap=0.25, mode="gaussian")
        seconds += time.perf_counter() - start
    return seconds


def growth(out: Path, sheets: list[Path], *flags: object) -> None:
    one, ten = (vectorize(images, out / "out", *flags) for images in (sheets[:1], sheets))
    for name, (seconds, megabytes, _, summary) in (("one", one), ("ten", ten)):
        tiles = f", {summary['tiles']} tiles" if "tiles" in summary else ""
        print(f"{name}: {seconds:.1f} s, {megabytes:.0f} MB, {summary['arrays']:,} arrays{tiles}")
    slower, larger = ten.seconds / one.seconds, ten.megabytes / one.megabytes
    print(f"{slower:.2f} times the time, {larger:.3f} times the memory")


def ten_sheets(out: Path, pixels: np.ndarray, transform: Affine) -> list[Path]:
    (out / "sheets").mkdir()
    height, width = pixels.shape[1:]
    return [
        save(
            out / "sheets" / f"{n}.tif",
            pixels,
            transform * Affine.translation(n % 5 * width, n // 5 * height),
        )
        for n in range(10)
    ]


def masks(out: Path) -> None:
    """Each sheet has about 1,000 arrays of 3 to 12 m a side, as a town's would."""
    rng, mask = np.random.default_rng(0), np.zeros((1, 10_000, 10_000), np.uint8)
    for (top, left), (height, width) in zip(
        rng.integers(10_000, size=(1000, 2)), rng.integers(30, 120, (1000, 2)), strict=True
    ):
        mask[0, top : top + height, left : left + width] = 1
    growth(out, ten_sheets(out, mask, Affine(0.1, 0, 680_000, 0, -0.1, 5_400_000)), "--mask")


def scene(out: Path, image: Path) -> None:
    with rasterio.open(image) as file:
        growth(out, ten_sheets(out, read_rgb(image)[0], file.transform))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"masks": masks, "scene": scene}[sys.argv[1]](Path(folder), *map(Path, sys.argv[2:]))
