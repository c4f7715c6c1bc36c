"""Listing the files behind a folder or a VRT, and detecting when they change."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from pvlight.errors import InputError
from pvlight.geo.raster import PICTURE_SUFFIXES, Raster, open_raster
from pvlight.geo.windows import Window, common, window_at

log = logging.getLogger(__name__)

MAX_SHEETS = 100_000
_SUFFIXES = {*PICTURE_SUFFIXES, ".j2k", ".img", ".ecw", ".sid"}


def list_sheets(inputs: Iterable[Path], outputs: Iterable[Path]) -> list[Path]:
    """List each image file once, sorted by path.

    In a folder that holds a map's results, files that are named like ``outputs`` are skipped.
    """
    found: dict[Path, Path] = {}
    result_names = {path.name for path in outputs}
    for path in inputs:
        if not path.exists():
            raise InputError(f"There is no image file or folder {path}. Check the path.")
        files = _sheets_in(path, result_names) if path.is_dir() else [path]
        found |= {file.resolve(): file for file in files}
        if len(found) > MAX_SHEETS:
            raise InputError(f"There are more than the limit of {MAX_SHEETS:,} sheets. Map them in parts.")
    return sorted(found.values(), key=Path.absolute)


def _sheets_in(folder: Path, result_names: set[str]) -> list[Path]:
    files = [
        file
        for file in _files(folder, set())
        if not (file.name in result_names and file.with_name("summary.json").exists())
    ]
    # A VRT beside its sheets would only repeat them, so VRTs are used only if there is nothing else.
    sheets = [file for file in files if file.suffix.lower() in _SUFFIXES]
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


def filled_parts(raster: Raster) -> list[tuple[Path, Window]]:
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
        folder = raster.path.parent if name.get("relativeToVRT") == "1" else Path()
        if window := common((rows, columns), whole):
            filled.append((folder / (name.text or ""), window))
    return filled or [(raster.path, whole)]


def stamp(path: Path) -> list[object]:
    """Return values that change whenever the file changes, or a sidecar file that GDAL reads with it."""
    stats = [
        file.stat()
        for file in (path, *(Path(f"{path}{suffix}") for suffix in (".msk", ".aux.xml")))
        if file.exists()
    ]
    return [str(path.resolve()), *((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)]


def stamps(path: Path) -> list[object]:
    """Return the ``stamp`` of the file and, for a VRT, of every file behind it."""
    found, seen, queue = [], set(), [path]
    while queue:
        if (file := queue.pop().resolve()) not in seen:
            seen.add(file)
            found += stamp(file)
            if file.suffix.lower() == ".vrt" and file.is_file():
                with open_raster(file) as dataset:
                    queue += map(Path, dataset.files)
    return found
