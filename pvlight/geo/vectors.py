"""Reading an area of interest from any vector file that GDAL knows."""

from pathlib import Path

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from shapely import Geometry

from pvlight.errors import InputError, warn
from pvlight.geo.georeference import Georeference, parse_crs
from pvlight.geo.ground import transformer


def read_area(path: Path, grid: Georeference) -> Geometry:
    """The union of the file's polygons, as far as they lie on ``grid``, in its pixel coordinates."""
    polygons, named = _read_polygons(path)
    if named is None:
        warn(f"{path} names no coordinate system and is taken to be in the image's.")
    crs = parse_crs(named, f"What {path} names") if named else grid.crs
    if crs.is_geographic and (np.abs(shapely.total_bounds(polygons)) > (360, 90, 360, 90)).any():
        raise InputError(
            f"{path} counts as longitude and latitude, but its coordinates are not. "
            "Save it with its coordinate system named, for example as a GeoPackage."
        )
    # Cut to the image's surroundings first: a country's outline need not be valid in the image's system.
    height, width = grid.shape
    frame = shapely.box(0, 0, width, height)
    around = grid.project(np.array([frame.buffer(8).segmentize(max(grid.shape) / 16)]), crs)[0]
    if not np.isfinite(around.bounds).all():
        return shapely.Polygon()
    near = shapely.intersection(shapely.make_valid(polygons, method="structure"), around.envelope)
    # A straight edge in one system is curved in another.
    near = shapely.segmentize(near, around.length / 256) if crs != grid.crs else near
    to_grid = transformer(crs, grid.crs).transform
    pixels = shapely.transform(near, lambda x, y: ~grid.transform * to_grid(x, y), interleaved=False)
    return shapely.union_all(shapely.make_valid(pixels, method="structure")).intersection(frame).buffer(0)


def _read_polygons(path: Path) -> tuple[np.ndarray, str | None]:
    if not path.exists():
        raise InputError(f"There is no vector file {path}. Check the path.")
    try:
        layers = [name for name, kind in pyogrio.list_layers(path.absolute()) if kind]
        if len(layers) > 1:
            raise InputError(
                f"{path} has the layers {', '.join(layers)}. Save the one that is meant on its own."
            )
        meta, _, wkb, _ = pyogrio.raw.read(
            path.absolute(), layers[0] if layers else None, columns=[], force_2d=True
        )
    except (DataLayerError, DataSourceError) as error:
        raise InputError(
            f"{path} is damaged or no vector file ({error}). Save it as GeoPackage, GeoJSON or Shapefile."
        ) from error
    shapes = shapely.from_wkb([] if wkb is None else wkb, on_invalid="fix")
    shapes = shapely.get_parts(shapely.get_parts(shapes[~shapely.is_missing(shapes)]))
    is_polygon = shapely.get_dimensions(shapes) == 2
    if not is_polygon.any():
        raise InputError(f"{path} holds no polygon. Draw the area as polygons, not as lines or points.")
    if not is_polygon.all():
        warn(
            f"{path} also holds {(~is_polygon).sum()} points or lines, which enclose nothing and are skipped."
        )
    return shapes[is_polygon], meta["crs"]
