"""A run's folder, and going on after it was stopped."""

import shutil

import pytest
import torch

import pvlight
from pvlight import InputError, PvlightWarning
from pvlight.training.module import SegmentationModule
from tests.helpers import TINY_CHECKPOINT
from tests.training.test_train_config import ONE_STEP

pytestmark = pytest.mark.usefixtures("no_charts")

TWO_EPOCHS = [*ONE_STEP, "trainer.max_epochs=2"]


def test_a_second_training_is_refused_while_the_first_runs(tiles, tmp_path, monkeypatch):
    def start_another(module):
        with pytest.raises(InputError, match="Another training is running"):
            pvlight.train(tiles, tmp_path, [*ONE_STEP, "seed=1"])
        refused.append(True)

    refused = []
    monkeypatch.setattr(SegmentationModule, "on_train_start", start_another)
    pvlight.train(tiles, tmp_path, ONE_STEP)
    assert refused
    assert "seed: 0" in (tmp_path / "config.yaml").read_text()


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_run_that_was_killed_before_its_first_last_checkpoint_resumes(tiles, tmp_path, monkeypatch, epochs):
    def kill(module):
        (tmp_path / ".partial-1").mkdir()
        (tmp_path / ".training.lock").touch()
        raise MemoryError

    settings = [*ONE_STEP, f"trainer.max_epochs={epochs}"]
    with monkeypatch.context() as patch, pytest.raises(MemoryError):  # noqa: PT012
        patch.setattr(SegmentationModule, "on_train_epoch_end", kill)
        pvlight.train(tiles, tmp_path, settings)
    assert not (tmp_path / "last.ckpt").exists()
    with pytest.raises(InputError, match="--resume"):
        pvlight.train(tiles, tmp_path, settings)
    assert pvlight.train(tiles, tmp_path, [*settings, "resume=true"]).record.groups
    assert max(torch.load(path)["global_step"] for path in tmp_path.glob("*.ckpt")) == epochs
    assert [path.name for path in tmp_path.glob(".*")] == [".pvlight"]


def test_a_run_that_was_moved_resumes_and_keeps_its_better_checkpoint(tiles, tmp_path):
    # The step only grows, so by this monitor the first epoch stays the best.
    settings = [*ONE_STEP, "callbacks.best.monitor=step", "callbacks.best.mode=min"]
    pvlight.train(tiles, tmp_path / "here", settings)
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    with pytest.warns(PvlightWarning, match=r"than it had: trainer\.max_epochs=1\. "):
        pvlight.train(tiles, moved, [*settings, "trainer.max_epochs=2", "resume=true"])
    assert [torch.load(moved / name)["global_step"] for name in ("best.ckpt", "last.ckpt")] == [1, 2]


def test_a_users_own_config_in_the_folder_is_kept(tiles, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    with pytest.warns(PvlightWarning, match="config.yaml as config.edited-1.yaml"):
        pvlight.train(tiles, tmp_path, ONE_STEP)
    assert (tmp_path / "config.edited-1.yaml").read_text() == "mine: 1"


def test_a_model_without_the_state_of_a_run_points_to_init(tiles, tmp_path):
    pvlight.load_model(TINY_CHECKPOINT).save(tmp_path / "best.ckpt")
    with pytest.raises(InputError, match="--init"):
        pvlight.train(tiles, tmp_path, [*ONE_STEP, "resume=true"])


def test_the_optimizer_state_of_another_device_gives_the_same_next_step(tiles, tmp_path):
    def resumed_weights(folder):
        folder.mkdir()
        torch.save(checkpoint, folder / "last.ckpt")
        # With steps to spare, the learning rate is not yet 0.
        pvlight.train(tiles, folder, [*TWO_EPOCHS, "trainer.max_epochs=3", "resume=true"])
        return torch.load(folder / "last.ckpt")["state_dict"]

    pvlight.train(tiles, tmp_path / "run", ONE_STEP)
    checkpoint = torch.load(tmp_path / "run" / "last.ckpt")
    here = resumed_weights(tmp_path / "here")
    (state,) = checkpoint["optimizer_states"]
    for moments in state["state"].values():  # An accelerator does not use channels last.
        moments.update({key: value.contiguous() for key, value in moments.items()})
    for fused in (True, None):
        state["param_groups"][0]["fused"] = fused
        torch.testing.assert_close(resumed_weights(tmp_path / f"fused-{fused}"), here)
