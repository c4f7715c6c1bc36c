"""A sample of a softmax's pixels in fixed memory, and the temperature and biases that are fitted to it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pvlight.calibration.choice import HeldOut, RunSums, run_numbers
from pvlight.calibration.scaling import (
    INFINITE_LOGIT,
    MAX_SLOPE,
    MIN_SLOPE,
    Scaling,
    in_float32,
    why_at_bound,
)
from pvlight.calibration.softmax import LOG2_E, LOWEST_EXPONENT, Pixels, exponentials
from pvlight.calibration.tensors import LARGEST_LOGIT, NO_PIXELS, BadValuesError, Ranks, chunk_pixels

# With 2²⁰ pixels, sampling adds about 0.001 to the ECE of a calibrated network. With more than 16 classes
# the sample has fewer pixels, so that its logits stay within 32 MB.
_MOST_PIXELS = 2**20
_MOST_LOGITS = 2**24
_FEWEST_PIXELS = 2**14
# This part of the sample is divided equally among the classes, and the rest among the margins.
_PART_BY_CLASS = 0.25
# A stratum is a margin's sign, its float16 exponent and three more bits, so its margins differ by up to 12%.
_DROPPED_BITS = 7
_STRATA = 2 ** (16 - _DROPPED_BITS)
# Multiples of an irrational number spread evenly modulo 1. These are the golden ratio and √2, modulo 2³².
_STEP_BY_POSITION, _STEP_BY_IMAGE = np.uint32(0x9E3779B9), np.uint32(0x6A09E667)
# The search for a start tries these temperatures, a factor of two apart, on this many pixels.
_TRIAL_TEMPERATURES = np.geomspace(1 / MAX_SLOPE, 1 / MIN_SLOPE, 24)
_TRIAL_PIXELS = 4096
# A softmax counts as uninformative if its NLL is above this share of a uniform guess's.
_MAX_NLL_SHARE = 0.99
# Each bias has a Gaussian prior of this variance. It only affects a class of a few pixels.
_BIAS_VARIANCE = 9.0
_LARGEST_BIAS = 15.0
# This bias takes a class out of the softmax.
_RULED_OUT = -1e4
# A class keeps half of its bias if that varies between the runs by this share of a typical bias. Across
# splits of Dubai's train and val scenes, this cut the share of new scenes that a bias harms from 25% to 7%.
_HALF_KEPT_AT = 0.5
# A logit this far below the top is a mask, such as −∞ or −10⁴.
_MASKED_GAP = -9000.0
# L-BFGS stops at these relative gradients. The rough one leaves the NLL within 0.01% of its lowest.
_TOLERANCES = {"temperature": 3e-5, "bias": 3e-4}
_ROUGH_TOLERANCE = 2e-3


@dataclass(frozen=True)
class Sample:
    """Weighted pixels that stand for all others.

    Attributes:
        gaps: As in `Pixels`, in shape (classes, pixels).
        images: The number of each pixel's image.
    """

    gaps: NDArray[np.float16]
    labels: NDArray[np.int16]
    weights: NDArray[np.float64]
    images: NDArray[np.uint32]

    @cached_property
    def class_pixels(self) -> NDArray[np.float64]:
        return np.bincount(self.labels, self.weights, len(self.gaps)).astype(np.float64)

    @cached_property
    def summed_true_gaps(self) -> float:
        return sum(pixels.weighted_sum(pixels.true_gaps) for pixels in self.chunks())

    def runs(self) -> list[NDArray[np.bool_]]:
        """Return which pixels belong to each run of consecutive images."""
        images = np.unique(self.images)
        run_of = run_numbers(len(images))
        members = (images[run_of == run] for run in np.unique(run_of))
        return [(self.images >= run[0]) & (self.images <= run[-1]) for run in members]

    def where(self, is_kept: NDArray[np.bool_]) -> "Sample":
        gaps = self.gaps.compress(is_kept, axis=1)
        return Sample(gaps, self.labels[is_kept], self.weights[is_kept], self.images[is_kept])

    def chunks(self) -> Iterator[Pixels]:
        step = min(chunk_pixels(len(self.gaps)), len(self.labels))
        memory = torch.empty(len(self.gaps) * step, dtype=torch.float32, device="cpu")
        for start in range(0, len(self.labels), step):
            part = slice(start, start + step)
            stored = torch.from_numpy(self.gaps[:, part])
            gaps = memory[: stored.numel()].view(stored.shape).copy_(stored)
            labels = torch.from_numpy(self.labels[part]).long()
            yield Pixels(gaps, labels, self.weights[part])


class Sampler:
    """Draws a `Sample` from all the pixels that it is shown. Up to `size`, it keeps them all.

    A softmax depends on all logits of a pixel together, so histograms of single logits cannot serve. Instead,
    every pixel is counted by its class, and by its margin: the logit of its true class minus the largest
    other one. Each stratum of margins gets a part of the sample in proportion to the square root of its
    count, and each class an equal part. The rare confident errors that decide the temperature, and the rare
    classes, are thus kept far more often than the many easy pixels.

    A pixel has a uniform draw, and stays while that is below its rate. The rates only fall, and the draw
    depends only on the pixel's place, so any batches on any number of ranks give the same sample.
    """

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.size = max(_FEWEST_PIXELS, min(_MOST_PIXELS, _MOST_LOGITS // classes))
        self._by_stratum = np.zeros(_STRATA)
        self._by_class = np.zeros(classes)
        room = self.size * 5 // 4  # The spare room takes new pixels until the next thinning.
        self._gaps = np.empty((classes, room), np.float16)
        self._rows = np.empty(room, [("label", "i2"), ("stratum", "i2"), ("draw", "f4"), ("image", "u4")])
        self._filled = 0

    @property
    def class_pixels(self) -> NDArray[np.float64]:
        """The exact number of pixels of each class."""
        return self._by_class

    def add(self, pixels: Pixels, images: NDArray[np.int64], positions: range) -> None:
        """Count the pixels, which are the same ``positions`` of each of the ``images``, and keep some."""
        true_gaps = pixels.true_gaps
        # A label in a masked class has a loss without bound, and one such pixel would decide the fit.
        true_gaps.masked_fill_(true_gaps < _MASKED_GAP, -INFINITE_LOGIT)
        best_other = pixels.gaps.scatter_(0, pixels.labels[None], -torch.inf).amax(dim=0)
        pixels.gaps.scatter_(0, pixels.labels[None], true_gaps[None])
        margins = (true_gaps - best_other).half().cpu().numpy()
        strata = (margins.view(np.uint16) >> _DROPPED_BITS).astype(np.intp)
        labels = pixels.labels.cpu().numpy()
        self._by_stratum += np.bincount(strata, pixels.weights, _STRATA)
        self._by_class += np.bincount(labels, pixels.weights, self.classes)
        draws = _draws(images, positions)
        chosen = np.flatnonzero((draws < self._rates(strata, labels, self.size)) & (pixels.weights > 0))
        if not len(chosen):
            return
        rows = np.empty(len(chosen), self._rows.dtype)
        rows["label"] = labels[chosen]
        rows["stratum"] = strata[chosen]
        rows["draw"] = draws[chosen]
        rows["image"] = images[chosen // len(positions)]
        if self._filled + len(rows) > len(self._rows):
            self._thin()
        self._append(_columns(pixels.gaps, chosen), rows)

    def finish(self, ranks: Ranks) -> None:
        """Thin the sample to its final rates, and give every rank the sample of them all."""
        self._by_stratum = ranks.summed(self._by_stratum)
        self._by_class = ranks.summed(self._by_class)
        if not self._by_class.any():
            raise BadValuesError(NO_PIXELS)
        self._thin()
        if ranks.count > 1:
            parts = ranks.gathered((self._gaps[:, : self._filled], self._rows[: self._filled]))
            self._filled = 0
            for gaps, rows in parts:
                self._append(gaps, rows)

    @cached_property
    def sample(self) -> Sample:
        """The finished sample."""
        return self._weighted(self._gaps[:, : self._filled], self._rows[: self._filled], self.size)

    @cached_property
    def small_sample(self) -> Sample:
        """A part of the sample that is enough to compare methods, and to start their fits from."""
        return self.smaller(max(_FEWEST_PIXELS, self.size // 16))

    def smaller(self, size: int) -> Sample:
        """Return the sample that would have been drawn with a smaller ``size``."""
        kept = np.concatenate([part.start + self._kept(part, size) for part in self._parts(self._filled)])
        return self._weighted(self._gaps.take(kept, axis=1), self._rows[kept], size)

    def why_degenerate(self) -> str | None:
        """Return a reason if no pixel has a negative margin, whose strata are the upper half."""
        if self._by_stratum[_STRATA // 2 :].any():
            return None
        return "the logits separate the classes perfectly, so the best fit is infinitely sharp"

    def _rates(self, strata: NDArray, labels: NDArray, size: int) -> NDArray[np.float32]:
        """Return each pixel's chance to be in a sample of ``size``. It may be above 1."""
        if self._by_class.sum() <= size:
            return np.ones(len(labels), np.float32)
        roots = np.sqrt(self._by_stratum)
        by_stratum = (1 - _PART_BY_CLASS) * size / roots.sum() / roots.clip(min=1)
        by_class = _PART_BY_CLASS * size / self.classes / self._by_class.clip(min=1)
        return by_stratum.astype(np.float32).take(strata) + by_class.astype(np.float32).take(labels)

    def _weighted(self, gaps: NDArray[np.float16], rows: NDArray, size: int) -> Sample:
        """Weight pixels by the inverse of their chance, and rake the weights to both exact counts."""
        weights, parts = np.empty(len(rows)), self._parts(len(rows))
        for part in parts:
            weights[part] = 1 / self._rates(rows["stratum"][part], rows["label"][part], size).clip(max=1)
        for cells, counts in [(rows["stratum"], self._by_stratum), (rows["label"], self._by_class)] * 2:
            sums = np.sum([np.bincount(cells[part], weights[part], len(counts)) for part in parts], axis=0)
            factors = counts / sums.clip(min=1e-9)
            for part in parts:
                weights[part] *= factors.take(cells[part])
        return Sample(gaps, rows["label"].copy(), weights, rows["image"])

    def _thin(self) -> None:
        """Drop the pixels whose draw is no longer below their rate."""
        parts = self._parts(self._filled)
        self._filled = 0
        for part in parts:
            kept = part.start + self._kept(part, self.size)
            self._append(self._gaps.take(kept, axis=1), self._rows.take(kept))

    def _kept(self, part: slice, size: int) -> NDArray[np.intp]:
        rows = self._rows[part]
        return np.flatnonzero(rows["draw"] < self._rates(rows["stratum"], rows["label"], size))

    def _parts(self, length: int) -> list[slice]:
        """Divide the rows, so that no step makes a temporary as large as the sample."""
        step = chunk_pixels(self.classes)
        return [slice(start, min(start + step, length)) for start in range(0, length, step)]

    def _append(self, gaps: NDArray[np.float16], rows: NDArray) -> None:
        place = slice(self._filled, self._filled + len(rows))
        self._gaps[:, place] = gaps
        # As bytes, rows are copied ten times as fast as field by field.
        self._rows[place].view(np.uint8)[:] = rows.view(np.uint8)
        self._filled += len(rows)


