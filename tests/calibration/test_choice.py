"""What method="auto" chooses, on logits whose class weights and class shares are known."""

import json
import logging
import re

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from benchmarks.choice import SHARES, weighted_logits
from pvlight import CalibrationRecord, InputError, fit_calibration
from pvlight.calibration import sample
from pvlight.calibration.choice import RunSums, choose
from tests.calibration.references import rows_of
from tests.callback.toy import drawn_for

WEIGHTS = [1, 2, 4, 8, 16]


def scenes(offsets, images=4, seed=0):
    """Scenes of neighbouring images. In each, the true logits differ from the network's by an offset."""
    logits, _ = drawn_for("multiclass", (len(offsets) * images, 3, 32, 32), 1, seed)
    shifted = logits + torch.tensor(offsets).repeat_interleave(images, 0)[:, :, None, None]
    noise = torch.rand(logits.shape, generator=torch.Generator().manual_seed(seed + 1))
    return logits, (shifted - (-noise.log()).log()).argmax(dim=1)


def test_class_weights_are_undone_so_that_the_areas_of_new_images_are_right(caplog):
    with caplog.at_level(logging.INFO):
        record = fit_calibration([weighted_logits(WEIGHTS, 1.5, 0, images=60, side=48)], "multiclass")
    logits, labels = weighted_logits(WEIGHTS, 1.5, 1, images=60, side=48)
    ratios = {
        m: record.probabilities(logits, m).sum(dim=(0, 2, 3)) / labels.ravel().bincount()
        for m in record.methods
    }
    assert "auto takes bias: a bias for each class lowers the NLL of held-out images by" in caplog.text
    assert ratios["bias"].tolist() == pytest.approx([1] * 5, abs=0.05)
    assert ratios["temperature"].max() > 2
    parameters = record.methods["bias"].parameters
    assert parameters["temperature"] == pytest.approx(1.5, rel=0.03)
    assert parameters["biases"] == pytest.approx(np.log(WEIGHTS).mean() - np.log(WEIGHTS), abs=0.15)
    assert torch.equal(record.mask(logits), logits.argmax(dim=1))
    assert not torch.equal(record.mask(logits), record.probabilities(logits).argmax(dim=1))
    assert CalibrationRecord.from_dict(json.loads(json.dumps(record.to_dict()))) == record


def test_a_weighted_rare_class_gets_platts_fit_and_each_label_has_its_own_method():
    pairs = [weighted_logits(weights, 1.5, 0) for weights in ([1, 10], [1, 1])]
    logits, target = (torch.stack(column, dim=1) for column in zip(*pairs, strict=True))
    record = fit_calibration([(logits, target)], "multilabel")
    assert [one.method for one in (record, *record.labels)] == ["auto", "platt", "temperature"]
    assert record.labels[0].methods["platt"].parameters == pytest.approx(
        {"a": 1 / 1.5, "b": -np.log(10)}, rel=0.1
    )
    assert record.probabilities(logits).mean(dim=(0, 2, 3)).tolist() == pytest.approx(
        [SHARES[-1]] * 2, rel=0.3
    )
    assert torch.equal(record.mask(logits)[:, 0], record.labels[0].mask(logits[:, 0]))
    assert CalibrationRecord.from_dict(record.to_dict()) == record


@pytest.mark.parametrize(("task", "weights"), [("multiclass", [1] * 5), ("binary", [1, 1])])
def test_a_pure_temperature_error_keeps_the_temperature(task, weights):
    records = [fit_calibration([weighted_logits(weights, 2, seed, side=16)], task) for seed in range(10)]
    assert {record.method for record in records} == {"temperature"}


def test_a_bias_that_learns_the_shares_of_one_scene_is_refused_although_it_wins_on_single_images():
    logits, target = scenes([[1.5, 0, -1.5], [0, 0, 0]], images=10)
    assert fit_calibration([(logits, target)], "multiclass").method == "temperature"
    order = torch.arange(20).view(2, 10).T.ravel()  # Now every run has images of both scenes.
    assert fit_calibration([(logits[order], target[order])], "multiclass").method == "bias"


@pytest.mark.parametrize(
    ("gains", "rare_pixels", "method", "reason"),
    [
        ([(30, -10)] * 5, [200] * 5, "bias", "by 20.0%, and gains at other class shares"),
        ([(-3, 1)] * 5, [200] * 5, "temperature", "raises.*no better"),
        ([(0.6, -0.1)] * 5, [200] * 5, "temperature", "too little to matter"),
        ([(30, -10)] * 3 + [(5, -20)] * 2, [200] * 5, "temperature", "may be luck"),
        ([(30, -20)] * 5, [50, 100, 200, 300, 350], "temperature", "would lose if the class shares changed"),
    ],
)
def test_each_check_refuses_with_its_own_reason(gains, rare_pixels, method, reason):
    pixels = np.array([[1000 - rare, rare] for rare in rare_pixels], float)
    losses = np.full((5, 2), 50.0)
    areas = np.tile(pixels.mean(axis=0), (5, 1))  # The network does not notice the runs' class shares.
    plain = RunSums(pixels, losses, areas, areas / 2, areas / 2)
    held_out = {"temperature": plain, "bias": plain._replace(losses=losses - gains)}
    choice = choose(held_out, "bias")
    assert choice.method == method
    assert re.search(reason, choice.because)


