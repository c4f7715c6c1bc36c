"""Reading an area of interest, named zones or labels from a vector file, a GeoDataFrame or a geometry."""

import logging
import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyogrio
import shapely
from geopandas import GeoDataFrame, GeoSeries
from numpy.typing import NDArray
from pandas import factorize, isna
from pyogrio.errors import DataLayerError, DataSourceError
from shapely import Geometry

from pvlight.errors import InputError, warn
from pvlight.files import PathLike
from pvlight.geo.georeference import CRS, Georeference, parse_crs

log = logging.getLogger(__name__)

MAX_FEATURES = 2_000_000
# An edge right through pixel centres would leave it to rounding which side they fall on.
_TIE_BREAK_PX = np.array([np.pi, np.e]) * 1e-4
# Rounding leaves gaps between parcels that adjoin, which would cut arrays apart. Up to twice this are closed.
_SLIVER_PX = 0.01

Polygons = NDArray[np.object_]
Vectors: TypeAlias = PathLike | GeoDataFrame | GeoSeries | Geometry


def read_area(source: Vectors, grid: Georeference) -> Geometry:
    """Return the union of the polygons, as far as they lie on ``grid``, in its pixel coordinates."""
    (area,), _ = _on_grid(_read_polygons(source, grid.crs), source_name(source), grid, united=True)
    return area.buffer(_SLIVER_PX, join_style="mitre").buffer(-_SLIVER_PX, join_style="mitre")


def read_named(
    source: Vectors, field: str, grid: Georeference
) -> tuple[Polygons, list[str], NDArray[np.float64]]:
    """Return each polygon's part on ``grid``, its value of ``field``, and its whole area in pixels.

    That area is at the grid's scale, so it is only rough for a polygon that reaches far beyond the grid.
    """
    features = _read_polygons(source, grid.crs, field)
    near, areas = _on_grid(features, source_name(source), grid)
    return near, [_text(value) for value in features[field]], areas


def read_labels(source: Vectors, grid: Georeference) -> Polygons:
    """Return the polygons that touch ``grid``, in its pixel coordinates.

    Only their corners are converted, as on the screen that they were drawn on. The same corners therefore
    give the same pixels, in whichever system they are saved.
    """
    polygons, path = _read_polygons(source, grid.crs), source_name(source)
    pixels = grid.to_pixels(polygons.geometry.to_numpy(), polygons.crs)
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


def read_features(source: Vectors, crs: CRS | None, name: str) -> GeoDataFrame:
    """Return the features that have polygons, with all their fields. ``crs`` is for a source without one."""
    parts = _read_polygons(source, crs, name=name)
    owners = factorize(parts.index)[0]
    shapes = shapely.multipolygons(shapely.force_2d(parts.geometry.to_numpy()), indices=owners)
    shapes = np.where(np.bincount(owners) == 1, shapely.get_geometry(shapes, 0), shapes)
    return parts[~parts.index.duplicated()].set_geometry(shapes, crs=parts.crs).reset_index(drop=True)


def clipped(shapes: NDArray[np.object_], area: Geometry | NDArray[np.object_]) -> NDArray[np.object_]:
    """Intersect ``shapes`` with ``area``, which is one geometry or one per shape.

    Shapes that lie entirely inside are returned as they are, which is much cheaper.
    """
    shapely.prepare(area)
    return shapely.intersection(shapes, area, out=shapes.copy(), where=~shapely.contains(area, shapes))


def _on_grid(
    features: GeoDataFrame, name: str, grid: Georeference, united: bool = False
) -> tuple[Polygons, NDArray[np.float64]]:
    polygons, crs = features.geometry.to_numpy(), features.crs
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
    pixels = shapely.make_valid(grid.to_pixels(near, crs), method="structure")
    scales = np.full(len(near), frame.buffer(8).area / around.area)
    np.divide(shapely.area(pixels), shapely.area(near), out=scales, where=shapely.area(near) > 0)
    pixels = shapely.intersection(pixels, frame)
    if not shapely.area(pixels).any():
        raise InputError(f"The polygons in {name} lie outside the image. Check both coordinate systems.")
    return pixels, shapely.area(polygons) * scales


