"""A command and its library function have the same settings, with the same defaults."""

import inspect
from dataclasses import asdict

import pytest
from omegaconf import OmegaConf

import pvlight
from pvlight.inference.model import ModelOptions
from pvlight.models.settings import ModelSettings
from pvlight.training.config import compose_config
from tests.helpers import RELEASED

# The keys that are named otherwise in the library. `data.x` is `x`, and `module.x` is `module_x`.
KEYWORDS = {"root": "data", "checkpoint": "model", "model": "architecture"}


def defaults_of(function):
    """A function's defaults as YAML would give them, with `???` for a required argument."""
    parameters = inspect.signature(function).parameters.values()
    defaults = {one.name: one.default for one in parameters if one.kind != one.VAR_KEYWORD}
    defaults |= {name: list(value) for name, value in defaults.items() if isinstance(value, tuple)}
    return defaults | {name: "???" for name, value in defaults.items() if value is inspect.Parameter.empty}


def config_of(job):
    config = OmegaConf.to_container(compose_config(job, []))
    config |= config.pop("data", {}) | {f"module_{key}": one for key, one in config.pop("module", {}).items()}
    return {KEYWORDS.get(key, key): value for key, value in config.items()}


@pytest.mark.parametrize("job", ["vectorize", "tile", "calibrate", "evaluate", "export"])
def test_every_key_is_a_keyword_with_the_same_default_and_every_keyword_a_key(job):
    config, keywords = config_of(job), defaults_of(getattr(pvlight, job))
    if job not in ("tile", "export"):
        keywords = defaults_of(pvlight.load_model) | keywords
        del keywords["checkpoint"]
    if job == "calibrate":
        # `model` is an optional config group, and a job that fits has no use for `calibrate`.
        assert keywords.pop("architecture") is keywords.pop("calibrate") is None
        keywords["tta"] = "d4"  # The next test holds the library to this.
    # Only a command needs a folder to write to.
    del config["out"]
    keywords.pop("out", None)
    assert config == keywords


@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
def test_calibrate_takes_the_configs_mode_whichever_was_calibrated_last(roofs):
    checkpoint = RELEASED / "calibration/calibrated.ckpt"
    assert pvlight.load_model(checkpoint).tta == "flips"
    assert pvlight.calibrate(roofs, checkpoint).model.tta == config_of("calibrate")["tta"]


def test_the_model_options_of_other_functions_have_the_defaults_of_load_model():
    assert {"checkpoint": "???", **asdict(ModelOptions())} == defaults_of(pvlight.load_model)


def test_the_model_settings_have_the_defaults_of_the_default_model():
    assert asdict(ModelSettings()) == OmegaConf.to_container(compose_config("train", []).model)
