import shlex
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import geopandas
import numpy as np
import pyogrio
import pytest
from PIL import Image

import pvlight
from pvlight.review.design import Units
from pvlight.review.review import as_review
from tests.helpers import RELEASED, photo_of, save_raster
from tests.review.town import GRID, TRUTH, area, checked, frame, mapped


def test_weighting_what_was_drawn_by_its_inclusion_gives_an_unbiased_total_for_any_size():
    rng = np.random.default_rng(0)
    units, values = Units(np.arange(60), rng.lognormal(0, 1, 60)), rng.random(60)
    for count in (3, 20, 60):
        draws = (units.draw(count, seed) for seed in range(2000))
        totals = [(values[drawn] / stratum.inclusion).sum() for drawn, stratum in draws]
        assert np.mean(totals) == pytest.approx(values.sum(), abs=4 * np.std(totals) / 2000**0.5 + 1e-9)


def test_the_draw_is_the_same_in_every_release(town):
    assert Units(np.arange(100), np.arange(1.0, 101)).draw(5, seed=0)[0].tolist() == [92, 11, 59, 53, 88]
    plots = pvlight.draw_sample(town, 3, squares=4).plots
    corners = plots.bounds[["minx", "maxy"]].to_numpy() - (GRID.c, GRID.f)
    assert plots["sample"][0] == "7aa4902cec-0-3-4"
    assert corners[:, 0].round().tolist() == [60, 40, 240, 0, 100, 200, 100]
    assert corners[:, 1].round().tolist() == [-20, -140, -200, -100, 0, -100, -300]


def test_a_larger_sample_begins_with_the_smaller_one_and_a_seed_gives_another(town):
    small, large, other = (pvlight.draw_sample(town, *one).plots for one in ((20,), (30,), (20, 1)))
    assert large["plot"].tolist() == list(range(1, 43))
    assert large["kind"].tolist() == ["plot"] * 30 + ["square"] * 12
    assert small.geom_equals(large.iloc[[*range(20), *range(30, 38)]], align=False).all()
    assert other.geom_equals(small).sum() < 4
    assert small["checked"].dtype == bool
    assert small.area[:20].tolist() == pytest.approx([400] * 20)


def test_plots_hold_the_outlines_and_squares_the_rest_and_no_ground_is_in_two(town):
    plots, outlines = pvlight.draw_sample(town, 400).plots, pvlight.read_map(town).arrays.union_all()
    assert plots.area.sum() == pytest.approx(plots.union_all().area) == 400 * 400
    assert (plots.intersection(outlines).area > 0.1).tolist() == (plots["kind"] == "plot").tolist()
    assert plots.envelope.area.max() == pytest.approx(100 * 100)


@pytest.mark.parametrize("sign", ["arrays", "buildings"])
def test_squares_near_found_arrays_or_with_buildings_are_drawn_more_often(tmp_path, sign):
    hamlet = [area(x, y, x + 6, y + 4) for x in (25, 65, 125, 165) for y in (25, 65, 125, 165)]
    if sign == "arrays":
        pv_map = mapped(tmp_path, hamlet)
    else:
        pv_map = mapped(tmp_path, [], buildings=frame(hamlet, name=range(16)), building_field="name")
    draws = [pvlight.draw_sample(pv_map, 1, seed, squares=3).plots[-3:] for seed in range(10)]
    assert sum(one.within(area(0, 0, 200, 200)).sum() for one in draws) >= 15  # By area it would be 7.5.


@pytest.mark.parametrize("change", [[area(395, 395, 399, 399)], []], ids=["one more array", "edited"])
def test_another_map_of_the_same_ground_gets_an_independent_draw(town, tmp_path, change):
    """Such is the map of a model that was tuned on the first sample."""
    first = pvlight.read_map(town)
    if change:
        second = mapped(tmp_path, [*first.arrays.geometry, *change])
    else:
        outlines = first.grid.to_pixels(first.arrays.geometry.to_numpy(), first.arrays.crs)
        second = replace(first, frame=first.frame.renewed(outlines))
    one, other = (pvlight.draw_sample(pv_map, 20).plots[:20] for pv_map in (first, second))
    assert one.union_all().intersection(other.union_all()).area < 8 * 400  # Chance gives about 3 of 20.


