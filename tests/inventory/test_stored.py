"""A stored map needs none of its inputs, shows none of their paths, and is never replaced by its results."""

import json
import lzma
import shutil
from zipfile import ZipFile, is_zipfile

import pytest

import pvlight
from pvlight import InputError, PvlightWarning
from tests.helpers import RELEASED, read_json
from tests.inventory import street
from tests.inventory.street import TRUTH, assert_same_map, features, kwp_at, mapped, review_of

pytestmark = [
    pytest.mark.filterwarnings("error::pvlight.PvlightWarning"),
    pytest.mark.usefixtures("undrawn", "in_an_empty_folder"),
]
VILLAGE = RELEASED.with_name("release-2") / "village"


@pytest.fixture
def in_an_empty_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("working"))


@pytest.fixture
def project(street_files, tmp_path):
    return shutil.copytree(street_files, tmp_path / "Secret Client" / "project")


def warnings_of(function, *arguments, **options):
    with pytest.warns(PvlightWarning) as caught:
        result = function(*arguments, **options)
    return result, " ".join(str(one.message) for one in caught)


def replace_the_earlier_map(project):
    shutil.rmtree(project / "earlier")
    pvlight.measure(features(TRUTH[:5])).write(project / "earlier")


def contents(folder):
    """The bytes of all files, unpacked where they are archives."""
    found = []
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        found.append(path.read_bytes())
        if is_zipfile(path):
            with ZipFile(path) as archive:
                found += map(archive.read, archive.namelist())
    return b"".join(found)


def test_a_map_alone_gives_the_estimate_that_it_gave_beside_its_inputs(project, tmp_path):
    pv_map = mapped(project, out=project / "map", **street.layers(project))
    review = review_of(pv_map, TRUTH[1:-1])
    beside = pvlight.estimate(pv_map, review)
    shutil.move(project / "map", tmp_path / "alone")
    shutil.rmtree(project.parent)
    alone = pvlight.estimate(tmp_path / "alone", review)
    assert_same_map(alone, beside)
    assert alone.summary["kwp"] == pytest.approx(10 * kwp_at(40))
    assert (len(alone.buildings), len(alone.gone), alone.summary["register"]["matched"]) == (10, 2, 9)
    assert alone.zones["kwh_per_year"].sum() == pytest.approx(alone.summary["kwh_per_year"])


def test_layers_that_changed_on_disk_change_nothing_and_a_surface_model_is_named(project):
    before = mapped(project, out=project / "map", **street.layers(project))
    review = review_of(before, TRUTH[:-1])
    street.save_heights(project / "dsm.tif", 20)
    replace_the_earlier_map(project)
    (project / "houses.gpkg").unlink()
    after, said = warnings_of(pvlight.estimate, project / "map", review)
    assert "dsm.tif has changed" in said
    for name in ("kwp", "kwh_per_year", "change", "buildings"):
        assert after.summary[name] == before.summary[name]


def test_a_layer_that_is_given_again_is_named_only_if_it_differs(project):
    layers = {name: street.layers(project)[name] for name in ("dsm", "buildings", "weather", "previous")}
    pv_map = mapped(project, out=project / "map", building_field="name", **layers)
    review = review_of(pv_map)
    assert pvlight.estimate(project / "map", review, **layers).summary["kwp"] == pytest.approx(
        12 * kwp_at(40)
    )
    street.save_heights(project / "dsm.tif", 20)
    replace_the_earlier_map(project)
    after, said = warnings_of(pvlight.estimate, project / "map", review, **layers)
    assert [name for name in layers if f"--{name} is not what" in said] == ["dsm", "previous"]
    assert after.summary["kwp"] == pytest.approx(12 * kwp_at(20))


def test_an_added_array_has_its_own_tilt_in_a_moved_project_and_the_usual_one_without_heights(project):
    street.save_heights(project / "dsm.tif", 40, last_tilt_deg=15)
    review = review_of(mapped(project, dsm=project / "dsm.tif", out=project / "map"))
    moved = project.rename(project.with_name("moved"))
    (moved / "heights").mkdir()
    (moved / "dsm.tif").rename(moved / "heights/dsm.tif")
    street.save_mask(moved / "dsm.tif")  # Another raster of that name is passed over.
    added = pvlight.estimate(moved / "map", review).arrays.iloc[-1]
    assert (added["tilt_deg"], added["tilt_source"]) == (pytest.approx(15, abs=0.1), "dsm")

    shutil.rmtree(moved / "heights")
    (moved / "dsm.tif").unlink()
    checked, said = warnings_of(pvlight.estimate, moved / "map", review)
    assert "1 added array(s) take the usual tilt" in said
    assert checked.arrays["tilt_deg"].tolist() == pytest.approx([40] * 12, abs=0.1)
    assert checked.arrays["tilt_source"].tolist() == ["dsm"] * 11 + ["assumed"]


