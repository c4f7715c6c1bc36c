"""The rule of ``method="auto"``: keep the temperature, unless an offset is clearly better on held-out images.

Class weights in a loss add a constant to each class's logit. A temperature cannot undo that, but an offset
can: Platt's b for a sigmoid, or a bias for each class of a softmax. An offset also learns the class shares of
the images that it is fitted to, however, and then harms images with other shares. So it has to pass three
checks, on images that it was not fitted to:

1. Its gain matters.
2. Its gain is not luck. Neighbouring images are alike, so whole runs of consecutive images are held out, and
   the runs are the samples of a t-test.
3. Its gain remains when the class shares change against it, by as much as they differ between the runs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, stdtrit

from pvlight.calibration.counts import GroupCounts
from pvlight.calibration.fitting import refit_scaling
from pvlight.calibration.scaling import Scaling

AUTO = "auto"
MATTERS = 0.01
"""A change in the NLL matters from this share on."""

# More runs would be shorter than a scene, and fewer would leave the t-test no power.
_RUNS = 5
# A rare class hardly shows in the NLL, so any gain matters if a class's area is off by more than this share.
_AREA_MATTERS = 0.05
_NAMES = {"platt": "Platt's fit", "bias": "a bias for each class", "isotonic": "isotonic regression"}


@dataclass(frozen=True)
class HeldOut:
    """What each method scores on runs of images that it was not fitted to.

    Attributes:
        pixels: The labelled pixels, in shape (runs, classes). A sigmoid has two classes.
        losses: By method, the summed NLL of those pixels, in the same shape.
        areas: By method, each class's summed probability over all runs.
    """

    pixels: NDArray[np.float64]
    losses: dict[str, NDArray[np.float64]]
    areas: dict[str, NDArray[np.float64]]

    def gain(self, method: str, over: str) -> float:
        """Return the share of the NLL of ``over`` that ``method`` saves."""
        return float(1 - self.losses[method].sum() / max(self.losses[over].sum(), 1e-12))


class Choice(NamedTuple):
    """A method, with the reason for it if `auto` chose it."""

    method: str
    because: str | None = None

    def __str__(self) -> str:
        decisions = {"temperature": "keeps temperature", AUTO: "chooses for each label"}
        return f"auto {decisions.get(self.method, f'takes {self.method}')}: {self.because}."


def choose(held_out: HeldOut | None, rival: str) -> Choice:
    """Choose between the temperature and ``rival``. None stands for images that cannot be held out."""
    if held_out is None:
        return Choice("temperature", "a choice needs two images or groups that each hold several classes")
    gain = held_out.gain(rival, over="temperature")
    change = f"{'lowers' if gain > 0 else 'raises'} the NLL of held-out images by {abs(gain):.1%}"
    if abs(gain) < 0.0005:
        change = "changes the NLL of held-out images by under 0.1%"
    if doubt := why_not_better(held_out, rival, than="temperature"):
        return Choice("temperature", f"{_NAMES[rival]} {change}{doubt}")
    return Choice(rival, f"{_NAMES[rival]} {change}, and gains at other class shares too")


def why_not_better(held_out: HeldOut, method: str, than: str) -> str | None:
    """Return the end of a sentence that says which check ``method`` fails, or None if it passes all."""
    gain = held_out.gain(method, over=than)
    if not gain > 0:
        return ", and is no better"
    labelled = held_out.pixels.sum(axis=0)
    area_errors = np.abs(held_out.areas[than][labelled > 0] / labelled[labelled > 0] - 1)
    if gain < MATTERS and area_errors.max() < _AREA_MATTERS:
        return ", which is too little to matter"

    gains = held_out.losses[than] - held_out.losses[method]
    runs = len(gains)
    residuals = gains.sum(axis=1) - gain * held_out.losses[than].sum(axis=1)
    standard_error = np.sqrt(runs) * residuals.std(ddof=1)
    if gains.sum() <= stdtrit(runs - 1, 0.975) * standard_error:
        return ", but that differs so much between runs of neighbouring images that it may be luck"

    shares = held_out.pixels / held_out.pixels.sum(axis=1, keepdims=True)
    factors = 1 + shares.std(axis=0) / shares.mean(axis=0).clip(min=1e-12)
    by_class = gains.sum(axis=0)
    if np.where(by_class > 0, by_class / factors, by_class * factors).sum() <= 0:
        return ", but it would lose if the class shares changed as much as they do among these images"
    return None


def run_numbers(images: int) -> NDArray[np.intp]:
    """Return the run that each of so many consecutive images, or groups of images, belongs to."""
    return np.arange(images) * min(_RUNS, images) // max(images, 1)


def sigmoid_held_out(groups: GroupCounts, fitted: Mapping[str, Scaling | None]) -> HeldOut | None:
    """Score sigmoid methods on runs of ``groups``. Return None if a run leaves one class only to fit to.

    Args:
        fitted: Each method's fit to other data, or None for a method to fit to the other runs.
    """
    run_of = run_numbers(groups.pools)
    runs = [run_of == run for run in np.unique(run_of)]
    rests = [groups.total(~held) for held in runs]
    if not runs or not all(rest.has_both_classes for rest in rests):
        return None
    counts = np.array([groups.counts[held].sum(axis=0) for held in runs])
    losses, areas = {}, {}
    for method, scaling in fitted.items():
        logits = np.array([(scaling or refit_scaling(method, rest)).logits(groups.logits) for rest in rests])
        signed = np.stack([-logits, logits], axis=1)  # The logit of each class, like the counts.
        losses[method] = (counts * np.logaddexp(0, -signed)).sum(axis=2)
        areas[method] = (counts.sum(axis=1, keepdims=True) * expit(signed)).sum(axis=(0, 2))
    return HeldOut(counts.sum(axis=2), losses, areas)


def choose_for_sigmoid(groups: GroupCounts) -> Choice:
    """Choose between the temperature and Platt's fit."""
    return choose(sigmoid_held_out(groups, {"temperature": None, "platt": None}), "platt")
