"""The errors and warnings that users are shown. Each message names the cause and the cure.

A warning takes one way. Any code calls `warn`, which issues it for the terminal. The public function that is
running, marked by `library_call`, copies `issued_warnings` into its summary, and reports show the summary's.

No message shows a URL's password or token, and the copy of a warning in a result also has no folders.
"""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

# A URL, also one that GDAL's /vsicurl?url=… has percent-encoded. Punctuation at its end is the sentence's.
_URL = re.compile(
    r"(?:/vsi\w+[/?]+(?:\S*?url=)?)*(?P<scheme>[a-z][a-z0-9+]*)(?:://|%3A%2F%2F)(?P<rest>\S*[^\s.,:;'\"`)])",
    re.I,
)
_WORD_START = r"(?<![^\s'\"`(=,\[{])"


class PvlightError(Exception):
    """The base class of every error that a user can mend. The command line prints it as one line.

    Examples:
        >>> issubclass(InputError, PvlightError)
        True
    """

    def __init__(self, message: object = "") -> None:
        super().__init__(shown_text(str(message)))


class InputError(PvlightError, ValueError):
    """A file, an argument or a setting cannot be used as it was given.

    Examples:
        >>> import pvlight
        >>> pvlight.read_map("nowhere")
        Traceback (most recent call last):
        pvlight.errors.InputError: There is no map in nowhere...
    """


class UnreadableError(InputError):
    """A raster file is missing or damaged."""


class IncompleteError(PvlightError):
    """Part of the imagery could not be read. With `out`, the same call maps what is missing.

    Attributes:
        pv_map: The map of the rest, whose totals are too low. It has been written, if there was an `out`.

    Examples:
        >>> import pathlib, pvlight
        >>> _ = pathlib.Path("damaged.tif").write_text("This is no image.")
        >>> try:
        ...     pvlight.vectorize(["ortho.tif", "damaged.tif"], "best.ckpt")
        ... except pvlight.IncompleteError as error:
        ...     print(error.pv_map.summary["unreadable"])
        ['damaged.tif']
    """

    def __init__(self, message: object = "", pv_map: Any = None) -> None:
        super().__init__(message)
        self.pv_map = pv_map


class NotCalibratedError(PvlightError):
    """A checkpoint has no calibration record for its weights. The message says why.

    Examples:
        >>> import pvlight
        >>> pvlight.load_calibration("best.ckpt", tta="rot4")
        Traceback (most recent call last):
        pvlight.errors.NotCalibratedError: The checkpoint has no calibration record for tta='rot4'...
    """


class PvlightWarning(UserWarning):
    """The work goes on, under an assumption that the user should check.

    Examples:
        >>> import warnings, pvlight
        >>> with warnings.catch_warnings(action="error", category=PvlightWarning):
        ...     pvlight.load_model("best.ckpt", tta="rot4")
        Traceback (most recent call last):
        pvlight.errors.PvlightWarning: The checkpoint has no record for TTA rot4...
    """


# The warnings of each running library call, from the outermost in, as ordered sets. A new thread has none.
_running_calls: ContextVar[tuple[dict[str, None], ...]] = ContextVar("running_calls", default=())


def warn(message: str) -> None:
    """Issue a warning that points at the first line outside pvlight. A library call says each only once."""
    message, calls = shown_text(message), _running_calls.get()
    is_repeated = any(message in issued for issued in calls)
    for issued in calls:
        issued[message] = None
    if not is_repeated:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        inside = takewhile(lambda name: name.startswith(("pvlight.", "contextlib")), modules)
        warnings.warn(message, PvlightWarning, stacklevel=len(list(inside)) + 1)


def warn_each(messages: Iterable[str]) -> None:
    for message in messages:
        warn(message)


@contextmanager
def library_call() -> Iterator[None]:
    """Decorate a public function: keep its warnings for its summary, and undo the warning filters it sets."""
    token = _running_calls.set((*_running_calls.get(), {}))
    try:
        with warnings.catch_warnings():
            yield
    finally:
        _running_calls.reset(token)


def issued_warnings() -> list[str]:
    """Return the warnings that the innermost library call has issued so far, as a result may hold them."""
    calls = _running_calls.get()
    return [public_text(message) for message in calls[-1]] if calls else []


def without_secrets(text: str) -> str:
    """Cut each URL in ``text`` down to its host and its file's name. Any other part may hold a secret."""
    return _URL.sub(_short_url, text)


def shown_text(text: str) -> str:
    """Return ``text`` for a terminal or a log: without secrets, and with paths from the working folder on."""
    with suppress(FileNotFoundError):  # The working folder has been deleted.
        text = re.sub(_WORD_START + re.escape(f"{Path.cwd()}{os.sep}"), "", text)
    return without_secrets(text)


def public_text(text: str) -> str:
    """Return ``text`` without the secrets of its URLs, and without the folders of its paths."""
    text, start = without_secrets(text), 0
    while word := re.compile(_WORD_START + r"[^\s'\"`(]").search(text, start):
        text = text[: word.start()] + _after_folders(text[word.start() :])
        start = word.end()
    return text


def _short_url(match: re.Match[str]) -> str:
    rest = match["rest"] if "://" in match[0] else unquote(match["rest"]).partition("&")[0]
    # People do not escape their passwords, so one may hold any of the signs that end a host's name.
    rest = re.sub(r"^[^/?#]*:(?!\d+(?:[/?#]|$)).*?@(?=[^@/?#]*(?:[/?#]|$))|^[^/?#]*@", "", rest)
    host, *path = re.split(r"[?#;]", rest)[0].rstrip("/").split("/")
    shown = [host, *path] if len(path) < 2 else [host, "…", path[-1]]
    return f"{match['scheme']}://{'/'.join(shown)}"


def _after_folders(text: str) -> str:
    """Drop the folders from the path that ``text`` starts with, if it does.

    A folder's name can hold spaces, so the disk is asked where the path's folders end.
    """
    ends = (match.end() for match in re.finditer(r"[\\/]+", text))
    existing = max(takewhile(lambda end: os.path.isdir(text[:end]), ends), default=0)  # noqa: PTH112
    rest = text[existing:]
    if existing or re.match(r"/|[A-Za-z]:[\\/]|\\\\", text):  # The rest may be of another machine.
        rest = re.sub(r"^[^\s'\"]*[\\/](?=[^\s\\/])", "", rest)
    return rest if rest[:1].strip() else text  # A slash on its own is no path.


def listed(values: Collection[float] | Collection[str]) -> str:
    """Format the first few of ``values`` for a message. Numbers are sorted."""
    words = [*values] if any(isinstance(one, str) for one in values) else [f"{x:g}" for x in sorted(values)]
    return ", ".join(map(str, words[:8])) + (", …" if len(words) > 8 else "")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    """Refuse NaN, text and values outside [low, high]. None stands for a setting that was left open."""
    if isinstance(value, str):
        raise InputError(f"{name} must be a number, not the text {value!r}.")
    if value is not None and not low <= value <= high:
        raise InputError(f"{name} must be from {low:.10g} to {high:.10g}, not {value:.10g}.")
