"""Arrays and capacities, from ``calibrate`` through to the map."""

import csv
import json

import numpy as np
import pytest
import shapely
from PIL import Image

from pvlight.checkpoints.card import ModelCard
from pvlight.checkpoints.io import read_checkpoint
from pvlight.geo.exports import write_geojson
from pvlight.geo.georeference import parse_crs
from tests.helpers import Darkness, read_arrays, read_json, reference_errors, save_picture, save_raster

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


@pytest.fixture
def calibrate(pvlight, darkness, tmp_path, monkeypatch):
    """Calibrates `Darkness` on some streets, and returns the flags that use the result."""
    card = ModelCard.of(read_checkpoint(darkness))
    monkeypatch.setattr("pvlight.jobs.calibrate.adopt", lambda *_: (Darkness(), card.architecture, card))

    def on(groups, *flags):
        rng = np.random.default_rng(0)
        save_streets(tmp_path / "data", "val", [street(rng) for _ in range(groups)])
        pvlight("calibrate", tmp_path / "data", darkness, tmp_path / "fit", "--tta", "none", *flags)
        return ["--checkpoint", tmp_path / "fit/calibrated.ckpt"]

    return on


@pytest.fixture
def town(tmp_path):
    """Twelve streets, as the test split and as one orthophoto, and their mask."""
    rng = np.random.default_rng(1)
    streets = [street(rng) for _ in range(12)]
    save_streets(tmp_path / "data", "test", streets)
    photo, mask = (np.concatenate(parts, axis=-2) for parts in zip(*streets, strict=True))
    return save_raster(tmp_path / "town.tif", photo), mask


def test_evaluate_scores_the_very_arrays_that_vectorize_writes(pvlight, calibrate, town, tmp_path):
    flags, (photo, mask) = calibrate(16, "--threshold", 0.2), town
    printed = pvlight("evaluate", tmp_path / "data", flags[1], tmp_path / "test", "--threshold", 0.2)
    pvlight("vectorize", photo, tmp_path, *flags, "--threshold", 0.2)
    arrays, summary = (
        read_json(tmp_path / "test/evaluation.json")["arrays"],
        read_json(tmp_path / "summary.json"),
    )
    outlines, fields = read_arrays(tmp_path)
    x, y = shapely.get_coordinates(shapely.centroid(outlines)).T
    is_real = mask[((5_400_000 - y) * 10).astype(int), ((x - 680_000) * 10).astype(int)]
    chances = np.array([one["existence_probability"] for one in fields])
    labelled, truth = mask[8::64, 4::48].sum(), mask.sum() / 100 * KWP_PER_M2

    assert (arrays["found"], arrays["labelled"]) == (len(outlines), labelled)
    assert arrays["precision"] == pytest.approx(is_real.mean())
    assert arrays["recall"] == pytest.approx(is_real.sum() / labelled)
    assert arrays["brier"] == pytest.approx(np.mean((chances - is_real) ** 2), abs=1e-3)
    assert arrays["ece"] == pytest.approx(reference_errors(chances, is_real, 5)[0], abs=1e-3)
    assert arrays["brier"] < arrays["brier_base_rate"] == pytest.approx(is_real.var())
    assert arrays["by_size"][0]["found"] == sum(one["area_m2"] < 10 for one in fields) < len(fields)
    assert arrays["kwp_expected_error"] == pytest.approx(summary["kwp_expected"] / truth - 1, abs=2e-3)
    assert arrays["sets_of_ten"]["sets"] == 66  # 12 choose 10
    assert summary["kwp_interval"][0] < truth < summary["kwp_interval"][1]
    assert abs(summary["kwp_expected"] - truth) < abs(summary["kwp"] - truth)
    assert summary["warnings"] == []
    for text in (printed, (tmp_path / "test/report.html").read_text(), summary["note"]):
        assert "ilt and module power" in text


def test_an_array_is_real_only_if_over_half_of_it_is_labelled(pvlight, darkness, tmp_path):
    photo, mask = np.full((3, 64, 192), 200, np.uint8), np.zeros((64, 192), np.uint8)
    for left, labelled in ((4, 22), (52, 18), (100, 0)):
        photo[:, 8:28, left : left + 40], mask[8:28, left : left + labelled] = 55, 1
    photo[:, 8:28, 148:188], mask[:, 144:] = 55, 255  # Nobody looked here.
    mask[40:60, 4:24] = 1
    save_streets(tmp_path / "data", "test", [(photo, mask)])
    pvlight("evaluate", tmp_path / "data", darkness, tmp_path)
    arrays = read_json(tmp_path / "evaluation.json")["arrays"]
    assert [arrays[key] for key in ("found", "labelled", "precision", "recall")] == [3, 3, 1 / 3, 2 / 3]
    assert (arrays["ece"], arrays["interval_coverage"]) == (None, None)


