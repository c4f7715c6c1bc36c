"""What a map measures, and the files that it is written to."""

import csv
import errno
from pathlib import Path

import ezdxf
import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio import Affine

from pvlight import InputError, PvlightWarning, vectorize
from tests.helpers import FLAT_400, UTM, box_mask, read_arrays, read_json, save_picture, save_raster

without_pictures = pytest.mark.usefixtures("undrawn")
EVERYTHING = {"formats": ["geojson", "gpkg", "dxf", "csv"], "probabilities": True}
SKYLIGHT = (
    box_mask() - box_mask(rows=(40, 55), columns=(50, 60)) + box_mask(rows=(90, 110), columns=(100, 150))
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def from_mask(tmp_path, out):
    def run(values, profile=None, **options):
        vectorize(
            save_raster(tmp_path / "a.tif", values, **profile or {}), mask=True, out=out, **FLAT_400 | options
        )
        return read_json(out / "summary.json")

    return run


@without_pictures
def test_module_size_power_tilt_and_minimum_area_are_options(from_mask):
    summary = from_mask(SKYLIGHT, module_size_m=(2, 1), module_wp=450, tilt_deg=60, min_area_m2=11)
    assert (summary["arrays"], summary["area_m2"]) == (1, pytest.approx(30.5, abs=0.002))
    assert summary["modules"] in (30, 31)  # 61 m² of surface
    assert summary["kwp"] == pytest.approx(summary["modules"] * 0.45)
    assert list(summary["assumptions"].values()) == [2, 1, 450, 60, 11]


@without_pictures
def test_arrays_under_one_square_metre_are_dropped_by_default(from_mask):
    mask = box_mask(rows=(5, 14), columns=(5, 15)) + box_mask(rows=(30, 41), columns=(5, 15))
    assert from_mask(mask)["arrays"] == 1


@without_pictures
def test_every_format_holds_the_same_arrays_in_the_right_crs(from_mask, out):
    from_mask(SKYLIGHT, {"crs": "EPSG:25833"}, **EVERYTHING)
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
@without_pictures
def test_the_drawing_is_closed_polylines_in_metres_on_three_layers(from_mask, out, crs, expected):
    assert from_mask(SKYLIGHT, formats=["dxf"], crs=crs)["dxf_crs"] == expected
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


@without_pictures
def test_probabilities_are_a_cog_on_the_rasters_grid(from_mask, out):
    values = np.pad(box_mask(), (0, 600)).astype(np.float32) * 0.75
    values[-1] = np.nan
    from_mask(values, probabilities=True)
    with rasterio.open(out / "probabilities.tif") as raster:
        assert raster.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert (raster.crs, raster.transform, raster.overviews(1)) == ("EPSG:25832", UTM, [2])
        assert np.array_equal(raster.read(1), values, equal_nan=True)


def test_no_pv_gives_valid_empty_files_and_a_summary_of_zeros(from_mask, out):
    summary = from_mask(0 * box_mask(), **EVERYTHING)
    assert [summary[key] for key in ("arrays", "area_m2", "modules", "kwp")] == [0, 0, 0, 0]
    assert [pyogrio.read_info(out / f"arrays.{kind}")["features"] for kind in ("geojson", "gpkg")] == [0, 0]
    assert not ezdxf.readfile(out / "arrays.dxf").audit().has_errors


@without_pictures
def test_a_second_run_writes_the_same_bytes_and_names_what_it_leaves_behind(from_mask, out):
    from_mask(SKYLIGHT, formats=["geojson", "csv"])
    first = (out / "arrays.geojson").read_bytes()
    with pytest.warns(PvlightWarning, match=r"arrays\.csv as arrays\.1\.csv"):
        from_mask(SKYLIGHT)
    assert (out / "arrays.geojson").read_bytes() == first


@pytest.mark.parametrize("south_up", [False, True])
def test_the_overlay_has_north_up_and_its_outline_on_the_array(from_mask, out, south_up):
    mask = box_mask(rows=(10, 40), columns=(10, 60))
    flipped = {"transform": UTM * Affine.translation(0, 120) * Affine.scale(1, -1)} if south_up else {}
    from_mask(mask[::-1] if south_up else mask, flipped)
    picture = np.asarray(Image.open(out / "overlay.png").convert("RGB")).astype(int)
    scale = picture.shape[1] / 160
    picture = picture[-90 - round(120 * scale) : -90]  # The scale bar stands below the map.
    for is_array in (picture[..., 0] - picture[..., 2] > 100, picture[..., 2] - picture[..., 0] > 100):
        rows, columns = np.nonzero(is_array)
        assert np.array([rows.min(), rows.max(), columns.min(), columns.max()]) / scale == pytest.approx(
            [10, 40, 10, 60], abs=0.5
        )


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_leaves_the_earlier_results_whole(from_mask, out, monkeypatch, fault):
    write_bytes = Path.write_bytes

    def fail_at_the_overlay(path, content):  # The files of arrays are written before it.
        if path.name != "overlay.png":
            return write_bytes(path, content)
        write_bytes(path, b"half")
        raise fault

    from_mask(box_mask())
    before = {path.name: path.read_bytes() for path in out.glob("[!.]*")}
    monkeypatch.setattr(Path, "write_bytes", fail_at_the_overlay)
    with pytest.raises(type(fault)) as stop:
        from_mask(SKYLIGHT, **EVERYTHING)
    assert stop.value is fault
    assert {path.name: path.read_bytes() for path in out.glob("[!.]*")} == before


def test_results_never_replace_the_input(out):
    with pytest.raises(InputError, match="replace the input"):
        vectorize(save_picture(out / "overlay.png", box_mask()), mask=True, out=out)
