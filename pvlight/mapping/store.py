"""Saving finished blocks on disk, so that they take no memory and a stopped run can go on."""

import json
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Polygon

from pvlight.errors import InputError
from pvlight.inventory.frame import PLOT_SUMS
from pvlight.mapping.blocks import Block
from pvlight.mapping.sources import Notes
from pvlight.mapping.worker import BlockResult, Seen
from pvlight.outlines.tracing import Trace

_FOLDER = ".pvlight-work"
# Raise the number whenever a block's result changes in form or value.
_FILE = "blocks-7.sqlite"
_PARTIAL = "-partial"
_SUMS = ("probability_sum", "pixels", "logit_sum", "peak_logit")
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS blocks (
    key TEXT PRIMARY KEY, stamp TEXT, notes TEXT, picture BLOB, plots BLOB, valid BLOB, shown BLOB
);
CREATE TABLE IF NOT EXISTS traces (
    block TEXT, outline BLOB, contour BLOB, total REAL, pixels INTEGER, logits REAL, peak REAL
);
CREATE INDEX IF NOT EXISTS by_block ON traces (block);
COMMIT;
"""


class Store:
    """The saved blocks. Each is keyed by its place and the settings, and notes the checksum of its pixels.

    It holds no name of an input, because a URL may hold a secret.
    """

    def __init__(
        self, database: sqlite3.Connection, folder: Path, blocks: Sequence[Block], settings: str
    ) -> None:
        self._database, self.folder, self.blocks = database, folder, blocks
        self._keys = {block.index: block.key(settings) for block in blocks}
        self._stamps = {block.index: block.stamp() for block in blocks}

    def __len__(self) -> int:
        """Count the saved blocks, including those of other inputs and settings."""
        return self._database.execute("SELECT count(*) FROM blocks").fetchone()[0]

    def save(self, result: BlockResult) -> None:
        if result.notes.faults:  # It serves this run alone, and must not replace a whole block.
            self._keys[result.index] += _PARTIAL
        key = self._keys[result.index]
        if result.probabilities:
            (self.folder / f"{key}.tif").write_bytes(result.probabilities)
        rows = (
            (key, shapely.to_wkb(outline), one.contour.wkb, *(getattr(one, name) for name in _SUMS))
            for one, outline in result.traces
        )
        with self._database as database:
            database.execute("DELETE FROM traces WHERE block = ?", [key])
            database.executemany("INSERT INTO traces VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            notes = json.dumps(asdict(replace(result.notes, faults={})))
            parts = result.picture, result.plot_sums.tobytes(), *shapely.to_wkb(result.seen)
            database.execute(
                "REPLACE INTO blocks VALUES (?, ?, ?, ?, ?, ?, ?)",
                (key, self._stamps[result.index], notes, *parts),
            )

    def whole_blocks(self) -> int:
        """Count the saved blocks whose sheets were all read, of whichever input and settings."""
        query = "SELECT count(*) FROM blocks WHERE key NOT LIKE ?"
        return self._database.execute(query, [f"%{_PARTIAL}"]).fetchone()[0]

    def has_same_stamp(self, block: Block) -> bool:
        """Return whether the block was saved from files that have not been touched since."""
        stamp = self._stamps[block.index]
        return stamp is not None and stamp == self._saved("stamp", block)

    def seen(self, block: Block) -> Seen:
        return Seen(*(shapely.from_wkb(self._saved(column, block)) for column in Seen._fields))

    def notes(self, block: Block) -> Notes | None:
        """Return the notes of a block, or None if it is not saved."""
        saved = self._saved("notes", block)
        return Notes(**json.loads(saved)) if saved else None

    def picture(self, block: Block) -> bytes:
        return self._saved("picture", block)

    def plot_sums(self, block: Block) -> NDArray[Any]:
        return np.frombuffer(self._saved("plots", block), PLOT_SUMS)

    def probabilities(self, block: Block) -> Path:
        return self.folder / f"{self._keys[block.index]}.tif"

    def outlines(self) -> Iterator[tuple[int, Polygon | None, list[float]]]:
        """Yield each trace's number, its outline unless it is cut, and its strength."""
        query = (
            "SELECT rowid, outline, total / max(pixels, 1), logits / max(pixels, 1), peak FROM traces "
            "WHERE block = ? ORDER BY rowid"
        )
        for key in self._keys.values():
            for number, outline, *values in self._database.execute(query, [key]):
                yield number, shapely.from_wkb(outline), values

    def trace(self, number: int) -> Trace:
        query = "SELECT contour, total, pixels, logits, peak, outline IS NULL FROM traces WHERE rowid = ?"
        contour, *rest = self._database.execute(query, [number]).fetchone()
        return Trace(shapely.from_wkb(contour), *rest)

    def discard(self) -> None:
        """Forget all blocks. The folder goes when the store closes."""
        self._database.close()
        (self.folder / _FILE).unlink()

    def _saved(self, column: str, block: Block) -> Any:
        query = f"SELECT {column} FROM blocks WHERE key = ?"
        row = self._database.execute(query, [self._keys[block.index]]).fetchone()
        return row[0] if row else None


@contextmanager
def open_store(out: Path, blocks: Sequence[Block], settings: str) -> Iterator[Store]:
    """Open and lock the store in ``out``. If it ends up without work, the folders made for it are removed."""
    folder = out.absolute() / _FOLDER
    new = [path for path in folder.parents if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(folder / _FILE, timeout=1)) as database:
            database.executescript(_SCHEMA)
            store = Store(database, folder, blocks, settings)
            try:
                yield store
            except InputError:
                if (folder / _FILE).exists() and not store.whole_blocks():  # It may be discarded already.
                    store.discard()
                raise
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise InputError(
                f"Another run is writing to {out}. Wait for it, or choose another folder."
            ) from error
        raise OSError(f"Cannot save the work in {folder}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise InputError(f"The saved work in {folder} is damaged ({error}). Delete that folder.") from error
    finally:
        if not (folder / _FILE).exists():
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                for path in new:
                    path.rmdir()
