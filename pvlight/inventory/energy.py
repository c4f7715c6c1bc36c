"""The arrays' output over a typical year, by pvlib's models.

Running those for each array would take minutes in a large town. So they run on a grid of tilts and azimuths,
and each roof face is a weighted mean of the four orientations around its own.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import pvlib
from numpy.typing import NDArray
from pandas import DataFrame
from scipy.sparse import csr_array

from pvlight.inventory.weather import Weather

# With these steps, a yield is within about 0.1% of that of the exact orientation.
_TILT_STEP_DEG, _AZIMUTH_STEP_DEG = 2.5, 5
_AZIMUTHS = 360 // _AZIMUTH_STEP_DEG
# Today's monocrystalline modules lose this share of their power for each degree above 25 °C.
_TEMPERATURE_COEFFICIENT = -0.0035
_ZONES_AT_ONCE = 1000


class Output(NamedTuple):
    """The ``kwh`` of each array, and the highest hourly output in kW of each zone and of all arrays."""

    kwh: NDArray[np.float64]
    zone_peaks_kw: NDArray[np.float64]
    peak_kw: float


def assumed_azimuth_deg(weather: Weather) -> int:
    """An array without a known facing is taken to face the equator."""
    return 180 if weather.latitude >= 0 else 0


def yearly_output(
    weather: Weather, faces: DataFrame, zones: NDArray[np.intp], zone_count: int, losses_percent: float
) -> Output:
    """Return the output of the arrays that have these ``faces``. ``zones`` holds each one's zone number."""
    rows, along_rows = np.divmod(faces["tilt_deg"].to_numpy() / _TILT_STEP_DEG, 1)
    columns, along_columns = np.divmod(
        faces["azimuth_deg"].fillna(assumed_azimuth_deg(weather)).to_numpy() / _AZIMUTH_STEP_DEG, 1
    )
    nodes, weights = [], []
    for row, column in product((0, 1), repeat=2):
        nodes.append((rows + row) * _AZIMUTHS + (columns + column) % _AZIMUTHS)
        weights.append(
            (along_rows if row else 1 - along_rows) * (along_columns if column else 1 - along_columns)
        )
    used, numbers = np.unique(np.concatenate(nodes), return_inverse=True)
    arrays = np.tile(faces["array"], 4)
    kwp = np.concatenate(weights) * np.tile(faces["kwp"], 4) * (1 - losses_percent / 100)
    hourly = np.empty((len(used), len(weather.hours)))
    for number, (row, column) in enumerate(zip(*np.divmod(used, _AZIMUTHS), strict=True)):
        hourly[number] = _kw_per_kwp(weather.hours, row * _TILT_STEP_DEG, column * _AZIMUTH_STEP_DEG)

    by_zone = csr_array((kwp, (zones[arrays], numbers)), shape=(zone_count, len(used)))
    peaks = [
        (by_zone[start : start + _ZONES_AT_ONCE] @ hourly).max(axis=1)
        for start in range(0, zone_count, _ZONES_AT_ONCE)
    ]
    kwh = np.bincount(arrays, kwp * hourly.sum(axis=1)[numbers], len(zones)).astype(float)
    return Output(kwh, np.concatenate(peaks), float((by_zone.sum(axis=0) @ hourly).max()))


def _kw_per_kwp(hours: DataFrame, tilt_deg: float, azimuth_deg: float) -> NDArray[np.float64]:
    """Return the output in each hour, before losses."""
    zenith, azimuth, dni, ghi, dhi, dni_extra, temp_air, wind_speed = (
        hours[name].to_numpy()
        for name in ("zenith", "azimuth", "dni", "ghi", "dhi", "dni_extra", "temp_air", "wind_speed")
    )
    light = pvlib.irradiance.get_total_irradiance(
        tilt_deg, azimuth_deg, zenith, azimuth, dni, ghi, dhi, dni_extra, albedo=0.2, model="perez"
    )
    # Perez's model gives NaN in an hour without diffuse light.
    diffuse = np.nan_to_num(light["poa_sky_diffuse"]) + light["poa_ground_diffuse"]
    through_glass = pvlib.iam.physical(pvlib.irradiance.aoi(tilt_deg, azimuth_deg, zenith, azimuth))
    temperature = pvlib.temperature.faiman(light["poa_direct"] + diffuse, temp_air, wind_speed)
    absorbed = light["poa_direct"] * through_glass + diffuse
    return pvlib.pvsystem.pvwatts_dc(absorbed, temperature, 1, _TEMPERATURE_COEFFICIENT)
