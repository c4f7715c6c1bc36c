"""Accuracy and speed of the outlines.

python -m benchmarks.outlines shapes            known shapes, beside two peers
python -m benchmarks.outlines speed             10,000 arrays, as a whole command
python -m benchmarks.outlines scene OUT LABELS  the folder of a `vectorize --probabilities`, against labels
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import cycle, islice
from pathlib import Path

import geopandas
import numpy as np
import rasterio
import rasterio.features
import shapely
from buildingregulariser import regularize_geodataframe
from shapely import Geometry, Polygon, affinity
from shapely.geometry import shape
from tabulate import tabulate

from benchmarks.shapes import SHAPES, field_of, placed
from pvlight.outlines.outliner import STYLES, Outliner

RECTILINEAR = ["rectangle", "L-shape", "skylight"]


def iou(one: Geometry, other: Geometry) -> float:
    return one.intersection(other).area / one.union(other).area


def vertices(polygons: object) -> int:
    rings = shapely.get_rings(shapely.get_parts(polygons))
    return int(shapely.get_num_coordinates(rings).sum()) - len(rings)


def staircases(mask: np.ndarray, **options: object) -> list[Polygon]:
    return [shape(one) for one, _ in rasterio.features.shapes(mask.astype(np.uint8), mask, **options)]


def regularised(staircase: Polygon, gsd: float) -> Polygon:
    """With the peer's defaults, but for a tolerance of 2.5 pixels: it advises 2 to 3."""
    metres = geopandas.GeoDataFrame(geometry=[affinity.scale(staircase, gsd, gsd, origin=(0, 0))], crs=25832)
    result = regularize_geodataframe(metres, simplify_tolerance=2.5 * gsd, num_cores=1).union_all()
    return affinity.scale(result, 1 / gsd, 1 / gsd, origin=(0, 0))


def known_shapes(seed: int) -> None:
    groups = {"rectilinear": RECTILINEAR} | {kind: [kind] for kind in SHAPES if kind not in RECTILINEAR}
    rows = []
    for group, kinds in groups.items():
        for gsd in (0.1, 0.2):
            rng, results = np.random.default_rng(seed), defaultdict(list)
            for kind in islice(cycle(kinds), 100):
                truth = placed(SHAPES[kind](rng), gsd, rng)
                field = field_of(truth, rng)
                (straight,), (traced,) = (Outliner(0.5, style=one).outline(field).polygons for one in STYLES)
                (staircase,) = staircases(field > 0.5)
                outlines = {"pvlight": straight, "pvlight, traced": traced}
                if group == "rectilinear":
                    outlines |= {"rasterio": staircase, "buildingregulariser": regularised(staircase, gsd)}
                for name, outline in outlines.items():
                    loss = iou(traced, truth) - iou(outline, truth)
                    results[name].append((iou(outline, truth), vertices(outline) == vertices(truth), loss))
            for name, result in results.items():
                overlap, right, loss = np.transpose(result)
                rows.append([group, gsd, name, overlap.mean(), f"{right.mean():.0%}", loss.max()])
    headers = ["shapes", "GSD", "outlines", "mean IoU", "right corners", "worst loss to the trace"]
    print(tabulate(rows, headers, floatfmt=("", ".1f", "", ".4f", "", ".4f")))


def speed(seed: int) -> None:
    rng, cell = np.random.default_rng(seed), 110
    fields = [field_of(placed(SHAPES[kind](rng), 0.2, rng), rng) for kind in islice(cycle(RECTILINEAR), 100)]
    row = np.hstack([np.pad(one, [(0, cell - side) for side in one.shape]) for one in fields]).astype(
        np.float32
    )
    place = {"crs": "EPSG:25832", "transform": rasterio.Affine(0.2, 0, 680_000, 0, -0.2, 5_400_000)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "field.tif")
        with rasterio.open(
            path, "w", width=100 * cell, height=100 * cell, count=1, dtype="float32", **place
        ) as file:
            file.write(np.tile(row, (100, 1)), 1)
        for formats in ("geojson", "geojson,gpkg,dxf,csv"):
            start = time.perf_counter()
            command = [sys.executable, "-m", "pvlight", "vectorize", path, folder]
            command += ["--mask", "--format", formats]
            subprocess.run(command, check=True, capture_output=True)
            arrays = json.loads(Path(folder, "summary.json").read_bytes())["arrays"]
            print(f"{arrays:,} arrays as {formats}: {time.perf_counter() - start:.1f} s")


def scene(out: Path, labels: Path) -> None:
    truth = geopandas.read_file(labels).make_valid().union_all()
    threshold = json.loads((out / "summary.json").read_bytes())["threshold"]
    with rasterio.open(out / "probabilities.tif") as file:
        stairs = [
            one for one in staircases(file.read(1) > threshold, transform=file.transform) if one.area >= 1
        ]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--mask", "--outline", "traced", "--threshold", str(threshold)]
        command = [sys.executable, "-m", "pvlight", "vectorize", out / "probabilities.tif", folder, *flags]
        subprocess.run(command, check=True, capture_output=True)
        traced = geopandas.read_file(Path(folder, "arrays.geojson")).geometry.array
    outlines = {
        "straight": geopandas.read_file(out / "arrays.geojson").geometry.array,
        "traced": traced,
        "staircase": stairs,
    }
    rows = [
        [
            name,
            len(found),
            shapely.is_valid(found).sum(),
            shapely.area(found).sum(),
            iou(shapely.union_all(found), truth),
            vertices(found),
        ]
        for name, found in outlines.items()
    ]
    print(tabulate(rows, ["outlines", "arrays", "valid", "m²", "IoU", "vertices"], floatfmt=".3f"))
    print(f"labelled: {truth.area:.0f} m²")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["shapes", "speed", "scene"])
    parser.add_argument("paths", type=Path, nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.part == "scene":
        scene(*arguments.paths)
    else:
        {"shapes": known_shapes, "speed": speed}[arguments.part](arguments.seed)
