import hashlib

import numpy as np
import pandas
import pytest
import shapely
from geopandas.testing import assert_geodataframe_equal

import pvlight
from pvlight import InputError, PvlightWarning
from pvlight.review.review import Draw
from pvlight.review.statistics import Evidence
from tests.helpers import read_json
from tests.review.town import FALSE, FOUND, KWP_PER_M2, MISSED, TRUE_KWP, TRUTH, area, checked, frame, mapped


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
    assert sample["more_plots_to_halve"] is None
    # An array that the plots' edges cut is one array again, and keeps its id.
    assert summary["arrays"] == len(TRUTH)
    assert result.arrays.union_all().symmetric_difference(TRUTH.union_all()).area < 0.01 * len(TRUTH)
    real = pv_map.arrays[pv_map.arrays.intersects(TRUTH.union_all())]
    assert result.arrays["id"].tolist() == [*real["id"], *(len(pv_map.arrays) + 1 + np.arange(len(MISSED)))]
    large = TRUTH.within(area(0, 0, 400, 373)).sum() * 24 * KWP_PER_M2
    assert result.zones["kwp_expected"][0] == pytest.approx(large, abs=0.03)


def test_with_only_missed_arrays_the_estimate_is_the_maps_total_plus_their_weighted_area(pv_map, review):
    draw = Draw.of(pv_map.frame.weights, 60, 0)
    inclusion = np.minimum(1, draw.rank * pv_map.frame.weights[draw.plots])
    added = review.plots.intersection(shapely.union_all(MISSED)).area
    summary = pvlight.estimate(pv_map, checked(review, frame([*pv_map.arrays.geometry, *MISSED]))).summary
    assert added.any()
    total = (pv_map.arrays.area.sum() + (added / inclusion).sum()) * KWP_PER_M2
    assert summary["kwp_expected"] == pytest.approx(total, rel=1e-3)


def test_sixty_plots_give_an_interval_that_holds_the_truth(expected):
    assert expected["kwp_interval"][0] < TRUE_KWP < expected["kwp_interval"][1]
    assert (expected["interval_method"], expected["headline"]) == ("sample", "kwp_expected")


def population(rng, missed_share, false_share):
    """Mapped and true capacities of 3,000 plots, a tenth of them with PV, and the plots' weights."""
    true = rng.lognormal(1.5, 0.8, 3000) * (rng.random(3000) < 0.1)
    found = true * rng.lognormal(0, 0.15, 3000) * (rng.random(3000) > missed_share)
    found += (true == 0) * (rng.random(3000) < false_share / 9) * rng.lognormal(1.5, 0.8, 3000)
    return found, true, 0.8 * np.sqrt(found) / np.sqrt(found).sum() + 0.2 / 3000


def evidence(found, true, weights, count, seed):
    draw = Draw.of(weights, count, seed)
    mapped, checked = found[draw.plots], true[draw.plots]
    plots = pandas.DataFrame({"mapped": mapped, "checked": checked, "missed": checked * (mapped == 0)})
    return Evidence(found.sum(), plots.assign(weight=weights[draw.plots]), draw.rank, np.median(weights), 4.5)


@pytest.mark.parametrize("count", [30, 100])
@pytest.mark.parametrize(("missed", "false"), [(0, 0), (0.05, 0), (0, 0.03), (0.05, 2)])
def test_nine_intervals_in_ten_hold_the_truth_however_the_map_errs(missed, false, count):
    found, true, weights = population(np.random.default_rng(0), missed, false)
    draws = [evidence(found, true, weights, count, seed) for seed in range(300)]
    low, high = np.transpose([one.interval() for one in draws])
    estimates = [one.estimate() for one in draws]
    assert np.mean(estimates) == pytest.approx(true.sum(), rel=0.01, abs=3 * np.std(estimates) / 300**0.5)
    assert np.mean((low <= true.sum()) & (true.sum() <= high)) >= 0.87
    assert np.median(high - low) < (0.3 if false < 1 else 2) * true.sum()


def test_the_plots_that_it_asks_for_about_halve_the_interval():
    found, true, weights = population(np.random.default_rng(1), 0, 1)
    ratios = []
    for seed in range(60):
        first = evidence(found, true, weights, 50, seed)
        second = evidence(found, true, weights, 50 + first.more_plots_to_halve(weights), seed)
        ratios.append(np.ptp(second.interval()) / np.ptp(first.interval()))
    assert np.median(ratios) == pytest.approx(0.5, abs=0.07)


def test_a_map_that_found_nothing_leaves_room_for_what_no_plot_met(tmp_path):
    blind = mapped(tmp_path, arrays=[])
    review = pvlight.draw_sample(blind, 20)
    summary = pvlight.estimate(blind, checked(review, frame([]))).summary
    # If 1 plot in 7 had an array, 20 plots would meet none in 5% of draws. That makes 57 arrays.
    assert summary["kwp_expected"] == summary["kwp_interval"][0] == 0
    assert summary["kwp_interval"][1] > 40 * 20 * KWP_PER_M2


def test_an_untouched_review_changes_no_array(pv_map):
    review = pvlight.draw_sample(pv_map, 50)
    review.plots["checked"] = True
    result = pvlight.estimate(pv_map, review)
    assert_geodataframe_equal(result.arrays.drop(columns="reviewed"), pv_map.arrays)
    assert result.summary["kwp_expected"] == pytest.approx(pv_map.summary["area_m2"] * KWP_PER_M2, abs=0.02)


def test_stopping_early_is_a_smaller_sample_and_too_few_plots_give_no_interval(pv_map, expected):
    assert pvlight.estimate(pv_map, checked(pvlight.draw_sample(pv_map, 100), plots=60)).summary == expected
    too_early = pvlight.estimate(pv_map, checked(pvlight.draw_sample(pv_map, 100), plots=5))
    assert "unchecked, because only 5 plots" in str(too_early)
    few = too_early.summary
    assert (few["kwp_interval"], few["interval_method"], few["headline"]) == (None, None, "kwp")
    assert "only 5 plots" in few["no_interval_because"]


def test_only_a_zone_with_enough_plots_has_an_interval_and_the_zones_add_up(pv_map, review, expected):
    large, small, far, *outside = pvlight.estimate(pv_map, review).zones.to_dict("records")
    assert large["kwp_low"] < TRUTH.within(area(0, 0, 400, 373)).sum() * 24 * KWP_PER_M2 < large["kwp_high"]
    assert pandas.isna([small["kwp_low"], far["kwp"], far["kwp_expected"]]).all()
    assert "checked plots" in small["no_interval_because"]
    total = sum(one["kwp_expected"] for one in (large, small, *outside))
    assert total == pytest.approx(expected["kwp_expected"], abs=0.03)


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
    before = {
        one: hashlib.sha256(one.read_bytes()).digest() for one in (*town.iterdir(), *path.parent.iterdir())
    }
    printed = command_line("estimate", town, path.parent, tmp_path / "out")
    assert (
        read_json(tmp_path / "out/summary.json").items()
        >= {k: v for k, v in expected.items() if k != "files"}.items()
    )
    assert "From 60 checked plots" in printed
    assert "Checked by a random sample" in (tmp_path / "out/report.html").read_text()
    assert "replace the input" in refused("estimate", town, path, town)
    assert {
        one: hashlib.sha256(one.read_bytes()).digest() for one in (*town.iterdir(), *path.parent.iterdir())
    } == before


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
