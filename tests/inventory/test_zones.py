import csv
import json

import pytest
import shapely
from pyproj import Transformer

from pvlight import IncompleteError, InputError, PvlightWarning, read_map, vectorize
from tests.helpers import FLAT_400, box_mask, read_arrays, read_json, save_raster, save_sheets

pytestmark = pytest.mark.usefixtures("undrawn")
# From x = 2 to 10 m, 32 m²; from 10 to 15 m, 10 m²; from 0.5 to 2.5 m, 4 m².
MASK = box_mask() + box_mask(rows=(80, 100), columns=(100, 150)) + box_mask(rows=(95, 115), columns=(5, 25))


def strip(west, east):
    return shapely.box(680_000 + west, 5_399_988, 680_000 + east, 5_400_000)


def save_zones(folder, zones):
    to_degrees = Transformer.from_crs(25832, 4326, always_xy=True).transform
    features = [
        {
            "type": "Feature",
            "properties": {"name": name},
            "geometry": shapely.transform(shape, to_degrees, interleaved=False).__geo_interface__,
        }
        for name, shape in zones
    ]
    (folder / "zones.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return folder / "zones.geojson"


@pytest.fixture
def by_zones(tmp_path):
    """Maps MASK into ``tmp_path``, by a file of zones or by pairs of a name and a polygon."""

    def run(zones, image=None, **options):
        image = image or save_raster(tmp_path / "a.tif", MASK)
        zones = save_zones(tmp_path, zones) if isinstance(zones, list) else zones
        options = {"zone_field": "name", "formats": ["geojson", "csv"], **FLAT_400} | options
        return vectorize(image, mask=True, zones=zones, out=tmp_path, **options)

    return run


def rows(path, columns=6):  # The further columns are for a checked map.
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row[:columns] for row in csv.reader(file)][1:]


def test_each_array_counts_for_the_zone_that_holds_most_of_it_and_the_totals_add_up(by_zones, tmp_path):
    by_zones([("Süd", strip(7, 24)), ("Nord", strip(2.2, 7)), ("far", strip(500, 510))])
    assert [one["zone"] for one in read_arrays(tmp_path)[1]] == ["Nord", "Süd", None]
    assert rows(tmp_path / "zones.csv") == [
        ["Süd", "1", "10.0", "5", "2.0", str(round(9 / 17, 3))],
        ["Nord", "1", "32.0", "16", "6.4", "1.0"],
        ["far", "", "", "", "", "0.0"],
        ["(no zone)", "1", "4.0", "2", "0.8", ""],
    ]
    summary = read_json(tmp_path / "summary.json")
    assert [summary[key] for key in ("arrays", "area_m2", "modules", "kwp")] == [
        3,
        pytest.approx(46),
        23,
        9.2,
    ]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("-2+3", "'-2+3"),
        ('a;"b",\nc', 'a;"b",\nc'),
        ("09162000", "09162000"),
        ("12-01-05", "12-01-05"),
        ("1e5", "1e5"),
        ("nan", "nan"),
        (9162, "9162"),
    ],
)
def test_names_stay_text(by_zones, tmp_path, name, cell):
    by_zones([(name, strip(0, 16)), (None, strip(16, 17))])
    assert [row[0] for row in rows(tmp_path / "zones.csv")] == [cell, "(no name)"]
    assert all(cell in row for row in rows(tmp_path / "arrays.csv", None))
    assert {one["zone"] for one in read_arrays(tmp_path)[1]} == {str(name)}
    stored = read_map(tmp_path)
    assert {stored.zones["zone"][0], *stored.arrays["zone"]} == {str(name)}


def test_polygons_of_one_name_are_one_zone_and_overlapping_zones_count_an_array_once(by_zones, tmp_path):
    with pytest.warns(PvlightWarning, match="2 arrays lie in several"):
        by_zones([("a", strip(0, 5)), ("a", strip(5, 10)), ("all", strip(0, 16))])
    assert [row[:2] for row in rows(tmp_path / "zones.csv")] == [["a", "2"], ["all", "1"]]


def test_a_polygon_that_is_in_the_file_twice_holds_no_more_than_once(by_zones, tmp_path):
    by_zones([("a", strip(3, 5.5)), ("a", strip(3, 5.5)), ("b", strip(5.5, 9.5))])
    assert [row[:2] for row in rows(tmp_path / "zones.csv")] == [["a", "0"], ["b", "1"], ["(no zone)", "2"]]
    by_zones([("a", strip(3, 6)), ("b", strip(3, 6))])
    assert [row[1] for row in rows(tmp_path / "zones.csv")] == ["0", "0", "3"]


def test_an_unreadable_sheet_is_not_mapped_share(by_zones, tmp_path):
    sheet = save_sheets(tmp_path / "sheets", MASK, size=(120, 40)) / "0_1.tif"
    sheet.write_bytes(sheet.read_bytes()[:1000])
    with pytest.warns(PvlightWarning, match=r"0_1\.tif"), pytest.raises(IncompleteError):
        by_zones([("a", strip(0, 16))], sheet.parent)
    assert rows(tmp_path / "zones.csv")[0][-1] == "0.75"


def test_an_area_of_adjoining_parcels_in_degrees_cuts_no_array(by_zones, tmp_path):
    # Their corners lie on each other's edges, which rounding turns into slivers.
    quarters = [shapely.clip_by_rect(strip(6, 16), 0, y, 1e7, y + 6) for y in (5_399_988, 5_399_994)]
    parcels = save_zones(tmp_path, [("a", shape) for shape in (strip(0, 6), *quarters)])
    by_zones(parcels, aoi=parcels)
    assert [len(shapely.get_coordinates(one)) for one in read_arrays(tmp_path)[0]] == [5, 5, 5]
    assert read_json(tmp_path / "summary.json")["aoi"] == "zones.geojson"


def test_without_arrays_every_zone_has_zeros(by_zones, tmp_path):
    by_zones([("a", strip(0, 16))], save_raster(tmp_path / "a.tif", 0 * MASK))
    assert rows(tmp_path / "zones.csv") == [["a", "0", "0.0", "0", "0.0", "1.0"]]


@pytest.mark.parametrize(
    ("west", "field", "message"),
    [(0, "NAME", "which has: name"), (0, None, "which has: name"), (900, "name", "outside")],
)
def test_unusable_zones_are_named(by_zones, west, field, message):
    with pytest.raises(InputError, match=message):
        by_zones([("a", strip(west, west + 16))], zone_field=field)


def test_a_damaged_polygon_is_never_dropped_in_silence(by_zones, tmp_path):
    path = save_zones(tmp_path, [("a", strip(0, 9)), ("b", strip(9, 16))])
    zones = read_json(path)
    corner = zones["features"][1]["geometry"]["coordinates"][0][1]
    corner[0] = None
    path.write_text(json.dumps(zones))
    with pytest.warns(PvlightWarning, match=r"missing or damaged\. The first is number 2"):
        by_zones(path)
    corner[0] = float("inf")
    path.write_text(json.dumps(zones))
    with pytest.raises(InputError, match="Feature 2 of"):
        by_zones(path)
