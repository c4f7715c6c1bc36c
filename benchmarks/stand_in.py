"""Pixels that stand in for those of a published audit, made from its reliability table."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit


def stand_in_pixels(table: Path) -> tuple[NDArray[np.float32], NDArray[np.uint8]]:
    """Logits and labels. Each row's pixels lie evenly about its mean probability, inside its bin."""
    rows = json.loads(table.read_bytes())["raw_bins"]
    logits, labels = [], []
    for number, row in enumerate(rows):
        pixels, mean = row["pixels"], row["mean_probability"]
        reach = min(mean - number / len(rows), (number + 1) / len(rows) - mean)
        logits.append(logit(mean + reach * (2 * (np.arange(pixels) + 0.5) / pixels - 1)).astype(np.float32))
        # PV pixels lie evenly among the others: the table does not say where in a bin they are.
        labels.append(np.diff(np.round(np.arange(pixels + 1) * row["pv_share"])).astype(np.uint8))
    return np.concatenate(logits), np.concatenate(labels)
