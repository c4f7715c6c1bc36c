"""Running a job under Hydra, with a user's mistake reported as one line."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from pvlight.errors import IncompleteError, PvlightError, PvlightWarning
from pvlight.jobs.overrides import escaped


def launch(job: str, arguments: Sequence[str] | None = None) -> None:
    """Run ``pvlight.jobs.<job>`` on Hydra's command-line ``arguments``, by default the process's own."""
    # torch's imports make a million objects, which need no combing for garbage, then or at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    argv = sys.argv

    @hydra.main(config_path="pkg://pvlight.conf", config_name=job, version_base="1.3")
    def run(cfg: DictConfig) -> Any:
        sys.argv = argv  # Lightning starts the other ranks from the command as it was typed.
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            cfg.out = escaped(str(Path(cfg.out, str(HydraConfig.get().job.num))))
        with _plain_errors():  # Here too, or Hydra adds a line of its own.
            return import_module(f"pvlight.jobs.{job}").run(cfg)

    hydra_argv = argv if arguments is None else [argv[0], *arguments]
    # With HYDRA_FULL_ERROR, Hydra leaves exceptions to us.
    with _terminal(), patch.dict(os.environ, HYDRA_FULL_ERROR="1"), patch.object(sys, "argv", hydra_argv):
        run()


def _show_warning(message: Warning | str, category: type[Warning], *_: object) -> None:
    print("warning:", _one_line(message), file=sys.stderr)


@contextmanager
def _terminal() -> Iterator[None]:
    """Notes, warnings and errors as plain lines on standard error."""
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
        yield
    except IncompleteError as error:
        print(f"error: {_one_line(error)}", file=sys.stderr)
        sys.exit(3)
    except (PvlightError, HydraException, OmegaConfBaseException, OSError) as error:
        sys.exit(f"error: {_one_line(_explain(error))}")
    except KeyboardInterrupt:
        print("Interrupted. No file was left half-written.", file=sys.stderr)
        sys.exit(130)


def _explain(error: BaseException) -> str:
    if getattr(error, "full_key", None) == "model" or "Could not override 'model'." in str(error):
        return (
            "A model.* setting needs a model=… beside it, such as model=deeplabv3plus_resnet50, and only "
            "train and calibrate take them. Other commands use the checkpoint that those write."
        )
    if isinstance(error.__cause__, PvlightError | OmegaConfBaseException) and not isinstance(
        error, PvlightError
    ):
        return _explain(error.__cause__)
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is not set. Add {error.full_key}=… to the command."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {str(error).splitlines()[0]}. `--cfg job` lists the settings."
    if isinstance(error, HydraException):
        return str(error).partition("Config search path")[0]
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free space on its disk."
    return str(error)


def _one_line(message: object) -> str:
    return " ".join(line.strip() for line in str(message).splitlines() if line.strip())
