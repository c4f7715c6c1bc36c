"""Imagery from a WMS and a WMTS, which a real MapProxy serves."""

import logging
import traceback
from dataclasses import replace

import numpy as np
import pytest
import shapely
from geopandas import GeoSeries
from rasterio import Affine

from pvlight import IncompleteError, InputError, PvlightWarning, vectorize
from pvlight.geo.services import find_service
from pvlight.geo.windows import window_at
from pvlight.inference.model import as_model
from pvlight.mapping.imagery import open_imagery
from tests.helpers import fake_model, photo_of, save_raster
from tests.mapping.map_service import LAYER, map_service, set_faults

pytestmark = pytest.mark.usefixtures("undrawn", "impatient")
LEFT, TOP = 680_000, 5_400_000
# Twelve arrays of 8 × 4 m, on 300 × 40 m at 20 cm.
ARRAYS = shapely.box(
    *np.add([LEFT + 6, TOP - 22, LEFT + 14, TOP - 18], np.outer([25, 0, 25, 0], range(12)).T).T
)
AOI = GeoSeries([shapely.box(LEFT + 2, TOP - 38, LEFT + 298, TOP - 2)], crs=25832)
MODEL = as_model(fake_model(gsd=0.2), tta="none")
WMS, WMTS = "/service", "/wmts/1.0.0/WMTSCapabilities.xml"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, mask = tmp_path_factory.mktemp("service"), np.zeros((200, 1500), bool)
    mask[90:110] = np.isin(np.arange(1500) % 125, range(30, 70))
    image = save_raster(folder / "a.tif", photo_of(mask), Affine(0.2, 0, LEFT, 0, -0.2, TOP))
    with map_service(image, folder) as address:
        yield folder, address


