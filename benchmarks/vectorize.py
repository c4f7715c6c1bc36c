"""Speed and memory of `pvlight vectorize`, as a whole command.

python -m benchmarks.vectorize speed CHECKPOINT INT8.onnx SCENE.tif…   beside MONAI; labels in SCENE.geojson
python -m benchmarks.vectorize start SCENE.tif MODEL…                  one small tile of the scene
python -m benchmarks.vectorize same CHECKPOINT FLOAT32.onnx SCENE.tif  the arrays of both
python -m benchmarks.vectorize masks                                   one sheet of 10,000² and ten
python -m benchmarks.vectorize memory CHECKPOINT SCENE.tif             the scene, and ten of it
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import geopandas
import numpy as np
import rasterio
import torch
import ttach
from monai.inferers import sliding_window_inference
from rasterio import Affine
from rasterio.windows import Window
from tabulate import tabulate

from benchmarks.measured import measured
from benchmarks.outlines import iou
from pvlight import load_calibration, load_segmenter, read_map
from pvlight.geo.ground import shape_at
from pvlight.geo.pixels import read_rgb
from pvlight.cli.launch import keep_freed_memory
from pvlight.inference.blender import mirror_into_nodata
from pvlight.models.devices import choose_dtype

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
main()
pathlib.Path(sys.argv[3], "network.txt").write_text(str(sum(seconds)))
"""


def vectorize(image: Path, out: Path, *flags: object) -> tuple[float, float, dict]:
    """Seconds, peak megabytes and the summary."""
    seconds, megabytes = measured(sys.executable, "-c", COMMAND, "vectorize", image, out, *flags)
    return seconds, megabytes, json.loads((out / "summary.json").read_bytes())


def scene_iou(out: Path, scene: Path) -> float:
    found, labelled = (
        geopandas.read_file(path) for path in (out / "arrays.geojson", scene.with_suffix(".geojson"))
    )
    return iou(found.union_all(), labelled.make_valid().union_all())


def save(path: Path, pixels: np.ndarray, transform: Affine, **profile: object) -> Path:
    count, height, width = pixels.shape
    profile |= {"count": count, "height": height, "width": width, "dtype": pixels.dtype, "tiled": True}
    with rasterio.open(
        path, "w", crs="EPSG:25832", transform=transform, compress="deflate", **profile
    ) as file:
        file.write(pixels)
    return path


@torch.inference_mode()
def peer(checkpoint: Path, scene: Path, out: Path) -> float:
    """The seconds of inference alone. Its logits then get pvlight's calibration and outlines."""
    keep_freed_memory()
    record = load_calibration(checkpoint, "d4")
    with rasterio.open(scene) as file:
        shape = shape_at(record.gsd, file.shape, file.res)
        transform = file.transform * Affine.scale(file.width / shape[1], file.height / shape[0])
    rgb, valid = read_rgb(scene, shape)
    network = ttach.SegmentationTTAWrapper(load_segmenter(checkpoint), ttach.aliases.d4_transform())
    image, start = torch.from_numpy(mirror_into_nodata(rgb, valid))[None] / 255, time.perf_counter()
    logits = sliding_window_inference(
        image, (record.tile_size,) * 2, 1, network, overlap=0.25, mode="gaussian"
    )
    seconds = time.perf_counter() - start
    field = save(out / "peer.tif", record.probabilities(logits[0]).numpy() * valid, transform)
    vectorize(field, out, "--mask", "--threshold", record.threshold)
    return seconds


def speed(out: Path, checkpoint: Path, int8: Path, *scenes: Path) -> None:
    runs = [
        ("int8", "adaptive", "auto"),
        ("int8", "d4", "auto"),
        ("torch", "adaptive", 32),
        ("torch", "d4", 32),
    ]
    if choose_dtype("auto", torch.device("cpu")) != torch.float32:
        runs.append(("torch", "adaptive", "bf16"))
    for scene in scenes:
        slow = peer(checkpoint, scene, out)
        rows = [["MONAI, ttach", "float32", slow, 1.0, scene_iou(out, scene)]]
        for kind, tta, precision in runs:
            flags = (
                "--checkpoint",
                int8 if kind == "int8" else checkpoint,
                "--tta",
                tta,
                "--precision",
                precision,
            )
            seconds, _, summary = vectorize(scene, out, *flags)
            network = float((out / "network.txt").read_text()) / seconds
            rows.append([tta, summary["precision"], seconds, slow / seconds, scene_iou(out, scene), network])
            rows[-1] += [summary["tiles"], summary["refined_share"]]
        headers = [scene.stem, "precision", "seconds", "times as fast", "IoU", "network", "tiles", "refined"]
        print(tabulate(rows, headers, floatfmt=("", "", ".1f", ".2f", ".4f", ".0%", "", ".0%")), flush=True)


def start(out: Path, scene: Path, *models: Path) -> None:
    """The models take turns, five times, on 400 × 400 pixels from the middle of the scene."""
    with rasterio.open(scene) as file:
        window = Window(file.width // 2 - 200, file.height // 2 - 200, 400, 400)
        tile = save(out / "tile.tif", file.read([1, 2, 3], window=window), file.window_transform(window))
    runs = [[vectorize(tile, out, "--checkpoint", model)[:2] for model in models] for _ in range(5)]
    for model, (seconds, megabytes) in zip(models, np.median(runs, axis=0), strict=True):
        print(f"{model}: {seconds:.2f} s, {megabytes:.0f} MB")


def same(out: Path, checkpoint: Path, exported: Path, scene: Path) -> None:
    areas = []
    for model in (checkpoint, exported):
        vectorize(scene, out, "--checkpoint", model, "--precision", 32)
        areas.append(read_map(out).arrays.area.to_numpy())
    print(f"{len(areas[0])} and {len(areas[1])} arrays")
    print(f"The areas differ by at most {np.abs(areas[1] / areas[0] - 1).max():.5%}.")


def growth(out: Path, sheets: list[Path], *flags: object) -> None:
    one, ten = (vectorize(image, out / "out", *flags) for image in (sheets[0], sheets[0].parent))
    for name, (seconds, megabytes, summary) in (("one", one), ("ten", ten)):
        tiles = f", {summary['tiles']} tiles" if "tiles" in summary else ""
        print(f"{name}: {seconds:.1f} s, {megabytes:.0f} MB, {summary['arrays']:,} arrays{tiles}")
    print(f"{ten[0] / one[0]:.2f} times the time, {ten[1] / one[1]:.3f} times the memory")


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


def memory(out: Path, checkpoint: Path, scene: Path) -> None:
    with rasterio.open(scene) as file:
        sheets = ten_sheets(out, read_rgb(scene)[0], file.transform)
    growth(out, sheets, "--checkpoint", checkpoint, "--tta", "none", "--precision", 32)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"speed": speed, "start": start, "same": same, "masks": masks, "memory": memory}[sys.argv[1]](
            Path(folder), *map(Path, sys.argv[2:])
        )
