"""The Brier score of the existence probabilities on held-back ground, beside that of a constant.

    python -m benchmarks.existence DATA/california california/best.ckpt
    python -m benchmarks.existence DATA/south-tyrol tyrol/best.ckpt DATA/scenes/*.tif DATA/scenes/val/*.tif

The checkpoint is calibrated on the val split. It is then scored on the test split or, if scenes are given, on
their maps. Each scene's labels lie beside it, as GeoJSON.

One constant is the share of real arrays in the calibration, which a user could know. The other is their share
on the held-back ground itself, which is the best constant in hindsight.
"""

import argparse
from pathlib import Path

import geopandas
import numpy as np
import pandas
import shapely
from tabulate import tabulate

import pvlight
from pvlight.audit.arrays import match

HEADERS = ["", "arrays", "real", "Brier score", "calibration's constant", "own constant"]


def row(name: str, arrays: int, real_share: float, brier: float, calibrations_share: float) -> list:
    own_constant = real_share * (1 - real_share)
    calibrations_constant = own_constant + (real_share - calibrations_share) ** 2
    return [name, arrays, real_share, brier, calibrations_constant, own_constant]


def mapped_arrays(scene: Path, model: pvlight.Model) -> pandas.DataFrame:
    """Map a scene, and return each array's existence probability and whether it is real."""
    arrays = pvlight.vectorize(scene, model).arrays
    labels = geopandas.read_file(scene.with_suffix(".geojson")).to_crs(arrays.crs).make_valid()
    is_real, _ = match(arrays.geometry.to_numpy(), shapely.get_parts(labels.union_all()))
    return pandas.DataFrame({"probability": arrays["existence_probability"], "is_real": is_real})


def main(data: Path, checkpoint: Path, scenes: list[Path], tta: str) -> None:
    calibration = pvlight.calibrate(data, checkpoint, tta=tta)
    share, rows = calibration.summary["arrays"]["precision"], []
    if scenes:
        maps = {scene.stem: mapped_arrays(scene, calibration.model) for scene in scenes}
        maps["all scenes"] = pandas.concat(maps.values())
        for name, arrays in maps.items():
            brier = np.mean((arrays["probability"] - arrays["is_real"]) ** 2)
            rows.append(row(name, len(arrays), arrays["is_real"].mean(), brier, share))
    else:
        test = pvlight.evaluate(data, calibration.model).summary["arrays"]
        rows.append(row("test split", test["found"], test["precision"], test["brier"], share))
    print(f"Calibrated on {calibration.summary['arrays']['found']} arrays, {share:.0%} of them real.")
    print(tabulate(rows, HEADERS, floatfmt=".3f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("scenes", type=Path, nargs="*")
    parser.add_argument("--tta", default="none")
    main(**vars(parser.parse_args()))
