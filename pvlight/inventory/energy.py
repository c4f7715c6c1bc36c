"""A typical year's weather from an EPW or a TMY3 file, and the arrays' output in it by pvlib's models.

Running those for each array would take minutes in a large town. So they run on a grid of tilts and azimuths,
and each roof face is a weighted mean of the four orientations around its own.

pvlib is an extra and slow to load, so the functions that need it import it.
"""

import io
import re
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from numpy.typing import NDArray
from pandas import DataFrame, DatetimeIndex, Timedelta

from pvlight.errors import InputError, warn

_MAX_BYTES = 50_000_000
# The formats mark a missing value by one outside these ranges, such as 9999.
_RANGES = {
    "ghi": (-20, 1600),
    "dni": (-20, 1600),
    "dhi": (-20, 1600),
    "temp_air": (-80, 70),
    "wind_speed": (0, 80),
}
# Global irradiance is the diffuse plus the direct on level ground. Half an hour's shift breaks that by 5%.
_MAX_MISMATCH = 0.05
# With these steps, a yield is within about 0.1% of that of the exact orientation.
_TILT_STEP_DEG, _AZIMUTH_STEP_DEG = 2.5, 5
_AZIMUTHS = 360 // _AZIMUTH_STEP_DEG
# Today's monocrystalline modules lose this share of their power for each degree above 25 °C.
_TEMPERATURE_COEFFICIENT = -0.0035
_ZONES_AT_ONCE = 1000


@dataclass(frozen=True, eq=False)
class Weather:
    """The ``hours`` with daylight: their irradiance, air temperature and wind, and where the sun stood."""

    name: str
    latitude: float
    longitude: float
    hours: DataFrame

    @property
    def assumed_azimuth_deg(self) -> int:
        """An array without a known facing is taken to face the equator."""
        return 180 if self.latitude >= 0 else 0

    @classmethod
    def read(cls, path: Path) -> Self:
        if not find_spec("pvlib"):
            raise InputError(
                '--weather needs the extra `yield`. In the folder of pvlight, run `pip install ".[yield]"`.'
            )
        from pvlib.iotools import read_epw, read_tmy3

        if not path.is_file():
            raise InputError(f"There is no weather file {path}. Check the path.")
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over the limit of 50 MB. Give an EPW or TMY3 file of one year.")
        text, is_epw = path.read_text("utf-8-sig", errors="replace"), path.suffix.lower() == ".epw"
        try:
            read = read_epw if is_epw else read_tmy3
            data, place = read(io.StringIO(text.rstrip(", \n")))
            hours = data[list(_RANGES)].astype(float)
            readings = _epw_times(data.index, text) if is_epw else [data.index - Timedelta(minutes=30)]
        except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} cannot be read as {'an EPW' if is_epw else 'a TMY3'} file. Give an EPW file, named "
                "*.epw, or a TMY3 file, as it was downloaded. From PVGIS, take the EPW."
            ) from error
        if len(hours) not in (8760, 8784) or data.index.strftime("%m%d%H").nunique() < 8759:
            raise InputError(f"{path} has {len(hours):,} rows, not one for each hour. Give a whole year.")
        for name, (low, high) in _RANGES.items():
            if len(missing := hours.index[~hours[name].between(low, high)]):
                raise InputError(
                    f"{path} lacks {name} in {len(missing):,} hour(s), first on {missing[0]:%d %B}. Give a "
                    "file without gaps."
                )
        hours[["ghi", "dni", "dhi"]] = hours[["ghi", "dni", "dhi"]].clip(lower=0)
        if not hours["ghi"].any():
            raise InputError(f"{path} has no irradiance at all. Give a file that has.")
        hours = min((_with_sun(hours, times, place) for times in readings), key=_mismatch)
        if not _mismatch(hours) <= _MAX_MISMATCH:
            warn(
                f"The irradiance in {path} does not fit the sun's position: global and direct plus diffuse "
                f"differ by {_mismatch(hours):.0%}. If its time zone or place is wrong, so are the yields of "
                "east and west roofs."
            )
        return cls(path.name, place["latitude"], place["longitude"], hours[hours[["ghi", "dni"]].any(axis=1)])


def _epw_times(starts: DatetimeIndex, text: str) -> list[DatetimeIndex]:
    """Return the ways to read when each row's irradiance holds. pvlib gives the start of each hour."""
    if not (offset := re.search(r"Irradiance Time Offset \(h\):\s*([-+]?[\d.]+)", text[:5000])):
        return [starts + Timedelta(minutes=30)]
    # The offset counts from the hour's end. PVGIS, which writes it, gives UTC whatever zone the header names.
    local = starts + Timedelta(hours=1 + float(offset[1]))
    return [local.tz_localize(None).tz_localize("UTC"), local]


def _with_sun(hours: DataFrame, times: DatetimeIndex, place: dict[str, Any]) -> DataFrame:
    import pvlib

    sun = pvlib.solarposition.get_solarposition(
        times, place["latitude"], place["longitude"], place["altitude"]
    )
    return hours.set_axis(times).assign(
        zenith=sun["apparent_zenith"].to_numpy(),
        azimuth=sun["azimuth"].to_numpy(),
        dni_extra=pvlib.irradiance.get_extra_radiation(times).to_numpy(),
    )


def _mismatch(hours: DataFrame) -> float:
    direct = hours["dni"] * np.cos(np.radians(hours["zenith"])).clip(lower=0)
    return float((hours["ghi"] - hours["dhi"] - direct).abs().sum() / hours["ghi"].sum())


class Output(NamedTuple):
    """The ``kwh`` of each array, and the highest hourly output in kW of each zone and of all arrays."""

    kwh: NDArray[np.float64]
    zone_peaks_kw: NDArray[np.float64]
    peak_kw: float


def yearly_output(
    weather: Weather, faces: DataFrame, zones: NDArray[np.intp], zone_count: int, losses_percent: float
) -> Output:
    """Return the output of the arrays that have these ``faces``. ``zones`` holds each one's zone number."""
    rows, along_rows = np.divmod(faces["tilt_deg"].to_numpy() / _TILT_STEP_DEG, 1)
    columns, along_columns = np.divmod(
        faces["azimuth_deg"].fillna(weather.assumed_azimuth_deg).to_numpy() / _AZIMUTH_STEP_DEG, 1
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

    by_zone = scipy.sparse.csr_array((kwp, (zones[arrays], numbers)), shape=(zone_count, len(used)))
    peaks = [
        (by_zone[start : start + _ZONES_AT_ONCE] @ hourly).max(axis=1)
        for start in range(0, zone_count, _ZONES_AT_ONCE)
    ]
    kwh = np.bincount(arrays, kwp * hourly.sum(axis=1)[numbers], len(zones)).astype(float)
    return Output(kwh, np.concatenate(peaks), float((by_zone.sum(axis=0) @ hourly).max()))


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
