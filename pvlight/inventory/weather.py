"""A typical year's weather, checked against the sun.

Half an hour's error in the times moves the yields of east and west roofs by 5% or more, and files often state
their times wrongly. So the times are fitted twice. The brightest hours must follow the curve of a clear sky,
and global irradiance must be the diffuse plus the direct on level ground. The second fit alone would not do,
because many files computed their direct irradiance from the other two, at the same wrong times.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray
from pandas import DataFrame, DatetimeIndex, Series, to_timedelta

from pvlight.errors import InputError, warn
from pvlight.inventory.weather_files import LABELS, WeatherFile, read_weather_file

_IRRADIANCE = ["ghi", "dni", "dhi"]
# The formats mark a missing value by one outside these ranges, such as 9999.
_RANGES = dict.fromkeys(_IRRADIANCE, (-20, 1600)) | {"temp_air": (-80, 70), "wind_speed": (0, 80)}
# The "extremely rare" limits of QCRad (Long and Shi, 2008): a factor, an exponent of the zenith angle's
# cosine, and a margin in W/m².
_LIMITS = {"ghi": (1.2, 1.2, 50), "dni": (0.95, 0.2, 10), "dhi": (0.75, 1.2, 30)}
_SOLAR_CONSTANT = 1361
# If more than this share of the light is beyond those limits, the file is of another place.
_MAX_BEYOND = 0.01
# A clear noon lets about three quarters of the sun's light through. Btu and J/cm² would read as a quarter.
_MIN_CLEARNESS = 0.4
# With the sun over 15°, even a storm leaves some light.
_LIT_COSINE = 0.26
# PVGIS's own files have a few dark days. Up to this share of the year's sun, they count as published.
_MAX_DARK = 0.015
# Gaps are filled if each is at most a day long, and a column lacks at most 1% of the year.
_MAX_GAP_HOURS, _MAX_MISSING_HOURS = 24, 87
# On real files, both fits are within two minutes of the truth. Hills on one side or morning fog can lead the
# clear sky's fit further off, but not by the half hour that is the smallest usual mistake.
_SAME_MINUTES, _SHADED_MINUTES = 4, 20
# In a sound file, global irradiance and the sum of its parts differ by 1% or less.
_MAX_MISMATCH = 0.025
# One column may lag the others by these hours.
_LAGS = np.arange(-2, 2.5, 0.5)
# Summer time is looked for in this many days at a time.
_DAYS = 15


@dataclass(frozen=True, eq=False)
class Weather:
    """The ``hours`` with daylight: their irradiance, air temperature and wind, and where the sun stood."""

    name: str
    latitude: float
    longitude: float
    hours: DataFrame

    @classmethod
    def read(cls, path: Path) -> Self:
        check_pvlib()
        file, name = read_weather_file(path), path.name
        hours = DataFrame(
            {one: file.hours[one].where(file.hours[one].between(*_RANGES[one])) for one in LABELS}
        )
        hours[_IRRADIANCE] = hours[_IRRADIANCE].clip(lower=0)
        sun = _Sun(DatetimeIndex(hours.index), file.latitude, file.longitude)
        _check_gaps(hours, name)
        _check_light(hours, sun, name)
        # Loggers write 0 for a gap. Whole days of that would mislead the fit, and single hours need it.
        is_dark_day = hours["ghi"].groupby(hours.index.date).transform("sum") == 0
        hours = _without_darkness(hours, is_dark_day, sun.noon_cosines, name)
        minutes = _fitted_minutes(hours, sun, file.stated_minutes, name)
        hours = _without_darkness(hours, hours["ghi"] == 0, sun.cosines(minutes), name)
        limits = _limits(sun, minutes)
        if (hours["ghi"] - limits["ghi"]).clip(lower=0).sum() > _MAX_BEYOND * hours["ghi"].sum():
            raise InputError(
                f"{name} has more light than the sun can give at the latitude {file.latitude:g} that its "
                "first line states. Correct that, or give another file."
            )
        hours = _filled(_in_step(hours, sun.cosines(minutes), name), limits, name)
        hours = _with_direct_light_that_fits(hours, sun.cosines(minutes), limits["dni"], name)
        hours = _with_sun(hours, minutes, file)
        daylight = hours[hours[["ghi", "dni"]].any(axis=1)]
        return cls(name, file.latitude, file.longitude, daylight.reset_index(drop=True))

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**stored)


def check_pvlib() -> None:
    if not find_spec("pvlib"):
        raise InputError(
            'Yields need the extra `yield`. In the folder of pvlight, run `pip install ".[yield]"`.'
        )


class _Sun:
    """The sun's path through the hours of a year, to within a minute, and quick enough to try many times."""

    def __init__(self, starts: DatetimeIndex, latitude: float, longitude: float) -> None:
        from pvlib import solarposition

        days = starts.day_of_year.to_numpy()
        declination = solarposition.declination_spencer71(days)
        self._mean = np.sin(np.radians(latitude)) * np.sin(declination)
        self._amplitude = np.cos(np.radians(latitude)) * np.cos(declination)
        self.noon_cosines = self._mean + self._amplitude
        ahead_minutes = 4 * longitude + solarposition.equation_of_time_spencer71(days)
        self._minutes_from_noon = 60 * (starts.hour.to_numpy() - 12) + ahead_minutes

    def cosines(self, minutes: ArrayLike) -> NDArray[np.float64]:
        """Return the cosine of the zenith angle that many minutes after each hour's start, and 0 at night."""
        hour_angles = np.radians((self._minutes_from_noon + np.asarray(minutes)) / 4)
        return (self._mean + self._amplitude * np.cos(hour_angles)).clip(min=0)


