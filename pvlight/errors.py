"""The errors and warnings that users are shown. Each message names the cause and the cure.

A warning takes one way. Any code calls `warn`, which issues it for the terminal. The public function that is
running, marked by `library_call`, copies `issued_warnings` into its summary, and reports show the summary's.
"""

import sys
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile


class PvlightError(Exception):
    """The base class of every error that a user can mend. The command line prints it as one line.

    Examples:
        >>> issubclass(InputError, PvlightError)
        True
    """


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
    """The results are written, but they leave out part of the input."""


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
    calls = _running_calls.get()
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
    """Return the warnings that the innermost library call has issued so far, in their order."""
    calls = _running_calls.get()
    return list(calls[-1]) if calls else []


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
