"""Areas of interest, zones and labels, from objects and from files as users have them."""

import json
import shlex
import sqlite3
import warnings
import zipfile
from contextlib import closing

import ezdxf
import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from geopandas import GeoDataFrame, GeoSeries
from geopandas.testing import assert_geodataframe_equal
from pandas.testing import assert_frame_equal
from pyproj import Transformer
from shapely.affinity import translate

from pvlight import InputError, PvlightWarning, tile, vectorize
from pvlight.geo.vectors import clipped, intersections
from tests.helpers import FLAT_400, UTM, box_mask, photo_of, save_picture, save_raster

pytestmark = pytest.mark.filterwarnings("error::pvlight.PvlightWarning")
IN_PIXELS = GeoDataFrame(geometry=[shapely.box(x, 10, x + 20, 40) for x in (10, 80, 150)])
LABELS = GeoDataFrame(geometry=IN_PIXELS.affine_transform(UTM.to_shapely()), crs=25832)
TRUTH = sum(box_mask((64, 192), (10, 40), (x, x + 20)) for x in (10, 80, 150))
WHOLE = shapely.box(*(UTM * (0, 64)), *(UTM * (192, 0)))
AREA = shapely.Polygon(
    [(680_000, 5_399_992), (680_006, 5_399_992), (680_006, 5_400_090), (679_000, 5_400_000)]
)


@pytest.fixture
def image(tmp_path):
    return save_raster(tmp_path / "a.tif", box_mask() + box_mask(rows=(90, 110), columns=(100, 150)))


@pytest.mark.parametrize(
    ("name", "crs"), [("a.geojson", 4326), ("a.gpkg", 3857), ("a.shp", 25833), ("a.fgb", 25832)]
)
def test_an_area_of_interest_in_any_crs_cuts_the_arrays_at_its_edge(image, tmp_path, name, crs):
    area = shapely.transform(
        AREA, Transformer.from_crs(25832, crs, always_xy=True).transform, interleaved=False
    )
    pyogrio.raw.write(
        tmp_path / name, shapely.to_wkb([area]), [], [], geometry_type="Polygon", crs=f"EPSG:{crs}"
    )
    (array,) = vectorize(image, mask=True, aoi=tmp_path / name, **FLAT_400).arrays.itertuples()
    assert array.geometry.hausdorff_distance(shapely.box(680_002, 5_399_993, 680_006, 5_399_997)) < 0.002
    assert array.modules == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (shapely.to_geojson(AREA), "longitude and latitude"),
        (shapely.to_geojson(shapely.box(0, 0, 1, 1)), "outside the image"),
        (shapely.to_geojson(shapely.Point(11, 48)), "no polygon"),
        (json.dumps({"type": "FeatureCollection", "features": []}), "no polygon"),
        ("{", "a.geojson cannot be read as a vector file"),
    ],
)
def test_an_unusable_area_of_interest_is_named(image, tmp_path, text, message):
    (tmp_path / "a.geojson").write_text(text)
    with pytest.raises(InputError, match=message):
        vectorize(image, mask=True, aoi=tmp_path / "a.geojson")


@pytest.mark.parametrize(
    "as_object",
    [
        lambda frame: frame,
        lambda frame: frame.to_crs(4326).rename_geometry("outline"),
        lambda frame: frame.to_crs(3857).geometry,
        lambda frame: frame.geometry[0],
    ],
    ids=["GeoDataFrame", "GeoDataFrame in degrees", "GeoSeries", "geometry"],
)
def test_an_area_of_interest_in_memory_gives_the_arrays_of_its_file(image, tmp_path, as_object):
    # AREA itself leaves a square, which has no orientation.
    frame = GeoDataFrame(geometry=[translate(AREA, 1)], crs=25832)
    frame.to_file(tmp_path / "a.gpkg")
    expected = vectorize(image, mask=True, aoi=tmp_path / "a.gpkg", **FLAT_400).arrays
    assert expected["modules"].tolist() == [10]
    assert_geodataframe_equal(vectorize(image, mask=True, aoi=as_object(frame), **FLAT_400).arrays, expected)


@pytest.mark.parametrize("crs", [25832, 4326])
def test_zones_in_a_geodataframe_give_the_totals_of_their_file_and_stay_unchanged(image, tmp_path, crs):
    strips = [shapely.box(680_000 + x, 5_399_988, 680_009 + x, 5_400_000) for x in (0, 9)]
    # A frame that was filtered or concatenated has an index with gaps or repeats.
    frame = GeoDataFrame({"name": ["007", "=Süd"]}, geometry=strips, crs=25832, index=[4, 4])
    frame = frame.to_crs(crs)
    frame.to_file(tmp_path / "a.gpkg", index=False)
    before = frame.copy()
    expected, found = (
        vectorize(image, mask=True, zones=zones, zone_field="name", **FLAT_400)
        for zones in (tmp_path / "a.gpkg", frame)
    )
    assert found.zones[["zone", "modules"]].to_numpy().tolist() == [["007", 16], ["=Süd", 5]]
    assert_frame_equal(found.zones, expected.zones)
    assert_geodataframe_equal(found.arrays, expected.arrays)
    assert_geodataframe_equal(frame, before)