def test_all_searched_ground_can_be_drawn_and_no_other(tmp_path):
    valid = np.ones((800, 800), bool)
    valid[:, 400:] = False
    aoi = area(10, 0, 400, 100).union(area(40, 200, 60, 220))
    review = pvlight.draw_sample(mapped(tmp_path, valid=valid, aoi=aoi, block_size=150), plots=1000)
    expected = aoi.intersection(area(0, 0, 200, 400))
    assert review.plots.union_all().symmetric_difference(expected).area < 1
    assert review.plots.area.sum() == pytest.approx(expected.area, abs=1)


def test_the_review_holds_the_maps_arrays_as_far_as_they_lie_in_its_plots(town):
    review, arrays = pvlight.draw_sample(town), pvlight.read_map(town).arrays
    expected = arrays.union_all().intersection(review.plots.union_all())
    assert expected.area > 1000  # Plots with PV are preferred: a uniform sample would hold a quarter, 800 m².
    assert review.arrays.union_all().symmetric_difference(expected).area < 1e-3


def test_squares_in_doubt_are_drawn_before_sure_ones(tmp_path):
    probabilities = np.zeros((800, 800), np.float32)
    probabilities[:40] = 0.3
    pv_map = pvlight.vectorize(save_raster(tmp_path / "a.tif", probabilities, GRID), mask=True)
    assert (
        pvlight.draw_sample(pv_map, squares=4).plots.intersects(area(0, 1, 400, 19)).sum() >= 3
    )  # One, by area.


def test_neither_the_blocks_nor_the_files_change_the_sample_and_a_plot_takes_a_few_bytes(town, tmp_path):
    reviews = [pvlight.draw_sample(one, 40) for one in (town, mapped(tmp_path, block_size=230))]
    assert reviews[0].plots.equals(reviews[1].plots)
    mapped(tmp_path, out=tmp_path / "plain")
    assert (tmp_path / "plain/sampling.npz").stat().st_size < 2000 + 2 * 400


def test_the_command_extends_a_review_and_loses_no_correction(command_line, refused, town, tmp_path):
    printed = command_line("sample", town, tmp_path, "--plots", 25, "--seed", 3)
    assert "pvlight estimate" in printed
    assert shlex.join(["pvlight", "check", str(town), str(tmp_path)]) in printed
    path = tmp_path / "review.gpkg"
    assert pyogrio.list_layers(path)[:, 0].tolist() == ["plots", "arrays", "layer_styles"]
    first = checked(pvlight.Review(*(geopandas.read_file(path, layer=name) for name in ("plots", "arrays"))))
    first.write(tmp_path)
    before, corrected = pvlight.estimate(town, path).summary, path.read_bytes()

    assert "already has 25" in refused("sample", town, tmp_path, "--plots", 25)
    assert "give --plots 50" in refused("sample", town, tmp_path, "--plots", 40)
    assert "has the seed 3" in refused("sample", town, tmp_path, "--plots", 60, "--seed", 4)
    command_line("sample", town, tmp_path, "--plots", 60)
    plots = geopandas.read_file(path, layer="plots")
    assert plots["checked"].tolist() == [True] * 35 + [False] * 41
    assert (tmp_path / "review.2.gpkg").read_bytes() == corrected
    unfinished = pvlight.estimate(town, path).summary
    assert (unfinished["kwp"], unfinished["kwp_expected"]) == (before["kwp"], None)
    # Once finished, it is the sample that would have been drawn at that size.
    extended, direct = checked(pvlight.Review(plots, first.arrays)), checked(pvlight.draw_sample(town, 60, 3))
    assert pvlight.estimate(town, extended).summary == pvlight.estimate(town, direct).summary


