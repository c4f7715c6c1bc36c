"""Holding a map against a register: the matches, the statuses, and the files that registers come in."""

import warnings

import numpy as np
import pandas
import pyogrio
import pytest
import shapely
from pandas.testing import assert_frame_equal

import pvlight
from benchmarks.terraces import town
from pvlight import InputError, PvlightWarning
from pvlight.inventory.totals import totals_text
from tests.helpers import FLAT_400
from tests.review.town import CRS, NORTH, TRUTH, WEST, area, checked, frame, mapped

pytestmark = [
    pytest.mark.filterwarnings("error::pvlight.PvlightWarning", "error::RuntimeWarning"),
    pytest.mark.usefixtures("undrawn"),
]


def point(east, south):
    return shapely.Point(WEST + east, NORTH - south)


def held(arrays, places, kwp, **options):
    """The map of ``arrays`` against a register. At its assumptions, 5 m² have about 1 kWp."""
    register = frame(places, kwp=kwp, id=[f"p{row}" for row in range(len(kwp))])
    return pvlight.measure(frame(arrays), register=register, register_field="kwp", **FLAT_400, **options)


def findings(pv_map):
    return pv_map.register[["status", "arrays"]].fillna("").to_numpy().tolist()


def test_each_entry_and_each_unregistered_array_has_its_status_and_the_matches_value_the_rest(tmp_path):
    arrays = [area(x, 50, x + 10, 54) for x in range(20, 380, 60)]
    places = [*(point(x + 5, 60) for x in range(20, 320, 60)), point(200, 200), point(600, 50), None]
    register = frame(places, kwp=[6, 6, 6, 6, 18, 7, 8, 9], ID=["007", "1e5", *"cdefgh"], status=["on"] * 8)
    pv_map = mapped(tmp_path, arrays, register=register, register_field="kwp", out=tmp_path / "map")
    table = pv_map.register
    assert table["status"].tolist() == [
        *["matched"] * 4,
        "other_size",
        "not_seen",
        *["not_searched"] * 2,
        "unregistered",
    ]
    assert table["difference_kwp"].tolist() == pytest.approx(
        [0, 0, 0, 0, -12, -7, np.nan, np.nan, 6], abs=0.01, nan_ok=True
    )
    assert table.loc[0, ["plant", "array", "distance_m", "status_given"]].tolist() == ["007", "1", 6, "on"]
    assert table.loc[5, ["x", "y"]].tolist() == pytest.approx([WEST + 200, NORTH - 200], abs=1e-3)
    assert pv_map.arrays["register_status"].tolist() == [*["matched"] * 4, "other_size", "unregistered"]
    counts = {"matched": 4, "other_size": 1, "not_seen": 1, "not_searched": 2, "unregistered": 1}
    sums = {"registered_kwp": 49, "unregistered_kwp": 6, "not_seen_kwp": 7, "other_size_kwp": -12}
    assert pv_map.summary["register"] == counts | sums | {
        "wp_per_m2": 150,
        "without_position": 1,
        "at_centre": 0,
        "at_edge": 0,
        "unplaced_kwp": 9,
    }

    stored = pvlight.read_map(tmp_path / "map")
    assert_frame_equal(stored.register, table, check_dtype=False)
    assert stored.arrays["plant"].tolist()[:2] == ["007", "1e5"]
    assert_frame_equal(pvlight.measure(stored).register, table)


def test_a_point_nearer_to_the_neighbours_array_leaves_it_to_the_neighbour():
    arrays = [area(0, 0, 5, 6), area(12, 0, 17, 6)]
    assert findings(held(arrays, [point(11, 3), point(25, 3)], [6, 6])) == [
        ["matched", "1"],
        ["matched", "2"],
    ]


def test_size_decides_between_two_arrays_in_reach():
    arrays = [area(0, 0, 5, 3), area(12, 0, 18, 8)]
    assert findings(held(arrays, [point(6, 3)], [9.6])) == [["matched", "2"], ["unregistered", "1"]]


