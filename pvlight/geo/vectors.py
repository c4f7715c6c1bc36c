"""Polygons from any vector source: reading them, placing them on a raster's grid, and clipping them.

A source is a file as `vector_files` names it, a GeoDataFrame, a GeoSeries or a shapely geometry.
"""

import logging
import os
import re
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import shapely
from geopandas import GeoDataFrame, GeoSeries
from numpy.typing import NDArray
from pandas import DataFrame, Series, factorize
from shapely import Geometry, MultiPolygon

from pvlight.errors import InputError, listed, warn, warn_each
from pvlight.files import PathLike, name_of
from pvlight.geo.georeference import CRS, DEFAULT_CRS, Georeference, parse_crs
from pvlight.geo.vector_files import MAX_FEATURES, NO_SOLIDS, as_text, read_file

log = logging.getLogger(__name__)

Vectors: TypeAlias = PathLike | GeoDataFrame | GeoSeries | Geometry
Polygons = NDArray[np.object_]

# An edge right through pixel centres would leave it to rounding which side they fall on.
TIE_BREAK_PX = np.array([np.pi, np.e]) * 1e-4
# Rounding leaves gaps between parcels that adjoin, which would cut shapes apart. Up to twice this are closed.
_SLIVER_PX = 0.01
# A field with more values than this holds names or measurements, not classes.
_MAX_CLASSES = 30
# An area with more vertices than this is cut down to the shapes' surroundings first.
_FEW_VERTICES = 256
# The margin is no round number, because a cut exactly through a vertex can leave an invalid polygon.
_MARGINS_PX = np.array([-1, -1, 1, 1]) * np.pi / 3


def read_area(source: Vectors, grid: Georeference) -> Geometry:
    """Return the union of the polygons, as far as they lie on ``grid``, in its pixel coordinates."""
    polygons, _ = _on_grid(_read_for(grid, source), source_name(source), grid)
    if len(polygons) == 1:
        return united(polygons)
    # Buffering a multi-polygon takes time with the square of its parts, so each part is buffered alone.
    grown = shapely.get_parts(united(shapely.buffer(polygons, _SLIVER_PX, join_style="mitre")))
    return united(shapely.buffer(grown, -_SLIVER_PX, join_style="mitre"))


def read_named(
    source: Vectors, flag: str, field: str, grid: Georeference
) -> tuple[Polygons, list[str], NDArray[np.float64]]:
    """Return each polygon's part on ``grid``, its value of ``field``, and its whole area in pixels.

    That area is at the grid's scale, so it is only rough for a polygon that reaches far beyond the grid.
    """
    features = _read_for(grid, source, all_fields=True)
    names = as_text(named_field(features, flag, field, source_name(source)))
    near, areas = _on_grid(features, source_name(source), grid)
    return near, names.fillna("").tolist(), areas


def read_near(source: Vectors, flag: str, field: str, grid: Georeference) -> tuple[Polygons, DataFrame]:
    """Return the polygons that lie on ``grid``, in its pixels, and their fields as text.

    The fields include ``field``. They are indexed by the number of the polygon's feature, counted from 0.
    """
    features = _read_for(grid, source, all_fields=True, fid_as_id=field == "id")
    named_field(features, flag, field, source_name(source))
    near, _ = _on_grid(features, source_name(source), grid)
    is_near = shapely.area(near) > 0
    return near[is_near], text_fields(features[is_near])


def named_field(features: GeoDataFrame, flag: str, field: str, name: str) -> Series:
    """Return the ``field`` that the user named with ``flag``."""
    fields = features.columns.drop(features.geometry.name)
    if field not in fields:
        names = ", ".join(map(str, fields)) or "none"
        message = f"{flag} must name a field of {name}, which has: {names}."
        if features.geometry.isna().all():
            message += ' A table\'s first row must be its header, so delete any title or "sep=" above it.'
        raise InputError(message)
    if features[field].dtype.kind == "f" and features[field].abs().max() > 2**53:
        raise InputError(
            f"The numbers in {field} are too long to tell apart in a field with gaps. Save them as text."
        )
    return features[field]


def text_fields(features: GeoDataFrame) -> DataFrame:
    """Return all fields but the geometry, as text."""
    fields = features.drop(columns=features.geometry.name)
    return DataFrame({str(name): as_text(column) for name, column in fields.items()}, index=features.index)


