import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy.special import expit
from torchmetrics import MetricCollection

from pvlight import BinaryECE, BinaryMCE, LogitHistogram
from tests.helpers import drawn, reference_errors

COUNTERS = [lambda **kw: BinaryECE(from_logits=True, **kw), LogitHistogram]


def test_probability_one_is_in_the_last_bin():
    assert BinaryECE(10)(torch.tensor([0.95, 1.0]), torch.tensor([1, 0])) == pytest.approx(0.475)


@pytest.mark.parametrize("n_bins", [4, 10, 15, 20, 25, 49, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bins_are_closed_on_the_right_and_zero_joins_the_first(n_bins, dtype):
    metric = BinaryECE(n_bins)
    edges = torch.tensor([i / n_bins for i in range(n_bins + 1)], dtype=dtype)
    metric.update(edges, torch.zeros(n_bins + 1))
    assert metric.pixels[0].tolist() == [2] + [1] * (n_bins - 1)


def test_logits_between_zero_and_one_are_still_logits():
    ece = BinaryECE(from_logits=True)(torch.tensor([0.2, 0.8]), torch.tensor([0, 1]))
    assert ece == pytest.approx((expit(0.2) + 1 - expit(0.8)) / 2)


@pytest.mark.parametrize("seed", range(12))
def test_any_batching_order_and_merge_equals_float64_numpy(seed):
    rng = np.random.default_rng(seed)
    size, n_bins = int(rng.integers(1, 30_000)), int(rng.integers(1, 40))
    logits, target = drawn(size, rng.uniform(0.2, 3), seed, spread=rng.uniform(0.1, 9))
    target[1:][torch.from_numpy(rng.random(size - 1) < 0.2)] = 255
    expected = reference_errors(logits.sigmoid()[target != 255], target[target != 255], n_bins)
    for kind, value in zip((BinaryECE, BinaryMCE), expected, strict=True):
        whole, left, right = (kind(n_bins, ignore_index=255) for _ in range(3))
        probabilities = logits.sigmoid()
        whole.update(probabilities, target)
        for number, batch in enumerate(
            np.split(rng.permutation(size), np.sort(rng.integers(0, size + 1, 7)))
        ):
            (left, right)[number % 2].update(probabilities[batch], target[batch])
        left.merge_state(right)
        assert whole.compute() == pytest.approx(value, abs=1e-7)
        assert torch.equal(left.compute(), whole.compute())


def test_sums_do_not_stall_at_billions_of_pixels():
    target = torch.zeros(2**25, dtype=torch.uint8)
    target[::100] = 1
    metric = BinaryECE()
    metric.update(torch.full((2**25,), 0.01), target)
    for _ in range(10):
        metric.merge_state(metric.clone())
    assert metric.pixels.sum() == 2**35
    assert metric.compute() == pytest.approx(abs(0.01 - target.sum().item() / 2**25), abs=1e-8)


@pytest.mark.parametrize("make", COUNTERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_infinite_logits_count_as_the_same_values_in_float32(make, dtype):
    logits, target = drawn(5000)
    logits = logits.to(dtype)
    logits[:2] = torch.tensor([torch.inf, -torch.inf])
    with torch.autocast("cpu", dtype):
        half = make()(logits, target)
    assert torch.equal(half, make()(logits.float().nan_to_num(posinf=16, neginf=-16), target))


@pytest.mark.parametrize("make", COUNTERS)
@pytest.mark.parametrize(
    ("logits", "target", "message"),
    [
        (torch.tensor([0.0, torch.nan]), torch.tensor([0, 1]), "NaN"),
        (torch.zeros(2), torch.tensor([0, 255]), r"labels \[255\]"),
        (torch.zeros(2), torch.tensor([0, 256]), r"labels \[256\]"),
        (torch.zeros(2), torch.tensor([0, 0.5]), r"labels \[0.5\]"),
        (torch.zeros(2), torch.tensor([0, -1]), r"labels \[-1\]"),
        (torch.zeros(2, 3), torch.zeros(3, 2), r"shape \(2, 3\) and the target \(3, 2\)"),
        (torch.zeros(2, 2, 4, 4), torch.zeros(2, 4, 4), "shape"),
    ],
)
def test_bad_input_is_named(make, logits, target, message):
    with pytest.raises(ValueError, match=message):
        make()(logits, target)


def test_logits_are_not_taken_for_probabilities():
    with pytest.raises(ValueError, match="from_logits=True"):
        BinaryECE()(torch.tensor([-0.5, 0.5]), torch.tensor([0, 1]))


@pytest.mark.parametrize("make", COUNTERS)
def test_a_negative_ignore_index_does_not_wrap_around_in_bytes(make):
    with pytest.raises(ValueError, match="255"):
        make(ignore_index=-1)(torch.zeros(2), torch.tensor([0, 255], dtype=torch.uint8))


@pytest.mark.parametrize("make", COUNTERS)
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.float16, torch.float64])
def test_label_type_and_channel_axis_make_no_difference(make, dtype):
    logits, target = drawn((2, 5, 7))
    expected = make()(logits, target)
    assert torch.equal(make()(logits[:, None], target.to(dtype)), expected)
    assert torch.equal(make()(logits, target[:, None].to(dtype)), expected)


@pytest.mark.parametrize("make", COUNTERS)
def test_ignored_pixels_may_hold_anything_and_inputs_stay_unchanged(make):
    logits, target = torch.tensor([1.0, torch.nan, torch.inf]), torch.tensor([1, -1, -1], dtype=torch.int32)
    assert torch.equal(make(ignore_index=-1)(logits, target), make()(logits[:1], target[:1]))
    assert logits[2] == torch.inf
    assert target.tolist() == [1, -1, -1]


def test_forward_reset_collection_and_plot_behave_as_in_torchmetrics():
    collection = MetricCollection([BinaryECE(from_logits=True), BinaryMCE(from_logits=True)])
    first, second = drawn(500, seed=1), drawn(500, seed=2)
    collection(*first)
    assert collection(*second)["BinaryMCE"] == pytest.approx(
        reference_errors(second[0].sigmoid(), second[1])[1]
    )
    logits, target = map(torch.cat, zip(first, second, strict=True))
    expected = reference_errors(logits.sigmoid(), target)
    assert [float(value) for value in collection.compute().values()] == pytest.approx(expected)
    _, axes = collection["BinaryECE"].plot(ax=Figure().subplots())
    assert axes.lines[0].get_ydata()[0] == pytest.approx(expected[0])
    collection.reset()
    collection.update(*first)
    assert collection.compute()["BinaryECE"] == pytest.approx(
        reference_errors(first[0].sigmoid(), first[1])[0]
    )


def test_a_metric_of_no_pixels_is_nan_and_not_a_perfect_score():
    assert BinaryECE(ignore_index=255)(torch.tensor([0.5]), torch.tensor([255])).isnan()


def test_metrics_in_a_collection_keep_their_own_reading_of_the_input():
    collection = MetricCollection({"p": BinaryECE(), "z": BinaryECE(from_logits=True)})
    for value in (0.25, 0.75):
        collection.update(torch.tensor([value]), torch.tensor([0]))
    assert collection.compute()["z"] == pytest.approx((expit(0.25) + expit(0.75)) / 2)