def test_the_building_decides_between_arrays_of_one_size():
    # Each point is in its own house, at the far end from its array.
    houses = frame([area(x, 0, x + 12, 8) for x in range(0, 72, 12)], name=list("abcdef"))
    arrays, places = (
        [area(x + 1, 1, x + 5, 7) for x in range(0, 72, 12)],
        [point(x + 10.5, 4) for x in range(0, 60, 12)],
    )
    assert findings(held(arrays, places, [4.9] * 5))[-1] != ["unregistered", "6"]
    pv_map = held(arrays, places, [4.9] * 5, buildings=houses, building_field="name")
    assert pv_map.register["building"].tolist() == list("abcdef")
    assert pv_map.buildings["register_status"].tolist() == [*["matched"] * 5, "unregistered"]


@pytest.mark.parametrize(
    "arrays",
    [
        [area(0, 0, 8, 4), area(0, 6, 7, 10)],
        [area(0, 0, 8, 4), area(22, 0, 29, 4)],
        [area(0, 0, 11, 5), area(11.5, 0, 13, 2), area(0, 5.5, 1.5, 7)],
        [area(0, 3 * row, 60, 3 * row + 2) for row in range(40)],
        [area(0, 105 * row, 900, 105 * row + 100) for row in range(8)],
    ],
    ids=["two faces", "house and barn", "fragments", "rows in a field", "solar park"],
)
def test_a_plant_may_be_several_arrays(arrays):
    table = held(arrays, [point(10, 2)], [shapely.area(arrays).sum() / 5]).register
    assert table["status"].tolist() == ["matched"]
    assert len(table["arrays"][0].split("; ")) == len(arrays)


@pytest.mark.parametrize("offsets", [(0, 0, 0), (0, 9), (-6, 4, 8)])
def test_a_roof_may_hold_several_plants(offsets):
    kwp = np.arange(len(offsets)) + 4.0
    table = held([area(0, 0, kwp.sum(), 5)], [point(5 + x, 7) for x in offsets], kwp).register
    assert set(table["status"]) == {"matched"}
    assert table["area_m2"].tolist() == pytest.approx(5 * kwp, abs=0.01)


def test_a_large_building_reaches_its_far_arrays():
    hall, arrays = frame([area(0, 0, 200, 40)], name=["hall"]), [area(90, 5, 120, 35), area(160, 5, 190, 35)]
    assert findings(held(arrays, [point(2, 20)], [360], buildings=hall, building_field="name")) == [
        ["matched", "1; 2"]
    ]


def test_a_polygon_takes_the_arrays_on_it_and_not_the_one_beside_it():
    arrays = [area(1, 1, 7, 5), area(30, 1, 35, 5), area(41, 1, 52, 5)]
    assert findings(held(arrays, [area(0, 0, 40, 10)], [9])) == [["matched", "1; 2"], ["unregistered", "3"]]


@pytest.mark.parametrize("count", [4, 30])
def test_entries_at_a_towns_centre_are_counted_and_take_no_array(count):
    pv_map = held(
        [area(0, 0, 6, 5), area(14, 0, 20, 5)], [point(-8, 2), *[point(10, 2)] * count], [6] * (1 + count)
    )
    assert findings(pv_map) == [["matched", "1"], *[["not_searched", ""]] * count, ["unregistered", "2"]]
    assert pv_map.summary["register"]["at_centre"] == count


def test_an_entry_without_a_power_is_matched_by_its_place_and_implies_nothing():
    pv_map = held([area(0, 0, 6, 5), area(100, 0, 106, 5)], [point(3, 2), point(103, 2)], [None, 30])
    assert findings(pv_map) == [["matched", "1"], ["other_size", "2"]]
    assert pv_map.summary["register"]["wp_per_m2"] is None


def test_an_array_that_the_maps_edge_cuts_is_not_too_small(tmp_path):
    register = frame([point(395, 52), point(105, 52)], kwp=[20, 20])
    arrays = [area(390, 50, 400, 54), area(100, 50, 110, 54)]
    pv_map = mapped(tmp_path, arrays, register=register, register_field="kwp")
    assert pv_map.register["status"].tolist() == ["matched", "other_size"]
    assert pv_map.register["difference_kwp"].isna().tolist() == [True, False]
    assert "edge" in pv_map.register["not_compared_because"][0]
    assert "searched ground cuts their arrays: 1." in totals_text(pv_map.summary)