def fit_temperature(sampler: Sampler) -> tuple[Scaling, str | None]:
    """Return the temperature with the lowest NLL on a finished sample, and any reason not to trust it.

    The NLL is flat at very high temperatures, where L-BFGS could stop by mistake. It therefore starts from
    the best of a coarse search.
    """
    trial = sampler.smaller(_TRIAL_PIXELS)
    start = min(_TRIAL_TEMPERATURES, key=lambda temperature: _nll(trial, temperature, None)[0])
    scaling, nll = _refined(sampler, Scaling("temperature", {"temperature": start}))
    if nll > _MAX_NLL_SHARE * math.log(sampler.classes):
        return scaling, f"the logits are hardly better than a uniform guess (NLL {nll:.3f})"
    return scaling, sampler.why_degenerate() or why_at_bound(scaling.parameters["temperature"])


def fit_biases(sampler: Sampler, temperature: Scaling) -> Scaling:
    """Fit softmax(z / T + b), starting from the fitted ``temperature``.

    The best bias on these images also holds what the network gets wrong in just these scenes, which would
    harm new ones. So a class keeps its bias only as far as the runs that have it agree on it.
    """
    start = Scaling("bias", temperature.parameters | {"biases": [0.0] * sampler.classes})
    best, _ = _refined(sampler, start)
    biases, is_present = np.array(best.parameters["biases"]), sampler.class_pixels > 0
    fitted = Scaling("bias", best.parameters | {"biases": np.where(is_present, biases, _RULED_OUT).tolist()})
    sums = _stacked([_sums(sampler.sample.where(run), fitted) for run in sampler.sample.runs()])
    typical_bias = max(np.sqrt(np.mean(biases[is_present] ** 2)), 1e-6)
    kept = 1 / (1 + (sums.where_labelled().offset_spread() / (_HALF_KEPT_AT * typical_bias)) ** 4)
    plain_slope, best_slope = (1 / fit.parameters["temperature"] for fit in (temperature, best))
    slope = plain_slope + kept[is_present].mean() * (best_slope - plain_slope)
    return _bias_scaling(1 / slope, kept * biases, is_present)


