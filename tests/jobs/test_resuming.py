import os
import resource
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from pvlight.mapping.store import Store
from tests.helpers import blobs, results, save_raster, save_sheets, save_stub_checkpoint

PHOTO = np.repeat((220 - 190 * blobs()).astype(np.uint8)[None], 3, axis=0)
# Kills itself some Python calls into the mapping, in whatever it is then doing.
KILLED = """
import os, sys, threading
from pvlight.cli import main
from pvlight.jobs import vectorize

calls, open_store = int(sys.argv[1]), vectorize.open_store

def count(frame, event, argument):
    global calls
    if "pvlight" in frame.f_code.co_filename and (calls := calls - 1) == 0:
        os.kill(os.getpid(), 9)

def watched(*arguments):
    threading.setprofile(count)
    sys.setprofile(count)
    return open_store(*arguments)

vectorize.open_store = watched
main(sys.argv[2:])
"""


@pytest.fixture
def interrupted(pvlight, monkeypatch):
    """Runs a command up to a Ctrl-C after its tenth block."""

    def run(*arguments):
        save = Store.save

        def save_some(self, result):
            if len(self) == 10:
                raise KeyboardInterrupt
            save(self, result)

        with monkeypatch.context() as patch:
            patch.setattr(Store, "save", save_some)
            with pytest.raises(SystemExit, match="130"):
                pvlight(*arguments)

    return run


@pytest.fixture
def command(wary, tmp_path):
    sheets = save_sheets(tmp_path / "sheets", PHOTO)
    return ["vectorize", sheets, tmp_path / "out", *wary.flags, "--block-size", 64]


def test_after_ctrl_c_the_same_command_goes_on_and_leaves_only_its_results(
    pvlight, interrupted, command, wary
):
    out = command[2]
    pvlight(*command)
    whole, views = results(out), sum(wary.calls)
    interrupted(*command)
    wary.calls.clear()
    assert "10 of 15 blocks are already done" in pvlight(*command)
    assert results(out) == whole
    assert sum(wary.calls) < views
    assert sorted(path.name for path in out.iterdir()) == ["arrays.geojson", "overlay.png", "summary.json"]


@pytest.mark.parametrize(
    "change",
    [
        ["--threshold", 0.7],
        ["--method", "platt"],
        ["--tta", "none"],
        ["--no-calibrate"],
        ["--bands", "3,2,1"],
        ["--outline", "traced"],
        ["--min-area", 0.1],
        ["--probabilities"],
        ["--precision", "bf16"],
        "checkpoint",
        "pixels",
    ],
)
def test_work_of_another_setting_checkpoint_or_input_is_not_reused(
    pvlight, interrupted, command, wary, change
):
    interrupted(*command)
    if change == "checkpoint":
        save_stub_checkpoint(wary.checkpoint, temperature=0.7)
    elif change == "pixels":  # With the same sizes and times, as `cp -p` would leave them.
        before = {path: path.stat() for path in command[1].iterdir()}
        save_sheets(command[1], PHOTO[:, ::-1])
        for path, stat in before.items():
            os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    printed = pvlight(*command, *(change if isinstance(change, list) else []))
    assert "10 saved blocks are of another" in printed
    assert "Resuming" not in printed


def test_a_run_killed_at_random_moments_ends_with_the_uninterrupted_result(pvlight, tmp_path):
    image, flags = (
        save_raster(tmp_path / "a.tif", blobs()),
        ["--mask", "--block-size", "24", "--probabilities"],
    )
    pvlight("vectorize", image, tmp_path / "whole", *flags)
    arguments = ["vectorize", image, tmp_path / "out", *flags]
    for calls in np.random.default_rng(0).integers(2_000, 12_000, 4):
        run = subprocess.run([sys.executable, "-c", KILLED, str(calls), *arguments], capture_output=True)
        assert run.returncode == -signal.SIGKILL
    assert "Resuming" in pvlight(*arguments)
    for path in (tmp_path / "whole").iterdir():
        assert (tmp_path / "out" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("room", [60_000, 900_000])
def test_a_full_disk_is_one_line_and_loses_no_finished_block(pvlight, tmp_path, room):
    field = np.pad(blobs(), (0, 400)) + np.random.default_rng(0).random((550, 610), np.float32) / 1e4
    flags = ["--mask", "--block-size", "64", "--probabilities"]
    image = save_raster(tmp_path / "a.tif", field)
    pvlight("vectorize", image, tmp_path / "whole", *flags)
    run = subprocess.run(
        [sys.executable, "-m", "pvlight", "vectorize", image, tmp_path / "out", *flags],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert (run.returncode, "Traceback" in run.stderr) == (1, False)
    assert "free space" in run.stderr.splitlines()[-1]
    assert not list((tmp_path / "out").glob("[!.]*"))
    assert "Resuming" in pvlight("vectorize", image, tmp_path / "out", *flags)
    assert results(tmp_path / "out") == results(tmp_path / "whole")


def test_work_that_is_in_use_or_damaged_is_named(interrupted, refused, command):
    interrupted(*command)
    (path,) = command[2].glob(".pvlight-work/*.sqlite")
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert "Another run" in refused(*command)
    path.write_bytes(b"nonsense" * 100)
    assert "Delete that folder" in refused(*command)
