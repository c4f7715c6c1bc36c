"""A softmax: computing it in chunks, and scoring it.

A step over a chunk is about three times as fast in place as into a new tensor, so steps use up their input.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pvlight.calibration.scaling import Scaling
from pvlight.calibration.scores import N_BINS, Scores, scores_of
from pvlight.calibration.tensors import LARGEST_LOGIT, BadValuesError, ClassChunk, bin_indices

# Lower powers of 2 add nothing to a sum of at least 1, and their squares would be slow denormal numbers.
LOWEST_EXPONENT = -60.0
# On an AMD CPU, torch's exp2 is four times as fast as its exp.
LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Pixels:
    """A chunk of labelled pixels. Its shape does not depend on its values, which matters on MPS.

    Attributes:
        gaps: Each logit minus the largest of its pixel, of shape (classes, pixels). The softmax of the gaps
            is that of the logits. The next chunk overwrites them.
        labels: The true class of each pixel, on the same device.
        weights: How many pixels each one stands for. Ignored pixels have 0.
    """

    gaps: Tensor
    labels: Tensor
    weights: NDArray[np.float64]

    @classmethod
    def of(cls, chunk: ClassChunk) -> Self:
        if chunk.ignored is None:
            weights = np.ones(len(chunk.labels))
        else:
            weights = (~chunk.ignored).cpu().numpy().astype(np.float64)
        return cls(gaps_of(chunk), chunk.labels, weights)

    @cached_property
    def true_gaps(self) -> Tensor:
        return self.gaps.gather(0, self.labels[None])[0].clamp_(min=-LARGEST_LOGIT)

    def scaled(self, scaling: Scaling) -> "Pixels":
        """Return the same pixels with the gaps of their calibrated logits."""
        if scaling.method == "raw":
            return self
        gaps = self.gaps.clamp(min=-LARGEST_LOGIT).mul_(1 / scaling.parameters["temperature"])
        if scaling.method == "bias":
            gaps += torch.tensor(scaling.parameters["biases"], device="cpu").to(gaps.device)[:, None]
            gaps -= gaps.amax(dim=0)
        return Pixels(gaps, self.labels, self.weights)

    def weighted_sum(self, values: Tensor) -> float:
        return float((self.weights * values.cpu().numpy()).sum())


class TopLabelSums:
    """Running sums, in float64 on the CPU, that give the top-label scores after ``scaling``.

    Attributes:
        sums: For each bin of confidence: the pixels, their summed confidence, and the correct ones.
        losses: The summed NLL and the summed Brier score.
    """

    def __init__(self, scaling: Scaling) -> None:
        self.scaling = scaling
        self.sums = np.zeros((3, N_BINS))
        self.losses = np.zeros(2)

    def add(self, pixels: Pixels) -> tuple[NDArray[np.int64], NDArray[np.floating]]:
        """Add the pixels, and use up their raw gaps. Return each one's top class and its probability."""
        pixels = pixels.scaled(self.scaling)
        true_gaps = pixels.true_gaps
        numerators = exponentials(pixels.gaps)
        confidence = numerators.sum(dim=0).reciprocal_()
        log_true = true_gaps + confidence.log()
        squares = numerators.mul_(numerators)
        brier = squares.sum(dim=0) * confidence**2 - 2 * log_true.exp() + 1
        self.losses += -pixels.weighted_sum(log_true), pixels.weighted_sum(brier)
        predicted = first_with_one(squares).long().cpu().numpy()
        bins = bin_indices(confidence, N_BINS).long().cpu().numpy()
        probability = confidence.cpu().numpy()
        self.sums[0] += np.bincount(bins, pixels.weights, N_BINS)
        self.sums[1] += np.bincount(bins, pixels.weights * probability, N_BINS)
        self.sums[2] += np.bincount(bins, pixels.weights * (predicted == pixels.labels.cpu().numpy()), N_BINS)
        return predicted, probability

    def scores(self) -> Scores:
        nll, brier = self.losses / self.sums[0].sum()
        return scores_of(self.sums, nll, brier)


def scores_by_class(chunks: Iterable[Pixels], classes: int, scaling: Scaling) -> list[Scores]:
    """Score each class's probability as a binary prediction of that class. Only the bins are scored."""
    sums = np.zeros((3, classes, N_BINS))
    total = 0.0
    for pixels in chunks:
        probabilities = exponentials(pixels.scaled(scaling).gaps)
        probabilities /= probabilities.sum(dim=0)
        true_bins = bin_indices(probabilities.gather(0, pixels.labels[None])[0], N_BINS)
        np.add.at(sums[2], (pixels.labels.numpy(), true_bins.numpy()), pixels.weights)
        # At most 14 classes of a pixel lie outside the first bin, so only those are sorted into bins.
        flat = probabilities.view(-1).numpy()
        outside = np.flatnonzero(flat > 1 / N_BINS)
        rows, columns = np.divmod(outside, len(pixels.weights))
        cells = rows * N_BINS + bin_indices(torch.from_numpy(flat[outside]), N_BINS).numpy()
        weights = pixels.weights[columns]
        sums[0] += np.bincount(cells, weights, sums[0].size).reshape(-1, N_BINS)
        sums[1] += np.bincount(cells, weights * flat[outside], sums[1].size).reshape(-1, N_BINS)
        flat[outside] = 0
        sums[1, :, 0] += probabilities.mul_(torch.from_numpy(pixels.weights).float()).sum(dim=1).numpy()
        total += pixels.weights.sum()
    sums[0, :, 0] = (total - sums[0].sum(axis=1)).round(3)
    return [scores_of(one, math.nan, math.nan) for one in sums.transpose(1, 0, 2)]


def gaps_of(chunk: ClassChunk) -> Tensor:
    """Subtract each pixel's largest logit, into the chunk's scratch. Only ignored pixels may be NaN."""
    logits = chunk.values
    top = logits.amax(dim=0)
    if not math.isfinite(top.sum()):
        logits = logits.clamp(-LARGEST_LOGIT, LARGEST_LOGIT)
        if chunk.ignored is not None:
            logits.masked_fill_(chunk.ignored, 0)
        top = logits.amax(dim=0)
        if top.sum().isnan():
            raise BadValuesError("Some logits are NaN. Check whether the network has diverged.")
    return torch.sub(logits, top, out=chunk.scratch)


def top_label(gaps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the highest probability of each pixel, and the first class that has it. It uses up ``gaps``."""
    numerators = gaps.mul_(LOG2_E).exp2_()
    return numerators.sum(dim=0).reciprocal_(), first_with_one(numerators)


def first_with_one(values: Tensor) -> Tensor:
    """Return, as a float, the first class whose value is 1, and use up the values. None may be higher.

    On a CPU this is several times as fast as ``argmax``.
    """
    countdown = torch.arange(len(values), 0, -1, dtype=values.dtype, device=values.device)[:, None]
    return len(values) - values.floor_().mul_(countdown).amax(dim=0)


def exponentials(gaps: Tensor) -> Tensor:
    """Turn gaps into the numerators of their softmax, in place. That of the top class is 1."""
    return gaps.mul_(LOG2_E).clamp_(min=LOWEST_EXPONENT).exp2_()
