"""The one way in which results reach the disk: whole or not at all."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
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
def atomic_outputs(folder: Path) -> Iterator[Path]:
    """Yield a staging folder whose files move into ``folder`` once all of them are written.

    If the block fails, what ``folder`` held before stays as it was.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as name:
        yield Path(name)
        staged = sorted(Path(name).iterdir())
        for path in staged:
            if (folder / path.name).is_dir():
                raise InputError(
                    f"{folder / path.name} is a folder. Move it, or choose another output folder."
                )
        for path in staged:
            path.replace(folder / path.name)


def write_json(path: Path, content: dict[str, Any], indent: int | None = 2) -> None:
    text = json.dumps({"format": FORMAT, **content}, indent=indent, allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8")
