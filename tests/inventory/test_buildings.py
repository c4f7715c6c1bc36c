import warnings

import pytest
from pandas import Series
from shapely import box, contains_xy

import pvlight
from pvlight import InputError, PvlightWarning
from pvlight.inventory.buildings import Buildings
from tests.helpers import FLAT_400
from tests.review.town import area, frame

# The first house is in the file twice.
HOUSES = frame([area(x, 0, x + 10, 10) for x in (0, 10, 40, 0)], name=["007", "=Süd", None, "007"])


def totals(*shapes, **options):
    return pvlight.measure(
        frame(shapes), buildings=HOUSES.to_crs(4326), building_field="name", **FLAT_400, **options
    )


@pytest.mark.parametrize(
    ("shape", "shares"),
    [
        (area(3, 2, 13, 6), {"007": 0.7, "=Süd": 0.3}),
        (area(6, -1.5, 16, 2.5), {"007": 0.4, "=Süd": 0.6}),
        (area(2, 2, 10.5, 6), {"007": 1}),
        (area(2, -2, 8, -0.3), {"007": 1}),
        (area(50.2, 2, 51.9, 8), {"(no name 3)": 1}),
        (area(21, 2, 29, 6), {"(no building)": 1}),
        (area(4, -0.9, 16, 0.8), {"007": 0.5, "=Süd": 0.5}),
        (area(8, 10.5, 12, 14.5), {"(no building)": 1}),
        (area(90, 2, 96, 6), {"(no building)": 1}),
    ],
    ids=[
        "party wall",
        "and over the eaves",
        "sliver",
        "leaning off",
        "unnamed",
        "carport",
        "along the eaves",
        "garden",
        "field",
    ],
)
def test_an_array_is_shared_by_area_among_the_buildings_that_it_leans_from(shape, shares):
    pv_map = totals(shape)
    kwp = pv_map.buildings.set_index("building")["kwp"] / pv_map.summary["kwp"]
    assert kwp.to_dict() == pytest.approx(shares, abs=1e-3)
    assert pv_map.arrays["building"].fillna("(no building)").tolist() == [max(shares, key=shares.get)]


def test_buildings_zones_and_the_summary_add_up():
    zones = frame([area(-5, -5, 12, 15), area(12, -5, 35, 15)], feeder=["west", "east"])
    shapes = area(3, 2, 13, 6), area(14, 2, 19, 8), area(25, 2, 31, 6), area(42, 2, 48, 6)
    pv_map = totals(*shapes, zones=zones, zone_field="feeder")
    buildings, summary = pv_map.buildings, pv_map.summary
    for name in ("arrays", "area_m2", "modules", "kwp"):
        assert buildings[name].sum() == pytest.approx(summary[name]) == pv_map.zones[name].sum()
    assert buildings.fillna("")[["building", "zone"]].to_numpy().tolist() == [
        ["(no name 3)", ""],
        ["007", "west"],
        ["=Süd", "east"],
        ["(no building)", ""],
    ]
    assert (summary["buildings"], summary["kwp_off_buildings"]) == (3, 4.8)
    assert summary["kwp_on_buildings"] == pytest.approx(summary["kwp"] - 4.8)


def test_mistakes_name_their_flags():
    for options, message in [
        ({"buildings": HOUSES}, "--building-field must name a field .* name"),
        ({"building_field": "name"}, "needs --buildings"),
        ({"buildings": frame([box(5e5, 5e6, 500_010, 5_000_010)], a=[1]), "building_field": "a"}, "outside"),
    ]:
        with pytest.raises(InputError, match=message):
            pvlight.measure(HOUSES, **options)


@pytest.mark.parametrize(
    ("names", "spacing_m"),
    [(["yes"] * 2, 20), (["yes"] * 4, 10), (["house", "yes", "yes", "house", "garage"], 200)],
)
def test_a_field_of_kinds_names_no_buildings(names, spacing_m):
    houses = frame([area(n * spacing_m, 0, n * spacing_m + 10, 10) for n in range(len(names))], kind=names)
    with pytest.raises(InputError, match=r"The field kind .* names nothing"):
        pvlight.measure(houses, buildings=houses, building_field="kind")


def test_a_building_may_have_the_name_of_the_row_for_no_building():
    arrays = frame([area(0, 0, 8, 4), area(40, 0, 44, 4)])
    pv_map = pvlight.measure(arrays, buildings=arrays[:1].assign(name="(no building)"), building_field="name")
    rows = pv_map.buildings[["building", "area_m2"]].round().to_numpy().tolist()
    assert rows == [["(no building)", 32], ["((no building))", 16]]
    assert pv_map.summary["buildings"] == 1


@pytest.mark.usefixtures("undrawn")
def test_the_list_has_the_footprints_own_fields_and_a_position(tmp_path):
    houses = HOUSES[:2].assign(street=["Mill Lane", None], postcode=["01067", "01069"], kWp=[1, 2])
    arrays = frame([area(2, 2, 8, 6), area(12, 2, 18, 6), area(90, 2, 96, 6)])
    pv_map = pvlight.measure(arrays, buildings=houses, building_field="name")
    pv_map.write(tmp_path)
    for table in (pv_map.buildings, pvlight.read_map(tmp_path).buildings):
        assert table[["street", "postcode", "kWp_given"]].fillna("").to_numpy().tolist() == [
            ["Mill Lane", "01067", "1"],
            ["", "01069", "2"],
            ["", "", ""],
        ]
        assert contains_xy(houses.geometry, table["x"][:2], table["y"][:2]).all()
        assert contains_xy(houses.to_crs(4326).geometry, table["longitude"][:2], table["latitude"][:2]).all()


def test_a_building_whose_fields_were_dropped_is_listed_without_them():
    houses = frame([area(x, 0, x + 10, 10) for x in (0, 100, 120)], name=list("abc"), owner=list("XYZ"))
    pv_map = pvlight.measure(houses)
    grid, arrays = pv_map.grid, pv_map.arrays[1:]
    arrays = arrays.set_geometry(grid.to_pixels(arrays.geometry.to_numpy(), arrays.crs))
    buildings = Buildings.read(houses, "name", grid).with_fields_of(Series(["c"])).near(arrays.union_all())
    with pytest.warns(PvlightWarning, match=r"1 building.*--buildings"):
        table = buildings.totals(arrays, grid, grid.crs).table
    assert table[["building", "owner"]].fillna("").to_numpy().tolist() == [["b", ""], ["c", "Z"]]


@pytest.mark.parametrize(("name", "first"), [("yes", "yes (1)"), (" ", "(no name 1)")])
def test_footprints_with_a_kind_or_a_blank_among_true_names_are_buildings_of_their_own(name, first):
    houses = frame([area(n * 80, 0, n * 80 + 8, 4) for n in range(10)], name=[name] * 4 + list("zzABCD"))
    with warnings.catch_warnings(action="ignore"):
        table = pvlight.measure(houses, buildings=houses, building_field="name").buildings
    assert table["arrays"].tolist() == [1] * 8 + [2]
    assert first in table["building"].tolist()
