"""A command's settings, which are the parameters of its library function.

The function's signature is the one home of each setting's name, type and default. Hydra gets the defaults
from there, so that ``--cfg job`` lists them and overrides can change them, and the function gets the result.
"""

import inspect
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, make_dataclass
from operator import attrgetter
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, DictConfig, OmegaConf

import pvlight
from pvlight.training.config import typed

# For each command, the functions whose parameters it takes. Where two share a name, the first one counts.
FUNCTIONS = {
    "tile": ["tile"],
    "calibrate": ["calibrate", "load_model"],
    "evaluate": ["evaluate", "load_model"],
    "export": ["export"],
    "vectorize": ["vectorize", "load_model"],
    "measure": ["measure", "PVMap.write"],
    "check": ["check"],
    "adapt": ["adapt"],
    "sample": ["draw_sample"],
    "estimate": ["estimate", "PVMap.write"],
}
# conf/job.yaml has `out` for every command, `checkpoint` is `model`, and no user sets the others.
_NO_SETTINGS = {"out", "checkpoint", "self", "extend", "model_options"}
# Any other parameter's key is its name.
_KEYS = {
    "model": "checkpoint",
    "architecture": "model",
    "pv_map": "map",
    "data": "data.root",
    "module_size_m": "module.size_m",
    "module_wp": "module.wp",
}
# Beside a parameter `data`, these describe it.
_ABOUT_DATA = ("gsd", "group_pattern", "mask_suffix", "positive_values", "mask_threshold")


@dataclass(frozen=True)
class _Setting:
    parameter: inspect.Parameter
    key: str


def register_defaults(job: str) -> None:
    """Store the defaults as the config ``library_defaults``, on which ``conf/<job>.yaml`` builds."""
    defaults = OmegaConf.create()
    for setting in _settings(job):
        default = setting.parameter.default
        if setting.key != "model":  # That is a config group, which is absent until the user picks one.
            OmegaConf.update(
                defaults, setting.key, MISSING if default is inspect.Parameter.empty else default
            )
    ConfigStore.instance().store("library_defaults", defaults)


def arguments(job: str, cfg: DictConfig) -> dict[str, Any]:
    """Check the types of the composed config, and return ``out`` and each parameter's value by name."""
    settings = _settings(job)
    values = asdict(typed(_schema(settings), cfg))
    result = {"out": values["out"]}
    for setting in settings:
        group, _, name = setting.key.rpartition(".")
        value = values[group][name] if group else values[name]
        if value is not None and _takes_several_paths(setting.parameter):
            # Hydra reads a name like 2024 as a number.
            value = [str(one) for one in value] if isinstance(value, list) else str(value)
        result[setting.parameter.name] = value
    return result


def _settings(job: str) -> list[_Setting]:
    parameters: dict[str, inspect.Parameter] = {}
    for function in FUNCTIONS[job]:
        for name, parameter in inspect.signature(attrgetter(function)(pvlight)).parameters.items():
            if name not in _NO_SETTINGS:
                parameters.setdefault(name, parameter)
    if job == "calibrate":  # It always calibrates, so load_model's switch for that has no meaning here.
        del parameters["calibrate"]
    keys = dict(_KEYS)
    if "data" in parameters:
        keys |= {name: f"data.{name}" for name in _ABOUT_DATA}
    return [_Setting(parameter, keys.get(name, name)) for name, parameter in parameters.items()]


def _schema(settings: Sequence[_Setting]) -> type:
    """Return a dataclass with a field for each key, by which OmegaConf checks and converts the values."""
    groups: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    for setting in settings:
        group, _, name = setting.key.rpartition(".")
        absent = None if setting.key == "model" else MISSING
        groups[group].append((name, _config_type(setting.parameter), field(default=absent)))
    plain = groups.pop("")
    nested = [(group, make_dataclass(group, own)) for group, own in groups.items()]
    return make_dataclass("Settings", [("out", str), *nested, *plain])


def _config_type(parameter: inspect.Parameter) -> Any:
    """Return the type that a parameter has in a config, where a path is text and nothing is an object."""
    if parameter.name == "architecture":
        from pvlight.models.settings import ModelSettings  # It loads GDAL, which `--help` does not need.

        return ModelSettings | None
    if parameter.name == "positive_values":  # They are numbers or colours, and one needs no list.
        return Any
    choices = _choices(parameter.annotation)
    if Sequence[float] in choices:
        kind: Any = list[float]
    elif Sequence[int] in choices:
        kind = list[int]
    elif _has_collection(choices):  # It also takes a single value.
        return Any
    else:
        kind = next(one for one in (str, float, int, bool) if one in choices)
    return kind | None if NoneType in choices else kind


def _takes_several_paths(parameter: inspect.Parameter) -> bool:
    choices = _choices(parameter.annotation)
    return os.PathLike[str] in choices and _has_collection(choices)


def _has_collection(choices: tuple[Any, ...]) -> bool:
    return any(get_origin(one) in (Sequence, Iterable) for one in choices)


def _choices(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
