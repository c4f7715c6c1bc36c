"""Users' names and ids stay as they are in every format, and polygons are read from all usual files."""

import json

import numpy as np
import pytest
import shapely

import pvlight
from pvlight import InputError, PvlightWarning
from tests.review.town import CRS, area, frame

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("error::RuntimeWarning")]
ROOFS = frame([area(0, 0, 8, 4), area(20, 0, 28, 4)])
TEXTS = {
    "zeros": ["007", "008"],
    "dates": ["12-01-05", "2021/03/04"],
    "times": ["12:30:00", "10:00:00"],
    "powers": ["1e5", "2E3"],
    "decimals": ["1.10", "1.0"],
    "json": ["[1]", '{"a":1}'],
    "gaps": ["NA", "null"],
    "truths": ["true", "FALSE"],
}


def geojson(path, members):
    features = json.loads(ROOFS.to_crs(4326).to_json(drop_id=True))
    features["features"] = [one | more for one, more in zip(features["features"], members, strict=True)]
    path.write_text(json.dumps(features))
    return path


@pytest.mark.parametrize("kind", ["geojson", "gpkg", "csv"])
@pytest.mark.parametrize("ids", ["zeros", "dates", "powers"])
def test_ids_and_fields_are_unchanged_in_a_stored_map_and_in_the_next(tmp_path, kind, ids):
    given = ROOFS.assign(id=TEXTS[ids], floors=[2, 3], **TEXTS)
    zones = frame(ROOFS.buffer(1), name=TEXTS[ids])
    pvlight.measure(given, zones=zones, zone_field="name").write(tmp_path, kind)
    stored = pvlight.read_map(tmp_path)
    assert stored.arrays[[*TEXTS, "floors"]].to_dict("list") == TEXTS | {"floors": [2, 3]}
    assert stored.arrays["id"].tolist() == stored.arrays["zone"].tolist() == TEXTS[ids]
    assert pvlight.measure(ROOFS, previous=stored).arrays["id"].tolist() == TEXTS[ids]


@pytest.mark.parametrize("name", ["a.geojson", "a.geojsonl", "a.gml", "a.shp"])
def test_text_is_read_as_it_was_written(tmp_path, name):
    texts = {field: values for field, values in TEXTS.items() if field != "json"}
    ROOFS.assign(**texts).to_file(tmp_path / name)
    (tmp_path / "a.xsd").unlink(missing_ok=True)  # It would tell GDAL the types.
    assert pvlight.measure(tmp_path / name).arrays[list(texts)].to_dict("list") == texts


@pytest.mark.parametrize("ids", [[0, 1], [7, 0], ["1.10", 5]])
def test_features_keep_their_ids(tmp_path, ids):
    for members in ([{"id": one} for one in ids], [{"properties": {"id": one}} for one in ids]):
        arrays = pvlight.measure(geojson(tmp_path / "a.geojson", members)).arrays
        assert arrays["id"].astype(str).tolist() == list(map(str, ids))


def test_a_geopackages_key_of_0_is_an_id_and_a_count_of_rows_is_none(tmp_path):
    ROOFS.assign(fid=[0, 1]).to_file(tmp_path / "a.gpkg")
    assert pvlight.measure(tmp_path / "a.gpkg").arrays["id"].tolist() == [0, 1]
    assert pvlight.measure(geojson(tmp_path / "a.geojson", [{}, {}])).arrays["id"].tolist() == [1, 2]


def test_a_new_array_is_not_numbered_after_an_id_that_only_looks_like_a_number():
    assert pvlight.measure(ROOFS.assign(id=["1e5", None])).arrays["id"].tolist() == ["1e5", "1"]


def test_a_naming_field_of_lists_gives_their_items(tmp_path):
    addresses = [["Mill Lane", "1"], ["Mill Lane", "3"]]
    path = geojson(tmp_path / "a.geojson", [{"properties": {"address": one}} for one in addresses])
    pv_map = pvlight.measure(
        ROOFS, buildings=path, building_field="address", zones=ROOFS.assign(name=addresses), zone_field="name"
    )
    assert (
        pv_map.buildings["building"].tolist()
        == pv_map.zones["zone"].tolist()
        == ["Mill Lane, 1", "Mill Lane, 3"]
    )