@pytest.mark.parametrize("zones", [AREA, GeoSeries([AREA], crs=25832)])
def test_zones_without_a_field_for_their_names_are_refused_like_such_a_file(image, tmp_path, zones):
    # A GeoPackage would not do, because its key serves as the field id.
    GeoSeries([AREA], crs=25832).to_file(tmp_path / "a.geojson")
    for given in (tmp_path / "a.geojson", zones):
        with pytest.raises(InputError, match="which has: none"):
            vectorize(image, mask=True, zones=given)


def test_what_is_no_polygon_source_is_refused(image):
    with pytest.raises(InputError, match="not as the tuple"):
        vectorize(image, mask=True, aoi=AREA.bounds)


@pytest.fixture
def burnt(tmp_path):
    """Cuts tiles with these labels, and returns their masks side by side."""

    def run(labels, image=None, aoi=WHOLE, **options):
        image = image or save_raster(tmp_path / "ortho.tif", photo_of(TRUTH))
        tile(image, out := tmp_path / "tiles", labels, aoi=aoi, tile_size=64, **options)
        return np.hstack([rasterio.open(path).read(1) for path in sorted((out / "masks").iterdir())])

    return run


@pytest.mark.parametrize(
    ("name", "classes", "subset"),
    [
        ("a.gpkg", ["pv", "roof"], "|layername=a|subset=\"kind\" = 'pv'"),
        ("a.shp", [1, 2], "|subset=kind='1'"),
    ],
)
def test_several_classes_are_named_and_a_subset_picks_one(burnt, tmp_path, name, classes, subset):
    shapes = [*LABELS.geometry, *LABELS.buffer(0.5)]
    GeoDataFrame({"kind": np.repeat(classes, 3)}, geometry=shapes, crs=25832).to_file(tmp_path / name)
    with pytest.raises(PvlightWarning, match=rf"kind \({classes[0]}, {classes[1]}\).*\|subset=kind="):
        burnt(tmp_path / name)
    for wrong, message in (("kind='7'", "No feature"), ("colour=1", "write the subset as FIELD='VALUE'")):
        with pytest.raises(InputError, match=message):
            burnt(f"{tmp_path / name}|subset={wrong}")
    assert np.array_equal(burnt(f"{tmp_path / name}{subset}"), TRUTH)


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson"])
def test_the_suggested_subset_works_for_a_field_with_a_space(burnt, tmp_path, name):
    shapes, classes = [*LABELS.geometry, *LABELS.buffer(0.5)], np.repeat(["pv", "roof"], 3)
    GeoDataFrame({"class name": classes}, geometry=shapes, crs=25832).to_file(tmp_path / name)
    with pytest.raises(PvlightWarning) as caught:
        burnt(tmp_path / name)
    (labels,) = shlex.split(str(caught.value).split("--labels")[1].removesuffix("."))
    assert np.array_equal(burnt(labels.replace("VALUE", "pv")), TRUTH)


def test_a_layer_is_found_in_any_letter_case(burnt, tmp_path):
    LABELS.to_file(tmp_path / "a.gpkg", layer="ARRAYS")
    LABELS.buffer(1).to_file(tmp_path / "a.gpkg", layer="PLOTS")
    assert np.array_equal(burnt(f"{tmp_path / 'a.gpkg'}|layername=arrays"), TRUTH)


def test_a_feature_with_a_misspelt_type_is_not_skipped_in_silence(burnt, tmp_path):
    (path := tmp_path / "a.geojson").write_text(LABELS.to_json().replace('"Feature"', '"feature"', 1))
    with pytest.raises(PvlightWarning, match=r'1 of the 3 features.*"type": "Feature"'):
        burnt(path)
    path.write_text(path.read_text().replace('"feature"', '"Feature"'))
    assert np.array_equal(burnt(path), TRUTH)


@pytest.mark.parametrize("folder", ["", "export/Süd/"])
@pytest.mark.parametrize("name", ["pv.shp", "pv.gpkg"])
def test_a_zipped_folder_is_read(burnt, tmp_path, folder, name):
    LABELS.to_file(tmp_path / name)
    with zipfile.ZipFile(tmp_path / "a.ZIP", "w") as archive:
        archive.writestr(f"__MACOSX/{folder}._{name}", "")
        for part in tmp_path.glob("pv.*"):
            archive.write(part, f"{folder}{part.name}")
    assert np.array_equal(burnt(tmp_path / "a.ZIP"), TRUTH)


@pytest.mark.parametrize("name", ["pv.shp", "pv.gpkg", "pv.geojson"])
def test_an_exclamation_mark_in_a_path_is_no_archive(burnt, tmp_path, name):
    (tmp_path / "plain").mkdir()
    LABELS.to_file(tmp_path / "plain" / name)
    assert np.array_equal(burnt((tmp_path / "plain").rename(tmp_path / "new! 50% & ü") / name), TRUTH)


