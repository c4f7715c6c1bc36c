import math

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from sklearn.metrics import brier_score_loss, f1_score, jaccard_score, log_loss
from torch.utils.data import DataLoader, TensorDataset

from examples import own_module
from pvlight import CalibrationCallback, NotCalibratedError, TemperatureScaler, load_calibration
from pvlight.errors import InputError, PvlightWarning
from tests.callback.toy import Toy, loader, trainer
from tests.helpers import histogram_of, reference_errors

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
LOGITS, TARGET = loader().dataset.tensors
TEMPERATURE = TemperatureScaler().fit(histogram_of(LOGITS, TARGET)).temperature


def validate(folder, module=None, data=None, callback=None, **options):
    runner = trainer(folder, callback or CalibrationCallback(), **options)
    runner.validate(module or Toy(), data or loader(), verbose=False)
    return {name: float(value) for name, value in runner.callback_metrics.items()}


def test_it_logs_the_figures_of_the_validation_pixels(tmp_path):
    logged, labels = validate(tmp_path), TARGET.ravel()
    assert logged.pop("val/temperature") == pytest.approx(0.5, rel=0.1)
    calibrated = (LOGITS.double().ravel() / TEMPERATURE).sigmoid()
    mask = calibrated > logged.pop("val/threshold")
    expected = {"val/iou": jaccard_score(labels, mask), "val/dice": f1_score(labels, mask)}
    for suffix, p in (("", LOGITS.double().ravel().sigmoid()), ("_calibrated", calibrated)):
        figures = (*reference_errors(p, labels), log_loss(labels, p), brier_score_loss(labels, p))
        expected |= {
            f"val/{name}{suffix}": v for name, v in zip(("ece", "mce", "nll", "brier"), figures, strict=True)
        }
        expected[f"val/foreground_ece{suffix}"], _ = reference_errors(p[p > 1 / 15], labels[p > 1 / 15])
        expected[f"val/area_ratio{suffix}"] = float(p.sum() / labels.sum())
    assert logged == pytest.approx(expected, abs=3e-3)
    assert (logged["val/ece"], logged["val/mce"]) == pytest.approx(
        (expected["val/ece"], expected["val/mce"]), abs=1e-7
    )


def test_validate_alone_gives_the_fit_of_the_last_epoch(tmp_path):
    module, runner = Toy(), trainer(tmp_path, CalibrationCallback())
    runner.fit(module, loader(), loader())
    assert validate(tmp_path, module) == {
        name: float(value) for name, value in runner.callback_metrics.items()
    }
    assert runner.callback_metrics["val/temperature"] != TEMPERATURE


def test_the_logit_of_two_channels_is_their_difference(tmp_path):
    module = Toy(lambda logits: torch.cat([logits * 2, logits * 3], dim=1))
    assert validate(tmp_path, module)["val/temperature"] == pytest.approx(TEMPERATURE, rel=1e-4)


def test_the_record_of_a_two_channel_head_takes_its_output_or_the_difference(tmp_path):
    module, runner = (
        Toy(lambda z: torch.cat([-z / 2, z / 2], dim=1)),
        trainer(tmp_path, CalibrationCallback()),
    )
    runner.validate(module, loader(), verbose=False)
    runner.save_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    record, expected = load_calibration(tmp_path / "a.ckpt"), (LOGITS[:, 0] / TEMPERATURE).sigmoid()
    for logits in (module.head(LOGITS), LOGITS[:, 0]):
        assert torch.allclose(record.probabilities(logits), expected)
        assert torch.equal(record.mask(logits), expected > record.threshold)


@pytest.mark.parametrize("head", [torch.sigmoid, lambda z: torch.cat([0 * z, z], dim=1).softmax(dim=1)])
def test_probabilities_in_place_of_logits_warn(tmp_path, head):
    with pytest.warns(PvlightWarning, match="like probabilities"):
        validate(tmp_path, Toy(head))


