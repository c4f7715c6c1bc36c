"""Changing single features of a GeoPackage in place, in one SQLite transaction.

Writing the file anew would take longer, lose what else a user has put into it, and pull it from under a GIS
that has it open. A transaction is whole or absent after a kill, and SQLite keeps several writers apart.

While QGIS has a file open, it saves to a write-ahead log beside it, and the file's header says so. It ends
the log when it closes the file, but not if it crashes. The next reader then moves the log into the file.
"""

import sqlite3
import struct
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import CRS
from shapely import Geometry

from pvlight.errors import InputError

# A geometry is WKB behind a header: "GP", a version, flags, the system's number and an optional envelope.
_HEADER = struct.Struct("<2sBBi")
_LITTLE_ENDIAN = 1
_ENVELOPE_BYTES = (0, 32, 48, 48, 64)
# SQLite's header has this at bytes 18 and 19 while a file's changes go to its log.
_LOGGED = b"\x02\x02"


def lacks_its_log(path: Path) -> bool:
    """Return whether the file's changes go to a log, and that is not there.

    A copy of an open file is like that. So is, byte for byte, a whole file whose program did not end the log.
    """
    with path.open("rb") as file:
        header = file.read(20)
    return header.startswith(b"SQLite") and header[18:] == _LOGGED and not _log_of(path).exists()


@contextmanager
def recovered(path: Path) -> Iterator[None]:
    """Use a file that a crashed program may have left, and do not leave it as one that `lacks_its_log`."""
    has_log = _log_of(path).exists()
    if Path(f"{path}-journal").exists():
        _run(path, "SELECT count(*) FROM sqlite_master")  # This rolls back. GDAL has no right to.
    try:
        yield
    finally:
        if has_log:
            _run(path, "PRAGMA busy_timeout = 0; PRAGMA journal_mode = DELETE")


def _run(path: Path, script: str) -> None:
    """Run SQL, unless the file is gone, damaged or open elsewhere. Its readers name the first two."""
    if path.is_file():
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as database:
            database.executescript(script)


def _log_of(path: Path) -> Path:
    return Path(f"{path.resolve()}-wal")


@contextmanager
def transaction(path: Path, *, write: bool) -> Iterator[sqlite3.Connection]:
    """Yield a connection whose changes are saved together, if the block succeeds."""
    if not path.is_file():
        raise InputError(f"{path} is gone. Put it back.")
    try:
        with recovered(path), closing(sqlite3.connect(path, isolation_level=None)) as database:
            # The triggers that keep a layer's spatial index up to date call these.
            database.create_function("ST_IsEmpty", 1, lambda blob: _decoded(blob).is_empty)
            for side, name in enumerate(("ST_MinX", "ST_MinY", "ST_MaxX", "ST_MaxY")):
                database.create_function(name, 1, partial(_bound, side))
            database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield database
            database.execute("COMMIT")
    except sqlite3.Error as error:
        raise InputError(
            f"{path} cannot be used: {error}. Finish saving it in other programs, and check that it may be "
            "written and that the disk has room."
        ) from error


