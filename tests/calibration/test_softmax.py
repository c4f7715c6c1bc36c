"""The top-label metrics, and the temperature of a softmax from a sample."""

import tracemalloc

import pytest
import torch
from torchmetrics.functional.classification import multiclass_calibration_error

from pvlight import BinaryECE, InputError, MulticlassECE, MulticlassMCE, PlattScaler, TemperatureScaler
from pvlight.calibration import sample
from pvlight.calibration.tallies import SoftmaxTally
from pvlight.calibration.tensors import Ranks
from tests.calibration.references import float64_temperature, rows_of, top_label_errors
from tests.callback.toy import drawn_for
from tests.helpers import drawn, histogram_of


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(5000, 7), (2, 7, 300, 300), (3, 7, 4, 5, 60)])
def test_the_metrics_are_those_of_float64_whatever_the_batches(shape, dtype):
    logits, target = drawn_for("multiclass", shape)
    logits = logits.to(dtype)  # In bfloat16 the top logits often tie.
    expected = top_label_errors(rows_of(logits).softmax(dim=1), target.ravel(), 10)
    for kind, value in zip((MulticlassECE, MulticlassMCE), expected, strict=True):
        whole, parts = (kind(7, 10, from_logits=True) for _ in range(2))
        parts.update(logits[1:], target[1:])
        parts.update(logits[:1], target[:1])
        assert whole(logits, target) == parts.compute() == pytest.approx(value, abs=1e-6)


def test_probabilities_with_ignored_pixels_give_torchmetrics_value_and_are_not_changed():
    logits, target = drawn_for("multiclass", (4, 5, 20, 20))
    probabilities, target[0] = logits.softmax(dim=1), -1
    expected = multiclass_calibration_error(probabilities, target, 5, ignore_index=-1).item()
    assert MulticlassECE(5, ignore_index=-1)(probabilities, target) == pytest.approx(expected, abs=1e-5)
    assert torch.equal(probabilities, logits.softmax(dim=1))


@pytest.mark.parametrize(
    ("preds", "target", "message"),
    [
        ([[2.0, -1.0, 0.0]], [0], "from_logits=True"),
        ([[0.5, 0.5]], [0], "3 classes"),
        ([[0.5, 0.5, 0.0]], [3], r"labels \[3\]"),
        ([[0.5, 0.5, torch.nan]], [0], "NaN"),
        ([[0.5, 0.5, 0.0]], [0, 1], "shape"),
    ],
)
def test_bad_input_is_named_and_counts_nothing(preds, target, message):
    metric = MulticlassECE(3)
    with pytest.raises(InputError, match=message):
        metric.update(torch.tensor(preds), torch.tensor(target))
    assert metric.compute().isnan()


def test_arrays_serve_as_tensors_do():
    logits, target = drawn(500)
    arrays = logits.numpy()[::-1], target.numpy().astype(">u2")[::-1]
    assert BinaryECE(from_logits=True)(*arrays) == BinaryECE(from_logits=True)(logits, target)
    for kind in (TemperatureScaler, PlattScaler):
        fitted = kind().fit(histogram_of(logits, target))
        assert kind().fit(*arrays).scaling == kind().fit(logits, target).scaling == fitted.scaling
        assert torch.equal(fitted(logits.numpy()), fitted(logits))
    logits, target = drawn_for("multiclass", (500, 3))
    metric = MulticlassECE(3, from_logits=True)
    assert metric(logits.numpy(), target.numpy()) == metric(logits, target)


@pytest.mark.parametrize("temperature", [0.01, 0.2, 1, 10, 200])
def test_the_temperature_is_that_of_float64_at_any_scale(temperature):
    logits, target = drawn_for("multiclass", (4000, 6), temperature)
    scaler = TemperatureScaler().fit(logits, target)
    assert scaler.temperature == pytest.approx(float64_temperature(logits, target), rel=2e-4)
    assert scaler.unreliable is None


def test_a_class_that_is_masked_with_minus_infinity_changes_nothing():
    logits, target = drawn_for("multiclass", (4000, 3), 10)
    masked = torch.cat([logits, torch.full((4000, 1), -torch.inf)], dim=1)
    expected = TemperatureScaler().fit(logits, target).temperature
    assert TemperatureScaler().fit(masked, target).temperature == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, -1e4])
def test_one_label_in_a_masked_class_hardly_moves_the_temperature(mask):
    logits, target = drawn_for("multiclass", (4000, 3), 1)
    expected = float64_temperature(logits, target)
    logits[0, target[0]] = mask
    assert TemperatureScaler().fit(logits, target).temperature == pytest.approx(expected, rel=0.02)


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(sample, "_MOST_PIXELS", 2**15)


@pytest.mark.parametrize("order", [1, -1])
def test_a_small_sample_finds_the_temperature_of_sorted_pixels_with_rare_errors(small_sample, order):
    logits, target = drawn_for("multiclass", (400_000, 4), 1)
    logits[4000:] += 30 * torch.nn.functional.one_hot(target[4000:])
    target[-10:] = (target[-10:] + 1) % 4  # These ten confident errors move the temperature by a tenth.
    expected = float64_temperature(logits, target)
    assert expected > 1.08 * float64_temperature(logits[:-10], target[:-10])
    fitted = TemperatureScaler().fit(logits.numpy()[::order], target.numpy()[::order])
    assert fitted.temperature == pytest.approx(expected, rel=0.005)


def test_memory_does_not_grow_with_the_pixels_and_no_global_random_numbers_are_used(small_sample):
    (logits, target), peaks = drawn_for("multiclass", (1, 4, 200, 200)), []
    state = torch.get_rng_state()
    tracemalloc.start()
    tally = SoftmaxTally(4, None, Ranks(), [])
    for batches in (3, 30):
        for _ in range(batches):
            tally.update(logits, target)
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
    assert torch.equal(torch.get_rng_state(), state)
