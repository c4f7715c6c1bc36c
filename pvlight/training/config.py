"""Hydra's configs: building overrides, composing, typing the keys, and explaining errors."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar, cast

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, OverrideParseException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from pvlight.errors import InputError, PvlightError

T = TypeVar("T")


def compose_config(job: str, overrides: Sequence[str]) -> DictConfig:
    """Compose a job's config, even inside a user's own Hydra application."""
    theirs = dict(Singleton._instances)
    for kind in (GlobalHydra, JobRuntime, VersionBase):  # Hydra keeps its state in one instance of each.
        Singleton._instances.pop(kind, None)
    try:
        with initialize_config_module("pvlight.conf", version_base="1.3"):
            return compose(job, list(overrides))
    finally:
        Singleton._instances = theirs


def typed(schema: type[T], cfg: DictConfig) -> T:
    """Return ``cfg`` as an instance of the dataclass ``schema``. An error names the key at fault."""
    return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), cfg)))


def quoted(text: str) -> str:
    """Quote ``text`` as the value of a Hydra override, so that it stays text."""
    return QuotedString(escaped(text), Quote.single).with_quotes()


def escaped(text: str) -> str:
    """Escape ``text``, so that OmegaConf finds no interpolation in it."""
    if text == "???":  # This marks a missing value and has no escape. It can only be meant as a path.
        return "./???"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


@contextmanager
def config_errors() -> Iterator[None]:
    """Raise Hydra's and OmegaConf's errors as an InputError that says what to change."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(_explain(error)) from error


def _for_the_shell(override: str) -> str:
    """Double quotes are easier to read around single ones, and work on Windows, but keep only plain text."""
    return shlex.quote(override) if re.search(r'["$`!\\]', override) else f'"{override}"'


def _explain(error: BaseException) -> str:
    if getattr(error, "full_key", None) == "model" or "Could not override 'model'." in str(error):
        return (
            "A model.* setting needs a model=… beside it, such as model=deeplabv3plus_resnet50, and only "
            "train and calibrate take them. Other commands use the checkpoint that those write."
        )
    if isinstance(error, OverrideParseException):
        key, equals, value = error.override.partition("=")
        if not equals:
            return f"The argument {error.override} is not an override. Write it as key=value."
        requoted = _for_the_shell(f"{key}={quoted(value)}")
        return (
            f"Hydra cannot read the argument {error.override}. If its value is text, such as a path with = "
            f"or a comma in it, give it quotes that the shell keeps: {requoted}"
        )
    if isinstance(error, PvlightError):
        return str(error)
    if isinstance(error.__cause__, PvlightError | OmegaConfBaseException):
        return _explain(error.__cause__)
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is not set. Add {error.full_key}=… to the command."
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {str(error).splitlines()[0]}. `--cfg job` lists the settings."
    return str(error).partition("Config search path")[0]
