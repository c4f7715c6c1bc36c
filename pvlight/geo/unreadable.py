"""Saying why GDAL could not read a file. A sound file of the wrong kind is named for what it is."""

import json
import re
import warnings
from contextlib import suppress
from pathlib import Path

import rasterio
from rasterio.errors import RasterioError

from pvlight.geo.locations import PICTURE_SUFFIXES, VECTOR_SUFFIXES, Location, gdal_name, ogr_name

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