@pytest.mark.parametrize("srs_id", [-1, 0])
def test_an_undefined_system_is_no_system(burnt, tmp_path, srs_id):
    LABELS.to_file(tmp_path / "a.gpkg")
    with closing(sqlite3.connect(tmp_path / "a.gpkg")) as database, database:
        for table in ("gpkg_contents", "gpkg_geometry_columns"):
            database.execute(f"UPDATE {table} SET srs_id = ?", [srs_id])
    with pytest.warns(PvlightWarning, match="names no coordinate system"):
        assert np.array_equal(burnt(tmp_path / "a.gpkg"), TRUTH)


@pytest.mark.parametrize("name", ["a.shp", "a.geojson"])
def test_pixel_coordinates_are_named_and_the_cure_works(burnt, tmp_path, name):
    warnings.filterwarnings("ignore", ".*has no position|Without --aoi|'crs' was not")
    IN_PIXELS.to_file(tmp_path / name)
    picture = save_picture(tmp_path / "a.png", photo_of(TRUTH).transpose(1, 2, 0))
    with pytest.raises(InputError, match=r"pixel coordinates.*\(height − row\) × GSD"):
        burnt(tmp_path / name, picture, None, gsd=0.6)
    in_metres = IN_PIXELS.affine_transform([0.6, 0, 0, -0.6, 0, 64 * 0.6]).set_crs(25832)
    assert np.array_equal(burnt(in_metres, picture, None, gsd=0.6), TRUTH)


def closed_lines(path):
    drawing = ezdxf.new()
    drawing.modelspace().add_lwpolyline(LABELS.geometry[0].exterior.coords[:-1], close=True)
    drawing.saveas(path)


@pytest.mark.filterwarnings("ignore:'crs' was not")
@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.dxf", closed_lines, "closed lines"),
        (
            "a.json",
            lambda path: path.write_text(json.dumps({"images": [], "annotations": []})),
            "a.json cannot be read as a vector.*map coordinates",
        ),
        ("a.tif", lambda path: save_raster(path, TRUTH), "a.tif cannot be read as a vector.*not recognized"),
        ("a.geojson", IN_PIXELS.to_file, "pixel coordinates"),
    ],
)
def test_a_file_without_labels_is_named_with_the_cause(burnt, tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=message):
        burnt(tmp_path / name)


def test_labels_that_overlap_count_once(burnt):
    assert np.array_equal(burnt(LABELS.iloc[[0, 1, 2] * 5]), TRUTH)


def test_a_wrong_cpg_file_is_named_and_the_right_one_works(tmp_path):
    GeoDataFrame({"name": ["Mühldorf"]}, geometry=[WHOLE], crs=25832).to_file(
        tmp_path / "z.shp", encoding="cp1252"
    )
    image, options = (
        save_raster(tmp_path / "a.tif", TRUTH),
        {"zones": tmp_path / "z.shp", "zone_field": "name"},
    )
    (tmp_path / "z.cpg").write_text("UTF-8")
    with pytest.raises(InputError, match=r"z\.shp.*encoding.*1252"):
        vectorize(image, mask=True, **options)
    (tmp_path / "z.cpg").write_text("1252")
    assert vectorize(image, mask=True, **options).zones["zone"].tolist() == ["Mühldorf"]


def test_clipping_by_a_detailed_area_equals_the_plain_intersection():
    rng = np.random.default_rng(0)
    area = shapely.union_all(shapely.buffer(shapely.points(rng.uniform(0, 100, (150, 2))), 5))
    corners = rng.integers(-10, 110, (300, 2))
    shapes = shapely.box(*corners.T, *(corners + rng.integers(1, 20, (300, 2))).T)
    expected = shapely.intersection(shapes, area)
    for found in (clipped(shapes, area), intersections(np.full(300, area), shapes)):
        assert shapely.area(shapely.symmetric_difference(found, expected)).max() < 1e-9


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.geojson", lambda text: text.encode("utf-8-sig")),
        ("Zonen Süd.GEOJSON", lambda text: text.replace("\n", "\r\n").encode()),
        ("a.Json", lambda text: text.replace("\n", "\r").encode()),
    ],
)
def test_marks_line_ends_accents_and_letter_case_change_nothing(burnt, tmp_path, name, saved):
    LABELS.assign(Straße=["Mühle", "Łódź", "Évry"]).to_file(tmp_path / "clean.geojson")
    (path := tmp_path / name).write_bytes(saved((tmp_path / "clean.geojson").read_text("utf-8")))
    assert np.array_equal(burnt(path), TRUTH)
    image = save_raster(tmp_path / "a.tif", TRUTH)
    zones = vectorize(image, mask=True, zones=path, zone_field="Straße").zones
    assert zones[["zone", "arrays"]].to_numpy().tolist() == [["Mühle", 1], ["Łódź", 1], ["Évry", 1]]
    with pytest.raises(InputError, match="which has: Straße"):
        vectorize(image, mask=True, zones=path, zone_field="STRASSE")
