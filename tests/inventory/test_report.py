import base64
import html
import io
import re
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pyogrio
import pytest
from PIL import Image
from rasterio import Affine

import pvlight
from pvlight.errors import public_text
from pvlight.inventory.report import draw_map
from pvlight.inventory.totals import rough_kwp
from pvlight.pages import rough
from tests.helpers import FLAT_400, RELEASED, UTM, box_mask, fake_model, photo_of, save_raster
from tests.inventory.weather_files import TMY3
from tests.review.town import FALSE, FOUND, area, checked, frame, mapped


def pictures(page):
    return [
        Image.open(io.BytesIO(base64.b64decode(one)))
        for one in re.findall(r'"data:image/jpeg;base64,([^"]+)', page)
    ]


def section(page, heading):
    """The text from this heading to the next, with a bar after each cell."""
    part = re.split(r"<h[23]>", page.partition(f">{heading}</h")[2])[0]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", re.sub(r"</t[dh]>", " |", part))).split())


def cells(page, heading, row):
    return [cell.strip() for cell in section(page, heading).partition(f" {row} |")[2].split("|")]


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
    assert len(report.encode()) < 8e6
    assert "<b>" not in report
    assert "200 largest of 1,001 zones" in report
    assert "801 other zones" in report


def test_a_geopackage_carries_its_style_and_assumptions(tmp_path):
    (path, *_) = pvlight.measure(frame([area(0, 0, 8, 4)]), tilt_deg=30, module_wp=400).write(
        tmp_path, ["gpkg"]
    )
    metadata = pyogrio.read_info(path, "arrays")["layer_metadata"]
    assert (metadata["tilt_deg"], metadata["module_wp"], metadata["format"]) == ("30", "400", "1")
    (style,) = pyogrio.read_dataframe(path, "layer_styles").to_dict("records")
    assert (style["f_table_name"], style["useAsDefault"]) == ("arrays", True)
    assert "existence_probability" in style["styleQML"]


def test_a_map_without_a_sample_has_no_interval_is_called_unchecked_and_names_the_next_step(tmp_path):
    zones = frame([area(0, 0, 16, 12)], name=["all"])
    image = save_raster(tmp_path / "a.tif", photo_of(box_mask()))
    pv_map = pvlight.vectorize(image, fake_model(), tta="none", zones=zones, zone_field="name", **FLAT_400)
    assert [pv_map.summary[key] for key in ("kwp_expected", "kwp_interval", "interval_method")] == [None] * 3
    assert pv_map.zones[["kwp_expected", "kwp_interval", "kwp_low", "kwp_high"]].isna().all(axis=None)
    assert "<code>pvlight check MAP OUT</code>" in pv_map.report
    given = pvlight.measure(pv_map.arrays, **FLAT_400)
    for text in (str(pv_map), pv_map.report, str(given), given.report):
        assert re.search(r"6\.4 kWp\. This total is unchecked.*pvlight check", text, re.S)


def test_the_headline_of_an_incomplete_map_says_so():
    pv_map = pvlight.measure(frame([area(0, 0, 8, 4)]), **FLAT_400)
    summary = pv_map.summary | {"complete": False, "unreadable": ["b.tif"]}
    _, page = draw_map(pv_map.arrays, None, None, summary, pv_map.grid, pv_map.backdrop)
    assert '<p class="headline">6.4 kWp on an incomplete map</p>' in page
    assert "1 part of the imagery could not be read" in page


def test_a_stored_interval_from_the_calibration_is_kept_but_not_quoted():
    pv_map = pvlight.read_map(RELEASED / "map")
    assert (pv_map.summary["kwp_interval"], pv_map.summary["builtin_model"]) == ([24, 27.29], None)
    assert "unchecked" in str(pv_map)
    assert "27.3" not in str(pv_map)


def test_a_warning_of_the_mask_reaches_the_caller_the_summary_and_the_report_also_after_estimate(tmp_path):
    with pytest.warns(pvlight.PvlightWarning, match="inverted") as caught:
        pv_map = mapped(tmp_path, [area(0, 0, 400, 300)])
    assert pv_map.summary["warnings"] == [public_text(str(caught.pop(pvlight.PvlightWarning).message))]
    review = checked(pvlight.draw_sample(pv_map, 20), frame([area(0, 0, 400, 290)]))
    with pytest.warns(pvlight.PvlightWarning, match="When the map was made: .* inverted"):
        corrected = pvlight.estimate(pv_map, review)
    assert "inverted" in corrected.summary["warnings"][-1]
    for one in (pv_map, corrected):
        assert "inverted" in one.report
        assert re.search(r"The map has \d+ warning", str(one))
    assert "unchecked" not in (str(corrected) + corrected.report).lower()