@pytest.mark.parametrize(("off_m", "status"), [(0, "not_seen"), (10, "not_searched")])
def test_an_inexact_registers_plant_may_have_its_array_just_beyond_the_edge(tmp_path, off_m, status):
    register = frame([point(100 - off_m, 52), point(397, 200), point(385, 300)], kwp=[8, 8, 8])
    pv_map = mapped(tmp_path, [area(100, 50, 110, 54)], register=register, register_field="kwp")
    assert pv_map.register["status"].tolist() == ["matched", status, "not_seen"]


def test_an_array_that_the_maps_edge_cuts_does_not_value_the_others(tmp_path):
    # The hall has 600 m², of which 450 are on the map.
    register = frame([point(105, 52), point(390, 200)], kwp=[7.2, 108])
    arrays = [area(100, 50, 110, 54), area(200, 50, 210, 54), area(370, 195, 400, 210)]
    figures = mapped(tmp_path, arrays, register=register, register_field="kwp").summary["register"]
    assert [figures["wp_per_m2"], figures["unregistered_kwp"]] == pytest.approx([180, 7.2], rel=0.01)


@pytest.mark.parametrize(
    ("off_m", "kwp", "status"), [(25, 1200, "matched"), (60, 1200, "matched"), (25, 9, "not_seen")]
)
def test_a_large_plant_reaches_farther_than_a_small_one(off_m, kwp, status):
    assert held([area(0, 0, 100, 60)], [point(-off_m, 10)], [kwp]).register["status"][0] == status


def test_many_plants_at_one_address_take_the_roof_that_has_just_their_power():
    table = held([area(0, 0, 30, 20)], [point(10, 10)] * 12, [10] * 12).register
    assert table["status"].tolist() == ["matched"] * 12


def test_a_plant_whose_arrays_are_under_the_minimum_area_is_still_seen():
    arrays = [
        area(0, 0, 5, 4),
        area(100, 0, 108, 4),
        area(100, 5, 106, 9),
        area(200, 0, 205, 4),
        area(300, 0, 301, 2),
    ]
    pv_map = held(arrays, [point(2, 2), point(102, 2), point(300, 2)], [4, 11.2, 8], min_area_m2=30)
    assert findings(pv_map) == [["matched", ""], ["matched", "2"], ["not_seen", ""]]
    assert pv_map.register["area_m2"].tolist() == pytest.approx([20, 56, 0], abs=0.01)


def test_the_minimum_area_changes_no_plant_of_a_checked_map(tmp_path):
    register = frame(TRUTH.centroid, kwp=TRUTH.area / 5)
    pv_map = mapped(tmp_path, register=register, register_field="kwp")
    before = pvlight.estimate(pv_map, checked(pvlight.draw_sample(pv_map, plots=60)))
    after = pvlight.measure(before, min_area_m2=30)
    assert after.arrays.empty
    assert after.register["status"].tolist() == before.register["status"][: len(register)].tolist()


def test_the_list_of_buildings_has_their_plants_and_no_id_that_the_footprints_lack(tmp_path):
    frame([area(0, 0, 12, 8), area(50, 0, 62, 8)], egid=["a", "b"]).to_file(tmp_path / "houses.gpkg")
    options = {"buildings": tmp_path / "houses.gpkg", "building_field": "egid"}
    table = held([area(1, 1, 11, 6), area(51, 1, 56, 6)], [point(5, 3)] * 2, [6, 4], **options).buildings
    assert table.loc[0, ["plants", "register_kwp"]].tolist() == ["p0; p1", 10]
    assert table.loc[1, ["plants", "register_kwp"]].isna().all()
    assert "id" not in table


