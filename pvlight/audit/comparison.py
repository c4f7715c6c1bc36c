"""A reliability diagram that compares several models."""

from collections.abc import Mapping

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.special import expit

from pvlight.calibration.histogram import LogitHistogram, filled_cells
from pvlight.calibration.scores import N_BINS, Bin, binned
from pvlight.calibration.tensors import check_shapes, class_codes
from pvlight.errors import InputError, check_range
from pvlight.reports.reliability import comparison_chart

_MAX_MODELS = 20


def plot_reliability(
    models: Mapping[str, LogitHistogram | tuple[ArrayLike, ArrayLike]], n_bins: int = N_BINS
) -> Figure:
    """Draw the reliability curves of several models on one chart, with their histograms below.

    A curve shows the share of positives against the mean predicted probability in each bin. A perfectly
    calibrated model lies on the diagonal.

    Args:
        models: Up to 20 models by name. Each is a `LogitHistogram`, or a pair `(probabilities, labels)` of
            arrays or tensors. The two have the same shape, apart from a channel axis of length 1, and the
            labels are 0 or 1.
        n_bins: The number of bins. They have equal width and are closed on the right, as in `BinaryECE`.

    Returns:
        A matplotlib figure, which you can save with `savefig`.

    Examples:
        >>> from pvlight import plot_reliability
        >>> figure = plot_reliability({"mine": ([0.1, 0.3, 0.8, 1.0], [0, 1, 1, 1])}, n_bins=2)
        >>> figure.axes[0].lines[-1].get_xydata().tolist()
        [[0.2, 0.5], [0.9, 1.0]]
    """
    if not isinstance(models, Mapping):
        raise InputError("Expected a dict of models by name, such as {'mine': (probabilities, labels)}.")
    check_range("The number of models", len(models), 1, _MAX_MODELS)
    check_range("n_bins", n_bins, 1, 1000)
    bins = {}
    for name, model in models.items():
        try:
            bins[str(name)] = _bins(model, n_bins)
        except InputError as error:
            raise InputError(f"Model {name!r}: {error}") from error
    return comparison_chart(bins)


def _bins(model: LogitHistogram | tuple[ArrayLike, ArrayLike], n_bins: int) -> list[Bin]:
    if isinstance(model, LogitHistogram):
        counts = filled_cells(model)
        return binned(expit(counts.logits), counts.negatives + counts.positives, counts.positives, n_bins)
    if len(model) != 2:
        raise InputError("Expected the pair (probabilities, labels), or a LogitHistogram.")
    values, target = (
        one.detach().cpu().double() if torch.is_tensor(one) else torch.from_numpy(np.array(one, np.float64))
        for one in model
    )
    check_shapes(values, target)
    labels, probabilities = class_codes(target, None).numpy(), values.numpy().ravel()
    if not (probabilities.size and probabilities.min() >= 0 and probabilities.max() <= 1):
        raise InputError("Expected probabilities from 0 to 1, with no NaN. For logits, pass their sigmoid.")
    return binned(probabilities, np.ones_like(labels), labels, n_bins)
