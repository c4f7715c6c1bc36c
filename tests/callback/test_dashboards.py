import pytest
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import (
    parse_experiment_plugin_data,
    parse_session_start_info_plugin_data,
)

from pvlight import CalibrationCallback
from pvlight.errors import PvlightWarning
from tests.callback.toy import Toy, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def fit(folder, logger):
    module, runner = Toy(), trainer(folder, CalibrationCallback(), logger=logger)
    module.hparams["width"] = 3
    runner.fit(module, loader(), loader())
    return runner


def test_tensorboard_gets_diagrams_per_epoch_a_layout_and_hyperparameters(tmp_path):
    runner = fit(tmp_path, TensorBoardLogger(tmp_path))
    events = EventAccumulator(runner.logger.log_dir).Reload()
    for tag in ("val/reliability", "val/thresholds"):
        assert [image.step for image in events.Images(tag)] == [4, 8]
    assert events.Scalars("val/iou")[-1].value == runner.callback_metrics["val/iou"]
    layout = Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    assert layout.category[0].chart[0].multiline.tag == ["^val/ece$", "^val/ece_calibrated$"]
    plugin = events.PluginTagToContent("hparams")
    tags = {
        info.name.tag for info in parse_experiment_plugin_data(plugin["_hparams_/experiment"]).metric_infos
    }
    assert {"val/iou", "val/temperature"} <= tags <= set(events.Tags()["scalars"])
    assert (
        parse_session_start_info_plugin_data(plugin["_hparams_/session_start_info"])
        .hparams["width"]
        .number_value
        == 3
    )


def test_any_other_logger_gets_pictures_in_its_folder(tmp_path):
    fit(tmp_path, CSVLogger(tmp_path, "csv", "v"))
    pictures = sorted((tmp_path / "csv" / "v").glob("*.png"))
    assert [path.name for path in pictures] == [
        f"{name}-step000000{step}.png" for name in ("reliability", "thresholds") for step in (4, 8)
    ]
    assert Image.open(pictures[0]).entropy() > 1.7  # A blank picture has 1.58.


def test_a_logger_with_log_image_gets_them_and_its_failure_only_warns(tmp_path):
    class Flaky(CSVLogger):
        def log_image(self, key, images, step=None):
            if step == 4:
                raise ConnectionError("offline")
            received.append((key, step, images[0].mode))

    received = []
    with pytest.warns(PvlightWarning, match="offline"):
        fit(tmp_path, Flaky(tmp_path))
    assert received == [("val/reliability", 8, "RGB"), ("val/thresholds", 8, "RGB")]


def test_mlflow_gets_them_as_artifacts(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri())
    fit(tmp_path, logger)
    artifacts = logger.experiment.list_artifacts(logger.run_id, "calibration")
    assert "calibration/reliability-step0000008.png" in [one.path for one in artifacts]