def read_labels(source: Vectors, grid: Georeference, no_classes: Sequence[str] = ()) -> Polygons:
    """Return the polygons that touch ``grid``, in its pixel coordinates.

    Only their corners are converted, as on the screen that they were drawn on. The same corners therefore
    give the same pixels, in whichever system they are saved.

    Args:
        no_classes: Fields that are known not to name classes. A warning names any others that seem to.
    """
    polygons = _read_for(grid, source, all_fields=True)
    path = source_name(source)
    if "|subset=" not in path:
        _check_one_class(polygons.drop(columns=list(no_classes), errors="ignore"), source)
    pixels = grid.to_pixels(polygons.geometry.to_numpy(), polygons.crs)
    pixels = pixels[np.isfinite(shapely.bounds(pixels)).all(axis=1)]
    pixels = shapely.make_valid(
        shapely.transform(pixels, lambda xy: xy + TIE_BREAK_PX), method="structure", keep_collapsed=False
    )
    pixels = pixels[shapely.intersects(pixels, shapely.box(0, 0, *grid.shape[::-1]))]
    if not len(pixels):
        raise _outside(polygons, path, grid)
    if len(pixels) < len(polygons):
        log.info(
            "%d polygons in %s lie outside the image or have no area.", len(polygons) - len(pixels), path
        )
    return pixels


def read_features(source: Vectors, crs: CRS | None, name: str) -> GeoDataFrame:
    """Return the features that have polygons, with all their fields. ``crs`` is for a source without one."""
    parts = _with_crs(_read_polygons(source, name, crs, all_fields=True), name, crs)
    owners = factorize(parts.index)[0]
    shapes = shapely.multipolygons(shapely.force_2d(parts.geometry.to_numpy()), indices=owners)
    shapes = np.where(np.bincount(owners) == 1, shapely.get_geometry(shapes, 0), shapes)
    return parts[~parts.index.duplicated()].set_geometry(shapes, crs=parts.crs).reset_index(drop=True)


def read_source(source: Vectors, own: CRS | None, all_fields: bool, fid_as_id: bool = True) -> GeoDataFrame:
    """Return the features, indexed from 0, in the system that they state. A bare geometry is in ``own``."""
    name = source_name(source)
    if isinstance(source, str | os.PathLike):
        features = read_file(os.fspath(source), all_fields, fid_as_id)
    elif isinstance(source, Geometry):
        features = GeoDataFrame(geometry=[source], crs=own)
    elif isinstance(source, GeoSeries):
        features = GeoDataFrame(geometry=source)
    elif isinstance(source, GeoDataFrame):
        features = source
    elif isinstance(source, DataFrame):
        features = GeoDataFrame(source, geometry=np.full(len(source), None))
    else:
        raise InputError(f"Give shapes as a path, a GeoDataFrame or a shapely geometry, not as {name}.")
    if len(features) > MAX_FEATURES:
        raise InputError(f"{name} has over {MAX_FEATURES:,} features, the limit. Cut it to the imagery.")
    # A GeoPackage without a system names an "Undefined Cartesian SRS" or an "Undefined geographic SRS".
    is_stated = features.crs and not features.crs.name.startswith("Undefined")
    crs = parse_crs(features.crs, f"What {name} names") if is_stated else None
    return features.reset_index(drop=True).set_crs(crs, allow_override=True)


def source_name(source: Vectors) -> str:
    """Return what messages call the source: its file's name, or else its type."""
    return name_of(source) if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"


def clipped(shapes: Polygons, area: Geometry) -> Polygons:
    """Intersect each of ``shapes`` with ``area``. Shapes that lie entirely inside are returned as they are.

    The shapes are halved again and again, as in a k-d tree, and each half keeps only its part of the area. So
    the time grows with the sum of their vertices and the area's, not with the product.
    """
    result = shapes.copy()
    bounds = shapely.bounds(shapes)
    groups = [(np.flatnonzero(~shapely.is_empty(shapes)), area)]
    while groups:
        members, near = groups.pop()
        own = bounds[members]
        if len(members) and shapely.get_num_coordinates(near) > _FEW_VERTICES:
            around = np.concatenate([own[:, :2].min(axis=0), own[:, 2:].max(axis=0)]) + _MARGINS_PX
            near = shapely.clip_by_rect(near, *around)
        if len(members) > 1 and shapely.get_num_coordinates(near) > _FEW_VERTICES:
            middles = (own[:, :2] + own[:, 2:]) / 2
            order = members[middles[:, np.ptp(middles, axis=0).argmax()].argsort()]
            groups += [(half, near) for half in np.array_split(order, 2)]
        else:
            shapely.prepare(near)
            crossing = members[~shapely.contains(near, shapes[members])]
            result[crossing] = shapely.intersection(shapes[crossing], near)
    return result


