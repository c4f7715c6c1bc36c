"""Arrays and capacities, from ``calibrate`` through to the map."""

import csv
import json
import re
from functools import cache
from io import BytesIO

import numpy as np
import pytest
import rasterio
import shapely
from geopandas import GeoDataFrame
from PIL import Image
from rasterio import Affine

import pvlight
from pvlight import InputError, PvlightWarning
from pvlight.audit.report import verdict
from tests.helpers import UTM, fake_model, reference_errors, save_picture, save_raster

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
KWP_PER_M2 = 0.4 / (1.722 * 1.134)


def street(rng, plots=8):
    """A photo and its mask at 10 cm. The darker a patch, the likelier it is PV. One in ten is invisible."""
    grey, mask = np.full((64, 48 * plots), 200, np.uint8), np.zeros((64, 48 * plots), np.uint8)
    for plot in range(plots):
        darkness, (height, width) = rng.choice([0.3, 0.7, 0.95]), rng.integers(14, 40, 2)
        patch = np.s_[8 : 8 + height, 48 * plot + 4 : 48 * plot + 4 + width]
        mask[patch] = rng.random() < darkness
        grey[patch] = 120 - 100 * darkness if rng.random() < 0.9 else 200
    return np.stack([grey] * 3), mask


def save_streets(root, split, streets):
    for number, (photo, mask) in enumerate(streets):
        save_picture(root / split / f"images/{number:02}.png", photo.transpose(1, 2, 0))
        save_picture(root / split / f"masks/{number:02}.png", mask)


def boxes(*corners):
    """Polygons named by number. Each is given as its left, top, right and bottom in pixels."""
    shapes = shapely.transform(
        shapely.box(*np.transpose(corners)), lambda xy: xy * (0.1, -0.1) + (680e3, 5400e3)
    )
    return GeoDataFrame({"name": np.arange(len(shapes))}, geometry=shapes, crs="EPSG:25832")


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """Returns `Darkness`, calibrated on some streets."""

    @cache
    def on(groups, **options):
        rng, data = np.random.default_rng(0), tmp_path_factory.mktemp("streets")
        save_streets(data, "val", [street(rng) for _ in range(groups)])
        return pvlight.calibrate(data, fake_model(), tta="none", **options).model

    return on


@pytest.fixture
def town(tmp_path):
    """Twelve streets, as the test split and as one orthophoto, and their mask."""
    rng = np.random.default_rng(1)
    streets = [street(rng) for _ in range(12)]
    save_streets(tmp_path / "data", "test", streets)
    photo, mask = (np.concatenate(parts, axis=-2) for parts in zip(*streets, strict=True))
    return save_raster(tmp_path / "town.tif", photo), mask


def test_evaluate_scores_the_very_arrays_that_vectorize_writes(calibrated, town, tmp_path):
    model, (photo, mask) = calibrated(16, threshold=0.2), town
    audit, pv_map = (
        pvlight.evaluate(tmp_path / "data", model, threshold=0.2),
        pvlight.vectorize(photo, model, threshold=0.2),
    )
    arrays, summary, outlines = audit.summary["arrays"], pv_map.summary, pv_map.arrays.geometry.to_numpy()
    x, y = shapely.get_coordinates(shapely.centroid(outlines)).T
    is_real = mask[((5_400_000 - y) * 10).astype(int), ((x - 680_000) * 10).astype(int)]
    existence = pv_map.arrays.existence_probability.to_numpy()
    labelled, truth = mask[8::64, 4::48].sum(), mask.sum() / 100 * KWP_PER_M2

    assert (arrays["found"], arrays["labelled"]) == (len(outlines), labelled)
    assert arrays["precision"] == pytest.approx(is_real.mean())
    assert arrays["recall"] == pytest.approx(is_real.sum() / labelled)
    assert arrays["brier"] == pytest.approx(np.mean((existence - is_real) ** 2), abs=1e-3)
    assert arrays["ece"] == pytest.approx(reference_errors(existence, is_real, 5)[0], abs=1e-3)
    assert arrays["brier"] < arrays["brier_base_rate"] == pytest.approx(is_real.var())
    assert arrays["by_size"][0]["found"] == (pv_map.arrays.area_m2 < 10).sum() < len(outlines)
    assert arrays["kwp_expected_error"] == pytest.approx(summary["kwp_expected"] / truth - 1, abs=2e-3)
    assert arrays["sets_of_ten"]["sets"] == 66  # 12 choose 10
    assert summary["kwp_interval"][0] < truth < summary["kwp_interval"][1]
    assert abs(summary["kwp_expected"] - truth) < abs(summary["kwp"] - truth)
    assert summary["warnings"] == []
    audit.write(tmp_path)
    for text in (str(audit), (tmp_path / "report.html").read_text(encoding="utf-8"), summary["note"]):
        assert "ilt and module power" in text


