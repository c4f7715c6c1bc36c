"""A sheet of a mosaic: reading it beside others, and telling whether its file is still the same.

A sheet that cannot be read counts as nodata, and is named among the faults.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pvlight.errors import InputError, UnreadableError
from pvlight.geo.locations import PAUSES_S, Location, ServiceLayer, is_remote, location_of, open_url
from pvlight.geo.raster import Raster, describe, forget_cached, open_raster
from pvlight.geo.windows import Window, common, shape_of, window_at, within

T = TypeVar("T")
Faults = dict[str, str]
"""The error message of each sheet that could not be read, by the sheet's name."""

# Once all tries have failed, the server is taken to be down for this long, or until it answers.
_OUTAGE_S = 60
# Public map services ask their users to open no more connections than about this.
_CONNECTIONS = 4

_down_until: dict[Location, float] = {}


@dataclass(frozen=True)
class Sheet:
    """A window of a file, and its place in the mosaic. A URL in it may hold secrets, so none is printed.

    Attributes:
        name: The name to use in messages. For a VRT, it is the source file of this window.
        part: The window in the file ``path``.
        place: The same pixels as a window in the mosaic.
        source: The file that ``name`` names.
        stamp: A hash that changes whenever the sheet's files do, or None if their server does not tell.
            It also changes with a file's rights and times, so only the pixels can show a real change.
        header: A hash of the file's shape, position and type.
    """

    path: Location = field(repr=False)
    name: str = field(repr=False)
    part: Window
    place: Window
    source: Location = field(repr=False)
    stamp: str | None
    header: str

    def has_another_stamp(self) -> bool:
        if self.stamp is None:
            return False
        now = stamp_of(self.path, self.source)
        is_server_down = now is None and is_remote(self.source)
        return now != self.stamp and not is_server_down

    def has_another_header(self) -> bool:
        try:
            return header_hash(describe(self.path)) != self.header
        except InputError:
            return True

    def as_changed(self) -> Faults:
        return {self.name: f"{self.name} was changed or removed during the run. Run the command again."}


class SheetPixels(NamedTuple):
    """What a window of one sheet holds. ``blank`` pixels are valid, but may be only a filling."""

    values: NDArray
    valid: NDArray[np.bool_]
    blank: NDArray[np.bool_]


Reader = Callable[[Sheet, Window], SheetPixels]
"""A function that reads a window of a sheet's file."""


def paste(
    sheets: Sequence[Sheet], window: Window, read: Reader, out: NDArray, faults: Faults
) -> NDArray[np.bool_]:
    """Fill ``out`` with a ``window`` of the mosaic, and return the mask of its valid pixels.

    Later sheets cover earlier ones, except where they are nodata or blank.

    Args:
        faults: Sheets that cannot be read are added to this. Their pixels stay nodata.
    """
    valid = np.zeros(shape_of(window), dtype=bool)
    parts = [(sheet, shared) for sheet in sheets if (shared := common(sheet.place, window))]
    for (_, shared), reading in zip(parts, _readings(parts, read), strict=True):
        if isinstance(reading, dict):
            faults |= reading
            continue
        here = within(shared, window)
        np.copyto(out[..., *here], reading.values, where=reading.valid & ~(reading.blank & valid[here]))
        valid[here] |= reading.valid
    return valid


def read_patiently(read: Callable[[Sheet, Window], T], sheet: Sheet, window: Window) -> T:
    """Read a window of a sheet. A server is asked again after each pause, unless that was just in vain."""
    if not is_remote(sheet.source):
        return read(sheet, window)
    pauses = [] if time.monotonic() < _down_until.get(sheet.path, 0) else list(PAUSES_S)
    while True:
        try:
            reading = read(sheet, window)
        except UnreadableError:
            forget_cached(sheet.source)
            if not pauses:
                _down_until[sheet.path] = time.monotonic() + _OUTAGE_S
                raise
            time.sleep(pauses.pop(0))
        else:
            _down_until.pop(sheet.path, None)
            return reading


def header_hash(raster: Raster) -> str:
    header = raster.shape, raster.transform, raster.crs, raster.dtype, raster.nodata, raster.sources
    return hashlib.sha256(repr(header).encode()).hexdigest()


def stamp_of(path: Location, source: Location) -> str | None:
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
    return hashlib.sha256(repr(found).encode()).hexdigest() if all(found.values()) else None


def _readings(parts: Sequence[tuple[Sheet, Window]], read: Reader) -> Iterator[SheetPixels | Faults]:
    """Read each sheet's window of the mosaic. A map service is asked for several at a time."""
    read_part = partial(_reading_or_fault, read)
    if parts and isinstance(parts[0][0].path, ServiceLayer):
        with ThreadPoolExecutor(_CONNECTIONS) as connections:
            yield from connections.map(read_part, parts)
    else:
        yield from map(read_part, parts)


def _reading_or_fault(read: Reader, part: tuple[Sheet, Window]) -> SheetPixels | Faults:
    sheet, shared = part
    rows, columns = within(shared, sheet.place)
    in_file = window_at(
        sheet.part[0].start + rows.start, sheet.part[1].start + columns.start, shape_of(shared)
    )
    try:
        reading = read_patiently(read, sheet, in_file)
    except UnreadableError as error:
        return {sheet.name: str(error)}
    except ValueError:  # A replaced file can fail in any way.
        if sheet.has_another_stamp() and sheet.has_another_header():
            return sheet.as_changed()
        raise
    return reading if reading.valid.shape == shape_of(shared) else sheet.as_changed()


def _file_state(location: Location) -> list[object]:
    """Return the sizes and times of a file and of its sidecars, or its ETag. It is empty if unknown."""
    if isinstance(location, Path):
        files = [location, *(Path(f"{location}{suffix}") for suffix in (".msk", ".aux.xml"))]
    elif is_remote(location):
        return _url_state(location.removeprefix("/vsicurl/"))
    else:  # The file lies in an archive on disk.
        files = list(Path(re.sub(r"^(/vsi\w+/)+|[{}]", "", location)).absolute().parents)
    stats = [file.stat() for file in files if file.is_file()]
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _url_state(url: str) -> list[object]:
    # Many servers refuse HEAD, as do all signed URLs, so this asks for the first byte.
    try:
        with open_url(url, {"Range": "bytes=0-0"}) as reply:
            return [tag] if (tag := reply.headers["ETag"]) else []
    except (OSError, ValueError, HTTPException):  # GDAL may still read it, as from S3 or from an archive.
        return []
