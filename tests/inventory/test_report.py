import base64
import io
import re
from unittest.mock import Mock

import numpy as np
import pyogrio
import pytest
from PIL import Image
from rasterio import Affine

import pvlight
from pvlight.inventory.report import draw_map, rough_kwp
from pvlight.pages import rough
from tests.helpers import RELEASED, UTM, box_mask, fake_model, photo_of, save_raster
from tests.review.town import area, checked, frame, mapped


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
        save_raster(tmp_path / f"{n}.tif", noise, UTM * Affine.translation(n * 9000, 0)) for n in range(10)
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


def test_a_map_without_a_sample_has_no_interval_is_called_unchecked_and_names_the_next_step(tmp_path):
    zones = frame([area(0, 0, 16, 12)], name=["all"])
    image = save_raster(tmp_path / "a.tif", photo_of(box_mask()))
    pv_map = pvlight.vectorize(image, fake_model(), tta="none", zones=zones, zone_field="name")
    assert [pv_map.summary[key] for key in ("kwp_expected", "kwp_interval", "interval_method")] == [None] * 3
    assert pv_map.zones[["kwp_expected", "kwp_interval", "kwp_low", "kwp_high"]].isna().all(axis=None)
    assert "<code>pvlight sample MAP OUT</code>" in pv_map.report
    given = pvlight.measure(pv_map.arrays)
    for text in (str(pv_map), pv_map.report, str(given), given.report):
        assert re.search(r"6\.4 kWp\. This total is unchecked.*pvlight sample.*pvlight estimate", text, re.S)


def test_a_stored_interval_from_the_calibration_is_kept_but_not_quoted():
    pv_map = pvlight.read_map(RELEASED / "map")
    assert (pv_map.summary["kwp_interval"], pv_map.summary["builtin_model"]) == ([24, 27.29], None)
    assert "unchecked" in str(pv_map)
    assert "27.3" not in str(pv_map)


def test_a_warning_of_the_mask_reaches_the_caller_the_summary_and_the_report_also_after_estimate(tmp_path):
    with pytest.warns(pvlight.PvlightWarning, match="inverted") as caught:
        pv_map = mapped(tmp_path, [area(0, 0, 400, 300)])
    assert pv_map.summary["warnings"] == [str(caught.pop(pvlight.PvlightWarning).message)]
    review = checked(pvlight.draw_sample(pv_map, 20), frame([area(0, 0, 400, 290)]))
    with pytest.warns(pvlight.PvlightWarning, match="When the map was made: .* inverted"):
        corrected = pvlight.estimate(pv_map, review)
    assert "inverted" in corrected.summary["warnings"][-1]
    for one in (pv_map, corrected):
        assert "inverted" in one.report
    assert "unchecked" not in (str(corrected) + corrected.report).lower()


def test_a_map_is_drawn_only_once_it_is_written_or_shown_and_then_once(tmp_path, monkeypatch):
    drawn = Mock(wraps=draw_map)
    monkeypatch.setattr("pvlight.inventory.pvmap.draw_map", drawn)
    pv_map = pvlight.vectorize(save_raster(tmp_path / "a.tif", box_mask()), mask=True, probabilities=True)
    assert ("6.4 kWp" in str(pv_map), drawn.call_count) == (True, 0)
    pv_map.write(tmp_path / "out")
    assert (tmp_path / "out/report.html").read_text("utf-8") == pv_map.report
    assert drawn.call_count == 1
