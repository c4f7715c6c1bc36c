import hashlib
import re
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pandas
import pyogrio
import pytest
import shapely
from geopandas.testing import assert_geodataframe_equal
from rasterio import Affine
from rasterio.features import rasterize

import pvlight
from pvlight import InputError, PvlightWarning
from pvlight.review.design import Design
from pvlight.review.review import as_review, verify
from tests.helpers import FLAT_400, read_json, save_raster
from tests.review.town import (
    FALSE,
    FOUND,
    GRID,
    KWP_PER_M2,
    MISSED,
    TRUE_KWP,
    TRUTH,
    area,
    checked,
    frame,
    mapped,
)


@pytest.fixture(scope="module")
def pv_map(town):
    return pvlight.read_map(town)


@pytest.fixture(scope="module")
def expected(pv_map):
    """The summary for 60 plots that were checked without a slip."""
    return pvlight.estimate(pv_map, checked(pvlight.draw_sample(pv_map, 60))).summary


@pytest.fixture
def review(pv_map):
    return checked(pvlight.draw_sample(pv_map, 60))


def test_checking_every_plot_gives_the_truth_exactly(pv_map):
    result = pvlight.estimate(pv_map, checked(pvlight.draw_sample(pv_map, 400)))
    summary, sample = result.summary, result.summary["sample"]
    assert [summary["kwp_expected"], *summary["kwp_interval"]] == pytest.approx([TRUE_KWP] * 3, abs=0.03)
    assert sample["precision"] == pytest.approx(len(FOUND) / (len(FOUND) + len(FALSE)), abs=2e-3)
    assert sample["recall"] == pytest.approx(len(FOUND) / (len(FOUND) + len(MISSED)), abs=2e-3)
    assert summary["area_m2_expected"] == pytest.approx(TRUTH.area.sum(), rel=1e-3)
    assert summary["modules_expected"] == round(TRUE_KWP / 0.4)
    assert (sample["more_plots_to_halve"], summary["poor_map"]) == (None, False)
    assert result.arrays["reviewed"].all()
    # An array that the plots' edges cut is one array again, and keeps its id.
    assert summary["arrays"] == len(TRUTH)
    assert result.arrays.union_all().symmetric_difference(TRUTH.union_all()).area < 0.01 * len(TRUTH)
    real = pv_map.arrays[pv_map.arrays.intersects(TRUTH.union_all())]
    assert result.arrays["id"].tolist() == [*real["id"], *(len(pv_map.arrays) + 1 + np.arange(len(MISSED)))]
    large = TRUTH.within(area(0, 0, 400, 373)).sum() * 24 * KWP_PER_M2
    assert result.zones["kwp_expected"][0] == pytest.approx(large, abs=0.03)


def test_the_estimate_counts_by_area_where_each_outline_has_whole_modules(tmp_path):
    small = [area(x, 5, x + 2.5, 6) for x in range(5, 400, 40)]  # Each has room for 1.28 modules.
    pv_map = mapped(tmp_path, small)
    summary = pvlight.estimate(pv_map, checked(pvlight.draw_sample(pv_map), frame(small))).summary
    assert (summary["modules"], summary["modules_expected"]) == (10, 13)


def test_with_only_missed_arrays_the_estimate_is_the_maps_total_plus_their_weighted_area(pv_map):
    review = pvlight.draw_sample(pv_map, 60, squares=8)
    sample = verify(as_review(review), pv_map)
    strata = [sample.design.draw(kind, size, 0)[1] for kind, size in sample.sizes.items()]
    inclusion = np.concatenate([one.inclusion for one in strata])
    added = review.plots.intersection(shapely.union_all(MISSED)).area
    summary = pvlight.estimate(pv_map, checked(review, frame([*pv_map.arrays.geometry, *MISSED]))).summary
    assert (added * (1 - inclusion)).any()
    total_m2 = pv_map.arrays.area.sum() + (added / inclusion).sum()
    assert summary["area_m2_expected"] == pytest.approx(total_m2, rel=1e-3)
    assert summary["kwp_expected"] == pytest.approx(total_m2 * KWP_PER_M2, rel=1e-3)


def test_sixty_plots_give_an_interval_that_holds_the_truth(expected):
    assert expected["kwp_interval"][0] < TRUE_KWP < expected["kwp_interval"][1]
    assert (expected["interval_method"], expected["headline"]) == ("sample", "kwp_expected")


