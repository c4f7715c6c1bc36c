import warnings

import numpy as np
import pytest
from PIL import Image

from pvlight import InputError, PvlightWarning
from pvlight.data.dataset import DataSet, load_splits
from tests.helpers import box_mask, photo_of, save_picture, save_raster

MASK = box_mask((64, 64), (5, 20), (10, 50))


def load(root, mask=MASK, **options):
    save_picture(root / "test/masks/a.png", mask, **options)
    return load_splits(DataSet(root), ["test"])


def turned(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return {"exif": exif}


@pytest.mark.parametrize(("name", "orientation"), [("a.jpg", 6), ("a.jpg", 3), ("a.png", 8), ("a.tif", 2)])
def test_an_exif_rotation_is_refused_unless_the_mask_shares_it(tmp_path, name, orientation):
    save_picture(tmp_path / "test/images" / name, photo_of(MASK).transpose(1, 2, 0), **turned(orientation))
    with pytest.raises(InputError, match=f"{name}.*EXIF rotation"):
        load(tmp_path)
    with warnings.catch_warnings(action="error", category=PvlightWarning):
        load(tmp_path, **turned(orientation))


def test_a_rotation_that_explains_unequal_sizes_is_named(tmp_path):
    save_picture(tmp_path / "test/images/a.jpg", photo_of(MASK[:40]).transpose(2, 1, 0), **turned(6))
    with pytest.raises(InputError, match="EXIF rotation"):
        load(tmp_path, MASK[:40])


@pytest.mark.parametrize("profile", [{}, {"photometric": "minisblack"}], ids=["tagged as alpha", "untagged"])
def test_a_fourth_band_is_named_unless_it_is_transparency(tmp_path, profile):
    (tmp_path / "test/images").mkdir(parents=True)
    save_raster(tmp_path / "test/images/a.tif", np.concatenate([photo_of(MASK), MASK[None] + 90]), **profile)
    with pytest.warns(PvlightWarning, match="fourth band"):
        load(tmp_path)
    save_raster(tmp_path / "test/images/a.tif", np.concatenate([photo_of(MASK), MASK[None] * 0 + 255]))
    with warnings.catch_warnings(action="error", category=PvlightWarning):
        load(tmp_path)
