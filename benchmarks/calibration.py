"""pvlight's metrics and temperature fit beside their peers, on 28.5 million stand-in pixels.

    python -m benchmarks.calibration DATA/audit-bins.json

Memory is the rise of the process's peak resident size, which needs Linux.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from scipy.special import expit
from sklearn.calibration import _TemperatureScaling
from tabulate import tabulate
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import BinaryCalibrationError

from benchmarks.stand_in import stand_in_pixels
from pvlight import BinaryECE, LogitHistogram, PlattScaler, TemperatureScaler
from pvlight.calibration.histogram import filled_cells
from pvlight.calibration.scores import score

BATCH = 8 * 320**2
Batches = list[tuple[Tensor, Tensor]]


def fed(metric: Metric, batches: Batches) -> Metric:
    for batch in batches:
        metric.update(*batch)
    return metric


def scikit_learn_temperature(batches: Batches) -> float:
    logits, labels = (torch.cat(column).numpy() for column in zip(*batches, strict=True))
    # The fitter behind CalibratedClassifierCV(method="temperature"). It would read one column as [-z, z].
    columns = np.stack([np.zeros(len(logits)), logits], axis=1)
    return 1 / float(_TemperatureScaling().fit(columns, labels).beta_)


CONTENDERS: dict[str, Callable[[Batches], float]] = {
    "T: pvlight": lambda batches: TemperatureScaler().fit(fed(LogitHistogram(), batches)).temperature,
    "T: scikit-learn": scikit_learn_temperature,
    "ECE: pvlight": lambda batches: float(fed(BinaryECE(from_logits=True), batches).compute()),
    "ECE: torchmetrics": lambda batches: float(fed(BinaryCalibrationError(15), batches).compute()),
}


def load(table: Path) -> Batches:
    """Shuffled, since sorted pixels would flatter caches and branch prediction. Labels are int64."""
    logits, labels = stand_in_pixels(table)
    order = np.random.default_rng(0).permutation(len(logits))
    columns = torch.from_numpy(logits[order]), torch.from_numpy(labels[order]).long()
    return list(zip(*(column.split(BATCH) for column in columns), strict=True))


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(name: str, table: Path, repeats: int, runs: int) -> tuple[float, float, float]:
    """The value, the median seconds and the megabytes added."""
    batches = load(table) * repeats
    CONTENDERS[name]([tuple(column[:1000] for column in batches[0])])  # Loads the code, and no more.
    Path("/proc/self/clear_refs").write_text("5")
    before, seconds = megabytes("VmRSS"), []
    for _ in range(runs):
        start = time.perf_counter()
        value = CONTENDERS[name](batches)
        seconds.append(time.perf_counter() - start)
    return value, statistics.median(seconds), megabytes("VmHWM") - before


def float64_ece(logits: np.ndarray, labels: np.ndarray) -> float:
    probabilities = expit(logits.astype(np.float64))
    bins = np.searchsorted(np.arange(1, 15) / 15, probabilities)
    return float(np.abs(np.bincount(bins, probabilities - labels)).sum() / len(labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    table = parser.parse_args().table
    rows, seconds = [], {}
    for name in CONTENDERS:
        for repeats in (1, 10) if "pvlight" in name else (1,):
            runs = 1 if repeats > 1 or "scikit" in name else 5
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                value, seconds[name, repeats], added = fresh.submit(
                    measure, name, table, repeats, runs
                ).result()
            rows.append(
                [name, f"×{repeats}", f"{value:.8f}", f"{seconds[name, repeats]:.3f}", f"{added:.0f}"]
            )
    print(tabulate(rows, ["", "pixels", "value", "seconds", "MB added"], disable_numparse=True))
    for figure, peer in (("T", "scikit-learn"), ("ECE", "torchmetrics")):
        ratio = seconds[f"{figure}: {peer}", 1] / seconds[f"{figure}: pvlight", 1]
        print(f"{figure}: {ratio:.1f} times as fast as {peer}")

    batches = load(table)
    counts = filled_cells(fed(LogitHistogram(), batches))
    temperature, platt = TemperatureScaler().fit(counts), PlattScaler().fit(counts)
    print(f"{counts.pixels:,} pixels; {temperature}; {platt}")
    print(
        f"Histogram ECE {score(counts).ece:.6f}, scaled {score(counts.scaled(temperature.scaling)).ece:.6f}"
    )
    for label, data in (("raw", batches), ("scaled", [(temperature(z), y) for z, y in batches])):
        exact = float64_ece(*(torch.cat(column).numpy() for column in zip(*data, strict=True)))
        ours, peer = (CONTENDERS[name](data) for name in ("ECE: pvlight", "ECE: torchmetrics"))
        print(
            f"{label} ECE: float64 {exact:.8f}, pvlight {ours - exact:+.1e}, torchmetrics {peer - exact:+.1e}"
        )


if __name__ == "__main__":
    main()