def test_a_modules_own_figure_is_not_overwritten_and_a_prefix_gives_both(tmp_path):
    class Own(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("val/iou", 0.125)
            return super().validation_step(batch, batch_idx)

    with pytest.warns(PvlightWarning, match="val/iou, so the callback skips it.*prefix="):
        assert validate(tmp_path, Own())["val/iou"] == 0.125
    both = validate(tmp_path, Own(), callback=CalibrationCallback(prefix="c/"))
    assert (both["val/iou"], both["c/iou"]) == (0.125, validate(tmp_path)["val/iou"])


@pytest.mark.parametrize(
    "head", [torch.ravel, lambda z: z.view(-1, 1), lambda z: torch.cat([0 * z, z], 1)[..., 0, 0]]
)
def test_a_plain_classifier_is_calibrated_and_has_no_tile_size(tmp_path, head):
    data = DataLoader(TensorDataset(LOGITS.view(-1, 1, 1, 1), TARGET.ravel()), 1000)
    runner = trainer(tmp_path, CalibrationCallback())
    runner.validate(Toy(head), data, verbose=False)
    runner.save_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    record = load_calibration(tmp_path / "a.ckpt")
    assert (record.temperature, record.tile_size) == (TEMPERATURE, None)


def test_other_keys_and_extract_reach_the_same_pixels(tmp_path):
    class Silent(Toy):
        def validation_step(self, batch, batch_idx):
            return None

    class Renamed(Toy):
        def validation_step(self, batch, batch_idx):
            return {"z": self(batch[0]), "y": batch[1]}

    extracting = CalibrationCallback(extract=lambda module, outputs, batch: (module(batch[0]), batch[1]))
    assert validate(tmp_path, Silent(), callback=extracting)["val/temperature"] == TEMPERATURE
    assert (
        validate(tmp_path, Renamed(), callback=CalibrationCallback("z", "y"))["val/temperature"]
        == TEMPERATURE
    )


def test_ignored_pixels_change_no_figure(tmp_path):
    padded = TensorDataset(torch.cat([LOGITS, -LOGITS]), torch.cat([TARGET, torch.full_like(TARGET, 255)]))
    callback = CalibrationCallback(ignore_index=255)
    assert validate(tmp_path, data=DataLoader(padded, 3), callback=callback) == validate(tmp_path)


def test_mixed_precision_gives_nearly_the_same_fit(tmp_path):
    assert validate(tmp_path, precision="bf16-mixed")["val/temperature"] == pytest.approx(
        TEMPERATURE, rel=0.01
    )


@pytest.mark.parametrize(("index", "temperature"), [(0, 0.5), (1, 2)])
def test_the_first_loader_is_calibrated_unless_told_otherwise(tmp_path, index, temperature):
    callback = CalibrationCallback(dataloader_idx=index) if index else CalibrationCallback()
    logged = validate(tmp_path, data=[loader(), loader(temperature=2)], callback=callback)
    assert logged["val/temperature"] == pytest.approx(temperature, rel=0.1)


@pytest.mark.parametrize(
    ("callbacks", "module", "message"),
    [
        ([CalibrationCallback("z")], Toy(), r"'z'.*\['logits', 'target'\].*extract="),
        ([CalibrationCallback()], Toy(lambda logits: logits.repeat(1, 3, 1, 1)), "3 channels"),
        ([CalibrationCallback()], Toy(lambda logits: logits[..., ::2]), "shape"),
        ([CalibrationCallback()], Toy(lambda logits: [logits, logits]), "two tensors, but got: list"),
        ([CalibrationCallback(extract=lambda module, outputs, batch: outputs)], Toy(), "got: dict"),
        ([CalibrationCallback(extract=lambda *_: (torch.ones(3, 2, 8, 8),) * 2)], Toy(), "one-hot"),
        ([CalibrationCallback(dataloader_idx=1)], Toy(), "1 validation loader"),
        ([CalibrationCallback(), CalibrationCallback(method="platt")], Toy(), "one CalibrationCallback"),
    ],
)
def test_wrong_wiring_is_named_before_the_first_step(tmp_path, callbacks, module, message):
    runner = trainer(tmp_path, *callbacks)
    with pytest.raises(InputError, match=message):
        runner.fit(module, loader(), loader())
    assert runner.global_step == 0


@pytest.mark.parametrize(
    ("logits", "target", "reason"),
    [
        (LOGITS, torch.zeros_like(TARGET), "one class"),
        (LOGITS, torch.full_like(TARGET, 255), "ignored"),
        (LOGITS * torch.nan, TARGET, "NaN"),
    ],
)
def test_a_validation_that_cannot_be_fitted_warns_and_training_goes_on(tmp_path, logits, target, reason):
    runner = trainer(tmp_path, CalibrationCallback(ignore_index=255))
    with pytest.warns(PvlightWarning, match=reason):
        runner.fit(Toy(), loader(), DataLoader(TensorDataset(logits, target), 4))
    assert runner.current_epoch == 2
    assert math.isnan(runner.callback_metrics["val/iou"]) == (reason != "one class")
    with pytest.raises(NotCalibratedError, match=reason):
        load_calibration(runner.checkpoint_callback.best_model_path)


@pytest.mark.parametrize("void", [255, -1])
def test_a_void_label_without_ignore_index_stops_the_run_at_its_batch(tmp_path, void):
    target, runner = TARGET.clone(), trainer(tmp_path, CalibrationCallback())
    target[5, 0, 0] = void  # The sanity check does not get this far.
    with pytest.raises(InputError, match=rf"labels \[{void}\].*set ignore_index={void}\."):
        runner.fit(Toy(), loader(), DataLoader(TensorDataset(LOGITS, target), 2))
    assert (runner.current_epoch, runner.fit_loop.epoch_loop.val_loop.batch_progress.current.ready) == (0, 3)


def test_the_reason_for_a_missing_record_is_stored_without_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.optim.LBFGS, "step", lambda *_: (tmp_path / "cache" / "kernel.so").read_bytes())
    runner = trainer(tmp_path, CalibrationCallback(), enable_checkpointing=False)
    with pytest.warns(PvlightWarning, match="kernel.so"):
        runner.validate(Toy(), loader(), verbose=False)
    runner.save_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    content = (tmp_path / "a.ckpt").read_bytes()
    assert b"kernel.so" in content
    assert str(tmp_path).encode() not in content


def test_a_failing_optimizer_does_not_even_trip_early_stopping(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.optim.LBFGS, "step", lambda *_: 1 / 0)
    runner = trainer(tmp_path, CalibrationCallback(), EarlyStopping("val/nll_calibrated"))
    with pytest.warns(PvlightWarning, match="division by zero"):
        runner.fit(Toy(), loader(), loader())
    assert runner.current_epoch == 2


def test_the_example_calibrates_a_module_of_its_own(tmp_path):
    record = load_calibration(own_module.main(tmp_path))
    assert record.unreliable is None
    assert record.temperature < 0.8  # Focal loss leaves a network underconfident.
