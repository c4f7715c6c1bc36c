import shutil

import geopandas
import numpy as np
import pyogrio
import pytest
from PIL import Image

import pvlight
from pvlight.review.review import Draw
from tests.helpers import RELEASED, photo_of, save_raster
from tests.review.town import GRID, TRUTH, area, checked, mapped


def test_weighting_the_first_plots_by_their_inclusion_gives_an_unbiased_total_for_any_number():
    rng = np.random.default_rng(0)
    weights, values = rng.lognormal(0, 1, 60), rng.random(60)
    for count in (3, 20, 60):
        draws = (Draw.of(weights, count, seed) for seed in range(4000))
        totals = [(values[one.plots] / np.minimum(1, one.rank * weights[one.plots])).sum() for one in draws]
        assert np.mean(totals) == pytest.approx(values.sum(), abs=4 * np.std(totals) / 4000**0.5 + 1e-9)


def test_the_draw_is_the_same_in_every_release():
    assert Draw.of(np.arange(1.0, 101), 5, seed=0).plots.tolist() == [92, 11, 59, 53, 88]


def test_a_larger_sample_begins_with_the_smaller_one_and_a_seed_gives_another(town):
    small, large, other = (pvlight.draw_sample(town, *one).plots for one in ((30,), (80,), (30, 1)))
    assert large["plot"].tolist() == list(range(1, 81))
    assert large[:30].geom_equals(small).all()
    assert not other.geom_equals(small).any()
    assert small["checked"].dtype == bool
    assert small.area.tolist() == pytest.approx([400] * 30)


def test_all_searched_ground_can_be_drawn_and_no_other(tmp_path):
    valid = np.ones((800, 800), bool)
    valid[:, 400:] = False
    aoi = area(10, 0, 400, 100).union(area(40, 200, 60, 220))
    review = pvlight.draw_sample(mapped(tmp_path, valid=valid, aoi=aoi, block_size=150), plots=1000)
    expected = aoi.intersection(area(0, 0, 200, 400))
    assert review.plots.union_all().symmetric_difference(expected).area < 1
    assert review.plots.area.sum() == pytest.approx(expected.area, abs=1)
    assert len(review.plots) == 10 * 5 + 1


def test_the_review_holds_the_maps_arrays_as_far_as_they_lie_in_its_plots(town):
    review, arrays = pvlight.draw_sample(town), pvlight.read_map(town).arrays
    expected = arrays.union_all().intersection(review.plots.union_all())
    assert expected.area > 1000  # Plots with PV are preferred: a uniform sample would hold a quarter, 800 m².
    assert review.arrays.union_all().symmetric_difference(expected).area < 1e-3


def test_plots_in_doubt_are_drawn_before_sure_ones(tmp_path):

    probabilities = np.zeros((800, 800), np.float32)
    probabilities[:40] = 0.3
    pv_map = pvlight.vectorize(save_raster(tmp_path / "a.tif", probabilities, GRID), mask=True)
    assert pvlight.draw_sample(pv_map, 20).plots.intersects(area(0, 1, 400, 19)).sum() > 10  # One, by area.


def test_neither_the_blocks_nor_the_files_change_the_sample_and_a_plot_takes_a_few_bytes(town, tmp_path):
    reviews = [pvlight.draw_sample(one, 40) for one in (town, mapped(tmp_path, block_size=230))]
    assert reviews[0].plots.equals(reviews[1].plots)
    mapped(tmp_path, out=tmp_path / "plain")
    assert (tmp_path / "plain/sampling.npz").stat().st_size < 2000 + 2 * 400


def test_the_command_extends_a_review_and_loses_no_correction(command_line, refused, town, tmp_path):
    assert "pvlight estimate" in command_line("sample", town, tmp_path, "--plots", 25, "--seed", 3)
    path = tmp_path / "review.gpkg"
    assert pyogrio.list_layers(path)[:, 0].tolist() == ["plots", "arrays", "layer_styles"]
    first = checked(pvlight.Review(*(geopandas.read_file(path, layer=name) for name in ("plots", "arrays"))))
    first.write(tmp_path)
    before, corrected = pvlight.estimate(town, path).summary, path.read_bytes()

    assert "already has 25" in refused("sample", town, tmp_path, "--plots", 25)
    assert "has the seed 3" in refused("sample", town, tmp_path, "--plots", 60, "--seed", 4)
    command_line("sample", town, tmp_path, "--plots", 60)
    plots = geopandas.read_file(path, layer="plots")
    assert plots["checked"].tolist() == [True] * 25 + [False] * 35
    assert plots.geom_equals(pvlight.draw_sample(town, 60, 3).plots).all()
    assert pvlight.estimate(town, path).summary == before
    assert (tmp_path / "review.2.gpkg").read_bytes() == corrected


def test_a_review_that_is_open_elsewhere_is_not_replaced(town, tmp_path):
    review = pvlight.draw_sample(town, 5)
    review.write(tmp_path).with_name("review.gpkg-wal").touch()
    with pytest.raises(pvlight.InputError, match="open in another program"):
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
    assert sum((mask != 255).sum() for mask in masks) == 60 * 40 * 40
    labelled_m2 = geopandas.read_file(path, layer="arrays").area.sum()
    assert sum((mask == 1).sum() for mask in masks) == pytest.approx(4 * labelled_m2)


def test_a_review_can_lie_in_a_folder_of_any_name(town, tmp_path):
    path = pvlight.draw_sample(town, 5).write(tmp_path / "Prüfung! #1")
    assert len(pvlight.draw_sample(town, 8, extend=path).plots) == 8
