"""The many ways in which projects set up Lightning."""

import uuid
import warnings

import fsspec
import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MetricCollection, SumMetric

import pvlight
from pvlight import CalibrationCallback, InputError, NotCalibratedError, PvlightWarning, load_calibration
from tests.callback.toy import Identity, Steps, batches, drawn_for, trainer
from tests.helpers import TINY_CHECKPOINT

LOGITS, TARGET = drawn_for("binary", (6, 1, 16, 16))
DATA = batches(LOGITS, TARGET)


def test_a_stream_without_a_length_is_calibrated_like_any_other(tmp_path):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(LOGITS, TARGET, strict=True)

    streamed, listed = CalibrationCallback(), CalibrationCallback()
    trainer(tmp_path, streamed).fit(Identity(), DATA, DataLoader(Stream(), 4))
    trainer(tmp_path, listed).fit(Identity(), DATA, DATA)
    assert streamed.record.pixels == TARGET.numel()
    assert streamed.record == listed.record


def test_validate_after_fit_uses_its_own_loaders(tmp_path, no_warnings):
    runner, module = trainer(tmp_path, callback := CalibrationCallback(dataloader_idx=1)), Identity()
    runner.fit(module, DATA, {"a": DATA, "b": batches(LOGITS[:2], TARGET[:2])})
    assert callback.record.pixels == TARGET[:2].numel()
    with pytest.raises(InputError, match="1 validation loaders"):
        runner.validate(module, DATA, verbose=False)


@pytest.mark.parametrize("namespace", [lightning.pytorch, pytorch_lightning])
@pytest.mark.parametrize("order", [1, -1])
def test_both_namespaces_get_images_and_the_record_of_averaged_weights(
    tmp_path, namespace, order, no_warnings
):
    module, callback = type("Module", (Steps, namespace.LightningModule), {})(), CalibrationCallback()
    runner = namespace.Trainer(
        callbacks=[callback, namespace.callbacks.EMAWeightAveraging(decay=0.9)][::order],
        logger=namespace.loggers.TensorBoardLogger(tmp_path),
        max_epochs=2,
        accelerator="cpu",
        enable_progress_bar=False,
    )
    runner.fit(module, DATA, DATA)
    assert load_calibration(runner.checkpoint_callback.best_model_path) == callback.record
    events = EventAccumulator(runner.logger.log_dir).Reload()
    assert len(events.Images("val/reliability")) == 2
    assert "test/ece_calibrated" in runner.test(module, DATA, verbose=False)[0]
    assert callback in namespace.Trainer(callbacks=callback, logger=False, accelerator="cpu").callbacks


def test_a_persistent_metric_does_not_cost_the_record(tmp_path, no_warnings):
    class Counting(Identity):
        def __init__(self):
            super().__init__()
            self.metrics = MetricCollection({"seen": SumMetric()})
            self.metrics.persistent(True)

        def validation_step(self, batch, batch_idx):
            self.metrics.update(len(batch[0]))
            return super().validation_step(batch, batch_idx)

    runner = trainer(tmp_path, callback := CalibrationCallback())
    runner.fit(Counting(), DATA, DATA)
    path = runner.checkpoint_callback.best_model_path
    assert load_calibration(path).temperature == callback.record.temperature
    (logged,) = trainer(tmp_path, CalibrationCallback()).test(Counting(), DATA, path, verbose=False)
    assert logged["test/temperature"] == callback.record.temperature


def fit_with_one_warning(folder, module, reason, **options):
    runner = trainer(folder, callback := CalibrationCallback(), **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        runner.fit(module, DATA, DATA)
    (warning,) = (one for one in caught if one.category is PvlightWarning)
    assert reason in str(warning.message)
    assert runner.current_epoch == 2
    assert callback.record.temperature == runner.callback_metrics["val/temperature"]
    with pytest.raises(NotCalibratedError, match=reason):
        load_calibration(runner.checkpoint_callback.best_model_path, trust=True)


def test_dtensors_give_one_warning_and_training_goes_on(tmp_path):
    from torch.distributed import tensor

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        module, mesh = Identity(), tensor.init_device_mesh("cpu", (1,))
        module.sharded = torch.nn.Parameter(tensor.distribute_tensor(torch.ones(4), mesh, [tensor.Shard(0)]))
        fit_with_one_warning(tmp_path, module, "DTensors")
    finally:
        torch.distributed.destroy_process_group()


def test_deepspeed_gives_one_warning_and_training_goes_on(tmp_path):
    class DeepSpeedStrategy(SingleDeviceStrategy):
        """Stands in for the real one, which needs a GPU, and like it saves no state dict."""

        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            super().save_checkpoint({k: v for k, v in checkpoint.items() if k != "state_dict"}, filepath)

    fit_with_one_warning(tmp_path, Identity(), "DeepSpeed", strategy=DeepSpeedStrategy())


def test_charts_checkpoints_and_models_are_read_and_written_at_a_url(tmp_path, monkeypatch, no_warnings):
    monkeypatch.chdir(tmp_path)
    url, callback = f"memory://{uuid.uuid4()}", CalibrationCallback()
    trainer(url, callback, ModelCheckpoint(url, "a"), logger=CSVLogger(url)).fit(Identity(), DATA, DATA)
    assert load_calibration(f"{url}/a.ckpt") == callback.record
    assert len(fsspec.filesystem("memory").glob(f"{url}/**/*.png")) == 4
    (model := pvlight.load_model(TINY_CHECKPOINT)).save(f"{url}/model.ckpt")
    assert pvlight.load_model(f"{url}/model.ckpt").record.methods == model.record.methods
    assert not list(tmp_path.iterdir())
    for path, message in (
        (f"{url}/b.ckpt", "no checkpoint file"),
        ("nonsense://a.ckpt", "Protocol not known"),
    ):
        with pytest.raises(InputError, match=message):
            load_calibration(path)
