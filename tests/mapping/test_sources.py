"""Mapping another tool's mask or probability raster."""

import numpy as np
import pytest

from pvlight import InputError, PvlightWarning, vectorize
from tests.helpers import box_mask, save_raster


@pytest.mark.parametrize(
    ("values", "profile"),
    [
        (box_mask(), {}),
        (box_mask(), {"nbits": 1}),
        (box_mask(), {"nodata": 0}),
        (box_mask() * 255, {}),
        (np.stack([box_mask() * 255] * 3), {}),
        (box_mask().astype(np.int32), {}),
        (box_mask() + box_mask(rows=(0, 10)) * 255, {"nodata": 255}),
        (box_mask() * np.float32(0.6) + 0.2, {}),
        (np.where(box_mask(), 1.0, np.nan), {}),
        (np.where(box_mask(), 1.0, -9999), {"nodata": -9999}),
    ],
)
@pytest.mark.filterwarnings("error::pvlight.PvlightWarning")
def test_masks_and_probabilities_give_the_same_array(tmp_path, values, profile):
    summary = vectorize(save_raster(tmp_path / "a.tif", values, **profile), mask=True).summary
    assert (summary["arrays"], summary["area_m2"]) == (1, pytest.approx(32, abs=0.002))
    assert (summary["threshold"], summary["checkpoint_sha256"]) == (0.5, None)


def test_probabilities_are_cut_at_the_threshold(tmp_path):
    image = save_raster(tmp_path / "a.tif", box_mask() * 0.4)
    assert [len(vectorize(image, mask=True, threshold=one).arrays) for one in (None, 0.3)] == [0, 1]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (box_mask() * 200, {}, "values 0, 200"),
        (box_mask() * 8.0 - 4, {}, "-4 to 4"),
        (np.stack([1.0 - box_mask(), box_mask()]), {}, "--bands N"),
        (box_mask(), {"threshold": "balanced"}, "between 0 and 1"),
        (box_mask(), {"model": "a.ckpt"}, "no network"),
        (box_mask(), {"formats": ["kml"]}, "geojson, gpkg, dxf, csv"),
        (box_mask(), {"tilt_deg": 90}, "tilt"),
        (box_mask(), {"module_size_m": (1722, 1134)}, "metres"),
        (box_mask(), {"module_wp": 0.4}, "Wp"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, values, options, message):
    with pytest.raises(InputError, match=message):
        vectorize(save_raster(tmp_path / "a.tif", values), mask=True, **options)


def test_its_own_probabilities_name_the_threshold_that_they_were_cut_at(tmp_path):
    image = save_raster(tmp_path / "a.tif", box_mask() * np.float32(0.4))
    first = vectorize(image, mask=True, threshold=0.3, probabilities=True)
    assert len(first.arrays) == 1
    with pytest.warns(PvlightWarning, match=r"give --threshold 0\.3\."):
        vectorize(first.probabilities, mask=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_mask_that_declares_pv_as_nodata_keeps_it(tmp_path, dtype):
    with pytest.warns(PvlightWarning, match="declares 1 as nodata"):
        pv_map = vectorize(save_raster(tmp_path / "a.tif", box_mask().astype(dtype), nodata=1), mask=True)
    assert pv_map.summary["area_m2"] == pytest.approx(32, abs=0.002)
