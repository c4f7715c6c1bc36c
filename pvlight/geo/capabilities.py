"""Asking a WMS or a WMTS what it offers.

GDAL lists a service's layers too, but only with one of their coordinate systems, and with addresses that
lack the user's token. So the capabilities are read here, and GDAL fetches the pixels.
"""

import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from urllib.error import HTTPError
from urllib.parse import quote, unquote_plus, urlsplit
from xml.etree.ElementTree import Element, ParseError, fromstring

from pvlight.errors import InputError, UnreadableError
from pvlight.geo.locations import PAUSES_S, open_url

_MAX_BYTES = 50_000_000
_BUSY = (429, 502, 503, 504)
# A URL that was copied from a browser or a GIS holds some of these. Any other parameter may be a token.
_OWN_PARAMETERS = {
    *("service", "request", "version", "acceptversions", "layer", "layers", "style", "styles", "format"),
    *("srs", "crs", "bbox", "width", "height", "transparent", "exceptions"),
    *("tilematrixset", "tilematrix", "tilerow", "tilecol"),
}
# Compressing an orthophoto again loses faint arrays: up to a quarter of their area with JPEG. Many servers
# reduce a PNG to 256 colours.
_FORMATS = ("image/tiff", "image/png", "image/jpeg")


@dataclass(frozen=True)
class TileMatrix:
    """One zoom level of a WMTS.

    Attributes:
        corner: Its top left corner, in the order of the axes of ``crs``.
        tile_shape, shape: The rows and columns of a tile in pixels, and of the level in tiles.
    """

    set_name: str
    name: str
    crs: str
    scale_denominator: float
    corner: tuple[float, ...]
    tile_shape: tuple[int, int]
    shape: tuple[int, int]


@dataclass(frozen=True)
class Layer:
    """A layer of a service. One of a WMS has ``systems``, and one of a WMTS has ``matrices``.

    Attributes:
        degrees: Its west, south, east and north, if it states them.
        systems: The coordinate systems that it is drawn in. Those in which it states its extent come first.
        bounds: Its extent in each of those, in the order of x and y that the ``version`` has.
        template: The address of a tile, if the service has no parameters for one.
        defaults: The style, and the value of each dimension, such as the time.
    """

    name: str
    format: str
    degrees: tuple[float, ...] | None
    version: str = "1.0.0"
    systems: list[str] = field(default_factory=list)
    bounds: dict[str, tuple[float, ...]] = field(default_factory=dict)
    matrices: list[TileMatrix] = field(default_factory=list)
    template: str | None = None
    defaults: dict[str, str] = field(default_factory=dict)


def read_layers(url: str) -> dict[str, Layer]:
    """Return the layers of the service at ``url`` by name, or raise if it is neither a WMS nor a WMTS."""
    kinds = ["WMTS", "WMS"] if "wmts" in url.lower() else ["WMS", "WMTS"]
    problems = []
    for kind in kinds:
        try:
            root = _fetch(with_parameters(url, {"SERVICE": kind, "REQUEST": "GetCapabilities"}))
            if root.tag in ("WMS_Capabilities", "WMT_MS_Capabilities"):
                return {layer.name: layer for layer in _wms_layers(root)}
            if root.tag == "Capabilities":
                return {layer.name: layer for layer in _wmts_layers(root)}
            problems.append(" ".join("".join(root.itertext()).split())[:200])
        except (OSError, HTTPException, ParseError, ValueError, KeyError) as error:
            problems.append(str(error))
    raise UnreadableError(
        f"{url} does not answer as a WMS or a WMTS ({problems[0]}). Check the address, which is that of the "
        "service's capabilities, and any token in it."
    )


def with_parameters(url: str, parameters: Mapping[str, str]) -> str:
    """Return ``url`` with ``parameters`` in place of its standard ones. Its others stay as typed."""
    added = [f"{quote(name)}={quote(value, safe='')}" for name, value in parameters.items()]
    return urlsplit(url)._replace(query="&".join([*other_parameters(url), *added]), fragment="").geturl()


def other_parameters(url: str) -> list[str]:
    pairs = filter(None, urlsplit(url).query.split("&"))
    return [pair for pair in pairs if pair.partition("=")[0].lower() not in _OWN_PARAMETERS]


def layer_in(url: str) -> str | None:
    """Return the layer that a URL names, as that of one map or tile does."""
    found = re.search(r"[?&]layers?=([^&#]+)", url, re.IGNORECASE)
    return unquote_plus(found[1]) if found else None


