"""Keeping the files of an earlier map that someone has edited, when a new map takes their place.

All files of a map get the same modification time. A file whose time differs from the summary's may have been
edited. This needs no record of its own, and errs on the safe side if the folder was copied without its times.
"""

import filecmp
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from pvlight.errors import InputError


def mark_unedited(files: Iterable[Path]) -> None:
    now = time.time_ns()
    for file in files:
        with suppress(PermissionError):  # Some network drives set the times themselves.
            os.utime(file, ns=(now, now))


def keep_edited(files: Iterable[Path], summary: Path, stage: Path) -> dict[str, str]:
    """Copy the edited ``files`` that ``stage`` would replace into it, and return each one's new name."""
    written, kept = summary.stat().st_mtime_ns if summary.exists() else None, {}
    for old in files:
        if not (old.is_file() and (new := stage / old.name).exists()):
            continue
        # While a GeoPackage is open, its edits may be in this log alone, and would corrupt a new file.
        if Path(f"{old}-wal").exists():
            raise InputError(
                f"{old} is open in a program such as QGIS, or was when that program crashed. Close it there, "
                "opening it first if need be, and run the command again."
            )
        if old.stat().st_mtime_ns != written and not filecmp.cmp(old, new, shallow=False):
            names = (old.with_stem(f"{old.stem}.edited-{number}") for number in count(1))
            kept[old.name] = next(path.name for path in names if not path.exists())
            shutil.copy2(old, stage / kept[old.name])
    return kept
