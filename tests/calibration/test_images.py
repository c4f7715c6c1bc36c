"""The threshold for a target recall, against conformal risk control written out on all pixels."""

import tracemalloc

import numpy as np
import pytest
import torch

from pvlight import InputError, PvlightWarning, fit_calibration


def images(count, seed=0):
    """Large objects are easy and small ones hard, so the images' mean recall is far below the pixels'."""
    random = np.random.default_rng(seed)
    sizes = random.integers(0, 15, count) ** 2
    target = np.arange(400) < sizes[:, None]
    logits = random.normal(size=target.shape) + np.where(target, np.sqrt(sizes)[:, None] / 2 - 3, -4)
    return torch.from_numpy(logits).float().view(-1, 20, 20), torch.from_numpy(target).view(-1, 20, 20)


def recalls(mask, target):
    found, labelled = (mask & target).sum(dim=(1, 2)), target.sum(dim=(1, 2))
    return (found.double() / labelled)[labelled > 0]


@pytest.mark.parametrize("method", ["temperature", "platt", "isotonic"])
@pytest.mark.parametrize("wanted", [0.5, 0.9])
def test_the_threshold_is_the_highest_that_conformal_risk_control_allows(method, wanted):
    logits, target = images(70)
    batches = zip(logits.split(9), target.split(9), strict=True)
    record = fit_calibration(batches, method=method, target_recall=wanted)
    got = recalls(record.mask(logits, threshold="target-recall"), target)
    bound = wanted * (len(got) + 1) / len(got)
    assert got.mean() >= bound
    if method != "isotonic":  # That gives many logits one probability, and so cannot stop in between.
        assert got.mean() < bound + 0.015
    threshold = record.methods[method].thresholds["target-recall"]
    assert torch.equal(record.mask(logits, threshold=threshold), record.probabilities(logits) > threshold)


def test_new_images_have_the_recall_on_average_and_each_label_has_its_own_threshold():
    def two_labels(seed, count):
        (first, one), (second, other) = images(count, seed), images(count, seed + 1000)
        return torch.stack([first, 3 * second - 5], dim=1), torch.stack([one, other], dim=1)

    logits, target = two_labels(99, 1500)
    means = []
    for seed in range(12):
        record = fit_calibration([two_labels(seed, 60)], "multilabel", method="platt", target_recall=0.8)
        mask = record.mask(logits, threshold="target-recall")
        means.append([recalls(mask[:, label], target[:, label]).mean() for label in (0, 1)])
    assert np.mean(means, axis=0) == pytest.approx([0.81, 0.81], abs=0.025)


def test_too_few_images_give_a_full_mask_and_a_warning():
    logits, target = images(8)
    with pytest.warns(PvlightWarning, match="needs at least 9 images"):
        record = fit_calibration([(logits, target)], target_recall=0.9)
    assert record.mask(logits, threshold="target-recall").all()


@pytest.mark.parametrize(
    ("threshold", "message"),
    [("target-recall", "Fit it with target_recall="), ("recall", "one of high-recall"), (90, "from 0 to 1")],
)
def test_a_threshold_that_the_record_lacks_is_named(threshold, message):
    logits, target = images(8)
    with pytest.raises(InputError, match=message):
        fit_calibration([(logits, target)]).mask(logits, threshold=threshold)


def test_memory_does_not_grow_with_the_images():
    batch, peaks = images(50), []
    for batches in (4, 4, 40):
        tracemalloc.start()
        fit_calibration([batch] * batches, target_recall=0.9)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]