def _fetch(url: str) -> Element:
    """Return the XML at ``url``, without the namespaces, which differ between versions."""
    with _reply_to(url) as reply:
        start = reply.read(256)
        if b"<" not in start[:8] and start.strip():
            raise ValueError("it sends no XML")
        document = start + reply.read(_MAX_BYTES)
    root = fromstring(document.strip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _reply_to(url: str) -> HTTPResponse:
    """Ask a server again for as long as it says that it is busy, and there are pauses left."""
    for pause in PAUSES_S:
        try:
            return open_url(url)
        except HTTPError as error:
            if error.code not in _BUSY:
                raise
        time.sleep(pause)
    return open_url(url)


def _wms_layers(root: Element) -> Iterator[Layer]:
    image_format = _best_format(_texts(root, "Capability/Request/GetMap/Format"))

    def below(parent: Element, systems: list[str], degrees: tuple[float, ...] | None) -> Iterator[Layer]:
        """Layers inherit their parents' coordinate systems and extent."""
        for element in parent.findall("Layer"):
            stated = {
                box.get("CRS") or box.get("SRS", ""): _sides(box) for box in element.findall("BoundingBox")
            }
            offered = [*" ".join([*_texts(element, "CRS"), *_texts(element, "SRS")]).split(), *systems]
            own = list(dict.fromkeys([*(one for one in stated if one in offered), *offered]))
            extent = _wms_degrees(element) or degrees
            if name := element.findtext("Name", "").strip():
                yield Layer(name, image_format, extent, root.get("version", "1.1.1"), own, stated)
            yield from below(element, own, extent)

    for capability in root.findall("Capability"):
        yield from below(capability, [], None)


def _wms_degrees(layer: Element) -> tuple[float, ...] | None:
    if (box := layer.find("LatLonBoundingBox")) is not None:
        return _sides(box)
    sides = ("westBoundLongitude", "southBoundLatitude", "eastBoundLongitude", "northBoundLatitude")
    return _numbers(layer, *(f"EX_GeographicBoundingBox/{side}" for side in sides)) or None


def _sides(box: Element) -> tuple[float, ...]:
    return tuple(float(box.attrib[side]) for side in ("minx", "miny", "maxx", "maxy"))


def _wmts_layers(root: Element) -> Iterator[Layer]:
    sets = {_name(one): one for one in root.findall("Contents/TileMatrixSet")}
    for element in root.findall("Contents/Layer"):
        tiles = element.findall("ResourceURL[@resourceType='tile']")
        templates = {one.attrib["format"]: one.attrib["template"] for one in tiles}
        image_format = _best_format(list(templates) or _texts(element, "Format"))
        styles = element.findall("Style[@isDefault='true']") or element.findall("Style")
        defaults = {_name(one): one.findtext("Default", "").strip() for one in element.findall("Dimension")}
        matrices = []
        for link in element.findall("TileMatrixSetLink"):
            # A layer that states limits has only the levels for which it does.
            levels = _texts(link, "TileMatrixSetLimits/TileMatrixLimits/TileMatrix")
            of_set = _matrices(sets[link.findtext("TileMatrixSet", "").strip()])
            matrices += [one for one in of_set if one.name in levels] or of_set
        yield Layer(
            _name(element),
            image_format,
            _numbers(element, "WGS84BoundingBox/LowerCorner", "WGS84BoundingBox/UpperCorner") or None,
            matrices=matrices,
            template=templates.get(image_format),
            defaults=defaults | {"Style": _name(styles[0]) if styles else "default"},
        )


def _matrices(matrix_set: Element) -> list[TileMatrix]:
    crs, matrices = matrix_set.findtext("SupportedCRS", "").strip(), []
    for element in matrix_set.findall("TileMatrix"):
        sizes = _numbers(element, "TileHeight", "TileWidth", "MatrixHeight", "MatrixWidth")
        tile_height, tile_width, rows, columns = map(int, sizes)
        (scale,), corner = _numbers(element, "ScaleDenominator"), _numbers(element, "TopLeftCorner")
        matrices.append(
            TileMatrix(
                _name(matrix_set),
                _name(element),
                crs,
                scale,
                corner,
                (tile_height, tile_width),
                (rows, columns),
            )
        )
    return matrices


def _best_format(offered: list[str]) -> str:
    if not offered:
        raise InputError("it offers no format of images")
    return next((one for one in _FORMATS if one in offered), offered[0])


def _name(element: Element) -> str:
    return element.findtext("Identifier", "").strip()


def _texts(element: Element, path: str) -> list[str]:
    return [one.text.strip() for one in element.findall(path) if one.text]


def _numbers(element: Element, *paths: str) -> tuple[float, ...]:
    return tuple(float(word) for path in paths for word in element.findtext(path, "").split())
