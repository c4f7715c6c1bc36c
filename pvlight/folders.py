"""Writing a folder of results: one run at a time, whole or not at all, and never over someone's work.

The files are first written into a hidden subfolder. Renaming that commits them. Then the earlier result's
files are all taken away, and only then are the new ones moved in, so the two never lie side by side. If the
process is killed among these moves, the next reader or writer of the folder finishes them. A result's JSON
file is the first to go and the last to come, so other programs can tell from it that the result is whole.

The hidden subfolder also records the hash of each file that was written. Only a file that still has its
hash is ever deleted. Any other was made or edited by someone else, and is kept under another name.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from pvlight.errors import InputError, listed, warn
from pvlight.files import PathLike, check_path, file_sha256, write_json

HIDDEN = ".pvlight"
_LOCK, _HASHES, _PLAN = "lock", "hashes.json", "plan.json"
_STAGED, _COMMITTED = "staged", "committed"
_NEW, _OLD = "new", "old"
# Another run's moves take far less than this. Its writing may take longer, and then this run is refused.
_WAIT_S = 3


@dataclass(frozen=True)
class _Plan:
    """A committed result, with the ``hashes`` of its files by name. See `result_folder` for the rest."""

    kind: str
    hashes: dict[str, str]
    stale: list[str]
    keep: bool


@contextmanager
def result_folder(
    folder: PathLike,
    kind: str,
    *,
    stale: Iterable[str] = (),
    keep: bool = False,
    inputs: Iterable[object] = (),
) -> Iterator[Path]:
    """Yield an empty folder, whose files move into ``folder`` if the block succeeds.

    Args:
        folder: It is made if needed, and locked until the block ends.
        kind: What the result is, such as ``"map"``. It replaces only the files of a result of its own kind.
        stale: The names that an earlier result of this kind may have. One that this result lacks would
            contradict it, so ``zones.csv`` becomes ``zones.1.csv``.
        keep: Keep all files of the earlier result in that way, because they cannot be made again.
        inputs: As for `check_out`.
    """
    folder = Path(folder)
    check_out(folder)
    staged = folder / HIDDEN / _STAGED
    with _locked(folder):
        _finish_moves(folder)
        shutil.rmtree(staged, ignore_errors=True)  # A run was killed before its commit.
        (staged / _NEW).mkdir(parents=True)
        try:
            yield staged / _NEW
            hashes = {name: file_sha256(staged / _NEW / name) for name in _names_in(staged / _NEW)}
            plan = _Plan(kind, hashes, [name for name in stale if name not in hashes], keep)
            check_out(folder, [*hashes, *plan.stale], inputs)
            write_json(staged / _PLAN, asdict(plan))
            committed = staged.rename(staged.with_name(_COMMITTED))
            try:
                _finish_moves(folder)
            except (InputError, OSError):  # The moves are undone, so the commit is withdrawn too.
                committed.rename(staged)
                raise
        finally:
            shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def reading(folder: PathLike) -> Iterator[None]:
    """Make sure that the block reads one whole result. It writes only to finish a killed run's moves."""
    folder = Path(folder)
    committed = folder / HIDDEN / _COMMITTED
    if committed.exists():
        with _locked(folder):
            _finish_moves(folder)
    before = _recorded_hashes(folder)
    yield
    now = _recorded_hashes(folder)
    if committed.exists() or any(now.get(kind) != hashes for kind, hashes in before.items()):
        raise InputError(f"Another run wrote to {folder} while it was read. Run the command again.")


def check_out(folder: PathLike, names: Iterable[str] = (), inputs: Iterable[object] = ()) -> None:
    """Fail now, and create nothing, if ``folder`` could not take files of these ``names`` later.

    None may be one of the ``inputs``. Those are as the user gave them, and what is no path is passed over.
    """
    check_path("The output folder", folder)
    folder = Path(folder)
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give a folder for the results.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another output folder."
        ) from error
    targets = [folder / name for name in names if (folder / name).exists()]
    for target in targets:
        if target.is_dir():
            raise InputError(f"{target} is a folder. Move it, or choose another output folder.")
    identities = {_identity(target) for target in targets}
    for source in _local_files(inputs):
        if _identity(source) in identities:
            raise InputError(f"The results would replace the input {source}. Choose another output folder.")


