import numpy as np
import pandas as pd
import pvlib
import pytest
from shapely import box

import pvlight
from pvlight import InputError, PvlightWarning
from tests.inventory.houses import SOUTH, features, gable, ground_at, save_surface
from tests.inventory.weather_files import TMY3, kw_per_kwp, save_epw

pytestmark = pytest.mark.filterwarnings("error::pvlight.PvlightWarning")
OFFSET = "Irradiance Time Offset (h):-0.8"


def two_houses(x, y):
    """One faces south and north, and the other east and west."""
    return gable(x + 15, y, 31, 47) + gable(y, x - 15, 38, 38)


@pytest.mark.parametrize(
    ("times", "comment"),
    [
        (None, "none"),
        (lambda starts: starts + pd.Timedelta(hours=1.2), OFFSET),
        (lambda starts: starts + pd.Timedelta(hours=0.2), OFFSET),
    ],
    ids=["standard", "offset in UTC, as from PVGIS", "offset in the header's zone"],
)
def test_yields_and_peaks_are_those_of_a_direct_run_of_pvlib(tmp_path, times, comment):
    weather = save_epw(tmp_path / "year.epw", times, comment)
    shapes = [
        box(-19, -5, -11, -1),
        box(-19, 1, -11, 5),
        box(10, -7, 14, -3),
        box(16, -7, 20, -3),
        box(11, 0, 19, 6),
    ]
    zones = features([box(-30, -9, 0, 9), box(0, -9, 30, 9)], feeder=["a", "b"])
    options = {"weather": tmp_path / "year.epw", "losses_percent": 10, "zones": zones, "zone_field": "feeder"}
    pv_map = pvlight.measure(features(shapes), dsm=save_surface(tmp_path / "dsm.tif", two_houses), **options)
    south, north, west, east = (
        0.9 * kw_per_kwp(weather, 45, 8, *plane) for plane in ((31, 180), (47, 0), (38, 270), (38, 90))
    )
    hourly = [
        kwp * one
        for kwp, one in zip(pv_map.arrays["kwp"], (south, north, west, east, (west + east) / 2), strict=True)
    ]
    assert pv_map.arrays["kwh_per_year"].tolist() == pytest.approx([one.sum() for one in hourly], rel=0.005)
    peaks = [sum(part).max() for part in (hourly[:2], hourly[2:], hourly)]
    assert [*pv_map.zones["peak_kw"], pv_map.summary["peak_kw"]] == pytest.approx(peaks, rel=0.005)
    assert pv_map.zones["kwh_per_year"].sum() == pytest.approx(pv_map.summary["kwh_per_year"])


def mixed(weather, latitude, longitude, tilt):
    """The hourly output of the French register's facings, whose shares add up to 100.5%."""
    shares = {180: 51, 135: 18.5, 225: 18.5, 90: 5.5, 270: 5.5, 0: 1.5}
    turn = 180 if latitude < 0 else 0
    outputs = (
        n * kw_per_kwp(weather, latitude, longitude, tilt, (to + turn) % 360) for to, n in shares.items()
    )
    return sum(outputs) / 100.5


def test_an_array_without_a_facing_has_the_mix_of_installed_plants_or_the_stated_azimuth():
    data = pvlib.iotools.read_tmy3(TMY3)[0].shift(-30, freq="min")
    arrays = features([SOUTH], "EPSG:32617", ground_at(-80, 36))
    for azimuth, hourly, words in [
        (None, mixed(data, 36.1, -79.95, 33), "mix of facings"),
        (180, kw_per_kwp(data, 36.1, -79.95, 33, 180), "azimuth of 180°"),
    ]:
        pv_map = pvlight.measure(arrays, weather=TMY3, tilt_deg=33, azimuth_deg=azimuth)
        (array,) = pv_map.arrays.itertuples()
        expected = 0.86 * array.kwp * hourly
        assert array.kwh_per_year == pytest.approx(expected.sum(), rel=0.002)
        assert pv_map.summary["peak_kw"] == pytest.approx(expected.max(), rel=0.005)
        assert (array.tilt_deg, array.tilt_source, np.isnan(array.azimuth_deg)) == (33, "assumed", True)
        assert words in str(pv_map)


def test_in_the_south_the_mix_is_mirrored_and_a_far_file_warns(tmp_path):
    weather = save_epw(tmp_path / "south.epw", latitude=-30)
    with pytest.warns(PvlightWarning, match="8,305 km from the map"):
        pv_map = pvlight.measure(features([SOUTH]), weather=tmp_path / "south.epw", tilt_deg=30)
    expected = 0.86 * pv_map.summary["kwp"] * mixed(weather, -30, 8, 30).sum()
    assert pv_map.summary["kwh_per_year"] == pytest.approx(expected, rel=0.002)


def test_losses_given_as_a_share_are_refused():
    with pytest.raises(InputError, match="give 14"):
        pvlight.measure(features([SOUTH]), weather=TMY3, losses_percent=0.14)
