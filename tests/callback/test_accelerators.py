"""MPS has no float64. A simulated device holds that everywhere; real ones are used where there are any."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import logit
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import pvlight
from pvlight import (
    BinaryECE,
    CalibrationCallback,
    LogitHistogram,
    MulticlassECE,
    TemperatureScaler,
    load_calibration,
)
from pvlight.inference.model import ModelOptions
from pvlight.models.segmenter import Segmenter
from tests.callback.toy import Identity, Toy, batches, drawn_for, loader, trainer
from tests.helpers import RESNET18, SMALL_RUN, drawn, fake_model, histogram_of, record_for

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
DEVICES = [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("mps", marks=pytest.mark.mps)]


class OnDevice(torch.Tensor):
    """Reports the meta device, and keeps real values."""

    @staticmethod
    def __new__(cls, values):
        assert values.dtype != torch.float64, "a float64 tensor was made on the accelerator"
        self = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, strides=values.stride(), dtype=values.dtype, device="meta"
        )
        self.values_ = values
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Accelerator().__torch_dispatch__(func, types, args, kwargs)


class Accelerator(TorchDispatchMode):
    """Runs each operation on the CPU, and marks its results as on the device where they would be."""

    def __init__(self):
        super().__init__()
        self.operations = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        on_device = any(isinstance(leaf, OnDevice) for leaf in tree_leaves((args, kwargs)))
        if kwargs.get("device") is not None:
            on_device, kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
        args, kwargs = tree_map_only(OnDevice, lambda tensor: tensor.values_, (args, kwargs))
        result = func(*args, **kwargs)
        if on_device:
            self.operations.add(func.overloadpacket.__name__)
        return tree_map_only(torch.Tensor, OnDevice, result) if on_device else result


def test_the_simulated_device_catches_float64():
    with Accelerator(), pytest.raises(AssertionError, match="float64"):
        torch.ones(2).to("meta").sum().double()


def test_metrics_scalers_and_records_make_no_float64_on_the_device():
    logits, target = drawn(2000)
    target[:9] = 255
    with Accelerator() as device:
        histogram, ece = (
            LogitHistogram(255).to("meta"),
            BinaryECE(from_logits=True, ignore_index=255).to("meta"),
        )
        for metric in (histogram, ece):
            metric.update(logits.to("meta"), target.to("meta"))
        scaler = TemperatureScaler().fit(histogram)
        scaled, mask = scaler(logits.to("meta")).cpu(), record_for({}).mask(logits.to("meta")).cpu()
        error = ece.compute().cpu()
    assert "scatter_add_" in device.operations
    assert "bincount" not in device.operations
    assert torch.equal(scaled, TemperatureScaler().fit(histogram_of(logits, target, 255))(logits))
    assert torch.equal(mask, logits > 0)
    assert error == BinaryECE(from_logits=True, ignore_index=255)(logits, target)


def test_the_callback_makes_no_float64_on_the_device(tmp_path):
    with Accelerator() as device:
        (logged,) = trainer(tmp_path, CalibrationCallback(), inference_mode=False).validate(
            Toy(lambda logits: logits.to("meta")), loader(), verbose=False
        )
    assert "sigmoid_" in device.operations
    assert [logged] == trainer(tmp_path, CalibrationCallback()).validate(Toy(), loader(), verbose=False)


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_the_other_tasks_make_no_float64_on_the_device_either(tmp_path, task):
    class Moved(Identity):
        def forward(self, inputs):
            return inputs.to("meta")

    data, callback = batches(*drawn_for(task, (4, 3, 8, 8))), CalibrationCallback(task=task)
    with Accelerator() as device:
        (logged,) = trainer(tmp_path, callback, inference_mode=False).validate(Moved(), data, verbose=False)
        assert callback.record.mask(data.dataset.tensors[0].to("meta")).is_meta
    assert {"exp2_", "sigmoid_"} & device.operations
    assert "bincount" not in device.operations
    assert [logged] == trainer(tmp_path, callback).validate(Identity(), data, verbose=False)


def test_the_multiclass_metric_makes_no_float64_on_the_device():
    logits, target = drawn_for("multiclass", (4, 3, 8, 8))
    with Accelerator():
        error = MulticlassECE(3, from_logits=True).to("meta")(logits.to("meta"), target.to("meta")).cpu()
    assert error == MulticlassECE(3, from_logits=True)(logits, target)


@pytest.mark.parametrize("device", DEVICES)
def test_a_real_device_gives_the_cpus_figures(tmp_path, device):
    there, here = (
        trainer(tmp_path, CalibrationCallback(), accelerator=name, devices=1).validate(Toy(), loader())[0]
        for name in (device, "cpu")
    )
    assert there == pytest.approx(here, abs=5e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_real_device_predicts_the_cpus_logits(device):
    model = fake_model(Segmenter(RESNET18), modes=[])
    rgb = np.random.default_rng(0).integers(256, size=(3, 90, 70), dtype=np.uint8)
    here, there = (
        logit(replace(model, options=ModelOptions(device=name, precision=32)).probabilities(rgb))
        for name in ("cpu", device)
    )
    assert np.allclose(there, here, atol=1e-2)


@pytest.mark.parametrize("device", DEVICES)
def test_a_real_device_trains_and_calibrates(roofs, tmp_path, device):
    pvlight.train(roofs, tmp_path, [*SMALL_RUN, f"device={device}", "trainer.max_epochs=1"])
    assert load_calibration(tmp_path / "last.ckpt").pixels == 9 * 64 * 64