def edited_files(folder: Path, kind: str, names: Iterable[str]) -> list[str]:
    """Return the ``names`` of files that are not known to be as a result of this ``kind`` wrote them."""
    recorded = _recorded_hashes(folder).get(kind, {})
    return [name for name in names if file_sha256(folder / name) != recorded.get(name)]


def _local_files(inputs: Iterable[object]) -> Iterator[Path]:
    for source in inputs:
        if isinstance(source, list | tuple):
            yield from _local_files(source)
        elif isinstance(source, str | os.PathLike):
            text = os.fspath(source)
            names = {text, text.partition("|")[0]}  # A layer's name may follow the file's.
            yield from map(Path, filter(os.path.isfile, names))


def _identity(path: Path) -> tuple[int, int]:
    """Return what all names of one file have in common, links and other spellings included."""
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold other processes off. If no result comes of it, the folders made for the lock are removed."""
    hidden = folder / HIDDEN
    made = [path for path in hidden.absolute().parents if not path.exists()]
    hidden.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(hidden / _LOCK).acquire(timeout=_WAIT_S)
    except Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        with lock:
            yield
    finally:
        if not (hidden / _HASHES).exists() and not (hidden / _COMMITTED).exists():
            with suppress(OSError):
                (hidden / _LOCK).unlink(missing_ok=True)
                for path in (hidden, *made):
                    path.rmdir()


def _finish_moves(folder: Path) -> None:
    """Move a committed result into ``folder``, also after an earlier attempt. A failure is undone."""
    committed = folder / HIDDEN / _COMMITTED
    if not committed.exists():
        return
    plan = _Plan(**json.loads((committed / _PLAN).read_bytes()))
    recorded = _recorded_hashes(folder)
    waiting = sorted(_names_in(committed / _NEW), key=lambda name: name.endswith(".json"))
    moves, kept = [], []
    for name in (*reversed(waiting), *plan.stale):
        old = folder / name
        if not old.parent.resolve().is_relative_to(folder.resolve()):  # The plan may come from elsewhere.
            raise InputError(f"{old} lies outside {folder}. Choose another output folder.")
        if old.is_file():
            _check_closed(old)
            place = _place_to_keep(old, name, plan, recorded.get(plan.kind, {}))
            moves.append((old, place or committed / _OLD / name))
            if place:
                kept.append(f"{name} as {place.name}")
    _move_all([*moves, *((committed / _NEW / name, folder / name) for name in waiting)])

    own = recorded.get(plan.kind, {}) | plan.hashes
    write_json(committed / _HASHES, recorded | {plan.kind: own})
    (committed / _HASHES).replace(folder / HIDDEN / _HASHES)
    shutil.rmtree(committed.rename(committed.with_name(_STAGED)), ignore_errors=True)
    if kept:
        warn(f"Files that were edited, or are not part of the new {plan.kind}, are kept: {listed(kept)}.")


def _place_to_keep(old: Path, name: str, plan: _Plan, recorded: dict[str, str]) -> Path | None:
    """Return a free name for a file that is in the way, or None if nothing is lost with it."""
    digest = file_sha256(old)
    is_earlier_result = plan.keep or name in plan.stale
    if digest == plan.hashes.get(name) or (digest == recorded.get(name) and not is_earlier_result):
        return None
    label = "" if is_earlier_result else "edited-"
    places = (old.with_stem(f"{old.stem}.{label}{number}") for number in count(1))
    return next(place for place in places if not os.path.lexists(place))


def _check_closed(path: Path) -> None:
    """While a GeoPackage is open, its edits may be in its log alone, which would also corrupt a new file."""
    if Path(f"{path}-wal").exists():
        raise InputError(
            f"{path} is open in a program such as QGIS, or was when that program crashed. Close it there, "
            "opening it first if need be, and run the command again."
        )


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    with ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                source.replace(target)
            except PermissionError as error:
                raise InputError(
                    f"{source.name} cannot be replaced ({error.strerror}), so no file was changed. Close it "
                    "in programs such as QGIS or Excel, and run the command again."
                ) from error
            undo.callback(os.replace, target, source)
        undo.pop_all()


def _names_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _recorded_hashes(folder: Path) -> dict[str, dict[str, str]]:
    """Return the hashes of the written files, by kind and name. Without them, every file is kept."""
    try:
        return json.loads((folder / HIDDEN / _HASHES).read_bytes())
    except (OSError, ValueError):
        return {}
