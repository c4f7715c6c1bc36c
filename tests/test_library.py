"""Library calls print nothing, and change no setting of the process that they run in.

The calls are made in a new process, where no earlier test has changed a setting.
"""

import gc
import json
import logging
import os
import pickle
import random
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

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
START = """
import gc, sys
gc.disable()  # Searching for garbage slows the imports, and the exit.
from pvlight import CalibrationCallback
modules = list(sys.modules)
from tests.test_library import make_the_calls
make_the_calls(*sys.argv[1:], modules)
gc.freeze()
"""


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
    """The script's output, the modules that the callback loaded, and the settings that each call changed."""
    out = tmp_path_factory.mktemp("calls")
    command = [sys.executable, "-c", START, roofs, out]
    ended = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False
    )
    assert ended.returncode == 0, ended.stderr
    return SimpleNamespace(printed=ended.stdout, **read_json(out / "found.json"))


def test_no_call_prints_to_standard_output(process):
    assert process.printed == ""


@pytest.mark.parametrize("call", CALLS)
def test_a_call_leaves_the_settings_of_the_process_as_they_were(process, call):
    assert process.changes[call] == []


def test_the_callback_loads_no_gdal_shapely_or_smp(process):
    assert "pvlight.callback.callback" in process.modules
    assert not {*process.modules} & {
        "rasterio",
        "pyogrio",
        "pyproj",
        "shapely",
        "segmentation_models_pytorch",
    }


def test_every_public_name_resolves():
    assert [getattr(pvlight, name).__name__ for name in pvlight.__all__] == pvlight.__all__


def make_the_calls(data, folder, modules):
    out = Path(folder)
    for name in CALLS:  # What torch and Lightning do when they are imported is not the call's doing.
        getattr(pvlight, name)
    changes = {}
    with hydra.initialize_config_dir(str(out), job_name="mine", version_base="1.2"):
        for name, call in CALLS.items():
            before = process_state()
            call(data, out / name)
            changes[name] = [key for key, value in process_state().items() if value != before[key]]
    (out / "found.json").write_text(json.dumps({"changes": changes, "modules": modules}))
