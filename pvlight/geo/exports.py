"""Writing features as GeoJSON, CSV, DXF or a GeoPackage with a QGIS style, and reading them again."""

import io
import json
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import geopandas
import numpy as np
import pyogrio
import shapely
from geopandas import GeoDataFrame, GeoSeries
from numpy.typing import NDArray
from pandas import DataFrame, isna
from pyogrio.errors import DataLayerError, DataSourceError
from pyproj import CRS

from pvlight.errors import InputError, warn, warn_each
from pvlight.files import read_csv, write_csv
from pvlight.formats import MAP_ARRAYS
from pvlight.geo.georeference import grid_over, metric_crs
from pvlight.geo.ground import datum_cautions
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


_MAX_CELL = 32_767  # Excel breaks a row at a cell with more characters.
_WKT_PART = "long_WKT_"

Summary = Mapping[str, Any]

_BATCH = 10_000


def rounded(geometries: NDArray[np.object_], crs: CRS) -> NDArray[np.object_]:
    """Round coordinates to about 0.1 mm where that leaves the shape valid, and turn shells anticlockwise."""
    short = shapely.transform(geometries, lambda xy: xy.round(9 if crs.is_geographic else 4))
    return shapely.orient_polygons(np.where(shapely.is_valid(short), short, geometries))


def for_drawing(arrays: GeoDataFrame) -> GeoDataFrame:
    """Convert to a system whose units are true metres at the arrays, as a drawing is measured as it is."""
    if arrays.empty:
        return arrays
    crs = metric_crs(grid_over(arrays.total_bounds, arrays.crs), arrays.crs, true_lengths=True)
    return _converted(arrays, crs, "The outlines in the drawing", "use another format")


def with_degrees(arrays: GeoDataFrame) -> GeoDataFrame:
    """Add the longitude and the latitude of a point inside each array, to about a centimetre."""
    what = "The longitudes and latitudes in the CSV file"
    points = _converted(arrays.representative_point(), CRS.from_epsg(4326), what, "use its x and y")
    return arrays.assign(longitude=points.x.round(7), latitude=points.y.round(7))


def _converted(shapes: GeoDataFrame | GeoSeries, crs: CRS, what: str, cure: str) -> GeoDataFrame | GeoSeries:
    if len(shapes):
        warn_each(datum_cautions(shapes.crs, crs, shapes.total_bounds[:2], what, cure))
    return shapes.to_crs(crs)


def write_geojson(path: Path, arrays: GeoDataFrame, summary: Summary | None = None) -> None:
    """Write RFC 7946 for EPSG:4326. Any other system is named in the ``crs`` member, which QGIS reads."""
    options: dict[str, Any] = {"FOREIGN_MEMBERS_COLLECTION": json.dumps(MAP_ARRAYS.stamp({}))}
    if arrays.crs.to_epsg() == 4326:
        options |= {"RFC7946": "YES", "COORDINATE_PRECISION": 12}
    # GDAL only logs a write that fails on closing, whereas Python raises an OSError. So GDAL writes into
    # memory, a batch at a time, and the batches' lists of features are joined in the file.
    with path.open("wb") as file:
        for start in range(0, max(len(arrays), 1), _BATCH):
            memory, batch = io.BytesIO(), arrays.iloc[start : start + _BATCH]
            batch.to_file(memory, layer=path.stem, index=False, driver="GeoJSON", layer_options=options)
            head, opening, rest = memory.getvalue().partition(b'"features": [')
            features, closing, tail = rest.rpartition(b"\n]")
            file.write((b"," if start else head + opening) + features)
        file.write(closing + tail)


def _write_geopackage(path: Path, arrays: GeoDataFrame, summary: Summary) -> None:
    about = {name: f"{value:g}" for name, value in MAP_ARRAYS.stamp(summary["assumptions"]).items()}
    about["DESCRIPTION"] = (
        "PV arrays. Their modules and kWp assume modules of {module_length_m} × {module_width_m} m and "
        "{module_wp} Wp, at a tilt of {tilt_deg}°."
    ).format(**about)
    if "assumed_tilt_share" in summary:
        about["DESCRIPTION"] += " Where tilt_source is dsm, an array has its own tilt instead."
    kind = "Polygon" if (arrays.geom_type == "Polygon").all() else "MultiPolygon"
    write_geopackage(path, {path.stem: (arrays, "arrays")}, about, kind)


def _write_csv(path: Path, arrays: GeoDataFrame, summary: Summary) -> None:
    x, y = shapely.get_coordinates(rounded(arrays.representative_point().to_numpy(), arrays.crs)).T
    outlines = arrays.geometry.to_wkt(rounding_precision=-1)
    is_long = outlines.map(len) > _MAX_CELL
    table = arrays.drop(columns=["geometry", "longitude", "latitude"], errors="ignore")
    table = table.assign(x=x, y=y, crs=arrays.crs.to_string(), WKT=outlines.mask(is_long))
    table = table.join(arrays.reindex(columns=["longitude", "latitude"]))
    if is_long.any():
        warn(
            f"{is_long.sum():,} outline(s) are too long for a spreadsheet's cell. In {path.name} their WKT "
            f"is empty, and its parts follow from the column {_WKT_PART}1 on. For a GIS, use --format gpkg."
        )
        size = _MAX_CELL - 1  # A part that starts with a minus sign gets an apostrophe.
        parts = [[text[i : i + size] for i in range(0, len(text), size)] for text in outlines[is_long]]
        table = table.join(
            DataFrame(parts, table.index[is_long]).rename(columns=lambda i: f"{_WKT_PART}{i + 1}")
        )
    write_csv(
        path, table, byte_order_mark=bool(arrays.select_dtypes(exclude=["number", "geometry"]).shape[1])
    )