def test_mild_weights_are_undone_where_the_runs_differ_in_their_shares_but_agree_on_the_bias():
    logits, _ = drawn_for("multiclass", (10, 3, 64, 64), 1)
    logits[:, 0] += torch.linspace(-3, 3, 10)[:, None, None]
    torch.manual_seed(0)
    target = torch.distributions.Categorical(logits=logits.movedim(1, -1)).sample()
    record = fit_calibration([(logits + torch.tensor([0.5, 0, 0])[:, None, None], target)], "multiclass")
    first, second, _ = record.methods["bias"].parameters["biases"]
    assert (record.method, second - first) == ("bias", pytest.approx(0.5, abs=0.06))


def test_a_class_keeps_its_bias_only_as_far_as_the_scenes_agree_on_it():
    logits, target = scenes([[2, -2, 3], [2, -2, -1]], images=5)  # The third's mean bias is about 1.
    biases = fit_calibration([(logits, target)], "multiclass").methods["bias"].parameters["biases"]
    assert biases[1] < -1
    assert abs(biases[2]) < 0.25


def test_one_image_gives_no_choice():
    record = fit_calibration([weighted_logits(WEIGHTS, 1, 0, images=1)], "multiclass")
    assert (record.method, record.chosen_because[:25]) == ("temperature", "a choice needs two images")


def test_the_biases_are_those_of_float64_and_a_class_without_pixels_gets_the_lowest():
    logits, labels = weighted_logits(WEIGHTS, 3, 0, images=1, side=96)
    rows, labels_ = rows_of(logits).numpy(), labels.ravel()
    logits = torch.cat([logits, logits.mean(dim=1, keepdim=True)], dim=1)

    def nll(x):
        biases = x[1:] - x[1:].mean()
        return -log_softmax(rows / x[0] + biases, axis=1)[np.arange(len(rows)), labels_].mean()

    best = minimize(nll, [2, 0, 0, 0, 0, 0], tol=1e-5).x
    fitted = fit_calibration([(logits, labels)], "multiclass", method="bias").methods["bias"].parameters
    assert fitted["temperature"] == pytest.approx(best[0], rel=2e-3)
    biases = best[1:] - best[1:].mean()
    assert fitted["biases"] == pytest.approx([*biases, biases.min()], abs=0.01)


@pytest.mark.parametrize(("weights", "method"), [(WEIGHTS, "bias"), ([1] * 5, "temperature")])
def test_a_class_that_is_absent_from_the_images_does_not_disturb_the_others(weights, method):
    logits, labels = weighted_logits(weights, 1.5, 0, images=40, side=48)
    record = fit_calibration([(logits, labels.masked_fill(labels == 2, 255))], "multiclass", ignore_index=255)
    biases = np.delete(record.methods["bias"].parameters["biases"], 2)
    expected = -np.log(np.delete(weights, 2))
    assert record.method == method
    assert biases == pytest.approx(expected - expected.mean(), abs=0.15)


def test_a_rare_class_that_lies_in_two_images_gets_its_true_area():
    random = np.random.default_rng(0)
    labels = random.choice(3, (20, 32, 32), p=[0.7, 0.2, 0.1])
    labels[[0, 19], :6, :6] = 3
    evidence = 2.5 * np.eye(4)[labels] + random.normal(size=(*labels.shape, 4))
    logits = torch.from_numpy(2.5 * evidence).float().movedim(-1, 1)  # As after balanced class weights.
    record = fit_calibration([(logits, labels)], "multiclass")
    plain, biased = (record.probabilities(logits, one)[:, 3].sum() / 72 for one in ("temperature", "bias"))
    assert (record.method, plain > 10, biased.item()) == ("bias", True, pytest.approx(1, abs=0.1))


def test_a_small_sample_gets_the_area_of_a_very_rare_class_whatever_the_batches(monkeypatch):
    monkeypatch.setattr(sample, "_MOST_PIXELS", 2**14)
    logits, labels = drawn_for("multiclass", (24, 3, 128, 128), 1)
    labels[(labels == 2) & (torch.arange(128 * 128).view(128, 128) % 997 > 0)] = 255
    whole, parts = (
        fit_calibration(
            zip(logits.split(size), labels.split(size), strict=True), "multiclass", ignore_index=255
        )
        for size in (24, 5)
    )
    area = whole.probabilities(logits)[:, 2][labels != 255].sum()
    assert area / (labels == 2).sum() == pytest.approx(1, abs=0.05)
    assert parts == whole


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batches"),
        ((torch.ones(2, 4, 4),) * 2, r"pass \[\(logits, target\)\]"),
        ([{"a": 1}], "a dict"),
        ([(torch.ones(2, 4, 4),) * 3], "a tuple of 3 items"),
    ],
)
def test_fit_calibration_names_what_is_no_batch(batches, message):
    with pytest.raises(InputError, match=message):
        fit_calibration(batches)
