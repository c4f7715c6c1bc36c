import pytest
from shapely import box

import pvlight
from pvlight import InputError
from tests.review.town import area, frame

# The first house is in the file twice.
HOUSES = frame([area(x, 0, x + 10, 10) for x in (0, 10, 40, 0)], name=["007", "=Süd", None, "007"])


def totals(*shapes, **options):
    return pvlight.measure(frame(shapes), buildings=HOUSES.to_crs(4326), building_field="name", **options)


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
