"""Two real processes count every validation pixel exactly once."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pvlight import CalibrationCallback, CalibrationRecord, load_calibration
from pvlight.calibration.tallies import fit_record
from tests.callback import two_ranks
from tests.callback.toy import loader
from tests.helpers import counts_of, reference_errors, save_tiles
from tests.training.settings import NETWORK

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, "-m", two_ranks.__name__, folder], cwd=ROOT, check=True, timeout=300)
    return folder


def assert_record_of_one_process(path, samples):
    record = load_calibration(path)
    counts = counts_of(*loader(samples).dataset.tensors)
    place = {"tta": "none", "tile_size": 32, "gsd": None, "method": "temperature"}
    assert record.pixels == samples * 24 * 32
    assert record.methods == fit_record(counts, fingerprint="", **place).methods


def test_ddp_gives_the_counts_of_one_process(results):
    for samples, batch_size in two_ranks.SAMPLES_AND_BATCH_SIZES:
        logits, target = loader(samples).dataset.tensors
        seen = torch.load(results / f"{samples}-{batch_size}" / "seen.pt")
        ece, _ = reference_errors(logits.sigmoid(), target)
        assert seen["val/ece"] == pytest.approx(ece, abs=1e-7)
        assert_record_of_one_process(results / f"{samples}-{batch_size}" / "best.ckpt", samples)
    assert seen["own_ece"] == pytest.approx(ece, abs=1e-7)  # The metric syncs by itself, too.


def test_two_ranks_hold_the_same_fit_of_each_task_as_one_process(results, tmp_path):
    for case, (task, shape) in enumerate(two_ranks.TASKS_AND_SHAPES):
        first, second = (torch.load(results / f"{case}-{rank}.pt") for rank in (0, 1))
        record, figures = two_ranks.validated_and_tested(tmp_path, task, shape)
        assert first == second
        assert first["record"]["pixels"] == record.pixels
        temperature = CalibrationRecord.from_dict(first["record"]).temperature
        assert temperature == pytest.approx(record.temperature, rel=5e-4)
        for name in ("val/ece", "val/nll", "val/iou", "test/ece", "test/dice"):
            assert first["figures"][name] == pytest.approx(figures[name], abs=1e-6)
        assert first["figures"]["test/ece_calibrated"] == pytest.approx(
            figures["test/ece_calibrated"], abs=1e-4
        )


@pytest.mark.parametrize(("task", "method"), [("multiclass", "bias"), ("binary", "platt")])
def test_two_ranks_make_the_choice_of_one_process(results, tmp_path, task, method):
    first, second = (torch.load(results / f"{task}-{rank}.pt") for rank in (0, 1))
    alone = two_ranks.chosen(tmp_path, task)
    assert first == second
    assert (first["method"], first["chosen_because"]) == (method, alone.chosen_because)
    assert first["methods"][method]["thresholds"] == alone.methods[method].thresholds
    for name, value in alone.methods[method].parameters.items():
        assert first["methods"][method]["parameters"][name] == pytest.approx(value, abs=5e-3)


def test_the_workers_of_ddp_spawn_can_be_sent_the_callback_and_write_its_record(results):
    callback = CalibrationCallback(method="platt", logits_from="net")
    assert pickle.loads(pickle.dumps(callback)).state_key == callback.state_key
    assert_record_of_one_process(results / "workers" / "best.ckpt", 3)


def test_the_command_line_trains_on_two_ranks_into_one_folder(tmp_path):
    save_tiles(tmp_path / "my ${tiles}, [a]=b", count=3)
    command = [
        Path(sys.executable).with_name("pvlight"),
        "train",
        "my ${tiles}, [a]=b",
        "out=put",
        "--tta",
        "none",
    ]
    settings = [*NETWORK, "model.pretrained=false", "data.batch_size=2", "device=cpu", "precision=32"]
    settings += ["trainer=ddp", "trainer.devices=2", "trainer.max_epochs=1", "trainer.max_time='00:01:00:00'"]
    subprocess.run([*command, *settings], cwd=tmp_path, check=True, timeout=300)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my ${tiles}, [a]=b", "out=put"]
    by_ranks, alone = (load_calibration(tmp_path / "out=put" / name) for name in ("last.ckpt", "best.ckpt"))
    assert (by_ranks.pixels, by_ranks.positive_pixels) == (3 * 64 * 64, 3 * 16 * 24)
    assert by_ranks.temperature == pytest.approx(alone.temperature, rel=1e-3)
