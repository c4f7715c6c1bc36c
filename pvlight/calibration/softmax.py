"""A softmax: computing it in chunks, sampling its logits, scoring it, and fitting its temperature."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pvlight.calibration.scaling import MAX_SLOPE, MIN_SLOPE, in_float32, why_at_bound
from pvlight.calibration.scores import N_BINS, Scores, scores_of
from pvlight.calibration.tensors import (
    CPU_CHUNK,
    LARGEST_LOGIT,
    NO_PIXELS,
    BadValuesError,
    bin_indices,
    class_chunks,
    from_all_ranks,
    own_rank,
)

# With 2²⁰ pixels, sampling adds about 0.001 to the ECE of a calibrated network. With more than 32 classes
# the sample has fewer pixels, so that its logits stay within 64 MB.
_MOST_PIXELS = 2**20
_MOST_LOGITS = 2**25
_FEWEST_PIXELS = 2**14
# A stratum is a margin's sign, its float16 exponent and three more bits, so its margins differ by up to 12%.
_DROPPED_BITS = 7
_STRATA = 2 ** (16 - _DROPPED_BITS)
# The search for a start tries these temperatures, a factor of two apart, on this many pixels.
_TRIAL_TEMPERATURES = np.geomspace(1 / MAX_SLOPE, 1 / MIN_SLOPE, 24)
_TRIAL_PIXELS = 4096
# A softmax counts as uninformative if its NLL is above this share of a uniform guess's.
_MAX_NLL_SHARE = 0.99
# Lower powers of 2 add nothing to a sum of at least 1, and their squares would be slow denormal numbers.
_LOWEST_EXPONENT = -60.0


@dataclass(frozen=True)
class Pixels:
    """A chunk of labelled pixels. Its shape does not depend on its values, which matters on MPS.

    Attributes:
        gaps: Each logit minus the largest of its pixel, of shape (classes, pixels). The softmax of the gaps
            is that of the logits.
        labels: The true class of each pixel, on the same device.
        weights: How many pixels each one stands for. Ignored pixels have 0.
    """

    gaps: Tensor
    labels: Tensor
    weights: NDArray[np.float64]

    @cached_property
    def true_gaps(self) -> Tensor:
        return self.gaps.gather(0, self.labels[None])[0]

    @cached_property
    def predicted(self) -> Tensor:
        return top_class(self.gaps)

    def weighted_sum(self, values: Tensor) -> float:
        return float((self.weights * values.cpu().numpy()).sum())


class LogitSample:
    """A weighted sample that stands for all the pixels that it was shown. Up to `size`, it keeps them all.

    A softmax depends on all logits of a pixel together, so histograms of single logits cannot serve. Instead,
    every pixel is counted by its margin: the logit of its true class minus the largest other one. Each
    stratum of margins gets a part of the sample in proportion to the square root of its count. The rare
    confident errors, which decide the temperature, are thus kept far more often than the many easy pixels.

    Every pixel gets a uniform random draw, and stays while that is below its stratum's rate. The rates only
    fall, so the order of the pixels does not bias the sample.
    """

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.size = max(_FEWEST_PIXELS, min(_MOST_PIXELS, _MOST_LOGITS // classes))
        self._counts = np.zeros(_STRATA)
        row = [("gaps", "f2", (classes,)), ("label", "i2"), ("stratum", "i2"), ("draw", "f4")]
        # The spare rows take new pixels until the next thinning.
        self._rows = np.empty(self.size * 9 // 8, row)
        self._filled = 0
        self._random = np.random.default_rng(own_rank())

    def add(self, pixels: Pixels) -> None:
        """Count the pixels by stratum, and keep those whose draw is below their stratum's rate."""
        best_other = pixels.gaps.scatter(0, pixels.labels[None], -torch.inf).amax(dim=0)
        margins = (pixels.true_gaps - best_other).half().cpu().numpy()
        strata = (margins.view(np.uint16) >> _DROPPED_BITS).astype(np.intp)
        self._counts += np.bincount(strata, pixels.weights, _STRATA)
        draws = self._random.random(len(strata), np.float32)
        chosen = np.flatnonzero((draws < self._rates()[strata]) & (pixels.weights > 0))
        if not len(chosen):
            return
        # MPS compiles a graph for each new shape, so the number of pixels fetched is a power of two.
        fetched = torch.from_numpy(np.resize(chosen, 1 << (len(chosen) - 1).bit_length()))
        gaps = pixels.gaps.index_select(1, fetched.to(pixels.gaps.device)).clamp_(min=-LARGEST_LOGIT)
        rows = np.empty(len(chosen), self._rows.dtype)
        rows["gaps"] = gaps.half().cpu().numpy().T[: len(chosen)]
        rows["label"] = pixels.labels.cpu().numpy()[chosen]
        rows["stratum"] = strata[chosen]
        rows["draw"] = draws[chosen]
        if self._filled + len(rows) > len(self._rows):
            self._thin()
        self._append(rows)

    def finish(self, across_ranks: bool = False) -> None:
        """Thin the sample to its final rates. ``across_ranks`` gives every rank the sample of them all."""
        if across_ranks:
            self._counts = np.sum(from_all_ranks(self._counts), axis=0)
        if not self._counts.any():
            raise BadValuesError(NO_PIXELS)
        self._thin()
        if across_ranks:
            parts = from_all_ranks(self._rows[: self._filled])
            self._filled = 0
            for rows in parts:
                self._append(rows)

    def chunks(self, at_most: int | None = None) -> Iterator[Pixels]:
        """Yield the finished sample, or an evenly spread part of it with ``at_most`` pixels."""
        rows = self._rows[: self._filled]
        if at_most:
            rows = rows[:: 1 + len(rows) // at_most]
        weights = self._counts / np.bincount(rows["stratum"], minlength=_STRATA).clip(min=1)
        for part in self._parts(rows):
            gaps = torch.from_numpy(part["gaps"]).T.to(torch.float32, memory_format=torch.contiguous_format)
            yield Pixels(gaps, torch.from_numpy(part["label"].astype(np.int64)), weights[part["stratum"]])

    def why_degenerate(self) -> str | None:
        """Return a reason if no pixel has a negative margin, whose strata are the upper half."""
        if self._counts[_STRATA // 2 :].any():
            return None
        return "the logits separate the classes perfectly, so the best fit is infinitely sharp"

    def _rates(self) -> NDArray[np.float32]:
        """Return the share of each stratum that is kept. Rates above 1 keep all of it."""
        if self._counts.sum() <= self.size:
            return np.ones(_STRATA, np.float32)
        roots = np.sqrt(self._counts)
        return (self.size / roots.sum() / roots.clip(min=1)).astype(np.float32)

    def _thin(self) -> None:
        """Drop the pixels whose draw is no longer below their rate, without a copy of the whole sample."""
        rates = self._rates()
        rows = self._rows[: self._filled]
        self._filled = 0
        for part in self._parts(rows):
            self._append(part.compress(part["draw"] < rates[part["stratum"]]))

    def _append(self, rows: NDArray) -> None:
        # As bytes, rows are copied ten times as fast as field by field.
        self._rows[self._filled : self._filled + len(rows)].view(np.uint8)[:] = rows.view(np.uint8)
        self._filled += len(rows)

    def _parts(self, rows: NDArray) -> Iterator[NDArray]:
        step = CPU_CHUNK // self.classes
        return (rows[start : start + step] for start in range(0, len(rows), step))


class TopLabelSums:
    """Running sums, in float64 on the CPU, that give the top-label scores of softmax(z / ``temperature``).

    Attributes:
        sums: For each bin of confidence: the pixels, their summed confidence, and the correct ones.
        losses: The summed NLL and the summed Brier score.
    """

    def __init__(self, temperature: float = 1.0) -> None:
        self.temperature = temperature
        self.sums = np.zeros((3, N_BINS))
        self.losses = np.zeros(2)

    def add(self, pixels: Pixels) -> None:
        numerators = exponentials(pixels.gaps, self.temperature)
        confidence = numerators.sum(dim=0).reciprocal_()
        log_true = pixels.true_gaps / self.temperature + confidence.log()
        brier = numerators.mul_(numerators).sum(dim=0) * confidence**2 - 2 * log_true.exp() + 1
        self.losses += -pixels.weighted_sum(log_true), pixels.weighted_sum(brier)
        bins = bin_indices(confidence, N_BINS).long().cpu().numpy()
        is_correct = (pixels.predicted == pixels.labels).cpu().numpy()
        self.sums[0] += np.bincount(bins, pixels.weights, N_BINS)
        self.sums[1] += np.bincount(bins, pixels.weights * confidence.cpu().numpy(), N_BINS)
        self.sums[2] += np.bincount(bins, pixels.weights * is_correct, N_BINS)

    def scores(self) -> Scores:
        nll, brier = self.losses / self.sums[0].sum()
        return scores_of(self.sums, nll, brier)


def fit_temperature(sample: LogitSample) -> tuple[float, str | None]:
    """Return the temperature with the lowest NLL on a finished sample, and any reason not to trust it."""
    temperature, nll = _best_temperature(sample)
    temperature = in_float32(temperature)
    if nll > _MAX_NLL_SHARE * math.log(sample.classes):
        return temperature, f"the logits are hardly better than a uniform guess (NLL {nll:.3f})"
    return temperature, sample.why_degenerate() or why_at_bound(temperature)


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


def pixel_chunks(logits: Tensor, target: Tensor, ignore_index: int | None) -> Iterator[Pixels]:
    """Yield the pixels of a batch of logits (N, C, ...) and labels (N, ...)."""
    for values, labels, ignored in class_chunks(logits, target, ignore_index):
        yield Pixels(gaps_of(values, ignored), labels, (~ignored).cpu().numpy().astype(np.float64))


def gaps_of(logits: Tensor, ignored: Tensor) -> Tensor:
    """Subtract each pixel's largest logit from a chunk, in place. Only ignored pixels may be NaN."""
    top = logits.clamp_(-LARGEST_LOGIT, LARGEST_LOGIT).amax(dim=0)
    if top.sum().isnan():
        top = logits.masked_fill_(ignored, 0).amax(dim=0)
        if top.sum().isnan():
            raise BadValuesError("Some logits are NaN. Check whether the network has diverged.")
    return logits.sub_(top)


def top_class(gaps: Tensor) -> Tensor:
    """Return the first class whose gap is 0. On a CPU this is several times as fast as ``argmax``."""
    countdown = torch.arange(len(gaps), 0, -1, dtype=gaps.dtype, device=gaps.device)[:, None]
    return len(gaps) - gaps.sign().add_(1).mul_(countdown).amax(dim=0).long()


def exponentials(gaps: Tensor, temperature: float = 1.0) -> Tensor:
    """Return the numerators of the softmax. That of the top class is 1."""
    # On an AMD CPU, torch's exp2 is four times as fast as its exp.
    return (gaps * (math.log2(math.e) / temperature)).clamp_(min=_LOWEST_EXPONENT).exp2_()


@torch.inference_mode(False)
def _best_temperature(sample: LogitSample) -> tuple[float, float]:
    """Return the temperature that minimizes the NLL of the sample, by L-BFGS on log T, and that NLL.

    The NLL is flat at very high temperatures, where L-BFGS could stop by mistake. It therefore starts from
    the best of a coarse search.
    """
    trial = list(sample.chunks(_TRIAL_PIXELS))
    start = min(_TRIAL_TEMPERATURES, key=lambda temperature: _nll_and_slope(trial, temperature)[0])
    log_temperature = torch.tensor([math.log(start)], dtype=torch.float64, device="cpu", requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [log_temperature], max_iter=50, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )
    nll_at: dict[float, float] = {}

    def log_nll() -> float:
        """The logarithm makes the tolerance relative. The derivative is written out, for speed."""
        temperature = math.exp(np.clip(log_temperature.item(), -math.log(MAX_SLOPE), -math.log(MIN_SLOPE)))
        nll, derivative = _nll_and_slope(sample.chunks(), temperature)
        nll_at[temperature] = nll
        log_temperature.grad = torch.full_like(log_temperature, derivative / (nll + 1e-9))
        return math.log(nll + 1e-9)

    optimizer.step(log_nll)
    return min(nll_at.items(), key=lambda tried: tried[1])


def _nll_and_slope(chunks: Iterable[Pixels], temperature: float) -> tuple[float, float]:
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
