"""How often the 95% interval for T holds the true one, when the pixels of a group err together.

python -m benchmarks.intervals
"""

import numpy as np
import torch
from scipy.special import expit, ndtr
from tabulate import tabulate

from pvlight import LogitHistogram, TemperatureScaler
from pvlight.audit.statistics import fit_intervals
from pvlight.calibration.counts import MAX_POOLS, GroupCounts, LogitCounts
from pvlight.calibration.histogram import filled_cells

TEMPERATURE, PIXELS, CORRELATION, RUNS = 0.4, 5000, 0.2, 200


def correlated_groups(groups: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Logits and labels, (groups, PIXELS). Each pixel is PV with probability σ(z / TEMPERATURE) exactly.

    The draws of a group share a Gaussian term, so a group has too much or too little PV as a whole.
    """
    logits = rng.normal(rng.normal(-1.5, 0.3, (groups, 1)), 1, (groups, PIXELS))
    shared, own = rng.normal(size=(groups, 1)), rng.normal(size=logits.shape)
    draws = ndtr(np.sqrt(CORRELATION) * shared + np.sqrt(1 - CORRELATION) * own)
    return logits, draws < expit(logits / TEMPERATURE)


def counted(logits: np.ndarray, labels: np.ndarray) -> LogitCounts:
    histogram = LogitHistogram()
    histogram.update(torch.from_numpy(logits), torch.from_numpy(labels))
    return filled_cells(histogram)


def temperature_interval(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """From resampling the rows."""
    fitted = TemperatureScaler().fit(counted(logits, labels)).temperature
    return fit_intervals(GroupCounts.of(map(counted, logits, labels)), "temperature", fitted, 0.5)[0]


def pixel_interval(logits: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> tuple[float, float]:
    """Pixels dealt at random into the rows are independent, so resampling those resamples pixels."""
    order = rng.permutation(logits.size)[: logits.size // MAX_POOLS * MAX_POOLS].reshape(MAX_POOLS, -1)
    return temperature_interval(logits.ravel()[order], labels.ravel()[order])


def main() -> None:
    rng, results = np.random.default_rng(0), {"groups": [], "pixels": []}
    for _ in range(RUNS):
        data = correlated_groups(50, rng)
        results["groups"].append(temperature_interval(*data))
        results["pixels"].append(pixel_interval(*data, rng))
    rows = []
    for name, intervals in results.items():
        low, high = np.transpose(intervals)
        rows.append(
            [name, f"{np.mean((low <= TEMPERATURE) & (high >= TEMPERATURE)):.1%}", np.median(high - low)]
        )
    print(tabulate(rows, ["resampling", "covered", "median width"], floatfmt=".4f"))


if __name__ == "__main__":
    main()
