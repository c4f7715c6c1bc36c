"""Which of a record's fits gives the existence probabilities, and when there are none."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from scipy.special import expit

from pvlight import InputError, load_calibration
from pvlight.inference.existence import array_calibration
from pvlight.outlines.outliner import Outlines
from tests.helpers import TINY_CHECKPOINT, record_for

# One array of 100 pixels, with a mean logit of 2 and a peak of 3.
OUTLINES = Outlines(np.array([shapely.box(0, 0, 10, 10)]), *np.array([[0.9], [2.0], [3.0]]))
FIT = {
    "method": "temperature",
    "cut": 0.0,
    "found": 50,
    "real": 30,
    "existence": {"weights": [0.5, 0.0, 0.25], "bias": -3.0},
}


def record_with(**changes):
    """Its operating points reach from 0.5 to 0.9, and T is 0.5."""
    return replace(record_for({}), arrays=[FIT | changes])


@pytest.mark.parametrize(
    ("method", "threshold"), [("temperature", 0.5), ("temperature", 0.7), ("platt", 0.25)]
)
def test_one_fit_serves_every_method_and_the_range_of_its_operating_points(method, threshold):
    calibration = array_calibration(record_with().using(method), "none", threshold)
    assert calibration.probabilities(OUTLINES) == pytest.approx([expit(0.5 * np.log(100) + 0.75 - 3)])


def test_a_threshold_beyond_the_operating_points_is_served_if_it_was_calibrated():
    assert array_calibration(record_with(cut=0.5 * np.log(0.1 / 0.9)), "none", 0.1).existence


@pytest.mark.parametrize(
    ("record", "tta", "threshold", "reason"),
    [
        (None, "none", 0.5, "no calibration"),
        (record_for({}), "none", 0.5, "calibrate --tta none"),
        (record_with(), "flips", 0.5, "calibrate --tta flips"),
        (record_with(), "none", 0.1, "--threshold 0.1"),
        (record_with(existence={"weights": [1, 1, 1], "bias": 0}), "none", 0.7, "--threshold 0.7"),
        (record_with(existence=None, found=12, real=3), "none", 0.5, "found 12 arrays, 3 of them real"),
    ],
)
def test_what_cannot_be_known_is_nan_with_its_reason(record, tta, threshold, reason):
    calibration = array_calibration(record, tta, threshold)
    assert reason in calibration.no_existence_because
    assert np.isnan(calibration.probabilities(OUTLINES)).tolist() == [True]


def test_a_released_record_gives_the_probabilities_of_each_of_its_fits():
    record = load_calibration(TINY_CHECKPOINT)
    assert len(record.arrays) > 3
    for fit in record.arrays:
        cut = record.scaling(fit["method"]).probabilities(np.array([fit["cut"]]))[0]
        threshold = min(record.methods[fit["method"]].thresholds.values(), key=lambda one: abs(one - cut))
        expected = expit(np.dot(fit["existence"]["weights"], [np.log(100), 2, 3]) + fit["existence"]["bias"])
        calibration = array_calibration(record.using(fit["method"]), "none", threshold)
        assert calibration.probabilities(OUTLINES) == pytest.approx([expected], rel=1e-12)


@pytest.mark.parametrize("damage", [{"existence": {"weights": [1, np.nan, 1], "bias": 0}}, {"cut": None}])
def test_a_damaged_fit_is_refused(damage):
    with pytest.raises(InputError, match="fit to arrays cannot be read"):
        array_calibration(record_with(**damage), "none", 0.5)
