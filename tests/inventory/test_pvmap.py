"""Writing a map, reading it back, and showing it in a notebook."""

import gc
import html
import json
import shutil
from pathlib import Path
from unittest.mock import patch
from xml.etree import ElementTree

import pytest
import rasterio
import shapely
from geopandas import GeoDataFrame
from geopandas.testing import assert_geodataframe_equal
from pandas.testing import assert_frame_equal

from pvlight import IncompleteError, InputError, PvlightWarning, estimate, measure, read_map, vectorize
from tests.helpers import RELEASED, box_mask, read_json, save_raster

# Four arrays side by side, the first with a skylight. The last lies in no zone.
MASK = sum(box_mask(columns=(left + 5, left + 35)) for left in range(0, 160, 40))
MASK[40:55, 15:25] = 0
NAMES = ["007", "=Süd", "NA"]
STRIPS = [shapely.box(680_000 + x, 5_399_988, 680_004 + x, 5_400_000) for x in (0, 4, 8)]
ZONES = GeoDataFrame({"name": NAMES}, geometry=STRIPS, crs=25832)
READABLE = ["gpkg", "geojson", "csv"]


@pytest.fixture(scope="module")
def maps(tmp_path_factory):
    folder, zoned = tmp_path_factory.mktemp("masks"), {"zones": ZONES, "zone_field": "name"}
    full, empty = save_raster(folder / "full.tif", MASK), save_raster(folder / "empty.tif", 0 * MASK)
    reviewed = RELEASED.with_name("review-1")
    return {
        "plain": vectorize(full, mask=True),
        "zoned": vectorize(full, mask=True, probabilities=True, **zoned),
        "degrees": vectorize(full, mask=True, crs="EPSG:4326", **zoned),
        "empty": vectorize(empty, mask=True),
        "empty and zoned": vectorize(empty, mask=True, **zoned),
        "checked": estimate(reviewed / "map", reviewed / "review.gpkg"),
    }


def test_the_maps_hold_what_is_hard_to_read_back(maps):
    assert maps["zoned"].zones["zone"].tolist() == [*NAMES, "(no zone)"]
    assert maps["zoned"].arrays["zone"].isna().sum() == maps["zoned"].arrays.count_interior_rings().sum() == 1
    assert (maps["degrees"].arrays.crs, len(maps["empty"].arrays)) == ("EPSG:4326", 0)
    assert maps["checked"].zones["kwp_interval"].notna().any()
    assert maps["checked"].arrays["existence_probability"].notna().all()


@pytest.mark.parametrize("kind", READABLE)
@pytest.mark.parametrize("name", ["plain", "zoned", "degrees", "empty", "empty and zoned", "checked"])
def test_a_written_map_reads_back_the_same(maps, tmp_path, name, kind):
    pv_map = maps[name]
    written = pv_map.write(tmp_path, [kind])
    assert sorted(written) == sorted(tmp_path.glob("[!.]*"))
    back = read_map(tmp_path)
    assert_geodataframe_equal(back.arrays, pv_map.arrays)
    assert_frame_equal(
        back.arrays.drop(columns="geometry"), pv_map.arrays.drop(columns="geometry"), check_exact=True
    )
    assert back.summary == pv_map.summary | {"files": [path.name for path in written]}
    assert back.overlay == pv_map.overlay
    if pv_map.zones is None:
        assert back.zones is None
    else:
        assert_frame_equal(back.zones, pv_map.zones, check_exact=True)
    if pv_map.probabilities is None:
        assert back.probabilities is None
    else:
        assert back.probabilities.read_bytes() == pv_map.probabilities.read_bytes()


