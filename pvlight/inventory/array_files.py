"""The files of a map's arrays: writing them as GeoJSON, GeoPackage, CSV or DXF, and reading them again."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import shapely
from geopandas import GeoDataFrame, GeoSeries
from pandas import DataFrame, Series, isna

from pvlight.errors import InputError, listed, warn
from pvlight.files import read_csv, write_csv
from pvlight.formats import MAP_ARRAYS
from pvlight.geo.exports import converted, position_fields, write_feature_collection, write_geopackage
from pvlight.geo.georeference import CRS, grid_over, metric_crs
from pvlight.geo.locations import ogr_name
from pvlight.geo.vector_files import as_text, read_frame, spatial_layers
from pvlight.inventory.arrays import EXISTENCE, SIZES
from pvlight.inventory.summary import Summary

ARRAY_FORMATS = ("geojson", "gpkg", "dxf", "csv")
_MAX_CELL = 32_767  # Excel breaks a row at a cell with more characters.
_WKT_PART = "long_WKT_"
# GeoJSON and CSV state no types, and an empty GeoJSON file has no fields at all.
_FIELDS = {
    **dict.fromkeys(SIZES, "float"),
    "modules": "int64",
    **dict.fromkeys(["kwp", "mean_probability", EXISTENCE], "float"),
}
OWN_FIELDS = ["id", *_FIELDS, "zone"]
POSITION_TYPES = dict.fromkeys(["x", "y", "longitude", "latitude"], "float")


def write_arrays(path: Path, arrays: GeoDataFrame, summary: Summary) -> None:
    """Write the arrays in the format that the path's extension names."""
    if path.suffix == ".geojson":
        write_geojson(path, arrays)
    else:
        writers = {".gpkg": _write_geopackage, ".dxf": _write_dxf, ".csv": _write_csv}
        writers[path.suffix](path, arrays, summary)


def read_arrays(path: Path, crs: str, more_fields: Mapping[str, str]) -> GeoDataFrame:
    """Read the arrays of a map, with the same columns and types from each format."""
    if path.suffix == ".csv":
        arrays = _read_csv(path, crs, more_fields)
    elif path.suffix == ".geojson":
        arrays = read_frame(ogr_name(path), 0).reset_index(drop=True)
    else:
        own, *others = sorted(spatial_layers(path), key=lambda name: name != path.stem)
        if others:
            warn(
                f"{path} also has the layer {listed(others)}, which is no part of the map and is not read. "
                f'To measure it, run `pvlight measure "{path.name}|layername={others[0]}" OUT`.'
            )
        arrays = read_frame(ogr_name(path), own).reset_index(drop=True)
    types = {**_FIELDS, **more_fields}
    columns = dict.fromkeys(["id", *arrays.columns.drop("geometry"), *types, "geometry"])
    arrays = arrays.reindex(columns=list(columns))
    ids = arrays["id"].dropna()
    is_numbered = ids.empty or (ids.dtype.kind in "iuf" and (ids % 1 == 0).all())
    types["id"] = "int64" if is_numbered else "str"  # A user's own ids may be text.
    return arrays.assign(**{name: _as_type(arrays[name], kind) for name, kind in types.items()})


def read_table(path: Path, types: Mapping[str, str]) -> DataFrame:
    """Read a CSV file of a map. Columns without one of the ``types`` are users' own, and stay text."""
    return read_csv(path, dict.fromkeys(read_csv(path, {}).columns, "str") | dict(types))


def write_geojson(path: Path, arrays: GeoDataFrame) -> None:
    write_feature_collection(path, arrays, MAP_ARRAYS.stamp({}))


def drawing_crs(arrays: GeoDataFrame, summary: Summary) -> CRS:
    """Return a system whose units are true metres at the arrays, because a drawing is measured as it is."""
    if arrays.empty or not summary["placed"]:
        return arrays.crs
    return metric_crs(grid_over(arrays.total_bounds, arrays.crs), arrays.crs, true_lengths=True)


