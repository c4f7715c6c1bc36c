"""``measure`` on a map."""

import shutil

import pytest

import pvlight
from pvlight import InputError, PvlightWarning
from tests.helpers import RELEASED, TINY_ONNX
from tests.inventory import street
from tests.inventory.street import TRUTH, assert_same_map, features, kwp_at, mapped, review_of

pytestmark = [pytest.mark.filterwarnings("error::pvlight.PvlightWarning"), pytest.mark.usefixtures("undrawn")]
OTHER = {"tilt_deg": 35, "module_wp": 450, "module_size_m": (2, 1)}


def test_it_gives_what_vectorize_gives_with_the_same_flags(street_files, tmp_path):
    flags = {**OTHER, **street.layers(street_files), "losses_percent": 10, "crs": "EPSG:4326", "title": "A"}
    mapped(street_files, out=tmp_path)
    measured = pvlight.measure(tmp_path, **flags)
    assert_same_map(measured, mapped(street_files, **flags))
    assert measured.arrays["id"].tolist() == [111, 112, 113, *range(101, 109)]


def test_what_is_not_given_stays_the_maps_own(street_files, tmp_path):
    own = {**OTHER, **street.layers(street_files), "azimuth_deg": 90, "crs": "EPSG:4326", "title": "A"}
    mapped(street_files, out=tmp_path, **own)
    assert_same_map(
        pvlight.measure(tmp_path, module_wp=300), mapped(street_files, **own | {"module_wp": 300})
    )


def test_only_the_arrays_without_a_roof_of_their_own_take_another_tilt(street_files, tmp_path):
    street.save_heights(tmp_path / "dsm.tif", 1, last_tilt_deg=40)
    street.save_mask(tmp_path / "mask.tif", TRUTH)
    pv_map = mapped(tmp_path, dsm=tmp_path / "dsm.tif")
    (tmp_path / "dsm.tif").unlink()
    assert pvlight.measure(pv_map, tilt_deg=60).arrays["kwp"].tolist() == [kwp_at(60)] * 11 + [kwp_at(40)]


def test_it_needs_neither_the_imagery_nor_the_model_and_keeps_the_pictures(tmp_path):
    image, model = (shutil.copy(path, tmp_path) for path in (RELEASED / "scene.tif", TINY_ONNX))
    expected = pvlight.vectorize(image, model, min_area_m2=15, **OTHER)
    pvlight.vectorize(image, model, out=tmp_path / "map")
    for name in ("scene.tif", "model.onnx"):
        (tmp_path / name).unlink()
    measured = pvlight.measure(tmp_path / "map", min_area_m2=15, **OTHER)
    assert (measured.summary["model"], measured.summary["kwp"]) == ("model.onnx", expected.summary["kwp"])
    assert measured.arrays["id"].tolist() == [1, 2, 4, 5]
    measured.write(tmp_path / "out")
    for name in ("backdrop.zip", "sampling.npz"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "map" / name).read_bytes()


def test_a_review_still_fits_and_a_check_is_estimated_anew(street_files, tmp_path):
    flags = {**OTHER, **street.layers(street_files)}
    del flags["previous"]
    plain = mapped(street_files)
    review = review_of(plain, TRUTH[1:])
    pvlight.estimate(plain, review).write(tmp_path)
    checked_then_measured = pvlight.measure(tmp_path, **flags)
    assert_same_map(checked_then_measured, pvlight.estimate(pvlight.measure(plain, **flags), review))
    summary = checked_then_measured.summary
    assert summary["kwp_expected"] == pytest.approx(
        11 * 32 / 0.766 / 2 * 0.45, rel=0.002
    )  # cos 40° is 0.766.
    assert checked_then_measured.zones["kwh_expected"].sum() == pytest.approx(summary["kwh_expected"], abs=1)
    assert checked_then_measured.arrays["id"].tolist() == list(range(2, 13))


def test_a_checked_map_keeps_the_roof_of_an_added_array(tmp_path):
    street.save_mask(tmp_path / "mask.tif")
    pv_map = mapped(tmp_path, dsm=street.save_heights(tmp_path / "dsm.tif", 40, last_tilt_deg=15))
    checked = pvlight.estimate(pv_map, review_of(pv_map))
    (tmp_path / "dsm.tif").unlink()
    assert_same_map(pvlight.measure(checked), checked)


