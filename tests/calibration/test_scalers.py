import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from pvlight import PlattScaler, TemperatureScaler
from pvlight.errors import PvlightWarning
from tests.helpers import drawn, histogram_of


def logistic_fit(logits, target, intercept):
    model = LogisticRegression(C=np.inf, fit_intercept=intercept, tol=1e-12, solver="newton-cholesky")
    return model.fit(logits.double().numpy()[:, None], target.numpy())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("temperature", "spread"), [(0.1, 2), (0.4, 2), (1, 2), (7, 20), (50, 3), (50, 150)])
def test_temperature_equals_a_float64_fit_on_all_pixels(temperature, spread):
    logits, target = drawn(400_000, temperature, spread=spread)
    fitted = TemperatureScaler().fit(histogram_of(logits, target)).temperature
    assert fitted == pytest.approx(1 / logistic_fit(logits, target, intercept=False).coef_.item(), rel=1e-3)
    assert fitted == pytest.approx(temperature, rel=0.15)


@pytest.mark.filterwarnings("ignore")
def test_platt_equals_logistic_regression():
    logits, target = drawn(200_000, 0.4)
    scaler = PlattScaler().fit(histogram_of(logits + 3, target))
    expected = logistic_fit(logits + 3, target, intercept=True)
    assert (scaler.a, scaler.b) == pytest.approx(
        (expected.coef_.item(), expected.intercept_.item()), rel=1e-3
    )
    assert scaler.unreliable is None


def test_scalers_map_logits_to_logits_and_survive_a_state_dict():
    logits = torch.tensor([-torch.inf, -1.0, 3.0], dtype=torch.float16)
    assert TemperatureScaler(0.5)(logits).tolist() == [-32, -2, 6]
    restored = PlattScaler()
    restored.load_state_dict(PlattScaler(2, 1).state_dict())
    assert restored(logits).tolist() == [-31, -1, 7]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_fit_is_the_same_in_any_autograd_mode(mode):
    data = drawn(5000)
    with mode():
        inside = TemperatureScaler().fit(histogram_of(*data))
    expected = TemperatureScaler().fit(histogram_of(*data)).temperature
    assert inside.temperature == expected
    assert inside.fit(histogram_of(*data)).temperature == expected


LOGITS, TARGET = drawn(20_000, mean=0)


@pytest.mark.parametrize(
    ("logits", "target", "reason"),
    [
        (LOGITS, TARGET.roll(1), "hardly rank"),
        (-LOGITS, TARGET, "hardly rank"),
        (torch.zeros_like(LOGITS), TARGET, "hardly rank"),
        (LOGITS, LOGITS > 0, "separate"),
        (LOGITS * 1e4, LOGITS > 0, "separate"),
        (LOGITS.sigmoid(), TARGET, "like probabilities"),
        (LOGITS, torch.zeros_like(TARGET), "one class"),
        (-LOGITS.abs(), torch.zeros_like(TARGET), "one class"),
        (LOGITS, torch.ones_like(TARGET), "one class"),
    ],
)
def test_degenerate_pixels_give_a_finite_rising_map_that_is_flagged(logits, target, reason):
    with pytest.warns(PvlightWarning, match=reason):
        temperature, platt = (
            kind().fit(histogram_of(logits, target)) for kind in (TemperatureScaler, PlattScaler)
        )
    assert 0 < temperature.temperature < math.inf
    assert 0 < platt.a < math.inf
    assert math.isfinite(platt.b)
    assert reason in temperature.unreliable


@pytest.mark.parametrize("scale", [1e-4, 1e5])
def test_a_temperature_held_at_its_bound_is_flagged(scale):
    with pytest.warns(PvlightWarning, match="no temperature"):
        assert TemperatureScaler().fit(histogram_of(LOGITS * scale, TARGET)).unreliable


@pytest.mark.filterwarnings("ignore")
def test_platt_on_inverted_logits_falls_back_to_the_pv_share():
    logits, target = drawn(20_000)
    scaler = PlattScaler().fit(histogram_of(-logits, target))
    assert scaler(-logits).sigmoid().mean() == pytest.approx(target.numpy().mean(), abs=1e-3)
