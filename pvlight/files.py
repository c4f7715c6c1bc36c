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
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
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
def atomic_outputs(folder: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a staging folder whose files move into ``folder`` once all of them are written.

    If the block fails, ``folder`` stays as it was. The staging folder is made in ``scratch``, which must
    be on the same disk, or else in ``folder`` itself.
    """
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give a folder for the results.")
    folder.mkdir(parents=True, exist_ok=True)
    # On Windows, files from a folder of `tempfile` would stay readable to their owner alone.
    partial = (scratch or folder) / f".partial-{uuid4().hex[:8]}"
    stage = partial / "new"
    stage.mkdir(parents=True)
    try:
        yield stage
        _move_all(sorted(stage.iterdir()), folder, backups=partial)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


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
    table = table.replace(_NEEDS_APOSTROPHE, "'", regex=True)
    names = [re.sub(_NEEDS_APOSTROPHE, "'", str(name)) for name in table.columns]
    header = ",".join(name if name.isidentifier() else '"' + name.replace('"', '""') + '"' for name in names)
    with path.open("w", newline="", encoding="utf-8-sig" if byte_order_mark else "utf-8") as file:
        file.write(header + "\r\n")
        table.to_csv(file, header=False, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\r\n")


def read_csv(path: Path, types: Mapping[str, str]) -> "DataFrame":
    """Read a table that `write_csv` wrote, with its text as it was before."""
    import pandas  # The callback imports this module too, and needs no pandas.

    types = {re.sub(_NEEDS_APOSTROPHE, "'", name): kind for name, kind in types.items()}
    table = pandas.read_csv(path, dtype=types, keep_default_na=False, na_values=[""])
    table = table.rename(columns=lambda name: re.sub(_ADDED_APOSTROPHE, "", name))
    return table.replace(_ADDED_APOSTROPHE, "", regex=True)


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


def check_writable(folder: Path) -> None:
    """Fail now, and create nothing, if ``folder`` could not take results later."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another output folder."
        ) from error


def check_not_overwritten(source: Path, outputs: Iterable[Path]) -> None:
    """Refuse ``outputs`` of which one is the input ``source``, under whichever name."""
    if any(path.exists() and source.exists() and path.samefile(source) for path in outputs):
        raise InputError(f"The results would replace the input {source}. Choose another output folder.")


def is_url(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def is_onnx(path: PathLike) -> bool:
    return os.fspath(path).lower().endswith(".onnx")


def _move_all(staged: list[Path], folder: Path, backups: Path) -> None:
    """Move the ``staged`` files into ``folder``, and undo all moves if one fails."""
    with ExitStack() as undo:
        for path in staged:
            target = folder / path.name
            backup = backups / f"old-{path.name}"
            if target.is_dir():
                raise InputError(f"{target} is a folder. Move it, or choose another output folder.")
            is_kept = target.exists() and path != staged[-1]  # After the last move, nothing can fail.
            if is_kept:
                try:
                    backup.hardlink_to(target)
                except OSError:  # Not every file system has hard links.
                    shutil.copy2(target, backup)
            try:
                path.replace(target)
            except PermissionError as error:
                raise InputError(
                    f"{target} cannot be replaced ({error.strerror}), so no file was changed. Close it in "
                    "programs such as QGIS or Excel, and run the command again."
                ) from error
            if is_kept:
                undo.callback(os.replace, backup, target)
            else:
                undo.callback(os.replace, target, path)
        undo.pop_all()


def _locate(url: PathLike) -> tuple[Any, str]:
    from fsspec.core import url_to_fs  # It is slow to load, and few paths are URLs.

    return url_to_fs(url)
