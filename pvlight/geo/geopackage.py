"""GeoPackages whose layers open in QGIS with a style."""

import shutil
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import pyogrio
from geopandas import GeoDataFrame
from pandas import DataFrame
from pyogrio.errors import DataLayerError, DataSourceError

from pvlight.errors import InputError
from pvlight.geo.locations import ogr_name


def write_geopackage(
    path: Path,
    layers: Mapping[str, tuple[GeoDataFrame, str]],
    metadata: Mapping[str, str],
    geometry_type: str,
) -> None:
    """Write each layer with ``metadata``, and with the style of the given name in ``styles/``."""
    styles = DataFrame(
        {
            "f_table_catalog": "",
            "f_table_schema": "",
            "f_table_name": name,
            "f_geometry_column": "geom",
            "styleName": name,
            "styleQML": files("pvlight.geo").joinpath(f"styles/{style}.qml").read_text("utf-8"),
            "styleSLD": "",
            "useAsDefault": True,
            "description": "",
            "owner": "",
            "ui": "",
            "update_time": "",
        }
        for name, (_, style) in layers.items()
    )
    options = {"geometry_type": geometry_type, "promote_to_multi": geometry_type.startswith("Multi")}
    # pyogrio takes the part of a path before a "!" for an archive, so the file is written elsewhere first.
    scratch = TemporaryDirectory()
    file = Path(scratch.name, "layers.gpkg")
    try:
        for name, (features, _) in layers.items():
            # Older releases of QGIS warn about any version after 1.2.
            pyogrio.write_dataframe(
                features,
                file,
                name,
                "GPKG",
                layer_metadata=metadata,
                dataset_options={"VERSION": "1.2"},
                **options,
            )
        pyogrio.write_dataframe(styles, file, "layer_styles", "GPKG")
        # GDAL only logs a write that fails on closing.
        with closing(sqlite3.connect(file)) as database:
            database.execute("SELECT count(*) FROM layer_styles")
        shutil.copyfile(file, path)
    except (DataLayerError, DataSourceError, sqlite3.Error) as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error
    finally:
        scratch.cleanup()


def read_layer(path: Path, name: str) -> tuple[GeoDataFrame, dict[str, str]]:
    """Return the layer of this name, in any letter case, and its metadata."""
    file = ogr_name(path)
    try:
        names = {own.lower(): own for own, kind in pyogrio.list_layers(file) if kind}
        if name not in names:
            raise InputError(
                f"{path} has no layer {name}, only {', '.join(names) or 'tables'}. Keep the layers' names."
            )
        metadata = pyogrio.read_info(file, names[name])["layer_metadata"]
        return pyogrio.read_dataframe(file, names[name], force_2d=True, on_invalid="fix"), metadata or {}
    except (DataLayerError, DataSourceError) as error:
        raise InputError(f"{path} is damaged or not a GeoPackage ({error}).") from error
