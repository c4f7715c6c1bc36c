"""pvlight's metrics and temperature fit beside their peers.

    python -m benchmarks.calibration ratios DATA/audit-bins.json   # the three speed ratios, in one process
    python -m benchmarks.calibration binary DATA/audit-bins.json   # 28.5 million stand-in pixels
    python -m benchmarks.calibration multiclass                    # 10 million pixels of 12 classes
    python -m benchmarks.calibration accuracy                      # the same, against float64

Times are CPU seconds, summed over the threads, so set OMP_NUM_THREADS=1. `ratios` gives the wall clock's too.
Memory is the rise of the process's peak resident size, which needs Linux.
"""

import argparse
import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import newton
from scipy.special import expit
from sklearn.calibration import _TemperatureScaling
from tabulate import tabulate
from torch import Tensor
from torchmetrics.classification import BinaryCalibrationError, MulticlassCalibrationError

from benchmarks.stand_in import stand_in_pixels
from pvlight import (
    BinaryECE,
    LogitHistogram,
    MulticlassECE,
    PlattScaler,
    TemperatureScaler,
    fit_calibration,
)
from pvlight.calibration.histogram import filled_cells
from pvlight.calibration.scaling import Scaling
from pvlight.calibration.scores import score
from pvlight.calibration.tallies import SoftmaxTally
from pvlight.calibration.tensors import Ranks

BATCH = 8 * 320**2
PIXELS, CLASSES, SIDE = 10_000_000, 12, 250
Batches = list[tuple[Tensor, Tensor]]


def fed(metric: Any, batches: Batches) -> Any:
    for batch in batches:
        metric.update(*batch)
    return metric


def scikit_learn_temperature(batches: Batches) -> float:
    """The fitter behind CalibratedClassifierCV(method="temperature") takes a row for each pixel."""
    labels = torch.cat([labels.ravel() for _, labels in batches]).numpy()
    if batches[0][0].ndim == 1:  # It would read one column as [-z, z].
        rows = np.stack([np.zeros(len(labels)), torch.cat([logits for logits, _ in batches])], axis=1)
    else:
        rows = torch.cat([logits.movedim(1, -1).flatten(0, -2) for logits, _ in batches]).numpy()
    return 1 / float(_TemperatureScaling().fit(rows, labels).beta_)


CONTENDERS: dict[str, dict[str, Callable[[Batches], float]]] = {
    "binary": {
        "T: pvlight": lambda batches: TemperatureScaler().fit(fed(LogitHistogram(), batches)).temperature,
        "T: scikit-learn": scikit_learn_temperature,
        "ECE: pvlight": lambda batches: float(fed(BinaryECE(from_logits=True), batches).compute()),
        "ECE: torchmetrics": lambda batches: float(fed(BinaryCalibrationError(15), batches).compute()),
    },
    "multiclass": {
        "T: pvlight": lambda batches: fit_calibration(batches, "multiclass").temperature,
        "T: scikit-learn": scikit_learn_temperature,
        "ECE: pvlight": lambda batches: float(
            fed(MulticlassECE(CLASSES, from_logits=True), batches).compute()
        ),
        "ECE: torchmetrics": lambda batches: float(
            fed(MulticlassCalibrationError(CLASSES), batches).compute()
        ),
    },
}


