"""`pip install ./callback` gives a callback that works with the packages that it asks for, and no others."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
LIGHT, WHOLE = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT / "callback", ROOT)
)


def needed_distributions(requirements):
    """The installed distributions that pip would bring for these requirements."""
    found, seen, waiting = {}, set(), [(Requirement(line), "") for line in requirements]
    while waiting:
        requirement, for_extra = waiting.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": for_extra}):
            continue
        one = distribution(requirement.name)
        found[one.name] = one
        for extra in ("", *requirement.extras):
            if (one.name, extra) not in seen:
                seen.add((one.name, extra))
                waiting += [(Requirement(line), extra) for line in one.requires or []]
    return found.values()


def test_it_has_the_version_and_the_pins_of_the_whole_package():
    assert (LIGHT["version"], LIGHT["requires-python"]) == (WHOLE["version"], WHOLE["requires-python"])
    assert set(LIGHT["dependencies"]) < set(WHOLE["dependencies"])


@pytest.mark.skipif(os.name == "nt", reason="the venv is made of symbolic links")
def test_the_callback_trains_saves_loads_and_draws_in_a_venv_of_its_own(tmp_path):
    clone, home, run = tmp_path / "clone", tmp_path / "venv", tmp_path / "run"
    for name in ("callback", "pvlight"):
        skipped = shutil.ignore_patterns("builtin", "build", "*.egg-info", "__pycache__")
        shutil.copytree(ROOT / name, clone / name, ignore=skipped)
    venv.create(home, symlinks=True)
    # The dependencies are linked from this environment, so that nothing is downloaded.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    for one in needed_distributions(LIGHT["dependencies"]):
        for name in {file.parts[0] for file in one.files} - {"__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(one.locate_file(name))
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--ignore-installed"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--prefix", home, "./callback"]
    subprocess.run(install, cwd=clone, env=environment, check=True)

    run.mkdir()
    script = Path(__file__).with_name("light_install.py")
    subprocess.run([home / "bin" / "python", "-I", script], cwd=run, check=True, timeout=300)
    assert len(list(run.glob("tables/**/reliability*.png"))) == 2
    assert any(b"val/worst_images" in path.read_bytes() for path in run.glob("boards/**/events*"))