def test_a_map_and_all_that_is_made_from_it_name_their_inputs_without_folders(project, tmp_path, monkeypatch):
    monkeypatch.undo()  # The reports are searched too.
    features([TRUTH[0], TRUTH[0]]).to_file(project / "twice.gpkg")
    aoi = f"{project / 'zones.gpkg'}|layername=zones"
    pv_map = mapped(project, aoi=aoi, out=tmp_path / "out/map", **street.layers(project))
    pvlight.estimate(pv_map, review_of(pv_map)).write(tmp_path / "out/checked", ["gpkg", "csv", "dxf"])
    measured, _ = warnings_of(pvlight.measure, project / "twice.gpkg")
    measured.write(tmp_path / "out/measured")
    assert b"Secret" not in contents(tmp_path / "out")
    assert tmp_path.name.encode() not in contents(tmp_path / "out")
    names = pv_map.summary["layers"]
    assert [names[key] for key in ("dsm", "previous", "register")] == [["dsm.tif"], "earlier", "plants.gpkg"]
    assert measured.summary["polygons"] == "twice.gpkg"
    assert "twice.gpkg overlap" in measured.report


def test_a_map_keeps_no_footprint_far_from_its_area_and_no_copy_of_a_users_field(project, tmp_path):
    houses = features([TRUTH[0], TRUTH[-1]], name=["Near", "Far"], owner=["Miller", "Secret"])
    mapped(
        project, aoi=street.box(0, 0, 20, 20), buildings=houses, building_field="name", out=tmp_path / "map"
    )
    assert (b"Miller" in contents(tmp_path / "map"), b"Secret" in contents(tmp_path / "map")) == (True, False)
    pvlight.measure(houses).write(tmp_path / "measured")
    (tmp_path / "measured/arrays.geojson").unlink()
    assert b"Secret" not in contents(tmp_path / "measured")


def test_a_building_without_pv_keeps_its_fields_to_itself_until_a_check_finds_an_array_on_it(project):
    features([TRUTH[0], TRUTH[-1]], name=["a", "b"], owner=["Miller", "Hidden"]).to_file(project / "own.gpkg")
    review = review_of(
        mapped(project, buildings=project / "own.gpkg", building_field="name", out=project / "map")
    )
    assert b"Hidden" not in contents(project / "map")
    assert pvlight.estimate(project / "map", review).buildings["owner"][:2].tolist() == ["Miller", "Hidden"]

    features([TRUTH[1], TRUTH[-1]], name=["a", "b"], owner=["Other", "Town"]).to_file(project / "own.gpkg")
    checked, said = warnings_of(pvlight.estimate, project / "map", review)
    assert "--buildings" in said
    assert checked.buildings["owner"][:2].fillna("").tolist() == ["Miller", ""]


def test_an_earlier_releases_paths_and_secrets_reach_no_new_file(tmp_path, monkeypatch):
    monkeypatch.undo()
    old = shutil.copytree(VILLAGE / "map", tmp_path / "old")
    summary = read_json(old / "summary.json")
    sheet = "/home/Secret Client/sheets/b.tif"
    summary |= {"aoi": "town.geojson?sig=Secret", "unreadable": [sheet], "warnings": [f"{sheet} is damaged."]}
    summary["layers"]["weather"] = "C:\\Users\\Secret\\weather.epw"
    summary["files"].append("report.html")
    (old / "summary.json").write_text(json.dumps(summary))
    (old / "report.html").write_text(f"<li>{sheet} is damaged.</li>")
    pvlight.read_map(old).write(tmp_path / "out/copy")
    warnings_of(pvlight.measure, old)[0].write(tmp_path / "out/measured")
    assert b"Secret" not in contents(tmp_path / "out")
    assert b"/tmp/village" not in contents(tmp_path / "out")
    assert "b.tif is damaged." in pvlight.read_map(tmp_path / "out/copy").report


