import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from pvlight import InputError, read_map, vectorize
from pvlight.mapping.store import Store
from tests.helpers import Wary, blobs, fake_model, results, save_raster, save_sheets

pytestmark = pytest.mark.usefixtures("undrawn")
PHOTO = np.repeat((220 - 190 * blobs()[:, :112]).astype(np.uint8)[None], 3, axis=0)
PHOTO[1] += 20  # The choice of bands matters only if they differ.
# Kills itself some Python calls into the mapping, in whatever it is then doing.
KILLED = """
import os, sys, threading
from pvlight.cli import main
from pvlight.mapping import vectorize as vectorizing

calls, open_store = int(sys.argv[1]), vectorizing.open_store

def count(frame, event, argument):
    global calls
    if "pvlight" in frame.f_code.co_filename and (calls := calls - 1) == 0:
        os.kill(os.getpid(), 9)

def watched(*arguments):
    threading.setprofile(count)
    sys.setprofile(count)
    return open_store(*arguments)

vectorizing.open_store = watched
main(sys.argv[2:])
"""


@contextmanager
def ctrl_c_after_four_blocks():
    save = Store.save

    def save_some(self, result):
        if len(self) == 4:
            raise KeyboardInterrupt
        save(self, result)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "save", save_some)
        yield


def interrupt(**arguments):
    with ctrl_c_after_four_blocks(), pytest.raises(KeyboardInterrupt):
        vectorize(**arguments)


def dimming(factor):
    """`Wary` behind a convolution, which gives it weights and makes it depend on the precision."""
    convolution = torch.nn.Conv2d(3, 3, 1, groups=3, bias=False)
    torch.nn.init.constant_(convolution.weight, factor)
    return torch.nn.Sequential(convolution, Wary())


@pytest.fixture
def job(tmp_path):
    """The arguments of a map of 6 blocks."""
    sheets, model = save_sheets(tmp_path / "sheets", PHOTO), fake_model(dimming(0.99))
    return {"image": sheets, "model": model, "out": tmp_path / "out", "block_size": 64, "precision": 32}


def test_after_ctrl_c_the_same_call_goes_on_and_leaves_only_its_results(job, wary, notes):
    job["model"], out = fake_model(wary.network), job["out"]
    vectorize(**job)
    whole, views = results(out), sum(wary.calls)
    interrupt(**job)
    wary.calls.clear()
    vectorize(**job)
    assert "4 of 6 blocks are already done" in notes.text
    assert results(out) == whole
    assert 0 < sum(wary.calls) < views
    assert {path.name for path in out.iterdir()} == {".pvlight", *read_map(out).summary["files"]}


def test_ctrl_c_ends_the_command_with_130_and_the_same_command_goes_on(command_line, tmp_path):
    image = save_raster(tmp_path / "a.tif", blobs())
    command = ["vectorize", image, tmp_path / "out", "--mask", "--block-size", 80]
    with ctrl_c_after_four_blocks(), pytest.raises(SystemExit) as stop:
        command_line(*command)
    assert stop.value.code == 130
    assert "Resuming: 4 of" in command_line(*command)


CHANGES = {
    "threshold": {"threshold": 0.7},
    "method": {"method": "platt"},
    "tta": {"tta": "none"},
    "calibrate": {"calibrate": False},
    "bands": {"bands": (2, 2, 2)},
    "outline": {"outline": "traced"},
    "min_area": {"min_area_m2": 0.1},
    "probabilities": {"probabilities": True},
    "precision": {"precision": "bf16"},
    "record": {"model": fake_model(dimming(0.99), temperature=0.7)},
    "weights": {"model": fake_model(dimming(0.9))},
    "pixels": {},
}


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    """The arrays of `job`."""
    sheets = save_sheets(tmp_path_factory.mktemp("sheets"), PHOTO)
    return vectorize(sheets, fake_model(dimming(0.99)), precision=32).arrays


