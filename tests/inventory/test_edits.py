"""A map whose arrays were edited is refused until `measure` has measured them."""

import geopandas
import pandas
import pytest

import pvlight
from pvlight import InputError, PvlightWarning
from tests.helpers import RELEASED
from tests.inventory import street
from tests.inventory.street import TRUTH, kwp_at, mapped, review_of

pytestmark = [pytest.mark.filterwarnings("error::pvlight.PvlightWarning"), pytest.mark.usefixtures("undrawn")]
EDITS = {
    "halved": lambda arrays: arrays.set_geometry(arrays.scale(0.5, 1)),
    "moved by 5 cm": lambda arrays: arrays.set_geometry(arrays.translate(0.05)),
    "turned": lambda arrays: arrays.set_geometry(arrays.rotate(20)),
    "one deleted": lambda arrays: arrays[1:],
    "one copied over another": lambda arrays: arrays.iloc[[0, *range(len(arrays) - 1)]],
    "one without a shape": lambda arrays: arrays.set_geometry(arrays.geometry.where(arrays.index > 0)),
    "kwp shifted": lambda arrays: arrays.assign(kwp=arrays["kwp"] + [1, -1, *[0] * (len(arrays) - 2)]),
    "modules": lambda arrays: arrays.assign(modules=arrays["modules"] + 1),
}


@pytest.fixture(scope="module")
def pv_map(street_files):
    return mapped(street_files, dsm=street_files / "dsm.tif", zones=street.ZONES, zone_field="name")


@pytest.fixture(scope="module")
def review(pv_map):
    return review_of(pv_map)


def edit(path, change):
    if path.suffix == ".csv":
        table = pandas.read_csv(path, dtype={"zone": str})
        arrays = change(geopandas.GeoDataFrame(table, geometry=geopandas.GeoSeries.from_wkt(table["WKT"])))
        arrays.assign(WKT=arrays.geometry.to_wkt()).drop(columns="geometry").to_csv(path, index=False)
    else:
        change(geopandas.read_file(path, layer="arrays")).to_file(path, layer="arrays")


@pytest.mark.parametrize(
    ("kind", "change"), [*(("geojson", name) for name in EDITS), ("gpkg", "halved"), ("csv", "halved")]
)
def test_an_edit_in_any_of_the_files_is_refused_naming_measure(pv_map, review, tmp_path, kind, change):
    pv_map.write(tmp_path, ["gpkg", kind])
    edit(tmp_path / f"arrays.{kind}", EDITS[change])
    with pytest.warns(PvlightWarning, match=f"arrays.{kind} was edited"):
        edited = pvlight.read_map(tmp_path)
    for use in (
        pvlight.draw_sample,
        lambda one: pvlight.estimate(one, review),
        lambda one: one.write(tmp_path),
    ):
        with pytest.raises(InputError, match="pvlight measure"):
            use(edited)


@pytest.mark.parametrize("change", ["halved", "one deleted", "modules"])
def test_an_edit_of_an_earlier_releases_map_is_refused_too(change):
    old = pvlight.read_map(RELEASED.with_name("review-1") / "map")
    edited = pvlight.PVMap(EDITS[change](old.arrays), old.zones, old.summary, grid=old.grid, frame=old.frame)
    with pytest.raises(InputError, match="pvlight measure"):
        pvlight.draw_sample(edited)


def test_sorting_converting_and_adding_a_field_are_no_edits(pv_map, tmp_path):
    pv_map.write(tmp_path)
    edit(
        tmp_path / "arrays.geojson",
        lambda arrays: arrays.assign(note=arrays["id"] * 2, geometry=arrays.reverse())[::-1].to_crs(4326),
    )
    arrays = pvlight.estimate(tmp_path, review_of(pv_map, TRUTH[:10])).arrays
    assert arrays["kwp"].tolist() == [kwp_at(40)] * 10
    assert arrays["note"].tolist() == list(range(2, 22, 2))


