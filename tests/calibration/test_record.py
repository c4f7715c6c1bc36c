"""Using a record: its thresholds, its methods, and the module that it makes of a network."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import pvlight
from pvlight import CalibrationRecord, InputError, PvlightWarning
from pvlight.checkpoints.torch_file import store_records
from tests.callback.toy import TASKS, drawn_for
from tests.helpers import TINY_CHECKPOINT

KINDS = [
    ("multiclass", "bias"),
    ("binary", "platt"),
    ("binary", "isotonic"),
    ("multilabel", "isotonic"),
]


def fitted(task, method="temperature", temperature=2.0):
    logits, target = drawn_for(task, (4, 3, 16, 16), temperature)
    return pvlight.fit_calibration([(logits, target)], task, method=method), logits


def test_a_multiclass_record_gives_a_softmax_and_the_top_class():
    record, logits = fitted("multiclass")
    torch.testing.assert_close(record.probabilities(logits), (logits / record.temperature).softmax(dim=1))
    assert torch.equal(record.mask(logits), logits.argmax(dim=1))
    assert record.decision_threshold is None
    assert record.probabilities(torch.tensor([[torch.inf, -torch.inf, 20]])).tolist() == [[1, 0, 0]]
    with pytest.raises(InputError, match="3 channels on axis 1"):
        record.probabilities(logits[0])
    with pytest.raises(InputError, match="one of temperature, bias, not 'platt'"):
        record.probabilities(logits, method="platt")


@pytest.mark.parametrize("method", ["platt", "isotonic"])
def test_the_decision_threshold_gives_the_mask_and_the_other_threshold_warns(method):
    record, logits = fitted("binary", method)
    assert torch.equal(record.probabilities(logits) > record.decision_threshold, record.mask(logits))
    with pytest.warns(PvlightWarning, match="decision_threshold"):
        threshold = record.threshold
    plain = record.probabilities(logits, method="temperature")
    assert torch.equal(plain, (logits / record.temperature).sigmoid())
    assert torch.equal(plain > threshold, record.mask(logits, "temperature"))


def test_a_multilabel_record_takes_its_own_method_and_a_threshold_for_each_label():
    record, logits = fitted("multilabel")
    record = replace(record, method="auto")
    assert torch.equal(record.mask(logits, record.method, record.decision_threshold), record.mask(logits))
    expected = record.probabilities(logits) > torch.tensor([0.2, 0.5, 0.9])[:, None, None]
    assert torch.equal(record.mask(logits, threshold=[0.2, 0.5, 0.9]), expected)
    with pytest.raises(InputError, match="2 thresholds for 3 labels"):
        record.mask(logits, threshold=[0.2, 0.5])
    with pytest.raises(InputError, match="threshold='high-recall'"):
        record.mask(logits, "high-recall")
    with pytest.raises(InputError, match="not a function"):
        record.wrap(lambda images: images)


@pytest.mark.parametrize("task", TASKS)
def test_probabilities_in_place_of_logits_warn_and_logits_do_not(task):
    record, logits = fitted(task)
    with pytest.warns(PvlightWarning, match="look like probabilities"):
        record.mask(record.probabilities(logits))
    with warnings.catch_warnings(action="error"):
        assert torch.equal(record.mask(logits.numpy()), record.mask(logits))
        record.mask(torch.zeros_like(logits))


@pytest.mark.parametrize(("task", "method"), KINDS)
def test_the_repr_is_one_short_line_and_the_stored_form_reads_back(task, method):
    record, _ = fitted(task, method)
    assert len(repr(record)) < 130
    assert task in repr(record)
    assert CalibrationRecord.from_dict(record.to_dict()) == record


def test_each_method_has_its_own_reason_to_be_unreliable():
    with pytest.warns(PvlightWarning, match="no temperature"):
        record, _ = fitted("binary", temperature=2e-4)
    model = replace(pvlight.load_model(TINY_CHECKPOINT, tta="none"), records={"none": record})
    other = replace(model, options=replace(model.options, method="isotonic")).record
    assert (other.method, other.unreliable) == ("isotonic", None)
    assert other.using("temperature") == record
    assert replace(record, unreliable="one class").using("platt").unreliable == "one class"


@pytest.mark.parametrize("task", TASKS)
def test_a_wrapped_network_that_returns_a_tuple_is_named(task):
    record, logits = fitted(task)
    with pytest.raises(InputError, match="returned a tuple"):
        record.wrap(torch.nn.MaxPool2d(1, return_indices=True))(logits)


def wrapped(task, method):
    record, logits = fitted(task, method)
    network = torch.nn.Sequential(torch.nn.Conv2d(len(logits[0]), len(logits[0]), 1), torch.nn.Dropout())
    return record.wrap(network), logits, record.probabilities(network(logits)).detach()


@pytest.mark.parametrize(("task", "method"), KINDS)
def test_a_wrapped_network_survives_torch_export_with_a_free_batch_size(task, method):
    module, inputs, expected = wrapped(task, method)
    program = torch.export.export(module, (inputs[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.testing.assert_close(program.module()(inputs), expected)


@pytest.mark.parametrize(
    ("task", "method", "dynamo"), [*((*kind, False) for kind in KINDS), (*KINDS[0], True), (*KINDS[2], True)]
)
def test_a_wrapped_network_survives_onnx_export(tmp_path, task, method, dynamo):
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    module, inputs, expected = wrapped(task, method)
    torch.onnx.export(
        module, (inputs * 0,), tmp_path / "a.onnx", input_names=["x"], dynamo=dynamo, verbose=False
    )
    (probabilities,) = runtime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": inputs.numpy()})
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_a_model_cannot_be_made_of_another_task(tmp_path, task):
    store_records(checkpoint := {"state_dict": {}}, [fitted(task)[0]])
    torch.save(checkpoint, tmp_path / "a.ckpt")
    with pytest.raises(InputError, match=f"{task} task.*load_calibration"):
        pvlight.load_model(tmp_path / "a.ckpt")
