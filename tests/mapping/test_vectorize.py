"""Mapping an orthophoto with a model."""

import gc
import hashlib
import tempfile

import numpy as np
import pytest
import rasterio
import shapely
import torch
from scipy.special import expit, logit

from pvlight import InputError, NotCalibratedError, PvlightWarning, vectorize
from tests.helpers import (
    FLAT_400,
    RELEASED,
    UTM,
    box_mask,
    fake_model,
    photo_of,
    read_arrays,
    read_json,
    save_picture,
    save_raster,
)

AREA_M2 = pytest.approx(32, abs=0.01)
BOX = shapely.box(680_002, 5_399_993, 680_010, 5_399_997)
without_warnings = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.fixture
def image(tmp_path):
    """An orthophoto of BOX."""
    return save_raster(tmp_path / "a.tif", photo_of(box_mask()))


@without_warnings
def test_an_array_across_tiles_is_one_measured_polygon(image, tmp_path):
    pv_map = vectorize(image, fake_model(), calibrate=True, tta="d4", gsd=0.1, out=tmp_path, **FLAT_400)
    (polygon,), (fields,) = read_arrays(tmp_path)
    assert polygon.hausdorff_distance(BOX) < 1e-3
    # Grid north lies 1.84° east of true north here, and 32 m² are 16.4 modules.
    expected = {"id": 1, "area_m2": 32, "length_m": 8, "width_m": 4, "orientation_deg": 91.84, "modules": 16}
    assert fields.pop("existence_probability") is None
    assert fields == pytest.approx(expected | {"kwp": 6.4, "mean_probability": expit(2 / 0.5)}, rel=1e-4)
    totals = {"format": 1, "arrays": 1, "modules": 16, "kwp": 6.4, "crs": "EPSG:25832", "placed": True}
    calibration = {"tta": "d4", "method": "temperature", "temperature": 0.5, "threshold": 0.5}
    assert pv_map.summary == read_json(tmp_path / "summary.json")
    assert pv_map.summary.items() >= (totals | calibration).items()
    assert (pv_map.summary["assumptions"]["tilt_deg"], pv_map.summary["builtin_model"]) == (0, None)


def test_the_summary_holds_the_hash_of_the_checkpoint_or_of_the_file_that_the_model_saves(image, tmp_path):
    in_memory, checkpoint = fake_model(), RELEASED / "run/best.ckpt"
    in_memory.save(tmp_path / "saved.ckpt")
    for model, file in ((checkpoint, checkpoint), (in_memory, tmp_path / "saved.ckpt")):
        summary = vectorize(image, model).summary
        assert summary["checkpoint_sha256"] == hashlib.sha256(file.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("options", "cut_logit"),
    [
        ({}, 0),
        ({"threshold": "high-precision"}, 0.5 * logit(0.9)),
        ({"threshold": 0.2}, 0.5 * logit(0.2)),
        ({"threshold": 0.2, "calibrate": False}, logit(0.2)),
        ({"method": "platt"}, logit(0.25) + 1),
    ],
)
def test_the_outline_lies_where_the_calibrated_probability_meets_the_threshold(tmp_path, options, cut_logit):
    ramp = save_raster(tmp_path / "ramp.tif", np.broadcast_to(np.arange(256, dtype=np.uint8), (3, 50, 256)))
    (polygon,) = vectorize(ramp, fake_model(), **options).arrays.geometry
    grey = 127.5 - 36.25 * cut_logit
    assert polygon.bounds[2] == pytest.approx(680_000 + (grey + 0.5) * 0.1, abs=0.002)


@pytest.mark.parametrize("model_gsd", [0.07, 0.137, 0.2])
def test_another_resolution_is_resampled_and_said(image, notes, model_gsd):
    pv_map = vectorize(image, fake_model(gsd=model_gsd), probabilities=True)
    assert pv_map.arrays.geometry[0].hausdorff_distance(BOX) < 0.3 * max(0.1, model_gsd)
    assert pv_map.summary["gsd"] == pytest.approx(0.1, rel=1e-4)
    assert f"Resampling from 0.1 m per pixel to the model's {model_gsd} m" in notes.text
    with rasterio.open(pv_map.probabilities) as raster:
        assert raster.res == pytest.approx((model_gsd, model_gsd), rel=0.01)


def test_a_model_without_a_gsd_never_resamples_and_says_so(image, notes):
    vectorize(image, fake_model(gsd=None))
    assert "not resampled" in notes.text


def test_the_void_holds_no_array_and_one_that_it_cuts_is_kept(tmp_path):
    valid = np.broadcast_to(np.arange(160) >= 60, (120, 160))
    image = save_raster(tmp_path / "void.tif", photo_of(box_mask()) * valid, nodata=0)
    (polygon,) = vectorize(image, fake_model()).arrays.geometry
    assert polygon.hausdorff_distance(shapely.box(680_006, 5_399_993, 680_010, 5_399_997)) < 0.01


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_picture_smaller_than_a_tile_works(tmp_path, suffix):
    photo = photo_of(box_mask((30, 40), (5, 25), (10, 30))).transpose(1, 2, 0)
    summary = vectorize(save_picture(tmp_path / f"small.{suffix}", photo), fake_model(), gsd=0.1).summary
    assert summary["area_m2"] == pytest.approx(4, rel=0.01)


def test_bands_and_value_range_settle_a_deep_image(tmp_path):
    photo = photo_of(box_mask()).astype(np.uint16) * 16
    image = save_raster(tmp_path / "deep.tif", np.concatenate([0 * photo[:2], photo]))
    assert (
        vectorize(image, fake_model(), bands=(3, 4, 5), value_range=(0, 4080)).summary["area_m2"] == AREA_M2
    )


