import hashlib

import numpy as np
import pytest
import rasterio
import shapely
import torch
from scipy.special import expit, logit

from tests.helpers import (
    UTM,
    box_mask,
    photo_of,
    read_arrays,
    read_json,
    save_picture,
    save_raster,
    save_stub_checkpoint,
)

BOX = shapely.box(680_002, 5_399_993, 680_010, 5_399_997)


@pytest.fixture
def vectorize(pvlight, darkness, tmp_path):
    """Maps an image, by default of BOX, with the `Darkness` network. Returns the summary and the output."""

    def run(*flags, image=None):
        image = image or save_raster(tmp_path / "a.tif", photo_of(box_mask()))
        printed = pvlight("vectorize", image, tmp_path, "--checkpoint", darkness, *flags)
        return read_json(tmp_path / "summary.json"), printed

    return run


def test_an_array_across_tiles_is_one_measured_polygon(vectorize, darkness, tmp_path):
    summary, printed = vectorize("--calibrate", "--tta", "d4", "--gsd", "0.10")
    (polygon,), (fields,) = read_arrays(tmp_path)
    assert polygon.hausdorff_distance(BOX) < 1e-3
    # Grid north lies 1.84° east of true north here, and 32 m² are 16.4 modules.
    expected = {"id": 1, "area_m2": 32, "length_m": 8, "width_m": 4, "orientation_deg": 91.84, "modules": 16}
    assert fields.pop("existence_probability") is None
    assert fields == pytest.approx(expected | {"kwp": 6.4, "mean_probability": expit(2 / 0.5)}, rel=1e-4)
    fixed = {
        "format": 1,
        "arrays": 1,
        "modules": 16,
        "kwp": 6.4,
        "crs": "EPSG:25832",
        "placed": True,
        "tta": "d4",
    }
    assert (
        summary.items() >= (fixed | {"method": "temperature", "temperature": 0.5, "threshold": 0.5}).items()
    )
    assert summary["checkpoint_sha256"] == hashlib.sha256(darkness.read_bytes()).hexdigest()
    assert summary["assumptions"]["tilt_deg"] == 0
    assert "warning" not in printed


@pytest.mark.parametrize(
    ("flags", "cut_logit"),
    [
        ([], 0),
        (["--threshold", "high-precision"], 0.5 * logit(0.9)),
        (["--threshold", "0.2"], 0.5 * logit(0.2)),
        (["--threshold", "0.2", "--no-calibrate"], logit(0.2)),
        (["--method", "platt"], logit(0.25) + 1),
    ],
)
def test_the_outline_lies_where_the_calibrated_probability_meets_the_threshold(
    vectorize, tmp_path, flags, cut_logit
):
    ramp = np.broadcast_to(np.arange(256, dtype=np.uint8), (3, 50, 256))
    vectorize(*flags, image=save_raster(tmp_path / "ramp.tif", ramp))
    grey = 127.5 - 36.25 * cut_logit
    assert read_arrays(tmp_path)[0][0].bounds[2] == pytest.approx(680_000 + (grey + 0.5) * 0.1, abs=0.002)


@pytest.mark.parametrize("model_gsd", [0.07, 0.137, 0.2])
def test_another_resolution_is_resampled_and_said(vectorize, darkness, tmp_path, model_gsd):
    save_stub_checkpoint(darkness, gsd=model_gsd)
    summary, printed = vectorize("--probabilities")
    assert read_arrays(tmp_path)[0][0].hausdorff_distance(BOX) < 0.3 * max(0.1, model_gsd)
    assert summary["gsd"] == pytest.approx(0.1, rel=1e-4)
    assert f"Resampling from 0.1 m per pixel to the model's {model_gsd} m" in printed
    with rasterio.open(tmp_path / "probabilities.tif") as raster:
        assert raster.res == pytest.approx((model_gsd, model_gsd), rel=0.01)


def test_a_checkpoint_without_a_gsd_never_resamples_and_says_so(vectorize, darkness):
    save_stub_checkpoint(darkness, gsd=None)
    assert "not resampled" in vectorize()[1]


def test_the_void_holds_no_array_and_one_that_it_cuts_is_kept(vectorize, tmp_path):
    valid = np.broadcast_to(np.arange(160) >= 60, (120, 160))
    vectorize(image=save_raster(tmp_path / "void.tif", photo_of(box_mask()) * valid, nodata=0))
    (polygon,), _ = read_arrays(tmp_path)
    assert polygon.hausdorff_distance(shapely.box(680_006, 5_399_993, 680_010, 5_399_997)) < 0.01


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_picture_smaller_than_a_tile_works(vectorize, tmp_path, suffix):
    photo = photo_of(box_mask((30, 40), (5, 25), (10, 30))).transpose(1, 2, 0)
    summary, _ = vectorize("--gsd", 0.1, image=save_picture(tmp_path / f"small.{suffix}", photo))
    assert summary["area_m2"] == pytest.approx(4, rel=0.01)


