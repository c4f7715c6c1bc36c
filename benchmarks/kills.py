"""Kill each command at random moments, and see what its folder holds afterwards.

python -m benchmarks.kills CHECKPOINT [--kills N]

Each run writes over an earlier result in which a file was edited. It is killed N times at any moment, and N
times after it has begun to write. The checkpoint is only exported, so a tiny one is best. This needs `fork`.
"""

import argparse
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

import numpy as np
from rasterio import Affine
from tabulate import tabulate

import pvlight
from benchmarks.vectorize import save
from pvlight.cli import main
from pvlight.files import file_sha256
from pvlight.folders import HIDDEN, reading

EDIT = b"\nan edit by the user"


def start(words: list[str]) -> int:
    """Run a command in a child that has its modules loaded already, so that no kill hits only the imports."""
    if pid := os.fork():
        return pid
    try:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        main(words)
        os._exit(0)
    finally:
        os._exit(1)


def wait_until_it_writes(pid: int, out: Path) -> None:
    while not (out / HIDDEN / "staged").exists():
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return
        time.sleep(0.001)


def hashes(folder: Path) -> dict[str, str]:
    return {path.name: file_sha256(path) for path in folder.iterdir() if path.is_file()}


def outcome(out: Path, earlier: dict[str, str], new: dict[str, str], edited: str) -> str:
    """Say which result is there. A file with a time in it differs in each run, so it need only be new."""
    found = hashes(out)
    if earlier[edited] not in found.values():
        return "edit lost"
    if found == earlier:
        return "earlier"
    changing = [name for name in new if new[name] != earlier.get(name)]
    is_new = found.keys() == new.keys() and all(found[name] != earlier.get(name) for name in changing)
    return "new" if is_new else "neither"


def kill_often(first: list[str], second: list[str], edited: str, kills: int) -> Counter:
    out, rng, outcomes = Path("out"), random.Random(0), Counter()
    assert os.waitpid(start(first), 0)[1] == 0
    (out / edited).write_bytes((out / edited).read_bytes() + EDIT)
    earlier, backup = hashes(out), shutil.copytree(out, "earlier")

    began, pid = time.perf_counter(), start(second)
    wait_until_it_writes(pid, out)
    writing = time.perf_counter()
    assert os.waitpid(pid, 0)[1] == 0
    ended, new = time.perf_counter(), hashes(out)

    for is_writing in [False] * kills + [True] * kills:
        shutil.rmtree(out)
        shutil.copytree(backup, out)
        pid = start(second)
        if is_writing:
            wait_until_it_writes(pid, out)
        time.sleep(rng.uniform(0, ended - (writing if is_writing else began)))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        result = outcome(out, earlier, new, edited)
        if result == "neither":
            with reading(out):
                result = f"{outcome(out, earlier, new, edited)}, once it is opened"
        outcomes[result] += 1
    shutil.rmtree(out)
    shutil.rmtree(backup)
    return outcomes


def run(checkpoint: Path, kills: int) -> None:
    mask = np.tile(np.pad(np.ones((8, 16), np.uint8), [(16, 16), (12, 12)]), (1, 10, 10))
    pv_map = pvlight.vectorize(
        save(Path("mask.tif"), mask, Affine(0.5, 0, 680_000, 0, -0.5, 5.4e6)), mask=True
    )
    pv_map.write("map")
    for name, kept in (("right", 1.0), ("poor", 0.7)):
        review = pvlight.draw_sample(pv_map)
        review.plots["checked"], review.arrays = True, review.arrays.sample(frac=kept, random_state=0)
        review.write(name)
    pvlight.export(checkpoint, "warm")

    commands = {
        "vectorize": ("vectorize mask.tif out --mask --format csv", " --tilt 10"),
        "measure": ("measure map/arrays.geojson out --format csv", " --tilt 10"),
        "estimate": ("estimate map right out --format csv", " review=poor"),
    }
    rows = []
    for name, (words, change) in commands.items():
        rows.append({"": name, **kill_often(words.split(), (words + change).split(), "arrays.csv", kills)})
    export = ["export", str(checkpoint), "out"]
    rows.append({"": "export", **kill_often(export, [*export, "--probabilities"], "model.onnx", kills)})
    print(tabulate(rows, "keys", missingval="0"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--kills", type=int, default=20)
    arguments = parser.parse_args()
    checkpoint = arguments.checkpoint.absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        run(checkpoint, arguments.kills)