def test_an_earlier_releases_review_fits_its_measured_map_but_its_estimate_cannot_be_made_anew():
    old = RELEASED.with_name("review-1")
    stored = pvlight.read_map(old / "estimate").summary
    doubled = pvlight.estimate(pvlight.measure(old / "map", module_wp=800), old / "review.gpkg").summary
    assert doubled["kwp_expected"] == pytest.approx(2 * stored["kwp_expected"], abs=0.02)
    with pytest.warns(PvlightWarning, match="estimate is lost|no copy of its --zones"):
        outlines = pvlight.measure(old / "estimate", module_wp=800).summary
    assert (outlines["kwp"], outlines["kwp_expected"]) == (pytest.approx(2 * stored["kwp"]), None)


@pytest.mark.parametrize("name", ["arrays.geojson", "arrays.csv", "arrays.gpkg|layername=arrays"])
def test_a_maps_file_of_arrays_keeps_the_maps_assumptions(street_files, tmp_path, name):
    mapped(street_files, tilt_deg=35, module_wp=450, out=tmp_path, formats=["geojson", "csv", "gpkg"])
    assert pvlight.measure(tmp_path / name).summary["kwp"] == pytest.approx(11 * kwp_at(35, 450))


def test_arrays_that_were_taken_out_of_their_map_say_that_they_lose_its_assumptions(street_files):
    arrays = mapped(street_files, tilt_deg=35, module_wp=450).arrays
    for given in ({}, {"tilt_deg": 35}, {"module_wp": 450}):
        with pytest.warns(PvlightWarning, match="gave them 99.0 kWp .* map's folder"):
            pvlight.measure(arrays, **given)
    assert pvlight.measure(arrays, tilt_deg=0, module_wp=400).summary["kwp"] == pytest.approx(11 * 6.4)


def test_a_smaller_minimum_area_cannot_bring_arrays_back(street_files):
    with pytest.warns(PvlightWarning, match="kept no array under 5 m²"):
        measured = pvlight.measure(mapped(street_files, min_area_m2=5), min_area_m2=1)
    assert measured.summary["assumptions"]["min_area_m2"] == 5


def test_an_array_that_the_map_found_and_dropped_is_not_gone():
    pv_map = pvlight.measure(features([TRUTH[0], street.box(26, 8, 8, 2), TRUTH[3]]), min_area_m2=20)
    assert pvlight.measure(pv_map, previous=pvlight.measure(features(TRUTH[:4]))).gone["id"].tolist() == [3]


def test_a_users_own_ids_and_fields_make_way_for_those_of_a_new_layer():
    own = pvlight.measure(features(TRUTH[:2], id=["007", "1e5"], Status=["built", "planned"]))
    arrays = pvlight.measure(own, previous=pvlight.measure(features(TRUTH[1:2], id=[40]))).arrays
    assert arrays[["id", "id_given", "status", "Status_given"]].to_numpy().tolist() == [
        [41, "007", "new", "built"],
        [40, "1e5", "unchanged", "planned"],
    ]


def test_a_map_without_arrays_can_be_measured(street_files, tmp_path):
    street.save_raster(tmp_path / "mask.tif", 0 * street.mask_of(TRUTH), street.GRID)
    mapped(tmp_path, out=tmp_path / "map")
    pvlight.measure(tmp_path / "map", **street.layers(street_files)).write(tmp_path / "out")
    summary = pvlight.measure(tmp_path / "out", tilt_deg=10).summary
    assert (summary["kwp"], summary["change"]["gone"]["arrays"], summary["register"]["not_seen"]) == (
        0,
        10,
        10,
    )


@pytest.mark.parametrize(
    ("setting", "value", "cure"),
    [("zone_field", "name", "--zones"), ("dsm_unit", "ft", "--dsm"), ("azimuth_deg", 90, "--weather")],
)
def test_a_setting_without_its_input_is_refused(street_files, setting, value, cure):
    with pytest.raises(InputError, match=f"needs {cure} FILE"):
        pvlight.measure(mapped(street_files), **{setting: value})


def test_the_command_takes_a_maps_folder(street_files, tmp_path, command_line, refused):
    mapped(street_files, module_wp=450, out=tmp_path / "map")
    command_line("measure", tmp_path / "map", tmp_path / "out", "--tilt", 35)
    assert pvlight.read_map(tmp_path / "out").summary["kwp"] == pytest.approx(11 * kwp_at(35, 450))
    assert "would replace the input" in refused("measure", tmp_path / "map", tmp_path / "map")