def _check_gaps(hours: DataFrame, name: str, note: str = "") -> None:
    for column, label in LABELS.items():
        is_missing = hours[column].isna()
        longest = is_missing.groupby((~is_missing).cumsum()).sum().max()
        if longest > _MAX_GAP_HOURS or is_missing.sum() > _MAX_MISSING_HOURS:
            raise InputError(
                f"{name} has no {label} from {_RANGES[column][0]} to {_RANGES[column][1]:,} in "
                f"{_hours_text(is_missing)}.{note} Only gaps of up to a day, and {_MAX_MISSING_HOURS} "
                "hours in all, are filled. Give a fuller file."
            )


def _without_darkness(
    hours: DataFrame, is_dark: Series, cosines: NDArray[np.float64], name: str
) -> DataFrame:
    """Make gaps of the hours that have no light although the sun is up, if they are enough to matter."""
    is_dark = is_dark & (cosines > _LIT_COSINE)
    if cosines[is_dark].sum() <= _MAX_DARK * cosines.sum():
        return hours
    hours = hours.assign(**{column: hours[column].mask(is_dark) for column in _IRRADIANCE})
    _check_gaps(hours, name, " An irradiance of 0 by day counts as a gap.")
    return hours


def _hours_text(chosen: Series) -> str:
    first = chosen.index[chosen][0]
    return f"{chosen.sum():,} hour(s), first in hour {first.hour + 1} of {first.day} {first:%B}"


def _check_light(hours: DataFrame, sun: _Sun, name: str) -> None:
    """Refuse totals that no place on Earth has."""
    total, diffuse = hours["ghi"].sum() / 1000, hours["dhi"].sum() / 1000
    if total < 200 or not 0.03 * total < diffuse < 1.02 * total:
        raise InputError(
            f"{name} has a global irradiance of {total:,.0f} kWh/m² a year and a diffuse one of "
            f"{diffuse:,.0f}, which no place has. Give a file that has both, in W/m²."
        )
    brightest, above_the_air = hours["ghi"].quantile(0.995), _SOLAR_CONSTANT * sun.noon_cosines.max()
    if brightest < _MIN_CLEARNESS * above_the_air:
        raise InputError(
            f"The brightest hours of {name} have {brightest:,.0f} W/m², far less than a clear sky gives at "
            "the latitude that its first line states. Correct that, or give the irradiance in W/m²."
        )


def _fitted_minutes(hours: DataFrame, sun: _Sun, stated: list[float], name: str) -> NDArray[np.float64]:
    """Return, for each hour, the minutes from its start to the time in UTC at which its irradiance holds."""
    ghi = hours["ghi"].fillna(0).to_numpy()
    whole_hours = np.arange(-14, 14) * 60
    rough = whole_hours[_above_clear_sky(ghi, sun.cosines(whole_hours[:, None])).sum(axis=1).argmin()]
    summer_time = _summer_time(hours, sun, rough)
    tried = rough + np.arange(-90, 91)
    cosines = sun.cosines(tried[:, None] + summer_time)
    by_sky = tried[_above_clear_sky(ghi, cosines).sum(axis=1).argmin()]
    by_sum = tried[_mismatches(hours, cosines).sum(axis=1).argmin()]

    nearest = min(stated, key=lambda one: abs(_difference(one, by_sky)))
    allowed = _SHADED_MINUTES if abs(_difference(nearest, by_sum)) <= _SAME_MINUTES else _SAME_MINUTES
    if abs(_difference(nearest, by_sky)) <= allowed:
        minutes = nearest
    else:
        minutes = by_sum if abs(by_sum - by_sky) <= _SAME_MINUTES else by_sky
        late = _difference(minutes, nearest)
        warn(
            f"The irradiance in {name} fits the sun {abs(late):.0f} minutes "
            f"{'later' if late > 0 else 'earlier'} than its times and its time zone say. The yields use the "
            "times that fit."
        )
    if summer_time.any():
        warn(f"The times in {name} jump by an hour, as in summer time. The yields use the times that fit.")
    return minutes + summer_time


def _difference(minutes: float, other: float) -> float:
    """Return how much later one time of day is than the other, from −12 to 12 hours."""
    return (minutes - other + 720) % 1440 - 720


