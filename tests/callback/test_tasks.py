"""The callback on multi-class and multi-label heads, against scikit-learn and float64 references."""

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from matplotlib.text import Text
from sklearn.metrics import brier_score_loss, f1_score, jaccard_score, log_loss
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from pvlight import (
    BinaryECE,
    CalibrationCallback,
    InputError,
    MulticlassECE,
    PvlightWarning,
    TemperatureScaler,
    load_calibration,
)
from pvlight.calibration.charts import evaluation_charts
from pvlight.calibration.evaluation import figure_names
from pvlight.callback import callback as callback_module
from tests.calibration.references import float64_temperature, rows_of, top_label_errors
from tests.callback.toy import TASKS, Identity, batches, drawn_for, trainer
from tests.helpers import reference_errors


def validate(folder, logits, target, batch_size=2, **arguments):
    callback = CalibrationCallback(**arguments)
    runner = trainer(folder, callback)
    (logged,) = runner.validate(Identity(), batches(logits, target, batch_size), verbose=False)
    runner.save_checkpoint(folder / "a.ckpt", weights_only=False)
    return callback.record, {name.removeprefix("val/"): value for name, value in logged.items()}


@pytest.mark.parametrize("shape", [(3000, 4), (6, 4, 500), (5, 4, 20, 30), (3, 4, 8, 10, 12)])
def test_multiclass_figures_are_those_of_float64_in_any_shape(tmp_path, shape, no_warnings):
    logits, target = drawn_for("multiclass", shape)
    record, logged = validate(tmp_path, logits, target, max(2, shape[0] // 3), task="multiclass")
    rows, labels = rows_of(logits), target.ravel()
    expected = {
        "temperature": float64_temperature(logits, target),
        "iou": jaccard_score(labels, rows.argmax(1), average="macro"),
        "dice": f1_score(labels, rows.argmax(1), average="macro"),
    }
    ious = jaccard_score(labels, rows.argmax(1), average=None)
    for suffix, temperature in (("", 1), ("_calibrated", record.temperature)):
        p = (rows / temperature).softmax(dim=1)
        expected[f"ece{suffix}"], expected[f"mce{suffix}"] = top_label_errors(p, labels)
        expected[f"nll{suffix}"], expected[f"brier{suffix}"] = (
            log_loss(labels, p),
            brier_score_loss(labels, p),
        )
        for name, least in (("classwise_ece", -1), ("foreground_ece", 1 / 15)):
            pairs = [(p[p[:, c] > least, c], labels[p[:, c] > least] == c) for c in range(4)]
            errors = [reference_errors(*pair)[0] for pair in pairs]
            expected[name + suffix] = np.mean(errors)
        ratios = (p.sum(dim=0) / labels.bincount()).tolist()
        expected[f"area_ratio{suffix}"] = np.mean(ratios)
    for name, values in (("iou", ious), ("foreground_ece", errors), ("area_ratio", ratios)):
        expected |= {f"{name}/{number}": value for number, value in enumerate(values)}
    assert logged.pop("mce_calibrated") == pytest.approx(expected.pop("mce_calibrated"), abs=0.02)
    assert logged == pytest.approx(expected, abs=1e-3)
    for name in ("ece", "mce", "nll", "brier", "iou"):
        assert logged[name] == pytest.approx(expected[name], abs=1e-6)
    assert load_calibration(tmp_path / "a.ckpt") == record
    assert record.tile_size == (max(shape[-2:]) if len(shape) > 3 else None)


@pytest.mark.parametrize(
    "form",
    [
        lambda y: y[:, None],
        lambda y: y.byte(),
        lambda y: y.float(),
        lambda y: one_hot(y).movedim(-1, 1).bool(),
    ],
)
def test_every_form_of_a_multiclass_target_gives_the_same_figures(tmp_path, form):
    logits, target = drawn_for("multiclass", (4, 3, 16, 16))
    expected = validate(tmp_path, logits, target, task="multiclass")
    assert validate(tmp_path, logits, form(target), task="multiclass") == expected


@pytest.mark.parametrize("ignored", [255, -100, 0])
def test_ignored_pixels_and_an_ignored_class_have_no_part(tmp_path, ignored):
    logits, target = drawn_for("multiclass", (4, 4, 24, 24))
    target[:, :5], logits[:, :, :5] = ignored, torch.nan
    record, logged = validate(tmp_path, logits, target, task="multiclass", ignore_index=ignored)
    rows, labels = rows_of(logits)[target.ravel() != ignored], target[target != ignored]
    assert record.pixels == len(labels)
    assert record.temperature == pytest.approx(float64_temperature(rows, labels), rel=1e-3)
    assert logged["iou"] == pytest.approx(
        jaccard_score(labels, rows.argmax(1), labels=labels.unique(), average="macro")
    )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("ignored", [[254, 255], (254, 255), np.array([255, 254]), range(254, 256)])
def test_several_ignored_labels_count_as_one(tmp_path, task, ignored):
    logits, target = drawn_for(task, (4, 3, 12, 12))
    target[..., :2] = 255
    expected = validate(tmp_path, logits, target, task=task, ignore_index=255)
    target[..., 0] = 254
    assert validate(tmp_path, logits, target.byte(), task=task, ignore_index=ignored) == expected
    assert load_calibration(tmp_path / "a.ckpt") == expected[0]


class Described(torch.Tensor):
    """Like MONAI's MetaTensor in a batch, it carries a description of each image, and cannot be flattened."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func not in (torch.Tensor.reshape, torch.Tensor.flatten, torch.Tensor.view)
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("kind", ["subclass", "torchvision", "monai"])
def test_subclasses_of_tensors_count_as_plain_ones(tmp_path, task, kind):
    logits, target = drawn_for(task, (4, 3, 12, 12))
    if kind == "monai":
        monai = pytest.importorskip("monai.data")
        samples = [tuple(map(monai.MetaTensor, pair)) for pair in zip(logits, target, strict=True)]
        (batch,) = monai.DataLoader(samples, batch_size=4)
    elif kind == "torchvision":
        batch = tv_tensors.Image(logits), tv_tensors.Mask(target)
    else:
        batch = logits.as_subclass(Described), target.as_subclass(Described)
    callback = CalibrationCallback(task=task)
    trainer(tmp_path, callback).validate(Identity(), DataLoader([batch], None), verbose=False)
    assert callback.record == validate(tmp_path, logits, target, 4, task=task)[0]
    metric = MulticlassECE(3, from_logits=True) if task == "multiclass" else BinaryECE(from_logits=True)
    assert metric(*batch) == metric(logits, target)
    assert TemperatureScaler().fit(*batch).temperature == TemperatureScaler().fit(logits, target).temperature
    assert callback.record.mask(batch[0]).tolist() == callback.record.mask(logits).tolist()


@pytest.mark.parametrize("method", ["temperature", "platt", "isotonic"])
@pytest.mark.parametrize("shape", [(2000, 3), (4, 3, 6, 10, 10)])
def test_each_label_gets_what_it_would_get_alone_and_the_mean_is_logged(tmp_path, shape, method, no_warnings):
    logits, target = drawn_for("multilabel", shape)
    logits[:, 1] *= 3
    target[:1, 2] = 255
    options = {"batch_size": shape[0] // 2, "method": method, "ignore_index": 255}
    alone = [validate(tmp_path, logits[:, i], target[:, i], task="binary", **options) for i in range(3)]
    record, logged = validate(tmp_path, logits, target, task="multilabel", **options)
    assert record.temperature == [one.temperature for one, _ in alone] == pytest.approx([2, 6, 2], rel=0.15)
    assert record.decision_threshold == [one.decision_threshold for one, _ in alone]
    for name, own in (("iou", "iou"), *((x, f"{x}_calibrated") for x in ("foreground_ece", "area_ratio"))):
        assert [logged.pop(f"{name}/{label}") for label in range(3)] == [one[own] for _, one in alone]
    assert logged == pytest.approx({name: np.mean([one[name] for _, one in alone]) for name in logged})
    for label, (one, _) in enumerate(alone):
        assert torch.allclose(record.probabilities(logits)[:, label], one.probabilities(logits[:, label]))
        assert torch.equal(record.mask(logits)[:, label], one.mask(logits[:, label]))
    assert load_calibration(tmp_path / "a.ckpt") == record


@pytest.mark.parametrize("value", [0, 255])
def test_a_label_that_is_absent_or_ignored_stays_raw_and_is_named(tmp_path, value):
    logits, target = drawn_for("multilabel", (4, 2, 20, 20))
    logits[:, 1], target[:, 1] = -5, value
    with pytest.warns(PvlightWarning, match="label 'ice'.*stay raw"):
        record, logged = validate(
            tmp_path, logits, target, task="multilabel", class_names=["sea", "ice"], ignore_index=255
        )
    assert record.temperature == [pytest.approx(2, rel=0.15), 1]
    assert logged["iou"] == pytest.approx(
        jaccard_score(target[:, 0].ravel(), record.mask(logits)[:, 0].ravel()), abs=2e-3
    )


LOGITS, TARGET = drawn_for("multiclass", (40, 5))


@pytest.mark.parametrize(
    ("logits", "target", "arguments", "message"),
    [
        (LOGITS, one_hot(TARGET), {}, "one-hot.*task='multiclass'"),
        (LOGITS[:, :2], one_hot(TARGET % 2), {"task": "binary"}, "one-hot.*task='multiclass'"),
        (torch.ones(4, 90), one_hot(torch.arange(4), 90), {}, "one-hot.*task="),
        (torch.ones(4, 5, 9), one_hot(TARGET[:36].view(4, 9), 5).mT, {}, "one-hot.*task="),
        (*drawn_for("multilabel", (40, 5)), {}, "task='multilabel'"),
        (*drawn_for("multilabel", (4, 5, 8, 8)), {}, "task='multilabel'.*task='binary'"),
        (LOGITS, TARGET, {}, "5 channels.*task='multiclass'"),
        (LOGITS, TARGET, {"task": "multilabel"}, "same shape"),
        *(
            (
                torch.ones(2, channels, 4, 6),
                torch.ones(shape),
                {"task": task},
                r"interpolate.*\(16, 24\).*extract=",
            )
            for task, channels, shape in (
                ("multiclass", 3, (2, 16, 24)),
                ("multilabel", 3, (2, 3, 16, 24)),
                ("binary", 1, (2, 16, 24)),
                ("binary", 2, (2, 1, 16, 24)),
            )
        ),
        (torch.ones(2, 3, 2, 2, 2), torch.ones(2, 4, 4, 4), {"task": "multiclass"}, "trilinear"),
        (LOGITS[:, :1], TARGET, {"task": "multiclass"}, "binary task"),
        (*drawn_for("multilabel", (40, 5)), {"task": "multiclass"}, "not one-hot.*task='multilabel'"),
        (torch.ones(2, 8, 8, 3), torch.ones(2, 8, 8), {"task": "multiclass"}, "classes on axis 1"),
        (LOGITS, TARGET, {"task": "multiclass", "class_names": ["a", "b"]}, "2 names.*5 classes"),
        (LOGITS, TARGET, {"task": "multiclass", "class_names": dict(enumerate("abcde"))}, "list.*not a dict"),
        (LOGITS, TARGET, {"task": "multiclass", "method": "platt"}, "auto, temperature, bias, not 'platt'"),
        (LOGITS, TARGET, {"task": "multiclass", "target_recall": 0.9}, "multi-class mask has none"),
        (LOGITS, TARGET, {"task": "multiclass", "ignore_index": "void"}, "a label or a list of labels"),
        (LOGITS, TARGET + 1, {"task": "multiclass"}, r"labels \[5\].*set ignore_index=5"),
        (LOGITS, TARGET - 1, {"task": "multiclass", "ignore_index": 9}, r"ignore_index=\[9, -1\]"),
        (LOGITS, TARGET + 0.5, {"task": "multiclass"}, "whole numbers"),
        (LOGITS, TARGET, {"task": "multi-class"}, "binary, multiclass, multilabel"),
    ],
)
def test_a_setup_that_does_not_fit_the_task_is_named(tmp_path, logits, target, arguments, message):
    with pytest.raises(InputError, match=message):
        validate(tmp_path, logits, target, 20, **arguments)


@pytest.mark.parametrize("shape", [(4, 600), (30, 36)])
def test_flattened_pixels_are_pooled_only_if_the_task_says_so(tmp_path, shape):
    logits, target = drawn_for("multilabel", shape)
    with pytest.raises(InputError, match="task='binary'"):
        validate(tmp_path, logits, target)
    record, _ = validate(tmp_path, logits, target, task="binary")
    assert record.methods == validate(tmp_path, logits.ravel(), target.ravel(), 600)[0].methods


def test_the_mask_of_a_thin_line_is_binary_if_the_task_says_so(tmp_path):
    logits, rows = drawn_for("multiclass", (4, 12, 20))
    line = one_hot(rows, 12).mT
    _, logged = validate(tmp_path, logits, line, task="binary")
    assert logged["ece"] == pytest.approx(reference_errors(logits.sigmoid(), line)[0], abs=1e-6)


@pytest.mark.parametrize("outputs", [LOGITS.softmax(dim=1), (LOGITS / 4).sigmoid()])
def test_a_multiclass_record_of_probabilities_is_stored_as_unreliable(tmp_path, outputs):
    with pytest.warns(PvlightWarning, match="like probabilities"):
        record, _ = validate(tmp_path, outputs, TARGET, 20, task="multiclass")
    assert "between 0 and 1" in record.unreliable


@pytest.mark.parametrize(
    ("logits", "target", "reason", "has_record"),
    [
        (LOGITS * torch.nan, TARGET, "NaN", False),
        (LOGITS, TARGET * 0, "one class", False),
        (LOGITS, TARGET * 0 + 255, "ignored", False),
        (LOGITS, LOGITS.argmax(dim=1), "perfectly", True),
        (-LOGITS, TARGET, "uniform guess", True),
        (LOGITS.softmax(dim=1), TARGET, "like probabilities", True),
    ],
)
def test_bad_multiclass_values_warn_and_do_not_end_the_run(tmp_path, logits, target, reason, has_record):
    with pytest.warns(PvlightWarning, match=reason):
        record, logged = validate(tmp_path, logits, target, 20, task="multiclass", ignore_index=255)
    assert (record is not None) == has_record
    of_classes = [
        f"{name}/{number}" for name in ("iou", "foreground_ece", "area_ratio") for number in range(5)
    ]
    assert sorted(logged) == sorted([*figure_names("multiclass"), *of_classes])


@pytest.mark.parametrize("task", TASKS)
def test_the_charts_use_the_class_names_as_plain_text_and_never_say_pv(tmp_path, task, monkeypatch):
    def keep(*arguments):
        charts.update(evaluation_charts(*arguments))
        return charts

    charts, names = {}, ["field", r"$\road$"]
    monkeypatch.setattr(callback_module, "evaluation_charts", keep)
    runner = trainer(tmp_path, CalibrationCallback(task=task, class_names=names), logger=CSVLogger(tmp_path))
    runner.validate(Identity(), batches(*drawn_for(task, (2, 2, 16, 16))), verbose=False)
    text = " ".join(one.get_text() for chart in charts.values() for one in chart.findobj(Text))
    assert names[1] in text
    assert "perfectly calibrated" in text
    assert "PV" not in text
    assert len(list(tmp_path.rglob("*.png"))) == 2


def test_the_panels_are_ordered_by_foreground_ece_and_show_it(tmp_path, monkeypatch):
    charts, names = {}, ["sky", "car", "road", "car"]
    monkeypatch.setattr(callback_module, "log_chart", lambda _, __, name, chart: charts.update({name: chart}))
    logits, target = drawn_for("multiclass", (4, 4, 32, 32))
    logits[:, 2] += 4
    callback = CalibrationCallback(task="multiclass", method="temperature", class_names=names)
    runner = trainer(tmp_path, callback, logger=CSVLogger(tmp_path))
    (logged,) = runner.validate(Identity(), batches(logits, target), verbose=False)
    errors = [logged[f"val/foreground_ece/{name}"] for name in ("sky", "car 1", "road", "car 3")]
    panels = charts["val/reliability_by_class"].axes
    assert panels[0].get_title() == "road"
    assert [one.texts[0].get_text().split()[-1] for one in panels] == [
        f"{e:.1%}" for e in sorted(errors)[::-1]
    ]
