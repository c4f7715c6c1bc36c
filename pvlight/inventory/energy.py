"""The arrays' output in a typical year, by pvlib's models.

Running those for each array would take minutes in a large town. So they run on a grid of tilts and azimuths,
and each roof face is a weighted mean of the four orientations around its own.

pvlib is an extra and slow to load, so the functions that need it import it.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray
from pandas import DataFrame

from pvlight.inventory.weather import Weather, check_pvlib

# The percentage of plants that face each number of degrees away from the equator. Of the 17,365 plants in the
# French register BDAPPV, 51% face within 22.5° of south, 37% up to 67.5° off, 11% up to 112.5° off, and 1.5%
# north. East and west share each figure.
_FACINGS = {0: 51, -45: 18.5, 45: 18.5, -90: 5.5, 90: 5.5, 180: 1.5}
# With these steps, a yield is within about 0.1% of that of the exact orientation.
_TILT_STEP_DEG, _AZIMUTH_STEP_DEG = 2.5, 5
_AZIMUTHS = 360 // _AZIMUTH_STEP_DEG
# The grid has a column for each azimuth, and a last one for the mix of facings.
_MIX, _COLUMNS = _AZIMUTHS, _AZIMUTHS + 1
# Today's monocrystalline modules lose this share of their power for each degree above 25 °C.
_TEMPERATURE_COEFFICIENT = -0.0035
_ZONES_AT_ONCE = 1000


class Output(NamedTuple):
    """The ``kwh`` of each array, and the highest hourly output in kW of each zone and of all arrays."""

    kwh: NDArray[np.float64]
    zone_peaks_kw: NDArray[np.float64]
    peak_kw: float


def yearly_output(
    weather: Weather,
    faces: DataFrame,
    zones: NDArray[np.intp],
    zone_count: int,
    losses_percent: float,
    azimuth_deg: float | None = None,
) -> Output:
    """Return the output of the arrays that have these ``faces``.

    Args:
        zones: Each array's zone number.
        azimuth_deg: The facing of the faces that have none. By default it is the mix of installed plants.
    """
    check_pvlib()
    azimuths = faces["azimuth_deg"] if azimuth_deg is None else faces["azimuth_deg"].fillna(azimuth_deg)
    rows, along_rows = np.divmod(faces["tilt_deg"].to_numpy() / _TILT_STEP_DEG, 1)
    columns, along_columns = np.divmod(azimuths.fillna(0).to_numpy() / _AZIMUTH_STEP_DEG, 1)
    nodes, weights = [], []
    for row, column in product((0, 1), repeat=2):
        own_columns = np.where(azimuths.isna(), _MIX, (columns + column) % _AZIMUTHS)
        nodes.append((rows + row) * _COLUMNS + own_columns)
        weights.append(
            (along_rows if row else 1 - along_rows) * (along_columns if column else 1 - along_columns)
        )
    used, numbers = np.unique(np.concatenate(nodes), return_inverse=True)
    arrays = np.tile(faces["array"], 4)
    kwp = np.concatenate(weights) * np.tile(faces["kwp"], 4) * (1 - losses_percent / 100)
    hourly = np.empty((len(used), len(weather.hours)))
    for number, (row, column) in enumerate(zip(*np.divmod(used, _COLUMNS), strict=True)):
        if column == _MIX:
            hourly[number] = _mixed_kw_per_kwp(weather, row * _TILT_STEP_DEG)
        else:
            hourly[number] = _kw_per_kwp(weather.hours, row * _TILT_STEP_DEG, column * _AZIMUTH_STEP_DEG)

    by_zone = scipy.sparse.csr_array((kwp, (zones[arrays], numbers)), shape=(zone_count, len(used)))
    peaks = [
        (by_zone[start : start + _ZONES_AT_ONCE] @ hourly).max(axis=1)
        for start in range(0, zone_count, _ZONES_AT_ONCE)
    ]
    kwh = np.bincount(arrays, kwp * hourly.sum(axis=1)[numbers], len(zones)).astype(float)
    return Output(kwh, np.concatenate(peaks), float((by_zone.sum(axis=0) @ hourly).max()))


def _mixed_kw_per_kwp(weather: Weather, tilt_deg: float) -> NDArray[np.float64]:
    equator_deg = 180 if weather.latitude >= 0 else 0
    outputs = [_kw_per_kwp(weather.hours, tilt_deg, (equator_deg + off) % 360) for off in _FACINGS]
    return np.average(outputs, axis=0, weights=list(_FACINGS.values()))


def _kw_per_kwp(hours: DataFrame, tilt_deg: float, azimuth_deg: float) -> NDArray[np.float64]:
    """Return the output in each hour, before losses."""
    import pvlib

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
