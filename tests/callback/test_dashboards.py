import io

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.metadata import (
    parse_experiment_plugin_data,
    parse_session_start_info_plugin_data,
)

from pvlight import CalibrationCallback, fit_calibration
from pvlight.callback.gallery import Gallery
from pvlight.errors import PvlightWarning
from tests.callback.toy import TASKS, Identity, Toy, batches, drawn_for, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def fit(folder, logger):
    module, runner = Toy(), trainer(folder, CalibrationCallback(), logger=logger)
    module.hparams.update(width=3, root=str(folder / "tiles"))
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
    noted = parse_session_start_info_plugin_data(plugin["_hparams_/session_start_info"]).hparams
    assert (noted["width"].number_value, noted["root"].string_value) == (3, "tiles")
    assert (
        b"auto keeps temperature" in events.Tensors("val/method/text_summary")[0].tensor_proto.string_val[0]
    )


@pytest.mark.parametrize("task", TASKS)
def test_tensorboard_shows_the_images_with_the_most_confident_errors(tmp_path, task, monkeypatch):
    class Described(Identity):
        def validation_step(self, batch, batch_idx):
            return {"logits": batch["logits"], "target": batch["mask"]}

    def noting(gallery, *arguments, draw=Gallery.picture):
        shown.extend(one.caption for one in gallery.examples)
        return draw(gallery, *arguments)

    shown = []
    monkeypatch.setattr(Gallery, "picture", noting)
    logits, target = drawn_for(task, (9, 3, 24, 32))
    logits[7] *= -1
    logits[2, :, :12] *= -1
    logits[4] *= -1  # This one would be the worst, but has hardly any labels.
    target[4, ..., 1:] = 255
    images = torch.zeros(9, 3, 48, 64, dtype=torch.uint8)
    images[7, 1], images[2, 2] = 255, 255
    data = [
        {"mask": target[i : i + 3], "logits": logits[i : i + 3], "image": images[i : i + 3] / 255}
        for i in (0, 3, 6)
    ]
    callback = CalibrationCallback(task=task, ignore_index=255, worst_images=2)
    runner = trainer(tmp_path, callback, logger=[TensorBoardLogger(tmp_path), CSVLogger(tmp_path, "csv")])
    runner.validate(Described(), torch.utils.data.DataLoader(data, None), verbose=False)

    assert shown == ["image 7", "image 2"]
    (event,) = EventAccumulator(runner.logger.log_dir).Reload().Images("val/worst_images")
    picture = np.asarray(Image.open(io.BytesIO(event.encoded_image_string)))
    assert picture[[100, 270], 100].tolist() == [[0, 255, 0], [0, 0, 255]]
    assert not list(tmp_path.rglob("worst*.png"))


def test_a_sigmoids_images_are_ranked_by_the_earlier_records_mask_and_no_label_is_shown_as_the_input():
    logits, target = drawn_for("binary", (8, 1, 16, 16), 1)
    record = fit_calibration([(logits + 4, target)], method="platt")
    logits, target = torch.full((2, 1, 16, 16), 2.0), torch.zeros(2, 16, 16)  # Raw, all these are positive.
    target[1, :4] = 1
    grey = torch.rand(2, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    for earlier, captions in ((None, ["image 0", "image 1"]), (record, ["image 1"])):
        gallery = Gallery(2, "binary", None, earlier)
        gallery.add(None, (target[:, None].expand(-1, 3, -1, -1), grey), logits, target)
        assert [one.caption for one in gallery.examples] == captions
        assert len(np.unique(gallery.examples[0].rgb)) > 100


@pytest.mark.parametrize(
    ("logits_shape", "target_shape"),
    [
        ((2, 2, 4, 6, 6), (2, 1, 4, 6, 6)),
        ((2, 1, 4, 6, 6), (2, 4, 6, 6)),
        ((2, 1, 90), (2, 90)),
        ((90,), (90,)),
    ],
)
def test_volumes_and_sequences_have_no_worst_images(tmp_path, logits_shape, target_shape, monkeypatch):
    monkeypatch.setattr("pvlight.callback.callback.evaluation_charts", lambda *_: {})
    torch.manual_seed(0)
    data = batches(torch.randn(logits_shape), torch.randint(2, target_shape), 90)
    runner = trainer(tmp_path, CalibrationCallback(task="binary"), logger=TensorBoardLogger(tmp_path))
    runner.validate(Identity(), data, verbose=False)
    assert EventAccumulator(runner.logger.log_dir).Reload().Tags()["images"] == []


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


def test_mlflow_gets_the_figures_of_each_class_beside_their_mean(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri())
    callback = CalibrationCallback(task="multiclass", class_names=["road", "car (parked)"])
    runner = trainer(tmp_path, callback, logger=logger)
    runner.validate(Identity(), batches(*drawn_for("multiclass", (2, 2, 8, 8))), verbose=False)
    stored = logger.experiment.get_run(logger.run_id).data.metrics
    assert stored["val/iou_road"] == runner.callback_metrics["val/iou/road"]
    assert stored["val/iou"] == pytest.approx((stored["val/iou_road"] + stored["val/iou_car _parked_"]) / 2)
