"""Writing polygons and their fields as GeoJSON, GeoPackage, DXF or CSV."""

import csv
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ezdxf
import numpy as np
import pyogrio
import shapely
from ezdxf.enums import TextEntityAlignment
from numpy.typing import NDArray
from pyproj import CRS

from pvlight.files import FORMAT, write_json

Polygons = NDArray[np.object_]
Columns = Mapping[str, NDArray[Any]]


def _rounded(geometries: Polygons, crs: CRS) -> Polygons:
    """Coordinates to about 0.1 mm wherever that leaves the shape valid; shells run counter-clockwise."""
    short = shapely.transform(geometries, lambda xy: xy.round(9 if crs.is_geographic else 4))
    return shapely.orient_polygons(np.where(shapely.is_valid(short), short, geometries))


def _rows(columns: Columns) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def write_geojson(path: Path, polygons: Polygons, columns: Columns, crs: CRS) -> None:
    """RFC 7946 for EPSG:4326. Any other system is named in the ``crs`` member, which GDAL and QGIS read."""
    content: dict[str, Any] = {"type": "FeatureCollection"}
    if (code := crs.to_epsg()) != 4326:
        content["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{code}"}}
    content["features"] = [
        {"type": "Feature", "properties": row, "geometry": polygon.__geo_interface__}
        for polygon, row in zip(_rounded(polygons, crs), _rows(columns), strict=True)
    ]
    write_json(path, content, indent=None)


def _write_geopackage(path: Path, polygons: Polygons, columns: Columns, crs: CRS) -> None:
    memory = io.BytesIO()  # So that a full disk is an OSError here too.
    pyogrio.raw.write(
        memory,
        shapely.to_wkb(_rounded(polygons, crs)),
        list(columns.values()),
        list(columns),
        layer=path.stem,
        driver="GPKG",
        geometry_type="Polygon",
        crs=crs.to_string(),
        layer_metadata={"format": str(FORMAT)},
        dataset_options={"VERSION": "1.2"},  # Older QGIS releases warn of any later one.
    )
    path.write_bytes(memory.getbuffer())


def _write_csv(path: Path, polygons: Polygons, columns: Columns, crs: CRS) -> None:
    inside = _rounded(shapely.point_on_surface(polygons), crs)
    table = {
        **columns,
        "x": shapely.get_x(inside),
        "y": shapely.get_y(inside),
        "crs": np.full(len(polygons), crs.to_string()),
        "WKT": shapely.to_wkt(_rounded(polygons, crs), rounding_precision=-1),
    }
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(table))
        writer.writeheader()
        writer.writerows(_rows(table))


def _write_dxf(path: Path, polygons: Polygons, columns: Columns, crs: CRS) -> None:
    drawing = ezdxf.new("R2010", units=ezdxf.units.M)
    drawing.header.custom_vars.append("CRS", crs.to_string())
    for name, colour in (
        ("PV_OUTLINES", ezdxf.colors.BLUE),
        ("PV_HOLES", ezdxf.colors.RED),
        ("PV_LABELS", 7),
    ):
        drawing.layers.add(name, color=colour)
    space = drawing.modelspace()
    for polygon, row in zip(_rounded(polygons, crs), _rows(columns), strict=True):
        for number, ring in enumerate(shapely.get_rings(polygon)):
            layer = "PV_HOLES" if number else "PV_OUTLINES"
            space.add_lwpolyline(ring.coords[:-1], format="xy", close=True, dxfattribs={"layer": layer})
        label = f"{row['id']}: {row['modules']} modules, {row['kwp']:g} kWp"
        text = space.add_text(label, height=0.25, dxfattribs={"layer": "PV_LABELS"})
        text.set_placement(polygon.point_on_surface().coords[0], align=TextEntityAlignment.MIDDLE_CENTER)
    if len(polygons):  # Or CAD opens on the origin, thousands of kilometres away.
        low, high = shapely.total_bounds(polygons).reshape(2, 2)
        space.reset_extents((*low, 0), (*high, 0))
        drawing.set_modelspace_vport(height=1.1 * (high - low).max(), center=tuple((low + high) / 2))
    drawing.saveas(path)


WRITERS: dict[str, Callable[[Path, Polygons, Columns, CRS], None]] = {
    "geojson": write_geojson,
    "gpkg": _write_geopackage,
    "dxf": _write_dxf,
    "csv": _write_csv,
}
"""By the file's extension."""