@without_warnings
def test_without_a_record_it_warns_unless_told_to_insist_or_go_without(image):
    model = fake_model(modes=[])
    with pytest.warns(PvlightWarning, match="probabilities are raw"):
        summary = vectorize(image, model).summary
    assert (summary["method"], summary["temperature"], summary["threshold"]) == ("raw", 1, 0.5)
    assert vectorize(image, model, calibrate=False).summary["warnings"] == []
    with pytest.raises(NotCalibratedError, match="never validated"):
        vectorize(image, model, calibrate=True)
    for options in ({"threshold": "balanced"}, {"method": "platt"}):
        with pytest.raises(InputError, match="needs a calibration record"):
            vectorize(image, model, **options)


def test_a_mode_without_a_record_takes_that_of_none_and_says_so(image):
    with pytest.warns(PvlightWarning, match="no record for TTA rot4"):
        summary = vectorize(image, fake_model(), tta="rot4", calibrate=True).summary
    assert (summary["tta"], summary["record_tta"]) == ("rot4", "none")


def test_the_mode_last_calibrated_is_the_default(image, tmp_path):
    checkpoint = torch.load(RELEASED / "run/best.ckpt")
    assert checkpoint["pvlight_calibration"]["tta"] == "d4"
    checkpoint["pvlight_calibration"]["tta"] = "none"
    torch.save(checkpoint, tmp_path / "a.ckpt")
    assert vectorize(image, tmp_path / "a.ckpt").summary["tta"] == "none"


def test_another_tile_size_than_the_records_warns(image):
    with pytest.warns(PvlightWarning, match="tiles of 64 px and does not hold for others"):
        vectorize(image, fake_model(), tile_size=96)


def test_a_synthetic_model_warns_on_other_imagery(image):
    with pytest.warns(PvlightWarning, match="trained on synthetic roofs"):
        vectorize(image, fake_model(synthetic=True))


def test_an_area_of_a_huge_raster_is_mapped_and_one_over_the_limit_is_refused(tmp_path):
    image, place = tmp_path / "huge.tif", {"crs": "EPSG:25832", "transform": UTM}
    profile = {"count": 3, "dtype": "uint8", "tiled": True, "sparse_ok": True, "nodata": 0}
    with rasterio.open(image, "w", width=50_000, height=50_000, **place, **profile) as raster:
        raster.write(photo_of(box_mask()), window=((0, 120), (0, 160)))
    with pytest.raises(InputError, match="the limit of 1,000,000 blocks"):
        vectorize(image, fake_model(), block_size=16)
    (tmp_path / "aoi.csv").write_text(f'id,WKT\n1,"{BOX.buffer(1).wkt}"\n')
    assert vectorize(image, fake_model(), aoi=tmp_path / "aoi.csv").summary["area_m2"] == AREA_M2


@pytest.mark.filterwarnings("error:.*no record")
def test_adaptive_refines_only_tiles_that_might_hold_pv_and_gives_the_arrays_of_d4(tmp_path):
    image = save_raster(tmp_path / "b.tif", photo_of(box_mask((208, 208), (4, 24), (4, 34))))
    full, adaptive = (vectorize(image, fake_model(), tta=tta) for tta in ("d4", "adaptive"))
    assert adaptive.arrays.equals(full.arrays)
    assert [adaptive.summary[key] for key in ("tiles", "refined_share", "record_tta")] == [16, 1 / 16, "d4"]
    assert (full.summary["arrays"], full.summary["refined_share"]) == (1, None)
    # The ground's probability is 0.018, which is not far below this threshold.
    assert vectorize(image, fake_model(), tta="adaptive", threshold=0.03).summary["refined_share"] == 1


def test_a_dry_run_says_the_area_the_tiles_and_a_time_and_writes_nothing(tmp_path):
    image = save_raster(tmp_path / "a.tif", photo_of(box_mask((208, 400))))
    text = str(vectorize(image, fake_model(), out=tmp_path / "out", dry_run=True))
    assert "0.000832 km²" in text
    assert "32 of 64 px" in text
    assert "about 0:00:" in text
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("source", [{"model": fake_model()}, {"mask": True}], ids=["model", "mask"])
@pytest.mark.parametrize("value", [30, None])
def test_a_misspelt_keyword_is_refused(image, source, value):
    with pytest.raises(InputError, match="no argument 'tilt'"):
        vectorize(image, **source, tilt=value)


def test_coarser_imagery_than_the_models_warns(image):
    (warning,) = vectorize(image, fake_model(gsd=0.05), tta="none").summary["warnings"]
    assert "0.1 m per pixel" in warning


@pytest.fixture
def files(image, tmp_path, monkeypatch):
    """Lists what is new beside the image, in the working folder and in the temporary one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: [path for path in tmp_path.rglob("*") if path != image]


def test_without_out_nothing_is_printed_or_left_behind_even_after_an_error(image, files, capsys):
    assert len(vectorize(image, fake_model()).arrays) == 1
    assert (files(), capsys.readouterr().out) == ([], "")
    with pytest.raises(InputError, match="values 55, 200"):
        vectorize(image, mask=True, probabilities=True)
    assert files() == []


def test_without_out_the_probabilities_outlast_their_map(image):
    path = vectorize(image, fake_model(), probabilities=True).probabilities
    gc.collect()
    with rasterio.open(path) as raster:
        assert np.array_equal(raster.read(1) > 0.5, box_mask())
