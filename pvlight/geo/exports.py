"""Writing features as GeoJSON or as a GeoPackage with QGIS styles, and reading such a GeoPackage again.

GDAL only logs a write that fails on closing, as on a full disk, and pyogrio takes the part of a path before a
"!" for an archive. So GDAL writes elsewhere first, and Python, which raises an OSError, writes the file.
"""

import io
import json
import shutil
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyogrio
import shapely
from geopandas import GeoDataFrame, GeoSeries
from numpy.typing import NDArray
from pandas import DataFrame
from pyogrio.errors import DataLayerError, DataSourceError
from pyproj import CRS

from pvlight.errors import InputError, warn_each
from pvlight.geo.ground import datum_cautions
from pvlight.geo.locations import ogr_name
from pvlight.geo.vector_files import read_frame


def write_feature_collection(path: Path, features: GeoDataFrame, members: Mapping[str, Any]) -> None:
    """Write GeoJSON, with further ``members`` beside the features.

    For EPSG:4326 it follows RFC 7946. Any other system is named in the ``crs`` member, which QGIS reads.
    """
    options: dict[str, Any] = {"AUTODETECT_JSON_STRINGS": "NO"}  # Or the name [1] would become a list.
    if members:  # For an empty object GDAL would write a stray comma.
        options["FOREIGN_MEMBERS_COLLECTION"] = json.dumps(members)
    if features.crs.to_epsg() == 4326:
        options |= {"RFC7946": "YES", "COORDINATE_PRECISION": 12}
    memory = io.BytesIO()
    features.to_file(memory, layer=path.stem, index=False, driver="GeoJSON", layer_options=options)
    path.write_bytes(memory.getbuffer())


def write_geopackage(
    path: Path,
    layers: Mapping[str, tuple[GeoDataFrame, str]],
    metadata: Mapping[str, str],
    geometry_type: str,
) -> None:
    """Write each layer with ``metadata``, and with the style of the given name in ``pvlight/templates``."""
    styles = DataFrame(_style_row(name, style) for name, (_, style) in layers.items())
    options = {
        "geometry_type": geometry_type,
        "promote_to_multi": geometry_type.startswith("Multi"),
        "layer_metadata": metadata,
        "dataset_options": {"VERSION": "1.2"},  # Older releases of QGIS warn about any later version.
    }
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "layers.gpkg")
        try:
            for name, (features, _) in layers.items():
                pyogrio.write_dataframe(features, file, name, "GPKG", **options)
            pyogrio.write_dataframe(styles, file, "layer_styles", "GPKG")
            # The table that is written last shows whether the file is whole.
            with closing(sqlite3.connect(file)) as database:
                database.execute("SELECT count(*) FROM layer_styles")
        except (DataLayerError, DataSourceError, sqlite3.Error) as error:
            raise OSError(f"Cannot write {path.name}: {error}") from error
        shutil.copyfile(file, path)


def layer_names(path: Path) -> list[str]:
    """Return the names of the layers that have shapes."""
    return [name for name, kind in pyogrio.list_layers(ogr_name(path)) if kind]


def read_layer(path: Path, name: str) -> tuple[GeoDataFrame, dict[str, str]]:
    """Return the layer of this name, in any letter case, and its metadata."""
    file = ogr_name(path)
    try:
        names = {own.lower(): own for own in layer_names(path)}
        if name not in names:
            raise InputError(
                f"{path} has no layer {name}, only {', '.join(names) or 'tables'}. Keep the layers' names."
            )
        metadata = pyogrio.read_info(file, names[name])["layer_metadata"]
        return read_frame(file, names[name]).reset_index(drop=True), metadata or {}
    except (DataLayerError, DataSourceError) as error:
        raise InputError(f"{path} is damaged or not a GeoPackage ({error}).") from error


def rounded(geometries: NDArray[np.object_], crs: CRS) -> NDArray[np.object_]:
    """Round coordinates to about 0.1 mm where that leaves the shape valid, and turn shells anticlockwise."""
    short = shapely.transform(geometries, lambda xy: xy.round(9 if crs.is_geographic else 4))
    return shapely.orient_polygons(np.where(shapely.is_valid(short), short, geometries))


def converted(shapes: GeoDataFrame | GeoSeries, crs: CRS, what: str, cure: str) -> GeoDataFrame | GeoSeries:
    """Convert ``shapes`` to ``crs``, and warn as ``datum_cautions`` does if that may shift them."""
    if len(shapes):
        warn_each(datum_cautions(shapes.crs, crs, shapes.total_bounds[:2], what, cure))
    return shapes.to_crs(crs)


def position_fields(points: GeoSeries, is_placed: bool, what: str) -> DataFrame:
    """Return the points' ``x``, ``y``, ``longitude`` and ``latitude``, which a warning calls ``what``."""
    short = GeoSeries(rounded(points.to_numpy(), points.crs), points.index)
    fields = DataFrame({"x": short.x, "y": short.y, "longitude": np.nan, "latitude": np.nan})
    if not is_placed:
        return fields
    degrees = converted(points.dropna(), CRS.from_epsg(4326), what, "use its x and y")
    return fields.assign(longitude=degrees.x.round(7), latitude=degrees.y.round(7))  # That is about 1 cm.


def _style_row(layer: str, style: str) -> dict[str, Any]:
    """Return the row of the table `layer_styles`, in which QGIS looks for a layer's default style."""
    return {
        "f_table_catalog": "",
        "f_table_schema": "",
        "f_table_name": layer,
        "f_geometry_column": "geom",
        "styleName": layer,
        "styleQML": files("pvlight.templates").joinpath(f"{style}.qml").read_text("utf-8"),
        "styleSLD": "",
        "useAsDefault": True,
        "description": "",
        "owner": "",
        "ui": "",
        "update_time": "",
    }
