"""One known shape, under every georeference, comes out in the same place and at the same size."""

import numpy as np
import pytest
import shapely
from pyproj import CRS, Geod, Transformer
from rasterio import Affine
from shapely.affinity import rotate, translate

from pvlight import InputError, PvlightWarning, vectorize
from pvlight.geo.raster import describe
from tests.helpers import UTM, box_mask, read_arrays, read_json, save_picture, save_raster

BOX = shapely.box(680_002, 5_399_993, 680_010, 5_399_997)
LOCAL = "+proj=tmerc +lon_0=11.3 +k=1 +x_0=1234 +ellps=GRS80"
WORLD_FILE = "0.1\n0\n0\n-0.1\n680000.05\n5399999.95\n"


@pytest.fixture
def picture(tmp_path):
    return save_picture(tmp_path / "a.png", box_mask())


def moved(geometry, source, target):
    return shapely.transform(
        geometry, Transformer.from_crs(source, target, always_xy=True).transform, interleaved=False
    )


@pytest.mark.parametrize(
    ("crs", "place", "pixel", "twist", "output"),
    [
        ("EPSG:25832", (11.4, 48.7), 0.1, Affine.identity(), "EPSG:25832"),
        ("EPSG:25832", (11.4, 48.7), 0.1, Affine.scale(1, -1), "EPSG:25832"),
        ("EPSG:25832", (11.4, 48.7), 0.1, Affine.rotation(33), "EPSG:25832"),
        ("EPSG:25832+7837", (11.4, 48.7), 0.1, Affine.identity(), "EPSG:25832"),
        ("EPSG:25832", (17.0, 48.7), 0.1, Affine.identity(), "EPSG:32633"),
        ("EPSG:25833", (13.4, 52.5), 0.1, Affine.identity(), "EPSG:25833"),
        ("EPSG:31468", (11.4, 48.7), 0.1, Affine.identity(), "EPSG:31468"),
        ("EPSG:3857", (11.4, 48.7), 0.15, Affine.identity(), "EPSG:32632"),
        ("EPSG:4326", (11.4, 48.7), 1e-6, Affine.identity(), "EPSG:32632"),
        ("EPSG:4326", (151.2, -33.9), 1e-6, Affine.identity(), "EPSG:32756"),
        ("EPSG:2227", (-122.0, 37.4), 0.33, Affine.identity(), "EPSG:32610"),
        (LOCAL, (11.4, 48.7), 0.1, Affine.identity(), "EPSG:32632"),
    ],
)
def test_a_known_array_lands_within_2_cm_with_its_ground_area(tmp_path, crs, place, pixel, twist, output):
    ground = f"+proj=aeqd +lon_0={place[0]} +lat_0={place[1]} +datum=WGS84"
    truth = moved(rotate(shapely.box(-4, -2, 4, 2), 90 - 65), ground, CRS(crs).to_2d())
    x, y = truth.centroid.coords[0]
    transform = Affine(pixel, 0, x, 0, -pixel, y) * twist * Affine.translation(-80.3, -80.6)
    rows, columns = (np.indices((160 * 4, 160 * 4)) + 0.5) / 4
    cover = (
        shapely.contains_xy(truth, *(transform * (columns, rows))).reshape(160, 4, 160, 4).mean(axis=(1, 3))
    )
    vectorize(save_raster(tmp_path / "a.tif", cover, transform, crs), mask=True, out=tmp_path)

    (polygon,), (fields,) = read_arrays(tmp_path)
    assert read_json(tmp_path / "summary.json")["crs"] == output
    assert read_json(tmp_path / "arrays.geojson")["crs"]["properties"]["name"].endswith(f"EPSG::{output[5:]}")
    assert polygon.hausdorff_distance(moved(truth, CRS(crs).to_2d(), output)) < 0.02
    assert len(polygon.exterior.coords) == 5
    assert (fields["area_m2"], polygon.area) == pytest.approx((32, 32), rel=0.005)
    assert (fields["length_m"], fields["width_m"]) == pytest.approx((8, 4), abs=0.02)
    assert fields["orientation_deg"] == pytest.approx(65, abs=0.2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.pgw", WORLD_FILE),
        ("a.PGW", WORLD_FILE),
        ("a.pngw", WORLD_FILE.replace("\n", "\r\n") + "\r\n"),
        ("a.wld", WORLD_FILE.replace("680000.05", "  6.8000005E+05")),
        ("a.pgw", WORLD_FILE.replace(".", ",")),
    ],
)
def test_a_world_file_names_pixel_centres(picture, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    with pytest.warns(PvlightWarning, match="taken as EPSG:25832"):
        (polygon,) = vectorize(picture, mask=True).arrays.geometry
    assert polygon.hausdorff_distance(BOX) < 1e-3


@pytest.mark.parametrize(
    "text",
    [
        "0.1\n0\n0\n",
        "0\n" * 6,
        "\ufeff" + WORLD_FILE,
        *(WORLD_FILE.replace("680000.05", x) for x in ("680.000,05", "680 000.05", "x")),
    ],
)
def test_a_broken_world_file_is_named(picture, tmp_path, text):
    (tmp_path / "a.pgw").write_bytes(text.encode())
    with pytest.raises(InputError, match=r"a\.pgw"):
        vectorize(picture, mask=True, gsd=0.1)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.bmp", "a.jp2"])
def test_a_world_file_places_the_usual_kinds_of_picture(tmp_path, name):
    (tmp_path / "a.wld").write_text(WORLD_FILE)
    assert describe(save_picture(tmp_path / name, box_mask())).transform.almost_equals(UTM)


def test_a_world_file_that_a_placeholder_hides_is_named(tmp_path):
    (tmp_path / "a.tfw").write_text(WORLD_FILE)
    with pytest.raises(InputError, match=r"a\.tfw.*a\.tif.*placeholder"):
        describe(save_raster(tmp_path / "a.tif", box_mask(), Affine(1, 0, 0, 0, -1, 120), None))


def test_a_position_inside_the_file_wins_over_a_world_file(tmp_path):
    (tmp_path / "a.tfw").write_text(WORLD_FILE.replace("680000", "690000"))
    (polygon,) = vectorize(save_raster(tmp_path / "a.tif", box_mask()), mask=True).arrays.geometry
    assert polygon.hausdorff_distance(BOX) < 1e-3


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_a_prj_file_names_the_coordinate_system(picture, tmp_path):
    (tmp_path / "a.pgw").write_text(WORLD_FILE)
    (tmp_path / "a.prj").write_text(CRS("EPSG:25833").to_wkt("WKT1_ESRI"))
    assert vectorize(picture, mask=True).summary["crs"] == "EPSG:25833"


def test_an_image_with_only_a_gsd_has_its_lower_left_corner_at_zero_and_exact_sizes(picture):
    with pytest.warns(PvlightWarning, match="has no position"):
        pv_map = vectorize(picture, mask=True, gsd=0.1)
    (array,), summary = pv_map.arrays.itertuples(), pv_map.summary
    assert array.geometry.hausdorff_distance(shapely.box(2, 5, 10, 9)) < 1e-3
    assert (array.area_m2, array.orientation_deg) == (32, 90)
    assert (summary["placed"], summary["crs"], summary["gsd"]) == (False, "EPSG:25832", 0.1)


def test_origin_is_the_top_left_corner(picture):
    (polygon,) = vectorize(picture, mask=True, gsd=0.1, origin=(500_000, 5_400_000)).arrays.geometry
    assert polygon.hausdorff_distance(translate(BOX, -180_000)) < 1e-3


@pytest.mark.parametrize(
    ("crs", "origin"), [("4326", (-122, 37.4)), ("EPSG:2227", (6e6, 2e6)), ("3857", (1e6, 6e6))]
)
def test_gsd_is_in_ground_metres_whatever_the_origins_units(picture, crs, origin):
    (area,) = vectorize(picture, mask=True, gsd=0.1, origin=origin, source_crs=crs).arrays["area_m2"]
    assert area == pytest.approx(32, rel=1e-3)


def test_epsg_4326_gives_rfc_7946(tmp_path):
    vectorize(save_raster(tmp_path / "a.tif", box_mask()), mask=True, crs="EPSG:4326", out=tmp_path)
    (polygon,), _ = read_arrays(tmp_path)
    assert "crs" not in read_json(tmp_path / "arrays.geojson")
    assert moved(polygon, 4326, 25832).hausdorff_distance(BOX) < 1e-3
    # The area is positive only if the ring runs counter-clockwise.
    assert Geod(ellps="WGS84").geometry_area_perimeter(polygon)[0] == pytest.approx(32, rel=1e-3)


@pytest.mark.parametrize(
    ("transform", "crs", "options", "message"),
    [
        (None, None, {}, "--gsd 0.10"),
        (None, None, {"gsd": 10}, "10 cm, give 0.1"),
        (None, None, {"gsd": 0}, "metres per pixel"),
        (None, None, {"gsd": np.nan}, "metres per pixel"),
        (None, None, {"gsd": 0.1, "crs": "EPSG:4326"}, "no position to convert"),
        (None, None, {"gsd": 0.1, "source_crs": "EPSG:25833"}, "--origin"),
        (None, None, {"gsd": 0.1, "origin": (1, 2, 3)}, "two numbers"),
        (UTM, "EPSG:25832", {"gsd": 0.2}, "--gsd is 0.2 m, but by its georeference"),
        (UTM, "EPSG:25832", {"origin": (1, 2)}, "position of its own"),
        (UTM, "EPSG:25832", {"crs": "nonsense"}, "'nonsense'"),
        (UTM, "EPSG:4326", {}, "do not fit"),
        (UTM * Affine.scale(100), "EPSG:25832", {}, "10 m per pixel"),
        (Affine(1e-6, 0, 11, 0, -1e-6, 48), None, {}, "--source-crs"),
        (Affine(0.1, 0, 4_468_000, 0, -0.1, 5_333_000), None, {}, "--source-crs"),
    ],
)
def test_an_unclear_position_is_refused(tmp_path, transform, crs, options, message):
    image = save_raster(tmp_path / "a.tif", box_mask(), transform, crs)
    with pytest.raises(InputError, match=message):
        vectorize(image, mask=True, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
