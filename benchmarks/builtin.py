"""The built-in model's accuracy and speed, with no option set.

python -m benchmarks.builtin DATA [--peer CHECKPOINT INT8.onnx] [--only PART…]

DATA holds the folders that docs/benchmarks.md describes. The peer is a model of South Tyrol, and its export.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import rasterio
import shapely
from PIL import Image
from rasterio import Affine
from rasterio.enums import Resampling
from tabulate import tabulate

import pvlight
from benchmarks.vectorize import peer_seconds, save, vectorize
from scripts.train_builtin import implied_area_m2

# Chips are laid out with this much nodata between them, so that no array runs from one into the next.
GAP_PX = 24


def labels_of(scene: Path) -> geopandas.GeoSeries:
    return geopandas.read_file(scene.with_suffix(".geojson")).make_valid()


def agreement(arrays: geopandas.GeoDataFrame, scenes: list[Path]) -> list:
    """The IoU, the labelled arrays of which at least half is outlined, and the ratio of the areas."""
    labels = pd.concat(map(labels_of, scenes))
    found, labelled = arrays.union_all(), labels.union_all()
    count = (labels.intersection(found).area >= labels.area / 2).sum()
    iou = (found & labelled).area / (found | labelled).area
    return [iou, f"{count} of {len(labels)} ({count / len(labels):.0%})", found.area / labelled.area]


def scenes(data: Path, work: Path) -> None:
    rows = []
    for split, folder in (("test", data / "scenes"), ("val", data / "scenes" / "val")):
        paths = sorted(folder.glob("*.tif"))
        arrays = pvlight.vectorize(paths).arrays
        rows.append([f"{split}, as one map", *agreement(arrays, paths)])
        for path in paths:
            with rasterio.open(path) as file:
                rows.append(
                    [path.stem, *agreement(arrays[arrays.intersects(shapely.box(*file.bounds))], [path])]
                )
    print(tabulate(rows, ["South Tyrol", "IoU", "found", "area over the labels'"], floatfmt=".3f"))


def resolutions(data: Path, work: Path) -> None:
    """The test scenes have 15 cm, so the finer copies hold no more detail than they do."""
    paths, rows = sorted((data / "scenes").glob("*.tif")), []
    for gsd in (0.05, 0.1, 0.2, 0.3, 0.4):
        for path in paths:
            with rasterio.open(path) as file:
                shape = tuple(round(side * file.res[0] / gsd) for side in file.shape)
                method = Resampling.average if gsd > file.res[0] else Resampling.bilinear
                rgb = file.read([1, 2, 3], out_shape=shape, resampling=method)
                scale = Affine.scale(file.width / shape[1], file.height / shape[0])
                save(work / path.name, rgb, file.transform * scale, file.read_masks(1, out_shape=shape))
        arrays = pd.concat(pvlight.vectorize(work / path.name).arrays for path in paths)
        rows.append([f"{100 * gsd:.0f} cm", *agreement(arrays, paths)])
    print(tabulate(rows, ["test scenes at", "IoU", "found", "area over the labels'"], floatfmt=".3f"))


def totals_by_chip(chips: list[Path], gsd: float, work: Path) -> pd.DataFrame:
    """Map the chips as one image, and return the `area_m2` and the `kwp` of the outlines in each."""
    pictures = [np.array(Image.open(chip).convert("RGB")) for chip in chips]
    step = max(max(picture.shape) for picture in pictures) + GAP_PX
    columns = int(np.ceil(np.sqrt(len(chips))))
    rgb = np.zeros((columns * step, columns * step, 3), np.uint8)
    valid = np.zeros(rgb.shape[:2], bool)
    for number, picture in enumerate(pictures):
        top, left = step * (number // columns), step * (number % columns)
        place = np.s_[top : top + picture.shape[0], left : left + picture.shape[1]]
        rgb[place], valid[place] = picture, True
    transform = Affine(gsd, 0, 680_000, 0, -gsd, 5_400_000)
    arrays = pvlight.vectorize(save(work / "chips.tif", rgb.transpose(2, 0, 1), transform, valid)).arrays
    x, y = ~transform * (arrays.centroid.x, arrays.centroid.y)
    chip = (y // step * columns + x // step).astype(int)
    return pd.DataFrame({name: np.bincount(chip, arrays[name], len(chips)) for name in ("area_m2", "kwp")})


def bern(data: Path, work: Path) -> None:
    register = pd.read_csv(data / "bern" / "register.csv")
    for split in ("val", "test"):
        plants = register[(register.split == split) & (register.kwp <= 20) & (register.last_year < 2023)]
        totals = totals_by_chip([data / "bern" / name for name in plants.image], 0.2, work)
        outlined = totals["area_m2"].to_numpy()
        ratios = outlined / implied_area_m2(plants)
        print(
            f"Bern {split}, {len(plants)} plants: {np.mean(outlined > 0):.1%} have an outline, "
            f"{np.mean(ratios > 0.25):.1%} at least a quarter of the implied area, and "
            f"{np.mean(abs(ratios - 1) <= 0.25):.1%} are within 25% of it. Median: {ratios.median():.2f}."
        )
        power = totals["kwp"].to_numpy() / plants.kwp
        years = pd.cut(plants.last_year, [0, 2014, 2018, 2022], labels=["to 2014", "to 2018", "to 2022"])
        rows = power.groupby(years, observed=True).agg(["size", "median"])
        rows.index = rows.index.astype(str)
        rows.loc["all"] = len(power), power.median()
        print(tabulate(rows, ["last year", "plants", "median kWp over the register's"], floatfmt=".3g"))


def no_pv(data: Path, work: Path) -> None:
    chips = sorted((data / "no-pv" / "val" / "images").glob("*.jpg"))
    ground_m2 = sum(np.prod(Image.open(chip).size) for chip in chips) * 0.3**2
    outlined_m2 = totals_by_chip(chips, 0.3, work)["area_m2"].sum()
    print(f"no-pv val: {outlined_m2 / ground_m2:.4%} of the pixels are PV.")


def tiles(data: Path, work: Path) -> None:
    rows = []
    for name, split, gsd in (
        ("california", "test", 0.3),
        ("south-tyrol", "test", 0.137),
        ("jiangsu", "train", 0.1),
    ):
        audit = pvlight.evaluate(data / name, "builtin", split=split, gsd=gsd).summary
        scores = audit["methods"][audit["method"]]
        figures = [scores["ece"], scores["foreground_ece"], scores["area_ratio"]]
        rows.append([f"{name} {split}", audit["threshold"]["iou"], *figures])
    headers = ["tiles", "IoU", "ECE", "foreground ECE", "area ratio"]
    print(tabulate(rows, headers, floatfmt=("", ".3f", ".2%", ".1%", ".2f")))


def speed(data: Path, work: Path, checkpoint: Path, int8: Path) -> None:
    """Time the whole command on the six scenes, and on a square kilometre that is made of one of them."""
    paths, rows = sorted((data / "scenes").rglob("*.tif")), []
    for name, flags in (("built-in", []), ("int8, adaptive", ["--checkpoint", int8, "--tta", "adaptive"])):
        run = vectorize(paths, work / name, *flags)
        rows.append([name, run.seconds, run.megabytes, run.network_share, run.summary["refined_share"]])
    rows = [[name, seconds, seconds / rows[0][1], *others] for name, seconds, *others in rows]
    headers = ["six scenes", "seconds", "over the built-in's", "MB", "network", "refined"]
    print(tabulate(rows, headers, floatfmt=("", ".1f", ".1f", ".0f", ".0%", ".0%")))

    # The peer takes minutes for a scene, so it gets only the smallest.
    scene = [data / "scenes" / "site01.tif"]
    own, peer = vectorize(scene, work / "site01").seconds, peer_seconds(checkpoint, scene)
    print(f"site01: {own:.1f} s. MONAI with ttach takes {peer:.1f} s, which is {peer / own:.1f} times that.")

    with rasterio.open(data / "scenes" / "site07.tif") as file:
        side = round(1000 / file.res[0])
        middle = file.read([1, 2, 3])[
            :, file.height // 4 : -file.height // 4, file.width // 4 : -file.width // 4
        ]
        rgb = np.pad(middle, [(0, 0), (0, side), (0, side)], "symmetric")[:, :side, :side]
        run = vectorize([save(work / "km2.tif", rgb, file.transform)], work / "km2")
    print(
        f"1 km² with {run.summary['arrays']} arrays: {run.seconds:.1f} s, {run.megabytes:.0f} MB, "
        f"{run.network_share:.0%} network. 1,000 such commands take {run.seconds / 3.6:.1f} hours."
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scenes, resolutions, bern, no_pv, tiles)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--peer", nargs=2, type=Path)
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pvlight.PvlightWarning)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            parts[name](arguments.data, Path(folder))
        if arguments.peer:
            speed(arguments.data, Path(folder), *arguments.peer)
