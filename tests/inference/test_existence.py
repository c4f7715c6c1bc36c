"""The probability that an array is real, and the capacity that follows from it."""

from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pvlight.audit.arrays import Matched
from pvlight.audit.audit import fit_to_arrays
from pvlight.inference.existence import ArrayFit, Existence, array_calibration, array_features
from tests.helpers import record_for

GROUP_AREA = 1e5


def survey(rng, groups, real=8.0, false=3.0, log_area=5.0):
    """Found arrays, and each group's searched and PV area, and the area missed in all.

    Each group has its own share of missed arrays, bias of outlines and rate of false arrays.
    """
    rows, pv, missed = [], np.zeros(groups), 0.0
    for group in range(groups):
        areas = rng.lognormal(log_area, 0.5, rng.poisson(real))
        pv[group] = areas.sum()
        is_seen = rng.random(len(areas)) < rng.beta(6, 2) ** (150 / areas)
        seen, missed = areas[is_seen] * rng.lognormal(-0.1, 0.1), missed + areas[~is_seen].sum()
        ghosts = rng.lognormal(4.6, 0.5, rng.poisson(false * rng.gamma(3, 1 / 3)))
        for is_real, own in ((True, seen), (False, ghosts)):
            means = rng.normal(2.5 if is_real else 1, 0.7, len(own))
            features = array_features(own, means, means + rng.random(len(own)))
            rows += [(group, area, is_real, one) for area, one in zip(own, features, strict=True)]
    kind = [("group", int), ("area", float), ("is_real", bool), ("features", float, 3)]
    return np.array(rows, kind), np.full(groups, GROUP_AREA), pv, missed


def fitted(rng, groups=40):
    found, searched, pv, missed = survey(rng, groups)
    return fit_to_arrays("temperature", 0.0, Matched(found, np.zeros(0), searched, pv, missed, min_area=1.0))


def estimate(fit, found, searched):
    return fit.capacity.of_map(found["area"], fit.existence(found["features"]), searched.sum())


def test_the_existence_probability_is_scikit_learns_regularized_regression_on_standardized_features():
    rng = np.random.default_rng(0)
    features = rng.normal([5, 2, 4], [1, 0.3, 2], (600, 3))
    is_real = rng.random(600) < expit(features @ [1, 3, 0] - 10)
    reference = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9)).fit(features, is_real)
    probabilities = Existence.fit(features, is_real)(features)
    assert probabilities == pytest.approx(reference.predict_proba(features)[:, 1], abs=2e-3)


def test_thirty_real_arrays_and_no_false_one_do_not_make_the_next_certain():
    features = np.random.default_rng(0).normal(size=(30, 3))
    assert Existence.fit(features, np.ones(30, bool))(features) == pytest.approx(30.5 / 31, abs=1e-3)


@pytest.mark.parametrize(("found", "real", "fits"), [(20, 5, True), (19, 10, False), (50, 4, False)])
def test_it_takes_twenty_arrays_and_five_real_ones(found, real, fits):
    features = np.random.default_rng(0).normal(size=(found, 3))
    assert (Existence.fit(features, np.arange(found) < real) is not None) == fits


@pytest.mark.parametrize(("calibration", "mapped"), [(10, 10), (40, 3), (40, 10), (40, 200)])
def test_nine_intervals_in_ten_hold_the_true_area_however_large_the_map(calibration, mapped):
    rng, held, errors = np.random.default_rng(1), [], []
    for _ in range(200):
        found, searched, pv, _ = survey(rng, mapped)
        expected, (low, high) = estimate(fitted(rng, calibration), found, searched)
        held.append(low <= pv.sum() <= high)
        errors.append(expected / pv.sum() - 1)
    assert 0.83 <= np.mean(held) <= 0.96
    assert abs(np.median(errors)) < 0.03


def test_false_arrays_are_discounted_by_the_area_searched_where_pv_is_rare():
    rng = np.random.default_rng(2)
    fit = fitted(rng, 400)
    found, searched, pv, _ = survey(rng, 1000, real=0.8)
    unadjusted = fit.existence(found["features"]) @ (fit.capacity.scale * found["area"] + fit.capacity.missed)
    assert unadjusted > 1.5 * pv.sum()
    assert estimate(fit, found, searched).expected == pytest.approx(pv.sum(), rel=0.1)


def test_large_arrays_are_not_marked_up_for_the_small_ones_that_the_calibration_missed():
    rng = np.random.default_rng(6)
    found, searched, pv, _ = survey(rng, 200, log_area=8)
    assert estimate(fitted(rng, 200), found, searched).expected == pytest.approx(pv.sum(), rel=0.06)


def test_finding_nothing_leaves_room_for_a_missed_array():
    rng = np.random.default_rng(3)
    expected, (low, high) = estimate(fitted(rng), *survey(rng, 1, real=0, false=0)[:2])
    assert (expected, low) == (0, 0)
    assert 100 < high < 2000  # An array has about 170.


def test_nine_groups_give_a_true_expectation_on_other_surveys_and_the_reason_for_no_interval():
    rng, errors, plain_errors = np.random.default_rng(4), [], []
    for _ in range(100):
        fit, (found, searched, pv, _) = fitted(rng, 9), survey(rng, 20)
        expected, interval = estimate(fit, found, searched)
        assert interval is None
        errors.append(expected / pv.sum() - 1)
        plain_errors.append(found["area"].sum() / pv.sum() - 1)
    assert abs(np.median(errors)) < 0.03 < abs(np.median(plain_errors))
    calibration = array_calibration(replace(record_for({}), arrays=[asdict(fit)]), "none", 0.5)
    assert "9 group(s)" in calibration.no_interval_because
    assert calibration.no_existence_because is None


def test_a_fit_comes_back_from_plain_values_and_a_damaged_one_is_refused():
    fit = fitted(np.random.default_rng(5))
    stored = asdict(fit)
    assert ArrayFit.from_dict(stored) == fit
    stored["capacity"]["scale"] = float("nan")
    with pytest.raises(ValueError, match="finite"):
        ArrayFit.from_dict(stored)


@pytest.mark.parametrize(("false", "least", "most"), [(3, 0, 0.15), (15, 0.95, 1)])
def test_the_interval_is_seldom_withheld_on_like_ground_and_nearly_always_among_false_arrays(
    false, least, most
):
    rng, withheld = np.random.default_rng(2), []
    for _ in range(200):
        fit, (found, searched, _, _) = fitted(rng), survey(rng, 5, false=false)
        existence = fit.existence(found["features"])
        withheld.append(bool(fit.likeness.why_unlike(fit.capacity, found["area"], existence, searched.sum())))
    assert least <= np.mean(withheld) <= most
