import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics

from pvlight.calibration.scores import points, search
from tests.helpers import counts_of, drawn

LOGITS, TARGET = drawn(4000, temperature=1)
LOGITS = LOGITS.half().double()
PROBABILITIES = expit(LOGITS.numpy())


def test_a_point_equals_scikit_learns_scores():
    (point,) = points(counts_of(LOGITS, TARGET), [0.3])
    scorers = (metrics.jaccard_score, metrics.f1_score, metrics.precision_score, metrics.recall_score)
    expected = [scorer(TARGET, PROBABILITIES > 0.3) for scorer in scorers]
    assert [point.iou, point.dice, point.precision, point.recall] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "beta"),
    [("high-recall", 2), ("max-iou", 1), ("high-precision", 0.5), ("clutter-rejection", 0.25)],
)
def test_no_threshold_beats_an_operating_point_at_its_own_score(name, beta):
    def f_score(threshold):
        return metrics.fbeta_score(TARGET, threshold < PROBABILITIES, beta=beta)

    found = search(counts_of(LOGITS, TARGET))[name]
    assert f_score(found) >= max(map(f_score, np.arange(1, 100) / 100)) - 1e-12


def test_balanced_has_equal_precision_and_recall():
    counts = counts_of(LOGITS, TARGET)
    (point,) = points(counts, [search(counts)["balanced"]])
    assert point.precision == pytest.approx(point.recall, abs=2e-3)
    assert point.recall > 0.5


@pytest.mark.parametrize(
    ("logits", "expected"), [([-3.0, 3.0], 0.5), ([1.0, 3.0], 0.732), ([-3.0, -1.0], 0.268)]
)
def test_ties_go_to_the_threshold_nearest_one_half(logits, expected):
    assert search(counts_of(logits, [0, 1]))["max-iou"] == expected
