"""Many image files, called sheets, as one raster: listing them, and placing them on one grid.

Sheets are never warped, so they must share their coordinate system and their resolution.
"""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from pvlight.errors import InputError, UnreadableError, listed, warn
from pvlight.geo.georeference import Georeference, check_rectified, locate, parse_crs
from pvlight.geo.ground import mean_gsd
from pvlight.geo.locations import PICTURE_SUFFIXES, Location, ServiceLayer, absolute, location_of
from pvlight.geo.raster import Raster, describe
from pvlight.geo.sheets import Faults, Sheet, header_hash, stamp_of
from pvlight.geo.windows import Window, common, shape_of, window_at

log = logging.getLogger(__name__)

MAX_SHEETS = 100_000
MAX_SIDE_PX = 10_000_000
SUFFIXES = {*PICTURE_SUFFIXES, ".j2k", ".img", ".ecw", ".sid"}
_UNNOTICED_SHIFT_PX = 0.05
_WARP = "Map them separately, or bring them to one grid with gdalwarp"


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

    @property
    def is_service(self) -> bool:
        return isinstance(self.first.path, ServiceLayer)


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
            files = _sheets_in(path, result_names, {*SUFFIXES, *more_suffixes}) if path.is_dir() else [path]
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
    path, header = absolute(raster.path), header_hash(raster)
    sheets = []
    for source, part in _filled_parts(raster):
        place = window_at(top + part[0].start, left + part[1].start, shape_of(part))
        file = absolute(source)
        sheets.append(Sheet(path, str(source), part, place, file, stamp_of(path, file), header))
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
