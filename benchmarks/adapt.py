"""What `adapt` gains on scenes that it has not seen, after one default check of other scenes.

python -m benchmarks.adapt DATA [--checkpoint FILE] [--out FOLDER]

DATA holds the folders that docs/benchmarks.md describes. The val scenes are mapped and checked, with their
labels in place of a person, and the test scenes are scored.
"""

import argparse
import logging
import tempfile
import time
import warnings
from pathlib import Path

import geopandas
import pandas as pd
from tabulate import tabulate

import pvlight
from benchmarks.builtin import agreement, labels_of


def checked(pv_map: pvlight.PVMap, scenes: list[Path]) -> pvlight.Review:
    review = pvlight.draw_sample(pv_map)
    labels = geopandas.GeoDataFrame(geometry=pd.concat(map(labels_of, scenes), ignore_index=True))
    review.arrays = labels.to_crs(review.plots.crs).clip(review.plots, keep_geom_type=True)
    review.plots["checked"] = True
    return review


def main(data: Path, start: str, out: Path) -> None:
    val, test = (sorted(folder.glob("*.tif")) for folder in (data / "scenes" / "val", data / "scenes"))
    pv_map = pvlight.vectorize(val, start)
    review = checked(pv_map, val)
    wall, cpu = time.perf_counter(), time.process_time()
    pvlight.adapt(pv_map, review, out, val)
    print(f"{review}: {time.perf_counter() - wall:.0f} s, and {time.process_time() - cpu:.0f} CPU seconds.")

    models = {"before": start, "model.onnx": out / "model.onnx", "best.ckpt": out / "best.ckpt"}
    rows = [[name, *agreement(pvlight.vectorize(test, model).arrays, test)] for name, model in models.items()]
    print(tabulate(rows, ["test scenes", "IoU", "found", "area over the labels'"], floatfmt=".3f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--checkpoint", default="builtin")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pvlight.review.adapt").setLevel(logging.INFO)
    warnings.simplefilter("default", pvlight.PvlightWarning)
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.data, arguments.checkpoint, arguments.out or Path(folder))