def test_filters_drop_arrays_and_leave_the_expectation_which_follows_the_assumptions(
    pvlight, calibrate, town, tmp_path
):
    command = ["vectorize", town[0], tmp_path, *calibrate(12, "--threshold", 0.2), "--threshold", 0.2]

    def mapped(*flags):
        pvlight(*command, *flags)
        chances = [one["existence_probability"] for one in read_arrays(tmp_path)[1]]
        return chances, read_json(tmp_path / "summary.json")

    (chances, whole), (kept, filtered) = mapped(), mapped("--min-existence", 0.6)
    assert kept == [one for one in chances if one >= 0.6]
    assert 0 < filtered["arrays"] == len(kept) < whole["arrays"]
    assert filtered["kwp_interval"] == mapped("--min-area", 5)[1]["kwp_interval"] == whole["kwp_interval"]
    assert mapped("--block-size", 128)[0] == chances
    steep = mapped("--tilt", 60, "--module-wp", 500)[1]
    assert steep["kwp_interval"] == pytest.approx(2.5 * np.array(whole["kwp_interval"]), abs=0.02)


def test_zones_add_up_to_the_expectation_and_each_has_an_interval(pvlight, calibrate, town, tmp_path):
    boxes = (0, 0, 384, 256), (0, 256, 384, 768), (0, 9000, 384, 9100)
    zones = ["--zones", save_boxes(tmp_path / "zones.geojson", *boxes), "--zone-field", "name"]
    pvlight("vectorize", town[0], tmp_path, *calibrate(12), *zones)
    with (tmp_path / "zones.csv").open(encoding="utf-8-sig") as file:
        *mapped, far = csv.DictReader(file)
    total = read_json(tmp_path / "summary.json")["kwp_expected"]
    assert sum(float(row["kwp_expected"]) for row in mapped) == pytest.approx(total, abs=0.02)
    for row, mask in zip(mapped, np.split(town[1], [256]), strict=True):
        low, high = json.loads(row["kwp_interval"])
        assert float(row["kwp_low"]) == low < mask.sum() / 100 * KWP_PER_M2 < high == float(row["kwp_high"])
    assert (far["kwp_expected"], far["kwp_interval"]) == ("", "")


def save_boxes(path, *boxes):
    """Each is its left, top, right and bottom in pixels."""
    shapes = shapely.transform(
        shapely.box(*np.transpose(boxes)), lambda xy: xy * (0.1, -0.1) + (680e3, 5400e3)
    )
    write_geojson(path, shapes, {"name": np.arange(len(shapes))}, parse_crs("EPSG:25832", "CRS"))
    return path


def test_the_same_doubtful_arrays_count_for_less_in_a_zone_that_is_otherwise_empty(
    pvlight, calibrate, tmp_path
):
    photo = np.pad(
        np.tile(street(np.random.default_rng(1))[0], (1, 2, 1)), [(0, 0), (0, 1000), (0, 0)], "maximum"
    )
    zones = ["--zones", save_boxes(tmp_path / "zones.geojson", (0, 0, 384, 64), (0, 64, 384, 1128))]
    pvlight(
        "vectorize",
        save_raster(tmp_path / "a.tif", photo),
        tmp_path,
        *calibrate(12),
        *zones,
        "--zone-field",
        "name",
    )
    with (tmp_path / "zones.csv").open(encoding="utf-8-sig") as file:
        town, country = csv.DictReader(file)
    assert town["kwp"] == country["kwp"]
    assert float(country["kwp_expected"]) < 0.8 * float(town["kwp_expected"])


def test_the_margin_around_an_area_of_interest_does_not_count_as_searched(pvlight, calibrate, tmp_path):
    photo, flags, totals = street(np.random.default_rng(1))[0][:, :52], calibrate(12), []
    aoi = ["--aoi", save_boxes(tmp_path / "aoi.geojson", (0, 0, 384, 52))]
    for pixels, more in ((photo, []), (np.pad(photo, [(0, 0), (0, 99), (0, 99)], "maximum"), aoi)):
        pvlight("vectorize", save_raster(tmp_path / "a.tif", pixels), tmp_path, *flags, *more)
        totals.append(read_json(tmp_path / "summary.json")["kwp_expected"])
    assert totals[0] == totals[1]


