"""The files in a map's folder: their names, and the guards against replacing an input or someone's edits."""

import filecmp
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from pvlight.errors import InputError, check_choice, warn
from pvlight.files import PathLike, check_not_overwritten, check_writable
from pvlight.inventory.array_files import ARRAY_FORMATS

SUMMARY, OVERLAY, ZONES, PROBABILITIES = "summary.json", "overlay.png", "zones.csv", "probabilities.tif"
REPORT, FRAME, BACKDROP = "report.html", "sampling.npz", "backdrop.zip"
BUILDINGS, GONE = "buildings.csv", "gone.geojson"
OPTIONAL_FILES = [REPORT, OVERLAY, ZONES, BUILDINGS, GONE, PROBABILITIES, FRAME, BACKDROP]
FILE_NAMES = [*(f"arrays.{name}" for name in ARRAY_FORMATS), SUMMARY, *OPTIONAL_FILES]
FORMATS = ("geojson",)
"""The default formats of the arrays."""


def array_file_names(formats: Sequence[str] | str) -> list[str]:
    names = [formats] if isinstance(formats, str) or not isinstance(formats, Iterable) else list(formats)
    if not names:
        raise InputError(f"--format needs at least one of {', '.join(ARRAY_FORMATS)}.")
    for name in names:
        check_choice("--format", name, ARRAY_FORMATS)
    return [f"arrays.{name}" for name in dict.fromkeys(names)]


def check_out(out: PathLike | None, inputs: Iterable[object]) -> None:
    """Refuse a folder that cannot be written, or in which the map would replace one of ``inputs``."""
    if out:
        check_writable(Path(out))
        for path in (Path(one) for one in inputs if isinstance(one, str | Path)):
            check_not_overwritten(path, (Path(out, name) for name in FILE_NAMES))


def mark_unedited(files: Iterable[Path]) -> None:
    """Give all files of a map one modification time, so that an edited one differs from the summary.

    This needs no record of its own, and errs on the safe side if the folder was copied without its times.
    """
    now = time.time_ns()
    for file in files:
        with suppress(PermissionError):  # Some network drives set the times themselves.
            os.utime(file, ns=(now, now))


def keep_edited(files: Iterable[Path], summary: Path, stage: Path) -> None:
    """Copy the edited ``files`` that ``stage`` would replace into it, under new names and with a warning."""
    written = summary.stat().st_mtime_ns if summary.exists() else None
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
            kept = next(path.name for path in names if not path.exists())
            shutil.copy2(old, stage / kept)
            warn(f"{old} may have been edited since it was written, so the old file is kept as {kept}.")
