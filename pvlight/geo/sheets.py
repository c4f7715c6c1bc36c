"""The files behind a folder or a VRT, and whether they have changed."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree import ElementTree

from pvlight.errors import InputError
from pvlight.geo.parts import Part, common, part_at
from pvlight.geo.raster import Raster, opened

MAX_SHEETS = 100_000
_SUFFIXES = {
    ".tif",
    ".tiff",
    ".jp2",
    ".j2k",
    ".png",
    ".jpg",
    ".jpeg",
    ".webp",
    ".bmp",
    ".img",
    ".ecw",
    ".sid",
}


def list_sheets(inputs: Iterable[Path], outputs: Iterable[Path]) -> list[Path]:
    """Each file once, sorted by path. Folders are searched for rasters that are not among ``outputs``."""
    found: dict[Path, Path] = {}
    results = {path.resolve() for path in outputs}
    for path in inputs:
        if not path.exists():
            raise InputError(f"There is no image file or folder {path}. Check the path.")
        files = [path]
        if path.is_dir():
            files = [file for file in _files(path, set()) if file.resolve() not in results]
            # A VRT beside its sheets adds nothing to them.
            sheets = [file for file in files if file.suffix.lower() in _SUFFIXES]
            files = sheets or [file for file in files if file.suffix.lower() == ".vrt"]
        if not files:
            raise InputError(f"{path} holds no GeoTIFF, JPEG 2000, PNG, JPEG or VRT. Unpack any archives.")
        found |= {file.resolve(): file for file in files}
        if len(found) > MAX_SHEETS:
            raise InputError(f"There are over {MAX_SHEETS:,} sheets, which is the limit. Map them in parts.")
    return [found[key] for key in sorted(found)]


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Subfolders and links are followed, but not into hidden folders or the results of an earlier run."""
    seen.add(folder.resolve())
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen and not all(
            (path / n).exists() for n in ("summary.json", "overlay.png")
        ):
            yield from _files(path, seen)


def filled_parts(raster: Raster) -> list[tuple[Path, Part]]:
    """Where ``raster`` has pixels, and from which file: itself, or for a VRT each of its sources."""
    whole, parts = part_at(0, 0, raster.shape), []
    for source in map(ElementTree.fromstring, raster.sources):
        name, place = source.find("SourceFilename"), source.find("DstRect")
        if name is None or place is None:
            return [(raster.path, whole)]
        x, y, width, height = (float(place.attrib[key]) for key in ("xOff", "yOff", "xSize", "ySize"))
        rows, columns = (
            slice(math.floor(a + 0.5), math.floor(a + n + 0.5)) for a, n in ((y, height), (x, width))
        )
        folder = raster.path.parent if name.get("relativeToVRT") == "1" else Path()
        if part := common((rows, columns), whole):
            parts.append((folder / (name.text or ""), part))
    return parts or [(raster.path, whole)]


def stamp(path: Path) -> list[object]:
    """What changes whenever the file does, or a file that GDAL reads beside it."""
    stats = [
        file.stat()
        for file in (path, *(Path(f"{path}{suffix}") for suffix in (".msk", ".aux.xml")))
        if file.exists()
    ]
    return [str(path.resolve()), *((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)]


def stamps(path: Path) -> list[object]:
    """:func:`stamp`, and for a VRT that of every file behind it."""
    found, seen, queue = [], set(), [path]
    while queue:
        if (file := queue.pop().resolve()) not in seen:
            seen.add(file)
            found += stamp(file)
            if file.suffix.lower() == ".vrt" and file.is_file():
                with opened(file) as dataset:
                    queue += map(Path, dataset.files)
    return found
