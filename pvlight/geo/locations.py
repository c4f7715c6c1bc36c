"""Where a raster or a vector file is, and the names by which GDAL opens it.

Users give paths, URLs and GDAL's own ``/vsi…`` paths. rasterio and pyogrio each read some plain paths as
something else, such as ``zip+file:a.tif`` or ``new!/a.shp``, so every name passes through here.
"""

import base64
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from http.client import HTTPResponse
from pathlib import Path, PurePosixPath
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import Request, urlopen

from pvlight.errors import UnreadableError, without_secrets
from pvlight.files import PathLike

Location = Path | str
"""A path on disk or, as text, a URL or a ``/vsi…`` path, whose double slashes a ``Path`` would drop."""

PAUSES_S = (0.25, 0.5, 1, 2, 4)
"""The pauses between the tries of a request."""
TIMEOUT_S = 30
"""A server that sends nothing for this long has failed."""
PICTURE_SUFFIXES = {".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_VECTOR_SUFFIXES = {".shp", ".gpkg", ".geojson", ".fgb", ".gml", ".kml", ".tab", ".dxf"}


class ServiceLayer(str):
    """A layer of a map service. As text it is the layer's name, which can be shown.

    Attributes:
        url: The service's address as the user gave it, with any secrets.
        xml: The description by which GDAL opens the layer. It holds those secrets too.
    """

    url: str
    xml: str


def location_of(name: PathLike) -> Location:
    """Return a URL or a ``/vsi…`` path as text, and anything else as a ``Path``."""
    text = os.fspath(name)
    return text if re.match(r"/vsi[a-z0-9_]+[/?]|https?://", text) else Path(text)


def absolute(location: Location) -> Location:
    return location.absolute() if isinstance(location, Path) else location


def is_remote(location: Location) -> bool:
    """Return whether GDAL asks a server for ``location``."""
    if isinstance(location, Path):
        return False
    servers = r"https?://|/vsi(curl|s3|gs|az|adls|oss|swift|webhdfs|hdfs)(_streaming)?[/?]"
    return isinstance(location, ServiceLayer) or bool(re.search(servers, location))


def open_url(url: str, headers: Mapping[str, str] | None = None) -> HTTPResponse:
    """Send a GET request. Unlike urllib alone, this takes a name and a password from the URL."""
    parts = urlsplit(url)
    request = Request(without_login(parts), headers={"User-Agent": "pvlight", **(headers or {})})
    if login := login_of(parts):
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    return urlopen(request, timeout=TIMEOUT_S)


def login_of(url: SplitResult) -> str:
    """Return a URL's ``name:password``, or nothing."""
    return unquote(url.netloc.rpartition("@")[0])


def without_login(url: SplitResult) -> str:
    return url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()


def redacted(text: str, location: Location) -> str:
    """Return GDAL's message about ``location`` without the secrets of its URL.

    GDAL often names a file by what follows its last slash. That is no URL any more, but may hold a token.
    """
    if not is_remote(location):
        return text
    url = str(location)
    if isinstance(location, ServiceLayer):
        url, text = location.url, text.replace(location.xml, location)
    text, query = without_secrets(text), url.partition("?")[2]
    if query:
        text = text.replace(f"?{query}", "").replace(query.rpartition("/")[2] or query, "…")
    return text


def gdal_name(location: Location) -> str:
    """Return the name by which GDAL opens ``location``, and refuse one that it cannot take."""
    if isinstance(location, ServiceLayer):
        return location.xml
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
        return f"/vsizip/{name}/{_source_in(location)}"
    # pyogrio takes the part before a "!" for an archive, unless the path is a virtual one.
    return f"/vsicached?file={quote(name)}" if "!" in name else name


def sidecar(path: Path, suffixes: Iterable[str]) -> Path | None:
    """Return the first file that is named like ``path`` with one of ``suffixes``, in lower or upper case."""
    for suffix in suffixes:
        for spelled in (suffix.lower(), suffix.upper()):
            if path.with_suffix(spelled).is_file():
                return path.with_suffix(spelled)
    return None


def _source_in(archive: Path) -> str:
    """Return the path of a zip file's one vector source. GDAL itself looks only at the top level."""
    with zipfile.ZipFile(archive) as opened:
        members = [PurePosixPath(one) for one in opened.namelist() if not one.startswith("__MACOSX")]
    files = [one for one in members if one.suffix.lower() in _VECTOR_SUFFIXES]
    if len(files) == 1:
        return str(files[0])
    # GDAL opens a folder of shapefiles as one source with a layer for each.
    folders = {"/".join(one.parent.parts) for one in files}
    return folders.pop() if len(folders) == 1 else ""
