"""The entry point of every command: it sets up the process, and runs the command under Hydra.

Settings of the whole process, such as the garbage collector's and the allocator's, are changed only here.
It also turns notes, warnings and a user's mistakes into plain lines.
"""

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
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from pvlight.checkpoints.card import BUILTIN
from pvlight.cli import commands, settings
from pvlight.errors import IncompleteError, PvlightError, PvlightWarning, shown_text
from pvlight.files import is_onnx
from pvlight.inference.allocator import keep_freed_memory
from pvlight.training.config import config_errors, escaped

_LOG_INTERVAL_S = 60


def launch(job: str, arguments: Sequence[str] | None = None) -> None:
    """Run the command ``job`` on Hydra's command-line ``arguments``, by default the process's own."""
    _tune_garbage_collector()
    _prepare_streams()
    typed_words = sys.argv

    @hydra.main(config_path="pkg://pvlight.conf", config_name=job, version_base="1.3")
    def run(cfg: DictConfig) -> Any:
        sys.argv = typed_words  # Lightning starts the other ranks from the command as it was typed.
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            Path(cfg.out, "multirun.yaml").unlink(missing_ok=True)  # Hydra lists this machine's paths in it.
            cfg.out = escaped(str(Path(cfg.out, str(HydraConfig.get().job.num))))
        with _plain_errors():  # Without this, Hydra would add a line of its own.
            return _run(job, cfg)

    with _terminal(), _words_for_hydra(sys.argv[1:] if arguments is None else arguments):
        if job in settings.FUNCTIONS:
            settings.register_defaults(job)
        run()


def _run(job: str, cfg: DictConfig) -> Any:
    if _predicts_with_torch(job, cfg):
        keep_freed_memory()
    if job == "demo":
        from pvlight.cli.demo import run_demo  # It loads torch.

        return run_demo(cfg)
    if job == "train":
        return commands.run_train(cfg)
    return getattr(commands, f"run_{job}")(**settings.arguments(job, cfg))


def _tune_garbage_collector() -> None:
    """Importing torch makes a million objects. Searching them for garbage slows the start and the exit."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _predicts_with_torch(job: str, cfg: DictConfig) -> bool:
    if job in ("calibrate", "evaluate", "vectorize"):
        return cfg.checkpoint not in (None, BUILTIN) and not is_onnx(str(cfg.checkpoint))
    return job in ("train", "adapt", "demo")


@contextmanager
def _words_for_hydra(words: Sequence[str]) -> Iterator[None]:
    """Let Hydra, which reads only ``sys.argv``, parse ``words``."""
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves exceptions to us.
    typed_words = sys.argv
    sys.argv = [typed_words[0], *words]
    # From Python 3.14 on, argparse checks help texts, and refuses the lazy one in Hydra 1.3's parser.
    # This hides the inherited check while Hydra runs.
    parser: Any = argparse.ArgumentParser
    parser._check_help = lambda *_: None
    try:
        yield
    finally:
        del parser._check_help
        sys.argv = typed_words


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
    except IncompleteError as error:
        print(f"error: {_one_line(error)}", file=sys.stderr)
        sys.exit(3)
    except PvlightError as error:
        sys.exit(f"error: {_one_line(error)}")
    except OSError as error:
        sys.exit(
            f"error: {_one_line(error)}. Check the path, its permissions and the free space on its disk."
        )
    except KeyboardInterrupt:
        print("Interrupted. No file was left half-written.", file=sys.stderr)
        sys.exit(130)


def _one_line(message: object) -> str:
    lines = shown_text(str(message)).splitlines()
    return " ".join(line.strip() for line in lines if line.strip())
