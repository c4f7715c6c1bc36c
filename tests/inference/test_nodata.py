"""The network sees imagery in place of nodata."""

import numpy as np
import pytest
from torch.nn.functional import max_pool2d

import pvlight
from pvlight.inference.blender import mirror_into_nodata
from tests.helpers import Darkness, box_mask, fake_model, photo_of, save_picture, save_raster

VALID = np.tri(120, 160, 90, dtype=bool)


class Startled(Darkness):
    """Takes everything near a colour that it has never seen, which is any but grey, for PV."""

    def forward(self, images):
        return super().forward(images) + 999 * max_pool2d((images[:, :1] - images[:, 2:]).abs(), 9, 1, 4)


def test_nodata_mirrors_the_imagery_beside_it_and_the_imagery_stays():
    row = np.array([0, 0, 1, 2, 3, 0, 0, 0, 0, 0], np.uint8)
    filled = mirror_into_nodata(np.tile(row, (3, 2, 1)), np.tile(row > 0, (2, 1)))
    assert all(np.array_equal(filled[band, 0], [3, 2, 1, 2, 3, 2, 1, 1, 1, 1]) for band in range(3))


@pytest.mark.parametrize("block_size", [16, 2560])
def test_the_border_of_nodata_is_no_array(tmp_path, block_size):
    image = save_raster(tmp_path / "a.tif", photo_of(box_mask()) * VALID, nodata=0)
    summary = pvlight.vectorize(image, fake_model(Startled()), block_size=block_size).summary
    assert (summary["arrays"], summary["area_m2"]) == (1, pytest.approx(32, rel=0.01))


@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
def test_the_audit_sees_nodata_as_a_map_does(tmp_path):
    for kind in ("images", "masks"):
        (tmp_path / "test" / kind).mkdir(parents=True)
    save_raster(tmp_path / "test/images/a.tif", photo_of(box_mask()) * VALID, nodata=0)
    save_picture(tmp_path / "test/masks/a.png", box_mask().astype(np.uint8))
    assert pvlight.evaluate(tmp_path, fake_model(Startled())).summary["threshold"]["iou"] == 1
