"""The config groups of ``train``, and a user's own additions to them."""

import shlex
import sys
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import loggers

import pvlight
from pvlight import InputError
from pvlight.training.config import compose_config, config_errors
from tests.training.settings import QUICK

ONE_STEP = [
    *QUICK,
    "trainer.limit_train_batches=1",
    "trainer.max_epochs=1",
    "trainer.enable_progress_bar=false",
]


@pytest.mark.usefixtures("no_charts")
def test_an_optimizer_group_takes_the_released_keys_and_any_other_argument(tiles, tmp_path):
    settings = ["optimizer=sgd", "optimizer.learning_rate=0.03", "+optimizer.nesterov=true"]
    pvlight.train(tiles, tmp_path, [*ONE_STEP, *settings])
    (group,) = torch.load(tmp_path / "last.ckpt")["optimizer_states"][0]["param_groups"]
    assert (group["initial_lr"], group["momentum"], group["nesterov"]) == (0.03, 0.9, True)
    with pytest.raises(InputError, match="another optimizer"):
        pvlight.train(tiles, tmp_path, [*ONE_STEP, "resume=true"])


@pytest.mark.usefixtures("no_charts")
def test_early_stopping_ends_a_run_that_does_not_improve(tiles, tmp_path):
    settings = ["callbacks=early_stopping", "callbacks.early_stopping.patience=1", "trainer.max_epochs=9"]
    pvlight.train(tiles, tmp_path, [*ONE_STEP, *settings, "callbacks.early_stopping.min_delta=1"])
    assert torch.load(tmp_path / "last.ckpt")["epoch"] == 1


def test_mlflow_logs_to_a_folder_of_the_run(tiles, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    pvlight.train(tiles, "run", [*ONE_STEP, "logger=mlflow"])
    assert list((tmp_path / "run" / "mlruns").rglob("reliability*.png"))
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_wandb_gets_its_settings_and_the_charts(tiles, tmp_path, monkeypatch):
    class StandIn(loggers.CSVLogger):
        def __init__(self, save_dir, **settings):
            super().__init__(save_dir)
            seen.settings = settings

        def log_image(self, key, images, step):
            seen.charts.append(key)

    seen = SimpleNamespace(charts=[])
    monkeypatch.setattr(loggers, "WandbLogger", StandIn)
    pvlight.train(tiles, tmp_path, [*ONE_STEP, "logger=wandb", "logger.offline=true"])
    assert seen.settings == {"project": "pvlight", "name": None, "offline": True}
    assert seen.charts == ["val/reliability", "val/thresholds"]


def test_a_loss_of_ones_own_gets_the_documented_arguments(tiles, tmp_path, monkeypatch):
    class Own(torch.nn.Module):
        def __init__(self, ignore_index, scale):
            super().__init__()
            seen.append((ignore_index, scale))

        def forward(self, logits, target):
            seen.append((logits.shape, target.shape, target.dtype))
            return logits.mean()

    seen = []
    monkeypatch.setitem(sys.modules, "own_losses", SimpleNamespace(Own=Own))
    pvlight.train(tiles, tmp_path, [*ONE_STEP, "~loss", "+loss._target_=own_losses.Own", "+loss.scale=3"])
    assert seen[:2] == [(255, 3), ((2, 1, 64, 64), (2, 64, 64), torch.uint8)]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss._target_=torch.nn.BCEWithLogitsLoss", "ignore_index=255"),
        ("+optimizer.lr=0.1", "optimizer.learning_rate"),
        ("optimizer.learning_rate=fast", "must be a number"),
        ("+optimizer.momentum=0.9", "AdamW refuses.*momentum"),
        ("out='memory://run'", "local folder"),
    ],
)
def test_a_setting_that_cannot_work_is_named_and_leaves_nothing(tiles, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        pvlight.train(tiles, tmp_path / "run", [*ONE_STEP, override])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("path", ["epoch=4-step=100.ckpt", "a (1)/$x's=2.ckpt"])
def test_an_override_that_hydra_cannot_read_is_shown_with_quotes_that_work(path):
    with pytest.raises(InputError, match="pretrained=") as refusal, config_errors():
        compose_config("train", [f"model.pretrained={path}"])
    cure = shlex.split(str(refusal.value).rpartition("keeps: ")[2])
    assert compose_config("train", cure).model.pretrained == path


def test_the_command_takes_a_folder_of_ones_own_config_groups(command_line, refused, tiles, tmp_path):
    (tmp_path / "my conf" / "loss").mkdir(parents=True)
    dice = "_target_: segmentation_models_pytorch.losses.DiceLoss\nmode: binary\n"
    (tmp_path / "my conf" / "loss" / "dice.yaml").write_text(dice)
    command_line(
        "train", tiles, tmp_path / "run", "--config-dir", tmp_path / "my conf", "loss=dice", *ONE_STEP
    )
    assert "DiceLoss" in (tmp_path / "run" / "config.yaml").read_text()
    assert "nowhere" in refused("train", tiles, tmp_path / "other", "--config-dir", tmp_path / "nowhere")
