"""The one way in which results reach the disk: whole or not at all."""

import csv
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pvlight.errors import InputError

FORMAT = 1
"""Version of every JSON result and of pvlight's entries in a checkpoint."""


def check_writable(folder: Path) -> None:
    """Fail now, and create nothing, if ``folder`` could not take results later."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another output folder."
        ) from error


def check_spared(source: Path, outputs: Iterable[Path]) -> None:
    if any(path.exists() and source.exists() and path.samefile(source) for path in outputs):
        raise InputError(f"The results would replace the input {source}. Choose another output folder.")


@contextmanager
def atomic_outputs(folder: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a staging folder whose files move into ``folder`` once all of them are written.

    If the block fails, what ``folder`` held before stays as it was. The staging folder lies in
    ``scratch``, on the same disk, or else in ``folder``.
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


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], has_names: bool) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it.

    Args:
        has_names: start with the byte order mark, without which Excel misreads all but ASCII.
    """

    def cell(value: object) -> object:
        is_formula = isinstance(value, str) and (
            value.lstrip()[:1] in set("=+-@") or value[:1] in set("\t\r")
        )
        return f"'{value}" if is_formula else value

    with path.open("w", newline="", encoding="utf-8-sig" if has_names else "utf-8") as file:
        csv.writer(file).writerow(header)
        # In quotes, a name is not split by a spreadsheet that takes semicolons or tabs for separators too.
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(cell, row) for row in rows)
