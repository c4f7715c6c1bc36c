"""Writing a map, reading it back, and showing it in a notebook."""

import html
import json
from xml.etree import ElementTree

import pytest
import shapely
from geopandas import GeoDataFrame
from geopandas.testing import assert_geodataframe_equal
from pandas.testing import assert_frame_equal

from pvlight import InputError, PvlightWarning, estimate, read_map, vectorize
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
    assert sorted(written) == sorted(tmp_path.iterdir())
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
    changed = {path.name for path in before if path.read_bytes() != before[path]}
    assert changed <= {"backdrop.zip"}  # Its JPEG pictures are encoded again.


def test_files_of_an_earlier_run_are_not_read(maps, tmp_path):
    maps["zoned"].write(tmp_path, ["gpkg"])
    with pytest.warns(PvlightWarning, match="also holds"):
        maps["empty"].write(tmp_path, ["csv"])
    back = read_map(tmp_path)
    assert (len(back.arrays), back.zones, back.probabilities) == (0, None, None)


def test_warnings_about_the_files_reach_the_summary_and_the_report_of_their_folder_alone(maps, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    maps["zoned"].write(first, ["geojson", "csv"])
    maps["zoned"].arrays[:3].to_file(first / "arrays.geojson")
    with pytest.warns(PvlightWarning) as caught:
        pv_map = vectorize(save_raster(tmp_path / "a.tif", MASK), mask=True, out=first)
    issued = [str(one.message) for one in caught if one.category is PvlightWarning]
    assert "kept as arrays.edited-1" in issued[0]
    assert "also holds arrays.csv" in issued[1]
    stored = read_map(first)
    assert stored.summary["file_warnings"] == pv_map.summary["file_warnings"] == issued
    assert all(message in html.unescape(stored.report) for message in issued)

    pv_map.write(second)
    assert "file_warnings" not in read_map(second).summary
    assert "also holds" not in read_map(second).report


def test_an_edited_file_of_arrays_warns_that_the_totals_are_outdated(maps, tmp_path):
    maps["plain"].write(tmp_path)
    maps["plain"].arrays[:3].to_file(tmp_path / "arrays.geojson")
    with pytest.warns(PvlightWarning, match="has 3 arrays"):
        read_map(tmp_path)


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


@pytest.mark.parametrize("name", ["summary.json", "zones.csv", *(f"arrays.{kind}" for kind in READABLE)])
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
