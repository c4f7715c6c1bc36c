"""Reading an area of interest, named zones or labels from any vector file that GDAL knows."""

import logging
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from numpy.typing import NDArray
from pyogrio.errors import DataLayerError, DataSourceError
from shapely import Geometry

from pvlight.errors import InputError, warn
from pvlight.geo.georeference import CRS, Georeference, parse_crs
from pvlight.geo.ground import transformer

log = logging.getLogger(__name__)

MAX_FEATURES = 2_000_000
# An edge right through pixel centres would leave it to rounding which side they fall on.
_TIE_BREAK_PX = np.array([np.pi, np.e]) * 1e-4
# Rounding leaves gaps between parcels that adjoin, which would cut arrays apart. Up to twice this are closed.
_SLIVER_PX = 0.01

Polygons = NDArray[np.object_]


def read_area(path: Path, grid: Georeference) -> Geometry:
    """The union of the file's polygons, as far as they lie on ``grid``, in its pixel coordinates."""
    polygons, named, _ = _read_polygons(path, None)
    (area,), _ = _on_grid(polygons, named, path, grid, united=True)
    return area.buffer(_SLIVER_PX, join_style="mitre").buffer(-_SLIVER_PX, join_style="mitre")


def read_zones(path: Path, field: str, grid: Georeference) -> tuple[Polygons, list[str], NDArray[np.float64]]:
    """Each polygon as far as it lies on ``grid``, its value of ``field``, and its whole area in pixels.

    That area is at the grid's scale, and so is rough for a polygon that reaches far beyond it.
    """
    polygons, named, names = _read_polygons(path, field)
    near, areas = _on_grid(polygons, named, path, grid)
    return near, names, areas


def read_labels(path: Path, grid: Georeference) -> Polygons:
    """The polygons that touch ``grid``, in its pixel coordinates.

    Only their corners are moved, as on the screen that they were drawn on. So the same corners give the
    same pixels in whichever system they are saved.
    """
    polygons, named, _ = _read_polygons(path, None)
    pixels = _to_pixels(polygons, _crs_of(polygons, named, path, grid), grid)
    pixels = pixels[np.isfinite(shapely.bounds(pixels)).all(axis=1)]
    pixels = shapely.make_valid(
        shapely.transform(pixels, lambda xy: xy + _TIE_BREAK_PX), method="structure", keep_collapsed=False
    )
    pixels = pixels[shapely.intersects(pixels, shapely.box(0, 0, *grid.shape[::-1]))]
    if not len(pixels):
        raise InputError(f"The polygons in {path} lie outside the image. Check both coordinate systems.")
    if len(pixels) < len(polygons):
        log.info(
            "%d polygons in %s lie outside the image or have no area.", len(polygons) - len(pixels), path
        )
    return pixels


def _to_pixels(polygons: Polygons, crs: CRS, grid: Georeference) -> Polygons:
    to_grid = transformer(crs, grid.crs).transform
    with np.errstate(invalid="ignore"):  # What has no place in the grid's system is infinite.
        return shapely.transform(polygons, lambda x, y: ~grid.transform * to_grid(x, y), interleaved=False)


def _crs_of(polygons: Polygons, named: str | None, path: Path, grid: Georeference) -> CRS:
    if named is None:
        warn(f"{path} names no coordinate system and is taken to be in the image's.")
    crs = parse_crs(named, f"What {path} names") if named else grid.crs
    if crs.is_geographic and (np.abs(shapely.total_bounds(polygons)) > (360, 90, 360, 90)).any():
        raise InputError(
            f"{path} counts as longitude and latitude, but its coordinates are not. "
            "Save it with its coordinate system named, for example as a GeoPackage."
        )
    return crs


