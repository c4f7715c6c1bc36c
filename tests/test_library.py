"""Library calls print nothing, and change no setting of the process that they run in.

Run as a script, this makes the calls in a new process, where no earlier test has changed a setting.
"""

import gc
import json
import logging
import os
import pickle
import random
import re
import subprocess
import sys
import warnings
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime

import pvlight
from pvlight.training.config import quoted
from tests.helpers import RELEASED, TINY_CHECKPOINT, read_json

SCENE, LABELS = RELEASED / "scene.tif", RELEASED / "map/arrays.gpkg"
# Lightning's progress bar is the one thing that goes to standard output.
TRAINING = [
    f"init={quoted(str(TINY_CHECKPOINT))}",
    "trainer.max_steps=1",
    "trainer.enable_progress_bar=false",
]
CALLS = {
    "load_model": lambda data, out: pvlight.load_model(TINY_CHECKPOINT),
    "calibrate": lambda data, out: pvlight.calibrate(data, TINY_CHECKPOINT, tta="none").write(out),
    "evaluate": lambda data, out: pvlight.evaluate(data, TINY_CHECKPOINT, tta="none").write(out),
    "vectorize": lambda data, out: pvlight.vectorize(SCENE, TINY_CHECKPOINT, tta="none").write(out),
    "tile": lambda data, out: pvlight.tile(SCENE, out, LABELS, tile_size=64),
    "train": lambda data, out: pvlight.train(data, out, [*TRAINING, "tta=none"]),
}


def process_state():
    loggers = {name: one for name, one in logging.root.manager.loggerDict.items() if hasattr(one, "level")}
    return {
        "warnings.filters": list(warnings.filters),
        "warnings.showwarning": warnings.showwarning,
        "working folder": Path.cwd(),
        "os.environ": dict(os.environ),
        "root logger": (logging.root.level, list(logging.root.handlers)),
        "logging levels": {name: one.level for name, one in loggers.items() if one.level},
        "gc thresholds": gc.get_threshold(),
        "torch's settings": (torch.get_num_threads(), torch.is_grad_enabled()),
        "torch's random state": torch.get_rng_state().tolist(),
        "NumPy's random state": pickle.dumps(np.random.get_state()),  # noqa: NPY002
        "Python's random state": random.getstate(),
        "Hydra's instance": (GlobalHydra.instance().hydra, HydraConfig.initialized()),
        "Hydra's job name": JobRuntime().get("name"),
        "Hydra's version base": hydra.version.getbase(),
    }


@pytest.fixture(scope="module")
def process(roofs, tmp_path_factory):
    """What the script printed, and for each call the names of the settings that it changed."""
    out = tmp_path_factory.mktemp("calls")
    command = [sys.executable, "-m", "tests.test_library", roofs, out]
    ended = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout, read_json(out / "changes.json")


def test_no_call_prints_to_standard_output(process):
    assert process[0] == ""


@pytest.mark.parametrize("call", CALLS)
def test_a_call_leaves_the_settings_of_the_process_as_they_were(process, call):
    assert process[1][call] == []


def test_every_public_name_resolves():
    assert [getattr(pvlight, name).__name__ for name in pvlight.__all__] == pvlight.__all__


def test_the_package_patches_nothing_with_mock():
    sources = {path: path.read_text("utf-8") for path in Path(pvlight.__file__).parent.rglob("*.py")}
    assert sources
    assert [
        name for name, text in sources.items() if re.search(r"(import|from) (unittest|mock)\b", text)
    ] == []


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    for name in CALLS:  # What torch and Lightning do when they are imported is not the call's doing.
        getattr(pvlight, name)
    changes = {}
    with hydra.initialize_config_dir(str(out), job_name="mine", version_base="1.2"):
        for name, call in CALLS.items():
            before = process_state()
            call(data, out / name)
            changes[name] = [key for key, value in process_state().items() if value != before[key]]
    (out / "changes.json").write_text(json.dumps(changes))
