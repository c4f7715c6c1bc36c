import numpy as np
import pytest
import torch
from sklearn.isotonic import IsotonicRegression

from pvlight import IsotonicScaler
from pvlight.calibration.scores import points
from pvlight.calibration.tallies import fit_record
from tests.helpers import counts_of, drawn, histogram_of


@pytest.mark.parametrize("size", [300, 300_000])
def test_it_equals_scikit_learn_on_the_same_counts_also_between_and_beyond_them(size):
    logits, target = drawn(size, 1.5)
    logits = (logits.sinh() + 0.3).half()
    logits[:40] = torch.tensor([0.0, -0.0]).repeat(20)
    scaler = IsotonicScaler().fit(histogram_of(logits, target))
    expected = IsotonicRegression(out_of_bounds="clip").fit(logits.double(), target.double())
    anywhere = torch.linspace(-12, 12, 4001, dtype=torch.float64).sinh()
    assert scaler(anywhere).sigmoid().numpy() == pytest.approx(expected.predict(anywhere), abs=2e-6)
    assert len(scaler.knots) < 400


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("logits", [[-3, -2, 2, 3], [1, 1, 1, 1], [3, 2, -2, -3]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_never_gives_exactly_0_or_1(logits, dtype):
    scaler = IsotonicScaler().fit(histogram_of(torch.tensor(logits).float(), [0, 0, 1, 1]))
    probabilities = scaler(torch.tensor([-torch.inf, -1e4, 0, 1e4, torch.inf], dtype=dtype)).sigmoid()
    assert 0 < probabilities.min() <= probabilities.max() < 1
    assert probabilities.diff().min() >= 0


def test_it_survives_a_state_dict():
    restored = IsotonicScaler()
    restored.load_state_dict(IsotonicScaler([[-1, 0.2], [1, 0.6]]).state_dict())
    assert restored(torch.tensor([-5.0, 0, 5])).sigmoid().tolist() == pytest.approx([0.2, 0.4, 0.6])


@pytest.mark.parametrize(
    "knots", [[[0, 0.5]], [[0, 0.5], [1, 0.4]], [[0, 0], [1, 1]], [[0, 0.1], [np.nan, 0.2]]]
)
def test_knots_that_are_no_rising_curve_are_refused(knots):
    with pytest.raises(ValueError, match="knots"):
        IsotonicScaler(knots)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(20))
def test_the_mask_has_the_reported_iou_where_levels_are_simple_fractions(seed):
    logits, target = drawn(60, 1.5, seed)
    logits = logits.half().float()
    counts = counts_of(logits, target)
    record = fit_record(counts, fingerprint="", tta="none", tile_size=None, gsd=None, method="isotonic")
    threshold, mask = record.methods["isotonic"].thresholds["max-iou"], record.mask(logits)
    (reported,) = points(counts.scaled(record.scaling("isotonic")), [threshold])
    assert reported.iou == pytest.approx((mask & target.bool()).sum() / (mask | target.bool()).sum())