def test_a_map_that_found_nothing_leaves_room_for_what_no_square_met(tmp_path):
    mask = save_raster(tmp_path / "mask.tif", np.zeros((1000, 1000), "uint8"), GRID * Affine.scale(2))
    blind = pvlight.vectorize(mask, mask=True, **FLAT_400)
    summary = pvlight.estimate(blind, checked(pvlight.draw_sample(blind, 50), frame([]))).summary
    # A fifth of the ground is checked. It meets none of 13 scattered arrays in 5% of draws.
    assert summary["kwp_expected"] == summary["kwp_interval"][0] == 0
    assert summary["kwp_interval"][1] == pytest.approx(13 * 30 * KWP_PER_M2, rel=0.4)


@pytest.mark.parametrize("blank", ["outside the area", "unreadable"])
def test_arrays_zones_and_sample_are_of_the_same_ground(tmp_path, blank):
    mask = rasterize(FOUND, (800, 800), transform=GRID, dtype="uint8")
    options = {
        "mask": True,
        "zones": frame([area(0, 0, 400, 400)], name=["all"]),
        "zone_field": "name",
        **FLAT_400,
    }
    save_raster(tmp_path / "a.tif", mask[:450], GRID)
    south = save_raster(tmp_path / "b.tif", mask[450:], GRID * Affine.translation(0, 450))
    if blank == "outside the area":
        pv_map = pvlight.vectorize(tmp_path, aoi=area(0, 0, 400, 225), **options)
    else:
        south.write_bytes(south.read_bytes()[:1000])
        with pytest.raises(pvlight.IncompleteError) as stop:
            pvlight.vectorize(tmp_path, **options)
        pv_map = stop.value.pv_map
    review = checked(pvlight.draw_sample(pv_map, 400))
    zones = pvlight.estimate(pv_map, review).zones
    assert review.plots.area.sum() == pytest.approx(400 * 225, rel=1e-3)
    assert zones["mapped_share"][0] == pytest.approx(225 / 400, abs=1e-3)
    assert zones["area_m2_expected"][0] == pytest.approx(
        TRUTH.clip(area(0, 0, 400, 225)).area.sum(), rel=1e-3
    )


def test_an_array_is_reviewed_only_if_all_of_it_was_seen(tmp_path):
    small, long, missed = area(5, 5, 11, 9), area(100, 105, 400, 109), area(25, 305, 395, 309)
    pv_map = mapped(tmp_path, [small, long])
    review = pvlight.draw_sample(pv_map, 10, squares=8)
    review = checked(review, frame([small, long, missed]))
    ground = review.plots.union_all()
    assert [ground.contains(one) for one in (small, long, missed)] == [True, False, False]
    arrays = pvlight.estimate(pv_map, review).arrays
    # What was drawn of the missed array lies wholly on checked ground, but ends at its edge.
    assert arrays.intersects(missed).any()
    assert arrays["reviewed"].tolist() == arrays.intersects(small).tolist()


def test_an_earlier_releases_review_that_stopped_early_gives_what_it_gave_and_names_its_assumption(pv_map):
    design = Design.without_squares(pv_map.frame)
    shapes = pv_map.grid.project(design.polygons("plot", design.draw("plot", 60, 0)[0]), pv_map.arrays.crs)
    plots = frame(shapes, plot=range(1, 61), sample="f9cf311338-0")
    with pytest.warns(PvlightWarning, match="only if the map misses few"):
        summary = pvlight.estimate(pv_map, checked(pvlight.Review(plots, TRUTH), plots=50)).summary
    # These are that release's own figures.
    assert [summary["kwp_expected"], *summary["kwp_interval"]] == pytest.approx(
        [675.64, 392.29, 964.55], abs=0.02
    )
    assert summary["sample"]["more_plots_to_halve"] == 100


@pytest.mark.parametrize(("plots", "squares"), [(20, None), (400, 8), (20, 400)])
def test_the_command_that_is_advised_for_a_narrower_interval_adds_what_it_says(pv_map, plots, squares):
    review = checked(pvlight.draw_sample(pv_map, plots, squares=squares))
    text = str(pvlight.estimate(pv_map, review))
    plots, squares = map(int, re.search(r"sample MAP REVIEW --plots (\d+) --squares (\d+)", text).groups())
    added = pvlight.draw_sample(pv_map, plots, squares=squares, extend=review).plots[len(review.plots) :]
    promised = {kind: int(count) for count, kind in re.findall(r"(\d+) more (plot|square)", text)}
    assert added["kind"].value_counts().to_dict() == promised


