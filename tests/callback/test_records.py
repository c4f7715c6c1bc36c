"""No checkpoint, however it came to be written, carries a record fitted to other weights."""

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging

from pvlight import CalibrationCallback, InputError, NotCalibratedError, TemperatureScaler, load_calibration
from tests.callback.toy import Identity, Toy, batches, drawn_for, loader, trainer
from tests.helpers import histogram_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def has_true_record(path):
    """Whether there is a record. If there is, it must be the fit to the weights beside it."""
    try:
        record = load_calibration(path)
    except NotCalibratedError:
        assert not torch.load(path).get("pvlight_calibration", {}).get("records")
        return False
    module, (images, target) = Toy(), loader().dataset.tensors
    module.load_state_dict(
        {k.replace("_orig_mod.", ""): v for k, v in torch.load(path)["state_dict"].items()}
    )
    expected = TemperatureScaler().fit(histogram_of(module(images), target)).temperature
    assert record.temperature == pytest.approx(expected, rel=1e-5)
    return True


def fit(folder, *callbacks, saver=None, module=None, **options):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saver or {})
    runner = trainer(folder, *(callbacks or [CalibrationCallback()]), saver, **options)
    runner.fit(Toy() if module is None else module, loader(), loader())
    return runner


def test_each_epochs_checkpoint_has_its_own_record(tmp_path):
    fit(tmp_path, CalibrationCallback(gsd=0.2), saver={"monitor": "val/ece_calibrated"})
    assert [has_true_record(tmp_path / f"step={step}.ckpt") for step in (4, 8)] == [True, True]
    record = load_calibration(tmp_path / "step=8.ckpt")
    assert (record.tta, record.tile_size, record.gsd, record.pixels) == ("none", 32, 0.2, 8 * 24 * 32)


def test_checkpoints_every_n_steps_have_none_and_say_why(tmp_path):
    fit(tmp_path, saver={"every_n_train_steps": 3})
    assert not any(has_true_record(tmp_path / f"step={step}.ckpt") for step in (3, 6))
    for step, reason in ((3, "no validation had run"), (6, "not those of the last validation")):
        with pytest.raises(NotCalibratedError, match=reason):
            load_calibration(tmp_path / f"step={step}.ckpt")


def test_stopping_mid_epoch_leaves_none_until_the_next_validation(tmp_path):
    runner = fit(tmp_path, max_steps=6)
    runner.save_checkpoint(tmp_path / "stopped.ckpt")
    runner.validate(runner.lightning_module, loader(), verbose=False)
    runner.save_checkpoint(tmp_path / "validated.ckpt")
    assert not has_true_record(tmp_path / "stopped.ckpt")
    assert has_true_record(tmp_path / "validated.ckpt")


def test_weights_only_has_none_and_says_why(tmp_path):
    fit(tmp_path, saver={"save_weights_only": True})
    with pytest.raises(NotCalibratedError, match="weights only"):
        load_calibration(tmp_path / "step=8.ckpt")


@pytest.mark.parametrize("order", [1, -1])
def test_averaged_weights_get_their_own_record_in_either_order_of_callbacks(tmp_path, order):
    fit(tmp_path, *[CalibrationCallback(), EMAWeightAveraging(decay=0.7)][::order])
    assert has_true_record(tmp_path / "step=8.ckpt")


def test_weights_averaged_after_the_last_validation_have_none(tmp_path):
    swa = StochasticWeightAveraging(0.1, swa_epoch_start=1, device="cpu")
    fit(tmp_path, CalibrationCallback(), swa, max_epochs=3).save_checkpoint(tmp_path / "swa.ckpt")
    assert not has_true_record(tmp_path / "swa.ckpt")


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_module_gets_its_record(tmp_path, whole):
    module = Toy()
    if whole:
        module = torch.compile(module, backend="eager")
    else:
        module.net = torch.compile(module.net, backend="eager")
    fit(tmp_path, module=module)
    assert has_true_record(tmp_path / "step=8.ckpt")


@pytest.mark.parametrize("epochs", [2, 3])
def test_a_resumed_run_keeps_the_record_until_it_fits_a_new_one(tmp_path, epochs):
    fit(tmp_path)
    resumed = trainer(tmp_path, CalibrationCallback(), max_epochs=epochs)
    resumed.fit(Toy(), loader(), loader(), ckpt_path=tmp_path / "step=8.ckpt")
    resumed.save_checkpoint(tmp_path / "resumed.ckpt")
    assert resumed.global_step == 4 * epochs
    assert has_true_record(tmp_path / "resumed.ckpt")
    with pytest.raises(InputError, match="other weights"):
        resumed.callbacks[0].record.wrap(Toy().net)


def test_a_run_of_an_earlier_release_resumes_with_the_default_callback():
    earlier = "{'logits_key': 'logits', 'target_key': 'target', 'ignore_index': None, 'method': 'temperature'"
    assert CalibrationCallback().state_key == f"CalibrationCallback{earlier}, 'dataloader_idx': 0}}"


@pytest.mark.parametrize("changed", ["net.weight", "norm.running_mean"])
def test_wrap_takes_any_part_of_the_validated_weights_and_refuses_others(tmp_path, changed):
    module, callback = Toy(), CalibrationCallback()
    module.norm = torch.nn.BatchNorm2d(1)
    fit(tmp_path, callback, module=module)
    records = callback.record, load_calibration(tmp_path / "step=8.ckpt")
    network = torch.nn.Sequential(module.net, module.norm).double()
    for record in records:
        record.wrap(network)
    module.state_dict()[changed].add_(1e-3)
    for record in records:
        with pytest.raises(InputError, match=f"other weights.*{changed.partition('.')[2]}"):
            record.wrap(network)
        assert record.wrap(network, check_weights=False).network is network


@pytest.mark.parametrize("tta", [None, "flips"])
def test_a_record_of_extracted_logits_claims_only_what_it_was_told(tmp_path, tta):
    def averaged(module, outputs, batch):
        return (module(batch[0]) + module(batch[0].flip(-1)).flip(-1)) / 2, batch[1]

    fit(tmp_path, CalibrationCallback(extract=averaged, tta=tta))
    record = load_calibration(tmp_path / "step=8.ckpt", tta=tta or "none")
    assert (record.tta, record.tile_size) == (tta, None)
    with pytest.raises(
        NotCalibratedError, match=f"only for tta='{tta}'" if tta else "only for an unknown mode"
    ):
        load_calibration(tmp_path / "step=8.ckpt", tta="rot4")


def test_the_advice_for_a_multiclass_checkpoint_without_a_record_works(tmp_path):
    module, data = Identity(), batches(*drawn_for("multiclass", (4, 3, 8, 8)))
    runner = trainer(tmp_path, CalibrationCallback(task="multiclass"), max_steps=1)
    runner.fit(module, data)
    runner.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(NotCalibratedError, match=r"get one, call Trainer\.validate.*save_checkpoint\.$"):
        load_calibration(tmp_path / "a.ckpt")
    runner.validate(module, data, verbose=False)
    runner.save_checkpoint(tmp_path / "a.ckpt")
    assert load_calibration(tmp_path / "a.ckpt").task == "multiclass"
    with pytest.raises(NotCalibratedError, match="the callback's tta=") as error:
        load_calibration(tmp_path / "a.ckpt", tta="d4")
    assert "pvlight calibrate" not in str(error.value)
