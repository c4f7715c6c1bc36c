"""Reading a year in hours from an EPW or a TMY3 file.

pvlib's readers refuse a whole file for one odd row or one comma in a name, and cannot say which it was.
"""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pandas import DataFrame, Series, Timedelta, date_range, read_csv, to_datetime, to_numeric

from pvlight.errors import InputError

LABELS = {
    "ghi": "global irradiance",
    "dni": "direct irradiance",
    "dhi": "diffuse irradiance",
    "temp_air": "air temperature",
    "wind_speed": "wind speed",
}
_MAX_BYTES = 50_000_000
_EPW_HEADER_LINES = 8
_EPW_COLUMNS = {
    "month": 1,
    "day": 2,
    "hour": 3,
    "temp_air": 6,
    "ghi": 13,
    "dni": 14,
    "dhi": 15,
    "wind_speed": 21,
}
_EPW_PLACE = {"latitude": 6, "longitude": 7, "time zone": 8, "altitude": 9}
# Vendors spell the units differently, so only the start of each name counts.
_TMY3_COLUMNS = {
    "date": "Date (",
    "time": "Time (",
    "ghi": "GHI (",
    "dni": "DNI (",
    "dhi": "DHI (",
    "temp_air": "Dry-bulb (",
    "wind_speed": "Wspd (",
}
_TMY3_PLACE = {"time zone": 3, "latitude": 4, "longitude": 5, "altitude": 6}
_PLACE_RANGES = {
    "latitude": (-90, 90),
    "longitude": (-180, 360),
    "time zone": (-12, 14),
    "altitude": (-500, 9000),
}
_AS_DOWNLOADED = (
    "Give an EPW file, named *.epw, or a TMY3 file, as it was downloaded. From PVGIS, take the EPW."
)


class WeatherFile(NamedTuple):
    """What a file says.

    Attributes:
        hours: A row for each hour of one year, indexed by its start. What the file lacks is NaN.
        stated_minutes: The ways to read when the irradiance holds, as minutes from that index to UTC.
    """

    latitude: float
    longitude: float
    altitude_m: float
    hours: DataFrame
    stated_minutes: list[float]


def read_weather_file(path: Path) -> WeatherFile:
    if not path.is_file():
        raise InputError(f"There is no weather file {path}. Check the path.")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path.name} is over the limit of 50 MB. Give an EPW or TMY3 file of one year.")
    text, is_epw = path.read_text("utf-8-sig", errors="replace"), path.suffix.lower() == ".epw"
    try:
        place, rows = _read_epw(text, path.name) if is_epw else _read_tmy3(text, path.name)
    except InputError:
        raise
    except (csv.Error, ValueError) as error:
        kind = "an EPW" if is_epw else "a TMY3"
        raise InputError(f"{path.name} cannot be read as {kind} file ({error}). {_AS_DOWNLOADED}") from error
    zone_minutes = 60 * place["time zone"]
    stated_minutes = [30 - zone_minutes]
    if offset := re.search(r"Irradiance Time Offset \(h\):\s*([-+]?\d*\.?\d+)", text[:5000]):
        # It counts from the hour's end. PVGIS, which writes it, gives UTC whatever zone the header names.
        minutes = 60 * (1 + float(offset[1]))
        stated_minutes = [minutes, minutes - zone_minutes]
    hours = _whole_year(rows, path.name)
    return WeatherFile(place["latitude"], place["longitude"], place["altitude"], hours, stated_minutes)


def _read_epw(text: str, name: str) -> tuple[dict[str, float], DataFrame]:
    place = _read_place(text, _EPW_PLACE, name)
    return place, _read_columns(text, _EPW_HEADER_LINES, _EPW_COLUMNS)


def _read_tmy3(text: str, name: str) -> tuple[dict[str, float], DataFrame]:
    place, titles = _read_place(text, _TMY3_PLACE, name), _fields_of(text.partition("\n")[2])
    columns = {}
    for column, start in _TMY3_COLUMNS.items():
        numbers = [number for number, title in enumerate(titles) if title.lower().startswith(start.lower())]
        if not numbers:
            raise InputError(f"{name} has no column `{start}…)` in its second line. Correct its spelling.")
        columns[column] = numbers[0]
    rows = _read_columns(text, 2, columns)
    rows[["month", "day"]] = rows["date"].str.extract(r"(\d+)/(\d+)/")
    rows["hour"] = rows["time"].str.extract(r"(\d+):", expand=False)
    return place, rows


def _fields_of(text: str) -> Sequence[str]:
    """Return the fields of the first line. A spreadsheet pads it with empty ones."""
    return next(csv.reader([text.partition("\n")[0].rstrip(", ")], skipinitialspace=True))


def _read_place(text: str, positions: dict[str, int], name: str) -> dict[str, float]:
    fields, count = _fields_of(text), max(positions.values()) + 1
    if len(fields) != count:
        hint = ", so a name with a comma may need quotes" if len(fields) > count else ""
        raise ValueError(f"its first line has {len(fields)} field(s) between commas, not {count}{hint}")
    place = {what: float(to_numeric(fields[at], errors="coerce")) for what, at in positions.items()}
    for what, (low, high) in _PLACE_RANGES.items():
        if not low <= place[what] <= high:
            raise InputError(
                f"The first line of {name} gives the {what} {fields[positions[what]][:20]!r}, which must be "
                f"from {low} to {high}. Correct it."
            )
    return place


def _read_columns(text: str, header_lines: int, columns: dict[str, int]) -> DataFrame:
    """Return these columns as text. A row may have more fields, or fewer."""
    count = max(columns.values()) + 1
    lines = text.split("\n")[header_lines:]
    padded = io.StringIO("\n".join(line + "," * count for line in lines))
    rows = read_csv(padded, header=None, usecols=range(count), dtype=str, quoting=csv.QUOTE_NONE)
    return DataFrame({column: rows[number].str.strip('" ') for column, number in columns.items()})


def _whole_year(rows: DataFrame, name: str) -> DataFrame:
    """Put each row at its hour of one year. A typical year's months come from different years."""
    rows = rows[["month", "day", "hour", *LABELS]].apply(to_numeric, errors="coerce").astype(float)
    rows = rows[rows["month"].between(1, 12) & rows["day"].between(1, 31) & rows["hour"].between(0, 24)]
    # A file that ends each day at 00:00 may have that one row of 29 February.
    year = 2020 if ((rows["month"] == 2) & (rows["day"] == 29)).sum() > 1 else 2019
    hours = date_range(str(year), str(year + 1), freq="h", inclusive="left", tz="UTC")
    if not 0.9 < len(rows) / len(hours) < 1.01:
        raise InputError(f"{name} has {len(rows):,} dated rows, not one for each hour. Give a whole year.")
    days = to_datetime(rows[["month", "day"]].assign(year=year), errors="coerce", utc=True)
    # Both formats name an hour by its end.
    numbers: Series = ((days - hours[0]) / Timedelta(hours=1) + rows["hour"] - 1) % len(hours)
    return rows[list(LABELS)].groupby(numbers).first().reindex(range(len(hours))).set_axis(hours)
