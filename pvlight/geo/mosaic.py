"""Many image files, called sheets, as one raster: listing them, placing them on one grid, and reading them.

Sheets are never warped, so they must share their coordinate system and their resolution. One that cannot be
read, or that changes during a run, counts as nodata and is named among the faults.
"""

import hashlib
import logging
import math
import os
import platform
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from urllib.request import Request, urlopen
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from pvlight.errors import InputError, UnreadableError, listed, warn
from pvlight.geo.georeference import Georeference, check_rectified, locate, parse_crs
from pvlight.geo.ground import mean_gsd
from pvlight.geo.locations import PICTURE_SUFFIXES, Location, absolute, location_of
from pvlight.geo.raster import Raster, describe, open_raster
from pvlight.geo.windows import Window, common, shape_of, window_at, within

log = logging.getLogger(__name__)

MAX_SHEETS = 100_000
MAX_SIDE_PX = 10_000_000
_SUFFIXES = {*PICTURE_SUFFIXES, ".j2k", ".img", ".ecw", ".sid"}
_UNNOTICED_SHIFT_PX = 0.05
_WARP = "Map them separately, or bring them to one grid with gdalwarp"

Faults = dict[str, str]
"""The error message of each sheet that could not be read, by the sheet's name."""


@dataclass(frozen=True)
class Sheet:
    """A window of a file, and its place in the mosaic.

    Attributes:
        name: The name to use in messages. For a VRT, it is the source file of this window.
        part: The window in the file ``path``.
        place: The same pixels as a window in the mosaic.
        source: The file that ``name`` names.
        stamp: A hash that changes whenever the sheet's files do.
        host: The machine that took the stamp. Others may have their own copies of the files.
    """

    path: Location
    name: str
    part: Window
    place: Window
    source: Location
    stamp: str
    host: str

    def changes(self) -> Faults:
        """Return the sheet's fault if its files are no longer those that the run began with."""
        if self.host != platform.node() or _stamp(self.path, self.source) == self.stamp:
            return {}
        return {self.name: f"{self.name} was changed or removed during the run. Run the command again."}


@dataclass(frozen=True)
class Mosaic:
    """Sheets on a common grid.

    Attributes:
        first: The header of one sheet, with which all others agree.
        source_crs: The coordinate system that the user named for them.
    """

    georeference: Georeference
    sheets: list[Sheet]
    first: Raster
    unreadable: Faults
    source_crs: str | None = None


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


def assemble(
    paths: Sequence[Location], gsd: float | None, origin: Sequence[float] | None, source_crs: str | None
) -> Mosaic:
    """Place the sheets on the grid of the first one, and raise if any do not fit that grid."""
    rasters = []
    unreadable = {}
    for path in tqdm(paths, "Reading headers", unit="sheet", delay=2):
        try:
            rasters.append(describe(path))
        except UnreadableError as error:
            unreadable[str(path)] = str(error)
    if not rasters:
        raise UnreadableError(next(iter(unreadable.values())))
    if len(paths) > 1:
        for raster in rasters:
            check_rectified(raster)
        unplaced = [one for one in rasters if not one.transform]
        _refuse(
            unplaced, "have no position, which each sheet needs", "Leave them out, or give them world files"
        )
    first = next((one for one in rasters if one.crs), rasters[0])
    grid = locate(first, gsd, origin, source_crs)
    _check_alike(rasters, first, source_crs)
    corners = _corners(rasters, first, grid)
    top, left = corners.min(axis=0).tolist()
    corners -= (top, left)
    height, width = np.max(corners + np.array([one.shape for one in rasters]), axis=0).tolist()
    if max(height, width) > MAX_SIDE_PX:
        raise InputError(
            f"The imagery spans {width:,} × {height:,} pixels, over the limit of {MAX_SIDE_PX:,} a side. "
            "Check for a misplaced sheet, or map it in parts."
        )
    sheets = []
    for raster, (row, column) in zip(rasters, corners.tolist(), strict=True):
        sheets += sheets_of(raster, row, column)
    first = replace(first, synthetic=all(one.synthetic for one in rasters))
    return Mosaic(grid.cropped(window_at(top, left, (height, width))), sheets, first, unreadable, source_crs)


def paste(
    sheets: Sequence[Sheet],
    window: Window,
    read: Callable[[Sheet, Window], tuple[NDArray, NDArray[np.bool_]]],
    out: NDArray,
    faults: Faults,
) -> NDArray[np.bool_]:
    """Fill ``out`` with a ``window`` of the mosaic, and return the mask of its valid pixels.

    Later sheets cover earlier ones, except where they are nodata.

    Args:
        read: A function that reads a window of a sheet's file, and returns the values and their valid mask.
        faults: Sheets that cannot be read, or have changed, are added to this. Their pixels stay nodata.
    """
    valid = np.zeros(shape_of(window), dtype=bool)
    for sheet in sheets:
        shared = common(sheet.place, window)
        if shared is None:
            continue
        rows, columns = within(shared, sheet.place)
        top, left = sheet.part[0].start + rows.start, sheet.part[1].start + columns.start
        try:
            values, known = read(sheet, window_at(top, left, shape_of(shared)))
        except ValueError as error:  # A replaced file can fail in any way, so that is looked for first.
            changes = sheet.changes()
            if not changes and not isinstance(error, UnreadableError):
                raise
            faults |= changes or {sheet.name: str(error)}
            continue
        if changes := sheet.changes():
            faults |= changes
            continue
        here = within(shared, window)
        np.copyto(out[..., *here], values, where=known)
        valid[here] |= known
    return valid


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