def softmax_held_out(sample: Sample, fits: list[Scaling]) -> HeldOut | None:
    """Score each run of images with the methods of ``fits``, as they are when fitted to the other runs.

    Return None if a run leaves one class only to fit to.
    """
    if not sample.class_pixels.all():  # To suppress a class that these images lack is no gain.
        gaps = torch.tensor(sample.gaps, device="cpu")
        gaps[torch.from_numpy(sample.class_pixels == 0)] = -LARGEST_LOGIT
        sample = replace(sample, gaps=gaps.sub_(gaps.amax(dim=0)).numpy())
    rows: dict[str, list[RunSums]] = {fit.method: [] for fit in fits}
    for run in sample.runs():
        held, rest = sample.where(run), sample.where(~run)
        if np.count_nonzero(rest.class_pixels) < 2:
            return None
        for fit in fits:
            rows[fit.method].append(_sums(held, _fit(rest, fit, is_rough=True)[0]))
    return {method: _stacked(runs) for method, runs in rows.items()}


def _sums(run: Sample, scaling: Scaling) -> RunSums:
    """Return the sums of one run, in shape (classes,)."""
    classes = len(run.gaps)
    losses, areas, squares, noise = np.zeros((4, classes))
    for chunk in (one.scaled(scaling) for one in run.chunks()):
        true_gaps, labels = chunk.true_gaps, chunk.labels.numpy()
        numerators = exponentials(chunk.gaps)
        total = numerators.sum(dim=0)
        nll = (total.log() - true_gaps).numpy()
        losses += np.bincount(labels, chunk.weights * nll, classes)
        # The noise is Σ (weight × (label − p))², whose terms with the label exist only for the true class.
        noise += np.bincount(labels, chunk.weights**2 * (1 - 2 * np.exp(-nll)), classes)
        weighted = _weighted_probabilities(numerators, total, chunk)
        areas += weighted.sum(dim=1).numpy()
        noise += weighted.mul_(weighted).sum(dim=1).numpy()
        squares += weighted.div_(torch.from_numpy(chunk.weights).float()).sum(dim=1).numpy()
    return RunSums(run.class_pixels, losses, areas, areas - squares, noise)