def test_an_array_is_real_only_if_over_half_of_it_is_labelled(tmp_path):
    photo, mask = np.full((3, 64, 192), 200, np.uint8), np.zeros((64, 192), np.uint8)
    for left, labelled in ((4, 22), (52, 18), (100, 0)):
        photo[:, 8:28, left : left + 40], mask[8:28, left : left + labelled] = 55, 1
    photo[:, 8:28, 148:188], mask[:, 144:] = 55, 255  # Nobody looked here.
    mask[40:60, 4:24] = 1
    save_streets(tmp_path / "data", "test", [(photo, mask)])
    arrays = pvlight.evaluate(tmp_path / "data", fake_model()).summary["arrays"]
    assert [arrays[key] for key in ("found", "labelled", "precision", "recall")] == [3, 3, 1 / 3, 2 / 3]
    assert (arrays["ece"], arrays["interval_coverage"]) == (None, None)


def test_filters_drop_arrays_and_leave_the_expectation_which_follows_the_assumptions(calibrated, town):
    def mapped(**options):
        pv_map = pvlight.vectorize(town[0], calibrated(12, threshold=0.2), threshold=0.2, **options)
        return pv_map.arrays.existence_probability.tolist(), pv_map.summary

    (existence, whole), (kept, filtered) = mapped(), mapped(min_existence=0.6)
    assert kept == [one for one in existence if one >= 0.6]
    assert 0 < filtered["arrays"] == len(kept) < whole["arrays"]
    assert filtered["kwp_interval"] == mapped(min_area_m2=5)[1]["kwp_interval"] == whole["kwp_interval"]
    assert mapped(block_size=128)[0] == existence
    steep = mapped(tilt_deg=60, module_wp=500)[1]
    assert steep["kwp_interval"] == pytest.approx(2.5 * np.array(whole["kwp_interval"]), abs=0.02)


def test_zones_add_up_to_the_expectation_and_each_has_an_interval(calibrated, town, tmp_path):
    zones = boxes((0, 0, 384, 256), (0, 256, 384, 768), (0, 9000, 384, 9100))
    pv_map = pvlight.vectorize(town[0], calibrated(12), zones=zones, zone_field="name", out=tmp_path)
    with (tmp_path / "zones.csv").open(encoding="utf-8-sig") as file:
        *mapped, far = csv.DictReader(file)
    total = pv_map.summary["kwp_expected"]
    assert sum(float(row["kwp_expected"]) for row in mapped) == pytest.approx(total, abs=0.02)
    for row, mask in zip(mapped, np.split(town[1], [256]), strict=True):
        low, high = json.loads(row["kwp_interval"])
        assert float(row["kwp_low"]) == low < mask.sum() / 100 * KWP_PER_M2 < high == float(row["kwp_high"])
    assert (far["kwp_expected"], far["kwp_interval"]) == ("", "")


def test_the_same_doubtful_arrays_count_for_less_in_a_zone_that_is_otherwise_empty(calibrated, tmp_path):
    photo = np.pad(
        np.tile(street(np.random.default_rng(1))[0], (1, 2, 1)), [(0, 0), (0, 1000), (0, 0)], "maximum"
    )
    image, zones = save_raster(tmp_path / "a.tif", photo), boxes((0, 0, 384, 64), (0, 64, 384, 1128))
    town, country = pvlight.vectorize(
        image, calibrated(12), zones=zones, zone_field="name"
    ).zones.itertuples()
    assert town.kwp == country.kwp
    assert country.kwp_expected < 0.8 * town.kwp_expected


def test_the_margin_around_an_area_of_interest_does_not_count_as_searched(calibrated, tmp_path):
    photo = street(np.random.default_rng(1))[0][:, :52]
    padded = save_raster(tmp_path / "padded.tif", np.pad(photo, [(0, 0), (0, 99), (0, 99)], "maximum"))
    whole = pvlight.vectorize(save_raster(tmp_path / "a.tif", photo), calibrated(12))
    part = pvlight.vectorize(padded, calibrated(12), aoi=boxes((0, 0, 384, 52)))
    assert whole.summary["kwp_expected"] == part.summary["kwp_expected"] > 0