@pytest.mark.parametrize(
    ("groups", "flags", "has_chances", "reason"),
    [
        (9, [], True, "9 group(s)"),
        (2, [], False, "it takes 20"),
        (12, ["--no-calibrate"], False, "no calibration"),
        (12, ["--tta", "flips"], False, "calibrate --tta flips"),
        (12, ["--threshold", 0.999], False, "--threshold 0.999"),
    ],
)
def test_what_cannot_be_known_is_null_with_its_reason(
    pvlight, refused, calibrate, town, tmp_path, groups, flags, has_chances, reason
):
    command = ["vectorize", town[0], tmp_path, *calibrate(groups), *flags]
    assert reason in pvlight(*command)
    summary = read_json(tmp_path / "summary.json")
    assert summary["kwp_interval"] is None
    assert reason in summary["no_interval_because"]
    assert (summary["kwp_expected"] is not None) == (summary["no_existence_because"] is None) == has_chances
    assert all((one["existence_probability"] is not None) == has_chances for one in read_arrays(tmp_path)[1])
    if not has_chances:
        assert reason in refused(*command, "--min-existence", 0.5)


def test_every_operating_point_and_method_has_its_fit(pvlight, calibrate, town, tmp_path):
    flags = calibrate(16)
    for other in (["--threshold", "high-recall"], ["--method", "platt", "--threshold", "high-precision"]):
        pvlight("vectorize", town[0], tmp_path, *flags, *other)
        low, high = read_json(tmp_path / "summary.json")["kwp_interval"]
        assert low < town[1].sum() / 100 * KWP_PER_M2 < high


def test_a_method_has_the_same_expectation_whichever_was_calibrated(pvlight, calibrate, town, tmp_path):
    totals = []
    for method in ("temperature", "isotonic"):
        flags = calibrate(16, "--method", method)
        pvlight("vectorize", town[0], tmp_path, *flags, "--method", "temperature")
        totals.append(read_json(tmp_path / "summary.json")["kwp_expected"])
    assert totals[0] == pytest.approx(totals[1], rel=0.003)


def test_imagery_with_far_less_pv_than_the_calibration_warns(pvlight, calibrate, tmp_path):
    photo = np.pad(street(np.random.default_rng(1))[0], [(0, 0), (0, 400), (0, 0)], constant_values=200)
    printed = pvlight("vectorize", save_raster(tmp_path / "a.tif", photo), tmp_path, *calibrate(12))
    (warning,) = read_json(tmp_path / "summary.json")["warnings"]
    assert "density" in warning
    assert warning in printed


def test_an_array_larger_than_any_in_the_calibration_warns(pvlight, calibrate, tmp_path):
    photo = np.tile(street(np.random.default_rng(1))[0], (1, 6, 1))
    photo[:, 4:60, 4:140] = 25
    pvlight("vectorize", save_raster(tmp_path / "a.tif", photo), tmp_path, *calibrate(12))
    (warning,) = read_json(tmp_path / "summary.json")["warnings"]
    assert "1 array(s) larger than any" in warning


@pytest.mark.parametrize("is_alike", [True, False])
def test_evaluate_warns_of_an_interval_that_seldom_holds(pvlight, calibrate, tmp_path, is_alike):
    checkpoint, rng = calibrate(30)[1], np.random.default_rng(0)
    streets = [street(rng) for _ in range(30)]
    for _, mask in [] if is_alike else streets:
        mask[52:] = 1
    save_streets(tmp_path / "data", "test", streets)
    pvlight("evaluate", tmp_path / "data", checkpoint, tmp_path)
    warnings = read_json(tmp_path / "evaluation.json")["warnings"]
    assert any("too narrow" in one for one in warnings) != is_alike


def test_an_empty_zone_has_room_for_no_more_than_would_cover_it(pvlight, calibrate, town, tmp_path):
    zones = ["--zones", save_boxes(tmp_path / "zones.geojson", (0, 0, 4, 5)), "--zone-field", "name"]
    pvlight("vectorize", town[0], tmp_path, *calibrate(12), *zones)
    with (tmp_path / "zones.csv").open(encoding="utf-8-sig") as file:
        assert float(next(csv.DictReader(file))["kwp_high"]) == pytest.approx(0.2 * KWP_PER_M2, abs=0.005)


def test_the_overlay_shades_doubtful_arrays_apart_from_sure_ones(pvlight, calibrate, town, tmp_path):
    command = ["vectorize", town[0], tmp_path, *calibrate(16, "--threshold", 0.2), "--threshold", 0.2]

    def doubtful_pixels(least):
        pvlight(*command, "--min-existence", least)
        red, green, blue = np.asarray(Image.open(tmp_path / "overlay.png"), int)[:-80].transpose(2, 0, 1)
        return ((red > green + 20) & (blue > green + 10)).sum()

    assert doubtful_pixels(0.01) > 1000
    assert doubtful_pixels(0.7) == 0
