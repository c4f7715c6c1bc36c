"""The file `survey.zip`, which holds what is needed to measure a map again without any of its inputs.

It is a nest of plain values, tables and shapes. A JSON index holds the nest, and points to a `.npy` member
for each array of numbers. Shapes are WKB. Nothing is pickled, so opening the file runs no code.
"""

import json
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import numpy as np
import shapely
from geopandas import GeoDataFrame, GeoSeries
from numpy.typing import NDArray
from pandas import DataFrame, Index, Series
from shapely import Geometry

from pvlight import formats

_INDEX = "index.json"


def save_values(path: Path, values: Mapping[str, Any]) -> None:
    numbers: list[NDArray] = []
    # A user's field may hold dates or decimals, which the tables show as text in any case.
    index = json.dumps(formats.SURVEY.stamp({"values": _packed(values, numbers)}), default=str)
    with ZipFile(path, "w") as archive:
        archive.writestr(_member(_INDEX), index)
        for position, array in enumerate(numbers):
            with archive.open(_member(f"{position}.npy"), "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def load_values(path: Path) -> dict[str, Any]:
    with ZipFile(path) as archive:
        index = formats.SURVEY.migrate(json.loads(archive.read(_INDEX)))
        return _unpacked(index["values"], archive)


def same_values(one: Any, other: Any) -> bool:
    """Return whether two nests would be stored alike."""
    stored = []
    for values in (one, other):
        numbers: list[NDArray] = []
        stored.append([json.dumps(_packed(values, numbers), default=str), *map(np.ndarray.tobytes, numbers)])
    return stored[0] == stored[1]


def _member(name: str) -> ZipInfo:
    member = ZipInfo(name)  # It has a fixed date, so that two runs write the same bytes.
    member.compress_type = ZIP_DEFLATED
    return member


def _packed(value: Any, numbers: list[NDArray]) -> Any:
    """Return ``value`` as JSON values, in which each dict has one key that names its kind."""
    match value:
        case Mapping():
            return {"dict": [[key, _packed(one, numbers)] for key, one in value.items()]}
        case list() | tuple():
            return [_packed(one, numbers) for one in value]
        case DataFrame():
            columns = {name: column.reset_index(drop=True) for name, column in value.items()}
            return {"table": _packed([columns, value.index], numbers)}
        case Series():
            return {"series": _packed([_values_of(value), str(value.dtype), value.index], numbers)}
        case Index():
            return {"index": _packed([_values_of(value), str(value.dtype), value.name], numbers)}
        case Geometry():
            return {"shape": value.wkb_hex}
        case np.ndarray() if value.dtype != object:
            numbers.append(value)
            return {"numbers": len(numbers) - 1}
        case np.ndarray() if shapely.is_geometry(value).all():
            shapes = shapely.to_wkb(value)
            ends = np.cumsum([0, *map(len, shapes)])
            return {"shapes": _packed([np.frombuffer(b"".join(shapes), np.uint8), ends], numbers)}
        case np.ndarray():
            return {"objects": _packed(value.tolist(), numbers)}
        case np.generic():
            return value.item()
    return value


def _values_of(column: Series | Index) -> NDArray:
    if isinstance(column.dtype, np.dtype) and column.dtype != object:
        return column.to_numpy()
    return np.where(column.isna(), np.array(None), column.to_numpy(dtype=object))


def _unpacked(value: Any, archive: ZipFile) -> Any:
    if isinstance(value, list):
        return [_unpacked(one, archive) for one in value]
    if not isinstance(value, dict):
        return value
    ((kind, packed),) = value.items()
    match kind, _unpacked(packed, archive):
        case "dict", pairs:
            return dict(pairs)
        case "table", [columns, index]:
            table = DataFrame(columns, range(len(index))).set_axis(index)
            return GeoDataFrame(table) if "geometry" in table else table
        case "series", [values, "geometry", index]:
            return GeoSeries(values, index)
        case "series", [values, dtype, index]:
            return Series(values, index, values.dtype).astype(dtype)
        case "index", [values, dtype, name]:
            return Index(values, dtype, name=name)
        case "shape", text:
            return shapely.from_wkb(text)
        case "numbers", position:
            with archive.open(f"{position}.npy") as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        case "shapes", [content, ends]:
            shapes = [content[start:end].tobytes() for start, end in pairwise(ends)]
            return shapely.from_wkb(np.array(shapes, object))
        case "objects", values:
            return np.fromiter(values, object, len(values))
    raise ValueError(f"Its survey holds a value of the unknown kind {kind!r}.")