def test_a_changed_drawing_is_named(pv_map, tmp_path):
    pv_map.write(tmp_path, ["geojson", "dxf"])
    with (tmp_path / "arrays.dxf").open("a") as file:
        file.write("\n")
    with pytest.warns(PvlightWarning, match="its edits do not count"):
        pvlight.read_map(tmp_path)


def test_measure_takes_edited_arrays_and_gives_a_map_that_needs_a_new_sample(pv_map, review, tmp_path):
    pv_map.write(tmp_path, "gpkg")
    drawn = street.features([TRUTH[-1]])  # Its fields are empty, as QGIS leaves them.
    edit(tmp_path / "arrays.gpkg", lambda arrays: pandas.concat([EDITS["halved"](arrays[1:]), drawn]))
    with pytest.warns(PvlightWarning, match="was edited|usual tilt"):
        again = pvlight.measure(tmp_path)
    assert again.arrays["id"].tolist() == list(range(2, 13))
    assert again.arrays["area_m2"].round().tolist() == [16] * 10 + [32]
    assert again.arrays["tilt_deg"].tolist() == pytest.approx([40] * 11, abs=0.1)
    assert again.zones[["arrays", "mapped_share"]].to_numpy().tolist() == [[5, 1], [6, 1]]
    with pytest.raises(InputError, match="another map"):
        pvlight.estimate(again, review)
    with pytest.warns(PvlightWarning, match="When the map was made|usual tilt"):
        assert pvlight.estimate(again, review_of(again)).summary["area_m2"] == pytest.approx(384, rel=0.001)


def test_an_array_that_was_moved_off_the_searched_ground_counts_and_ends_the_sampling(street_files):
    pv_map = mapped(street_files, aoi=street.box(0, 0, 40, 60), zones=street.ZONES, zone_field="name")
    pv_map.arrays.loc[0, "geometry"] = TRUTH[-1]
    with pytest.warns(PvlightWarning, match="1 array.* outside the ground"):
        again = pvlight.measure(pv_map)
    assert again.zones["arrays"].tolist() == [5, 1]
    with pytest.raises(InputError, match="ground that was searched"):
        pvlight.draw_sample(again)


def test_an_array_beyond_the_map_is_not_put_in_the_zones_that_the_map_had_cut_to_its_extent():
    pv_map = pvlight.measure(
        street.features(TRUTH[:2]), tilt_deg=60, module_wp=400, zones=street.ZONES, zone_field="name"
    )
    pv_map.arrays.loc[0, "geometry"] = TRUTH[-1]
    with pytest.warns(PvlightWarning, match="Give --zones again"):
        assert pvlight.measure(pv_map).zones is None
    again = pvlight.measure(pv_map, zones=street.ZONES, zone_field="name")
    assert again.zones["kwp"].tolist() == [kwp_at(60)] * 2


@pytest.mark.parametrize(("field", "value"), [("zone", "007"), ("tilt_deg", 10.0)])
def test_an_edit_of_a_field_that_is_derived_is_named_when_it_is_dropped(pv_map, tmp_path, field, value):
    pv_map.write(tmp_path)
    edit(tmp_path / "arrays.geojson", lambda arrays: arrays.assign(**{field: value}))
    with pytest.warns(PvlightWarning, match="was edited|are dropped"):
        again = pvlight.measure(tmp_path)
    assert f"The edits of the arrays' {field} are dropped" in again.summary["warnings"][-1]
    assert again.arrays[field].tolist() == pv_map.arrays[field].tolist()


def test_a_further_layer_of_the_geopackage_is_named(pv_map, tmp_path):
    pv_map.write(tmp_path, "gpkg")
    pv_map.arrays[:3].to_file(tmp_path / "arrays.gpkg", layer="corrected")
    with pytest.warns(PvlightWarning, match="layername=corrected"):
        assert len(pvlight.measure(tmp_path).arrays) == 11