def _check_alike(rasters: Sequence[Raster], first: Raster, source_crs: str | None) -> None:
    """Refuse sheets whose coordinate system or data type is not that of ``first``."""
    if first.crs:
        others = [
            one for one in rasters if one.crs and one.crs != first.crs and not _same_crs(one.crs, first.crs)
        ]
        if others:
            theirs, ours = (parse_crs(one.crs or "", "A sheet's CRS").name for one in (others[0], first))
            fault = f"are in another coordinate system (CRS) than {first.path} ({theirs}, not {ours})"
            _refuse(others, fault, _WARP)
        if not source_crs:
            unnamed = [one for one in rasters if not one.crs]
            _refuse(unnamed, "name no coordinate system (CRS)", "If all share one, give --source-crs")
    others = [one for one in rasters if one.dtype != first.dtype]
    fault = f"have another data type than {first.path} ({first.dtype})"
    _refuse(others, fault, "Convert them with gdal_translate")


def _corners(rasters: Sequence[Raster], first: Raster, grid: Georeference) -> NDArray[np.int64]:
    """Return each sheet's first row and column on ``grid``, and refuse those with other pixels."""
    if len(rasters) == 1:  # It may have no transform of its own.
        return np.zeros((1, 2), dtype=int)
    relative = np.array([~grid.transform * one.transform for one in rasters]).reshape(-1, 3, 3)[:, :2]
    sizes = np.array([one.shape[::-1] for one in rasters])
    drift_px = (np.abs(relative[..., :2] - np.eye(2)) @ sizes[..., None]).max(axis=(1, 2))
    unlike = np.flatnonzero(~(drift_px < 0.5))
    if unlike.size:
        gsd = mean_gsd(grid.pixel_size)
        own = gsd * abs(np.linalg.det(relative[unlike[0], :, :2])) ** 0.5
        fault = (
            f"have another ground resolution (GSD) or rotation than {first.path} ({own:.4g} m, against "
            f"{gsd:.4g} m)"
        )
        _refuse([rasters[i] for i in unlike.tolist()], fault, _WARP)
    corners = relative[:, ::-1, 2]
    shifts = np.abs(corners - corners.round()).max(axis=1)
    if shifts.max() > _UNNOTICED_SHIFT_PX:
        warn(
            f"{(shifts > _UNNOTICED_SHIFT_PX).sum()} of the sheets are not aligned with the pixels of "
            f"{first.path}, and are shifted onto them. The largest shift is {shifts.max():.2f} px, for "
            f"{rasters[shifts.argmax()].path}. To avoid this, align them with gdalwarp -tap."
        )
    return corners.round().astype(int)


@lru_cache
def _same_crs(one: str, other: str) -> bool:
    a, b = (parse_crs(text, "A sheet's CRS") for text in (one, other))
    if a.equals(b, ignore_axis_order=True):
        return True
    code = a.to_epsg()
    return code is not None and code == b.to_epsg()


def _refuse(rasters: Sequence[Raster], fault: str, cure: str) -> None:
    """Raise an error that names ``rasters`` and their ``fault``, unless there are none."""
    if rasters:
        names = listed([str(one.path) for one in rasters])
        raise InputError(f"{len(rasters)} of the sheets {fault}: {names}. {cure}.")


def sheets_of(raster: Raster, top: int, left: int) -> list[Sheet]:
    """Return the sheets of a raster whose first pixel lies at ``top`` and ``left`` in the mosaic."""
    path = absolute(raster.path)
    sheets = []
    for source, part in _filled_parts(raster):
        place = window_at(top + part[0].start, left + part[1].start, shape_of(part))
        file = absolute(source)
        sheets.append(Sheet(path, str(source), part, place, file, _stamp(path, file), platform.node()))
    return sheets


def _filled_parts(raster: Raster) -> list[tuple[Location, Window]]:
    """Return the windows in which ``raster`` has pixels, each with the file that they come from.

    A VRT has one window for each source. Any other raster has a single window.
    """
    whole = window_at(0, 0, raster.shape)
    filled = []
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


def _stamp(path: Location, source: Location) -> str:
    """Return a hash that changes whenever a raster's file does, or any file behind ``source``, its part."""
    found = {path: _file_state(path)}
    queue = [source]
    seen: set[Location] = set()
    while queue:
        file = queue.pop()
        if isinstance(file, Path):
            file = file.resolve()
        if file not in seen:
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
