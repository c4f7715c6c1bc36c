"""Existence probabilities, from ``calibrate`` through to the map."""

import re
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import pvlight
from pvlight import InputError
from tests.audit.streets import save_streets, streets
from tests.helpers import fake_model, save_raster

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """`Darkness`, calibrated on some streets, at a threshold that outlines false patches too."""
    data = tmp_path_factory.mktemp("streets")
    save_streets(data, "val", streets(16, seed=0))
    return pvlight.calibrate(data, fake_model(), tta="none", threshold=0.2).model


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    """An orthophoto of six other streets."""
    photo = np.concatenate([photo for photo, _ in streets(6, seed=1)], axis=1)
    return save_raster(tmp_path_factory.mktemp("town") / "town.tif", photo)


def test_the_filter_keeps_the_likely_arrays_and_blocks_change_no_probability(model, town):
    def existence(**options):
        return pvlight.vectorize(town, model, threshold=0.2, **options).arrays.existence_probability.tolist()

    every, kept = existence(), existence(min_existence=0.6)
    assert kept == [one for one in every if one >= 0.6]
    assert 0 < len(kept) < len(every)
    assert existence(block_size=128) == every


@pytest.mark.parametrize(
    ("options", "reason"), [({"calibrate": False}, "no calibration"), ({"tta": "flips"}, "--tta flips")]
)
def test_probabilities_that_cannot_be_known_are_null_with_their_reason(model, town, options, reason):
    pv_map = pvlight.vectorize(town, model, **options)
    assert reason in pv_map.summary["no_existence_because"]
    assert reason in str(pv_map)
    assert pv_map.arrays.existence_probability.isna().all()
    with pytest.raises(InputError, match=re.escape(reason)):
        pvlight.vectorize(town, model, min_existence=0.5, **options)


def test_the_overlay_shades_doubtful_arrays_apart_from_sure_ones(model, town):
    def doubtful_pixels(least):
        pv_map = pvlight.vectorize(town, model, threshold=0.2, min_existence=least)
        red, green, blue = np.asarray(Image.open(BytesIO(pv_map.overlay)), int)[:-80].transpose(2, 0, 1)
        return ((red > green + 20) & (blue > green + 10)).sum()

    assert doubtful_pixels(0.01) > 1000
    assert doubtful_pixels(0.7) == 0