def _stacked(runs: list[RunSums]) -> RunSums:
    return RunSums(*map(np.array, zip(*runs, strict=True)))


def _draws(images: NDArray[np.int64], positions: range) -> NDArray[np.float32]:
    """Return a number in [0, 1) for each of the ``positions`` in each of the ``images``."""
    steps = np.arange(positions.start, positions.stop, dtype=np.uint32) * _STEP_BY_POSITION
    turns = images.astype(np.uint32)[:, None] * _STEP_BY_IMAGE + steps
    return (turns.ravel() >> 8).view(np.int32).astype(np.float32) * np.float32(2**-24)


def _columns(gaps: Tensor, chosen: NDArray[np.intp]) -> NDArray[np.float16]:
    """Fetch the chosen pixels' gaps from their device."""
    if gaps.device.type == "cpu":
        fetched = torch.from_numpy(gaps.numpy().take(chosen, axis=1))
    else:  # MPS compiles a graph for each new shape, so the number of pixels fetched is a power of two.
        padded = torch.from_numpy(np.resize(chosen, 1 << (len(chosen) - 1).bit_length()))
        fetched = gaps.index_select(1, padded.to(gaps.device))
    return fetched.clamp_(min=-LARGEST_LOGIT).half().cpu().numpy()[:, : len(chosen)]


def _refined(sampler: Sampler, start: Scaling) -> tuple[Scaling, float]:
    """Fit to the small sample first, so that few steps are left to take on the whole."""
    rough, _ = _fit(sampler.small_sample, start, is_rough=True)
    return _fit(sampler.sample, rough, is_rough=False)


