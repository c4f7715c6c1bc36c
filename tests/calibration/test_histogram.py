import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import brier_score_loss, log_loss

from benchmarks.stand_in import stand_in_pixels
from pvlight import BinaryECE, BinaryMCE, LogitHistogram, PlattScaler, TemperatureScaler
from pvlight.calibration.histogram import filled_cells
from pvlight.calibration.scores import score
from tests.helpers import counts_of, drawn, histogram_of, reference_errors


@pytest.mark.parametrize("seed", range(8))
def test_any_batching_order_and_merge_counts_what_numpy_counts(seed):
    rng = np.random.default_rng(seed)
    logits, target = drawn(20_000, seed=seed, spread=10 ** rng.uniform(-1, 3))
    left, right = LogitHistogram(), LogitHistogram()
    for number, batch in enumerate(np.split(rng.permutation(20_000), np.sort(rng.integers(0, 20_000, 5)))):
        (left, right)[number % 2].update(logits[batch], target[batch])
    left.merge_state(right)
    counts = filled_cells(left)
    for label, row in enumerate((counts.negatives, counts.positives)):
        expected = np.sort(logits[target == label].numpy().astype(np.float16))
        assert np.array_equal(counts.logits.repeat(row), expected)


def test_large_logits_are_not_clipped_and_infinite_ones_count_as_16():
    counts = counts_of([-torch.inf, -5000.0, 300.0, 1e9, torch.inf], [0, 0, 1, 1, 1])
    assert counts.logits.tolist() == [-5000, -16, 16, 300, 65504]


def test_scores_equal_scikit_learns_and_the_definitions():
    logits, target = drawn(50_000)
    logits = logits.half().double()
    p, y = expit(logits.numpy()), target.numpy()
    scores = score(counts_of(logits, target))
    assert (scores.ece, scores.mce) == pytest.approx(reference_errors(p, y))
    assert scores.nll == pytest.approx(log_loss(y, p))
    assert scores.brier == pytest.approx(brier_score_loss(y, p))
    assert scores.foreground_ece == pytest.approx(reference_errors(p[p > 1 / 15], y[p > 1 / 15])[0])
    assert scores.area_ratio == pytest.approx(p.sum() / y.sum())
    assert scores.bins[-1].pixels == (p > 14 / 15).sum()
    assert scores.bins[-1].positive_share == pytest.approx(y[p > 14 / 15].mean())


def test_a_score_that_no_pixel_supports_is_none():
    scores = score(counts_of([-9.0, -8.0], [0, 0]))
    assert (scores.foreground_ece, scores.area_ratio, scores.bins[5].positive_share) == (None, None, None)


def test_a_histogram_of_ignored_pixels_says_so():
    with pytest.raises(ValueError, match="ignored"):
        TemperatureScaler().fit(histogram_of([1.0], [255], ignore_index=255))


def test_the_stand_in_pixels_give_the_published_audits_figures(real_data):
    logits, target = map(torch.from_numpy, stand_in_pixels(real_data / "audit-bins.json"))
    histogram, ece, mce = LogitHistogram(), BinaryECE(from_logits=True), BinaryMCE(from_logits=True)
    for batch in zip(logits.split(2**20), target.split(2**20), strict=True):
        for metric in (histogram, ece, mce):
            metric.update(*batch)
    counts = filled_cells(histogram)
    temperature, platt = TemperatureScaler().fit(histogram), PlattScaler().fit(histogram)
    assert counts.pixels == 28_467_200
    assert ece.compute() == pytest.approx(0.0875, abs=5e-5)
    assert score(counts).ece == pytest.approx(ece.compute().item(), abs=1e-4)
    assert score(counts).mce == pytest.approx(mce.compute().item(), abs=1e-4)
    assert temperature.temperature == pytest.approx(0.4075, abs=4e-4)
    assert score(counts.scaled(temperature.scaling)).ece == pytest.approx(0.0045, abs=1e-4)
    assert (platt.a, platt.b) == pytest.approx((2.43, -0.17), abs=0.01)
