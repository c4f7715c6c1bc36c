"""A town has the same totals wherever it lies, however it is turned, projected and cut into sheets."""

from itertools import pairwise, product

import numpy as np
import pytest
import shapely
from geopandas import GeoDataFrame, GeoSeries
from pyproj import CRS
from rasterio import Affine
from rasterio.features import rasterize
from shapely import affinity

from pvlight import vectorize
from tests.helpers import fake_model, photo_of, save_raster

pytestmark = pytest.mark.usefixtures("undrawn")
# A longitude and a latitude, a system to photograph them in, and the rough metres of its unit.
PLACES = [
    (11.3, 48.1, "EPSG:25832", 1),
    (151.2, -33.9, "EPSG:32756", 1),
    (18.1, 59.3, "EPSG:3857", 0.51),
    (-122.3, 37.8, "EPSG:2227", 0.3048),
    (36.8, -1.3, "EPSG:4326", 111_000),
    (13.4, 52.5, "EPSG:3035", 1),
]


def town(rng):
    """In metres: 16 arrays, the houses under all but the last, and zones that cut the town anywhere."""
    arrays = []
    for x, y in product(range(-30, 31, 20), repeat=2):
        length, width = rng.uniform([2.5, 1.5], [5, 3])
        array = affinity.rotate(shapely.box(-length, -width, length, width), rng.uniform(0, 180))
        arrays.append(affinity.translate(array, x, y))
    # A border may cut arrays, but not in half.
    x, y = rng.choice([-11.5, 8.5]), rng.choice([-20, 0])
    zones = [shapely.box(-45, -45, x, 45), shapely.box(x, -45, 45, y), shapely.box(x, y, 20, 45)]
    return np.array(arrays), shapely.buffer(arrays[:-1], 1.5, join_style="mitre"), np.array(zones)


def photographed(folder, arrays, rng, gsd, as_mask):
    """Saves sheets of uneven sizes that overlap, on a grid that is turned at random."""
    west, south, east, north = arrays.total_bounds
    side = round(1.7 * max(east - west, north - south) / gsd)
    place = Affine.translation((west + east) / 2, (south + north) / 2) * Affine.rotation(rng.uniform(0, 360))
    place *= Affine.scale(gsd, -gsd) * Affine.translation(-side / 2, -side / 2)
    fine = rasterize(arrays, (3 * side, 3 * side), transform=place * Affine.scale(1 / 3))
    cover = fine.reshape(side, 3, side, 3).mean(axis=(1, 3), dtype=np.float32)
    pixels = cover if as_mask else (photo_of(cover > 1) - 145 * cover).round().astype(np.uint8)
    rows, columns = (
        pairwise([0, *np.sort(rng.choice(np.arange(9, side), 2, replace=False)), side]) for _ in "yx"
    )
    for (top, bottom), (left, right) in product(rows, columns):
        part = pixels[..., top : bottom + rng.integers(9), left : right + rng.integers(9)]
        save_raster(folder / f"{top}_{left}.tif", part, place * Affine.translation(left, top), arrays.crs)
    return folder


@pytest.mark.parametrize("seed", range(len(PLACES)))
def test_totals_agree_and_zones_and_buildings_add_up(tmp_path, seed):
    rng, (longitude, latitude, crs, unit_m) = np.random.default_rng(seed), PLACES[seed]
    arrays, houses, zones = town(rng)
    longitude, latitude = rng.uniform(-0.1, 0.1, 2) + np.array([longitude, latitude])
    local = CRS(proj="aeqd", lon_0=longitude, lat_0=latitude, datum="WGS84")
    turn = rng.uniform(0, 360)

    def placed(shapes, system):
        return GeoSeries(shapes, crs=local).rotate(turn, (0, 0)).to_crs(system)

    as_mask = seed % 2 == 0
    sheets = photographed(tmp_path, placed(arrays, crs), rng, rng.uniform(0.18, 0.3) / unit_m, as_mask)
    pv_map = vectorize(
        sheets,
        **{"mask": True} if as_mask else {"model": fake_model(gsd=0.25), "tta": "none"},
        block_size=int(rng.integers(100, 400)),
        zones=GeoDataFrame({"name": [*"abc"]}, geometry=placed(zones, 4326)),
        zone_field="name",
        buildings=GeoDataFrame({"name": range(15)}, geometry=placed(houses, 3857)),
        building_field="name",
    )

    summary, areas = pv_map.summary, shapely.area(arrays)
    assert (summary["arrays"], summary["area_m2"]) == (16, pytest.approx(areas.sum(), rel=0.01))
    modules_per_m2 = 1 / np.cos(np.radians(30)) / (1.722 * 1.134)
    assert summary["kwp"] == pytest.approx(areas.sum() * modules_per_m2 * 0.31, rel=0.02)
    for table in (pv_map.arrays.assign(arrays=1), pv_map.zones, pv_map.buildings):
        for total in ("arrays", "area_m2", "modules", "kwp"):
            assert table[total].sum() == pytest.approx(summary[total], abs=0.01)
    in_zones = shapely.area(shapely.intersection(zones[:, None], arrays)) > areas / 2
    assert pv_map.zones["area_m2"][:3].tolist() == pytest.approx(in_zones @ areas, rel=0.02)
    by_house = pv_map.buildings.set_index("building")["area_m2"]
    assert by_house[[str(number) for number in range(15)]].tolist() == pytest.approx(areas[:15], rel=0.04)
