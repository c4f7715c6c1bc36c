import gc
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from playwright.sync_api import sync_playwright

from pvlight.cli import main
from pvlight.data.synthetic import write_tiles
from tests.helpers import SMALL_RUN, Wary

# Each window would load the first three. The others are Playwright's, whose list this one replaces.
CHROMIUM_FLAGS = [
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,SpareRendererForSitePerProcess,"
    "HttpsUpgrades,HttpsFirstBalancedModeAutoEnable,LensOverlay,MediaRouter,PaintHolding,OptimizationHints,"
    "NetworkTimeServiceQuerying,AimEnabled,PreconnectToSearch,AvoidUnnecessaryBeforeUnloadCheckSync,"
    "DestroyProfileOnBrowserClose,ThirdPartyStoragePartitioning,AvoidCorsURLLoaderRestartOnRedirect",
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-quic",
]


def pytest_collection_finish():
    """The imports have made a million objects, which each search for garbage would go through."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    for name, present in (("cuda", torch.cuda.is_available), ("mps", torch.backends.mps.is_available)):
        if item.get_closest_marker(name) and not present():
            pytest.skip(f"there is no {name} device")


@pytest.fixture(scope="session", autouse=True)
def untuned_process():
    """Commands run inside the tests' process, which would otherwise keep gigabytes of freed memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pvlight.cli.launch.keep_freed_memory", lambda: None)
        patch.setattr("pvlight.cli.launch._tune_garbage_collector", lambda: None)
        yield


@pytest.fixture
def real_data():
    folder = os.environ.get("PVLIGHT_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("PVLIGHT_DATA names no folder of real data")
    return Path(folder)


@pytest.fixture(scope="module")
def browser():
    chromium = os.environ.get("PVLIGHT_CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("chromium is not on PATH, and PVLIGHT_CHROMIUM is not set")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def command_line(capsys):
    """Runs the command line, and returns all that it printed."""

    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def refused(command_line, capsys):
    """Runs a command that must fail, and returns its one line."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            command_line(*arguments)
        assert stop.value.code
        line = stop.value.code if isinstance(stop.value.code, str) else capsys.readouterr().err.strip()
        assert line.startswith("error: ")
        assert "\n" not in line
        return line

    return run


@pytest.fixture
def wary():
    """A `Wary` network, and as its `calls` the sizes of the batches that it is given."""
    calls, network = [], Wary()
    network.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    return SimpleNamespace(network=network, calls=calls)


@pytest.fixture(scope="session")
def roofs(tmp_path_factory):
    root = tmp_path_factory.mktemp("roofs")
    write_tiles(root, {"train": 3, "val": 1, "test": 1}, 64, seed=0)
    return root


@pytest.fixture(scope="session")
def trained(roofs, tmp_path_factory):
    """The output folder of a real, short training run."""
    out = tmp_path_factory.mktemp("trained") / "run ${x}, [Zürich]=1"
    settings = ["trainer.max_epochs=2", "data.group_pattern='^([^-]+)-'", "trainer.log_every_n_steps=1"]
    settings += ["precision=32"]
    main(["train", str(roofs), str(out), "--gsd", "0.2", *SMALL_RUN, *settings])
    return out
