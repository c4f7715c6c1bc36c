"""The scores of a softmax at a given temperature, and the temperature with the lowest NLL."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from pvlight.calibration.classes import Pixels, exponentials
from pvlight.calibration.sample import LogitSample
from pvlight.calibration.scaling import MAX_SLOPE, MIN_SLOPE
from pvlight.calibration.scores import N_BINS, Scores, scores_of
from pvlight.calibration.tensors import bin_indices

# The search for a start tries these temperatures, a factor of two apart, on this many pixels.
_TRIAL_TEMPERATURES, _TRIAL_PIXELS = np.geomspace(1 / MAX_SLOPE, 1 / MIN_SLOPE, 24), 4096


class TopLabelSums:
    """Running sums, in float64 on the CPU, that give the top-label scores of softmax(z / ``temperature``).

    Attributes:
        sums: For each bin of confidence: the pixels, their summed confidence, and the correct ones.
        losses: The summed NLL and the summed Brier score.
    """

    def __init__(self, temperature: float = 1.0) -> None:
        self.temperature, self.sums, self.losses = temperature, np.zeros((3, N_BINS)), np.zeros(2)

    def add(self, pixels: Pixels) -> None:
        numerators = exponentials(pixels.gaps, self.temperature)
        confidence = numerators.sum(dim=0).reciprocal_()
        log_true = pixels.true_gaps / self.temperature + confidence.log()
        brier = numerators.mul_(numerators).sum(dim=0) * confidence**2 - 2 * log_true.exp() + 1
        self.losses += -pixels.weighted_sum(log_true), pixels.weighted_sum(brier)
        bins = bin_indices(confidence, N_BINS).long().cpu().numpy()
        columns = 1, confidence.cpu().numpy(), (pixels.predicted == pixels.labels).cpu().numpy()
        self.sums += [np.bincount(bins, pixels.weights * column, N_BINS) for column in columns]

    def scores(self) -> Scores:
        return scores_of(self.sums, *self.losses / self.sums[0].sum())


def scores_by_class(sample: LogitSample, temperature: float) -> list[Scores]:
    """Score each class's probability as a binary prediction of that class. Only the bins are scored."""
    sums = np.zeros((3, sample.classes * N_BINS))
    for pixels in sample.chunks():
        probabilities = exponentials(pixels.gaps, temperature)
        probabilities /= probabilities.sum(dim=0)
        cells = bin_indices(probabilities, N_BINS).numpy() + np.arange(sample.classes)[:, None] * N_BINS
        true_cells = np.take_along_axis(cells, pixels.labels.numpy()[None], axis=0)
        weights = np.tile(pixels.weights, sample.classes)
        sums[0] += np.bincount(cells.ravel(), weights, sums.shape[1])
        sums[1] += np.bincount(cells.ravel(), weights * probabilities.numpy().ravel(), sums.shape[1])
        sums[2] += np.bincount(true_cells.ravel(), pixels.weights, sums.shape[1])
    return [scores_of(one, math.nan, math.nan) for one in np.split(sums, sample.classes, axis=1)]


def nll_and_slope(chunks: Iterable[Pixels], temperature: float) -> tuple[float, float]:
    """Return the mean NLL of softmax(z / T), and its derivative by log T."""
    nll = derivative = weight = 0.0
    for pixels in chunks:
        numerators = exponentials(pixels.gaps, temperature)
        total = numerators.sum(dim=0)
        expected_gaps = numerators.mul_(pixels.gaps).sum(dim=0) / total
        nll += pixels.weighted_sum(total.log() - pixels.true_gaps / temperature)
        derivative += pixels.weighted_sum(pixels.true_gaps - expected_gaps) / temperature
        weight += pixels.weights.sum()
    return nll / weight, derivative / weight


@torch.inference_mode(False)
def best_temperature(sample: LogitSample) -> tuple[float, float]:
    """Return the temperature that minimizes the NLL of the sample, by L-BFGS on log T, and that NLL.

    The NLL is flat at very high temperatures, where L-BFGS could stop by mistake. It therefore starts from
    the best of a coarse search.
    """
    trial = list(sample.chunks(_TRIAL_PIXELS))
    start = min(_TRIAL_TEMPERATURES, key=lambda temperature: nll_and_slope(trial, temperature)[0])
    log_temperature = torch.tensor([math.log(start)], dtype=torch.float64, device="cpu", requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [log_temperature], max_iter=50, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )
    nll_at: dict[float, float] = {}

    def log_nll() -> float:
        """The logarithm makes the tolerance relative. The derivative is written out, for speed."""
        temperature = math.exp(np.clip(log_temperature.item(), -math.log(MAX_SLOPE), -math.log(MIN_SLOPE)))
        nll, derivative = nll_and_slope(sample.chunks(), temperature)
        nll_at[temperature] = nll
        log_temperature.grad = torch.full_like(log_temperature, derivative / (nll + 1e-9))
        return math.log(nll + 1e-9)

    optimizer.step(log_nll)
    return min(nll_at.items(), key=lambda tried: tried[1])
