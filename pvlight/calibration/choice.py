"""The rule of ``method="auto"``: keep the temperature, unless an offset is clearly better on held-out images.

Class weights in a loss add a constant to each class's logit. A temperature cannot undo that, but an offset
can: Platt's b for a sigmoid, or a bias for each class of a softmax. An offset also learns the class shares of
the images that it is fitted to, however, and then harms images with other shares. So it has to pass three
checks, on images that it was not fitted to:

1. Its gain matters.
2. Its gain is not luck. Neighbouring images are alike, so whole runs of consecutive images are held out, and
   the runs are the samples of a t-test.
3. Its gain remains when the class shares change against it, by about as much as the runs differ in them.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, stdtrit

from pvlight.calibration.counts import GroupCounts
from pvlight.calibration.fitting import Floats, refit_scaling
from pvlight.calibration.scaling import Scaling

AUTO = "auto"
MATTERS = 0.01
"""A change in the NLL matters from this share on."""

# More runs would be shorter than a scene, and fewer would leave the t-test no power.
_RUNS = 5
# A rare class hardly shows in the NLL, so any gain matters if a class's area is off by more than this share.
_AREA_MATTERS = 0.05
# Class shares are moved by this many standard deviations of the runs'. On the Dubai val scenes, this lies
# midway between what the bias of a network with class weights withstands, and that of one without.
_SHARE_DEVIATIONS = 1.5
_NAMES = {"platt": "Platt's fit", "bias": "a bias for each class", "isotonic": "isotonic regression"}


class RunSums(NamedTuple):
    """Sums over the pixels of each run of images, in shape (runs, classes). A sigmoid has two classes.

    Attributes:
        pixels: The pixels that have the class.
        losses: The NLL of those pixels.
        areas: The class's probability p, over all pixels of the run.
        variances: p (1 − p) over those, which is how fast the area grows with the class's offset.
        noise: The variance that chance alone gives to ``pixels − areas``.
    """

    pixels: Floats
    losses: Floats
    areas: Floats
    variances: Floats
    noise: Floats

    def gain(self, over: "RunSums") -> float:
        """Return the share of the NLL of ``over`` that is saved."""
        return float(1 - self.losses.sum() / max(over.losses.sum(), 1e-12))

    def where_labelled(self) -> "RunSums":
        """Leave out each class's runs that lack it, and scale its area in the others to the labelled one."""
        has_class = self.pixels > 0
        factors = has_class * self.pixels.sum(axis=0) / (self.areas * has_class).sum(axis=0).clip(min=1e-12)
        areas, variances = self.areas * factors, self.variances * factors
        return self._replace(areas=areas, variances=variances, noise=self.noise * has_class)

    def offset_spread(self) -> Floats:
        """Return by how much each class's best offset differs between the runs, as a standard deviation."""
        variances = self.variances.clip(min=1e-6)
        beyond_chance = (((self.pixels - self.areas) ** 2 - self.noise) / variances).sum(axis=0)
        return np.sqrt(beyond_chance.clip(min=0) / variances.sum(axis=0))


HeldOut = dict[str, RunSums]
"""By method, the sums of each run under a fit that has not seen it."""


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
        return Choice(
            "temperature",
            "a choice needs two images or groups, well apart, that each hold several classes. "
            f"If the loss had class weights, give the method {rival!r}",
        )
    gain = held_out[rival].gain(over=held_out["temperature"])
    change = f"{'lowers' if gain > 0 else 'raises'} the NLL of held-out images by {abs(gain):.1%}"
    if abs(gain) < 0.0005:
        change = "changes the NLL of held-out images by under 0.1%"
    if doubt := why_not_better(held_out[rival], than=held_out["temperature"]):
        return Choice("temperature", f"{_NAMES[rival]} {change}{doubt}")
    return Choice(rival, f"{_NAMES[rival]} {change}, and gains at other class shares too")


def why_not_better(rival: RunSums, than: RunSums) -> str | None:
    """Return the end of a sentence that says which check ``rival`` fails, or None if it passes all."""
    gain = rival.gain(over=than)
    if not gain > 0:
        return ", and is no better"
    labelled = than.pixels.sum(axis=0)
    area_errors = np.abs(than.areas.sum(axis=0) - labelled)[labelled > 0] / labelled[labelled > 0]
    if gain < MATTERS and area_errors.max() < _AREA_MATTERS:
        return ", which is too little to matter"

    gains = than.losses - rival.losses
    runs = len(gains)
    residuals = gains.sum(axis=1) - gain * than.losses.sum(axis=1)
    standard_error = np.sqrt(runs) * residuals.std(ddof=1)
    if gains.sum() <= stdtrit(runs - 1, 0.975) * standard_error:
        return ", but that differs so much between runs of neighbouring images that it may be luck"

    shares = than.pixels / than.pixels.sum(axis=1, keepdims=True)
    variation = shares.std(axis=0) / shares.mean(axis=0).clip(min=1e-12)
    # Runs that differ in their shares and yet call for one offset show that it does not track the shares.
    factors = 1 + _SHARE_DEVIATIONS * np.minimum(variation, 2 * rival.offset_spread())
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
    held_out = {}
    for method, scaling in fitted.items():
        logits = np.array([(scaling or refit_scaling(method, rest)).logits(groups.logits) for rest in rests])
        signed = np.stack([-logits, logits], axis=1)  # The logit of each class, like the counts.
        losses = (counts * np.logaddexp(0, -signed)).sum(axis=2)
        areas = counts.sum(axis=1, keepdims=True) * expit(signed)
        variances = (areas * expit(-signed)).sum(axis=2)
        held_out[method] = RunSums(counts.sum(axis=2), losses, areas.sum(axis=2), variances, variances)
    return held_out


def choose_for_sigmoid(groups: GroupCounts) -> Choice:
    """Choose between the temperature and Platt's fit."""
    return choose(sigmoid_held_out(groups, {"temperature": None, "platt": None}), "platt")