@pytest.mark.parametrize(("column", "separator"), [("geometry", ","), ("the_geom", ";"), ("WKT", ",")])
def test_a_csv_file_is_read_with_its_usual_names_for_the_shapes(tmp_path, column, separator):
    ROOFS.assign(name=["007", "b"]).to_wkt().rename(columns={"geometry": column}).to_csv(
        tmp_path / "a.csv", sep=separator, index=False
    )
    arrays = pvlight.measure(tmp_path / "a.csv", source_crs=CRS).arrays
    assert arrays[["name", "area_m2"]].round().to_numpy().tolist() == [["007", 32], ["b", 32]]


def test_a_kml_file_is_read_from_its_one_folder_with_shapes(tmp_path):
    corners = " ".join(f"{x},{y}" for x, y in ROOFS.to_crs(4326).geometry[0].exterior.coords)
    ring = f"<outerBoundaryIs><LinearRing><coordinates>{corners}</coordinates></LinearRing></outerBoundaryIs>"
    roofs = f"<Folder><name>roofs</name><Placemark><Polygon>{ring}</Polygon></Placemark></Folder>"
    folders = f"<Folder><name>places</name>{roofs}</Folder><Folder><name>trash</name></Folder>"
    (path := tmp_path / "a.kml").write_text(
        f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{folders}</Document></kml>'
    )
    assert pvlight.measure(path).summary["area_m2"] == pytest.approx(32, abs=0.01)


def city_model(path):
    face = (
        "<gml:surfaceMember><gml:Polygon><gml:exterior><gml:LinearRing>"
        '<gml:posList srsDimension="3">0 0 9 8 0 9 8 4 9 0 0 9</gml:posList>'
        "</gml:LinearRing></gml:exterior></gml:Polygon></gml:surfaceMember>"
    )
    path.write_text(
        '<CityModel xmlns="http://www.opengis.net/citygml/2.0" xmlns:gml="http://www.opengis.net/gml" '
        'xmlns:bldg="http://www.opengis.net/citygml/building/2.0"><cityObjectMember><bldg:Building>'
        f"<bldg:lod2Solid><gml:Solid><gml:exterior><gml:CompositeSurface>{face}{face}</gml:CompositeSurface>"
        "</gml:exterior></gml:Solid></bldg:lod2Solid></bldg:Building></cityObjectMember></CityModel>"
    )


def multipatch(path):
    triangles = [shapely.MultiPolygon(list(shapely.delaunay_triangles(one).geoms)) for one in ROOFS.geometry]
    frame(shapely.force_3d(triangles, 9)).to_file(path, layer_options={"SHPT": "MULTIPATCH"})


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.gml", city_model, "CityGML.*2D footprints"),
        ("a.shp", multipatch, "multipatch.*2D footprints"),
        ("a.parquet", lambda path: path.write_bytes(b"PAR1"), "Parquet.*GeoPackage"),
        ("a.csv", lambda path: path.write_text("name,shape\na,b\n"), "WKT"),
    ],
)
def test_a_form_that_is_not_read_is_named_with_its_cure(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=message):
        pvlight.measure(tmp_path / name, source_crs=CRS)


@pytest.mark.parametrize("scatter_m", [0, 0.3])
def test_hundreds_of_copies_of_a_polygon_count_as_their_union(scatter_m):
    offsets = np.random.default_rng(0).normal(0, scatter_m, (400, 2))
    copies = frame([area(x, y, x + 8, y + 4) for x, y in offsets])
    with pytest.warns(PvlightWarning, match="399 polygon.* overlap"):
        arrays = pvlight.measure(copies).arrays
    assert arrays.union_all().area == pytest.approx(arrays.area.sum(), rel=1e-4)
    assert arrays.area.sum() == pytest.approx(copies.union_all().area, rel=0.01)