def known_of(array: Mapping[Any, Any], summary: Summary) -> Iterator[str]:
    """Yield what the further inputs say about an array, for its label."""
    if "assumed_tilt_share" in summary and array["tilt_source"] == "dsm":
        faces = f" on the largest of {array['roof_faces']} faces" if array["roof_faces"] > 1 else ""
        yield f"tilt {array['tilt_deg']:.0f}°, azimuth {round(array['azimuth_deg']) % 360}°{faces}"
    elif "assumed_tilt_share" in summary or "weather" in summary:
        yield f"tilt {array['tilt_deg']:g}° (assumed)"
    if "weather" in summary:
        yield f"{round(array['kwh_per_year'], -1):,.0f} kWh a year"
    if "buildings" in summary:
        yield "on no building" if isna(array["building"]) else f"building {array['building'][:60]}"
    if "change" in summary:
        yield array["status"]


def _as_type(values: Series, kind: str) -> Series:
    if kind == "str":
        return as_text(values)
    # An array that was added in a GIS has gaps in its fields.
    return values.astype("Int64" if kind == "int64" and values.hasnans else kind)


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
    fields = DataFrame(arrays.drop(columns="geometry"))
    what = "The longitudes and latitudes in the CSV file"
    inside = position_fields(arrays.representative_point(), summary["placed"], what)
    outlines = arrays.geometry.to_wkt(rounding_precision=-1)
    is_long = outlines.map(len) > _MAX_CELL
    table = fields.assign(**inside[["x", "y"]], crs=arrays.crs.to_string(), WKT=outlines.mask(is_long))
    table = table.assign(**inside[["longitude", "latitude"]])
    if is_long.any():
        warn(
            f"{is_long.sum():,} outline(s) are too long for a spreadsheet's cell. In {path.name} their WKT "
            f"is empty, and its parts follow from the column {_WKT_PART}1 on. For a GIS, use --format gpkg."
        )
        size = _MAX_CELL - 1  # A part that starts with a minus sign gets an apostrophe.
        parts = [[text[i : i + size] for i in range(0, len(text), size)] for text in outlines[is_long]]
        columns = DataFrame(parts, table.index[is_long]).rename(columns=lambda i: f"{_WKT_PART}{i + 1}")
        table = table.join(columns)
    has_text = len(fields.select_dtypes(exclude="number").columns) > 0
    write_csv(path, table, byte_order_mark=has_text)


def _read_csv(path: Path, crs: str, more_fields: Mapping[str, str]) -> GeoDataFrame:
    types = {**_FIELDS, "zone": "str", **more_fields}
    types |= {name: "Int64" for name, kind in types.items() if kind == "int64"}
    table = read_table(path, types)
    # A CSV file states no types, so a user's own field is read as numbers only if that changes none of them.
    for name, inferred in read_csv(path, {}).items():
        if name not in types and _is_written_as(inferred, table[name]):
            table[name] = inferred
    parts = table.filter(regex=f"^(WKT$|{_WKT_PART})")
    texts = ["".join(row) for row in parts.astype(object).fillna("").to_numpy()]
    outlines = GeoSeries.from_wkt(texts, on_invalid="ignore")
    if outlines.isna().any():
        raise InputError(f"A row of {path.name} has no outline. The file may be cut short.")
    table = table.drop(columns=["x", "y", "crs", "longitude", "latitude", *parts], errors="ignore")
    return GeoDataFrame(table, geometry=outlines, crs=crs)


def _is_written_as(values: Series, texts: Series) -> bool:
    is_same = texts.isna() | (texts == as_text(values))
    if values.name != "id":  # A measurement may be written as 2.0.
        is_same |= texts == values.astype(str)
    return bool(is_same.all())


def _write_dxf(path: Path, arrays: GeoDataFrame, summary: Summary) -> None:
    import ezdxf  # It is slow to load, and few runs need it.
    from ezdxf.enums import TextEntityAlignment

    arrays = converted(
        arrays, drawing_crs(arrays, summary), "The outlines in the drawing", "use another format"
    )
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
