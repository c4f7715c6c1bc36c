"""Writing results to disk whole or not at all."""

import csv
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pvlight.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

PathLike = str | os.PathLike[str]

# A spreadsheet runs a cell as a formula if it starts like this. Apostrophes count too, so that the one
# added on writing can be told from one that belongs to the text.
_FORMULA_START = r"'*(?:\s*[=+\-@]|[\t\r])"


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
    if any(path.exists() and source.exists() and path.samefile(source) for path in outputs):
        raise InputError(f"The results would replace the input {source}. Choose another output folder.")


@contextmanager
def atomic_outputs(folder: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a staging folder whose files move into ``folder`` once all of them are written.

    If the block fails, ``folder`` stays as it was. The staging folder is made in ``scratch``, which must
    be on the same disk, or else in ``folder`` itself.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch or folder, prefix=".partial-") as name:
        yield Path(name)
        staged = sorted(Path(name).iterdir())
        for path in staged:
            if (folder / path.name).is_dir():
                raise InputError(
                    f"{folder / path.name} is a folder. Move it, or choose another output folder."
                )
        for path in staged:
            path.replace(folder / path.name)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def write_csv(path: Path, table: "DataFrame", byte_order_mark: bool) -> None:
    """Write a table so that a spreadsheet shows its text as text.

    Text that would run as a formula gets an apostrophe before it. All text is quoted, so that a spreadsheet
    that also splits at semicolons or tabs keeps it in one cell.

    Args:
        byte_order_mark: Start with the mark without which Excel misreads everything but ASCII.
    """
    table = table.replace(f"^(?={_FORMULA_START})", "'", regex=True)
    with path.open("w", newline="", encoding="utf-8-sig" if byte_order_mark else "utf-8") as file:
        table.head(0).to_csv(file, index=False, lineterminator="\r\n")
        table.to_csv(file, header=False, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\r\n")


def read_csv(path: Path, types: Mapping[str, str]) -> "DataFrame":
    """Read a table that :func:`write_csv` wrote, with its text as it was before."""
    import pandas  # The callback imports this module too, and needs no pandas.

    table = pandas.read_csv(
        path,
        dtype=dict(types),
        keep_default_na=False,
        na_values=[""],
        float_precision="round_trip",
    )
    return table.replace(f"^'(?={_FORMULA_START})", "", regex=True)