def test_a_map_can_be_written_over_the_folder_that_it_was_read_from(maps, tmp_path):
    before = {path: path.read_bytes() for path in maps["zoned"].write(tmp_path, ["geojson", "csv"])}
    assert read_map(tmp_path).write(tmp_path, ["geojson", "csv"]) == list(before)
    assert {path: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before


def test_files_of_an_earlier_run_do_not_stay_beside_a_new_summary(maps, tmp_path):
    maps["zoned"].write(tmp_path, ["gpkg"])
    with pytest.warns(PvlightWarning, match="zones.csv as zones.1.csv"):
        written = maps["empty"].write(tmp_path, ["csv"])
    others = {path.name for path in tmp_path.glob("[!.]*") if path not in written}
    assert others == {"arrays.1.gpkg", "zones.1.csv", "probabilities.1.tif"}
    back = read_map(tmp_path)
    assert (len(back.arrays), back.zones, back.probabilities) == (0, None, None)


@pytest.mark.parametrize("name", ["report.html", "summary.json", "overlay.png", "arrays.geojson"])
@pytest.mark.parametrize("is_in_a_map", [False, True])
def test_a_users_own_file_or_edit_is_kept(maps, tmp_path, name, is_in_a_map):
    if is_in_a_map:
        maps["plain"].write(tmp_path)
    (tmp_path / name).write_text("My own work")
    with pytest.warns(PvlightWarning, match=f"{name} as"):
        maps["plain"].write(tmp_path)
    assert (tmp_path / name.replace(".", ".edited-1.")).read_text() == "My own work"
    assert read_map(tmp_path).report == maps["plain"].report


@pytest.mark.parametrize("moves", range(0, 14, 3))
@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
def test_a_map_that_was_stopped_among_its_moves_is_read_whole_and_an_edit_is_kept(maps, tmp_path, moves):
    maps["empty"].write(folder := tmp_path / "map", "csv")
    with (folder / "arrays.csv").open("a") as file:
        file.write("MY EDIT")
    replace, done = Path.replace, []

    def copy_the_folder_as_a_kill_leaves_it(source, target):
        if len(done) == moves:
            shutil.copytree(folder, tmp_path / "killed")
        done.append(target)
        return replace(source, target)

    with patch.object(Path, "replace", copy_the_folder_as_a_kill_leaves_it):
        maps["plain"].write(folder, "csv")
    assert len(measure(tmp_path / "killed").arrays) == 4
    back = read_map(tmp_path / "killed")
    assert (len(back.arrays), back.summary["arrays"], back.report) == (4, 4, maps["plain"].report)
    assert (tmp_path / "killed/arrays.edited-1.csv").read_text().endswith("MY EDIT")


def test_a_warning_about_one_format_reaches_the_summary_and_the_report_of_its_folder_alone(tmp_path):
    detailed = shapely.Point(680_000, 5_400_000).buffer(50, quad_segs=500)
    with pytest.warns(PvlightWarning, match="too long for a spreadsheet"):
        measure(detailed, source_crs="EPSG:25832").write(tmp_path / "first", "csv")
    stored = read_map(tmp_path / "first")
    assert "too long for a spreadsheet" in stored.summary["file_warnings"][0]
    assert "too long for a spreadsheet" in stored.report

    stored.write(tmp_path / "second")
    assert "file_warnings" not in read_map(tmp_path / "second").summary
    assert "too long for a spreadsheet" not in read_map(tmp_path / "second").report


def test_a_checked_map_is_kept_when_an_unchecked_one_takes_its_place(maps, tmp_path):
    for _ in range(2):
        maps["checked"].write(tmp_path)
    with pytest.warns(PvlightWarning, match="are kept"):
        maps["plain"].write(tmp_path)
    assert read_json(tmp_path / "summary.1.json")["kwp_expected"] == maps["checked"].summary["kwp_expected"]
    assert (tmp_path / "report.1.html").read_text("utf-8") == maps["checked"].report


def test_the_probabilities_outlast_their_map(tmp_path):
    path = vectorize(save_raster(tmp_path / "a.tif", MASK), mask=True, probabilities=True).probabilities
    gc.collect()
    with rasterio.open(path) as raster:
        assert (raster.read(1) == MASK).all()


@pytest.mark.parametrize("out", [None, "map"])
@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
def test_an_incomplete_map_is_raised_and_not_returned(tmp_path, out):
    (tmp_path / "b.tif").write_text("This is no image.")
    sheets = [save_raster(tmp_path / "a.tif", MASK), tmp_path / "b.tif"]
    with pytest.raises(IncompleteError, match=r"b\.tif could not be read") as stop:
        vectorize(sheets, mask=True, out=out and tmp_path / out)
    partial = read_map(tmp_path / out) if out else stop.value.pv_map
    assert (len(stop.value.pv_map.arrays), partial.summary["unreadable"]) == (4, ["b.tif"])


def test_a_folder_without_a_map_is_refused(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match="There is no map"):
            read_map(folder)


def test_a_map_that_is_only_a_drawing_is_refused(maps, tmp_path):
    maps["plain"].write(tmp_path, ["dxf"])
    with pytest.raises(InputError, match=r"no arrays\.gpkg, arrays\.geojson or arrays\.csv"):
        read_map(tmp_path)


def test_a_later_format_is_refused(maps, tmp_path):
    maps["plain"].write(tmp_path)
    (tmp_path / "summary.json").write_text(json.dumps(read_json(tmp_path / "summary.json") | {"format": 99}))
    with pytest.raises(InputError, match=r"format 99.*Upgrade pvlight"):
        read_map(tmp_path)


@pytest.mark.parametrize(
    "name", ["summary.json", "zones.csv", "survey.zip", *(f"arrays.{kind}" for kind in READABLE)]
)
@pytest.mark.parametrize("kept", [0, 0.6])
@pytest.mark.filterwarnings("error::pvlight.PvlightWarning")
def test_a_truncated_file_is_never_read_in_silence(maps, tmp_path, name, kept):
    maps["zoned"].write(tmp_path, name.removeprefix("arrays.") if "arrays" in name else "geojson")
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(kept * len(content))])
    # A table that is cut at the end of a row cannot be told from one whose last rows were deleted.
    with pytest.raises((InputError, PvlightWarning), match=r"cannot be read|arrays\.csv was edited"):
        read_map(tmp_path)


@pytest.mark.parametrize("text", ["[]", '{"format": 1}'])
def test_another_programs_summary_is_refused(tmp_path, text):
    (tmp_path / "summary.json").write_text(text)
    with pytest.raises(InputError, match="cannot be read"):
        read_map(tmp_path)


def test_a_notebook_shows_the_report_in_a_frame(maps):
    frame = ElementTree.fromstring(maps["zoned"]._repr_html_())
    assert (frame.tag, html.unescape(frame.get("srcdoc")).split()) == (
        "iframe",
        html.unescape(maps["zoned"].report).split(),
    )
