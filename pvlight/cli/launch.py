"""Running a job under Hydra, with a user's mistake reported as one line."""

import argparse
import atexit
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from pvlight.errors import IncompleteError, PvlightError, PvlightWarning
from pvlight.files import is_onnx
from pvlight.inference.allocator import keep_freed_memory
from pvlight.training.config import config_errors, escaped

_LOG_INTERVAL_S = 60


def launch(job: str, arguments: Sequence[str] | None = None) -> None:
    """Run the command ``job`` on Hydra's command-line ``arguments``, by default the process's own."""
    # Importing torch makes a million objects. Searching them for garbage would slow the start and the exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    _prepare_streams()
    argv = sys.argv

    @hydra.main(config_path="pkg://pvlight.conf", config_name=job, version_base="1.3")
    def run(cfg: DictConfig) -> Any:
        sys.argv = argv  # Lightning starts the other ranks from the command as it was typed.
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            cfg.out = escaped(str(Path(cfg.out, str(HydraConfig.get().job.num))))
        if "device" in cfg and not (cfg.get("mask") or is_onnx(str(cfg.get("checkpoint")))):
            keep_freed_memory()
        with _plain_errors():  # Without this, Hydra would add a line of its own.
            module = import_module("pvlight.cli.demo" if job == "demo" else "pvlight.cli.commands")
            return getattr(module, f"run_{job}")(cfg)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves exceptions to us.
    sys.argv = argv if arguments is None else [argv[0], *arguments]
    # From Python 3.14 on, argparse checks help texts, and refuses the lazy one in Hydra 1.3's parser.
    # This hides the inherited check while Hydra runs.
    parser: Any = argparse.ArgumentParser
    parser._check_help = lambda *_: None
    try:
        with _terminal():
            run()
    finally:
        del parser._check_help
        sys.argv = argv


def _prepare_streams() -> None:
    """Suit the output to a pipe or a log file, which on Windows has an encoding that lacks many signs."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():  # tqdm reads these when it is imported.
        for name in ("TQDM_MININTERVAL", "TQDM_MAXINTERVAL"):
            os.environ.setdefault(name, str(_LOG_INTERVAL_S))


def _show_warning(message: Warning | str, category: type[Warning], *_: object) -> None:
    print("warning:", _one_line(message), file=sys.stderr)


@contextmanager
def _terminal() -> Iterator[None]:
    """Print notes, warnings and errors as plain lines on standard error."""
    log, handler = logging.getLogger("pvlight"), logging.StreamHandler()
    log.setLevel(logging.INFO if os.environ.get("LOCAL_RANK", "0") == "0" else logging.WARNING)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings(), _plain_errors():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            # What libraries say to their callers is of no use to someone at the command line.
            for category in (FutureWarning, DeprecationWarning, PendingDeprecationWarning):
                warnings.simplefilter("ignore", category)
            warnings.simplefilter("default", PvlightWarning)
            yield
    finally:
        log.removeHandler(handler)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with config_errors():
            yield
    except PvlightError as error:
        if not isinstance(error, IncompleteError):
            sys.exit(f"error: {_one_line(error)}")
        print(f"error: {_one_line(error)}", file=sys.stderr)
        sys.exit(3)
    except OSError as error:
        sys.exit(
            f"error: {_one_line(error)}. Check the path, its permissions and the free space on its disk."
        )
    except KeyboardInterrupt:
        print("Interrupted. No file was left half-written.", file=sys.stderr)
        sys.exit(130)


def _one_line(message: object) -> str:
    return " ".join(line.strip() for line in str(message).splitlines() if line.strip())
