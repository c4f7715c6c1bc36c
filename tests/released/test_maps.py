"""Stored maps open with all their values, and with their reviews they give the stored estimates."""

import lzma
import shutil
from pathlib import Path

import pandas
import pytest
import shapely
from pandas.testing import assert_frame_equal

import pvlight
from tests.helpers import read_arrays, read_json

pytestmark = pytest.mark.filterwarnings("error::pvlight.PvlightWarning")

FIRST_REVIEW = Path(__file__).with_name("review-1")
VILLAGE = Path(__file__).with_name("release-2") / "village"
"""A synthetic village, mapped with its surface model, footprints, weather and an earlier map."""


def assert_holds_the_stored_values(pv_map, folder, but=(), close=()):
    """The figures named in ``close`` may differ by a thousandth."""
    stored = read_json(folder / "summary.json")
    for key in stored.keys() - {"format", "files", *but}:
        expected = pytest.approx(stored[key], rel=1e-3) if key in close else stored[key]
        assert pv_map.summary[key] == expected, key
    outlines, fields = read_arrays(folder)
    assert shapely.hausdorff_distance(pv_map.arrays.geometry.to_numpy(), outlines).max() < 1e-4  # In metres.
    tables = [(pv_map.arrays, pandas.DataFrame(fields))]
    for name in ("zones", "buildings"):
        if f"{name}.csv" in stored["files"]:
            tables.append(
                (getattr(pv_map, name), pandas.read_csv(folder / f"{name}.csv", dtype={"zone": "str"}))
            )
    for now, then in tables:
        filled = then.dropna(axis="columns", how="all").replace("^'=", "=", regex=True)
        same, near = filled.columns.difference([*but, *close]), filled.columns.intersection(close)
        assert_frame_equal(pandas.DataFrame(now[same]), filled[same], check_dtype=False)
        assert_frame_equal(pandas.DataFrame(now[near]), filled[near], check_dtype=False, rtol=1e-3)


@pytest.mark.parametrize(
    "folder",
    [FIRST_REVIEW / "map", FIRST_REVIEW / "estimate", VILLAGE / "earlier", VILLAGE / "estimate"],
    ids=lambda path: "/".join(path.parts[-2:]),
)
def test_a_map_opens_whole(folder):
    assert_holds_the_stored_values(pvlight.read_map(folder), folder)


@pytest.mark.parametrize("kept", ["gpkg", "geojson", "csv"])
def test_a_map_with_every_further_input_opens_whole_from_each_file_of_arrays(tmp_path, kept):
    folder = shutil.copytree(VILLAGE / "map", tmp_path / "map", ignore=shutil.ignore_patterns("arrays.*"))
    shutil.copy(VILLAGE / f"map/arrays.{kept}", folder)
    assert_holds_the_stored_values(pvlight.read_map(folder), VILLAGE / "map")


def test_a_map_that_is_written_again_keeps_the_interval_of_its_calibration(tmp_path):
    pvlight.read_map(VILLAGE / "map").write(tmp_path)
    again = pvlight.read_map(tmp_path)
    assert again.summary["interval_method"] == "calibration"
    assert again.summary["layers"]["dsm"] == ["dsm.tif"]
    assert_holds_the_stored_values(again, VILLAGE / "map", but=["layers"])


def test_a_map_and_its_review_give_the_stored_estimate():
    estimated = pvlight.estimate(FIRST_REVIEW / "map", FIRST_REVIEW / "review.gpkg")
    assert_holds_the_stored_values(estimated, FIRST_REVIEW / "estimate")


def test_a_map_with_every_further_input_and_its_review_give_the_stored_estimate(tmp_path):
    weather = tmp_path / "weather.epw"
    weather.write_bytes(lzma.decompress((VILLAGE / "weather.epw.xz").read_bytes()))
    with pytest.warns(pvlight.PvlightWarning, match="When the map was made: 13% of the area"):
        estimated = pvlight.estimate(
            VILLAGE / "map",
            VILLAGE / "review",
            dsm=VILLAGE / "dsm.tif",
            buildings=VILLAGE / "houses.geojson",
            weather=weather,
            previous=VILLAGE / "earlier",
        )
    # The weather's timing is now fitted, and a zone's estimate now includes what was seen in it.
    close = ["kwh_per_year", "peak_kw", "kwp_expected"]
    assert_holds_the_stored_values(estimated, VILLAGE / "estimate", ["layers", "warnings", "reviewed"], close)
    assert estimated.summary["kwp_expected"] == read_json(VILLAGE / "estimate/summary.json")["kwp_expected"]
