"""A record gives the same probabilities in NumPy, where maps are made, as in torch, where it is fitted."""

import numpy as np
import pytest
import torch
from scipy.special import expit

from pvlight import InputError
from pvlight.calibration.scalers import scaler_of
from pvlight.calibration.scaling import METHODS, Scaling
from pvlight.calibration.tallies import fit_record
from tests.helpers import counts_of, drawn

# There are more of these than fit into the buffer that `Scaling.probabilities` works in.
LOGITS = np.r_[-np.inf, -1e4, -0.0, np.linspace(-20, 20, 19_995), 1e4, np.inf].astype(np.float32)


@pytest.fixture(scope="module")
def record():
    logits, target = drawn(20_000)
    counts = counts_of(logits + 1, target)
    return fit_record(counts, fingerprint="", tta="none", tile_size=None, gsd=None, method="temperature")


@pytest.mark.parametrize("method", METHODS)
def test_it_equals_the_torch_scaler_also_for_infinite_logits(record, method):
    scaling, logits = record.scaling(method), torch.from_numpy(LOGITS)
    scaler = scaler_of(scaling)
    assert np.isfinite(scaling.logits(LOGITS)).all()
    assert np.allclose(scaling.logits(LOGITS), scaler(logits.double()), rtol=1e-6, atol=1e-6)
    assert np.allclose(scaling.probabilities(LOGITS), scaler(logits).sigmoid(), rtol=0, atol=1e-6)


def test_raw_logits_stay_as_they_are_but_infinite_ones_count_as_16():
    logits = np.array([-np.inf, -30, 0.5, np.inf])
    assert Scaling().logits(logits).tolist() == [-16, -30, 0.5, 16]
    assert logits[-1] == np.inf


@pytest.mark.parametrize("part", [np.s_[:], np.s_[::-2, 3::7], np.s_[:0]])
def test_probabilities_are_float32_in_the_shape_and_order_of_the_logits(part):
    logits = drawn((100, 200))[0].numpy()[part].T
    probabilities = Scaling("platt", {"a": 2, "b": -1}).probabilities(logits)
    assert (probabilities.shape, probabilities.dtype) == (logits.shape, np.float32)
    assert np.allclose(probabilities, expit(2 * logits - 1))


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        ("temperature", {"temperature": 0}),
        ("temperature", {"temperature": np.nan}),
        ("platt", {"a": -1, "b": 0}),
        ("platt", {"a": 1, "b": np.inf}),
        ("isotonic", {"knots": [[0, 0.5], [1, 0.4]]}),
    ],
)
def test_parameters_of_no_increasing_function_are_refused(method, parameters):
    with pytest.raises(InputError, match="must be"):
        Scaling(method, parameters)
