"""The flags, config keys and Python names that a release's manual showed are still there."""

import inspect
import re
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import pvlight
from pvlight.cli import main
from tests.helpers import flattened, read_json

FOLDER = Path(__file__).parent
RELEASES = [read_json(FOLDER / name / "interface.json") for name in ("format-1", "release-2")]
JOBS = list(RELEASES[-1]["flags"])
# CHANGELOG.md has the upgrade step for each of these.
REMOVED_KEYS = {"vectorize": {"data.positive_values", "data.mask_threshold"}}
# Functions return these, and the manual never showed their constructors.
RESULTS = {"Audit", "CalibrationRecord", "Export", "Model", "PVMap", "Review"}
# These are the names of `**` parameters, which no caller writes.
UNNAMED = {"kwargs", "layers", "model_options"}


def names_in(part, job):
    return {name for release in RELEASES for name in release[part].get(job, ())}


@pytest.mark.parametrize("job", JOBS)
def test_every_flag_is_still_there(capsys, job):
    with pytest.raises(SystemExit):
        main([job, "--help"])
    assert names_in("flags", job) <= set(re.findall(r"[\w-]+", capsys.readouterr().out))


@pytest.mark.parametrize("job", JOBS)
def test_every_config_key_is_still_there(command_line, job):
    positional = [name for name in RELEASES[-1]["flags"][job] if name.isupper()]
    printed = command_line(job, *positional, "--cfg", "job")
    keys = flattened(OmegaConf.to_container(OmegaConf.create(printed))).keys()
    assert names_in("config", job) - REMOVED_KEYS.get(job, set()) <= keys


def test_every_config_group_is_still_there():
    root = FOLDER.parents[1] / "conf"
    assert [name for name in RELEASES[0]["groups"] if not (root / f"{name}.yaml").is_file()] == []


@pytest.mark.parametrize("name", RELEASES[-1]["signatures"])
def test_every_public_name_still_takes_its_arguments(name):
    parameters = inspect.signature(getattr(pvlight, name)).parameters
    if name not in RESULTS:
        released = [one for one in RELEASES[-1]["signatures"][name] if one not in UNNAMED]
        assert set(released) <= parameters.keys()
        by_position = [one for one in parameters.values() if one.kind == one.POSITIONAL_OR_KEYWORD]
        assert all(now.name == then for now, then in zip(by_position, released, strict=False))
