"""Reading vector files and tables through GDAL, with their text as it was written.

A file is named as QGIS names it: ``path``, ``path|layername=NAME`` or ``path|subset=CONDITION``.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import shapely
from geopandas import GeoDataFrame
from pandas import DataFrame, RangeIndex, Series
from pyogrio.errors import DataLayerError, DataSourceError, GeometryError

from pvlight.errors import InputError, warn
from pvlight.files import name_of
from pvlight.geo.georeference import parse_crs
from pvlight.geo.locations import Location, location_of, ogr_name

MAX_FEATURES = 2_000_000
NO_SOLIDS = "3D solids, as in CityGML or a multipatch, are not read: convert them to 2D footprints"

# Without these, GDAL turns the name 12-01-05 into a date, and the id 1e5 into a number.
_KEEP_TEXT = {"OGR_GEOJSON_DATE_AS_STRING": "YES", "GML_FIELDTYPES": "ALWAYS_STRING"}
# After an @, GDAL does not warn of an option that the file's format lacks.
_TABLE_OPTIONS = {
    "@EMPTY_STRING_AS_NULL": "YES",
    "@GEOM_POSSIBLE_NAMES": "WKT,geometry,geom,the_geom",
    "@KEEP_GEOM_COLUMNS": "NO",
}
# Each kind of table has its own word for "the first row is the header, whatever it holds".
_HEADERS = {".csv": "YES", ".tsv": "YES", ".xlsx": "FORCE", ".ods": "FORCE"}
_SEQUENCES = (".geojsonl", ".geojsons")


def read_file(source: str, with_fields: bool, fid_as_id: bool = True) -> GeoDataFrame:
    """Read the layer that ``source`` names. In a table without shapes, each geometry is None.

    With ``fid_as_id``, the features' numbers, such as a GeoPackage's ``fid``, stand in for a field ``id``.
    """
    layer, _, subset = source.partition("|subset=")
    name, *settings = re.split(r"\|(layername|layerid|geometrytype)=", layer)
    path = location_of(name)
    if isinstance(path, Path) and not path.exists():
        raise InputError(f"There is no vector file {path}. Check the path.")
    if isinstance(path, Path) and path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty. Save it again.")
    if name_of(name).lower().endswith("parquet"):
        raise InputError(f"{path} is a Parquet file, which is not read. Save it as a GeoPackage.")
    with _explained(source, subset), _text_kept():
        layer = _chosen_layer(path, dict(zip(settings[::2], settings[1::2], strict=True)))
        geojson = _geojson_text(path)
        is_sequence = bool(geojson) and name.lower().endswith(_SEQUENCES)
        headers = _HEADERS.get(Path(name_of(name)).suffix.lower())
        features = read_frame(
            _as_collection(geojson) if is_sequence else ogr_name(path),
            0 if is_sequence else layer,
            columns=None if with_fields or subset or headers else [],
            where=subset or None,
            max_features=MAX_FEATURES + 1,
            **({"@HEADERS": headers} if headers else {}),
        )
        if subset and features.empty:
            raise InputError(f"No feature of {path} is in the subset {subset!r}. Check its spelling.")
        if headers:
            return _in_stated_crs(_without_empty_rows(features), name_of(name))
        if not subset:
            _warn_of_skipped_features(geojson, len(features), name_of(name))
        if with_fields and _numbers_are_ids(features, path, layer, geojson, fid_as_id):
            features["id"] = features.index
    return features


def read_frame(name: str | bytes, layer: str | int, **options: Any) -> GeoDataFrame:
    """Read a layer in 2D, indexed by GDAL's numbers of its features. A date or a list is read as text."""
    # `read_dataframe` would parse a field that mixes numbers and text as JSON, and make "1.10" a number.
    with _text_kept():
        about, numbers, shapes, columns = pyogrio.raw.read(
            name, layer, force_2d=True, return_fids=True, datetime_as_string=True, **_TABLE_OPTIONS, **options
        )
    fields = DataFrame(dict(zip(about["fields"], columns, strict=True)), index=numbers)
    for field, kind in zip(about["fields"], about["ogr_types"], strict=True):
        if kind.endswith(("List", "Time")):
            fields[field] = as_text(fields[field])
    if shapes is None:
        shapes = np.full(len(numbers), None)
    return GeoDataFrame(fields, geometry=shapely.from_wkb(shapes, on_invalid="fix"), crs=about["crs"])


def spatial_layers(path: Path) -> list[str]:
    return [name for name, kind in pyogrio.list_layers(ogr_name(path)) if kind]


def as_text(values: Series) -> Series:
    """Return names or ids as text, with NaN for gaps."""
    values = values.astype(object)
    texts = Series([_text(value) for value in values], values.index, dtype="str", name=values.name)
    return texts.where(values.notna() & (texts != ""))


def _text(value: object) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return ", ".join(map(_text, value))
    if (
        isinstance(value, float) and value.is_integer()
    ):  # A field of integers is read as floats if it has gaps.
        return str(int(value))
    return str(value)