def intersections(one: Polygons, other: Polygons) -> Polygons:
    """Intersect two lists of polygons pair by pair, where the same detailed polygon may be in many pairs."""
    is_finer = vertex_counts(one) > vertex_counts(other)
    shapes, areas = np.where(is_finer, other, one), np.where(is_finer, one, other)
    is_detailed = vertex_counts(areas) > _FEW_VERTICES
    shapes[~is_detailed] = shapely.intersection(shapes[~is_detailed], areas[~is_detailed])
    detailed = Series(np.flatnonzero(is_detailed))
    for _, members in detailed.groupby(np.fromiter(map(id, areas[is_detailed]), int)):
        shapes[members] = clipped(shapes[members], areas[members.iloc[0]])
    return shapes


def near_pairs(one: Polygons, other: Polygons, distance: float) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the positions in ``one`` and ``other`` of the shapes that lie within ``distance`` of each other.

    The more detailed shape of a pair is indexed once, and not walked again for each of its partners.
    """
    surroundings = shapely.box(*(shapely.bounds(one) + np.multiply(distance, [-1, -1, 1, 1])).T)
    ours, theirs = shapely.STRtree(other).query(surroundings)
    is_finer = shapely.get_num_coordinates(one)[ours] > shapely.get_num_coordinates(other)[theirs]
    finer, coarser = (
        np.where(is_finer, one[ours], other[theirs]),
        np.where(is_finer, other[theirs], one[ours]),
    )
    shapely.prepare(finer[vertex_counts(finer) > _FEW_VERTICES])
    is_near = shapely.dwithin(finer, coarser, distance)
    return ours[is_near], theirs[is_near]


def vertex_counts(shapes: Polygons) -> NDArray[np.intp]:
    """Count each shape's vertices. That walks its parts, so a shape that is listed often is counted once."""
    _, firsts, of_each = np.unique(np.fromiter(map(id, shapes), int), return_index=True, return_inverse=True)
    return shapely.get_num_coordinates(shapes[firsts])[of_each]


def united(shapes: Polygons) -> Geometry:
    """Return the union of the polygons among ``shapes``. Only those that may touch are overlaid."""
    parts = shapely.get_parts(shapely.get_parts(shapes))
    parts = parts[shapely.area(parts) > 0]
    return shapely.disjoint_subset_union_all(parts) if len(parts) else MultiPolygon()


def _read_for(
    grid: Georeference, source: Vectors, all_fields: bool = False, fid_as_id: bool = True
) -> GeoDataFrame:
    """Read the polygons that are to be placed on ``grid``, with their coordinate system settled."""
    name = source_name(source)
    features = _read_polygons(source, name, grid.crs, all_fields, fid_as_id)
    if not grid.placed and features.crs != grid.crs:
        raise InputError(
            f"The image has no position, so it is unclear where the polygons of {name} lie on it. If they "
            "are in pixel coordinates, convert them to metres from its lower left corner, as x × GSD and "
            f"(height − row) × GSD, and save them as {DEFAULT_CRS}. Otherwise place the image with --origin."
        )
    if features.crs is None:
        warn(f"{name} names no coordinate system and is taken to be in the image's.")
    features = _with_crs(features, name, grid.crs, _pixel_hint(features, grid))
    cure = "give polygons in the image's system"
    warn_each(grid.datum_cautions(features.crs, f"The polygons of {name}", cure))
    return features


def _on_grid(features: GeoDataFrame, name: str, grid: Georeference) -> tuple[Polygons, NDArray[np.float64]]:
    """Return each polygon's part on ``grid`` in pixel coordinates, and its whole area in pixels."""
    polygons, crs = features.geometry.to_numpy(), features.crs
    # Cut to the image's surroundings first: a country's outline need not be valid in the image's system.
    height, width = grid.shape
    frame = shapely.box(0, 0, width, height)
    around = grid.project(np.array([frame.buffer(8).segmentize(max(grid.shape) / 16)]), crs)[0]
    polygons = shapely.make_valid(polygons, method="structure", keep_collapsed=False)
    near = clipped(polygons, around.envelope if np.isfinite(around.bounds).all() else shapely.Polygon())
    if crs != grid.crs and around.length < np.inf:  # A straight edge in one system is curved in another.
        near = shapely.segmentize(near, around.length / 256)
    pixels = shapely.make_valid(grid.to_pixels(near, crs), method="structure")
    scales = np.full(len(near), frame.buffer(8).area / around.area)
    np.divide(shapely.area(pixels), shapely.area(near), out=scales, where=shapely.area(near) > 0)
    pixels = clipped(pixels, frame)
    if not shapely.area(pixels).any():
        raise _outside(features, name, grid)
    return pixels, shapely.area(polygons) * scales