@pytest.mark.parametrize("name", ["houses.gpkg", "houses.geojson", "houses.shp"])
def test_the_footprints_own_field_id_is_kept_even_if_it_counts_the_rows(tmp_path, name):
    frame([area(0, 0, 12, 8), area(50, 0, 62, 8)], id=[1, 2], egid=["a", "b"]).to_file(tmp_path / name)
    pv_map = pvlight.measure(frame([area(51, 1, 56, 6)]), buildings=tmp_path / name, building_field="egid")
    assert pv_map.buildings.loc[0, ["building", "id"]].tolist() == ["b", "2"]


def test_a_map_without_arrays_sees_no_plant(tmp_path):
    register = frame([point(50, 50)], kwp=[5])
    assert findings(mapped(tmp_path, [], register=register, register_field="kwp")) == [["not_seen", ""]]


@pytest.mark.parametrize(
    ("side_m", "count", "power", "unit"),
    [(5, 3, 5000, "W"), (5, 12, 5000, "W"), (5, 3, 0.005, "MW"), (100, 2, 2, "MW")],
)
def test_a_power_in_another_unit_is_refused_by_name(side_m, count, power, unit):
    starts = np.arange(count) * 8 * side_m
    with pytest.raises(InputError, match=f"field kwp .* in {unit}, where kWp"):
        held([area(x, 0, x + side_m, side_m) for x in starts], [point(x, 0) for x in starts], [power] * count)


def test_nine_in_ten_matches_are_right_among_terraced_houses():
    terraces = town(300, pv_share=0.4, seed=0, odd_share=0.02)
    table = pvlight.measure(terraces.arrays, register=terraces.plants, register_field="kwp").register
    assert terraces.right_share(table) > 0.9
    assert terraces.nearest_share() < 0.75


def test_footprints_do_no_harm_where_the_points_ignore_them():
    one = town(500, pv_share=1, seed=1)
    options = {"buildings": one.houses, "building_field": "name"}
    table = pvlight.measure(one.arrays, register=one.plants, register_field="kwp", **options).register
    assert one.right_share(table) > 0.925  # That is the share without footprints.


ARRAYS = frame([area(0, 0, 8, 6), area(100, 0, 180, 80), area(250, 0, 255, 5)])
# In degrees, these are 4 m east and south of the first two arrays' top left corners.
CLEAN = (
    "name,longitude,latitude,kWp\nMühle,11.447752,48.726972,9.8\n007,11.449111,48.726943,1250.5\nnone,,,3\n"
)


def from_text(tmp_path, text, **options):
    (path := tmp_path / "register.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return pvlight.measure(ARRAYS, register=path, register_field="kWp", **options).register


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff"
        + CLEAN.replace(",", ";")
        .replace(".", ",")
        .replace("1250", "1.250")
        .replace("\n", "\r\n;;;\r\n  \r\n\r\n"),
        CLEAN.replace(",", "\t").replace("9.8", "9,8").replace("1250.5", "1 250,5"),
        CLEAN.replace("1250.5", '"1,250.5"').replace(",,,", ",0,0,"),
        CLEAN.replace("longitude,latitude", "Koordinate: Längengrad (WGS84),Koordinate: Breitengrad (WGS84)"),
        CLEAN.replace("longitude,latitude", "POINT_X,POINT_Y").replace(",,,", ",n/a,n/a,"),
        CLEAN.replace("longitude,latitude", "xlong,ylat").replace(",,,", ",-9999,-9999,"),
        CLEAN + "Sum,,,1263.3\n",
    ],
    ids=[
        "clean",
        "German Excel",
        "tabs",
        "thousands and zeros",
        "long headers",
        "x and y",
        "American",
        "sum",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_result(tmp_path, text):
    table = from_text(tmp_path, text)
    assert table[["status", "plant", "name", "register_kwp"]].astype(object).fillna(
        0
    ).to_numpy().tolist() == [
        ["matched", "1", "Mühle", 9.8],
        ["matched", "2", "007", 1250.5],
        ["not_searched", "3", "none", 3],
        ["unregistered", 0, 0, 0],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("9.8", "9.8 kW"), "entry 1 has '9.8 kW'"),
        (CLEAN.replace("kWp", "power"), "--register-field must name .* power"),
        ("Plants of 2024,,,\n" + CLEAN, "first row must be its header"),
        (CLEAN.replace("longitude", "where"), "which of its columns hold the coordinates"),
        (CLEAN.replace("longitude,latitude", "latitude,longitude"), "swapped"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        ("zip_lon,zip_lat,site_lon,site_lat,kWp\n11,48,11.4,48.7,9\n", "Rename the two that do"),
        ("place,kWp\nPOINT (11.4 48.7),9\n", "name it WKT"),
        ("lon,lat,kWp\n" + "11.448,48.727,9\n" * 10, "at most 3 decimals"),
        ('x,y,kWp,crs\n680004,5399996,"1,200",25832\n', "decimals or thousands"),
        ("x,y,kWp,crs\n680004,5399996,9,25833\n", "outside the map.*--register-crs"),
        ("x,y,kWp\n,,9\n", "No entry .* has a position"),
        ("x,y,kWp\n", "has no entry"),
    ],
)
def test_a_table_that_is_unclear_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        from_text(tmp_path, text)