@pytest.mark.parametrize("change", CHANGES)
def test_work_of_another_setting_model_or_input_is_not_reused(job, unchanged, notes, tmp_path, change):
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}

    interrupt(**job)
    if change == "pixels":  # With the same sizes and times, as `cp -p` would leave them.
        before = {path: path.stat() for path in job["image"].iterdir()}
        save_sheets(job["image"], PHOTO[:, ::-1])
        for path, stat in before.items():
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    fresh = vectorize(**job | CHANGES[change] | {"out": tmp_path / "fresh"})
    assert fresh.probabilities or not fresh.arrays.equals(unchanged)
    vectorize(**job | CHANGES[change])
    assert files(job["out"]) == files(tmp_path / "fresh")
    assert "4 saved blocks belong to another" in notes.text
    assert "Resuming" not in notes.text


TOUCHES = {
    "chmod": lambda path: path.chmod(0o444),
    "hard link": lambda path: path.with_name(f".{path.name}").hardlink_to(path),
    "touch": lambda path: os.utime(path, (0, 0)),
    "copy": lambda path: Path(shutil.copy(path, path.with_name(".copy"))).replace(path),
}


@pytest.mark.parametrize("touch", TOUCHES)
@pytest.mark.parametrize("is_during_the_run", [False, True])
def test_sheets_that_are_touched_but_not_changed_lose_no_work(
    job, unchanged, notes, monkeypatch, touch, is_during_the_run
):
    def touch_all():
        for path in list(job["image"].iterdir()):
            TOUCHES[touch](path)

    def touch_and_save(self, result, save=Store.save):
        if len(self) == 4:
            touch_all()
        save(self, result)

    if is_during_the_run:
        monkeypatch.setattr(Store, "save", touch_and_save)
    else:
        interrupt(**job)
        touch_all()
    assert vectorize(**job).arrays.equals(unchanged)
    assert is_during_the_run or "4 of 6 blocks are already done" in notes.text


def test_a_run_killed_at_random_moments_ends_with_the_uninterrupted_result(command_line, tmp_path):
    image, flags = (
        save_raster(tmp_path / "a.tif", blobs()),
        ["--mask", "--block-size", "36", "--probabilities"],
    )
    command_line("vectorize", image, tmp_path / "whole", *flags)
    arguments = ["vectorize", image, tmp_path / "out", *flags]
    for calls in np.random.default_rng(0).integers(2_000, 6_000, 2):
        run = subprocess.run([sys.executable, "-c", KILLED, str(calls), *arguments], capture_output=True)
        assert run.returncode == -signal.SIGKILL
    assert "Resuming" in command_line(*arguments)
    for path in (tmp_path / "whole").glob("[!.]*"):
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


def test_a_full_disk_is_one_line_and_loses_no_finished_block(command_line, tmp_path):
    image, room = save_raster(tmp_path / "a.tif", blobs()), 60_000
    flags = ["--mask", "--block-size", "64", "--probabilities"]
    command_line("vectorize", image, tmp_path / "whole", *flags)
    run = subprocess.run(
        [sys.executable, "-m", "pvlight", "vectorize", image, tmp_path / "out", *flags],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert (run.returncode, "Traceback" in run.stderr) == (1, False)
    assert "free space" in run.stderr.splitlines()[-1]
    assert not list((tmp_path / "out").glob("[!.]*"))
    assert "Resuming" in command_line("vectorize", image, tmp_path / "out", *flags)
    assert results(tmp_path / "out") == results(tmp_path / "whole")


def test_work_that_is_in_use_or_damaged_is_named(job):
    interrupt(**job)
    (path,) = job["out"].glob(".pvlight-work/*.sqlite")
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(InputError, match="Another run"):
            vectorize(**job)
    path.write_bytes(b"nonsense" * 100)
    with pytest.raises(InputError, match="Delete that folder"):
        vectorize(**job)
