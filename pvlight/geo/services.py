"""A layer of a WMS or a WMTS as a mosaic, whose sheets are its tiles in an area of interest.

GDAL's WMS driver fetches the pixels of both kinds. A tile that fails is an unreadable sheet. A service cannot
say whether its pixels have changed, so its sheets have no stamp.
"""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import quote, urlsplit
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import shapely
from geopandas import GeoSeries
from numpy.typing import NDArray
from rasterio import Affine

from pvlight.errors import InputError, UnreadableError
from pvlight.geo.capabilities import (
    Layer,
    TileMatrix,
    layer_in,
    other_parameters,
    read_layers,
    with_parameters,
)
from pvlight.geo.georeference import CRS, Georeference, parse_crs, placed_at
from pvlight.geo.ground import check_gsd, mean_gsd, same_gsd, transformer
from pvlight.geo.locations import TIMEOUT_S, Location, ServiceLayer, login_of, without_login
from pvlight.geo.mosaic import MAX_SHEETS, SUFFIXES, Mosaic
from pvlight.geo.raster import describe
from pvlight.geo.sheets import Sheet, header_hash
from pvlight.geo.vectors import Vectors, clipped, read_features, source_name, united
from pvlight.geo.windows import Shape, Window, box_of, common, shape_of, window_at, within

log = logging.getLogger(__name__)

# The side of a sheet, and of one request to a WMS. Every service allows this much.
_SHEET_PX = 512
# A layer of up to this side is laid out whole, as its file would be. Its tiles then lie alike for any area.
_WHOLE_LAYER_PX = 50_000
# By the standard, a WMTS states its scales for pixels of this size.
_SCREEN_PIXEL_M = 0.00028
# Some servers offer every coordinate system that they know, and those that matter come first.
_SYSTEMS_TRIED = 30
_LISTED_LAYERS = 40


