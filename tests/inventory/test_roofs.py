import gzip

import geopandas
import numpy as np
import pytest
import rasterio
import shapely
from rasterio import Affine
from rasterio.shutil import copy as copy_raster
from rasterio.warp import reproject
from shapely import affinity, box

import pvlight
from pvlight import InputError, PvlightWarning
from pvlight.inventory.planes import Face
from pvlight.inventory.roofs import Roof, roofs_from_dict, roofs_to_dict, usual_roof
from tests.helpers import FLAT_400, save_raster
from tests.inventory.houses import (
    MODULE_M2,
    NORTH,
    SOUTH,
    features,
    flat,
    gable,
    ground_at,
    hip,
    rise,
    save_surface,
)

# The datum shift to NAD83 needs a grid, and the warning about that is no matter here.
pytestmark = pytest.mark.filterwarnings("error::pvlight.PvlightWarning", "ignore:.*datum shift")


def measured(shapes, dsm, **options):
    return pvlight.measure(features(shapes), dsm=dsm, **FLAT_400 | options)


def with_chimney(roof):
    return lambda x, y: np.where((abs(x - 1) < 0.6) & (abs(y + 3) < 0.6), 15.5, roof(x, y))


# The last place is 12° from its zone's meridian, where grid north is 11° off true north.
@pytest.mark.parametrize(
    ("crs", "place", "pixel", "options"),
    [
        ("EPSG:32632", (8, 45), 0.25, {}),
        ("EPSG:4326", (8, 60), 3e-6, {}),
        ("EPSG:3857", (8, 60), 0.5, {}),
        ("EPSG:2263", (-73.9, 40.7), 0.8, {"scale": 1 / 0.3048, "stated_crs": "EPSG:2263+6360"}),
        ("EPSG:32633", (27, 69), 0.25, {}),
    ],
)
def test_gable_hip_and_flat_roofs_have_their_true_tilt_and_azimuth(tmp_path, crs, place, pixel, options):
    def street(x, y):
        turned = x * np.cos(0.5) - y * np.sin(0.5), x * np.sin(0.5) + y * np.cos(0.5)
        return with_chimney(gable)(*turned) + with_chimney(hip)(x - 20, y) + with_chimney(flat)(x + 20, y)

    ground = ground_at(*place)
    dsm = save_surface(tmp_path / "dsm.tif", street, crs, ground, pixel, noise=0.05, **options)
    east = shapely.Polygon([(24.6, 0), (27.7, -4.4), (27.7, 4.4)])
    shapes = [
        affinity.rotate(SOUTH, -0.5, (0, 0), use_radians=True),
        box(17, -5, 23, -1),
        east,
        box(-24, -5, -16, -1),
    ]
    pv_map = pvlight.measure(features(shapes, "EPSG:4326", ground), dsm=dsm, **FLAT_400 | {"tilt_deg": 10})
    arrays = pv_map.arrays
    assert arrays["tilt_deg"].tolist() == pytest.approx([35, 40, 50, 10], abs=0.5)
    assert arrays["azimuth_deg"].tolist() == pytest.approx(
        [180 + np.degrees(0.5), 180, 90, np.nan], abs=0.5, nan_ok=True
    )
    assert arrays["tilt_source"].tolist() == ["dsm", "dsm", "dsm", "assumed"]
    assert arrays["modules"].tolist() == [20, 16, 11, 17]
    assert pv_map.summary["assumed_tilt_share"] == pytest.approx(17 / 64, abs=1e-4)
    assert "26.6% of the capacity" in str(pv_map)


def test_an_array_over_a_ridge_counts_each_part_at_its_own_tilt(tmp_path):
    dsm = save_surface(tmp_path / "dsm.tif", with_chimney(lambda x, y: gable(x, y, 20, 55)))
    (array,) = measured([box(-7, -5, 7, 3)], dsm).arrays.itertuples()
    sloping_m2 = 14 * 5 / np.cos(np.radians(20)) + 14 * 3 / np.cos(np.radians(55))
    assert array.modules == pytest.approx(sloping_m2 / MODULE_M2, abs=1)
    assert (array.roof_faces, round(array.azimuth_deg)) == (2, 180)