def test_an_untouched_review_changes_no_array(pv_map):
    review = pvlight.draw_sample(pv_map, 50)
    review.plots["checked"] = True
    result = pvlight.estimate(pv_map, review)
    assert_geodataframe_equal(result.arrays.drop(columns="reviewed"), pv_map.arrays)
    assert result.summary["kwp_expected"] == pytest.approx(pv_map.summary["area_m2"] * KWP_PER_M2, abs=0.02)


@pytest.mark.parametrize(
    ("size", "ticked", "because"),
    [(100, 1, "only 1 of the review's 116"), (100, 115, "only 115 of"), (19, 27, "only 19 plots")],
)
def test_an_unfinished_or_a_tiny_review_gives_its_corrections_and_no_estimate_anywhere(
    pv_map, size, ticked, because
):
    result = pvlight.estimate(pv_map, checked(pvlight.draw_sample(pv_map, size), plots=ticked))
    summary = result.summary
    assert {value for name, value in summary.items() if name.endswith("_expected")} == {None}
    assert (summary["kwp_interval"], summary["interval_method"], summary["headline"]) == (None, None, "kwp")
    assert because in summary["no_interval_because"]
    assert result.zones.filter(regex="_expected|kwp_low|kwp_high").isna().all(axis=None)
    assert "estimated at" not in str(result)
    assert ticked == 1 or summary["arrays"] != pv_map.summary["arrays"]


def test_only_a_zone_with_enough_plots_has_an_interval_and_the_zones_add_up(pv_map, review, expected):
    zones = pvlight.estimate(pv_map, review).zones
    large, small, far, *_ = zones.to_dict("records")
    assert large["kwp_low"] < TRUTH.within(area(0, 0, 400, 373)).sum() * 24 * KWP_PER_M2 < large["kwp_high"]
    assert pandas.isna([small["kwp_low"], far["kwp"], far["kwp_expected"]]).all()
    assert "checked plots" in small["no_interval_because"]
    for name in ("kwp_expected", "area_m2_expected", "modules_expected"):
        assert zones[name].sum() == pytest.approx(expected[name], abs=1e-6)


@pytest.mark.parametrize("side", [200, 50])
def test_zones_of_any_size_add_up_and_none_has_less_than_was_seen_in_it(tmp_path, side):
    corners = [(x, y) for x in range(0, 400, side) for y in range(0, 400, side)]
    zones = frame([area(x, y, x + side, y + side) for x, y in corners], name=[f"{x}/{y}" for x, y in corners])
    pv_map = mapped(tmp_path, zones=zones, zone_field="name")
    review = checked(pvlight.draw_sample(pv_map, 100), TRUTH[::4])  # Most of the map is false.
    result = pvlight.estimate(pv_map, review)
    assert result.summary["poor_map"]
    for name in ("kwp_expected", "area_m2_expected", "modules_expected"):
        assert result.zones[name].sum() == pytest.approx(result.summary[name], abs=1e-6)
    seen = result.arrays.query("reviewed").groupby("zone")["area_m2"].sum()
    assert (result.zones.set_index("zone")["area_m2_expected"][seen.index] > seen - 0.2).all()


def as_saved_elsewhere(review):
    plots = review.plots.sample(frac=1, random_state=0).to_crs(4326).rename(columns={"checked": "CHECKED"})
    return pvlight.Review(plots.assign(CHECKED="Yes", Bemerkung="schön"), review.arrays.to_crs(3857))


def with_labels_beyond_the_plots(review):
    return pvlight.Review(review.plots, TRUTH)


def with_copies(review):
    return pvlight.Review(review.plots, pandas.concat([review.arrays, review.arrays[:3]]))


def with_a_line(review):
    line = frame([review.plots.geometry[0].boundary])
    return pvlight.Review(review.plots, pandas.concat([review.arrays, line]))


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (as_saved_elsewhere, None),
        (with_labels_beyond_the_plots, "outside every plot"),
        (with_copies, "3 polygon.* overlap"),
        (with_a_line, "points or lines"),
    ],
)
def test_what_does_not_change_the_pv_in_the_plots_does_not_change_the_estimate(
    pv_map, review, expected, change, warning, recwarn
):
    summary = pvlight.estimate(pv_map, change(review)).summary
    assert summary["kwp_interval"] == pytest.approx(expected["kwp_interval"], rel=1e-3)
    said = " ".join(str(one.message) for one in recwarn if one.category is PvlightWarning)
    assert pandas.Series([said]).str.contains(warning or "^$")[0]
    assert summary["warnings"] == ([said] if warning else [])