@pytest.fixture
def server(served, monkeypatch):
    """Returns the server's address, after setting its faults."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def address(**faults):
        set_faults(served[0], **faults)
        return served[1]

    return address


def assert_all_found(pv_map):
    arrays = pv_map.arrays.to_crs(25832)
    assert (len(arrays), pv_map.summary["area_m2"]) == (12, pytest.approx(12 * 32, rel=0.03))
    assert shapely.union_all(ARRAYS).hausdorff_distance(arrays.union_all()) < 0.3


@pytest.mark.parametrize(
    ("path", "layer"),
    [
        (WMS, LAYER),
        (WMS + "?SERVICE=WMS&VERSION=1.3.0&REQUEST=GetMap&LAYERS=ortho&BBOX=0,0,1,1", None),
        (WMTS, "ortho"),
        (WMTS, "degrees"),
        (WMS + "?service=WMTS&request=GetCapabilities", "mercator"),
    ],
)
def test_a_service_gives_the_arrays_of_its_file(server, path, layer):
    pv_map = vectorize(server() + path, MODEL, layer=layer, aoi=AOI.to_crs(4326))
    assert_all_found(pv_map)
    assert 0.09 < pv_map.summary["gsd"] < 0.205
    assert pv_map.frame.ground.area_m2 == pytest.approx(AOI.area[0], rel=0.001)


@pytest.mark.parametrize("version", ["1.1.1", "1.3.0"])
def test_a_wms_that_has_only_degrees_is_asked_in_its_order_of_axes(server, version, monkeypatch):
    service = find_service([server() + WMS], "ortho")
    service = replace(service, layer=replace(service.layer, systems=["EPSG:4326"], version=version))
    monkeypatch.setattr("pvlight.mapping.vectorize.find_service", lambda *_: service)
    assert_all_found(vectorize(server() + WMS, MODEL, aoi=AOI))


@pytest.mark.parametrize(
    ("path", "status"), [(WMS, "503 Service Unavailable"), (WMS, "200 OK"), (WMTS, "404 Not Found")]
)
def test_failed_tiles_are_unread_ground_and_a_second_run_finishes(server, notes, tmp_path, path, status):
    job = {"model": MODEL, "layer": "ortho", "aoi": AOI, "block_size": 256, "out": tmp_path / "out"}
    earlier = vectorize(server() + path, MODEL, layer="ortho", aoi=AOI)
    with pytest.raises(IncompleteError, match="ortho at 680") as stop:
        vectorize(server(fails=(8, 10**6), status=status) + path, previous=earlier, **job)
    partial = stop.value.pv_map
    ground = partial.frame.ground
    (searched,) = ground.grid.project(np.array([ground.area]), AOI.crs)
    assert 0 < len(partial.arrays) < 12
    assert partial.summary["area_m2"] == pytest.approx(
        shapely.area(shapely.intersection(ARRAYS, searched)).sum(), rel=0.03
    )
    assert (partial.summary["complete"], len(partial.gone)) == (False, 0)

    # A run in the midst of the outage loses nothing either.
    with pytest.raises(InputError, match="run the same command again"):
        vectorize(server(fails=(0, 10**6), status=status) + path, **job)
    assert_all_found(vectorize(server() + path, **job))
    assert "Resuming" in notes.text


def test_blank_tiles_are_not_searched_and_their_share_is_named(server):
    with pytest.warns(PvlightWarning, match=r"blank in \d\d% of --aoi"):
        pv_map = vectorize(
            server(fails=(2, 10**6), status="204 No Content") + WMS, MODEL, layer="ortho", aoi=AOI
        )
    assert pv_map.frame.ground.area_m2 < 0.7 * AOI.area[0]


def test_a_tile_that_fails_a_few_times_is_asked_for_again(server):
    assert_all_found(vectorize(server(fails=(1, 5)) + WMS, MODEL, layer="ortho", aoi=AOI))


@pytest.mark.parametrize("path", [WMS, WMTS])
def test_secrets_are_sent_and_are_in_no_file_message_or_log(server, caplog, capfd, tmp_path, path):
    caplog.set_level(logging.DEBUG)
    faults = {"token": "SECRET/KEY", "login": "Basic bWU6U0VDUkVU"}
    url = server(**faults).replace("//", "//me:SECRET@") + path + "?key=SECRET/KEY"
    job = {"model": MODEL, "layer": "ortho", "aoi": AOI, "block_size": 256, "out": tmp_path}
    server(fails=(8, 10**6), **faults)
    with pytest.raises(IncompleteError) as stop, pytest.warns() as warned:
        vectorize(url, **job)
    said = [*traceback.format_exception(stop.value, limit=0), *(str(one.message) for one in warned)]
    assert "SECRET" not in "".join([*said, caplog.text, *capfd.readouterr()])
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert any(file.suffix == ".sqlite" for file in files)
    assert not [file for file in files if b"SECRET" in file.read_bytes()]
    server(**faults)
    assert_all_found(vectorize(url, **job))


def test_mistakes_name_the_layers_the_area_or_the_address(server, refused, tmp_path):
    url, aoi = server() + WMS, tmp_path / "aoi.gpkg"
    AOI.to_file(aoi)
    command = ["vectorize", url, tmp_path / "out"]
    assert f"--layer: {LAYER}, ortho, mercator, degrees." in refused(*command, "--aoi", aoi)
    assert "no layer '007'" in refused(*command, "--aoi", aoi, "--layer", "007")
    assert "--aoi FILE" in refused(*command, "--layer", LAYER)
    with pytest.raises(InputError, match="no imagery in the polygons"):
        vectorize(url, MODEL, layer="ortho", aoi=AOI.translate(5000))
    with pytest.raises(InputError, match=r"does not answer as a WMS.*403"):
        vectorize(server(token="a") + WMS, MODEL, layer="ortho", aoi=AOI)
    with pytest.raises(InputError, match="Give its URL"):
        vectorize(aoi, MODEL, layer="ortho", aoi=AOI)
    assert not (tmp_path / "out").exists()


def test_a_stored_map_reads_its_service_again(server):
    pv_map = vectorize(server() + WMTS, MODEL, layer="ortho", aoi=AOI)
    with pytest.raises(InputError, match="URL as --imagery"):
        open_imagery(pv_map)
    left, top = (round(one) for one in ~pv_map.grid.transform * (LEFT, TOP))
    rgb, _ = open_imagery(pv_map, server() + WMTS).read(window_at(top + 80, left + 20, (40, 60)))
    assert np.array_equal(rgb[0] < 128, np.pad(np.ones((20, 40), bool), 10))