@pytest.mark.parametrize(
    ("shape", "obstacle"),
    [
        (box(-4, -7.2, 4, -3), None),
        (box(-4, -3.4, 4, 0.8), None),
        (box(4, -5, 9.7, -1), None),
        (
            SOUTH,
            lambda x, y: np.where(
                np.hypot(x - 4, y + 4) < 3, 17 + np.sin(5 * x) * np.cos(4 * y), gable(x, y)
            ),
        ),
        (SOUTH, lambda x, y: np.where((abs(x) < 1.2) & (abs(y + 3) < 1.5), 13.2, gable(x, y))),
        (SOUTH, lambda x, y: np.where(np.sin(3 * x) > 0, -10_199, gable(x, y))),
    ],
    ids=["over the eaves", "over the ridge", "over the gable", "tree", "dormer", "undeclared nodata"],
)
def test_what_is_not_the_roof_does_not_tilt_the_array(tmp_path, shape, obstacle):
    (array,) = measured([shape], save_surface(tmp_path / "dsm.tif", obstacle or gable)).arrays.itertuples()
    assert (array.tilt_deg, array.azimuth_deg, array.roof_faces) == pytest.approx((35, 180, 1), abs=0.5)


def beside_a_garage(x, y):
    return np.where((x > 8) & (x < 15) & (abs(y) < 6), 3, gable(x, y))


@pytest.mark.parametrize(
    ("shape", "roof", "faces", "tilt"),
    [
        (box(-4, -1.1, 4, 1.1), gable, 2, 35),
        (box(-4, -3, 4, 1.3), gable, 2, 35),
        (
            box(0, -5, 14, -1),
            beside_a_garage,
            1,
            np.degrees(np.arccos(14 / (8 / np.cos(np.radians(35)) + 6))),
        ),
        (box(-7, -12, 7, 12), lambda x, y: gable(x, (y + 4) % 8 - 4), 6, 35),
    ],
    ids=["a row on each side", "one row behind", "garage", "hall"],
)
def test_each_face_that_modules_can_lie_on_counts(tmp_path, shape, roof, faces, tilt):
    (array,) = measured([shape], save_surface(tmp_path / "dsm.tif", roof)).arrays.itertuples()
    assert array.tilt_deg == pytest.approx(tilt, abs=0.7)
    assert array.roof_faces == faces


def test_a_terrain_model_in_the_same_folder_does_not_count(tmp_path):
    save_surface(tmp_path / "dsm.tif", gable)
    save_surface(tmp_path / "dtm.tif", lambda x, y: 0 * x, pixel=0.2)
    assert measured([SOUTH], tmp_path).arrays["tilt_deg"][0] == pytest.approx(35, abs=0.3)


def house(pitch, ridge_m):
    return lambda x, y: np.where(gable(x, y) > 0, ridge_m - abs(y) * rise(pitch), 0)


def tilt_of(dsm, shape=SOUTH, **options):
    return measured([shape], dsm, **options).arrays["tilt_deg"][0]


@pytest.mark.parametrize(("pitch", "ridge_m"), [(20, 9), (22, 5.5), (7, 9), (55, 14)])
def test_feet_without_a_unit_are_refused_and_the_same_house_in_metres_is_not(tmp_path, pitch, ridge_m):
    feet = save_surface(tmp_path / "feet.tif", house(pitch, ridge_m), scale=1 / 0.3048, noise=0.01)
    with pytest.raises(InputError, match="--dsm-unit ft"):
        tilt_of(feet)
    metres = save_surface(tmp_path / "metres.tif", house(pitch, ridge_m))
    assert [tilt_of(feet, dsm_unit="ft"), tilt_of(metres)] == pytest.approx([pitch] * 2, abs=0.3)


def test_a_tower_needs_its_unit_only_if_its_roof_is_pitched(tmp_path):
    assert tilt_of(save_surface(tmp_path / "flat.tif", house(1, 50)), tilt_deg=12) == 12
    pitched = save_surface(tmp_path / "pitched.tif", house(30, 50))
    with pytest.raises(InputError, match="48 m high and 30° steep"):
        tilt_of(pitched)
    # The ground beside the tower is wide enough to be a face, but too far below.
    assert tilt_of(pitched, box(0, -5, 12, -1), dsm_unit="m") == pytest.approx(30, abs=0.3)


