"""A surface model, footprints, a weather file and an earlier map, from the mask to the estimate."""

import shutil

import ezdxf
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import pvlight
from tests.helpers import FLAT_400, save_raster
from tests.inventory.weather_files import save_epw
from tests.review.town import FALSE, FOUND, GRID, MISSED, TRUE_KWP, TRUTH, area, checked, frame, mapped

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
# The roofs are 60° steep in the west of the town and 20° in the east.
TRUE_TILTS = np.where(TRUTH.centroid.x < GRID.c + 200, 60, 20)
TILTED_KWP = TRUE_KWP * np.mean(1 / np.cos(np.radians(TRUE_TILTS)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    y, x = (np.indices((800, 800)) + 0.5) / 2
    heights = (33 - y % 33) * np.tan(np.radians(np.where(x < 200, 60, 20)))
    save_raster(folder / "dsm.tif", heights.astype("float32"), GRID)
    save_epw(folder / "year.epw")
    houses = [one.buffer(1, join_style="mitre") for one in (*FOUND, *MISSED)]
    frame(houses, name=[f"=%%c{number:03}" for number in range(len(houses))]).to_file(folder / "houses.gpkg")
    pvlight.measure(frame([*FOUND[5:], *MISSED, area(20, 20, 24, 24)])).write(folder / "earlier")
    mapped(
        folder,
        out=folder / "map",
        formats=["geojson", "gpkg", "csv", "dxf"],
        zones=frame([area(0, 0, 200, 400), area(900, 0, 950, 50)], name=["west", "far"]),
        zone_field="name",
        dsm=folder / "dsm.tif",
        dsm_unit="m",
        buildings=folder / "houses.gpkg",
        building_field="name",
        weather=folder / "year.epw",
        previous=folder / "earlier",
    )
    return folder


def test_the_map_opens_alike_from_each_format_and_its_labels_show_what_is_known(folder, tmp_path):
    pv_map = pvlight.read_map(folder / "map")
    for kept in ("geojson", "csv"):
        copy = shutil.copytree(folder / "map", tmp_path / kept, ignore=shutil.ignore_patterns("arrays.*"))
        shutil.copy(folder / f"map/arrays.{kept}", copy)
        assert_frame_equal(
            pvlight.read_map(copy).arrays.drop(columns="geometry"), pv_map.arrays.drop(columns="geometry")
        )
    assert len(pv_map.gone) == len(MISSED) + 1
    assert pv_map.buildings["building"][0] == "=%%c000"
    assert pv_map.zones["kwh_per_year"].isna().tolist() == [False, True, False]
    for table in (pv_map.zones, pv_map.buildings, pv_map.arrays):
        assert table["kwh_per_year"].sum() == pytest.approx(pv_map.summary["kwh_per_year"])
    labels = [
        text.plain_text() for text in ezdxf.readfile(folder / "map/arrays.dxf").modelspace().query("TEXT")
    ]
    (label,) = [one for one in labels if "c000" in one]
    for part in ("tilt 60°", "kWh a year", "building =", "new"):
        assert part in label
    assert "Ø" not in label
    for part in ("Tilt 60°, azimuth 182°", "peak kW", "The buildings with the most", " gone, with"):
        assert part in pv_map.report


def test_the_estimate_counts_every_array_at_its_own_tilt_and_brings_all_tables_up_to_date(folder):
    before = pvlight.read_map(folder / "map")
    after = pvlight.estimate(folder / "map", checked(pvlight.draw_sample(before, plots=400)))
    assert after.summary["kwp_expected"] == pytest.approx(TILTED_KWP, rel=0.01)
    assert after.zones["kwp_expected"].sum() == pytest.approx(TILTED_KWP, rel=0.01)
    assert after.summary["kwh_expected"] == pytest.approx(after.summary["kwh_per_year"], rel=0.02)
    assert list(after.arrays) == [*before.arrays.columns.drop("geometry"), "reviewed", "geometry"]
    assert after.buildings["kwp"].sum() == pytest.approx(after.summary["kwp"])
    assert (before.summary["kwp_off_buildings"] > 0, after.summary["kwp_off_buildings"]) == (True, 0)
    # The arrays that the map had missed get their earlier ids back, and the false ones go.
    assert after.gone["id"].tolist() == [len(FOUND[5:]) + len(MISSED) + 1]
    new_before, new_after = (set(one.arrays.query("status == 'new'")["id"]) for one in (before, after))
    assert (len(new_before), len(new_after), new_after < new_before) == (5 + len(FALSE), 5, True)

    low, high = pvlight.estimate(before, checked(pvlight.draw_sample(before))).summary["kwp_interval"]
    assert TRUE_KWP * 1.2 < low < TILTED_KWP < high


def test_the_yield_and_the_peak_of_a_mostly_false_map_are_corrected_and_the_zones_add_up(folder):
    # Only the steep west of the town has PV, and yields less for each kWp than the flat east.
    pv_map, truth = pvlight.read_map(folder / "map"), TRUTH[TRUE_TILTS == 60][::2]
    true = pvlight.measure(
        truth, dsm=folder / "dsm.tif", dsm_unit="m", weather=folder / "year.epw", **FLAT_400
    ).summary
    result = pvlight.estimate(pv_map, checked(pvlight.draw_sample(pv_map), truth))
    summary = result.summary
    assert summary["kwp"] > 1.5 * true["kwp"]
    assert summary["kwp_interval"][0] < true["kwp"] < summary["kwp_interval"][1]
    error = summary["kwp_expected"] / true["kwp"]
    for name, measured in {"area_m2": "area_m2", "kwh": "kwh_per_year", "peak_kw": "peak_kw"}.items():
        assert summary[f"{name}_expected"] == pytest.approx(error * true[measured], rel=0.08)
    assert result.zones["kwh_expected"].sum() == pytest.approx(summary["kwh_expected"])
    peaks = result.zones["peak_kw_expected"]
    assert peaks.max() - 0.01 <= summary["peak_kw_expected"] <= peaks.sum() + 0.01
