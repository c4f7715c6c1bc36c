"""``tile``."""

import json

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from pyproj import Transformer
from rasterio import Affine

from pvlight.data.loading import DataSet, load_splits
from tests.helpers import SMALL_RUN, UTM, photo_of, read_json, save_picture, save_raster, save_sheets

# Left, top, right and bottom in pixels: an array in most tiles of 64 px, some of them across an edge.
BOXES = np.array([(x, y, x + 30, y + 20) for x in range(10, 300, 75) for y in range(20, 240, 64)])
MASK = np.zeros((250, 400), np.uint8)
for left, top, right, bottom in BOXES:
    MASK[top:bottom, left:right] = 1


def save_polygons(path, boxes=BOXES, crs="EPSG:25832", **options):
    to_crs = Transformer.from_crs(25832, crs, always_xy=True).transform
    shapes = shapely.transform(
        shapely.box(*np.transpose(boxes)), lambda x, y: to_crs(*UTM @ (x, y)), interleaved=False
    )
    pyogrio.raw.write(path, shapely.to_wkb(shapes), [], [], geometry_type="Polygon", crs=crs, **options)
    return path


def manifest(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


def tiles_of(folder):
    splits = load_splits(DataSet(folder), ["train", "val", "test"])
    return [tile for tiles in splits.values() for tile in tiles]


def joined(folder, kind="mask"):
    """The first band of the tiles, each where its own georeference puts it, and 9 where there is none."""
    whole = np.full(MASK.shape, 9)
    for row in manifest(folder):
        with rasterio.open(folder / row[kind]) as tile:
            left, top = np.round(~UTM @ (tile.transform @ (0, 0))).astype(int)
            whole[top : top + tile.height, left : left + tile.width] = tile.read(1)
    return whole


@pytest.fixture
def command(tmp_path):
    def with_labels(labels=None, image=None):
        image = image or save_raster(tmp_path / "ortho.tif", photo_of(MASK))
        labels = labels or save_polygons(tmp_path / "labels.gpkg")
        return ["tile", image, tmp_path / "data", "--labels", labels, "--tile-size", 64]

    return with_labels


@pytest.mark.parametrize(
    ("name", "crs"),
    [("a.geojson", "EPSG:25832"), ("a.gpkg", "EPSG:4326"), ("a.shp", "EPSG:25833"), ("a.fgb", "EPSG:3857")],
)
def test_any_vector_file_in_any_system_gives_the_drawn_pixels(pvlight, command, tmp_path, name, crs):
    printed = pvlight(*command(save_polygons(tmp_path / name, crs=crs)))
    assert np.array_equal(joined(tmp_path / "data"), MASK)
    assert np.array_equal(joined(tmp_path / "data", "image"), photo_of(MASK)[0])
    assert "whole image is taken as labelled" in printed


def test_only_the_labelled_area_counts_and_unlabelled_roofs_are_never_background(pvlight, command, tmp_path):
    aoi = save_polygons(tmp_path / "aoi.gpkg", [(0, 0, 100, 250), (300, 0, 400, 50)], "EPSG:4326")
    printed = pvlight(*command(save_polygons(tmp_path / "a.shp", BOXES[:8])), "--aoi", aoi)
    expected = np.full(MASK.shape, 9)
    expected[:, :128] = expected[:64, 256:] = 255
    expected[:, :100], expected[:50, 300:] = MASK[:, :100], 0
    assert np.array_equal(joined(tmp_path / "data"), expected)
    assert "whole image" not in printed
    tiles = tiles_of(tmp_path / "data")
    assert sum(tile.pixels for tile in tiles) == 100 * 250 + 100 * 50
    assert sum(tile.positive_pixels for tile in tiles) == MASK[:, :100].sum()


def test_the_void_is_ignored_and_sheets_give_what_one_image_gives(pvlight, command, tmp_path):
    sheets = save_sheets(tmp_path / "sheets", photo_of(MASK), (100, 200))
    (sheets / "0_1.tif").unlink()
    pvlight(*command(image=sheets))
    masks, void = joined(tmp_path / "data"), np.zeros(MASK.shape, bool)
    void[:100, 200:] = True
    assert np.array_equal(masks[~void], MASK[~void])
    assert set(masks[void]) == {9, 255}


def test_blocks_go_into_one_split_whole_and_every_split_has_pv(pvlight, command, tmp_path):
    printed = pvlight(*command(), "group_size_m=13")
    rows, blocks = manifest(tmp_path / "data"), {}
    for row in rows:
        with rasterio.open(tmp_path / "data" / row["image"]) as tile:
            block = tuple(np.round(~UTM @ (tile.transform @ (0, 0))) // 128)
        blocks.setdefault(block, set()).add((row["spatial_group"], row["split"]))
        assert row["gsd_m"] == pytest.approx(0.1, rel=1e-3)
    assert (len(rows), len(set.union(*blocks.values()))) == (4 * 7, 2 * 4)
    assert all(len(members) == 1 for members in blocks.values())
    for tiles in load_splits(DataSet(tmp_path / "data"), ["train", "val", "test"]).values():
        assert any(tile.positive_pixels for tile in tiles)
    assert "needs 10 groups in val" in printed


def test_a_png_with_a_world_file_and_a_south_up_raster_keep_labels_on_their_arrays(
    pvlight, command, tmp_path
):
    png = save_picture(tmp_path / "a.png", photo_of(MASK).transpose(1, 2, 0))
    (tmp_path / "a.pgw").write_text("0.1\n0\n0\n-0.1\n680000.05\n5399999.95\n")
    flipped = save_raster(tmp_path / "b.tif", photo_of(MASK[::-1]), UTM @ Affine(1, 0, 0, 0, -1, 250))
    for image in (png, flipped):
        out = tmp_path / image.stem
        pvlight("tile", image, out, *command()[3:])
        tiles = tiles_of(out)
        assert sum(tile.positive_pixels for tile in tiles) == MASK.sum()
        assert all(np.array_equal(rgb[0] == 55, mask) for rgb, mask in (tile.read(None) for tile in tiles))


def test_one_geopackage_holds_labels_and_area_as_layers(pvlight, refused, command, tmp_path):
    both = save_polygons(tmp_path / "project.gpkg", layer="pv")
    save_polygons(both, [(0, 0, 400, 250)], layer="area")
    assert "pv, area" in refused(*command(both))
    pvlight(*command(f"{both}|layername=pv"), "--aoi", f"{both}|layername=area")
    assert np.array_equal(joined(tmp_path / "data"), MASK)


def test_mistakes_are_named_and_write_nothing(pvlight, refused, command, tmp_path):
    assert "--labels" in refused(*command()[:3])
    assert "outside the image" in refused(*command(save_polygons(tmp_path / "far.shp", BOXES + 9000)))
    assert "Only 1 tile" in refused(*command(save_polygons(tmp_path / "one.shp", BOXES[:1])))
    assert "No label" in refused(*command(), "--aoi", save_polygons(tmp_path / "c.shp", [(350, 0, 400, 99)]))
    assert not list((tmp_path / "data").rglob("*"))
    pvlight(*command())
    assert "exists" in refused(*command())


def test_its_data_set_fine_tunes_and_the_result_maps_the_image(pvlight, command, trained, tmp_path):
    pvlight(*command())
    settings = ["--init", trained / "best.ckpt", *SMALL_RUN, "trainer.max_steps=2", "--tta", "none"]
    printed = pvlight("train", tmp_path / "data", tmp_path / "run", *settings)
    for split in ("train", "val", "test"):
        rows = [row for row in manifest(tmp_path / "data") if row["split"] == split]
        assert (
            f"{split}: {len(rows)} tiles in {len({row['spatial_group'] for row in rows})} groups" in printed
        )
    pvlight(
        "vectorize",
        tmp_path / "ortho.tif",
        tmp_path,
        "--checkpoint",
        tmp_path / "run/best.ckpt",
        "--calibrate",
    )
    assert read_json(tmp_path / "summary.json")["gsd"] == pytest.approx(0.1, rel=1e-3)


def test_a_real_scene_has_the_same_masks_from_three_formats(pvlight, real_data, tmp_path):
    labels, masks = real_data / "scenes/site01.geojson", []
    shapes = shapely.from_wkb(pyogrio.raw.read(labels)[2])
    for name, crs in (("a.gpkg", "EPSG:4326"), ("a.shp", "EPSG:25832")):
        moved = shapely.transform(
            shapes, Transformer.from_crs(25832, crs, always_xy=True).transform, interleaved=False
        )
        pyogrio.raw.write(tmp_path / name, shapely.to_wkb(moved), [], [], geometry_type="Polygon", crs=crs)
    for number, path in enumerate((labels, tmp_path / "a.gpkg", tmp_path / "a.shp")):
        pvlight("tile", labels.with_suffix(".tif"), tmp_path / str(number), "--labels", path)
        masks.append({one.name: one.read_bytes() for one in (tmp_path / str(number) / "masks").iterdir()})
    assert masks[0] == masks[1] == masks[2]
    tiles = tiles_of(tmp_path / "0")
    pv_m2 = sum(tile.positive_pixels for tile in tiles) * 0.15**2
    assert pv_m2 == pytest.approx(shapely.union_all(shapely.make_valid(shapes)).area, rel=0.01)