def vrt_over(sheet):
    """Like gdalbuildvrt's, it repeats neither the band's unit nor the vertical system."""
    with rasterio.open(sheet) as file:
        size = f'rasterXSize="{file.width}" rasterYSize="{file.height}"'
        transform = ",".join(map(str, file.transform.to_gdal()))
    (path := sheet.with_name(f"{sheet.name}.vrt")).write_text(
        f"<VRTDataset {size}><SRS>EPSG:32632</SRS><GeoTransform>{transform}</GeoTransform>"
        '<VRTRasterBand dataType="Float32" band="1"><SimpleSource>'
        f'<SourceFilename relativeToVRT="1">{sheet.name}</SourceFilename>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )
    return path


def test_a_vrt_has_the_unit_of_its_sheets(tmp_path):
    in_band = save_surface(tmp_path / "band.tif", gable, scale=1 / 0.3048)
    with rasterio.open(in_band, "r+") as file:
        file.units = ["ft"]
    in_system = save_surface(tmp_path / "crs.tif", gable, scale=1 / 0.3048, stated_crs="EPSG:32632+6360")
    tilts = [tilt_of(vrt_over(in_band)), tilt_of(vrt_over(vrt_over(in_system)))]
    assert tilts == pytest.approx([35, 35], abs=0.3)


def test_whole_metres_are_refused_also_as_floats(tmp_path):
    with pytest.raises(InputError, match="whole metres"):
        tilt_of(save_surface(tmp_path / "m.tif", lambda x, y: house(15, 9)(x, y).round(), noise=0))


@pytest.mark.parametrize(
    ("void", "ground_m", "unit"), [(0, 200, None), (0, 1, None), (-9999, 200, "cm"), (32767, 20, "cm")]
)
def test_an_undeclared_void_over_most_of_an_array_is_no_face(tmp_path, void, ground_m, unit):
    stored = {"scale": 100, "dtype": "int16"} if unit else {}
    dsm = save_surface(tmp_path / "dsm.tif", lambda x, y: gable(x, y) + ground_m - 200, **stored)
    with rasterio.open(dsm, "r+") as file:
        values = file.read(1)
        values[:, 70 : file.width // 2 + 4] = void
        file.write(values, 1)
    assert tilt_of(dsm, dsm_unit=unit) == pytest.approx(35, abs=0.5)


@pytest.mark.parametrize(
    ("crs", "pixel", "noise"), [("EPSG:32632", 0.25, 0), ("EPSG:32632", 0.4, 0.03), ("EPSG:32633", 0.1, 0.03)]
)
def test_a_model_enlarged_by_nearest_neighbour_is_fitted_at_its_true_resolution(tmp_path, crs, pixel, noise):
    def turned(x, y):
        return house(45, 11)(0.8 * x - 0.6 * y, 0.6 * x + 0.8 * y)

    roof, angle = (turned, -36.87) if noise else (house(45, 11), 0)
    coarse = save_surface(tmp_path / "coarse.tif", roof, pixel=1, noise=noise)
    fine = save_surface(tmp_path / "fine.tif", roof, crs, pixel=pixel, side_m=40)
    with rasterio.open(coarse) as source, rasterio.open(fine, "r+") as target:
        reproject(rasterio.band(source, 1), rasterio.band(target, 1))
    (array,) = measured([affinity.rotate(SOUTH, angle, (0, 0))], fine).arrays.itertuples()
    assert (array.tilt_deg, array.azimuth_deg) == pytest.approx((45, 180 - angle), abs=1.5)


def xyz_points(folder):
    with rasterio.open(save_surface(folder / "dsm.tif", gable, "EPSG:25832", pixel=0.5, side_m=30)) as file:
        rows, columns = np.indices(file.shape).reshape(2, -1) + 0.5
        # Survey offices' grids lie on round numbers.
        corner = Affine(0.5, 0, round(file.bounds.left), 0, -0.5, round(file.bounds.top))
        return np.column_stack([*(corner * (columns, rows)), file.read(1).ravel()])


@pytest.mark.parametrize(
    ("polygons_crs", "zone", "dsm_crs"), [("EPSG:4326", 0, "EPSG:25832"), ("EPSG:25832", 32, "EPSG:4647")]
)
def test_xyz_heights_in_another_system_name_the_flag_that_places_them(tmp_path, polygons_crs, zone, dsm_crs):
    (sheets := tmp_path / "sheets").mkdir()
    with gzip.open(sheets / "a.xyz.gz", "wt") as file:
        np.savetxt(file, np.add(xyz_points(tmp_path), [zone * 1e6, 0, 0]), "%.2f")
    arrays = features([SOUTH], polygons_crs)
    with pytest.raises(InputError, match="--dsm-crs"):
        pvlight.measure(arrays, dsm=sheets)
    tilts = pvlight.measure(arrays, dsm=sheets, dsm_crs=dsm_crs).arrays["tilt_deg"]
    assert tilts[0] == pytest.approx(35, abs=0.5)


def test_unsorted_xyz_heights_are_refused_with_a_cure_that_works(tmp_path):
    points = np.random.default_rng(0).permutation(xyz_points(tmp_path))
    np.savetxt(path := tmp_path / "a.xyz", points, "%.2f")
    with pytest.raises(InputError, match=r"row by row\. Sort it"):
        tilt_of(path, dsm_crs="EPSG:25832")
    np.savetxt(path := tmp_path / "b.xyz", points[np.lexsort([points[:, 0], -points[:, 1]])], "%.2f")
    assert tilt_of(path, dsm_crs="EPSG:25832") == pytest.approx(35, abs=0.5)


def test_a_maps_results_and_an_orthophoto_may_lie_in_the_folder_of_the_heights(tmp_path):
    save_surface(tmp_path / "dsm.tif", gable)
    mask = save_surface(
        tmp_path / "mask.tif", lambda x, y: shapely.contains_xy(SOUTH, x, y) - 200, noise=0, dtype="uint8"
    )
    for _ in range(2):
        pv_map = pvlight.vectorize(mask, mask=True, dsm=tmp_path, probabilities=True)
        pv_map.write(tmp_path)
        assert pv_map.arrays["tilt_deg"].tolist() == pytest.approx([35], abs=0.3)


def test_stored_roofs_keep_their_measured_faces_and_take_a_new_assumed_tilt():
    half_flat = Roof([Face(0.5, 60, 90), Face(0.5, 0, np.nan, is_assumed=True)], 1)
    roofs = np.array([half_flat, Roof([Face(1, 0, np.nan, is_assumed=True)], why_assumed="flat")])
    roofs = np.append(roofs, usual_roof(roofs, np.array([30, 10]), 0))
    assert 1 / np.cos(np.radians(roofs[2].tilt_deg)) == pytest.approx((15 * 2 + 25) / 40, rel=1e-3)
    again = roofs_from_dict(roofs_to_dict(roofs), 60)
    assert [roof.tilt_deg for roof in again] == [60, 60, 60]
    assert [roof.azimuth_deg for roof in again] == pytest.approx([90, np.nan, np.nan], nan_ok=True)


def test_too_few_pixels_a_poor_fit_and_no_sheet_take_the_assumed_tilt(tmp_path):
    def thicket(x, y):
        return np.where(x > 12, np.random.default_rng(1).uniform(5, 9, x.shape), gable(x, y))

    shapes = [SOUTH, box(0, 1, 0.5, 1.5), box(14, 0, 20, 4), box(50, 0, 56, 4)]
    with pytest.warns(PvlightWarning, match="no plane for 75%"):
        pv_map = measured(shapes, save_surface(tmp_path / "dsm.tif", thicket), tilt_deg=20)
    assert pv_map.arrays["tilt_deg"].tolist()[1:] == [20] * 3
    assert pv_map.summary["assumed_tilt_arrays"] == {"flat": 0, "few_pixels": 2, "poor_fit": 1}


def test_a_folder_of_sheets_that_cut_an_array_and_a_vrt_give_the_result_of_one_file(tmp_path):
    whole = save_surface(tmp_path / "dsm.tif", gable)
    (tmp_path / "sheets").mkdir()
    with rasterio.open(whole) as file:
        for name, window in (
            ("a", ((0, file.height), (0, 125))),
            ("b", ((0, file.height), (125, file.width))),
        ):
            save_raster(
                tmp_path / f"sheets/{name}.tif",
                file.read(window=window),
                file.window_transform(window),
                file.crs,
            )
    copy_raster(whole, tmp_path / "dsm.vrt", driver="VRT")
    one, *others = (
        measured([SOUTH, NORTH], tmp_path / name).arrays for name in ("dsm.tif", "sheets", "dsm.vrt")
    )
    for other in others:
        assert other["tilt_deg"].tolist() == pytest.approx(one["tilt_deg"].tolist(), abs=0.05)


def test_a_large_roof_is_sampled_and_keeps_its_tilt(tmp_path):
    dsm = save_surface(
        tmp_path / "dsm.tif", lambda x, y: np.where(abs(x) < 28, 30 + x * rise(8), 0), pixel=0.1
    )
    (array,) = measured([box(-25, -25, 25, 25)], dsm).arrays.itertuples()
    assert (array.tilt_deg, array.azimuth_deg) == pytest.approx((8, 270), abs=0.1)


@pytest.mark.parametrize(
    ("options", "unit"),
    [
        ({"crs": "EPSG:2263", "pixel": 0.8, "scale": 1 / 0.3048}, "ft"),
        ({"crs": "EPSG:32618", "scale": 100, "dtype": "int32"}, "cm"),
    ],
)
def test_heights_of_an_unclear_unit_are_refused_until_the_flag_or_the_file_states_it(tmp_path, options, unit):
    ground = ground_at(-73.9, 40.7)
    dsm, arrays = (
        save_surface(tmp_path / "dsm.tif", gable, ground=ground, **options),
        features([SOUTH], "EPSG:32618", ground),
    )
    with pytest.raises(InputError, match="--dsm-unit"):
        pvlight.measure(arrays, dsm=dsm)
    assert pvlight.measure(arrays, dsm=dsm, dsm_unit=unit).arrays["tilt_deg"][0] == pytest.approx(35, abs=0.3)
    with rasterio.open(dsm, "r+") as file:
        file.units, file.scales = (["US survey foot"], [1]) if unit == "ft" else (["m"], [0.01])
    assert pvlight.measure(arrays, dsm=dsm).arrays["tilt_deg"][0] == pytest.approx(35, abs=0.3)


def test_a_terrain_model_gives_no_array_the_slope_of_its_hillside(tmp_path):
    with pytest.warns(PvlightWarning, match="terrain model"):
        pv_map = measured(
            [SOUTH], save_surface(tmp_path / "dtm.tif", lambda x, y: y * rise(25) + np.sin(x / 9))
        )
    assert "terrain model" in pv_map.summary["warnings"][0]
    assert pv_map.arrays["tilt_deg"].tolist() == [0]


def test_a_picture_and_a_model_of_another_place_are_refused(tmp_path):
    with pytest.raises(InputError, match="is a picture, not a surface model"):
        measured([SOUTH], save_raster(tmp_path / "rgb.tif", np.zeros((3, 9, 9), np.uint8)))
    with pytest.raises(InputError, match="outside the map"):
        measured([SOUTH], save_surface(tmp_path / "dsm.tif", gable, ground=ground_at(9, 45)))


def test_measuring_a_map_again_without_its_surface_model_leaves_no_stale_tilt(tmp_path):
    arrays = measured([SOUTH], save_surface(tmp_path / "dsm.tif", gable)).arrays
    with pytest.warns(PvlightWarning):
        assert list(pvlight.measure(arrays).arrays) == list(pvlight.measure(features([SOUTH])).arrays)
    own = pvlight.measure(features([SOUTH], tilt_deg=[12]), dsm=tmp_path / "dsm.tif").arrays
    assert (own["tilt_deg_given"][0], round(own["tilt_deg"][0])) == (12, 35)


def test_delfts_roofs_have_the_tilts_of_the_reference(real_data):
    faces = geopandas.read_file(real_data / "delft/roof-faces.geojson")
    faces = faces[(faces.area >= 10) & (faces["tilt"] >= 10)]
    arrays = pvlight.measure(faces, dsm=real_data / "delft/dsm.tif").arrays
    # In Delft, grid north is 0.8° west of true north.
    for errors in (arrays["tilt_deg"] - arrays["tilt"], arrays["azimuth_deg"] - arrays["azimuth"] + 0.8):
        assert (errors.abs().quantile([0.5, 0.9]) <= [1.2, 3]).all()


def test_the_synthetic_villages_surface_model_has_the_pitches_of_its_footprints(tmp_path):
    files = {"dsm": tmp_path / "dsm.tif", "buildings": tmp_path / "houses.gpkg"}
    arrays = pvlight.synthetic_roofs(tmp_path / "ortho.tif", (220, 345), **files)
    found = pvlight.measure(arrays, building_field="name", **files).arrays
    pitches = geopandas.read_file(files["buildings"]).set_index("name")["pitch_deg"]
    assert len(found) > 2
    assert found["tilt_deg"].tolist() == pytest.approx(pitches[found["building"]].tolist(), abs=1)


@pytest.mark.parametrize(("scale", "offset_m"), [(1 / 0.3048, 0), (1, 150)], ids=["feet", "no heights"])
def test_a_sheet_that_does_not_fit_its_neighbour_is_refused_by_name(tmp_path, scale, offset_m):
    with rasterio.open(save_surface(tmp_path / "whole.tif", gable)) as whole:
        heights, transform, crs = whole.read(1), whole.transform, whole.crs
    (sheets := tmp_path / "sheets").mkdir()
    save_raster(sheets / "west.tif", heights[:, :40], transform, crs)
    east = transform * rasterio.Affine.translation(40, 0)
    save_raster(sheets / "east.tif", heights[:, 40:], east, crs)
    shape = shapely.MultiPolygon([SOUTH, shapely.box(-25, 0, -24.9, 0.1)])
    assert tilt_of(sheets, shape) == pytest.approx(35, abs=0.5)
    save_raster(sheets / "west.tif", heights[:, :40] * scale + offset_m, transform, crs)
    with pytest.raises(pvlight.InputError, match=r"east\.tif and west\.tif differ by"):
        tilt_of(sheets, shape)
