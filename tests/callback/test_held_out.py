"""``trainer.test`` scores the stored record, and fits nothing."""

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pvlight import CalibrationCallback, PvlightWarning, load_calibration
from tests.calibration.references import rows_of, top_label_errors
from tests.callback.toy import TASKS, Identity, batches, drawn_for, trainer
from tests.helpers import reference_errors

SHAPE = (4, 3, 24, 24)


def data(task="binary", **options):
    return batches(*drawn_for(task, SHAPE, **options))


@pytest.mark.parametrize("task", TASKS)
def test_a_new_trainer_scores_the_record_of_a_checkpoint_and_warns_if_it_harms(tmp_path, task):
    saver = ModelCheckpoint(tmp_path, "best", monitor="val/iou")
    trainer(tmp_path, CalibrationCallback(task=task), saver).fit(Identity(), data(task), data(task))
    record, module = load_calibration(saver.best_model_path), Identity()
    # Another setting gives the callback another state key, and the test data call for another temperature.
    callback = CalibrationCallback(task=task, ignore_index=255)
    logits, target = drawn_for(task, SHAPE, temperature=0.5, seed=1)
    runner = trainer(tmp_path, callback, logger=TensorBoardLogger(tmp_path))
    with pytest.warns(PvlightWarning, match="held-out data worse: temperature raises the NLL of"):
        (logged,) = runner.test(module, batches(logits, target), saver.best_model_path, verbose=False)

    assert callback.record == record
    p = record.probabilities(module(logits).detach())
    if task == "multiclass":
        expected, _ = top_label_errors(rows_of(p), target.ravel())
    else:
        columns = zip(p.unbind(1), target.view_as(p).unbind(1), strict=True)
        expected = sum(reference_errors(*column)[0] for column in columns) / p.shape[1]
    assert logged["test/ece_calibrated"] == pytest.approx(
        expected, abs=1e-6 if task == "multiclass" else 1e-3
    )
    assert logged["test/ece_calibrated"] > logged["test/ece"]
    assert {"test/dice", "test/foreground_ece", "test/iou"} <= logged.keys()
    assert "test/reliability" in EventAccumulator(runner.logger.log_dir).Reload().Tags()["images"]


@pytest.mark.parametrize("task", TASKS)
def test_without_a_record_of_these_weights_the_figures_are_raw(tmp_path, task):
    runner, module = trainer(tmp_path, CalibrationCallback(task=task)), Identity()
    with pytest.warns(PvlightWarning, match="raw.*no record"):
        (before,) = runner.test(module, data(task), verbose=False)
    (validated,) = runner.validate(module, data(task), verbose=False)
    assert before["test/ece"] == validated["val/ece"]
    module.gain.data += 1
    with pytest.warns(PvlightWarning, match="raw.*other weights"):
        (after,) = runner.test(module, data(task), verbose=False)
    assert after.keys() == before.keys()
    assert not [name for name in after if "calibrated" in name or "temperature" in name]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"method": "isotonic"}, "record's method, 'platt'"), ({"task": "multilabel"}, "its task is 'binary'")],
)
def test_a_record_of_another_method_or_task_is_named(tmp_path, arguments, message):
    runner, loader = trainer(tmp_path, CalibrationCallback(method="platt")), data("multilabel")
    runner.validate(Identity(), data(), verbose=False)
    runner.save_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    runner = trainer(tmp_path, CalibrationCallback(**arguments))
    with pytest.warns(PvlightWarning, match=message):
        runner.test(Identity(), loader if "task" in arguments else data(), tmp_path / "a.ckpt", verbose=False)


def test_a_record_of_another_tta_mode_is_named(tmp_path):
    runner = trainer(tmp_path, CalibrationCallback(tta="d4"))
    runner.validate(Identity(), data(), verbose=False)
    runner.save_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    with pytest.warns(PvlightWarning, match="needs a callback with tta='d4'"):
        trainer(tmp_path, CalibrationCallback()).test(Identity(), data(), tmp_path / "a.ckpt", verbose=False)


def test_a_checkpoint_of_unvalidated_weights_restores_no_record_for_prediction(tmp_path):
    callback, module = CalibrationCallback(), Identity()
    runner = trainer(tmp_path, callback)
    runner.validate(module, data(), verbose=False)
    runner.save_checkpoint(tmp_path / "validated.ckpt", weights_only=False)
    module.gain.data += 1
    runner.save_checkpoint(tmp_path / "changed.ckpt", weights_only=False)
    inputs = [torch.ones(2, 1)]
    runner.predict(module, inputs, ckpt_path=tmp_path / "changed.ckpt")
    assert callback.record is None
    runner.predict(module, inputs, ckpt_path=tmp_path / "validated.ckpt")
    assert callback.record == load_calibration(tmp_path / "validated.ckpt")


def test_a_wrapped_network_gives_calibrated_predictions(tmp_path):
    class Calibrated(LightningModule):
        def __init__(self, network):
            super().__init__()
            self.network = network

        def predict_step(self, batch):
            return self.network(batch[0])

    callback, loader = CalibrationCallback(task="multiclass"), data("multiclass")
    trainer(tmp_path, callback).validate(Identity(), loader, verbose=False)
    predicted = trainer(tmp_path).predict(Calibrated(callback.record.wrap(torch.nn.Identity())), loader)
    expected = (loader.dataset.tensors[0] / callback.record.temperature).softmax(dim=1)
    torch.testing.assert_close(torch.cat(predicted), expected)


def test_a_test_step_that_returns_nothing_still_runs(tmp_path):
    class Silent(Identity):
        def test_step(self, batch, batch_idx):
            self.log("own", 1.0)

    with pytest.warns(PvlightWarning, match="test_step to return"):
        assert trainer(tmp_path, CalibrationCallback()).test(Silent(), data(), verbose=False) == [{"own": 1}]


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_names_that_the_module_logs_at_the_end_of_an_epoch_stay_its_own(tmp_path, sanity_steps):
    class Own(Identity):
        def on_validation_epoch_end(self):
            self.log("val/dice", 0.25)

        def on_test_epoch_end(self):
            self.log("test/iou", 0.125)

    runner, module = trainer(tmp_path, CalibrationCallback(), num_sanity_val_steps=sanity_steps), Own()
    runner.fit(module, data(), data())
    assert runner.callback_metrics["val/dice"] == 0.25
    assert runner.test(module, data(), verbose=False)[0]["test/iou"] == 0.125


@pytest.mark.parametrize(("prefix", "expected"), [("val_", "test_"), ("eval/", "test/eval/")])
def test_the_prefix_follows_that_of_validation_and_a_single_loader_is_used(tmp_path, prefix, expected):
    runner, module = trainer(tmp_path, CalibrationCallback(prefix=prefix, dataloader_idx=1)), Identity()
    validated, _ = runner.validate(module, [data(seed=1), data()], verbose=False)
    (tested,) = runner.test(module, data(), verbose=False)
    assert tested == {expected + name.removeprefix(prefix): value for name, value in validated.items()}