@torch.inference_mode(False)
def _fit(sample: Sample, start: Scaling, is_rough: bool) -> tuple[Scaling, float]:
    """Return the scaling of the method of ``start`` that minimizes the NLL, by L-BFGS, and that NLL.

    The variables are log T, and each bias times the root of its class's share, which gives them all about
    the same curvature. The biases add up to 0. A class without pixels has no part in the softmax, since the
    others could only make up for its probability by wrong areas of their own.
    """
    pixels = sample.class_pixels.sum()
    is_present = sample.class_pixels > 0
    present = np.flatnonzero(is_present) if start.method == "bias" else np.zeros(0, np.intp)
    roots = np.sqrt(sample.class_pixels[present] / pixels)
    start_biases = np.array(start.parameters.get("biases", []))[present]
    initial = np.append(math.log(start.parameters["temperature"]), start_biases * roots)
    variables = torch.from_numpy(initial).requires_grad_()
    # Near the optimum, the NLL changes by less than float32 resolves, so a line search would only wander.
    optimizer = torch.optim.LBFGS(
        [variables],
        max_iter=60 if is_rough else 15,
        tolerance_grad=_ROUGH_TOLERANCE if is_rough else _TOLERANCES[start.method],
        tolerance_change=1e-12,
        line_search_fn="strong_wolfe" if is_rough else None,
    )
    tried: list[tuple[float, float, NDArray[np.float64] | None]] = []

    def log_nll() -> float:
        """The logarithm makes the tolerance relative. The gradient is written out, for speed."""
        values = variables.detach().numpy()
        temperature = math.exp(values[0].clip(-math.log(MAX_SLOPE), -math.log(MIN_SLOPE)))
        if len(present):
            biases = np.zeros(len(sample.gaps))
            biases[present] = _centred(values[1:] / roots).clip(-_LARGEST_BIAS, _LARGEST_BIAS)
            nll, by_temperature, by_bias = _nll(sample, temperature, np.where(is_present, biases, _RULED_OUT))
            nll += (biases**2).sum() / (2 * _BIAS_VARIANCE * pixels)
            by_bias += biases / (_BIAS_VARIANCE * pixels)
            gradient = np.append(by_temperature, _centred(by_bias[present]) / roots)
            tried.append((nll, temperature, biases))
        else:
            nll, by_temperature, _ = _nll(sample, temperature, None)
            gradient = np.array([by_temperature])
            tried.append((nll, temperature, None))
        variables.grad = torch.from_numpy(gradient / (max(nll, 0) + 1e-9))
        return math.log(max(nll, 0) + 1e-9)

    optimizer.step(log_nll)
    nll, temperature, biases = min(tried, key=lambda one: one[0])
    if biases is None:
        return Scaling("temperature", {"temperature": in_float32(temperature)}), nll
    return _bias_scaling(temperature, biases, is_present), nll


def _bias_scaling(temperature: float, biases: NDArray[np.float64], is_present: NDArray[np.bool_]) -> Scaling:
    """A class without pixels is likely to be rare, and so to have a high weight. It gets the lowest bias."""
    completed = np.where(is_present, biases, biases[is_present].min())
    return Scaling(
        "bias", {"temperature": in_float32(temperature), "biases": list(map(in_float32, completed))}
    )


def _nll(
    sample: Sample, temperature: float, biases: NDArray[np.float64] | None
) -> tuple[float, float, NDArray[np.float64]]:
    """Return the mean NLL of softmax(z / T + b), and its derivatives by log T and by the biases."""
    offsets = None if biases is None else torch.from_numpy(biases - biases.max()).float()
    log_totals = expected_gaps = 0.0
    areas = np.zeros(len(sample.gaps))
    memory = torch.zeros(0, dtype=torch.float32, device="cpu")
    for chunk in sample.chunks():
        exponents = torch.mul(chunk.gaps, LOG2_E / temperature, out=memory.resize_as_(chunk.gaps))
        if offsets is not None:
            exponents += offsets[:, None] * LOG2_E
        numerators = exponents.clamp_(min=LOWEST_EXPONENT).exp2_()
        total = numerators.sum(dim=0)
        log_totals += chunk.weighted_sum(total.log())
        probabilities = _weighted_probabilities(numerators, total, chunk)
        if offsets is not None:
            areas += probabilities.sum(dim=1).numpy()
        expected_gaps += probabilities.mul_(chunk.gaps).sum().item()
    nll = log_totals - sample.summed_true_gaps / temperature
    if offsets is not None:
        nll -= (sample.class_pixels * offsets.numpy()).sum()
    pixels = sample.class_pixels.sum()
    by_temperature = (sample.summed_true_gaps - expected_gaps) / temperature
    return nll / pixels, by_temperature / pixels, (areas - sample.class_pixels) / pixels


def _weighted_probabilities(numerators: Tensor, total: Tensor, chunk: Pixels) -> Tensor:
    return numerators.mul_(torch.from_numpy(chunk.weights).float().div_(total))


def _centred(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return values - values.mean()
