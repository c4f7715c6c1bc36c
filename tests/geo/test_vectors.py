"""Areas of interest and zones, from files and from objects."""

import json

import geopandas
import pyogrio
import pytest
import shapely
from geopandas.testing import assert_geodataframe_equal
from pandas.testing import assert_frame_equal
from pyproj import Transformer
from shapely.affinity import translate

from pvlight import InputError, vectorize
from tests.helpers import box_mask, save_raster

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
    (array,) = vectorize(image, mask=True, aoi=tmp_path / name).arrays.itertuples()
    assert array.geometry.hausdorff_distance(shapely.box(680_002, 5_399_993, 680_006, 5_399_997)) < 0.002
    assert array.modules == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (shapely.to_geojson(AREA), "longitude and latitude"),
        (shapely.to_geojson(shapely.box(0, 0, 1, 1)), "outside the image"),
        (shapely.to_geojson(shapely.Point(11, 48)), "no polygon"),
        (json.dumps({"type": "FeatureCollection", "features": []}), "no polygon"),
        ("{", "not a vector file"),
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
    frame = geopandas.GeoDataFrame(geometry=[translate(AREA, 1)], crs=25832)
    frame.to_file(tmp_path / "a.gpkg")
    expected = vectorize(image, mask=True, aoi=tmp_path / "a.gpkg").arrays
    assert expected["modules"].tolist() == [10]
    assert_geodataframe_equal(vectorize(image, mask=True, aoi=as_object(frame)).arrays, expected)


@pytest.mark.parametrize("crs", [25832, 4326])
def test_zones_in_a_geodataframe_give_the_totals_of_their_file_and_stay_unchanged(image, tmp_path, crs):
    strips = [shapely.box(680_000 + x, 5_399_988, 680_009 + x, 5_400_000) for x in (0, 9)]
    # A frame that was filtered or concatenated has an index with gaps or repeats.
    frame = geopandas.GeoDataFrame({"name": ["007", "=Süd"]}, geometry=strips, crs=25832, index=[4, 4])
    frame = frame.to_crs(crs)
    frame.to_file(tmp_path / "a.gpkg", index=False)
    before = frame.copy()
    expected, found = (
        vectorize(image, mask=True, zones=zones, zone_field="name") for zones in (tmp_path / "a.gpkg", frame)
    )
    assert found.zones[["zone", "modules"]].to_numpy().tolist() == [["007", 16], ["=Süd", 5]]
    assert_frame_equal(found.zones, expected.zones)
    assert_geodataframe_equal(found.arrays, expected.arrays)
    assert_geodataframe_equal(frame, before)


@pytest.mark.parametrize("zones", [AREA, geopandas.GeoSeries([AREA], crs=25832)])
def test_zones_without_a_field_for_their_names_are_refused_like_such_a_file(image, tmp_path, zones):
    # A GeoPackage would not do, because its key serves as the field id.
    geopandas.GeoSeries([AREA], crs=25832).to_file(tmp_path / "a.geojson")
    for given in (tmp_path / "a.geojson", zones):
        with pytest.raises(InputError, match="which has: none"):
            vectorize(image, mask=True, zones=given)


def test_what_is_no_polygon_source_is_refused(image):
    with pytest.raises(InputError, match="not as the tuple"):
        vectorize(image, mask=True, aoi=AREA.bounds)
