import csv
import errno
import json
import subprocess
import sys

import ezdxf
import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image
from pyproj import Transformer
from rasterio import Affine

from tests.helpers import UTM, box_mask, read_arrays, read_json, save_picture, save_raster

EVERYTHING = ["--format", "geojson,gpkg", "--format", "dxf,csv", "--probabilities"]
SKYLIGHT = (
    box_mask() - box_mask(rows=(40, 55), columns=(50, 60)) + box_mask(rows=(90, 110), columns=(100, 150))
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def from_mask(pvlight, tmp_path, out):
    def run(values, *flags, **profile):
        pvlight("vectorize", save_raster(tmp_path / "a.tif", values, **profile), out, "--mask", *flags)
        return read_json(out / "summary.json")

    return run


@pytest.mark.parametrize(
    ("values", "profile"),
    [
        (box_mask(), {}),
        (box_mask(), {"nbits": 1}),
        (box_mask(), {"nodata": 0}),
        (box_mask() * 255, {}),
        (np.stack([box_mask() * 255] * 3), {}),
        (box_mask().astype(np.int32), {}),
        (box_mask() + box_mask(rows=(0, 10)) * 255, {"nodata": 255}),
        (box_mask() * np.float32(0.6) + 0.2, {}),
        (np.where(box_mask(), 1.0, np.nan), {}),
        (np.where(box_mask(), 1.0, -9999), {"nodata": -9999}),
    ],
)
def test_masks_and_probabilities_give_the_same_array(from_mask, values, profile):
    summary = from_mask(values, **profile)
    assert (summary["arrays"], summary["area_m2"]) == (1, pytest.approx(32, abs=0.002))
    assert (summary["threshold"], summary["checkpoint_sha256"]) == (0.5, None)


def test_probabilities_are_cut_at_the_threshold(from_mask):
    assert [from_mask(box_mask() * 0.4, *flags)["arrays"] for flags in ([], ["--threshold", 0.3])] == [0, 1]


@pytest.mark.parametrize(
    ("values", "flags", "message"),
    [
        (box_mask() * 200, [], "integers 0, 200"),
        (box_mask() + box_mask(rows=(0, 10)) * 255, [], "integers 0, 1, 255"),
        (box_mask() * 8.0 - 4, [], "-4 to 4"),
        (np.stack([1.0 - box_mask(), box_mask()]), [], "--bands N"),
        (box_mask(), ["--threshold", "balanced"], "between 0 and 1"),
        (box_mask(), ["--checkpoint", "a.ckpt"], "no network"),
        (box_mask(), ["--format", "kml"], "geojson, gpkg, dxf, csv"),
        (box_mask(), ["--tilt", "90"], "tilt"),
        (box_mask(), ["--module-size", "1722x1134"], "metres"),
        (box_mask(), ["--module-wp", "0.4"], "Wp"),
    ],
)
def test_what_is_unclear_is_refused(refused, tmp_path, out, values, flags, message):
    assert message in refused("vectorize", save_raster(tmp_path / "a.tif", values), out, "--mask", *flags)


def test_mask_loads_neither_torch_nor_dask(tmp_path, out):
    arguments = [
        "vectorize",
        str(save_raster(tmp_path / "a.tif", box_mask())),
        str(out),
        "--mask",
        *EVERYTHING,
    ]
    loaded = "{'torch', 'dask'} & set(sys.modules)"
    script = f"import sys; from pvlight.cli import main; main({arguments}); sys.exit(len({loaded}))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
    assert read_json(out / "summary.json")["arrays"] == 1


def test_module_size_power_tilt_and_minimum_area_are_options(from_mask):
    summary = from_mask(SKYLIGHT, "--module-size", "2x1", "--module-wp", 450, "--tilt", 60, "--min-area", 11)
    assert (summary["arrays"], summary["area_m2"]) == (1, pytest.approx(30.5, abs=0.002))
    assert summary["modules"] in (30, 31)  # 61 m² of surface
    assert summary["kwp"] == pytest.approx(summary["modules"] * 0.45)
    assert list(summary["assumptions"].values()) == [2, 1, 450, 60, 11]


def test_arrays_under_one_square_metre_are_dropped_by_default(from_mask):
    assert (
        from_mask(box_mask(rows=(5, 14), columns=(5, 15)) + box_mask(rows=(30, 41), columns=(5, 15)))[
            "arrays"
        ]
        == 1
    )


def test_every_format_holds_the_same_arrays_in_the_right_crs(from_mask, out):
    from_mask(SKYLIGHT, *EVERYTHING, crs="EPSG:25833")
    polygons, fields = read_arrays(out)
    assert [(one["id"], len(polygon.interiors)) for one, polygon in zip(fields, polygons, strict=True)] == [
        (1, 1),
        (2, 0),
    ]
    assert [one.pop("existence_probability") for one in fields] == [None, None]
    for name in ("arrays.geojson", "arrays.gpkg"):
        meta, _, wkb, values = pyogrio.raw.read(out / name, columns=list(fields[0]))
        assert len(pyogrio.raw.read(out / name, where="existence_probability IS NULL")[2]) == 2
        assert meta["crs"] == "EPSG:25833"
        assert shapely.equals_exact(shapely.from_wkb(wkb), polygons).all()
        assert [dict(zip(meta["fields"], row, strict=True)) for row in zip(*values, strict=True)] == fields
    with (out / "arrays.csv").open(newline="") as file:
        for row, polygon, expected in zip(csv.DictReader(file), polygons, fields, strict=True):
            assert {key: float(row[key]) for key in expected} == expected
            assert row["existence_probability"] == ""
            assert shapely.from_wkt(row["WKT"]).equals(polygon)
            assert shapely.contains_xy(polygon, float(row["x"]), float(row["y"]))


@pytest.mark.parametrize(
    ("crs", "expected"),
    [("25832", "EPSG:25832"), ("4326", "EPSG:32632"), ("3857", "EPSG:32632"), ("6933", "EPSG:32632")],
)
def test_the_drawing_is_closed_polylines_in_metres_on_three_layers(from_mask, out, crs, expected):
    assert from_mask(SKYLIGHT, "--format", "dxf", "--crs", crs)["dxf_crs"] == expected
    drawing = ezdxf.readfile(out / "arrays.dxf")
    lines = drawing.modelspace().query("LWPOLYLINE")
    areas = [
        (line.dxf.layer, round(shapely.Polygon(line.get_points("xy")).area, 2))
        for line in lines
        if line.closed
    ]
    assert areas == [("PV_OUTLINES", 32), ("PV_HOLES", 1.5), ("PV_OUTLINES", 10)]
    assert [text.dxf.text for text in drawing.query('TEXT[layer=="PV_LABELS"]')][1] == "2: 5 modules, 2 kWp"
    assert drawing.units == ezdxf.units.M
    assert not drawing.audit().has_errors


def test_probabilities_are_a_cog_on_the_rasters_grid(from_mask, out):
    values = np.pad(box_mask(), (0, 600)).astype(np.float32) * 0.75
    values[-1] = np.nan
    from_mask(values, "--probabilities")
    with rasterio.open(out / "probabilities.tif") as raster:
        assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (raster.crs, raster.transform, raster.overviews(1)) == ("EPSG:25832", UTM, [2])
        assert np.array_equal(raster.read(1), values, equal_nan=True)


def test_no_pv_gives_valid_empty_files_and_a_summary_of_zeros(from_mask, out):
    summary = from_mask(0 * box_mask(), *EVERYTHING)
    assert [summary[key] for key in ("arrays", "area_m2", "modules", "kwp")] == [0, 0, 0, 0]
    assert [pyogrio.read_info(out / f"arrays.{kind}")["features"] for kind in ("geojson", "gpkg")] == [0, 0]
    assert not ezdxf.readfile(out / "arrays.dxf").audit().has_errors


def test_a_second_run_writes_the_same_bytes_and_names_what_it_leaves_behind(
    from_mask, pvlight, tmp_path, out
):
    from_mask(SKYLIGHT, "--format", "geojson,csv")
    first = (out / "arrays.geojson").read_bytes()
    assert "also holds arrays.csv" in pvlight("vectorize", tmp_path / "a.tif", out, "--mask")
    assert (out / "arrays.geojson").read_bytes() == first


@pytest.mark.parametrize("south_up", [False, True])
def test_the_overlay_has_north_up_and_its_outline_on_the_array(from_mask, out, south_up):
    mask = box_mask(rows=(10, 40), columns=(10, 60))
    flipped = {"transform": UTM * Affine.translation(0, 120) * Affine.scale(1, -1)} if south_up else {}
    from_mask(mask[::-1] if south_up else mask, **flipped)
    picture = np.asarray(Image.open(out / "overlay.png").convert("RGB")).astype(int)
    scale = picture.shape[1] / 160
    picture = picture[-round(120 * scale) :]
    for is_array in (picture[..., 0] - picture[..., 2] > 100, picture[..., 2] - picture[..., 0] > 100):
        rows, columns = np.nonzero(is_array)
        assert np.array([rows.min(), rows.max(), columns.min(), columns.max()]) / scale == pytest.approx(
            [10, 40, 10, 60], abs=0.5
        )


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_leaves_the_earlier_results_whole(from_mask, out, monkeypatch, fault):
    def fail(self, path, **options):
        path.write_bytes(b"half")
        raise fault

    from_mask(box_mask())
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    monkeypatch.setattr(Image.Image, "save", fail)
    with pytest.raises(SystemExit) as stop:
        from_mask(SKYLIGHT, *EVERYTHING)
    assert stop.value.code == 130 or "No space left" in stop.value.code
    assert {path.name: path.read_bytes() for path in out.glob("[!.]*")} == before


def test_results_never_replace_the_input(refused, out):
    assert "replace the input" in refused(
        "vectorize", save_picture(out / "overlay.png", box_mask()), out, "--mask"
    )


AREA = shapely.Polygon(
    [(680_000, 5_399_992), (680_006, 5_399_992), (680_006, 5_400_090), (679_000, 5_400_000)]
)


@pytest.mark.parametrize(
    ("name", "crs"), [("a.geojson", 4326), ("a.gpkg", 3857), ("a.shp", 25833), ("a.fgb", 25832)]
)
def test_an_area_of_interest_in_any_crs_cuts_the_arrays_at_its_edge(from_mask, tmp_path, out, name, crs):
    area = shapely.transform(
        AREA, Transformer.from_crs(25832, crs, always_xy=True).transform, interleaved=False
    )
    pyogrio.raw.write(
        tmp_path / name, shapely.to_wkb([area]), [], [], geometry_type="Polygon", crs=f"EPSG:{crs}"
    )
    from_mask(box_mask() + box_mask(rows=(90, 110), columns=(100, 150)), "--aoi", tmp_path / name)
    (polygon,), (fields,) = read_arrays(out)
    assert polygon.hausdorff_distance(shapely.box(680_002, 5_399_993, 680_006, 5_399_997)) < 0.002
    assert fields["modules"] == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (shapely.to_geojson(AREA), "longitude and latitude"),
        (shapely.to_geojson(shapely.box(0, 0, 1, 1)), "outside the image"),
        (shapely.to_geojson(shapely.Point(11, 48)), "no polygon"),
        (json.dumps({"type": "FeatureCollection", "features": []}), "no polygon"),
        ("{", "no vector file"),
    ],
)
def test_an_unusable_area_of_interest_is_named(refused, tmp_path, out, text, message):
    (tmp_path / "a.geojson").write_text(text)
    image = save_raster(tmp_path / "a.tif", box_mask())
    assert message in refused("vectorize", image, out, "--mask", "--aoi", tmp_path / "a.geojson")


def test_its_own_probabilities_name_the_threshold_that_they_were_cut_at(pvlight, from_mask, tmp_path, out):
    assert from_mask(box_mask() * np.float32(0.4), "--threshold", 0.3, "--probabilities")["arrays"] == 1
    assert "give --threshold 0.3." in pvlight("vectorize", out / "probabilities.tif", tmp_path, "--mask")


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_mask_that_declares_pv_as_nodata_warns(pvlight, tmp_path, out, dtype):
    image = save_raster(tmp_path / "a.tif", box_mask().astype(dtype), nodata=1)
    assert "declares 1 as nodata" in pvlight("vectorize", image, out, "--mask")
