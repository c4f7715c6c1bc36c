"""Each method's summed area and foreground ECE on a whole scene, whose PV share is not the calibration's.

    python -m benchmarks.pv_share CHECKPOINT OUT LABELS

OUT is the folder of `pvlight vectorize --checkpoint CHECKPOINT --method temperature --probabilities`.
"""

import json
import sys
from pathlib import Path

import geopandas
import numpy as np
import rasterio
import torch
from rasterio.features import geometry_mask

from pvlight import LogitHistogram, load_calibration
from pvlight.calibration.histogram import filled_cells
from pvlight.calibration.scores import score


def main(checkpoint: Path, out: Path, labels: Path) -> None:
    record = load_calibration(checkpoint, json.loads((out / "summary.json").read_bytes())["record_tta"])
    with rasterio.open(out / "probabilities.tif") as file:
        polygons = geopandas.read_file(labels).to_crs(file.crs).geometry
        probabilities, target = file.read(1), geometry_mask(polygons, file.shape, file.transform, invert=True)
    valid, histogram = ~np.isnan(probabilities), LogitHistogram()
    logits = torch.from_numpy(probabilities[valid]).logit(1e-12) * record.temperature
    histogram.update(logits, torch.from_numpy(target[valid]))
    counts = filled_cells(histogram)
    print(
        "PV share: {:.2%}, calibrated on {:.2%}".format(
            *(c.positive_pixels / c.pixels for c in (counts, record))
        )
    )
    for method in record.methods:
        scores = score(counts.scaled(record.scaling(method)))
        print(f"{method:12} area ratio {scores.area_ratio:.2f}, foreground ECE {scores.foreground_ece:.1%}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
