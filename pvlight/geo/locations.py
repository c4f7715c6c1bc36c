"""Where a raster or a vector file is, its sidecar files, and why GDAL could not read it.

Saying why GDAL could not read a file. A sound file of the wrong kind is named for what it is.
"""

import json
import math
import os
import re
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import rasterio
from rasterio import Affine
from rasterio.errors import RasterioError

from pvlight.errors import InputError, UnreadableError
from pvlight.files import PathLike

Location = Path | str
"""A path on disk or, as text, a URL or a ``/vsi…`` path, whose double slashes a ``Path`` would drop."""

PICTURE_SUFFIXES = {".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
VECTOR_SUFFIXES = {".shp", ".gpkg", ".geojson", ".fgb", ".gml", ".kml", ".tab", ".dxf"}


def location_of(name: PathLike) -> Location:
    text = os.fspath(name)
    return text if re.match(r"/vsi[a-z0-9_]+[/?]|https?://", text) else Path(text)


def absolute(location: Location) -> Location:
    return location.absolute() if isinstance(location, Path) else location


def gdal_name(location: Location) -> str:
    """Return the name by which GDAL opens ``location``, and refuse one that it cannot take."""
    name = str(absolute(location))
    try:
        name.encode()
    except UnicodeEncodeError:
        shown = os.fsencode(name).decode(errors="backslashreplace")
        raise UnreadableError(f"The path {shown} is not UTF-8, which GDAL needs. Rename it.") from None
    return name


def ogr_name(location: Location) -> str:
    """Return the name by which pyogrio opens a vector file, also one in a zipped folder."""
    name = gdal_name(location)
    if isinstance(location, str):
        return name
    if location.suffix.lower() == ".zip" and zipfile.is_zipfile(location):
        with zipfile.ZipFile(location) as archive:
            members = [PurePosixPath(one) for one in archive.namelist() if not one.startswith("__MACOSX")]
        files = [one for one in members if one.suffix.lower() in VECTOR_SUFFIXES]
        # GDAL opens a folder of shapefiles as one source with a layer for each.
        inner = files if len(files) == 1 else {one.parent for one in files}
        return f"/vsizip/{name}/{next(iter(inner)) if len(inner) == 1 else ''}".removesuffix("/.")
    # pyogrio takes the part before a "!" for an archive, unless the path is a virtual one.
    return f"/vsicached?file={quote(name)}" if "!" in name else name


def _beside(image: Path, suffixes: Iterable[str]) -> Path | None:
    paths = (
        image.with_suffix(spelled) for suffix in suffixes for spelled in (suffix.lower(), suffix.upper())
    )
    return next((path for path in paths if path.is_file()), None)


def projection_file(image: Path) -> str | None:
    """Return the text of the ``.prj`` that GIS programs write beside an image, which GDAL does not read."""
    path = _beside(image, [".prj"])
    return path.read_text("utf-8-sig", "replace").strip() if path else None


def world_file(image: Path, placed_by: Iterable[str] | None) -> Affine | None:
    """Return the transform of pixel corners from the image's world file, or None if none applies.

    The file is parsed here because GDAL silently skips a malformed world file, or reads only a part of it.

    Args:
        placed_by: The files that GDAL used, if it found a position. A world file that is not among them is
            overridden by a position inside the image.
    """
    kind = image.suffix[1:] or "tif"
    path = _beside(image, [f".{kind[0]}{kind[-1]}w", f".{kind}w", ".wld"])
    if path is None or (
        placed_by is not None and path.name.lower() not in [Path(f).name.lower() for f in placed_by]
    ):
        return None
    try:
        numbers = [float(word.replace(",", ".")) for word in path.read_text("utf-8-sig").split()]
        a, d, b, e, x, y = numbers
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)) or a * e == b * d:
        raise InputError(
            f"The world file {path} must hold six plain numbers in UTF-8, with a pixel size other than 0. "
            "Write one per line: pixel width, 0, 0, minus the pixel height, "
            "and x and y of the first pixel's centre."
        )
    return Affine(a, b, x, d, e, y) * Affine.translation(-0.5, -0.5)


_UNKNOWN_FORMAT = re.compile("not recognized as")
_OUT_OF_REACH = re.compile("No such file|does not exist|Permission denied|HTTP|CURL", re.IGNORECASE)
_ANNOTATION_FORMATS = {"annotations": "COCO", "shapes": "labelme"}


def why_no_raster(path: Location, error: BaseException) -> str:
    import pyogrio  # It is slow to load, and training needs it only here.

    if _UNKNOWN_FORMAT.search(str(error)):
        with suppress(RuntimeError):
            if any(geometry for _, geometry in pyogrio.list_layers(ogr_name(path))):
                return (
                    f"{path} is a vector file, not an image. Give a raster here. Polygons serve as --labels, "
                    "--aoi or --zones."
                )
    return _by_error(path, error, "an image", PICTURE_SUFFIXES, "GeoTIFF, PNG or JPEG")


def why_no_vectors(path: Location, error: BaseException) -> str:
    with suppress(RasterioError), warnings.catch_warnings(action="ignore"), rasterio.open(gdal_name(path)):
        return (
            f"{path} is a raster, not a vector file. Give polygons here. If it is a mask, "
            "`pvlight vectorize --mask` turns it into polygons."
        )
    if isinstance(path, Path) and path.suffix.lower() == ".json":
        with suppress(OSError, ValueError, TypeError):
            content = json.loads(path.read_bytes())
            kind = next((name for key, name in _ANNOTATION_FORMATS.items() if key in content), "plain")
            return (
                f"{path} is {kind} JSON, not GeoJSON with map coordinates. Export annotations that are in "
                "pixels as masks, and give `pvlight train` the folders images/ and masks/."
            )
    return _by_error(path, error, "a vector file", VECTOR_SUFFIXES, "GeoPackage, GeoJSON or Shapefile")


def _by_error(path: Location, error: BaseException, kind: str, suffixes: set[str], formats: str) -> str:
    if _OUT_OF_REACH.search(str(error)):
        return f"{path} cannot be read ({error}). Check the path, and the right to read it."
    if "codec" in str(error):
        return f"{path} is compressed in a way that this GDAL lacks ({error}). Save it as {formats}."
    if _UNKNOWN_FORMAT.search(str(error)) and Path(path).suffix.lower() not in suffixes:
        return f"{path} is not {kind} in a format that GDAL knows. Unpack it, or save it as {formats}."
    return f"{path} is truncated, damaged or not {kind} ({error}). Copy it again, or save it as {formats}."
