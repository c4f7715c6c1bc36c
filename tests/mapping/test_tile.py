"""Cutting a data set from orthophotos and label polygons."""

import json

import geopandas
import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from pyproj import Transformer
from rasterio import Affine

import pvlight
from pvlight import InputError, PvlightWarning
from pvlight.data.dataset import DataSet, load_splits
from tests.helpers import RELEASED, SMALL_RUN, UTM, photo_of, save_picture, save_raster, save_sheets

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
def cut(tmp_path):
    """Cuts an image, by default of MASK, into tiles of 64 px in the folder `data`."""

    def run(labels=None, image=None, out=tmp_path / "data", **options):
        image = image or save_raster(tmp_path / "ortho.tif", photo_of(MASK))
        labels = save_polygons(tmp_path / "labels.gpkg") if labels is None else labels
        return pvlight.tile(image, out, labels, tile_size=64, **options)

    return run


@pytest.mark.parametrize(
    ("name", "crs"),
    [("a.geojson", "EPSG:25832"), ("a.gpkg", "EPSG:4326"), ("a.shp", "EPSG:25833"), ("a.fgb", "EPSG:3857")],
)
def test_any_vector_file_in_any_system_gives_the_drawn_pixels(cut, tmp_path, name, crs):
    with pytest.warns(PvlightWarning, match="whole image is taken as labelled"):
        cut(save_polygons(tmp_path / name, crs=crs))
    assert np.array_equal(joined(tmp_path / "data"), MASK)
    assert np.array_equal(joined(tmp_path / "data", "image"), photo_of(MASK)[0])


@pytest.mark.parametrize(
    "as_object",
    [
        lambda frame: frame,
        lambda frame: frame.to_crs(4326).geometry,
        lambda frame: frame.union_all(),
    ],
    ids=["GeoDataFrame", "GeoSeries", "geometry"],
)
def test_labels_and_area_in_memory_give_the_data_set_of_their_files(cut, tmp_path, as_object):
    files = save_polygons(tmp_path / "a.gpkg"), save_polygons(tmp_path / "aoi.gpkg", [(0, 0, 250, 250)])
    cut(files[0], aoi=files[1])
    labels, aoi = (as_object(geopandas.read_file(path)) for path in files)
    cut(labels, aoi=aoi, out=tmp_path / "objects")
    assert np.array_equal(joined(tmp_path / "objects")[:, :250], MASK[:, :250])
    assert np.array_equal(joined(tmp_path / "objects"), joined(tmp_path / "data"))
    assert manifest(tmp_path / "objects") == manifest(tmp_path / "data")


@pytest.mark.filterwarnings("error:.*whole image")
def test_only_the_labelled_area_counts_and_unlabelled_roofs_are_never_background(cut, tmp_path):
    aoi = save_polygons(tmp_path / "aoi.gpkg", [(0, 0, 100, 250), (300, 0, 400, 50)], "EPSG:4326")
    cut(save_polygons(tmp_path / "a.shp", BOXES[:8]), aoi=aoi)
    expected = np.full(MASK.shape, 9)
    expected[:, :128] = expected[:64, 256:] = 255
    expected[:, :100], expected[:50, 300:] = MASK[:, :100], 0
    assert np.array_equal(joined(tmp_path / "data"), expected)
    tiles = tiles_of(tmp_path / "data")
    assert sum(tile.pixels for tile in tiles) == 100 * 250 + 100 * 50
    assert sum(tile.positive_pixels for tile in tiles) == MASK[:, :100].sum()


def test_the_void_is_ignored_and_sheets_give_what_one_image_gives(cut, tmp_path):
    sheets = save_sheets(tmp_path / "sheets", photo_of(MASK), (100, 200))
    (sheets / "0_1.tif").unlink()
    cut(image=sheets)
    masks, void = joined(tmp_path / "data"), np.zeros(MASK.shape, bool)
    void[:100, 200:] = True
    assert np.array_equal(masks[~void], MASK[~void])
    assert set(masks[void]) == {9, 255}


def test_blocks_go_into_one_split_whole_and_every_split_has_pv(cut, tmp_path):
    cut(group_size_m=13)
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