def test_every_one_of_many_warnings_is_shown():
    pv_map = pvlight.measure(frame([area(0, 0, 8, 4)]))
    pv_map.summary["warnings"] = [f"Sheet {number} is damaged." for number in range(300)]
    assert pv_map.report.count("is damaged") == 300
    assert "300 warnings" in str(pv_map)


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    """A map in which a third of the outlines are false."""
    zones = frame([area(0, 0, 200, 400), area(200, 0, 400, 400)], name=["west", "east"])
    false = [*FALSE, *(area(x, 20, x + 12, 32) for x in range(15, 380, 66))]
    with pytest.warns(pvlight.PvlightWarning, match="km from the map"):
        return mapped(
            tmp_path_factory.mktemp("town"), [*FOUND, *false], zones=zones, zone_field="name", weather=TMY3
        )


@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
def test_a_checked_map_shows_every_corrected_total_apart_from_its_outlines(town):
    pv_map = pvlight.estimate(town, checked(pvlight.draw_sample(town, 30)))
    summary, page = pv_map.summary, pv_map.report
    for text in (section(page, "The estimate"), str(pv_map).partition("The outlines")[0]):
        for name in ("area_m2_expected", "modules_expected", "kwh_expected", "peak_kw_expected"):
            assert rough(summary[name]) in text
    assert "outlines that were accepted although they are a little off" in section(page, "Assumptions")
    # The outlines' own yield would contradict the estimate.
    assert rough(summary["kwh_per_year"]) not in section(page, "The outlines") + str(pv_map)
    west, east, whole = (float(cells(page, "By zone", row)[1]) for row in ("west", "east", "all zones"))
    assert [west + east, whole] == pytest.approx([summary["kwp_expected"]] * 2, abs=0.11)
    unseen = (~pv_map.arrays["reviewed"]).sum()
    assert int(cells(page, "The outlines", "not looked at")[0]) == unseen > 0
    one_square = replace(pv_map, summary=summary | {"sample": summary["sample"] | {"squares": 1}})
    assert "30 checked plots and 1 square, " in str(one_square)
    assert summary["poor_map"]
    assert "pvlight adapt" not in page  # A mask has no model.
    of_a_model = replace(pv_map, summary=summary | {"checkpoint_sha256": "0" * 64, "threshold": 0.5})
    assert "pvlight adapt" in str(of_a_model)
    assert "<code>pvlight adapt" in of_a_model.report


@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
def test_a_check_that_has_only_begun_shows_no_estimate(town):
    pv_map = pvlight.estimate(town, checked(pvlight.draw_sample(town, 30), plots=10))
    for text in (pv_map.report, str(pv_map)):
        assert "check the remaining plots" in text
        assert not re.search("The estimate|estimated at|90% interval", text)


def test_the_largest_findings_of_a_register_are_leads_with_pictures_also_without_the_imagery(tmp_path):
    mask = box_mask((400, 600)) | box_mask((400, 600), (300, 360), (400, 560))
    # The second sheet makes the panel too coarse to show a roof.
    sheets = [
        save_raster(tmp_path / "a.tif", photo_of(mask)),
        save_raster(tmp_path / "b.tif", photo_of(np.zeros((8, 6000))), UTM * Affine.translation(600, 0)),
    ]
    pvlight.vectorize(sheets, fake_model(), tta="none").write(tmp_path / "map")
    for sheet in sheets:
        sheet.unlink()
    places = [area(2, 3, 10, 7).centroid, area(4, 30, 6, 36).centroid]
    register = frame(places, id=["<i>7", "8"], power=[6, 9], owner="Erika Muster")
    page = pvlight.measure(tmp_path / "map", register=register, register_field="power").report
    assert "1 matched, 0 of another size, and 1 not seen, with 9.0 kWp" in section(page, "The register")
    unregistered = "The largest arrays that are not in the register"
    assert "Array 2 Seen: about 18 kWp A lead" in section(page, unregistered)
    assert "Plant 8 Registered: 9.0 kWp A lead" in section(page, "The largest plants that were not seen")
    assert "Muster" not in page
    grey = np.asarray(pictures(page.partition(unregistered)[2])[0].convert("L"))
    assert np.mean(abs(grey.astype(int) - 55) < 10) == pytest.approx(16 * 6 / 20.8**2, abs=0.03)


def test_a_map_is_drawn_only_once_it_is_written_or_shown_and_then_once(tmp_path, monkeypatch):
    drawn = Mock(wraps=draw_map)
    monkeypatch.setattr("pvlight.inventory.pvmap.draw_map", drawn)
    pv_map = pvlight.vectorize(
        save_raster(tmp_path / "a.tif", box_mask()), mask=True, probabilities=True, **FLAT_400
    )
    assert ("6.4 kWp" in str(pv_map), drawn.call_count) == (True, 0)
    pv_map.write(tmp_path / "out")
    assert (tmp_path / "out/report.html").read_text("utf-8") == pv_map.report
    assert drawn.call_count == 1
