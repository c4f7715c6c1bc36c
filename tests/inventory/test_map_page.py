import base64
import io
import re

import numpy as np
import pyogrio
import pytest
from PIL import Image
from rasterio import Affine

import pvlight
from pvlight.pages import rough, rough_kwp
from tests.helpers import UTM, box_mask, fake_model, photo_of, save_raster
from tests.review.town import area, frame


def pictures(page):
    return [
        Image.open(io.BytesIO(base64.b64decode(one))) for one in re.findall(r"jpeg;base64,([^\"]+)", page)
    ]


@pytest.mark.parametrize(
    ("value", "interval", "expected"),
    [
        (2376.04, [1968.2, 2983.9], ("2,400", "1,900 to 3,000")),
        (2376.04, [2368.0, 2383.9], ("2,380", "2,360 to 2,390")),
        (25.61, [24.0, 27.29], ("25.6", "24.0 to 27.3")),
        (123456.7, None, ("123,000", None)),
        (0, [0, 0], ("0", "0 to 0")),
    ],
)
def test_a_capacity_is_rounded_to_what_its_interval_supports(value, interval, expected):
    assert rough_kwp(value, interval) == expected
    assert rough(6.4) == "6.4"


def test_each_cluster_of_sheets_has_its_own_picture_and_each_array_a_card_with_its_imagery(tmp_path):
    places = [UTM * Affine.translation(x, y) for x, y in ((0, 0), (160, 0), (90_000, 0), (0, 200_000))]
    sheets = [save_raster(tmp_path / f"{n}.tif", photo_of(box_mask()), one) for n, one in enumerate(places)]
    found = pictures(pvlight.vectorize(sheets, fake_model(), tta="none").report)
    assert len(found) == 3 + 4
    for picture in found:
        grey = np.asarray(picture.convert("L"))
        assert np.mean(abs(grey.astype(int) - 55) < 10) > 0.05  # The array's own pixels, not a stamp.


def test_the_report_of_many_noisy_sheets_and_zones_stays_small_and_names_stay_text(tmp_path):
    noise = (
        np.random.default_rng(0).random((700, 700), np.float32) * 0.49
        + np.pad(box_mask(), ((0, 580), (0, 540))) / 2
    )
    sheets = [
        save_raster(tmp_path / f"{n}.tif", noise, UTM * Affine.translation(n * 9000, 0)) for n in range(12)
    ]
    zones = frame(
        [area(n / 10, 0, n / 10 + 0.1, 70) for n in range(1000)],
        name=[f"<b>{n}" + "x" * 9000 for n in range(1000)],
    )
    report = pvlight.vectorize(sheets, mask=True, zones=zones, zone_field="name").report
    assert len(report.encode()) < 3e6
    assert "<b>" not in report
    assert "200 largest of 1,001 zones" in report


def test_a_geopackage_carries_its_style_and_assumptions(tmp_path):
    (path, *_) = pvlight.measure(frame([area(0, 0, 8, 4)]), tilt_deg=30).write(tmp_path, ["gpkg"])
    metadata = pyogrio.read_info(path, "arrays")["layer_metadata"]
    assert (metadata["tilt_deg"], metadata["module_wp"], metadata["format"]) == ("30", "400", "1")
    (style,) = pyogrio.read_dataframe(path, "layer_styles").to_dict("records")
    assert (style["f_table_name"], style["useAsDefault"]) == ("arrays", True)
    assert "existence_probability" in style["styleQML"]


def test_a_command_in_a_sentence_is_set_as_code(tmp_path):
    pv_map = pvlight.vectorize(save_raster(tmp_path / "mask.tif", box_mask()), mask=True)
    assert "<code>pvlight sample MAP OUT</code>" in pv_map.report
