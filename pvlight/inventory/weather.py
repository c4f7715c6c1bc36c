"""Reading a typical year's weather from an EPW or a TMY3 file, with the sun's position in each hour."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pvlib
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


@dataclass(frozen=True, eq=False)
class Weather:
    """The ``hours`` with daylight: their irradiance, air temperature and wind, and where the sun stood."""

    name: str
    latitude: float
    longitude: float
    hours: DataFrame

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise InputError(f"There is no weather file {path}. Check the path.")
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over the limit of 50 MB. Give an EPW or TMY3 file of one year.")
        text, is_epw = path.read_text("utf-8-sig", errors="replace"), path.suffix.lower() == ".epw"
        try:
            data, place = (pvlib.iotools.read_epw if is_epw else pvlib.iotools.read_tmy3)(
                io.StringIO(text.rstrip(", \n"))
            )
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