@dataclass(frozen=True)
class Service:
    url: str = field(repr=False)
    layer: Layer

    def mosaic(self, area: GeoSeries, gsd: float | None) -> Mosaic:
        """Return the tiles that ``area`` touches, at the resolution ``gsd`` or the next finer one."""
        if gsd is None:
            raise InputError("No model states the resolution to fetch. Give it in metres, such as --gsd 0.2.")
        check_gsd(gsd)
        grid, source = self._wmts(area, gsd) if self.layer.matrices else self._wms(area, gsd)
        wanted, whole = self._wanted(area, grid), window_at(0, 0, grid.shape)
        window = common(_window_around(wanted), whole) if self.layer.matrices else whole
        if window is None or not wanted.intersection(box_of(window)).area:
            raise self._elsewhere()
        first, sheets = describe(source), []
        for part in _tiles(wanted, window):
            x, y = grid.transform * (part[1].start, part[0].start)
            name = f"{source} at {x:.8g}, {y:.8g}"
            sheets.append(Sheet(source, name, part, within(part, window), source, None, header_hash(first)))
        mosaic = Mosaic(grid.cropped(window), sheets, first, {})
        own_gsd = mean_gsd(mosaic.georeference.pixel_size)
        log.info("Fetching %d tile(s) of %.3g m per pixel in %s.", len(sheets), own_gsd, grid.crs.name)
        return mosaic

    def _wanted(self, area: GeoSeries, grid: Georeference) -> shapely.Geometry:
        """Return the pixels of ``area`` that the layer says it covers. Many fail on any other tile."""
        pixels = shapely.make_valid(grid.to_pixels(area.to_numpy(), area.crs), method="structure")
        if self.layer.degrees:
            near = shapely.box(*area.to_crs(4326).total_bounds).buffer(0.01, join_style="mitre")
            covered = near.intersection(shapely.box(*self.layer.degrees)).segmentize(0.01)
            pixels = clipped(pixels, grid.to_pixels(np.array([covered]), CRS(4326))[0])
        wanted = united(pixels)
        if wanted.is_empty:
            raise self._elsewhere()
        return wanted

    def _elsewhere(self) -> InputError:
        return InputError(f"The layer {self.layer.name} has no imagery in the polygons of --aoi. Check both.")

    def _wms(self, area: GeoSeries, gsd: float) -> tuple[Georeference, ServiceLayer]:
        """Return a grid over ``area``, in the first of the layer's systems that keeps its areas true."""
        known = [area.crs.to_string(), area.estimate_utm_crs().to_string(), "EPSG:3857", "EPSG:4326"]
        codes = [*self.layer.systems[:_SYSTEMS_TRIED], *(one for one in known if one in self.layer.systems)]
        grids = {code: _grid_around(area, crs, gsd) for code in codes if (crs := _system_at(area, code))}
        if not grids:
            raise self._elsewhere()
        code = min(grids, key=lambda code: _distortion(grids[code]))
        grid = grids[code]
        is_new = self.layer.version >= "1.3"
        is_swapped = is_new and _has_northing_first(grid.crs)
        if bounds := self.layer.bounds.get(code):
            lower, upper = np.reshape(bounds, (2, 2))[:, :: -1 if is_swapped else 1]
            grid = _whole_layer(grid, lower, upper) or grid
        request = {
            "Version": self.layer.version,
            "ServerUrl": with_parameters(without_login(urlsplit(self.url)), {}),
            "Layers": quote(self.layer.name, safe=""),
            "CRS" if is_new else "SRS": code,
            "BBoxOrder": "yxYX" if is_swapped else "xyXY",
            "ImageFormat": quote(self.layer.format),
            "Transparent": "FALSE" if self.layer.format == "image/jpeg" else "TRUE",
        }
        return grid, self._described("WMS", request, grid, (_SHEET_PX, _SHEET_PX))

    def _wmts(self, area: GeoSeries, gsd: float) -> tuple[Georeference, ServiceLayer]:
        """Return the grid of the coarsest level that is fine enough, or else of the finest."""
        systems = {code: _system_at(area, code) for code in {one.crs for one in self.layer.matrices}}
        levels = []
        for matrix in self.layer.matrices:
            if crs := systems[matrix.crs]:
                grid = _grid_of(matrix, crs)
                x, y = (int(one) for one in ~grid.transform * _centre(area, crs))
                here = grid.cropped(window_at(y, x, (1, 1)))
                own = max(here.pixel_size)
                if math.isfinite(own):
                    too_coarse = 0 if own < gsd or same_gsd(own, gsd) else own
                    levels.append(((too_coarse, _distortion(here), -own), matrix, grid))
        if not levels:
            raise self._elsewhere()
        _, matrix, grid = min(levels, key=lambda level: level[0])
        return grid, self._described("TMS", {"ServerUrl": self._tile_url(matrix)}, grid, matrix.tile_shape)

    def _tile_url(self, matrix: TileMatrix) -> str:
        """Return the address of a tile, with GDAL's placeholders for its column and row."""
        values = self.layer.defaults | {"TileMatrixSet": matrix.set_name, "TileMatrix": matrix.name}
        if not self.layer.template:
            request = {"Service": "WMTS", "Request": "GetTile", "Version": self.layer.version}
            request |= {"Layer": self.layer.name, "Format": self.layer.format, **values}
            url = with_parameters(without_login(urlsplit(self.url)), request)
            return url + "&TileCol=${x}&TileRow=${y}"
        texts = {name.lower(): quote(value, safe=":") for name, value in values.items()}
        texts |= {"layer": quote(self.layer.name, safe=":"), "tilecol": "${x}", "tilerow": "${y}"}
        url = re.sub(r"\{(\w+)\}", lambda name: texts.get(name[1].lower(), ""), self.layer.template)
        if not re.match("https?://", url):
            raise InputError(f"The tiles of the layer {self.layer.name} have no address on the web.")
        tokens = [one for one in other_parameters(self.url) if one not in url] if self._is_own(url) else []
        return url + ("&" if "?" in url else "?") + "&".join(tokens) if tokens else url

    def _is_own(self, url: str) -> bool:
        """Return whether ``url`` is on the host that the user named. No other is sent the user's secrets."""
        return urlsplit(url).hostname == urlsplit(self.url).hostname

    def _described(
        self, kind: str, request: Mapping[str, str], grid: Georeference, tile: Shape
    ) -> ServiceLayer:
        """Describe the layer to GDAL's WMS driver. It then raises an error for every tile that fails."""
        (left, top), (right, bottom) = grid.transform * (0, 0), grid.transform * grid.shape[::-1]
        window = {"UpperLeftX": left, "UpperLeftY": top, "LowerRightX": right, "LowerRightY": bottom}
        window |= {"SizeX": grid.shape[1], "SizeY": grid.shape[0], "TileLevel": 0, "YOrigin": "top"}
        settings = {"Projection": grid.crs.to_wkt(), "BlockSizeX": tile[1], "BlockSizeY": tile[0]}
        settings |= {"BandsCount": 4, "OverviewCount": 0, "Timeout": TIMEOUT_S, "UserAgent": "pvlight"}
        if self._is_own(request["ServerUrl"]) and (login := login_of(urlsplit(self.url))):
            settings["UserPwd"] = login
        root = Element("GDAL_WMS")
        _fill(SubElement(root, "Service", name=kind), request)
        _fill(SubElement(root, "DataWindow"), window)
        _fill(root, settings)
        source = ServiceLayer(self.layer.name)
        source.url, source.xml = self.url, tostring(root, "unicode")
        return source