def test_a_run_that_is_killed_while_it_extends_a_review_loses_nothing(town, tmp_path, monkeypatch):
    path = checked(pvlight.draw_sample(town, 20, seed=7)).write(tmp_path)

    def first_move_only(moves):
        moves[0][0].replace(moves[0][1])
        raise SystemExit

    monkeypatch.setattr("pvlight.folders._move_all", first_move_only)
    with pytest.raises(SystemExit):
        pvlight.draw_sample(town, 40, extend=path).write(path)
    monkeypatch.undo()
    assert not path.exists()
    plots = pvlight.draw_sample(town, 40, extend=path).plots
    assert len(plots) == 40 + 16
    assert (plots["checked"].sum(), plots["sample"][0].split("-")[1]) == (28, "7")


def test_an_edit_that_a_kill_interrupted_is_undone(town, tmp_path):
    review = pvlight.draw_sample(town, 30)
    with closing(sqlite3.connect(review.write(tmp_path / "running"))) as editor:
        editor.execute("PRAGMA cache_size=1")  # The changes reach the file before their commit.
        editor.execute("DELETE FROM arrays")
        editor.execute("UPDATE layer_styles SET description = zeroblob(200000)")
        killed = shutil.copytree(tmp_path / "running", tmp_path / "killed")
    assert (killed / "review.gpkg-journal").exists()
    assert len(as_review(killed).arrays) == len(review.arrays)


def test_an_earlier_releases_map_gets_squares_and_its_review_can_stop_early_or_grow():
    village = RELEASED.parent / "release-2/village"
    assert set(pvlight.draw_sample(village / "map").plots["kind"]) == {"plot", "square"}
    review = pvlight.draw_sample(village / "map", 25, extend=village / "review")
    assert review.plots["checked"].tolist() == [True] * 24 + [False]
    with pytest.warns(pvlight.PvlightWarning):
        assert pvlight.estimate(village / "map", review).summary["kwp_expected"] == pytest.approx(
            159.11, rel=0.01
        )


def test_a_review_that_is_open_elsewhere_is_not_replaced(town, tmp_path):
    review = pvlight.draw_sample(town, 5)
    with closing(sqlite3.connect(review.write(tmp_path))) as qgis:
        qgis.executescript("PRAGMA journal_mode=WAL; DELETE FROM arrays")
        with pytest.raises(pvlight.InputError, match="is open in a program"):
            review.write(tmp_path)


def test_a_map_that_a_sample_cannot_vouch_for_is_refused(town, tmp_path):
    corrected = pvlight.estimate(town, checked(pvlight.draw_sample(town, 20)))
    edited = shutil.copytree(town, tmp_path / "edited")
    pvlight.read_map(town).arrays[1:].to_file(edited / "arrays.geojson")
    for pv_map, message in (
        (RELEASED / "map", "does not record the ground"),
        (pvlight.measure(TRUTH), "does not record the ground"),
        (corrected, "already has the corrections"),
    ):
        with pytest.raises(pvlight.InputError, match=message):
            pvlight.draw_sample(pv_map)
    with pytest.warns(pvlight.PvlightWarning), pytest.raises(pvlight.InputError, match="were edited"):
        pvlight.draw_sample(edited)
    with pytest.raises(pvlight.InputError, match="--plots must be from 1"):
        pvlight.draw_sample(town, 0)


def test_the_checked_plots_are_labels_for_tile(town, tmp_path):
    path = checked(pvlight.draw_sample(town, 60)).write(tmp_path)
    image = save_raster(tmp_path / "a.tif", photo_of(np.zeros((800, 800))), GRID)
    data = pvlight.tile(image, tmp_path / "data", f"{path}|layername=arrays", aoi=f"{path}|layername=plots")
    masks = [np.asarray(Image.open(one)) for one in (data.folder / "masks").iterdir()]
    assert sum((mask != 255).sum() for mask in masks) == round(
        4 * geopandas.read_file(path, layer="plots").area.sum()
    )
    labelled_m2 = geopandas.read_file(path, layer="arrays").area.sum()
    assert sum((mask == 1).sum() for mask in masks) == pytest.approx(4 * labelled_m2)


def test_a_review_can_lie_in_a_folder_of_any_name(town, tmp_path):
    path = pvlight.draw_sample(town, 5).write(tmp_path / "Prüfung! #1")
    assert len(pvlight.draw_sample(town, 8, extend=path).plots) == 8 + 4