def test_a_bow_tie_counts_with_both_halves_and_a_warning(pv_map):
    review = pvlight.draw_sample(pv_map, 400)
    review.plots["checked"] = True
    west, south, east, north = area(2, 2, 12, 8).bounds
    review.arrays = frame([shapely.Polygon([(west, south), (east, north), (east, south), (west, north)])])
    with pytest.warns(PvlightWarning, match="invalid"):
        assert pvlight.estimate(pv_map, review).summary["kwp_expected"] == pytest.approx(
            30 * KWP_PER_M2, abs=0.01
        )


def moved(plots):
    return plots.set_geometry(plots.geometry.where(plots["plot"] != 9, plots.translate(0.3, 0)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plots: plots.assign(checked=plots["plot"] != 7), "Plot 7 was skipped"),
        (lambda plots: plots[plots["plot"] != 7], "Plot 7 was deleted"),
        (lambda plots: plots[:50], "Plot 51, 52.* was deleted"),
        (lambda plots: plots[plots["kind"] == "plot"], "Plot 61, 62.* was deleted"),
        (lambda plots: plots.assign(kind="plot"), "kind was changed"),
        (moved, "Plot 9 was moved"),
        (
            lambda plots: plots.set_geometry(plots.geometry.where(plots["plot"] != 2, None)),
            "Plot 2 was moved",
        ),
        (lambda plots: pandas.concat([plots, plots[:1]]), "added, copied or split"),
        (lambda plots: pandas.concat([plots, frame([area(0, 0, 9, 9)])]), "added, copied or split"),
        (lambda plots: plots.assign(checked=False), "No plot is checked"),
        (lambda plots: plots.assign(checked="maybe"), "'maybe'"),
        (lambda plots: plots.drop(columns="sample"), "no field sample"),
    ],
)
def test_a_sample_that_was_tampered_with_is_refused(pv_map, review, change, message):
    with pytest.raises(InputError, match=message):
        pvlight.estimate(pv_map, pvlight.Review(change(review.plots), review.arrays))


def test_another_maps_review_is_refused_but_other_assumptions_need_no_new_one(review, expected, tmp_path):
    with pytest.raises(InputError, match="another map"):
        pvlight.estimate(mapped(tmp_path, FOUND), review)
    steep = pvlight.estimate(mapped(tmp_path, tilt_deg=60), review).summary
    assert steep["kwp_interval"] == pytest.approx(2 * np.array(expected["kwp_interval"]), abs=0.02)


def test_the_command_gives_the_librarys_result_and_changes_neither_the_review_nor_the_map(
    command_line, refused, town, review, expected, tmp_path
):
    path = review.write(tmp_path / "review")
    files = [*town.glob("[!.]*"), path]
    before = [hashlib.sha256(one.read_bytes()).digest() for one in files]
    printed = command_line("estimate", town, path.parent, tmp_path / "out")
    assert (
        read_json(tmp_path / "out/summary.json").items()
        >= {k: v for k, v in expected.items() if k != "files"}.items()
    )
    assert "60 checked plots" in printed
    assert "replace the input" in refused("estimate", town, path, town)
    assert [hashlib.sha256(one.read_bytes()).digest() for one in files] == before


@pytest.mark.parametrize(("rows", "message"), [(None, "No outline .* was changed"), (0, "hold no array")])
def test_a_layer_of_arrays_that_may_not_have_been_saved_warns(pv_map, rows, message):
    review = pvlight.draw_sample(pv_map, 30)
    review.plots["checked"], review.arrays = True, review.arrays[:rows]
    with pytest.warns(pvlight.PvlightWarning, match=message):
        assert "QGIS saves each layer" in pvlight.estimate(pv_map, review).report


def test_swapped_arguments_are_refused(pv_map):
    review = pvlight.draw_sample(pv_map, 30)
    for arguments in ((review, pv_map), (pv_map, review.plots)):
        with pytest.raises(pvlight.InputError, match="must be a path"):
            pvlight.estimate(*arguments)