def test_coordinates_in_metres_are_in_the_maps_system_unless_another_is_named(tmp_path):
    with pytest.warns(PvlightWarning, match="taken to be in the map's"):
        assert from_text(tmp_path, "x;y;kWp\n680004;5399996;9,8\n")["status"][0] == "matched"
    east = frame([point(4, 4)]).to_crs(25833).geometry
    table = pandas.DataFrame({"Rechtswert": east.x, "Hochwert": east.y, "kWp": 9.8})
    pv_map = pvlight.measure(ARRAYS, register=table, register_field="kWp", register_crs="EPSG:25833", crs=CRS)
    assert pv_map.register.loc[0, ["status", "x"]].tolist() == ["matched", pytest.approx(WEST + 4, abs=0.01)]


def test_a_workbook_whose_cells_are_all_text_is_read(tmp_path):
    cells = {"id": ["007"], "Lon": ["11,447752"], "Lat": ["48,726972"], "kWp": ["9,8"]}
    pyogrio.write_dataframe(pandas.DataFrame(cells), tmp_path / "a.xlsx")
    table = pvlight.measure(ARRAYS, register=tmp_path / "a.xlsx", register_field="kWp").register
    assert table.loc[0, ["status", "plant", "register_kwp"]].tolist() == ["matched", "007", 9.8]


@pytest.mark.parametrize(
    "text",
    [
        "Installer longitude,Installer latitude,X,Y,kWp\n11.46,48.73,11.447752,48.726972,9.8\n",
        "X_WGS,Y_WGS,Taux d'y accéder,kWp\n11.447752,48.726972,1,9.8\n",
        "WKT,kWp\nPOINT (11.447752 48.726972),9.8\n",
    ],
)
def test_the_plants_own_coordinates_are_found_among_others(tmp_path, text):
    assert from_text(tmp_path, text)["status"][0] == "matched"


@pytest.mark.parametrize(
    ("header", "plant"),
    [
        ("MaStR-Nr. der Einheit", "007"),
        ("EinheitMastrNummer", "007"),
        ("xtf_id", "007"),
        ("Telefonnummer", "2"),
    ],
)
def test_a_first_column_that_is_headed_as_a_key_names_the_plants(tmp_path, header, plant):
    assert from_text(tmp_path, CLEAN.replace("name", header))["plant"][1] == plant


def test_degrees_on_another_datum_are_warned_of_once_and_a_placeholder_is_no_position():
    arrays = frame([shapely.box(560_000, 4_180_000, 560_008, 4_180_005)]).set_crs(26910, allow_override=True)
    (place,) = arrays.centroid.to_crs(4326)
    table = pandas.DataFrame({"lon": [place.x, -1], "lat": [place.y, -1], "kwp": 7})
    with warnings.catch_warnings(action="ignore"):
        summary = pvlight.measure(arrays, register=table, register_field="kwp").summary
    assert (summary["register"]["matched"], summary["register"]["without_position"]) == (1, 1)
    assert len(summary["warnings"]) <= 1  # There is none if PROJ has the grid.


