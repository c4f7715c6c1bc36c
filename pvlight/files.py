"""Reading files, and writing them whole or not at all.

Results go to local folders. A checkpoint or a figure may also lie at an fsspec URL, as Lightning's paths may.
"""

import csv
import hashlib
import json
import os
import posixpath
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from uuid import uuid4

from pvlight.errors import InputError, without_secrets

if TYPE_CHECKING:
    from pandas import DataFrame


PathLike = str | os.PathLike[str]

# A spreadsheet runs a cell as a formula if it starts like this. Apostrophes count too, so that the one
# added on writing can be told from one that belongs to the text.
_FORMULA_START = r"'*(?:\s*[=+\-@]|[\t\r])"
_NEEDS_APOSTROPHE, _ADDED_APOSTROPHE = f"^(?={_FORMULA_START})", f"^'(?={_FORMULA_START})"


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to, whose file then replaces ``path``. Results use `folders.result_folder`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # On Windows, a file from a folder of `tempfile` would stay readable to its owner alone.
    stage = path.with_name(f".partial-{uuid4().hex[:8]}")
    stage.mkdir()
    try:
        yield stage / path.name
        (stage / path.name).replace(path)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def write_file(path: PathLike, content: bytes) -> None:
    """Write a file whole or not at all. An object store does so by itself."""
    if is_url(path):
        filesystem, name = _locate(path)
        filesystem.makedirs(posixpath.dirname(name), exist_ok=True)
        filesystem.pipe_file(name, content)
        return
    with atomic_file(Path(path)) as staged:
        staged.write_bytes(content)


def open_file(path: PathLike) -> IO[bytes]:
    """Open a checkpoint for reading, or say why that is not possible."""
    try:
        if is_url(path):
            filesystem, name = _locate(path)
            if filesystem.isfile(name):
                return filesystem.open(name, "rb")
        elif Path(path).is_file():
            return Path(path).open("rb")
    except (ImportError, ValueError) as error:  # fsspec does not know the protocol, or lacks its package.
        raise InputError(f"Cannot open {path}: {error}.") from error
    raise InputError(f"There is no checkpoint file {path}. Give the path of one, such as OUT/best.ckpt.")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write strict JSON: a NaN raises an error."""
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def write_csv(path: Path, table: "DataFrame", byte_order_mark: bool) -> None:
    """Write a table so that a spreadsheet shows its text as text.

    Text that would run as a formula gets an apostrophe before it. All text is quoted, so that a spreadsheet
    that also splits at semicolons or tabs keeps it in one cell.

    Args:
        byte_order_mark: Start with the mark without which Excel misreads everything but ASCII.
    """
    table = _with_replaced_text(table, _NEEDS_APOSTROPHE, "'")
    header = ",".join(name if name.isidentifier() else '"' + name.replace('"', '""') + '"' for name in table)
    with path.open("w", newline="", encoding="utf-8-sig" if byte_order_mark else "utf-8") as file:
        file.write(header + "\r\n")
        table.to_csv(file, header=False, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\r\n")


def read_csv(path: Path, types: Mapping[str, str]) -> "DataFrame":
    """Read a table that `write_csv` wrote, with its text as it was before."""
    import pandas  # The callback imports this module too, and needs no pandas.

    types = {re.sub(_NEEDS_APOSTROPHE, "'", name): kind for name, kind in types.items()}
    table = pandas.read_csv(path, dtype=types, keep_default_na=False, na_values=[""])
    return _with_replaced_text(table, _ADDED_APOSTROPHE, "")


def name_of(source: PathLike) -> str:
    """Return the name by which a result calls an input: its file's, without folders, passwords or tokens."""
    path, bar, layer = os.fspath(source).partition("|")
    if is_url(path) or path.startswith("/vsi"):
        path = without_secrets(path)
    elif Path(path).name in ("", ".."):
        path = str(Path(path).resolve())
    return re.split(r"[\\/]", path.rstrip("\\/"))[-1] + bar + layer


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_path(name: str, value: object, or_else: str = "") -> None:
    """Refuse a ``value`` that is no path. ``or_else`` names what the caller would also have taken."""
    if not isinstance(value, str | os.PathLike):
        kinds = f"a path or {or_else}" if or_else else "a path"
        raise InputError(f"{name} must be {kinds}, but its type is {type(value).__name__}.")


def is_url(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def is_onnx(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(".onnx")


def _with_replaced_text(table: "DataFrame", pattern: str, text: str) -> "DataFrame":
    """Replace ``pattern`` in the columns' names and in their text."""
    table = table.rename(columns=lambda name: re.sub(pattern, text, str(name)))
    for name in table.columns[table.notna().any()]:  # pandas 2 would retype a column that has only gaps.
        table[name] = table[name].replace(pattern, text, regex=True)
    return table


def _locate(url: PathLike) -> tuple[Any, str]:
    from fsspec.core import url_to_fs  # It is slow to load, and few paths are URLs.

    return url_to_fs(url)