def test_a_png_with_a_world_file_and_a_south_up_raster_keep_labels_on_their_arrays(cut, tmp_path):
    png = save_picture(tmp_path / "a.png", photo_of(MASK).transpose(1, 2, 0))
    (tmp_path / "a.pgw").write_text("0.1\n0\n0\n-0.1\n680000.05\n5399999.95\n")
    flipped = save_raster(tmp_path / "b.tif", photo_of(MASK[::-1]), UTM @ Affine(1, 0, 0, 0, -1, 250))
    for image in (png, flipped):
        out = tmp_path / image.stem
        cut(image=image, out=out)
        tiles = tiles_of(out)
        assert sum(tile.positive_pixels for tile in tiles) == MASK.sum()
        assert all(np.array_equal(rgb[0] == 55, mask) for rgb, mask in (tile.read(None) for tile in tiles))


def test_one_geopackage_holds_labels_and_area_as_layers(cut, tmp_path):
    both = save_polygons(tmp_path / "project.gpkg", layer="pv")
    save_polygons(both, [(0, 0, 400, 250)], layer="area")
    with pytest.raises(InputError, match="pv, area"):
        cut(both)
    cut(f"{both}|layername=pv", aoi=f"{both}|layername=area")
    assert np.array_equal(joined(tmp_path / "data"), MASK)


def test_mistakes_are_named_and_write_nothing(cut, tmp_path):
    with pytest.raises(InputError, match="outside the image"):
        cut(save_polygons(tmp_path / "far.shp", BOXES + 9000))
    with pytest.raises(InputError, match="--labels"):
        pvlight.tile(tmp_path / "ortho.tif", tmp_path / "data")
    with pytest.raises(InputError, match="Only 1 tile"):
        cut(save_polygons(tmp_path / "one.shp", BOXES[:1]))
    with pytest.raises(InputError, match="No label"):
        cut(aoi=save_polygons(tmp_path / "c.shp", [(350, 0, 400, 99)]))
    assert not list((tmp_path / "data").rglob("*"))
    cut()
    with pytest.raises(InputError, match="exists"):
        cut()


def test_its_data_set_fine_tunes_and_the_result_maps_the_image(cut, notes, tmp_path):
    start = f"init='{RELEASED / 'run/best.ckpt'}'"
    model = pvlight.train(cut(), overrides=[start, *SMALL_RUN, "trainer.max_steps=2", "tta=none"])
    for split in ("train", "val", "test"):
        groups = [row["spatial_group"] for row in manifest(tmp_path / "data") if row["split"] == split]
        assert f"{split}: {len(groups)} tiles in {len(set(groups))} groups" in notes.text
    summary = pvlight.vectorize(tmp_path / "ortho.tif", model, calibrate=True).summary
    assert summary["gsd"] == pytest.approx(0.1, rel=1e-3)


def test_a_real_scene_has_the_same_masks_from_three_formats(real_data, tmp_path):
    labels, masks = real_data / "scenes/site01.geojson", []
    shapes = shapely.from_wkb(pyogrio.raw.read(labels)[2])
    for name, crs in (("a.gpkg", "EPSG:4326"), ("a.shp", "EPSG:25832")):
        moved = shapely.transform(
            shapes, Transformer.from_crs(25832, crs, always_xy=True).transform, interleaved=False
        )
        pyogrio.raw.write(tmp_path / name, shapely.to_wkb(moved), [], [], geometry_type="Polygon", crs=crs)
    for number, path in enumerate((labels, tmp_path / "a.gpkg", tmp_path / "a.shp")):
        pvlight.tile(labels.with_suffix(".tif"), tmp_path / str(number), path)
        masks.append({one.name: one.read_bytes() for one in (tmp_path / str(number) / "masks").iterdir()})
    assert masks[0] == masks[1] == masks[2]
    tiles = tiles_of(tmp_path / "0")
    pv_m2 = sum(tile.positive_pixels for tile in tiles) * 0.15**2
    assert pv_m2 == pytest.approx(shapely.union_all(shapely.make_valid(shapes)).area, rel=0.01)