class Layer:
    """A layer of polygons in an open GeoPackage. Names of layers and fields are matched in any letter case.

    Attributes:
        crs: The layer's coordinate system, or ``default_crs`` if it names none.
    """

    def __init__(self, database: sqlite3.Connection, name: str, default_crs: CRS | None = None) -> None:
        self._database, self._name = database, name
        row = database.execute(
            "SELECT column_name, geometry_type_name, srs_id, organization, organization_coordsys_id, "
            "definition FROM gpkg_geometry_columns JOIN gpkg_spatial_ref_sys USING (srs_id) "
            "WHERE table_name = ? COLLATE NOCASE",
            [name],
        ).fetchone()
        if row is None:
            raise InputError(f"The GeoPackage has no layer {name}. Keep the layers' names.")
        self._geometry, self._type, self._srs_id, authority, code, definition = row
        if authority.upper() == "EPSG":
            self.crs = CRS.from_epsg(code)
        elif definition != "undefined":
            self.crs = CRS(definition)
        elif default_crs:
            self.crs = default_crs
        else:
            raise InputError(
                f"The GeoPackage's layer {name} names no coordinate system. Give it its own again."
            )

    def shapes(self, **fields: Any) -> tuple[NDArray[np.int64], NDArray[np.object_]]:
        """Return the row numbers and the shapes of the features that have these values."""
        conditions = [f"{_quoted(self._geometry)} NOT NULL", *(f"{_quoted(name)} = ?" for name in fields)]
        rows = self._database.execute(
            f"SELECT rowid, {_quoted(self._geometry)} FROM {_quoted(self._name)} "
            f"WHERE {' AND '.join(conditions)} ORDER BY rowid",
            list(fields.values()),
        ).fetchall()
        shapes = shapely.from_wkb(np.array([_wkb(blob) for _, blob in rows], object), on_invalid="fix")
        return np.array([number for number, _ in rows], np.int64), shapely.force_2d(shapes)

    def fields(self, row: int) -> dict[str, Any]:
        """Return a feature's values, without its shape and its row number."""
        query = "SELECT name FROM pragma_table_info(?) WHERE NOT pk AND name != ? COLLATE NOCASE"
        names = [name for (name,) in self._database.execute(query, [self._name, self._geometry])]
        query = (
            f"SELECT {', '.join([*map(_quoted, names), 'rowid'])} FROM {_quoted(self._name)} WHERE rowid = ?"
        )
        return dict(zip(names, self._database.execute(query, [row]).fetchone(), strict=False))

    def add(self, polygon: Geometry, fields: Mapping[str, Any]) -> None:
        """Add a feature. Fields that the layer lacks are left out."""
        values = {name: value for name, value in fields.items() if self._has_field(name)}
        values[self._geometry] = self._encoded(polygon)
        names, marks = ", ".join(map(_quoted, values)), ", ".join("?" * len(values))
        self._change(f"INSERT INTO {_quoted(self._name)} ({names}) VALUES ({marks})", *values.values())

    def add_boolean_field(self, name: str) -> None:
        """Add a field, unless the layer has it."""
        if not self._has_field(name):
            self._change(f"ALTER TABLE {_quoted(self._name)} ADD COLUMN {_quoted(name)} BOOLEAN DEFAULT 0")

    def reshape(self, row: int, polygon: Geometry) -> None:
        self.update(row, {self._geometry: self._encoded(polygon)})

    def update(self, row: int, values: Mapping[str, Any]) -> None:
        settings = ", ".join(f"{_quoted(name)} = ?" for name in values)
        self._change(f"UPDATE {_quoted(self._name)} SET {settings} WHERE rowid = ?", *values.values(), row)

    def delete(self, row: int) -> None:
        self._change(f"DELETE FROM {_quoted(self._name)} WHERE rowid = ?", row)

    def _has_field(self, name: str) -> bool:
        query = "SELECT 1 FROM pragma_table_info(?) WHERE name = ? COLLATE NOCASE"
        return bool(self._database.execute(query, [self._name, name]).fetchall())

    def _change(self, statement: str, *values: Any) -> None:
        self._database.execute(statement, values)
        # Without a stored extent, GDAL takes the layer's own.
        self._database.execute(
            "UPDATE gpkg_contents SET last_change = strftime('%Y-%m-%dT%H:%M:%fZ'), min_x = NULL, "
            "min_y = NULL, max_x = NULL, max_y = NULL WHERE table_name = ? COLLATE NOCASE",
            [self._name],
        )

    def _encoded(self, polygon: Geometry) -> bytes:
        shape = shapely.MultiPolygon([polygon]) if self._type.upper().startswith("MULTI") else polygon
        return _HEADER.pack(b"GP", 0, _LITTLE_ENDIAN, self._srs_id) + shape.wkb


def _wkb(blob: bytes) -> bytes:
    envelope = blob[3] >> 1 & 0b111
    return blob[_HEADER.size + _ENVELOPE_BYTES[envelope] :]


def _decoded(blob: bytes | None) -> Geometry:
    return shapely.from_wkb(_wkb(blob)) if blob else shapely.Polygon()


def _bound(side: int, blob: bytes | None) -> float:
    return _decoded(blob).bounds[side]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