@pytest.mark.parametrize(
    ("groups", "options", "has_existence", "reason"),
    [
        (9, {}, True, "9 group(s)"),
        (2, {}, False, "at least 20"),
        (12, {"calibrate": False}, False, "no calibration"),
        (12, {"tta": "flips"}, False, "calibrate --tta flips"),
        (12, {"threshold": 0.999}, False, "--threshold 0.999"),
    ],
)
def test_what_cannot_be_known_is_null_with_its_reason(
    calibrated, town, groups, options, has_existence, reason
):
    pv_map = pvlight.vectorize(town[0], calibrated(groups), **options)
    summary = pv_map.summary
    assert reason in str(pv_map)
    assert summary["kwp_interval"] is None
    assert reason in summary["no_interval_because"]
    assert (summary["kwp_expected"] is not None) == (summary["no_existence_because"] is None) == has_existence
    assert (pv_map.arrays.existence_probability.notna() == has_existence).all()
    if not has_existence:
        with pytest.raises(InputError, match=re.escape(reason)):
            pvlight.vectorize(town[0], calibrated(groups), min_existence=0.5, **options)


@pytest.mark.parametrize(
    "options", [{"threshold": "high-recall"}, {"method": "platt", "threshold": "high-precision"}]
)
def test_every_operating_point_and_method_has_its_fit(calibrated, town, options):
    low, high = pvlight.vectorize(town[0], calibrated(16), **options).summary["kwp_interval"]
    assert low < town[1].sum() / 100 * KWP_PER_M2 < high


def test_a_method_has_the_same_expectation_whichever_was_calibrated(calibrated, town):
    own, other = (
        pvlight.vectorize(town[0], model, method="temperature").summary["kwp_expected"]
        for model in (calibrated(16), calibrated(16, method="isotonic"))
    )
    assert own == pytest.approx(other, rel=0.003)


def test_imagery_with_far_less_pv_than_the_calibration_warns(calibrated, tmp_path):
    photo = np.pad(street(np.random.default_rng(1))[0], [(0, 0), (0, 400), (0, 0)], constant_values=200)
    model = calibrated(12)
    with pytest.warns(PvlightWarning, match="density"):
        (warning,) = pvlight.vectorize(save_raster(tmp_path / "a.tif", photo), model).summary["warnings"]
    assert "density" in warning


def test_an_array_larger_than_any_in_the_calibration_warns(calibrated, tmp_path):
    photo = np.tile(street(np.random.default_rng(1))[0], (1, 6, 1))
    photo[:, 4:60, 4:140] = 25
    (warning,) = pvlight.vectorize(save_raster(tmp_path / "a.tif", photo), calibrated(12)).summary["warnings"]
    assert "1 array(s) larger than any" in warning


@pytest.mark.parametrize("is_alike", [True, False])
def test_evaluate_warns_of_an_interval_that_seldom_holds(calibrated, tmp_path, is_alike):
    rng = np.random.default_rng(0)
    streets = [street(rng) for _ in range(30)]
    for _, mask in [] if is_alike else streets:
        mask[52:] = 1
    save_streets(tmp_path, "test", streets)
    warnings = pvlight.evaluate(tmp_path, calibrated(30)).summary["warnings"]
    assert any("too narrow" in one for one in warnings) != is_alike


def test_an_empty_zone_has_room_for_no_more_than_would_cover_it(calibrated, town):
    zones = pvlight.vectorize(town[0], calibrated(12), zones=boxes((0, 0, 4, 5)), zone_field="name").zones
    assert zones.kwp_high[0] == pytest.approx(0.2 * KWP_PER_M2, abs=0.005)


def test_the_overlay_shades_doubtful_arrays_apart_from_sure_ones(calibrated, town):
    def doubtful_pixels(least):
        pv_map = pvlight.vectorize(town[0], calibrated(16, threshold=0.2), threshold=0.2, min_existence=least)
        red, green, blue = np.asarray(Image.open(BytesIO(pv_map.overlay)), int)[:-80].transpose(2, 0, 1)
        return ((red > green + 20) & (blue > green + 10)).sum()

    assert doubtful_pixels(0.01) > 1000
    assert doubtful_pixels(0.7) == 0