@contextmanager
def _text_kept() -> Iterator[None]:
    before = {name: pyogrio.get_gdal_config_option(name) for name in _KEEP_TEXT}
    pyogrio.set_gdal_config_options(_KEEP_TEXT)
    try:
        yield
    finally:
        pyogrio.set_gdal_config_options(before)


@contextmanager
def _explained(source: str, subset: str) -> Iterator[None]:
    """Turn GDAL's errors into one line with cause and cure."""
    try:
        yield
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(
            f"The text in {source} is not in the encoding {error.encoding}. Save it as UTF-8, which Excel "
            'calls "CSV UTF-8". For a shapefile, write the right encoding into its .cpg file, such as 1252.'
        ) from error
    except GeometryError as error:
        raise InputError(f"{source} holds no plain polygons ({error}). {NO_SOLIDS}.") from error
    except (DataLayerError, DataSourceError, ValueError) as error:
        of_subset = ", and write the subset as FIELD='VALUE'" if subset else ""
        raise InputError(
            f"{source} cannot be read as a vector file ({error}). Give shapes in map coordinates as "
            f"GeoPackage, GeoJSON or Shapefile{of_subset}. `pvlight vectorize --mask` outlines a raster."
        ) from error


def _chosen_layer(path: Location, options: dict[str, str]) -> str:
    """Return the layer that ``options`` name, by its number or in any letter case, or else the only one."""
    file = ogr_name(path)
    kinds = dict(pyogrio.list_layers(file))
    names = [name for name, kind in kinds.items() if kind] or list(kinds)
    if wanted := options.get("layername"):
        chosen = [wanted] if wanted in kinds else [name for name in kinds if name.lower() == wanted.lower()]
    elif "layerid" in options:
        chosen = [name for number, name in enumerate(kinds) if str(number) == options["layerid"]]
    elif len(names) > 1 and "KML" in pyogrio.read_info(file, 0)["driver"]:
        # Each folder is a layer, also one that only holds other folders.
        chosen = [name for name in names if pyogrio.read_info(file, name)["features"]] or names[:1]
    else:
        chosen = names
    if not names:
        raise InputError(f"{path} holds no layer. It is empty.")
    if len(chosen) != 1:
        raise InputError(
            f"{path} has the layers {', '.join(names)}. Name the one that is meant: "
            f'"{path}|layername=NAME". If several are meant, merge them first.'
        )
    return chosen[0]


def _without_empty_rows(table: GeoDataFrame) -> GeoDataFrame:
    cells = DataFrame(table).drop(columns="geometry").replace(r"^\s*$", None, regex=True)
    return table[cells.notna().any(axis=1) | ~table.geometry.isna()]


def _in_stated_crs(table: GeoDataFrame, name: str) -> GeoDataFrame:
    """Give a table's shapes the system that its column ``crs`` names, as that of ``arrays.csv`` does."""
    if table.crs or "crs" not in table or table.geometry.isna().all():
        return table
    stated = as_text(table["crs"]).dropna().unique()
    if len(stated) > 1:
        raise InputError(f"The column crs of {name} names several systems. Convert all its shapes to one.")
    return table.set_crs(parse_crs(stated[0], f"The column crs of {name}")) if len(stated) else table


def _geojson_text(path: Location) -> bytes:
    is_geojson = isinstance(path, Path) and path.suffix.lower() in (".geojson", ".json", *_SEQUENCES)
    return Path(path).read_bytes() if is_geojson else b""


def _as_collection(sequence: bytes) -> bytes:
    """Join features that have a line each. In that form, GDAL cannot be kept from retyping dates."""
    features = [line.strip(b"\x1e") for line in sequence.splitlines() if line.strip()]
    return b'{"type": "FeatureCollection", "features": [' + b",".join(features) + b"]}"


def _warn_of_skipped_features(geojson: bytes, read: int, name: str) -> None:
    """Warn of GeoJSON features whose type is misspelt, which GDAL skips in silence."""
    held = len(re.findall(rb'"geometry"\s*:\s*\{', geojson))
    if held > read and read <= MAX_FEATURES:
        warn(
            f'{held - read} of the {held} features of {name} are skipped. Each needs "type": "Feature", '
            "in exactly this spelling."
        )


def _numbers_are_ids(
    features: GeoDataFrame, path: Location, layer: str, geojson: bytes, fid_as_id: bool
) -> bool:
    """Return whether GDAL's numbers are a GeoPackage's keys or GeoJSON's ids, and not a count from 0."""
    if "id" in features.columns.str.lower():
        return False
    if not fid_as_id and not geojson:
        return pyogrio.read_info(ogr_name(path), layer)["fid_column"].lower() == "id"
    if not features.index.equals(RangeIndex(len(features))):
        return True
    if geojson:
        return re.search(rb'"id"\s*:\s*0\s*[,}]', geojson) is not None
    return bool(pyogrio.read_info(ogr_name(path), layer)["fid_column"])
