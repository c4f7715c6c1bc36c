"""Listing the files behind a folder or a VRT, and detecting when they change."""

import hashlib
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen
from xml.etree import ElementTree

from pvlight.errors import InputError
from pvlight.geo.locations import PICTURE_SUFFIXES, Location, absolute, location_of
from pvlight.geo.raster import Raster, open_raster
from pvlight.geo.windows import Window, common, window_at

log = logging.getLogger(__name__)

MAX_SHEETS = 100_000
_SUFFIXES = {*PICTURE_SUFFIXES, ".j2k", ".img", ".ecw", ".sid"}


def list_sheets(
    inputs: Iterable[Location], outputs: Iterable[Path], more_suffixes: Iterable[str] = ()
) -> list[Location]:
    """List each image file once, sorted by path.

    In a folder that holds a map's results, files that are named like ``outputs`` are skipped.
    """
    found: dict[Location, Location] = {}
    result_names = {path.name for path in outputs}
    for path in inputs:
        if isinstance(path, str):
            found[path] = path
        elif not path.exists():
            raise InputError(f"There is no image file or folder {path}. Check the path.")
        else:
            files = _sheets_in(path, result_names, {*_SUFFIXES, *more_suffixes}) if path.is_dir() else [path]
            found |= {file.resolve(): file for file in files}
        if len(found) > MAX_SHEETS:
            raise InputError(f"There are more than the limit of {MAX_SHEETS:,} sheets. Map them in parts.")
    return sorted(found.values(), key=lambda one: Path(absolute(one)))


def _sheets_in(folder: Path, result_names: set[str], suffixes: set[str]) -> list[Path]:
    files = [
        file
        for file in _files(folder, set())
        if not (file.name in result_names and file.with_name("summary.json").exists())
    ]
    # A VRT beside its sheets would only repeat them, so VRTs are used only if there is nothing else.
    sheets = [file for file in files if file.suffix.lower() in suffixes]
    sheets = sheets or [file for file in files if file.suffix.lower() == ".vrt"]
    if not sheets:
        raise InputError(f"{folder} holds no GeoTIFF, JPEG 2000, PNG, JPEG or VRT. Unpack any archives.")
    others = Counter(file.suffix.lower() or file.name for file in set(files) - set(sheets))
    skipped = ", ".join(f"{count:,} {suffix}" for suffix, count in sorted(others.items()))
    note = f" Not mapped as sheets: {skipped}." if skipped else ""
    log.info("%s holds %d sheet(s).%s", folder, len(sheets), note)
    return sheets


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the files in ``folder``, following subfolders and links and skipping hidden names."""
    seen.add(folder.resolve())
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _files(path, seen)


def filled_parts(raster: Raster) -> list[tuple[Location, Window]]:
    """Return the windows in which ``raster`` has pixels, each with the file that they come from.

    A VRT has one window for each source. Any other raster has a single window.
    """
    whole, filled = window_at(0, 0, raster.shape), []
    for source in map(ElementTree.fromstring, raster.sources):
        name, place = source.find("SourceFilename"), source.find("DstRect")
        if name is None or place is None:
            return [(raster.path, whole)]
        x, y, width, height = (float(place.attrib[key]) for key in ("xOff", "yOff", "xSize", "ySize"))
        rows = slice(math.floor(y + 0.5), math.floor(y + height + 0.5))
        columns = slice(math.floor(x + 0.5), math.floor(x + width + 0.5))
        file = name.text or ""
        if name.get("relativeToVRT") == "1":
            file = os.path.join(os.path.dirname(raster.path), file)  # noqa: PTH118, PTH120 (It may be a URL.)
        if window := common((rows, columns), whole):
            filled.append((location_of(file), window))
    return filled or [(raster.path, whole)]


def stamp(path: Location, source: Location) -> str:
    """Return a hash that changes whenever a raster's file does, or any file behind ``source``, its part."""
    found, queue = {path: _file_state(path)}, [source]
    seen: set[Location] = set()
    while queue:
        file = queue.pop()
        if (file := file.resolve() if isinstance(file, Path) else file) not in seen:
            seen.add(file)
            found[file] = found.get(file) or _file_state(file)
            if str(file).lower().endswith(".vrt"):
                with suppress(InputError), open_raster(file) as dataset:
                    queue += map(location_of, dataset.files)
    return hashlib.sha256(repr(found).encode()).hexdigest()


def _file_state(location: Location) -> list[object]:
    """Return the sizes and times of a file and of the sidecars that GDAL reads with it, or else its ETag."""
    if isinstance(location, Path):
        files = [location, *(Path(f"{location}{suffix}") for suffix in (".msk", ".aux.xml"))]
    elif url := re.search("https?://.*", location):
        return _url_state(url[0])
    else:  # The file may lie in an archive on disk.
        files = list(Path(re.sub(r"^(/vsi\w+/)+|[{}]", "", location)).absolute().parents)
    stats = [file.stat() for file in files if file.is_file()]
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _url_state(url: str) -> list[object]:
    try:
        with urlopen(Request(url, method="HEAD"), timeout=30) as reply:
            return [reply.headers[name] for name in ("ETag", "Last-Modified", "Content-Length")]
    except (OSError, ValueError):  # GDAL may still read it, with credentials or from inside an archive.
        return []
