"""Folds, intervals and the choice of method, on groups whose truth is known."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from benchmarks.intervals import TEMPERATURE, correlated_groups, pixel_interval, temperature_interval
from pvlight import PvlightWarning, fit_calibration
from pvlight.audit.statistics import audit_figures, cross_validate, interval, resamples
from pvlight.calibration.choice import choose_for_sigmoid
from pvlight.calibration.counts import GroupCounts
from pvlight.calibration.fitting import fit_scaling, refit_scaling
from pvlight.calibration.tallies import fit_record
from tests.helpers import counts_of, drawn


def simulated(groups, true_logit=lambda z: z / 0.4, pixels=4000, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(-1, 1.2, (groups, pixels))
    return logits, rng.random(logits.shape) < expit(true_logit(logits))


def grouped(logits, labels):
    return GroupCounts.of(map(counts_of, logits, labels))


def audited(logits, labels, method="temperature", fitted_here=True):
    counts = counts_of(logits, labels)
    record = fit_record(counts, fingerprint="", tta="none", tile_size=None, gsd=None, method=method)
    return audit_figures(counts, grouped(logits, labels), record, 0.4, fitted_here=fitted_here)


@pytest.mark.parametrize("method", ["temperature", "platt"])
@pytest.mark.parametrize(("temperature", "shift"), [(0.1, 0), (0.4, 6), (30, -20)])
def test_a_refit_finds_the_optimum_of_the_fit(method, temperature, shift):
    logits, target = drawn(50_000, temperature, spread=20 * temperature**0.5)
    counts = counts_of(logits + shift * (method == "platt"), target)
    assert refit_scaling(method, counts).parameters == pytest.approx(
        fit_scaling(method, counts).parameters, 1e-4
    )


@pytest.mark.filterwarnings("ignore")
def test_out_of_fold_nll_equals_leaving_one_group_out_with_scikit_learn():
    logits, labels = correlated_groups(6, np.random.default_rng(0))
    expected = np.empty_like(logits)
    for held in range(6):
        rest = np.delete(logits, held, 0).reshape(-1, 1), np.delete(labels, held, 0).ravel()
        expected[held] = LogisticRegression(C=np.inf).fit(*rest).predict_proba(logits[held, :, None])[:, 1]
    figures = audited(logits, labels)
    held_out = figures.out_of_fold["platt"]
    assert held_out.scores.nll == pytest.approx(log_loss(labels.ravel(), expected.ravel()), rel=1e-3)
    assert held_out.scores.nll > 1.01 * figures.scores["platt"].nll
    assert figures.out_of_fold["isotonic"].scores.ece > 100 * figures.scores["isotonic"].ece


def test_there_are_no_folds_when_one_group_holds_all_the_pv():
    logits, labels = simulated(12)
    labels[1:] = False
    assert cross_validate(grouped(logits, labels)) == {}
    figures = audited(logits, labels)
    assert (figures.better_method, figures.intervals.area_ratio) == (None, None)


def test_resampling_groups_gives_a_far_wider_interval_than_resampling_their_pixels(monkeypatch):
    monkeypatch.setattr("benchmarks.intervals.MAX_POOLS", 50)  # The pixels are dealt into as many rows.
    rng = np.random.default_rng(1)
    data = correlated_groups(50, rng)
    low, high = temperature_interval(*data)
    assert low < TEMPERATURE < high
    assert high - low > 5 * np.ptp(pixel_interval(*data, rng))


def test_the_interval_of_a_mean_of_ten_is_students(monkeypatch):
    monkeypatch.undo()
    values = np.random.default_rng(0).normal(size=10)
    low, high = interval(resamples(10) @ values / 10, values.mean(), 10)
    assert (high - low) / 2 == pytest.approx(2.262 * values.std(ddof=1) / np.sqrt(10), rel=0.1)


def test_intervals_hold_their_figures_are_repeatable_and_have_the_width_that_theory_gives():
    logits, labels = simulated(40)
    figures = audited(logits, labels, "isotonic")
    intervals, scores = figures.intervals, figures.scores["isotonic"]
    assert intervals == audited(logits, labels, "isotonic").intervals
    for name in ("ece", "foreground_ece", "area_ratio"):
        assert getattr(intervals, name)[0] <= getattr(scores, name) < getattr(intervals, name)[1]
    assert intervals.iou[0] < figures.threshold.iou < intervals.iou[1]
    assert intervals.threshold[0] < intervals.threshold[1] < 0.5
    p = expit(logits / 0.4)
    standard_error = 0.4**2 / np.sqrt((p * (1 - p) * logits**2).sum())  # From the Fisher information.
    assert np.ptp(intervals.temperature) == pytest.approx(2 * 1.96 * standard_error, rel=0.3)
    last = scores.bins[-1]
    binomial = np.sqrt(last.positive_share * (1 - last.positive_share) / last.pixels)
    assert np.ptp(intervals.pv_share[-1]) == pytest.approx(2 * 1.96 * binomial, rel=0.3)


def test_the_threshold_range_ends_where_the_iou_falls_by_a_thousandth():
    logits, labels = simulated(2, pixels=100_000)
    figures = audited(logits, labels)
    probabilities = expit(logits / figures.parameters["temperature"]["temperature"])

    def iou(threshold):
        return ((probabilities > threshold) & labels).sum() / ((probabilities > threshold) | labels).sum()

    best = figures.operating_points["max-iou"].iou
    assert [best - iou(end) for end in figures.threshold_range] == pytest.approx([0.001] * 2, abs=3e-4)


def test_under_ten_groups_there_is_no_interval():
    figures = audited(*simulated(9))
    assert figures.intervals is None
    assert "form 9" in figures.no_intervals_because


@pytest.mark.parametrize(
    ("true_logit", "chosen", "better"),
    [
        (lambda z: z / 0.4, "temperature", None),
        (lambda z: 2 * z + 1, "platt", "platt"),
        (lambda z: 3 * np.tanh(2 * z), "temperature", "isotonic"),
    ],
)
def test_auto_chooses_as_the_callback_does_and_the_audit_names_a_better_method(true_logit, chosen, better):
    logits, labels = simulated(12, true_logit)
    assert choose_for_sigmoid(grouped(logits, labels)).method == chosen
    assert fit_calibration([(logits, labels)], "binary").method == chosen
    assert audited(logits, labels).better_method == better


def test_an_evaluation_warns_if_the_calibration_makes_its_tiles_worse():
    record = fit_calibration([simulated(12)], "binary")
    logits, labels = simulated(3, lambda z: z)
    with pytest.warns(PvlightWarning, match="held-out data worse: temperature raises the NLL of these tiles"):
        audit_figures(counts_of(logits, labels), grouped(logits, labels), record, 0.5, fitted_here=False)


def test_an_evaluation_fits_nothing():
    figures = audited(*simulated(12), fitted_here=False)
    assert (figures.out_of_fold, figures.intervals.temperature, figures.intervals.threshold) == (
        {},
        None,
        None,
    )
    assert figures.intervals.iou[0] < figures.threshold.iou


def test_three_thousand_groups_lose_no_pixel_and_take_no_more_memory_than_three_hundred():
    one, peaks = counts_of(*drawn(3000)), []
    for groups in (300, 3000):
        tracemalloc.start()
        counts = GroupCounts.of(one for _ in range(groups))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    total = counts.total(np.ones(counts.pools))
    assert (counts.groups, total.pixels, total.positive_pixels) == (3000, 9e6, 3000 * one.positive_pixels)
    assert torch.from_numpy(total.logits).diff().min() > 0
    assert peaks[1] < 1.05 * peaks[0]
