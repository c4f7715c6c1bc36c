"""Existence probabilities, from ``calibrate`` through to the map."""

import re
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import pvlight
from pvlight import InputError
from tests.helpers import fake_model, save_picture, save_raster

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")


def street(rng, plots=8):
    """A photo and its mask at 10 cm. The darker a patch, the likelier it is PV. One in ten is invisible."""
    grey, mask = np.full((64, 48 * plots), 200, np.uint8), np.zeros((64, 48 * plots), np.uint8)
    for plot in range(plots):
        darkness, (height, width) = rng.choice([0.3, 0.7, 0.95]), rng.integers(14, 40, 2)
        patch = np.s_[8 : 8 + height, 48 * plot + 4 : 48 * plot + 4 + width]
        mask[patch] = rng.random() < darkness
        grey[patch] = 120 - 100 * darkness if rng.random() < 0.9 else 200
    return np.stack([grey] * 3), mask


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """`Darkness`, calibrated on some streets, at a threshold that outlines false patches too."""
    rng, data = np.random.default_rng(0), tmp_path_factory.mktemp("streets")
    for number in range(16):
        photo, mask = street(rng)
        save_picture(data / f"val/images/{number:02}.png", photo.transpose(1, 2, 0))
        save_picture(data / f"val/masks/{number:02}.png", mask)
    return pvlight.calibrate(data, fake_model(), tta="none", threshold=0.2).model


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    """An orthophoto of six other streets."""
    rng = np.random.default_rng(1)
    photo = np.concatenate([street(rng)[0] for _ in range(6)], axis=1)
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