def find_service(images: Sequence[Location], layer: str | None) -> Service | None:
    """Return the service that ``images`` is the address of, or None if they are files."""
    url = images[0]
    if len(images) > 1 or not isinstance(url, str) or not url.startswith("http"):
        if layer is not None:
            raise InputError("--layer names a layer of a WMS or a WMTS. Give its URL as the one image.")
        return None
    if layer is None and PurePosixPath(urlsplit(url).path).suffix.lower() in {*SUFFIXES, ".vrt"}:
        return None
    try:
        layers = read_layers(url)
    except UnreadableError:
        if layer is not None:
            raise
        return None  # It may be a file whose name has no suffix.
    name = layer_in(url) if layer is None else str(layer)
    if name not in layers:
        problem = "is a map service" if name is None else f"has no layer {name!r}"
        more = f", and {len(layers) - _LISTED_LAYERS:,} more" if len(layers) > _LISTED_LAYERS else ""
        names = ", ".join(list(layers)[:_LISTED_LAYERS]) or "none"
        raise InputError(f"{url} {problem}. Name one of its layers with --layer: {names}{more}.")
    return Service(url, layers[name])


def area_to_fetch(aoi: Vectors | None, source_crs: str | None) -> GeoSeries:
    """Return the polygons of ``aoi``. ``source_crs`` is the system of those that name none."""
    if aoi is None:
        raise InputError("A map service has no edge. Give the polygons to map with --aoi FILE.")
    assumed = parse_crs(source_crs, "--source-crs") if source_crs else None
    return read_features(aoi, assumed, source_name(aoi)).geometry


