"""Opening a stored map's imagery again."""

import numpy as np
import pytest
import rasterio
from rasterio import Affine
from rasterio.warp import Resampling, calculate_default_transform, reproject

from pvlight import InputError, read_map, vectorize
from pvlight.geo.pixels import read_rgb
from pvlight.geo.windows import window_at
from pvlight.mapping.imagery import open_imagery
from tests.helpers import UTM, box_mask, fake_model, photo_of, save_picture, save_raster, save_sheets

pytestmark = pytest.mark.usefixtures("undrawn")
PHOTO = photo_of(box_mask())
MODEL = fake_model(gsd=0.2)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with sheets of 10 cm and their map of 20 cm, away from the working folder."""
    (tmp_path / "project/data").mkdir(parents=True)
    sheets = save_sheets(tmp_path / "project/data/2024", PHOTO)
    vectorize(sheets, MODEL, tta="none", out=tmp_path / "project/map")
    monkeypatch.chdir(tmp_path / "project/map")
    return tmp_path / "project"


def opened(project, given=None):
    return open_imagery(read_map(project / "map"), given)


def test_a_moved_project_gives_the_networks_pixels_and_the_imagerys_own(project, tmp_path):
    imagery = opened(project.rename(tmp_path / "moved"))
    seen, _ = read_rgb(save_raster(tmp_path / "whole.tif", PHOTO), (60, 80))
    rgb, valid = imagery.read(window_at(-10, 20, (50, 100)))
    assert np.array_equal(rgb[:, 10:, :60], seen[:, :40, 20:])
    assert valid[10:, :60].all()
    assert valid.sum() == 40 * 60
    assert imagery.full_scale == pytest.approx(2)
    assert np.array_equal(imagery.read(window_at(5, 5, (40, 40)), 2)[0], PHOTO[:, 10:90, 10:90])
    assert not imagery.read(window_at(500, 0, (10, 10)))[1].any()


def test_another_flight_with_the_same_names_is_passed_over_or_refused(project, tmp_path):
    other = save_sheets(project / "data/2021", photo_of(box_mask(rows=(80, 110))))
    assert opened(project).mosaic.sheets[0].path.parent.name == "2024"
    with pytest.raises(InputError, match=r"other imagery.*--imagery"):
        opened(project, other)
    away = (project / "data/2024").rename(tmp_path / "away")
    with pytest.raises(InputError, match=r"0_0\.tif.*other imagery.*--imagery"):
        opened(project)
    other.rename(tmp_path / "other")
    with pytest.raises(InputError, match=r"neither beside the map.*--imagery"):
        opened(project)
    with pytest.raises(InputError, match=r"covers 27%.*--imagery"):
        opened(project, away / "0_0.tif")
    assert opened(project, away).read(window_at(0, 0, (60, 80)))[1].all()


def test_bands_and_a_value_range_are_read_as_they_were(tmp_path):
    pixels = np.concatenate([PHOTO[:1] * 0, PHOTO]).astype(np.uint16) * 4
    image = save_raster(tmp_path / "a.tif", pixels)
    pv_map = vectorize(image, fake_model(), tta="none", bands=(2, 3, 4), value_range=(0, 1020))
    assert np.array_equal(open_imagery(pv_map, image).read(window_at(0, 0, (120, 160)))[0], PHOTO)


def test_a_picture_without_a_position_lies_where_the_map_put_it(tmp_path):
    image = save_picture(tmp_path / "a.png", PHOTO.transpose(1, 2, 0))
    pv_map = vectorize(
        image, MODEL, tta="none", gsd=0.1, origin=(680_000, 5_400_000), source_crs="EPSG:25832"
    )
    assert np.array_equal(open_imagery(pv_map, image).read(window_at(0, 0, (60, 80)), 2)[0], PHOTO)


def test_the_map_of_a_mask_takes_any_imagery_of_its_place(tmp_path):
    pv_map = vectorize(save_raster(tmp_path / "mask.tif", box_mask()), mask=True)
    with pytest.raises(InputError, match="--imagery"):
        open_imagery(pv_map)
    with rasterio.open(save_raster(tmp_path / "a.tif", PHOTO)) as source:
        place, width, height = calculate_default_transform(
            source.crs, 3857, 160, 120, *source.bounds, resolution=0.06
        )
        warped = np.zeros((3, height, width), np.uint8)
        reproject(
            rasterio.band(source, [1, 2, 3]),
            warped,
            dst_transform=place,
            dst_crs="EPSG:3857",
            resampling=Resampling.nearest,
        )
    imagery = open_imagery(pv_map, save_raster(tmp_path / "b.tif", warped, place, "EPSG:3857", nodata=0))
    rgb, _ = imagery.read(window_at(10, 10, (100, 140)))
    assert np.array_equal(rgb[0] < 128, box_mask()[10:110, 10:150])
    with pytest.raises(InputError, match="covers 0%"):
        open_imagery(pv_map, save_raster(tmp_path / "c.tif", PHOTO, UTM * Affine.translation(900, 0)))
