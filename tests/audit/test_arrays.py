"""The audit of whole arrays, and the fit of their existence probability."""

import numpy as np
import pytest
import shapely
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pvlight
from pvlight.audit.arrays import fit_existence
from tests.audit.streets import save_streets, streets
from tests.helpers import box_mask, fake_model, photo_of, reference_errors, save_raster

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    data = save_streets(tmp_path_factory.mktemp("streets"), "val", streets(9, seed=0))
    return pvlight.calibrate(data, fake_model(), tta="none", threshold=0.2)


def test_evaluate_scores_the_very_arrays_that_vectorize_writes(calibration, tmp_path):
    town = streets(9, seed=1)
    photo, mask = (np.concatenate(parts, axis=-2) for parts in zip(*town, strict=True))
    arrays = pvlight.evaluate(save_streets(tmp_path, "test", town), calibration.model).summary["arrays"]
    mapped = pvlight.vectorize(save_raster(tmp_path / "town.tif", photo), calibration.model).arrays
    x, y = shapely.get_coordinates(mapped.centroid).T
    is_real = mask[((5_400_000 - y) * 10).astype(int), ((x - 680_000) * 10).astype(int)]
    existence, labelled = mapped.existence_probability.to_numpy(), mask[8::64, 4::48].sum()

    assert (arrays["found"], arrays["labelled"]) == (len(mapped), labelled)
    assert arrays["precision"] == pytest.approx(is_real.mean())
    assert arrays["recall"] == pytest.approx(is_real.sum() / labelled)
    assert arrays["brier"] == pytest.approx(np.mean((existence - is_real) ** 2), abs=1e-3)
    assert arrays["ece"] == pytest.approx(reference_errors(existence, is_real, 5)[0], abs=1e-3)
    assert arrays["brier"] < arrays["brier_base_rate"] == pytest.approx(is_real.var())
    assert arrays["by_size"][0]["found"] == (mapped.area_m2 < 10).sum() < len(mapped)
    assert arrays["kwp_error"] == pytest.approx(mapped.area_m2.sum() * 100 / mask.sum() - 1, abs=1e-3)


def test_a_record_has_one_fit_which_scores_worse_out_of_fold(calibration):
    arrays, (fit,) = calibration.summary["arrays"], calibration.model.record.arrays
    assert (fit["found"], fit["real"] / fit["found"]) == (arrays["found"], arrays["precision"])
    assert arrays["brier"] < arrays["out_of_fold"]["brier"] < arrays["brier_base_rate"]


def test_an_array_is_real_only_if_over_half_of_it_is_labelled(tmp_path):
    photo, mask = np.full((3, 64, 192), 200, np.uint8), np.zeros((64, 192), np.uint8)
    for left, labelled in ((4, 22), (52, 18), (100, 0)):
        photo[:, 8:28, left : left + 40], mask[8:28, left : left + labelled] = 55, 1
    photo[:, 8:28, 148:188], mask[:, 144:] = 55, 255  # Nobody looked here.
    mask[40:60, 4:24] = 1
    arrays = pvlight.evaluate(save_streets(tmp_path, "test", [(photo, mask)]), fake_model()).summary["arrays"]
    assert [arrays[key] for key in ("found", "labelled", "precision", "recall")] == [3, 3, 1 / 3, 2 / 3]
    assert arrays["ece"] is None


def test_the_audit_fills_pinholes_as_the_map_does(tmp_path):
    shown = box_mask()
    shown[35:65:4, 25:95:4] = 0
    data = save_streets(tmp_path, "test", [(photo_of(shown), box_mask())])
    assert pvlight.evaluate(data, fake_model()).summary["arrays"]["kwp_error"] == pytest.approx(0, abs=1e-3)


def test_the_verdict_opens_with_the_capacitys_error_and_useless_probabilities_warn(calibration, tmp_path):
    town = streets(9, seed=0)
    for photo, mask in town:
        mask[:] = (photo[0] > 40) & (photo[0] < 200)  # Here the darkest patches are the false ones.
    audit = pvlight.evaluate(save_streets(tmp_path, "test", town), calibration.model)
    error = audit.summary["arrays"]["kwp_error"]
    assert str(audit).split("\n- ")[1].startswith(f"The capacity of the outlines (kwp) is {error:.1%} higher")
    assert any("worse than a constant" in one for one in audit.summary["warnings"])


def test_the_fit_is_scikit_learns_regularized_regression_on_the_size_and_the_peak():
    rng = np.random.default_rng(0)
    features = rng.normal([5, 2, 4], [1, 0.3, 2], (600, 3))
    is_real = rng.random(600) < expit(features @ [1, 3, 0.5] - 13)
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=1 / 5, tol=1e-9))
    reference.fit(features[:, [0, 2]], is_real)
    probabilities = fit_existence(features, is_real)(features)
    assert probabilities == pytest.approx(reference.predict_proba(features[:, [0, 2]])[:, 1], abs=2e-3)


def test_thirty_real_arrays_and_no_false_one_do_not_make_the_next_certain():
    features = np.random.default_rng(0).normal(size=(30, 3))
    assert fit_existence(features, np.ones(30, bool))(features) == pytest.approx(30.5 / 31, abs=1e-3)


@pytest.mark.parametrize(("found", "real", "fits"), [(20, 5, True), (19, 10, False), (50, 4, False)])
def test_it_takes_twenty_arrays_and_five_real_ones(found, real, fits):
    features = np.random.default_rng(0).normal(size=(found, 3))
    assert (fit_existence(features, np.arange(found) < real) is not None) == fits