def test_bands_and_value_range_settle_a_deep_image(vectorize, tmp_path):
    photo = photo_of(box_mask()).astype(np.uint16) * 16
    image = save_raster(tmp_path / "deep.tif", np.concatenate([0 * photo[:2], photo]))
    assert vectorize("--bands", "3,4,5", "--value-range", "0,4080", image=image)[0]["modules"] == 16


def test_without_a_record_it_warns_unless_told_to_insist_or_go_without(
    vectorize, refused, darkness, tmp_path
):
    save_stub_checkpoint(darkness, modes=[])
    summary, printed = vectorize()
    assert (summary["method"], summary["temperature"], summary["threshold"]) == ("raw", 1, 0.5)
    assert "raw probabilities" in printed
    assert "warning" not in vectorize("--no-calibrate")[1]
    command = ["vectorize", tmp_path / "a.tif", tmp_path, "--checkpoint", darkness]
    assert "never validated" in refused(*command, "--calibrate")
    assert "needs a calibration record" in refused(*command, "--threshold", "balanced")
    assert "needs a calibration record" in refused(*command, "--method", "platt")


def test_a_mode_without_a_record_takes_that_of_none_and_says_so(vectorize):
    summary, printed = vectorize("--tta", "rot4", "--calibrate")
    assert (summary["tta"], summary["record_tta"]) == ("rot4", "none")
    assert "no record for TTA rot4" in printed


def test_the_mode_last_calibrated_is_the_default(vectorize, darkness):
    checkpoint = torch.load(save_stub_checkpoint(darkness, modes=["none", "flips"]))
    checkpoint["pvlight_calibration"]["tta"] = "flips"
    torch.save(checkpoint, darkness)
    assert vectorize()[0]["tta"] == "flips"


def test_another_tile_size_than_the_records_warns(vectorize):
    assert "tiles of 64 px and does not hold for others" in vectorize("--tile-size", 96)[1]


def test_a_synthetic_checkpoint_warns_on_other_imagery(vectorize, darkness):
    save_stub_checkpoint(darkness, synthetic=True)
    assert "trained on synthetic roofs" in vectorize()[1]


def test_an_area_of_a_huge_raster_is_mapped_and_one_over_the_limit_is_refused(
    vectorize, refused, darkness, tmp_path
):
    profile = {
        "count": 3,
        "dtype": "uint8",
        "crs": "EPSG:25832",
        "transform": UTM,
        "tiled": True,
        "sparse_ok": True,
    }
    with rasterio.open(
        tmp_path / "huge.tif", "w", width=50_000, height=50_000, nodata=0, **profile
    ) as raster:
        raster.write(photo_of(box_mask()), window=((0, 120), (0, 160)))
    command = ["vectorize", tmp_path / "huge.tif", tmp_path, "--checkpoint", darkness]
    assert "1,000,000 blocks, the limit" in refused(*command, "--block-size", 16)
    (tmp_path / "aoi.csv").write_text(f'id,WKT\n1,"{BOX.buffer(1).wkt}"\n')
    assert vectorize("--aoi", tmp_path / "aoi.csv", image=tmp_path / "huge.tif")[0]["modules"] == 16


def test_adaptive_refines_only_tiles_that_might_hold_pv_and_gives_the_arrays_of_d4(vectorize, tmp_path):
    image = save_raster(tmp_path / "b.tif", photo_of(box_mask((208, 208), (4, 24), (4, 34))))
    full, arrays = vectorize("--tta", "d4", image=image)[0], read_arrays(tmp_path)
    summary, printed = vectorize("--tta", "adaptive", image=image)
    assert read_arrays(tmp_path) == arrays
    assert (summary["tiles"], summary["refined_share"], summary["record_tta"]) == (16, 1 / 16, "d4")
    assert (full["arrays"], full["refined_share"]) == (1, None)
    assert "no record" not in printed
    # The ground's probability is 0.018, which is not far below this threshold.
    assert vectorize("--tta", "adaptive", "--threshold", 0.03, image=image)[0]["refined_share"] == 1


@pytest.mark.parametrize("job", [["calibrate", "data", "a.ckpt"], ["train", "data"]])
def test_jobs_that_fit_refuse_adaptive_and_name_d4(refused, tmp_path, job):
    assert "--tta d4" in refused(*job, tmp_path, "--tta", "adaptive")


def test_a_dry_run_says_the_area_the_tiles_and_a_time_and_writes_nothing(pvlight, darkness, tmp_path):
    image = save_raster(tmp_path / "a.tif", photo_of(box_mask((208, 400))))
    printed = pvlight("vectorize", image, tmp_path / "out", "--checkpoint", darkness, "--dry-run")
    assert "0.000832 km²" in printed
    assert "32 of 64 px" in printed
    assert "about 0:00:" in printed
    assert not (tmp_path / "out").exists()
