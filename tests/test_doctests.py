"""The examples in the docstrings run, each in a folder that holds the files which they name."""

import doctest
import pkgutil
import shutil
from importlib import import_module

import pytest

import pvlight
from pvlight.data.synthetic import write_tiles
from tests.helpers import RELEASED, TINY_CHECKPOINT, TINY_ONNX

MODULES = [
    one.name for one in pkgutil.walk_packages(pvlight.__path__, "pvlight.") if "__main__" not in one.name
]
DOCTESTS = [
    one for name in MODULES for one in doctest.DocTestFinder().find(import_module(name)) if one.examples
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doctests")
    shutil.copy(TINY_CHECKPOINT, folder / "best.ckpt")
    shutil.copy(TINY_ONNX, folder)
    shutil.copy(RELEASED / "scene.tif", folder / "ortho.tif")
    shutil.copytree(RELEASED / "map", folder / "map")
    write_tiles(folder / "data", {"train": 2, "val": 1, "test": 1}, 64, seed=0)
    return folder


@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
@pytest.mark.parametrize("example", DOCTESTS, ids=lambda one: one.name)
def test_the_example_gives_the_output_that_it_shows(example, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    report = []
    outcome = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(
        example, out=report.append
    )
    assert not outcome.failed, "".join(report)


@pytest.mark.parametrize("name", pvlight.__all__)
def test_every_public_name_has_an_example(name):
    assert f"{getattr(pvlight, name).__module__}.{name}" in [one.name for one in DOCTESTS]
