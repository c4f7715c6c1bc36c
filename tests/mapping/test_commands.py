"""What the commands ``vectorize`` and ``tile`` add to the library: flags, printed lines and exit statuses."""

import subprocess
import sys

import pytest

from pvlight import read_map, tile, vectorize
from tests.helpers import RELEASED, blobs, box_mask, save_picture, save_raster, save_sheets

SCENE, CHECKPOINT, ZONES = RELEASED / "scene.tif", RELEASED / "run/best.ckpt", RELEASED / "zones.geojson"
LABELS = RELEASED / "map/arrays.geojson"
pytestmark = pytest.mark.usefixtures("undrawn")


def contents(folder):
    """The bytes of each file, but for GeoPackage and DXF, which hold the time at which they were written."""
    return {
        path.relative_to(folder): path.suffix in (".gpkg", ".dxf") or path.read_bytes()
        for path in folder.rglob("[!.]*.*")
        if ".pvlight" not in path.parts
    }


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        (
            "--tta none --no-calibrate --threshold 0.4 --value-range 0,250",
            {"tta": "none", "calibrate": False, "threshold": 0.4, "value_range": (0, 250)},
        ),
        (
            "--tta adaptive --calibrate --method platt --threshold balanced --tile-size 96 --gsd 0.20",
            {"tta": "adaptive", "method": "platt", "threshold": "balanced", "tile_size": 96},
        ),
        (
            "--tta none --module-size 2x1 --module-wp 450 --tilt 60 --min-area 15 --outline traced",
            {"tta": "none", "module_size_m": (2, 1), "module_wp": 450, "tilt_deg": 60, "min_area_m2": 15}
            | {"outline": "traced"},
        ),
        (
            "--tta none --format geojson,gpkg --format dxf,csv --probabilities --crs 4326 --bands 1,1,3",
            {"tta": "none", "formats": ["geojson", "gpkg", "dxf", "csv"], "probabilities": True}
            | {"crs": "EPSG:4326", "bands": (1, 1, 3)},
        ),
    ],
)
def test_vectorize_writes_and_prints_what_the_library_gives(command_line, tmp_path, flags, options):
    places = ["--aoi", ZONES, "--zones", ZONES, "--zone-field", "name"]
    printed = command_line(
        "vectorize", SCENE, tmp_path / "a", "--checkpoint", CHECKPOINT, *places, *flags.split()
    )
    pv_map = vectorize(SCENE, CHECKPOINT, aoi=ZONES, zones=ZONES, zone_field="name", **options)
    written = pv_map.write(tmp_path / "b", options.get("formats", "geojson"))
    assert len(pv_map.arrays) > 1
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert str(pv_map) in printed
    assert all(str(tmp_path / "a" / path.name) in printed for path in written)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("mask=true gsd=0.1 min_area_m2=2", {"min_area_m2": 2}),
        (
            "--mask --gsd 0.1 --origin -122,37.4 --source-crs 4326",
            {"origin": (-122, 37.4), "source_crs": "4326"},
        ),
    ],
)
def test_a_masks_place_comes_from_flags_or_overrides(command_line, tmp_path, words, options):
    image = save_picture(tmp_path / "a.png", box_mask())
    printed = command_line("vectorize", image, tmp_path / "a", *words.split())
    assert len(vectorize(image, mask=True, gsd=0.1, out=tmp_path / "b", **options).arrays) == 1
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert ("warning: " in printed and "has no position" in printed) == ("origin" not in options)


def test_tile_writes_and_prints_what_the_library_gives(command_line, tmp_path):
    flags = ["--labels", LABELS, "--aoi", ZONES, "--tile-size", 64, "group_size_m=13"]
    printed = command_line("tile", SCENE, tmp_path / "a", *flags)
    tile_set = tile(SCENE, tmp_path / "b", LABELS, aoi=ZONES, tile_size=64, group_size_m=13)
    assert len(contents(tmp_path / "b")) > 4
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert str(tile_set) in printed


def test_a_dry_run_prints_the_workload_and_writes_nothing(command_line, tmp_path):
    printed = command_line("vectorize", SCENE, tmp_path / "out", "--checkpoint", CHECKPOINT, "--dry-run")
    assert "32 of 64 px" in printed
    assert not (tmp_path / "out").exists()


def test_an_incomplete_map_is_written_and_ends_with_status_3(command_line, capsys, tmp_path):
    sheets = sorted(save_sheets(tmp_path / "sheets", blobs()).iterdir())
    sheets[4].write_bytes(sheets[4].read_bytes()[:1000])
    with pytest.raises(SystemExit) as stop:
        command_line("vectorize", *sheets, tmp_path / "out", "--mask")
    assert stop.value.code == 3
    assert "error: The result is incomplete: 1_1.tif could not be read" in capsys.readouterr().err
    assert read_map(tmp_path / "out").summary["complete"] is False


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--checkpoint", "a.ckpt"], "no network"), (["--gsd", "nan"], "metres per pixel")],
)
def test_a_mistake_is_one_line(refused, tmp_path, flags, message):
    image = save_raster(tmp_path / "a.tif", box_mask())
    assert message in refused("vectorize", image, tmp_path / "out", "--mask", *flags)


@pytest.mark.parametrize("job", [["calibrate", "data", "a.ckpt"], ["train", "data"]])
def test_jobs_that_fit_refuse_adaptive_and_name_d4(refused, tmp_path, job):
    assert "--tta d4" in refused(*job, tmp_path, "--tta", "adaptive")


def test_mapping_a_mask_tiling_and_reading_a_map_load_neither_torch_nor_dask(tmp_path):
    save_raster(tmp_path / "a.tif", box_mask())
    script = f"""
import sys, pvlight
from pvlight.cli import main

main("vectorize a.tif map --mask --format geojson,gpkg,dxf,csv --probabilities".split())
main(["tile", {str(SCENE)!r}, "tiles", "--labels", {str(LABELS)!r}, "--tile-size", "64"])
print(len(pvlight.read_map("map").arrays), sorted({{"torch", "dask"}} & set(sys.modules)))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines()[-1] == "1 []"
    assert (tmp_path / "tiles/manifest.jsonl").exists()
