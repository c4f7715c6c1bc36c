"""A softmax: computing it in chunks, and scoring it."""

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
_LOWEST_EXPONENT = -60.0
# On an AMD CPU, torch's exp2 is four times as fast as its exp.
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Pixels:
    """A chunk of labelled pixels. Its shape does not depend on its values, which matters on MPS.

    Attributes:
        gaps: Each logit minus the largest of its pixel, of shape (classes, pixels). The softmax of the gaps
            is that of the logits. The next chunk overwrites them.
        labels: The true class of each pixel, on the same device.
        weights: How many pixels each one stands for. Ignored pixels have 0.
        scratch: A tensor like ``gaps`` to compute in. A new one for each step would cost more than the step.
    """

    gaps: Tensor
    labels: Tensor
    weights: NDArray[np.float64]
    scratch: Tensor

    @classmethod
    def of(cls, chunk: ClassChunk) -> Self:
        if chunk.ignored is None:
            weights = np.ones(len(chunk.labels))
        else:
            weights = (~chunk.ignored).cpu().numpy().astype(np.float64)
        return cls(gaps_of(chunk), chunk.labels, weights, chunk.scratch[1])

    @cached_property
    def true_gaps(self) -> Tensor:
        return self.gaps.gather(0, self.labels[None])[0].clamp_(min=-LARGEST_LOGIT)

    @cached_property
    def predicted(self) -> Tensor:
        return top_class(self.gaps, self.scratch)

    def scaled(self, scaling: Scaling) -> "Pixels":
        """Return the same pixels with the gaps of their calibrated logits."""
        if scaling.method == "raw":
            return self
        gaps = self.gaps.clamp(min=-LARGEST_LOGIT).div_(scaling.parameters["temperature"])
        if scaling.method == "bias":
            gaps += torch.tensor(scaling.parameters["biases"], device="cpu").to(gaps.device)[:, None]
            gaps -= gaps.amax(dim=0)
        return Pixels(gaps, self.labels, self.weights, self.scratch)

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

    def add(self, pixels: Pixels) -> NDArray[np.float64]:
        """Add the pixels. Return the confidence of each one that is wrong, and 0 for the others."""
        pixels = pixels.scaled(self.scaling)
        is_correct = (pixels.predicted == pixels.labels).cpu().numpy()
        numerators = exponentials(pixels.gaps, pixels.scratch)
        confidence = numerators.sum(dim=0).reciprocal_()
        log_true = pixels.true_gaps + confidence.log()
        brier = numerators.mul_(numerators).sum(dim=0) * confidence**2 - 2 * log_true.exp() + 1
        self.losses += -pixels.weighted_sum(log_true), pixels.weighted_sum(brier)
        bins = bin_indices(confidence, N_BINS).long().cpu().numpy()
        weighted_confidence = pixels.weights * confidence.cpu().numpy()
        self.sums[0] += np.bincount(bins, pixels.weights, N_BINS)
        self.sums[1] += np.bincount(bins, weighted_confidence, N_BINS)
        self.sums[2] += np.bincount(bins, pixels.weights * is_correct, N_BINS)
        return weighted_confidence * ~is_correct

    def scores(self) -> Scores:
        nll, brier = self.losses / self.sums[0].sum()
        return scores_of(self.sums, nll, brier)


def scores_by_class(chunks: Iterable[Pixels], classes: int, scaling: Scaling) -> list[Scores]:
    """Score each class's probability as a binary prediction of that class. Only the bins are scored."""
    sums = np.zeros((3, classes, N_BINS))
    total = 0.0
    for pixels in chunks:
        probabilities = exponentials(pixels.scaled(scaling).gaps, pixels.scratch)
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
    """Subtract each pixel's largest logit, into the first scratch tensor. Only ignored pixels may be NaN."""
    logits = chunk.values
    top = logits.amax(dim=0)
    if not math.isfinite(top.sum()):
        logits = logits.clamp(-LARGEST_LOGIT, LARGEST_LOGIT)
        if chunk.ignored is not None:
            logits.masked_fill_(chunk.ignored, 0)
        top = logits.amax(dim=0)
        if top.sum().isnan():
            raise BadValuesError("Some logits are NaN. Check whether the network has diverged.")
    return torch.sub(logits, top, out=chunk.scratch[0])


def top_label(gaps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the highest probability of each pixel, and the first class that has it. It uses up ``gaps``."""
    numerators = gaps.mul_(_LOG2_E).exp2_()
    confidence = numerators.sum(dim=0).reciprocal_()
    highest = numerators.floor_().mul_(_countdown(gaps)).amax(dim=0)
    return confidence, len(gaps) - highest


def top_class(gaps: Tensor, scratch: Tensor) -> Tensor:
    """Return the first class whose gap is 0. On a CPU this is several times as fast as ``argmax``."""
    # The factor takes every class with a gap far below 0, and leaves the others at their countdown.
    highest = torch.add(_countdown(gaps), gaps, alpha=2.0**126, out=scratch).amax(dim=0)
    return (len(gaps) - highest).long()


def exponentials(gaps: Tensor, out: Tensor, temperature: float = 1.0, biases: Tensor | None = None) -> Tensor:
    """Write the numerators of softmax(gaps / temperature + biases) to ``out``. No bias is above 0."""
    if biases is None:
        torch.mul(gaps, _LOG2_E / temperature, out=out)
    else:
        torch.add(biases[:, None] * _LOG2_E, gaps, alpha=_LOG2_E / temperature, out=out)
    return out.clamp_(min=_LOWEST_EXPONENT).exp2_()


def _countdown(gaps: Tensor) -> Tensor:
    return torch.arange(len(gaps), 0, -1, dtype=gaps.dtype, device=gaps.device)[:, None]