@pytest.mark.parametrize("crs", [25832, 4326])
def test_missed_arrays_in_a_third_layer_are_named(pv_map, review, tmp_path, crs):
    path = checked(review, frame(FOUND)).write(tmp_path)
    pyogrio.write_dataframe(frame(MISSED).to_crs(crs), path, "Übersehen")
    with pytest.raises(InputError, match=r"further layer, Übersehen, with \d+ polygon"):
        pvlight.estimate(pv_map, path)


def test_a_further_layer_elsewhere_does_not_matter_and_marks_in_the_plots_are_named(
    pv_map, review, expected, tmp_path
):
    path = review.write(tmp_path)
    pyogrio.write_dataframe(frame([area(900, 0, 950, 50)]), path, "next town")
    pyogrio.write_dataframe(frame([MISSED[0].centroid]), path, "pins")
    with pytest.warns(PvlightWarning, match="layer pins does not count"):
        assert pvlight.estimate(pv_map, path).summary["kwp_interval"] == expected["kwp_interval"]


@pytest.mark.parametrize(("is_ticked", "sign"), [(False, "No plot is checked"), (True, "No outline in the")])
def test_a_copy_without_the_log_that_holds_the_work_is_refused_and_the_open_review_is_read_whole(
    pv_map, tmp_path, is_ticked, sign
):
    review = pvlight.draw_sample(pv_map, 60)
    review.plots["checked"] = is_ticked
    path = review.write(tmp_path / "open")
    with closing(sqlite3.connect(path, isolation_level=None)) as qgis:
        qgis.execute("PRAGMA journal_mode=WAL")
        qgis.execute("DELETE FROM arrays WHERE fid < 9")
        copy = shutil.copy(path, tmp_path)
        assert len(as_review(path).arrays) == len(review.arrays) - 8
    for _ in range(2):  # Reading does not hide the cause.
        with pytest.raises(InputError, match=rf"{sign}.* without review\.gpkg-wal"):
            pvlight.estimate(pv_map, copy)


def test_a_whole_review_in_wal_mode_counts_and_is_warned_of_since_a_copy_without_its_log_is_the_same_file(
    pv_map, review, expected, tmp_path
):
    path = review.write(tmp_path / "whole")
    with closing(sqlite3.connect(path)) as script:
        script.execute("PRAGMA journal_mode=WAL")
    summary = pvlight.estimate(pv_map, path).summary
    assert summary["kwp_interval"] == expected["kwp_interval"]
    assert ["without review.gpkg-wal" in one for one in summary["warnings"]] == [True]

    whole = path.read_bytes()
    with closing(sqlite3.connect(path, isolation_level=None)) as qgis:
        qgis.execute("DELETE FROM arrays WHERE fid < 9")
        assert path.read_bytes() == whole
        qgis.execute("PRAGMA journal_mode=DELETE")
    assert not pvlight.estimate(pv_map, path).summary["warnings"]


def test_a_review_that_a_crash_left_with_its_log_is_read_again_and_again_and_enlarged(
    pv_map, review, tmp_path
):
    path, crashed = review.write(tmp_path / "open"), tmp_path / "review.gpkg"
    with closing(sqlite3.connect(path, isolation_level=None)) as qgis:
        qgis.execute("PRAGMA journal_mode=WAL")
        qgis.execute("DELETE FROM arrays WHERE fid < 9")
        for suffix in ("", "-wal", "-shm"):
            shutil.copy(f"{path}{suffix}", f"{crashed}{suffix}")
    for _ in range(2):
        assert len(as_review(crashed).arrays) == len(review.arrays) - 8
        assert not pvlight.estimate(pv_map, crashed).summary["warnings"]
    assert pvlight.draw_sample(pv_map, 120, extend=crashed).write(crashed) == crashed


def test_a_checked_map_that_is_measured_again_gives_the_estimate_of_a_map_made_that_way(
    pv_map, review, tmp_path
):
    options = {"tilt_deg": 45, "zones": frame([area(0, 0, 150, 400)], name=["007"]), "zone_field": "name"}
    pvlight.estimate(pv_map, review).write(tmp_path / "checked")
    again = pvlight.measure(tmp_path / "checked", **options)
    direct = pvlight.estimate(mapped(tmp_path, **options), review)
    for name in ("kwp_expected", "kwp_interval", "area_m2_expected", "sample"):
        assert again.summary[name] == direct.summary[name]
    pandas.testing.assert_frame_equal(again.zones, direct.zones)
    assert again.zones["zone"].tolist() == ["007", "(no zone)"]
