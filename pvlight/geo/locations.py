"""Where a raster or a vector file is: on disk, at a URL, or in one of GDAL's virtual file systems."""

import os
import re
import zipfile
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from pvlight.errors import UnreadableError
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
