import shlex
import shutil

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_module
from lightning.pytorch.callbacks import Timer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pvlight import NotCalibratedError, load_calibration, load_segmenter
from pvlight.checkpoints.card import ModelCard
from pvlight.data.loading import DataSet, load_splits
from pvlight.jobs import train
from pvlight.jobs.settings import typed
from pvlight.training.module import SegmentationModule
from tests.helpers import SMALL_RUN, read_json, save_tiles

QUICK = [*SMALL_RUN, "--tta", "none"]


def test_it_writes_a_calibrated_checkpoint_of_plain_values_and_a_diagram_per_epoch(trained):
    assert sorted(path.name for path in trained.iterdir()) == [
        "best.ckpt",
        "config.yaml",
        "last.ckpt",
        "tensorboard",
    ]
    card = ModelCard.of(torch.load(trained / "best.ckpt", weights_only=True))
    assert (card.tile_size, card.gsd, card.group_pattern, card.synthetic) == (64, 0.2, "^([^-]+)-", True)
    for tta in ("none", "d4"):
        record = load_calibration(trained / "best.ckpt", tta)
        assert (record.tile_size, record.gsd, record.pixels) == (64, 0.2, 9 * 64 * 64)
    assert load_calibration(trained / "last.ckpt").gsd == 0.2
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert len(events.Images("val/reliability")) == len(events.Scalars("val/ece")) == 2


def test_the_last_step_and_the_callback_agree_on_the_best_epoch(trained):
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    ious = [one.value for one in events.Scalars("val/iou")]
    logged = events.Scalars("val/temperature")[ious.index(max(ious))].value
    assert load_calibration(trained / "best.ckpt").temperature == pytest.approx(logged, rel=1e-3)


def test_the_default_resnet50_stopped_mid_epoch_still_calibrates_and_vectorizes(pvlight, roofs, tmp_path):
    pvlight(
        "train",
        roofs,
        tmp_path,
        "--tta",
        "none",
        "model.pretrained=false",
        "trainer.max_steps=2",
        "device=cpu",
    )
    with pytest.raises(NotCalibratedError, match="no validation"):
        load_calibration(tmp_path / "last.ckpt")
    assert sum(p.numel() for p in load_segmenter(tmp_path / "best.ckpt").parameters()) > 25e6
    image = roofs / "test/images/test00-11.png"
    printed = pvlight(
        "vectorize", image, tmp_path, "--checkpoint", tmp_path / "best.ckpt", "--calibrate", "--gsd", 0.2
    )
    assert (
        read_json(tmp_path / "summary.json")["temperature"]
        == load_calibration(tmp_path / "best.ckpt").temperature
    )
    assert "synthetic" not in printed


def test_a_trained_model_is_never_overwritten_but_can_be_resumed(pvlight, refused, roofs, tmp_path):
    pvlight("train", roofs, tmp_path, *QUICK, "trainer.max_epochs=1", "trainer.limit_train_batches=2")
    assert "--resume" in refused("train", roofs, tmp_path, *QUICK)
    assert "another tile_size" in refused("train", roofs, tmp_path, *QUICK, "--resume", "--tile-size", 32)
    assert "than it had: trainer.max_epochs=1. " in pvlight(
        "train", roofs, tmp_path, *QUICK, "--resume", "trainer.max_epochs=2", "trainer.limit_train_batches=2"
    )
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 4


def test_init_starts_from_a_checkpoints_weights_architecture_and_gsd(pvlight, trained, tmp_path):
    settings = ["optimizer.learning_rate=0", "trainer.max_steps=1", "data.batch_size=2", "--tta", "none"]
    pvlight("train", save_tiles(tmp_path / "data"), tmp_path, "--init", trained / "best.ckpt", *settings)
    before, after = (load_segmenter(folder / "best.ckpt") for folder in (trained, tmp_path))
    assert all(map(torch.equal, before.parameters(), after.parameters()))
    assert not all(map(torch.equal, before.buffers(), after.buffers()))  # It was in training mode.
    card = ModelCard.of(torch.load(tmp_path / "best.ckpt"))
    assert (card.gsd, card.synthetic) == (0.2, False)