def known_of(array: Mapping[Any, Any], summary: Summary) -> Iterator[str]:
    """Yield what the further inputs say about an array, for its label."""
    if "assumed_tilt_share" in summary and array["tilt_source"] == "dsm":
        faces = f" on the largest of {array['roof_faces']} faces" if array["roof_faces"] > 1 else ""
        yield f"tilt {array['tilt_deg']:.0f}°, azimuth {round(array['azimuth_deg']) % 360}°{faces}"
    elif "assumed_tilt_share" in summary or "weather" in summary:
        yield f"tilt {array['tilt_deg']:g}° (assumed)"
    if "weather" in summary:
        yield f"{round(array['kwh_per_year'], -1):.0f} kWh a year"
    if "buildings" in summary:
        yield "on no building" if isna(array["building"]) else f"building {array['building'][:60]}"
    if "change" in summary:
        yield array["status"]


def _write_dxf(path: Path, arrays: GeoDataFrame, summary: Summary) -> None:
    import ezdxf  # It is slow to load, and few runs need it.
    from ezdxf.enums import TextEntityAlignment

    drawing = ezdxf.new("R2010", units=ezdxf.units.M)
    drawing.header.custom_vars.append("CRS", arrays.crs.to_string())
    colours = {
        "PV_OUTLINES": ezdxf.colors.BLUE,
        "PV_HOLES": ezdxf.colors.RED,
        "PV_LABELS": ezdxf.colors.WHITE,
    }
    for name, colour in colours.items():
        drawing.layers.add(name, color=colour)
    space = drawing.modelspace()
    for array in arrays.itertuples():
        for part in shapely.get_parts(array.geometry):
            for number, ring in enumerate(shapely.get_rings(part)):
                layer = "PV_HOLES" if number else "PV_OUTLINES"
                space.add_lwpolyline(ring.coords[:-1], format="xy", close=True, dxfattribs={"layer": layer})
        label = ", ".join(
            [f"{array.id}: {array.modules} modules, {array.kwp:g} kWp", *known_of(array._asdict(), summary)]
        )
        # A user's own text must not be read as a control code, which starts with %% or ^.
        label = " ".join(label.replace("%", "%%%").replace("^", "^ ").replace("\\", "/").split())
        text = space.add_text(label, height=0.25, dxfattribs={"layer": "PV_LABELS"})
        text.set_placement(
            array.geometry.point_on_surface().coords[0], align=TextEntityAlignment.MIDDLE_CENTER
        )
    if not arrays.empty:  # Otherwise CAD programs open on the origin, thousands of kilometres away.
        low, high = arrays.total_bounds.reshape(2, 2)
        space.reset_extents((*low, 0), (*high, 0))
        drawing.set_modelspace_vport(height=1.1 * (high - low).max(), center=tuple((low + high) / 2))
    drawing.saveas(path)


WRITERS: dict[str, Callable[[Path, GeoDataFrame, Summary], None]] = {
    "geojson": write_geojson,
    "gpkg": _write_geopackage,
    "dxf": _write_dxf,
    "csv": _write_csv,
}
"""The writer for each file extension."""

# GeoJSON and CSV state no types, and an empty GeoJSON file has no fields at all.
_FIELDS = {"area_m2": "float", "length_m": "float", "width_m": "float", "orientation_deg": "float"}
_FIELDS |= {"modules": "int64", "kwp": "float", "mean_probability": "float", "existence_probability": "float"}
OWN_FIELDS = ["id", *_FIELDS, "zone"]


def read_arrays(path: Path, crs: str, more_fields: Mapping[str, str]) -> GeoDataFrame:
    """Read the arrays of a map, with the same columns and types from each format."""
    if path.suffix == ".csv":
        table = read_csv(path, {"zone": "str", "WKT": "str", **more_fields})
        parts = table.filter(regex=f"^(WKT$|{_WKT_PART})")
        texts = ["".join(row) for row in parts.astype(object).fillna("").to_numpy()]
        if (outlines := GeoSeries.from_wkt(texts, on_invalid="ignore")).isna().any():
            raise InputError(f"A row of {path.name} has no outline. The file may be cut short.")
        table = table.drop(columns=["x", "y", "crs", "longitude", "latitude", *parts], errors="ignore")
        arrays = GeoDataFrame(table, geometry=outlines, crs=crs)
    else:
        arrays = geopandas.read_file(ogr_name(path), layer=0)
    types = (
        _FIELDS
        | dict(more_fields)
        | ({"id": "int64"} if "id" not in arrays or arrays["id"].dtype.kind == "i" or arrays.empty else {})
    )
    return arrays.reindex(
        columns=list(
            dict.fromkeys(["id", *_FIELDS, *arrays.columns.drop("geometry"), *more_fields, "geometry"])
        )
    ).astype(types)
