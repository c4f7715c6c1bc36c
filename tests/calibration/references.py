"""Multi-class figures in float64, on all pixels at once."""

import numpy as np
from scipy.optimize import minimize_scalar
from torch.nn.functional import cross_entropy

from tests.helpers import reference_errors


def rows_of(logits):
    """A row of float64 for each pixel."""
    return logits.double().movedim(1, -1).reshape(-1, logits.shape[1])


def float64_temperature(logits, target):
    logits = logits.double()
    fit = minimize_scalar(lambda x: cross_entropy(logits / np.exp(x), target).item(), bounds=(-6, 6))
    return float(np.exp(fit.x))


def top_label_errors(rows, labels, n_bins=15):
    """The ECE and MCE of rows of probabilities."""
    return reference_errors(rows.amax(dim=1), rows.argmax(dim=1) == labels, n_bins)
