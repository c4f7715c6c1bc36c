import logging
import shlex
import shutil
import tempfile
from dataclasses import asdict

import numpy as np
import pytest
import torch
from hydra import compose, initialize_config_dir, initialize_config_module
from lightning.pytorch.callbacks import Timer
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pvlight
from pvlight import InputError, NotCalibratedError, PvlightWarning, load_calibration, load_segmenter
from pvlight.checkpoints.card import ModelCard
from pvlight.cli import commands
from pvlight.data.dataset import DataSet, load_splits, typical_gsd
from pvlight.models.settings import ModelSettings
from pvlight.training.config import compose_config, quoted, typed
from pvlight.training.module import SegmentationModule
from pvlight.training.settings import TrainSettings
from tests.helpers import TINY_CHECKPOINT, read_json, save_tiles
from tests.training.settings import QUICK

pytestmark = pytest.mark.usefixtures("no_charts")  # The session's `trained` run is made first, and has them.

FINE_TUNING = [
    f"init={quoted(str(TINY_CHECKPOINT))}",
    "trainer.max_steps=1",
    "data.batch_size=2",
    "tta=none",
    "logger=csv",
]


def test_it_writes_a_calibrated_checkpoint_of_plain_values_and_a_diagram_per_epoch(trained):
    assert sorted(path.name for path in trained.glob("[!.]*")) == [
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


def test_the_default_resnet50_stopped_mid_epoch_still_calibrates_and_vectorizes(roofs, tmp_path):
    settings = [
        "tta=none",
        "model.pretrained=false",
        "trainer.max_steps=1",
        "data.batch_size=2",
        "device=cpu",
    ]
    settings += ["optimizer=sgd", "optimizer.momentum=0"]  # This keeps the checkpoints small.
    model = pvlight.train(roofs, tmp_path, settings)
    with pytest.raises(NotCalibratedError, match="no validation"):
        load_calibration(tmp_path / "last.ckpt")
    assert sum(p.numel() for p in load_segmenter(tmp_path / "best.ckpt").parameters()) > 25e6
    assert model.record == load_calibration(tmp_path / "best.ckpt")
    image = roofs / "test/images/test00-11.png"
    summary = pvlight.vectorize(image, tmp_path / "best.ckpt", calibrate=True, gsd=0.2).summary
    assert summary["temperature"] == model.record.temperature
    assert summary["checkpoint_sha256"] == model.sha256
    assert not any("synthetic" in warning for warning in summary["warnings"])


def test_a_trained_model_is_never_overwritten_but_can_be_resumed(tiles, tmp_path):
    settings = [*QUICK, "trainer.limit_train_batches=2", "data.crop_size=32"]
    pvlight.train(tiles, tmp_path, [*settings, "trainer.max_epochs=1"])
    with pytest.raises(InputError, match="--resume"):
        pvlight.train(tiles, tmp_path, QUICK)
    with pytest.raises(InputError, match="another tile_size"):
        pvlight.train(tiles, tmp_path, [*QUICK, "resume=true", "tile_size=32"])
    with pytest.warns(PvlightWarning, match=r"than it had: trainer\.max_epochs=1\. "):
        pvlight.train(tiles, tmp_path, [*settings, "resume=true", "trainer.max_epochs=2"])
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 4


def test_init_starts_from_a_checkpoints_weights_architecture_and_gsd(command_line, tmp_path):
    settings = ["optimizer.learning_rate=0", "trainer.max_steps=1", "data.batch_size=2", "--tta", "none"]
    command_line("train", save_tiles(tmp_path / "data"), tmp_path, "--init", TINY_CHECKPOINT, *settings)
    before, after = map(load_segmenter, (TINY_CHECKPOINT, tmp_path / "best.ckpt"))
    assert all(map(torch.equal, before.parameters(), after.parameters()))
    assert not all(map(torch.equal, before.buffers(), after.buffers()))  # It was in training mode.
    card = ModelCard.of(torch.load(tmp_path / "best.ckpt"))
    assert (card.gsd, card.synthetic) == (0.2, False)


def test_without_a_folder_it_leaves_no_file_and_returns_a_model_that_can_be_saved(
    roofs, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model = pvlight.train(roofs, overrides=FINE_TUNING)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    model.save("kept.ckpt")
    assert load_calibration("kept.ckpt") == model.record
    assert (
        pvlight.evaluate(roofs, model).summary["threshold"]
        == pvlight.evaluate(roofs, "kept.ckpt").summary["threshold"]
    )


def test_it_trains_inside_a_users_own_hydra_app_which_still_composes_afterwards(roofs, tmp_path):
    (tmp_path / "train.yaml").write_text("mine: 1")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert pvlight.train(roofs, overrides=FINE_TUNING).record.pixels == 9 * 64 * 64
        assert compose("train") == {"mine": 1}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_epoch=3", "max_epoch"),
        ("data.batch_size=many", "data.batch_size"),
        ("model=unet", "deeplabv3plus_resnet18"),
        ("+tilesize=3", "tilesize"),
        ("seed=1,2", "seed=1,2"),
        ("--resume", "--resume"),
    ],
)
def test_a_bad_override_is_an_input_error_and_leaves_nothing(tiles, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        pvlight.train(tiles, tmp_path / "run", [override])
    assert not (tmp_path / "run").exists()


def test_the_learning_rate_decays_by_the_time_limit_if_that_comes_first(roofs, tmp_path, monkeypatch, caplog):
    def a_minute_a_step(timer, stage=None):
        return 60.0 * len(steps)

    steps, step = [], SegmentationModule.training_step

    def noted_step(module, *arguments):
        steps.append(module.optimizers().param_groups[0]["lr"])
        return step(module, *arguments)

    monkeypatch.setattr(Timer, "time_elapsed", a_minute_a_step)
    monkeypatch.setattr(SegmentationModule, "training_step", noted_step)
    settings = [
        *QUICK,
        "optimizer.learning_rate=1e-3",
        "data.crop_size=32",
        "trainer.max_time='00:00:10:00'",
    ]
    with caplog.at_level(logging.INFO, "pvlight"):
        pvlight.train(roofs, tmp_path, [*settings, "tta=none"])
    assert "stopped at trainer.max_time" in caplog.text
    assert steps[1:] == pytest.approx(1e-3 * (1 + np.cos(np.pi * np.arange(1, 10) / 10)) / 2)
    assert load_segmenter(tmp_path / "best.ckpt")(torch.rand(1, 3, 37, 50)).shape == (1, 1, 37, 50)


@pytest.mark.parametrize(("share", "updates"), [(0, 2), (0.5, 3), (1, 6)])
def test_batch_norms_keep_their_statistics_after_a_share_of_the_run_and_across_validations(
    tiles, tmp_path, monkeypatch, share, updates
):
    monkeypatch.setattr("pvlight.training.module._SETTLED_BATCHES", 2)
    settings = [
        "trainer.max_epochs=2",
        "trainer.limit_train_batches=3",
        "data.crop_size=32",
        f"freeze_norms_after={share}",
    ]
    pvlight.train(tiles, tmp_path, [*QUICK, *settings])
    weights = torch.load(tmp_path / "last.ckpt")["state_dict"]
    assert weights["segmenter.network.decoder.blocks.0.conv1.1.num_batches_tracked"] == updates


def test_the_encoder_has_its_own_learning_rate_which_a_resumed_run_keeps(tiles, tmp_path):
    pvlight.train(tiles, tmp_path, [*FINE_TUNING, "encoder_lr_factor=0"])
    before, after = (load_segmenter(path).network for path in (TINY_CHECKPOINT, tmp_path / "best.ckpt"))
    assert all(map(torch.equal, before.encoder.parameters(), after.encoder.parameters()))
    assert not all(map(torch.equal, before.decoder.parameters(), after.decoder.parameters()))
    with pytest.raises(InputError, match="another encoder_lr_factor"):
        pvlight.train(tiles, tmp_path, [*FINE_TUNING, "resume=true"])


def test_the_model_settings_have_the_defaults_of_the_default_model():
    assert asdict(ModelSettings()) == OmegaConf.to_container(compose_config("train", []).model)


def test_gradients_can_be_clipped_in_mixed_precision(tiles, tmp_path):
    settings = ["trainer.max_steps=1", "+trainer.gradient_clip_val=1", "precision=bf16"]
    pvlight.train(tiles, tmp_path, [*QUICK, *settings])
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 1


def test_the_gpu_experiment_trains_a_resnet50(tiles):
    small = ["model.pretrained=false", "data.crop_size=32", "data.batch_size=2", "trainer.max_steps=1"]
    small += ["model.decoder_channels=[8,8,8]", "tta=none"]
    architecture = pvlight.train(tiles, overrides=["experiment=resnet50_gpu", *small]).card.architecture
    assert (architecture.name, architecture.encoder) == ("unet", "tu-resnet50.a1_in1k")


def test_class_codes_and_a_suffix_train_and_the_next_command_reads_them_too(command_line, refused, tmp_path):
    data = save_tiles(tmp_path / "data", ("train", "val", "test"), pv_value=211)
    for mask in list(data.glob("*/masks/*")):
        mask.rename(mask.with_stem(f"{mask.stem}_label"))
    command = ["train", data, tmp_path, *QUICK, "trainer.max_steps=1"]
    assert "data.mask_suffix=_label" in refused(*command)
    assert "0, 211" in refused(*command, "data.mask_suffix=_label")
    printed = command_line(*command, "data.mask_suffix=_label", "data.positive_values=[211]")
    command_line(*shlex.split(printed.split("Next\n")[1].splitlines()[0])[1:])
    assert read_json(tmp_path / "evaluation/evaluation.json")["positive_pixels"] == 2 * 16 * 24


def test_tiles_of_mixed_sizes_train_and_a_shared_group_warns(tmp_path):
    data = save_tiles(tmp_path / "data", count=2, size=(45, 70))
    shutil.copytree(save_tiles(tmp_path / "other", count=1, size=(100, 33)), data, dirs_exist_ok=True)
    with pytest.warns(PvlightWarning, match=r"\(a\) were also used for training"):
        pvlight.train(data, tmp_path, [*QUICK, "trainer.max_epochs=1", "data.group_pattern='-(a)'"])
    for name in ("best.ckpt", "last.ckpt"):
        assert load_calibration(tmp_path / name).pixels == 45 * 70 + 100 * 33


def test_a_sweep_gives_each_trial_a_folder_and_returns_the_monitored_score(
    command_line, tmp_path, monkeypatch
):
    scores, run = [], commands.run_train
    monkeypatch.setattr(commands, "run_train", lambda cfg: scores.append(run(cfg)))
    monitor = ["callbacks.best.monitor=val/nll_calibrated", "callbacks.best.mode=min", "trainer.max_epochs=1"]
    command_line(
        "train",
        save_tiles(tmp_path / "data"),
        tmp_path / "sweep",
        "--multirun",
        "seed=1,2",
        *QUICK,
        *monitor,
        "logger=tensorboard",
    )
    assert scores[0] != scores[1]
    for trial, score in enumerate(scores):
        assert (tmp_path / "sweep" / str(trial) / "best.ckpt").is_file()
        events = EventAccumulator(str(tmp_path / "sweep" / str(trial) / "tensorboard")).Reload()
        assert score == events.Scalars("val/nll_calibrated")[0].value


@pytest.mark.parametrize(("name", "gsd", "groups"), [("california", 0.3, 49), ("south-tyrol", 0.137, 3)])
def test_the_experiments_fit_their_real_data(real_data, tmp_path, name, gsd, groups):
    with initialize_config_module("pvlight.conf", version_base="1.3"):
        cfg = compose("train", [f"experiment={name.replace('-', '_')}_cpu", "data.root=x", "out=x"])
    data = typed(TrainSettings, cfg).data
    tiles = load_splits(DataSet(real_data / name, data.gsd, data.group_pattern), ["val"])["val"]
    assert (typical_gsd(tiles), len({tile.group for tile in tiles})) == (gsd, groups)
    assert 0.005 < sum(tile.positive_pixels for tile in tiles) / sum(tile.pixels for tile in tiles) < 0.03