def source_name(source: Vectors) -> str:
    """Return what messages call the source: its path, or else its type."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"


def _read_polygons(
    source: Vectors, assumed: CRS | None, field: str | None = None, name: str | None = None
) -> GeoDataFrame:
    """Return one row for each single polygon, with its coordinate system settled."""
    all_fields, name = name is not None, name or source_name(source)
    if isinstance(source, str | os.PathLike):
        features = _read_file(os.fspath(source), all_fields or field is not None)
    elif isinstance(source, Geometry):
        features = GeoDataFrame(geometry=[source], crs=assumed)
    elif isinstance(source, GeoSeries | GeoDataFrame):
        features = GeoDataFrame(geometry=source) if isinstance(source, GeoSeries) else source
    else:
        raise InputError(f"Give polygons as a path, a GeoDataFrame or a shapely geometry, not as {name}.")
    if field is not None and field not in (fields := features.columns.drop(features.geometry.name)):
        raise InputError(
            f"--zone-field must name a field of {name}, which has: {', '.join(fields) or 'none'}."
        )
    if len(features) > MAX_FEATURES:
        raise InputError(f"{name} has over {MAX_FEATURES:,} features, the limit. Cut it to the imagery.")
    _check_shapes(features.geometry.to_numpy(), name)
    # A collection can hold multi-polygons, so it is taken apart twice.
    parts = features.reset_index(drop=True)[features.geometry.notna().to_numpy()].explode().explode()
    if not (is_polygon := parts.geom_type == "Polygon").any():
        cause = "Draw areas as polygons, not as lines or points" if len(parts) else "It is empty or damaged"
        raise InputError(f"{name} holds no polygon. {cause}.")
    if not is_polygon.all():
        warn(
            f"{name} also holds {(~is_polygon).sum()} points or lines, which enclose nothing and are "
            "skipped. If they stand for areas, redraw them as polygons."
        )
    if not (crs := parse_crs(parts.crs, f"What {name} names") if parts.crs else assumed):
        raise InputError(f"{name} names no coordinate system. Give it with --source-crs, such as EPSG:25833.")
    if parts.crs is None and not all_fields:
        warn(f"{name} names no coordinate system and is taken to be in the image's.")
    if crs.is_geographic and (np.abs(parts.total_bounds) > (360, 90, 360, 90)).any():
        raise InputError(
            f"{name} counts as longitude and latitude, but its coordinates are not. "
            "Save it with its coordinate system named, for example as a GeoPackage."
        )
    return parts[is_polygon].set_crs(crs, allow_override=True)


def _read_file(source: str, with_fields: bool) -> GeoDataFrame:
    name, _, wanted = source.partition("|layername=")  # This is how QGIS writes a layer's source.
    if not (path := Path(name)).exists():
        raise InputError(f"There is no vector file {path}. Check the path.")
    try:
        layers = [name for name, kind in pyogrio.list_layers(path.absolute()) if kind]
        if wanted not in layers and (wanted or len(layers) > 1):
            raise InputError(
                f"{path} has the layers {', '.join(layers)}. Name the one that is meant, with no filter: "
                f'"{path}|layername=NAME". If several are meant, merge them first.'
            )
        if not layers:
            return GeoDataFrame(geometry=[])
        options: dict[str, Any] = {
            "columns": None if with_fields else [],
            "on_invalid": "fix",
            "datetime_as_string": True,
        }
        features = pyogrio.read_dataframe(
            path.absolute(), wanted or layers[0], force_2d=True, fid_as_index=True, **options
        )
        # GDAL takes a GeoPackage's key, or a GeoJSON feature's id, as the number of the feature.
        has_own_ids = "id" not in features.columns.str.lower() and features.index.min() > 0
        return features.assign(id=features.index) if with_fields and has_own_ids else features
    except (DataLayerError, DataSourceError) as error:
        raise InputError(
            f"{path} is damaged or not a vector file ({error}). Save it as GeoPackage, GeoJSON or Shapefile."
        ) from error


def _check_shapes(shapes: Polygons, name: str) -> None:
    points, owners = shapely.get_coordinates(shapes, return_index=True)
    if len(broken := owners[~np.isfinite(points).all(axis=1)]):
        raise InputError(f"Feature {broken[0] + 1} of {name} has a coordinate that is not finite. Redraw it.")
    # GDAL reads a damaged geometry as a missing one.
    if len(missing := np.flatnonzero(shapely.is_missing(shapes))):
        warn(
            f"{name} has {len(missing)} feature(s) whose geometry is missing or damaged. The first is number "
            f"{missing[0] + 1}. They are skipped."
        )


def _text(value: object) -> str:
    """Format a zone's name. A column of integers is read as floats if it has gaps."""
    if isna(value):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