def drawn(
    pixels: int = PIXELS, classes: int = CLASSES, lead: float = 4.0, temperature: float = 2.0
) -> Batches:
    """Draw batches of eight tiles whose labels follow softmax(z / temperature).

    One class of each pixel is ahead by ``lead`` on average, so a larger value gives more easy pixels.
    """
    generator, batches = torch.Generator().manual_seed(0), []
    for _ in range(max(1, pixels // (8 * SIDE**2))):
        logits = torch.randn(8, classes, SIDE, SIDE, generator=generator)
        ahead = torch.randint(classes, (8, 1, SIDE, SIDE), generator=generator)
        logits.scatter_add_(1, ahead, lead * (0.2 + 1.6 * torch.rand(ahead.shape, generator=generator)))
        draws = torch.rand(ahead.shape, generator=generator)
        labels = (logits.softmax(dim=1).cumsum(dim=1) < draws).sum(dim=1).clamp(max=classes - 1)
        batches.append((logits.mul_(temperature), labels))
    return batches


def load(table: Path) -> Batches:
    """Shuffled, since sorted pixels would flatter caches and branch prediction. Labels are int64."""
    logits, labels = stand_in_pixels(table)
    order = np.random.default_rng(0).permutation(len(logits))
    columns = torch.from_numpy(logits[order]), torch.from_numpy(labels[order]).long()
    return list(zip(*(column.split(BATCH) for column in columns), strict=True))


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(
    task: str, name: str, make: Callable[[], Batches], repeats: int, runs: int
) -> tuple[float, float, float]:
    """The value, the median seconds and the megabytes added."""
    batches, contender = make() * repeats, CONTENDERS[task][name]
    # This loads the code, and no more.
    contender([tuple(one[:1000] if one.ndim == 1 else one[..., :2, :] for one in batches[0])])
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Memory that was freed but kept would hide what is added.
    Path("/proc/self/clear_refs").write_text("5")
    before, seconds = megabytes("VmRSS"), []
    for _ in range(runs):
        start = time.process_time()
        value = contender(batches)
        seconds.append(time.process_time() - start)
    return value, statistics.median(seconds), megabytes("VmHWM") - before


def in_fresh_process(*arguments: Any) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(measure, *arguments).result()


def race(task: str, make: Callable[[], Batches]) -> None:
    rows, seconds = [], {}
    for name in CONTENDERS[task]:
        for repeats in (1, 10) if "pvlight" in name else (1,):
            runs = 1 if repeats > 1 or "scikit" in name else 3
            value, seconds[name, repeats], added = in_fresh_process(task, name, make, repeats, runs)
            rows.append(
                [name, f"×{repeats}", f"{value:.8f}", f"{seconds[name, repeats]:.3f}", f"{added:.0f}"]
            )
    print(tabulate(rows, ["", "pixels", "value", "seconds", "MB added"], disable_numparse=True))
    for figure, peer in (("T", "scikit-learn"), ("ECE", "torchmetrics")):
        ratio = seconds[f"{figure}: {peer}", 1] / seconds[f"{figure}: pvlight", 1]
        print(f"{figure}: {ratio:.1f} times as fast as {peer}")


def fastest(contender: Callable[[Batches], float], batches: Batches, runs: int) -> np.ndarray:
    """Return the lowest CPU seconds and the lowest wall-clock seconds of some runs."""
    seconds = []
    for _ in range(runs):
        start = np.array([time.process_time(), time.perf_counter()])
        contender(batches)
        seconds.append([time.process_time(), time.perf_counter()] - start)
    return np.min(seconds, axis=0)


def ratios(table: Path) -> None:
    """The multi-class fit is the default's: T, the biases, and the choice between them on held-out images."""
    rows = []
    for task, make, figures in (
        ("binary", partial(load, table), {"T": "scikit-learn"}),
        ("multiclass", drawn, {"T": "scikit-learn", "ECE": "torchmetrics"}),
    ):
        batches = make()
        for figure, peer in figures.items():
            ours = fastest(CONTENDERS[task][f"{figure}: pvlight"], batches, 3)
            theirs = fastest(CONTENDERS[task][f"{figure}: {peer}"], batches, 1 if figure == "T" else 2)
            rows.append([f"{task} {figure}", peer, ours[0], theirs[0], *(theirs / ours)])
    headers = ["", "peer", "pvlight's CPU s", "peer's CPU s", "ratio", "by the wall clock"]
    print(tabulate(rows, headers, floatfmt=("", "", ".3f", ".2f", ".1f", ".1f")))


def float64_ece(logits: np.ndarray, labels: np.ndarray) -> float:
    probabilities = expit(logits.astype(np.float64))
    bins = np.searchsorted(np.arange(1, 15) / 15, probabilities)
    return float(np.abs(np.bincount(bins, probabilities - labels)).sum() / len(labels))


def float64_temperature(batches: Batches, start: float) -> float:
    """Find the root of the NLL's derivative by 1/T, on all pixels."""

    def derivative(slope: float) -> float:
        total = 0.0
        for logits, labels in batches:
            for z, y in zip(logits.double(), labels, strict=True):
                total += float(((z * slope).softmax(dim=0) * z).sum() - z.gather(0, y[None]).sum())
        return total

    return 1 / newton(derivative, 1 / start, x1=1.001 / start, tol=1e-5 / start)


def float64_top_label_ece(batches: Batches, temperature: float) -> float:
    excess = np.zeros(15)
    for logits, labels in batches:
        for z, y in zip(logits.double(), labels, strict=True):
            confidence, predicted = (z / temperature).softmax(dim=0).flatten(1).max(dim=0)
            bins = np.searchsorted(np.arange(1, 15) / 15, confidence)
            excess += np.bincount(bins, confidence - (predicted == y.ravel()).double(), 15)
    return float(np.abs(excess).sum() / sum(labels.numel() for _, labels in batches))


def accuracy() -> None:
    rows = []
    for lead, true in ((4, 0.2), (4, 1), (4, 10), (30, 0.5), (30, 3)):
        batches = drawn(lead=lead, temperature=true)
        tally = fed(SoftmaxTally(CLASSES, None, Ranks(), [Scaling()]), batches)
        tally.finish()
        record = tally.fit("temperature", fingerprint="", tta=None, tile_size=None, gsd=None)
        figures, exact = tally.evaluate(record).figures, float64_temperature(batches, true)
        metric = CONTENDERS["multiclass"]["ECE: pvlight"](batches)
        rows.append(
            [
                true,
                f"{figures['iou']:.2f}",
                f"{exact:.5f}",
                f"{record.temperature / exact - 1:+.3%}",
                f"{figures['ece_calibrated'] - float64_top_label_ece(batches, exact):+.5f}",
                f"{metric - float64_top_label_ece(batches, 1):+.1e}",
            ]
        )
    errors = ["error of T", "of the calibrated ECE", "of MulticlassECE"]
    print(tabulate(rows, ["true T", "mean IoU", "float64 T", *errors], disable_numparse=True))


def multiclass() -> None:
    race("multiclass", drawn)
    _, seconds, added = in_fresh_process("multiclass", "T: pvlight", partial(drawn, 1, 150), 4, 1)
    print(f"150 classes, {4 * 8 * SIDE**2:,} pixels: {seconds:.2f} s, {added:.0f} MB added")


def binary(table: Path) -> None:
    race("binary", partial(load, table))
    batches = load(table)
    counts = filled_cells(fed(LogitHistogram(), batches))
    temperature, platt = TemperatureScaler().fit(counts), PlattScaler().fit(counts)
    print(f"{counts.pixels:,} pixels; {temperature}; {platt}")
    print(
        f"Histogram ECE {score(counts).ece:.6f}, scaled {score(counts.scaled(temperature.scaling)).ece:.6f}"
    )
    for label, data in (("raw", batches), ("scaled", [(temperature(z), y) for z, y in batches])):
        exact = float64_ece(*(torch.cat(column).numpy() for column in zip(*data, strict=True)))
        ours, peer = (CONTENDERS["binary"][name](data) for name in ("ECE: pvlight", "ECE: torchmetrics"))
        print(
            f"{label} ECE: float64 {exact:.8f}, pvlight {ours - exact:+.1e}, torchmetrics {peer - exact:+.1e}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run in (ratios, binary, multiclass, accuracy):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        if run in (ratios, binary):
            command.add_argument("table", type=Path)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)
