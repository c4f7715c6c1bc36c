"""``measure``."""

import json

import ezdxf
import geopandas
import pandas
import pytest
import shapely
from pyproj import Geod

import pvlight
from pvlight import InputError, PvlightWarning
from tests.helpers import FLAT_400, FLAT_400_FLAGS, RELEASED, read_json
from tests.review.town import CRS, area, frame

ROOFS = [area(0, 0, 8, 4), shapely.MultiPolygon([area(20, 0, 22, 4), area(30, 0, 33, 4)])]


@pytest.mark.parametrize("crs", [CRS, "EPSG:4326", "EPSG:3857", "EPSG:31468"])
def test_areas_are_those_on_the_ellipsoid_in_any_system(crs):
    roofs = frame(ROOFS)
    true = [abs(Geod(ellps="WGS84").geometry_area_perimeter(one)[0]) for one in roofs.to_crs(4326).geometry]
    arrays = pvlight.measure(roofs.to_crs(crs), tilt_deg=60).arrays
    assert arrays["area_m2"].tolist() == pytest.approx(true, abs=0.002)
    assert arrays["modules"].tolist() == [33, 20]  # 64 and 40 m² of surface, in modules of 1.953 m²
    assert arrays.to_crs(CRS).hausdorff_distance(roofs).max() < 0.002


def test_measuring_a_maps_own_arrays_gives_that_map_and_its_zones():
    released = pvlight.read_map(RELEASED / "map")
    again = pvlight.measure(RELEASED / "map/arrays.gpkg", zones=RELEASED / "zones.geojson", zone_field="name")
    pandas.testing.assert_frame_equal(
        again.arrays.drop(columns="geometry"), released.arrays.drop(columns="geometry"), atol=0.011
    )
    assert again.zones["kwp"].tolist() == released.zones["kwp"].tolist()
    assert (again.summary["kwp"], again.summary["interval_method"]) == (released.summary["kwp"], None)


@pytest.mark.parametrize("kind", ["gpkg", "geojson", "csv"])
def test_ids_and_fields_are_kept_and_a_field_that_the_map_needs_is_renamed(command_line, tmp_path, kind):
    frame(ROOFS, ID=["b-7", "=a"], Straße=["Ost", None], KWP=[9.9, 1.5]).to_file(tmp_path / "a.gpkg")
    command_line("measure", tmp_path / "a.gpkg", tmp_path / "out", "--format", f"{kind},dxf", *FLAT_400_FLAGS)
    arrays = pvlight.read_map(tmp_path / "out").arrays
    assert arrays[["id", "kwp", "KWP_given"]].to_numpy().tolist() == [["b-7", 6.4, 9.9], ["=a", 4.0, 1.5]]
    assert arrays["Straße"].fillna("").tolist() == ["Ost", ""]
    assert read_json(tmp_path / "out/summary.json")["kwp"] == 10.4
    assert len(ezdxf.readfile(tmp_path / "out/arrays.dxf").query("LWPOLYLINE")) == 3


def test_a_features_own_number_is_its_id_and_a_new_polygon_gets_the_next(tmp_path):
    collection = json.loads(frame(ROOFS).to_crs(4326).to_json())
    for feature, number in zip(collection["features"], (40, 12), strict=True):
        feature["id"] = number
    (tmp_path / "a.geojson").write_text(json.dumps(collection))
    assert pvlight.measure(tmp_path / "a.geojson", **FLAT_400).arrays.set_index("id")[
        "modules"
    ].to_dict() == {
        40: 16,
        12: 10,
    }
    assert pvlight.measure(frame(ROOFS, id=[None, 5])).arrays["id"].tolist() == [6, 5]


def test_overlapping_polygons_count_once():
    with pytest.warns(PvlightWarning, match="2 polygon.* overlap"):
        pv_map = pvlight.measure(frame([ROOFS[0], ROOFS[0], area(6, 0, 10, 4), area(10, 0, 12, 4)]))
    assert pv_map.arrays[["id", "area_m2"]].round().to_numpy().tolist() == [[1, 32], [3, 8], [4, 8]]
    assert "overlap" in pv_map.summary["warnings"][0]


def test_polygons_without_a_system_need_one_to_be_named():
    with pytest.raises(InputError, match="--source-crs"):
        pvlight.measure(ROOFS[0])
    assert pvlight.measure(frame(ROOFS).set_crs(None, allow_override=True), source_crs=CRS).summary[
        "area_m2"
    ] == pytest.approx(52, abs=0.01)


def test_fields_whose_names_clash_are_all_kept_and_integers_with_gaps_stay_integers(tmp_path):
    fields = {"kwp": [1, 2], "kwp_given": [3, 4], "Name": ["a", "b"], "name": ["c", "d"], "house": [7, None]}
    roofs = shapely.box([680_000, 680_020], 5_400_000, [680_008, 680_028], 5_400_004)
    pvlight.measure(geopandas.GeoDataFrame(fields, geometry=roofs, crs=25832), **FLAT_400).write(
        tmp_path, ["gpkg", "csv"]
    )
    first = pvlight.read_map(tmp_path).arrays.iloc[0]
    assert first[["kwp", "kwp_given", "kwp_given_given", "Name", "name_given"]].tolist() == [
        6.4,
        1,
        3,
        "a",
        "c",
    ]
    assert ",7," in (tmp_path / "arrays.csv").read_text("utf-8")


@pytest.mark.filterwarnings("ignore:.*names no coordinate system")
def test_a_table_of_zones_in_degrees_is_refused_with_a_cure_that_works(tmp_path):
    table = frame([area(-5, -5, 15, 10)], name=["west"]).to_crs(4326).to_wkt()
    options = {"zones": tmp_path / "zones.csv", "zone_field": "name"}
    table.to_csv(options["zones"], index=False)
    with pytest.raises(InputError, match=r"longitudes and latitudes.* column crs"):
        pvlight.measure(frame(ROOFS), **options)
    table.assign(crs="EPSG:4326").to_csv(options["zones"], index=False)
    assert pvlight.measure(frame(ROOFS), **options).arrays["zone"].fillna("").tolist() == ["west", ""]