def _on_grid(
    polygons: Polygons, named: str | None, path: Path, grid: Georeference, united: bool = False
) -> tuple[Polygons, NDArray[np.float64]]:
    crs = _crs_of(polygons, named, path, grid)
    # Cut to the image's surroundings first: a country's outline need not be valid in the image's system.
    height, width = grid.shape
    frame = shapely.box(0, 0, width, height)
    around = grid.project(np.array([frame.buffer(8).segmentize(max(grid.shape) / 16)]), crs)[0]
    polygons = shapely.make_valid(polygons, method="structure", keep_collapsed=False)
    near = shapely.intersection(
        polygons, around.envelope if np.isfinite(around.bounds).all() else shapely.Polygon()
    )
    if united:
        polygons = near = np.array([shapely.union_all(near)])
    # A straight edge in one system is curved in another.
    near = (
        shapely.segmentize(near, around.length / 256) if crs != grid.crs and around.length < np.inf else near
    )
    pixels = shapely.make_valid(_to_pixels(near, crs, grid), method="structure")
    scales = np.full(len(near), frame.buffer(8).area / around.area)
    np.divide(shapely.area(pixels), shapely.area(near), out=scales, where=shapely.area(near) > 0)
    pixels = shapely.intersection(pixels, frame)
    if not shapely.area(pixels).any():
        raise InputError(f"The polygons in {path} lie outside the image. Check both coordinate systems.")
    return pixels, shapely.area(polygons) * scales


def _read_polygons(path: Path, field: str | None) -> tuple[Polygons, str | None, list[str]]:
    """The single polygons, their coordinate system, and each one's value of ``field``."""
    name, _, wanted = str(path).partition("|layername=")  # As QGIS writes a layer's source.
    if not (path := Path(name)).exists():
        raise InputError(f"There is no vector file {path}. Check the path.")
    try:
        layers = [name for name, kind in pyogrio.list_layers(path.absolute()) if kind]
        if wanted not in layers and (wanted or len(layers) > 1):
            raise InputError(
                f"{path} has the layers {', '.join(layers)}. Name the one that is meant, with no filter: "
                f'"{path}|layername=NAME". If several are meant, merge them first.'
            )
        layer = wanted or (layers[0] if layers else None)
        if field is not None and field not in (fields := pyogrio.read_info(path.absolute(), layer)["fields"]):
            raise InputError(
                f"--zone-field must name a field of {path}, which has: {', '.join(fields) or 'none'}."
            )
        meta, _, wkb, values = pyogrio.raw.read(
            path.absolute(), layer, columns=[field] if field else [], force_2d=True, datetime_as_string=True
        )
    except (DataLayerError, DataSourceError) as error:
        raise InputError(
            f"{path} is damaged or no vector file ({error}). Save it as GeoPackage, GeoJSON or Shapefile."
        ) from error
    if wkb is not None and len(wkb) > MAX_FEATURES:
        raise InputError(f"{path} has over {MAX_FEATURES:,} features, the limit. Cut it to the imagery.")
    shapes = shapely.from_wkb([] if wkb is None else wkb, on_invalid="fix")
    _check_shapes(shapes, path)
    shapes, features = shapely.get_parts(shapes, return_index=True)
    shapes, parts = shapely.get_parts(shapes, return_index=True)
    is_polygon = shapely.get_dimensions(shapes) == 2
    if not is_polygon.any():
        cause = "Draw areas as polygons, not as lines or points" if len(shapes) else "It is empty or damaged"
        raise InputError(f"{path} holds no polygon. {cause}.")
    if not is_polygon.all():
        warn(
            f"{path} also holds {(~is_polygon).sum()} points or lines, which enclose nothing and are "
            "skipped. If they stand for areas, redraw them as polygons."
        )
    names = [_text(value) for value in values[0][features[parts][is_polygon]].tolist()] if field else []
    return shapes[is_polygon], meta["crs"], names


def _check_shapes(shapes: Polygons, path: Path) -> None:
    points, owners = shapely.get_coordinates(shapes, return_index=True)
    if len(broken := owners[~np.isfinite(points).all(axis=1)]):
        raise InputError(f"Feature {broken[0] + 1} of {path} has a coordinate that is not finite. Redraw it.")
    # GDAL reads a damaged geometry as none at all.
    if len(missing := np.flatnonzero(shapely.is_missing(shapes))):
        warn(
            f"{path} has {len(missing)} feature(s) whose geometry is missing or damaged, first number "
            f"{missing[0] + 1}. They are skipped."
        )


def _text(value: object) -> str:
    """A column of integers comes as floats if it has gaps."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