def test_an_earlier_releases_map_gives_its_estimate_in_a_moved_project_and_alone(tmp_path):
    stored = read_json(VILLAGE / "estimate/summary.json")
    moved = shutil.copytree(VILLAGE, tmp_path / "moved")
    (moved / "weather.epw").write_bytes(lzma.decompress((moved / "weather.epw.xz").read_bytes()))
    whole, said = warnings_of(pvlight.estimate, moved / "map", moved / "review")
    assert "houses.geojson is read as it is now" in said
    for name in ("kwp_expected", "kwp_interval", "buildings", "change"):
        assert whole.summary[name] == stored[name]
    assert whole.summary["kwh_per_year"] == pytest.approx(stored["kwh_per_year"], rel=0.002)

    shutil.copytree(VILLAGE / "map", tmp_path / "elsewhere/deeper/map")
    alone, said = warnings_of(pvlight.estimate, tmp_path / "elsewhere/deeper/map", moved / "review")
    assert "no copy of its --weather, so that is left out" in said
    assert alone.summary["kwp_expected"] == pytest.approx(stored["kwp_expected"], rel=0.005)
    assert "kwh_per_year" not in alone.arrays


def test_a_result_is_never_written_over_the_map_that_it_was_made_from(project):
    folder = project / "map"
    pv_map = mapped(project)
    pv_map.write(folder)
    before, review = contents(folder), review_of(pv_map)
    results = [
        *(pvlight.estimate(one, review) for one in (pv_map, folder)),
        *(pvlight.measure(one, tilt_deg=20) for one in (pv_map, folder, folder / "arrays.geojson")),
        *(mapped(project, previous=one) for one in (pv_map, folder)),
    ]
    for result in results:
        with pytest.raises(InputError, match="would replace the input"):
            result.write(project / "earlier/../map")
    assert contents(folder) == before


@pytest.mark.parametrize("role", ["aoi", "zones", "polygons"])
def test_a_layer_of_a_file_in_the_folder_is_not_replaced(project, tmp_path, role):
    street.ZONES.to_file(tmp_path / "arrays.gpkg", layer="own")
    before, source = (tmp_path / "arrays.gpkg").read_bytes(), f"{tmp_path / 'arrays.gpkg'}|layername=own"
    runs = {
        "aoi": lambda: mapped(project, aoi=source, out=tmp_path, formats=["gpkg"]),
        "zones": lambda: mapped(project, zones=source, zone_field="name").write(tmp_path, "gpkg"),
        "polygons": lambda: pvlight.measure(source).write(tmp_path, "csv"),
    }
    with pytest.raises(InputError, match="would replace the input"):
        runs[role]()
    assert (tmp_path / "arrays.gpkg").read_bytes() == before


def test_a_folder_of_heights_can_take_the_map_twice(project, monkeypatch):
    monkeypatch.undo()  # The overlay is the picture that could be taken for heights.
    (project / "heights").mkdir()
    (project / "dsm.tif").rename(project / "heights/a.tif")
    for _ in range(2):
        pv_map = mapped(project, dsm=project / "heights", out=project / "heights", probabilities=True)
        assert pv_map.summary["kwp"] == pytest.approx(11 * kwp_at(40))


def test_a_maps_warnings_are_passed_on_once_and_go_with_the_layer_that_gave_them(project, monkeypatch):
    monkeypatch.undo()
    unnamed = street.save_raster(project / "unnamed.tif", street.mask_of(TRUTH), street.GRID, crs=None)
    overlapping = features([street.box(0, 0, 80, 60)] * 2, name=["a", "b"])
    pv_map, _ = warnings_of(pvlight.vectorize, unnamed, mask=True, zones=overlapping, zone_field="name")
    checked, _ = warnings_of(pvlight.estimate, pv_map, review_of(pv_map, TRUTH[1:]))
    again, _ = warnings_of(pvlight.measure, checked, zones=street.ZONES)
    for one in (pv_map, checked, again):
        assert one.report.count("names no coordinate system") == 1
    assert ["zones overlap" in one.report for one in (pv_map, checked, again)] == [True, True, False]
    assert again.summary["warnings"][0].startswith("When the map was made: unnamed.tif names")
