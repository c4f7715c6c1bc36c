"""The logits of a submodule, without a second pass: on a module of our own, and on TorchGeo's."""

import pytest
import torch
from torch.utils.data import DataLoader

from pvlight import CalibrationCallback, InputError, TemperatureScaler, load_calibration
from tests.callback.toy import TASKS, Identity, batches, drawn_for, trainer

LOGITS, TARGET = drawn_for("binary", (6, 1, 16, 16))
TEMPERATURE = TemperatureScaler().fit(LOGITS, TARGET).temperature


class Network(torch.nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack, self.calls = pack, 0

    def forward(self, inputs):
        self.calls += 1
        return self.pack(inputs.clone())


class Closed(Identity):
    """Returns nothing from its steps."""

    def __init__(self, pack=lambda logits: logits, step=lambda model, inputs: model(inputs)):
        super().__init__()
        self.model, self.step = Network(pack), step

    def validation_step(self, batch, batch_idx):
        self.step(self.model, batch[0])


def validate(folder, module, **arguments):
    callback = CalibrationCallback(**{"logits_from": "model", "target_key": 1} | arguments)
    trainer(folder, callback).validate(module, batches(LOGITS, TARGET), verbose=False)
    return callback.record


def test_the_network_runs_once_and_may_have_its_output_changed_in_place(tmp_path):
    module = Closed(step=lambda model, inputs: model(inputs).sigmoid_())
    assert validate(tmp_path, module).temperature == TEMPERATURE
    assert module.model.calls == 3
    assert not module.model._forward_hooks


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_network_or_module_needs_no_setting(tmp_path, whole):
    module = Closed()
    if whole:
        module = torch.compile(module, backend="eager")
    else:
        module.model = torch.compile(module.model, backend="eager")
    for _ in range(2):
        assert validate(tmp_path, module).temperature == TEMPERATURE


@pytest.mark.parametrize("part", ["module", "step"])
def test_a_module_that_was_compiled_and_validated_without_the_callback_works_too(tmp_path, part):
    torch.compiler.reset()
    module = Closed()
    module.model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Hardtanh(-99, 99))
    if part == "module":
        module = torch.compile(module, backend="eager")
    else:
        module.step = torch.compile(module.step, backend="eager")
    trainer(tmp_path).validate(module, batches(LOGITS, TARGET), verbose=False)
    for _ in range(2):
        assert validate(tmp_path, module).temperature == TEMPERATURE
    assert "forward" not in vars(module.model)


@pytest.mark.parametrize(("pack", "key"), [(lambda z: {"out": z, "aux": -z}, "out"), (lambda z: (z, -z), 0)])
def test_logits_key_picks_one_of_several_outputs(tmp_path, pack, key):
    assert validate(tmp_path, Closed(pack), logits_key=key).temperature == TEMPERATURE


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        (Closed(), {"logits_from": "net"}, "no such submodule.*: model"),
        (Closed(), {"target_key": "mask"}, "no 'mask'.*list of 2 items"),
        (Closed(lambda z: {"out": z}), {}, r"\['out'\].*logits_key"),
        (Closed(step=lambda model, x: model(x) + model(x)), {}, "called 2 times"),
        (Closed(step=lambda model, x: model.forward(x)), {}, "called 0 times"),
        (Closed(), {"extract": print}, "in place of extract="),
    ],
)
def test_wrong_wiring_is_named_and_leaves_no_hook(tmp_path, module, arguments, message):
    with pytest.raises(InputError, match=message):
        validate(tmp_path, module, **arguments)
    assert not module.model._forward_hooks


@pytest.mark.parametrize("task", TASKS)
def test_torchgeos_task_needs_one_line(tmp_path, task):
    trainers = pytest.importorskip("torchgeo.trainers")
    sizes = {"binary": {}, "multiclass": {"num_classes": 3}, "multilabel": {"num_labels": 3}}[task]
    loss = "ce" if task == "multiclass" else "bce"
    torch.manual_seed(0)
    images, masks = drawn_for(task, (8, 3, 16, 16))
    module = trainers.SemanticSegmentationTask(
        "fcn", in_channels=images.shape[1], num_filters=8, task=task, loss=loss, lr=0.02, **sizes
    )
    data = DataLoader([{"image": x, "mask": y} for x, y in zip(images, masks, strict=True)], 2)

    runner = trainer(
        tmp_path, CalibrationCallback(task=task, logits_from="model", target_key="mask"), max_epochs=5
    )
    runner.fit(module, data, data)
    (logged,) = runner.test(module, data, ckpt_path="best", verbose=False)

    assert logged["test/nll"] == pytest.approx(logged["test_loss"], rel=1e-3)
    assert logged["test/nll_calibrated"] < logged["test/nll"]
    assert load_calibration(runner.checkpoint_callback.best_model_path).task == task


def test_the_torchgeo_example_runs_on_a_folder_of_pictures(tmp_path, capsys):
    pytest.importorskip("torchgeo")
    from examples import torchgeo_land_cover as example
    from tests.helpers import save_picture

    mask = (torch.arange(224 * 230).view(224, 230) % 5).byte().numpy()
    for split in ("train", "val", "test"):
        save_picture(tmp_path / split / "images" / "a.jpg", mask * 50)
        save_picture(tmp_path / split / "masks" / "a.png", mask)
    example.main(tmp_path, tmp_path / "out", epochs=1, pretrained=False)
    assert "test/ece_calibrated" in capsys.readouterr().out
    assert load_calibration(next(tmp_path.rglob("*.ckpt"))).class_names == example.CLASSES
