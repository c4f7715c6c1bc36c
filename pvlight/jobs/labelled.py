"""From the ``data`` settings to a data set, and back to a command line."""

from pathlib import Path

from pvlight.data.loading import DataSet
from pvlight.data.masks import stated_reading
from pvlight.errors import InputError
from pvlight.jobs.overrides import quoted
from pvlight.jobs.settings import DataSettings


def data_set(data: DataSettings, kept_pattern: str | None = None) -> DataSet:
    """``kept_pattern`` is the checkpoint's group pattern."""
    reading = stated_reading(_positive_values(data), data.mask_threshold)
    return DataSet(
        Path(data.root), data.gsd, data.group_pattern or kept_pattern, data.mask_suffix or "", reading
    )


def mask_overrides(data: DataSettings) -> list[str]:
    """What the next command needs to read the same masks."""
    values = _positive_values(data)
    given = {
        "mask_suffix": data.mask_suffix and quoted(data.mask_suffix),
        "positive_values": values and f"[{','.join(f'{value:g}' for value in values)}]",
        "mask_threshold": data.mask_threshold,
    }
    return [f"data.{key}={value}" for key, value in given.items() if value is not None]


def _positive_values(data: DataSettings) -> list[float] | None:
    if (given := data.positive_values) is None:
        return None
    try:
        return [float(value) for value in (given if isinstance(given, list) else [given])]
    except (TypeError, ValueError):
        raise InputError(f"data.positive_values must be numbers, such as [211,212], not {given!r}.") from None