# Of these 30 arrays of 40 m² at 180 Wp/m², the last ten are in no register.
STREET = frame([area(x, 0, x + 10, 4) for x in range(0, 3000, 100)])
PLANTS = frame(STREET.centroid[:20], system_id=[f"p{row}" for row in range(20)], kwp=7.2)


def warned(register, message):
    with pytest.warns(PvlightWarning, match=message):
        return pvlight.measure(STREET, register=register, register_field="kwp").summary


@pytest.mark.parametrize("repeats", [PLANTS, PLANTS[:3].assign(owner="another")], ids=["twice", "a join"])
def test_an_entry_that_is_repeated_counts_once(repeats):
    figures = warned(pandas.concat([PLANTS, repeats]), f"{len(repeats)} entries .* repeat the system_id")[
        "register"
    ]
    assert [figures[name] for name in ("matched", "wp_per_m2", "unregistered_kwp")] == pytest.approx(
        [20, 180, 72], rel=0.01
    )


def test_equal_rows_without_a_key_are_named():
    warned(pandas.concat([PLANTS, PLANTS[:2]]).drop(columns="system_id"), "2 entries .* first entry 21")


@pytest.mark.parametrize(
    ("register", "matched"),
    [
        (PLANTS.assign(kwp=23), 0),
        (PLANTS.assign(kwp=2.6), 0),
        (pandas.concat([PLANTS, PLANTS[:14].assign(kwp=5)]), 6),
    ],
    ids=["modules", "far too little", "batteries"],
)
def test_a_power_that_no_modules_have_values_nothing(register, matched):
    summary = warned(register, "Wp for each m² of PV, where plants have 80 to 280")
    assert (summary["register"]["wp_per_m2"], summary["register"]["matched"]) == (None, matched)
    assert summary["register"]["unregistered_kwp"] == pytest.approx(summary["kwp"] / 3, abs=0.1)


def test_a_register_that_is_shifted_as_a_whole_is_moved_back_where_it_would_fit_by_chance():
    one = town(300, 0.6, seed=1, offset_m=5)
    shifted = one.plants.set_geometry(one.plants.translate(30, -40))
    with pytest.warns(PvlightWarning, match="all about (49|50|51) m off the arrays"):
        table = pvlight.measure(one.arrays, register=shifted, register_field="kwp").register
    assert (table["status"] == "matched").all()
    assert one.right_share(table) > 0.95
    assert table["x"].to_numpy() == pytest.approx(one.plants.geometry.x, abs=1.1)


def test_an_estate_of_equal_houses_shows_no_shift():
    houses = [area(x, y, x + 10, y + 4) for y in range(0, 560, 40) for x in range(0, 800, 40)]
    figures = held(houses[:200], shapely.centroid(houses[80:]), [8] * 200).summary["register"]
    assert (figures["matched"], figures["unregistered"]) == (120, 80)


def test_a_register_that_is_too_far_off_to_move_back_says_so():
    warned(PLANTS.set_geometry(PLANTS.translate(0, 400)), "may be shifted or rounded: only 0 of")


def test_coordinates_that_are_rounded_to_a_grid_are_named():
    warned(PLANTS.set_geometry(PLANTS.set_precision(100)), "all multiples of 50")


@pytest.mark.parametrize("place", [None, point(50, 30)], ids=["withheld", "at a centre"])
def test_entries_without_a_position_of_their_own_qualify_the_unregistered_total(place):
    register = PLANTS.set_geometry([*PLANTS.geometry[:5], *[place] * 15], crs=CRS)
    summary = warned(register, "15 entries with 108 kWp no position")
    assert "too high by up to 108 kWp" in totals_text(summary)


def test_batteries_can_be_left_out_with_a_subset_and_a_geopackage_keeps_its_own_key(tmp_path):
    units = pandas.concat([PLANTS.assign(kind="battery", kwp=5), PLANTS.assign(kind="solar")])
    units.to_file(tmp_path / "a.gpkg", index=False)
    register = f"{tmp_path / 'a.gpkg'}|subset=kind='solar'"
    table = pvlight.measure(STREET, register=register, register_field="kwp").register
    assert table["plant"][table["status"] == "matched"].tolist() == PLANTS["system_id"].tolist()