def test_the_learning_rate_decays_by_the_time_limit_if_that_comes_first(
    pvlight, roofs, tmp_path, monkeypatch
):
    def a_minute_a_step(timer, stage=None):
        return 60.0 * len(steps)

    steps, step = [], SegmentationModule.training_step

    def noted_step(module, *arguments):
        steps.append(module.optimizers().param_groups[0]["lr"])
        return step(module, *arguments)

    monkeypatch.setattr(Timer, "time_elapsed", a_minute_a_step)
    monkeypatch.setattr(SegmentationModule, "training_step", noted_step)
    settings = [
        "experiment=cpu",
        "model.pretrained=false",
        "data.crop_size=32",
        "trainer.max_time='00:00:10:00'",
    ]
    assert "used up trainer.max_time" in pvlight("train", roofs, tmp_path, *settings, "--tta", "none")
    assert steps[1:] == pytest.approx(1e-3 * (1 + np.cos(np.pi * np.arange(1, 10) / 10)) / 2)
    assert load_segmenter(tmp_path / "best.ckpt")(torch.rand(1, 3, 37, 50)).shape == (1, 1, 37, 50)


def test_gradients_can_be_clipped_in_mixed_precision(pvlight, roofs, tmp_path):
    settings = ["trainer.max_steps=1", "+trainer.gradient_clip_val=1", "--precision", "bf16"]
    pvlight("train", roofs, tmp_path, *QUICK, *settings)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 1


def test_the_gpu_experiment_trains_a_resnet50(pvlight, roofs, tmp_path):
    small = ["model.pretrained=false", "data.crop_size=32", "data.batch_size=2", "trainer.max_steps=1"]
    pvlight("train", roofs, tmp_path, "experiment=resnet50_gpu", *small, "--tta", "none")
    architecture = ModelCard.of(torch.load(tmp_path / "best.ckpt")).architecture
    assert (architecture.name, architecture.encoder) == ("unet", "tu-resnet50.a1_in1k")


def test_class_codes_and_a_suffix_train_and_the_next_command_reads_them_too(pvlight, refused, tmp_path):
    data = save_tiles(tmp_path / "data", ("train", "val", "test"), pv_value=211)
    for mask in list(data.glob("*/masks/*")):
        mask.rename(mask.with_stem(f"{mask.stem}_label"))
    command = ["train", data, tmp_path, *QUICK, "trainer.max_steps=1"]
    assert "data.mask_suffix=_label" in refused(*command)
    assert "0, 211" in refused(*command, "data.mask_suffix=_label")
    printed = pvlight(*command, "data.mask_suffix=_label", "data.positive_values=[211]")
    pvlight(*shlex.split(printed.split("Next\n")[1].splitlines()[0])[1:])
    assert read_json(tmp_path / "evaluation/evaluation.json")["positive_pixels"] == 2 * 16 * 24


def test_tiles_of_mixed_sizes_train_and_a_shared_group_warns(pvlight, tmp_path):
    data = save_tiles(tmp_path / "data", count=2, size=(45, 70))
    shutil.copytree(save_tiles(tmp_path / "other", count=1, size=(100, 33)), data, dirs_exist_ok=True)
    printed = pvlight("train", data, tmp_path, *QUICK, "trainer.max_epochs=1", "data.group_pattern='-(a)'")
    assert "(a) were also used for training" in printed
    for name in ("best.ckpt", "last.ckpt"):
        assert load_calibration(tmp_path / name).pixels == 45 * 70 + 100 * 33


def test_a_sweep_gives_each_trial_a_folder_and_returns_the_monitored_score(pvlight, tmp_path, monkeypatch):
    scores, run = [], train.run
    monkeypatch.setattr(train, "run", lambda cfg: scores.append(run(cfg)))
    monitor = ["callbacks.best.monitor=val/nll_calibrated", "callbacks.best.mode=min", "trainer.max_epochs=1"]
    pvlight(
        "train", save_tiles(tmp_path / "data"), tmp_path / "sweep", "--multirun", "seed=1,2", *QUICK, *monitor
    )
    assert scores[0] != scores[1]
    for trial, score in enumerate(scores):
        assert (tmp_path / "sweep" / str(trial) / "best.ckpt").is_file()
        events = EventAccumulator(str(tmp_path / "sweep" / str(trial) / "tensorboard")).Reload()
        assert score == events.Scalars("val/nll_calibrated")[0].value


@pytest.mark.parametrize(("name", "gsd", "groups"), [("california", 0.3, 49), ("south-tyrol", 0.137, 3)])
def test_the_experiments_fit_their_real_data(pvlight, real_data, tmp_path, name, gsd, groups):
    with initialize_config_module("pvlight.conf", version_base="1.3"):
        cfg = compose("train", [f"experiment={name.replace('-', '_')}_cpu", "data.root=x", "out=x"])
    data = typed(train.TrainSettings, cfg).data
    tiles = load_splits(DataSet(real_data / name, data.gsd, data.group_pattern), ["val"])["val"]
    assert (train.typical_gsd(tiles), len({tile.group for tile in tiles})) == (gsd, groups)
    assert 0.005 < sum(tile.positive_pixels for tile in tiles) / sum(tile.pixels for tile in tiles) < 0.03
