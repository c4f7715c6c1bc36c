"""Writing polygons and their fields as GeoJSON, GeoPackage, DXF or CSV."""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio
import shapely
from numpy.typing import NDArray
from pyproj import CRS

from pvlight.files import FORMAT, write_csv

Polygons = NDArray[np.object_]
Columns = Mapping[str, NDArray[Any]]


def _rounded(geometries: Polygons, crs: CRS) -> Polygons:
    """Coordinates to about 0.1 mm wherever that leaves the shape valid; shells run counter-clockwise."""
    short = shapely.transform(geometries, lambda xy: xy.round(9 if crs.is_geographic else 4))
    return shapely.orient_polygons(np.where(shapely.is_valid(short), short, geometries))


def _features(
    polygons: Polygons, columns: Columns, crs: CRS
) -> Iterator[tuple[shapely.Polygon, dict[str, Any]]]:
    """Each rounded polygon with its fields, made a thousand at a time."""
    for start in range(0, len(polygons), 1000):
        part = slice(start, start + 1000)
        # NaN, which differs from itself, becomes a null.
        values = (np.ma.array(one[part], mask=one[part] != one[part]).tolist() for one in columns.values())
        for polygon, *row in zip(_rounded(polygons[part], crs), *values, strict=True):
            yield polygon, dict(zip(columns, row, strict=True))


def write_geojson(path: Path, polygons: Polygons, columns: Columns, crs: CRS) -> None:
    """RFC 7946 for EPSG:4326. Any other system is named in the ``crs`` member, which GDAL and QGIS read."""
    head: dict[str, Any] = {"format": FORMAT, "type": "FeatureCollection"}
    if (code := crs.to_epsg()) != 4326:
        head["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{code}"}}
    with path.open("w", encoding="utf-8") as file:
        file.write(json.dumps(head)[:-1] + ', "features": [')
        for number, (polygon, row) in enumerate(_features(polygons, columns, crs)):
            feature = {"type": "Feature", "properties": row, "geometry": polygon.__geo_interface__}
            file.write((",\n" if number else "\n") + json.dumps(feature, allow_nan=False))
        file.write("\n]}\n")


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
    x, y = shapely.get_coordinates(_rounded(shapely.point_on_surface(polygons), crs)).T
    table, name = {**columns, "x": x, "y": y}, crs.to_string()
    rows = (
        [*row.values(), name, shapely.to_wkt(polygon, rounding_precision=-1)]
        for polygon, row in _features(polygons, table, crs)
    )
    write_csv(path, [*table, "crs", "WKT"], rows, has_names="zone" in columns)


def _write_dxf(path: Path, polygons: Polygons, columns: Columns, crs: CRS) -> None:
    import ezdxf  # Here, since few runs want it and it is slow to load.
    from ezdxf.enums import TextEntityAlignment

    drawing = ezdxf.new("R2010", units=ezdxf.units.M)
    drawing.header.custom_vars.append("CRS", crs.to_string())
    for name, colour in (
        ("PV_OUTLINES", ezdxf.colors.BLUE),
        ("PV_HOLES", ezdxf.colors.RED),
        ("PV_LABELS", 7),
    ):
        drawing.layers.add(name, color=colour)
    space = drawing.modelspace()
    for polygon, row in _features(polygons, columns, crs):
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