def test_a_map_of_arrays_that_are_less_sure_than_usual_has_no_interval_and_nor_have_its_zones(
    calibrated, town, tmp_path
):
    photo = np.concatenate([street(np.random.default_rng(seed))[0] for seed in range(12)], axis=1)
    hazy = save_raster(tmp_path / "hazy.tif", np.where(photo < 200, 90, photo))
    model, zones = calibrated(16, threshold=0.2), boxes((0, 0, 384, 256), (0, 256, 384, 768))
    pv_map = pvlight.vectorize(hazy, model, threshold=0.2, zones=zones, zone_field="name")
    summary, because = pv_map.summary, pv_map.summary["no_interval_because"]
    assert (summary["kwp_interval"], summary["interval_method"], summary["headline"]) == (None, None, "kwp")
    assert f"mean existence probability is {pv_map.arrays.existence_probability.mean():.2f}" in because
    assert "pvlight sample" in because
    assert because in str(pv_map)
    assert pv_map.zones.kwp_low.isna().all()
    assert (pv_map.zones.no_interval_because == because).all()


def test_another_tile_size_or_coarser_imagery_has_no_interval(calibrated, town, tmp_path):
    with rasterio.open(town[0]) as file:
        coarse = save_raster(tmp_path / "a.tif", file.read()[:, ::2, ::2], UTM * Affine.scale(2))
    assert pvlight.vectorize(town[0], calibrated(12)).summary["interval_method"] == "calibration"
    for image, options, reason in ((town[0], {"tile_size": 128}, "not 128 px"), (coarse, {}, "0.2 m per")):
        summary = pvlight.vectorize(image, calibrated(12), **options).summary
        assert summary["kwp_interval"] is None
        assert reason in summary["no_interval_because"]


@pytest.mark.parametrize(("is_biased", "headline"), [(True, "kwp_expected"), (False, "kwp")])
def test_the_expected_capacity_leads_only_if_the_outlines_are_clearly_off(tmp_path, is_biased, headline):
    rng = np.random.default_rng(0)
    streets = [street(rng) for _ in range(16)]
    for (photo, mask), too_large_or_small in zip(streets, [np.logical_or, np.logical_and] * 8, strict=True):
        mask[:] = too_large_or_small(photo[0] < 200, np.roll(photo[0] < 200, 2))
        mask[: 16 if is_biased else 0] = 0
    save_streets(tmp_path / "own", "val", streets)
    model = pvlight.calibrate(tmp_path / "own", fake_model(), tta="none").model
    town = save_raster(tmp_path / "a.tif", np.concatenate([photo for photo, _ in streets], axis=1))
    summary = pvlight.vectorize(town, model).summary
    assert summary["no_interval_because"] is None
    assert summary["headline"] == headline


def test_the_verdict_opens_with_the_capacitys_error_and_warns_of_useless_existence_probabilities(
    calibrated, tmp_path
):
    rng = np.random.default_rng(0)
    streets = [street(rng) for _ in range(12)]
    for photo, mask in streets:
        mask[:] = (photo[0] > 40) & (photo[0] < 200)  # Here the darkest patches are the false ones.
    save_streets(tmp_path, "test", streets)
    audit = pvlight.evaluate(tmp_path, calibrated(16, threshold=0.2), threshold=0.2)
    error = audit.summary["arrays"]["kwp_error"]
    assert next(verdict(audit.summary)).startswith(
        f"The capacity of the outlines (kwp) is {error:.1%} higher"
    )
    assert any("worse than a constant" in one for one in audit.summary["warnings"])


def test_the_expected_capacity_and_its_interval_use_the_arrays_own_tilts(calibrated, town, tmp_path):
    photo, mask = town
    # One steep roof lies under the whole town.
    dsm = save_raster(tmp_path / "dsm.tif", np.indices(mask.shape, "float32")[1] * 0.1, UTM)
    own, assumed = (
        pvlight.vectorize(photo, calibrated(16), **options).summary
        for options in ({"dsm": dsm}, {"tilt_deg": 45})
    )
    assert own["assumed_tilt_share"] == 0
    for name in ("kwp", "kwp_expected", "kwp_interval"):
        assert own[name] == pytest.approx(assumed[name], rel=0.002)