def _summer_time(hours: DataFrame, sun: _Sun, rough: float) -> NDArray[np.float64]:
    """Return, for each hour, the minutes by which the clock of its day differs from that of most days."""
    tried = rough + np.arange(-120, 121, 10)
    daily = _mismatches(hours, sun.cosines(tried[:, None])).reshape(len(tried), -1, 24).sum(axis=2)
    costs = scipy.ndimage.uniform_filter1d(daily, _DAYS, axis=1, mode="wrap")
    best = tried[costs.argmin(axis=0)]
    # Days without direct light fit any time, and keep the clock of the days before.
    is_clear = costs.min(axis=0) < 0.2 * np.median(costs, axis=0)
    if not is_clear.any():
        return np.zeros(len(hours))
    jumps = ((best - np.quantile(best[is_clear], 0.5, method="lower")) / 60).round()
    return np.repeat(60 * Series(jumps).where(is_clear).ffill().bfill().to_numpy(), 24)


def _above_clear_sky(ghi: NDArray[np.float64], cosines: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return by how much each hour is brighter than a curve a little below the clear sky's."""
    # This is the shape of Haurwitz's model. Its height is taken from the file's own brightest hours.
    curves = cosines * np.exp(-0.059 / cosines.clip(min=1e-3))
    return (ghi - 0.9 * np.quantile(ghi, 0.99) / np.quantile(curves[0], 0.99) * curves).clip(min=0)


def _mismatches(hours: DataFrame, cosines: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return how far each hour's global irradiance is from the sum of its parts."""
    ghi, dni, dhi = hours[_IRRADIANCE].to_numpy().T
    return np.nan_to_num(np.abs(ghi - dhi - dni * cosines))


def _mismatch(hours: DataFrame, cosines: NDArray[np.float64]) -> float:
    return float(_mismatches(hours, cosines).sum() / hours["ghi"].sum())


def _in_step(hours: DataFrame, cosines: NDArray[np.float64], name: str) -> DataFrame:
    """Move the direct and the diffuse irradiance to the times of the global one, if they are at others."""
    if _mismatch(hours, cosines) <= _MAX_MISMATCH:
        return hours
    rows = np.arange(len(hours))
    direct, diffuse = ([np.interp(rows + lag, rows, hours[one]) for lag in _LAGS] for one in ("dni", "dhi"))
    moved = (hours.assign(dni=dni, dhi=dhi) for dni, dhi in product(direct, diffuse))
    best = min(moved, key=lambda one: _mismatch(one, cosines))
    # Moving a column by half an hour also smooths it, which gains a little by itself.
    if _mismatch(best, cosines) > 0.7 * _mismatch(hours, cosines):
        return hours
    warn(f"The columns of {name} disagree in their times. The yields use those of the global irradiance.")
    return best


def _limits(sun: _Sun, minutes: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    highest = np.max([sun.cosines(minutes + offset) for offset in (-30, 0, 30)], axis=0)
    return {
        column: factor * _SOLAR_CONSTANT * highest**exponent + margin
        for column, (factor, exponent, margin) in _LIMITS.items()
    }


def _filled(hours: DataFrame, limits: Mapping[str, NDArray[np.float64]], name: str) -> DataFrame:
    """Replace missing and impossible values by those of the same hour on the days before and after."""
    is_odd = DataFrame({column: hours[column] > limit for column, limit in limits.items()})
    is_missing = hours.isna().any(axis=1)
    # Many sound files have some direct light just before sunrise, which carries next to no energy.
    if (is_noted := is_missing | is_odd[["ghi", "dhi"]].any(axis=1)).any():
        warn(
            f"{name} has missing or impossible values in {_hours_text(is_noted)}. They are filled from the "
            "same hour of the days before and after."
        )
    hours = hours.copy()
    hours.loc[(is_odd | hours[_IRRADIANCE].isna()).any(axis=1), _IRRADIANCE] = np.nan
    by_day = DataFrame(hours.to_numpy().reshape(-1, 24 * len(hours.columns)))
    filled = by_day.interpolate(limit_direction="both").fillna(0).to_numpy()
    return DataFrame(filled.reshape(hours.shape), hours.index, hours.columns)


def _with_direct_light_that_fits(
    hours: DataFrame, cosines: NDArray[np.float64], limit: NDArray[np.float64], name: str
) -> DataFrame:
    mismatch = _mismatch(hours, cosines)
    if mismatch <= _MAX_MISMATCH:
        return hours
    warn(
        f"The columns of {name} disagree: global irradiance and the sum of its parts differ by "
        f"{mismatch:.0%}. The yields use the global and the diffuse irradiance, and compute the direct one."
    )
    # With the sun under 3°, the division would magnify any error.
    direct = ((hours["ghi"] - hours["dhi"]) / cosines.clip(min=0.05)).clip(0, limit)
    return hours.assign(dni=direct, dhi=hours["ghi"] - direct * cosines)


def _with_sun(hours: DataFrame, minutes: NDArray[np.float64], file: WeatherFile) -> DataFrame:
    import pvlib

    times = hours.index + to_timedelta(minutes, "min")
    sun = pvlib.solarposition.get_solarposition(times, file.latitude, file.longitude, file.altitude_m)
    return hours.assign(
        zenith=sun["apparent_zenith"].to_numpy(),
        azimuth=sun["azimuth"].to_numpy(),
        dni_extra=pvlib.irradiance.get_extra_radiation(times).to_numpy(),
    )