def _read_polygons(
    source: Vectors, name: str, own: CRS | None, all_fields: bool, fid_as_id: bool = True
) -> GeoDataFrame:
    """Return a row for each single polygon, in the system that it states. A bare geometry is in ``own``."""
    features = read_source(source, own, all_fields, fid_as_id)
    if len(features) and features.geometry.isna().all():
        raise InputError(
            f"No feature of {name} has a geometry that can be read. A table needs it as WKT, in a column of "
            f"that name. {NO_SOLIDS}."
        )
    _check_shapes(features.geometry.to_numpy(), name)
    # A collection can hold multi-polygons, so it is taken apart twice.
    parts = features[~features.geometry.isna()].explode().explode()
    is_polygon = parts.geom_type == "Polygon"
    if not is_polygon.any():
        cause = "Draw areas as polygons, not as lines or points" if len(parts) else "It is empty"
        if parts.is_closed.any():
            cause = (
                "It has closed lines, as CAD drawings and CityGML have. Convert them to 2D footprints, with "
                '"Lines to polygons" in QGIS'
            )
        raise InputError(f"{name} holds no polygon. {cause}.")
    if not is_polygon.all():
        warn(
            f"{name} also holds {(~is_polygon).sum()} points or lines, which enclose nothing and are "
            "skipped. If they stand for areas, redraw them as polygons."
        )
    return parts[is_polygon]


def _with_crs(features: GeoDataFrame, name: str, assumed: CRS | None, hint: str = "") -> GeoDataFrame:
    crs = features.crs or assumed
    if not crs:
        raise InputError(f"{name} names no coordinate system. Give it with --source-crs, such as EPSG:25833.")
    if crs.is_geographic and (np.abs(features.total_bounds) > (360, 90, 360, 90)).any():
        raise InputError(
            f"{name} counts as longitude and latitude, but its coordinates are not. Save it with its "
            f"coordinate system named, for example as a GeoPackage.{hint}"
        )
    return features.set_crs(crs)


def _check_shapes(shapes: Polygons, name: str) -> None:
    points, owners = shapely.get_coordinates(shapes, return_index=True)
    broken = owners[~np.isfinite(points).all(axis=1)]
    if len(broken):
        raise InputError(f"Feature {broken[0] + 1} of {name} has a coordinate that is not finite. Redraw it.")
    # GDAL reads a damaged geometry as a missing one.
    missing = np.flatnonzero(shapely.is_missing(shapes))
    if len(missing):
        warn(
            f"{name} has {len(missing)} feature(s) whose geometry is missing or damaged. The first is number "
            f"{missing[0] + 1}. They are skipped."
        )


def _check_one_class(labels: GeoDataFrame, source: Vectors) -> None:
    """Warn of the fields that look like classes: those that hold a few different words or integers."""
    found = {}
    for field in labels.columns.drop(labels.geometry.name):
        values = sorted(set(as_text(labels[field]).fillna("")))
        is_measured = labels[field].dtype.kind == "f" and "." in "".join(values)
        is_class = len(values) < len(labels) or re.search("class|label|kind|type|categ", str(field).lower())
        if 1 < len(values) <= _MAX_CLASSES and is_class and not is_measured:
            found[field] = values
    if not found:
        return
    name = source_name(source)
    fields = sorted(found, key=lambda field: len(found[field]))
    cure = "select them"
    if isinstance(source, str | os.PathLike):
        # SQL needs quotes around a name such as "class name", and the shell needs those escaped.
        field = fields[0] if str(fields[0]).isidentifier() else f'\\"{fields[0]}\\"'
        cure = f"""give --labels "{os.fspath(source)}|subset={field}='VALUE'\""""
    held = "; ".join(f"{field} ({listed(found[field])})" for field in fields[:5])
    warn(
        f"Every polygon of {name} is taken as a label of the same class, but these fields may name classes: "
        f"{held}. If only some polygons are meant, {cure}."
    )


def _outside(features: GeoDataFrame, name: str, grid: Georeference) -> InputError:
    message = f"The polygons in {name} lie outside the image or the map. Check both coordinate systems."
    if not features.crs.is_geographic and (np.abs(features.total_bounds) <= (180, 90, 180, 90)).all():
        message += (
            " If they are longitudes and latitudes, give a table a column crs that holds EPSG:4326, or save "
            "any other file with that system."
        )
    return InputError(message + _pixel_hint(features, grid))


def _pixel_hint(features: GeoDataFrame, grid: Georeference) -> str:
    """Return a sentence for a message, if the coordinates are small enough to be those of pixels."""
    fits = (np.abs(features.total_bounds) <= max(grid.shape) + 1).all()
    return " If they are pixel coordinates, convert them with the image's transform." if fits else ""