def _fill(parent: Element, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        SubElement(parent, name).text = str(value)


def _system_at(area: GeoSeries, code: str) -> CRS | None:
    """Return the coordinate system of a service's ``code``, if PROJ knows it and it is meant for ``area``."""
    # Old services write urn:ogc:def:crs:EPSG:6.18:3:3857, and call Web Mercator by Google's number.
    code = re.sub(r"^urn:.*:EPSG:.*?(\d+)$", r"EPSG:\1", code).replace("900913", "3857")
    with suppress(InputError):
        crs = parse_crs(code, "The service's system")
        # States use their UTM zone well beyond its edges.
        meant_for = shapely.box(*crs.area_of_use.bounds).buffer(4) if crs.area_of_use else None
        if meant_for is None or meant_for.contains(shapely.Point(_centre(area, CRS(4326)))):
            return crs
    return None


def _centre(area: GeoSeries, crs: CRS) -> tuple[float, float]:
    left, bottom, right, top = area.total_bounds
    return transformer(area.crs, crs).transform((left + right) / 2, (bottom + top) / 2)


def _has_northing_first(crs: CRS) -> bool:
    return crs.axis_info[0].direction in ("north", "south")


def _distortion(grid: Georeference) -> int:
    """Rank a grid. Imagery is most often kept in a system with true areas, and seldom in degrees."""
    return 2 if grid.crs.is_geographic else int(grid.area_error() > 0.005)


def _grid_around(area: GeoSeries, crs: CRS, gsd: float) -> Georeference:
    """Return a grid whose corners are whole multiples of its pixels, as those of most orthophotos are."""
    pixel = placed_at(_centre(area, crs), gsd, crs, (1, 1)).transform
    endless = Georeference(Affine.scale(pixel.a, pixel.e), crs, (1, 1))
    pixels = shapely.GeometryCollection(list(endless.to_pixels(area.to_numpy(), area.crs)))
    return endless.cropped(_window_around(pixels))


def _whole_layer(grid: Georeference, lower: NDArray, upper: NDArray) -> Georeference | None:
    """Return a grid like ``grid`` that fills the box between two corners, unless that is too large."""
    width, height = upper - lower
    shape = round(height / -grid.transform.e), round(width / grid.transform.a)
    # Some services state the box with its axes swapped, and it then lies elsewhere.
    is_here = shapely.box(*lower, *upper).contains(shapely.Point(grid.transform * grid.centre_xy))
    if not (is_here and 0 < min(shape) <= max(shape) <= _WHOLE_LAYER_PX):
        return None
    corner = Affine.translation(float(lower[0]), float(upper[1]))
    return Georeference(
        corner * Affine.scale(float(width / shape[1]), float(-height / shape[0])), grid.crs, shape
    )


def _grid_of(matrix: TileMatrix, crs: CRS) -> Georeference:
    metres_per_unit = crs.axis_info[0].unit_conversion_factor
    if crs.is_geographic:  # That factor is then in radians, and the standard measures them at the equator.
        metres_per_unit *= 6_378_137
    step = matrix.scale_denominator * _SCREEN_PIXEL_M / metres_per_unit
    x, y = matrix.corner[::-1] if _has_northing_first(crs) else matrix.corner
    shape = matrix.shape[0] * matrix.tile_shape[0], matrix.shape[1] * matrix.tile_shape[1]
    return Georeference(Affine(step, 0, x, 0, -step, y), crs, shape)


def _window_around(pixels: shapely.Geometry) -> Window:
    """Return the bounds of ``pixels``. Small ones are widened, because a network needs surroundings."""
    left, top, right, bottom = (round(one) for one in pixels.bounds)
    down, across = (max(0, _SHEET_PX - length) // 2 for length in (bottom - top, right - left))
    return slice(top - down, bottom + down), slice(left - across, right + across)


def _tiles(wanted: shapely.Geometry, window: Window) -> list[Window]:
    """Return the squares of the service's grid that ``wanted`` touches, as far as they lie in ``window``."""
    if (
        wanted.area > MAX_SHEETS * _SHEET_PX**2
        or math.prod(shape_of(window)) > 100 * MAX_SHEETS * _SHEET_PX**2
    ):
        raise InputError(f"--aoi needs more than the limit of {MAX_SHEETS:,} tiles. Map it in parts.")
    shapely.prepare(wanted)
    tops, lefts = (np.arange(span.start // _SHEET_PX * _SHEET_PX, span.stop, _SHEET_PX) for span in window)
    tiles = []
    for top in tops.tolist():
        row = shapely.box(lefts, top, lefts + _SHEET_PX, top + _SHEET_PX)
        for left in lefts[shapely.intersects(wanted, row) & ~shapely.touches(wanted, row)].tolist():
            tiles.append(common(window_at(top, left, (_SHEET_PX, _SHEET_PX)), window))
    return [tile for tile in tiles if tile]
