"""The output folder of a training run, which one run at a time may use."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pvlight.errors import InputError
from pvlight.files import check_writable

BEST, LAST = "best.ckpt", "last.ckpt"
_LOCK = ".training.lock"


def starting_point(out: Path, resume: bool) -> Path | None:
    """Return the checkpoint to resume from, or None for a new run. Raise if ``out`` does not suit either."""
    check_writable(out)
    # A run that was killed at the end of its first epoch has written only the best checkpoint.
    saved = next((out / name for name in (LAST, BEST) if (out / name).is_file()), None)
    if resume and not saved:
        raise InputError(f"There is no {out / LAST} to resume from. Leave out --resume.")
    if saved and not resume:
        raise InputError(
            f"{out} already holds a trained model. Choose another folder, or go on with --resume."
        )
    return saved


@contextmanager
def claimed(out: Path) -> Iterator[None]:
    """Keep other trainings out of the folder, and clear what a killed one left half-written.

    The operating system holds the lock, so it ends with the process however that ends.
    """
    out.mkdir(parents=True, exist_ok=True)
    lock = FileLock(out / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(
            f"Another training is running in {out}. Choose another folder, or wait for it to end."
        ) from error
    try:
        for staging in [*out.glob(".partial-*"), *out.glob("csv/*/.partial-*")]:
            shutil.rmtree(staging, ignore_errors=True)
        yield
    finally:
        lock.release()
        with suppress(OSError):
            (out / _LOCK).unlink()
