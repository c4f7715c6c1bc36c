import pickle
import sys
import types

import pytest
import torch
from omegaconf import OmegaConf

from pvlight import InputError, NotCalibratedError, load_calibration, load_segmenter
from pvlight.checkpoints.torch_file import fingerprint
from tests.helpers import edit_checkpoint, save_stub_checkpoint


@pytest.fixture
def path(tmp_path):
    return save_stub_checkpoint(tmp_path / "a.ckpt", threshold=0.8)


def test_a_record_applies_its_temperature_and_threshold(path):
    record, logits = load_calibration(path), torch.tensor([0.5, 0.75])
    assert (record.temperature, record.threshold) == (0.5, 0.8)
    assert torch.allclose(record.probabilities(logits), torch.tensor([1, 1.5]).sigmoid())
    assert record.mask(logits).tolist() == [False, True]


def test_a_platt_record_applies_platts_own_threshold_and_still_reports_temperatures(path):
    edit_checkpoint(
        path, lambda checkpoint: checkpoint["pvlight_calibration"]["records"]["none"].update(method="platt")
    )
    record = load_calibration(path)
    assert record.mask(torch.tensor([-0.2, 0.0])).tolist() == [False, True]  # σ(z - 1) > 0.25
    assert (record.temperature, record.threshold) == (0.5, 0.8)


def test_format_1_as_released_opens_whole(tmp_path):
    """Written out in full, so that no change to the writer can change it."""
    points = {
        "high-recall": 0.1,
        "balanced": 0.2,
        "max-iou": 0.3,
        "high-precision": 0.4,
        "clutter-rejection": 0.5,
    }
    record = {
        "format": 1,
        "fingerprint": "ed07a111b33f3ba766cb64420af5808040219329a26940a1909b703fa53fc97d",
        "tta": "d4",
        "tile_size": 224,
        "gsd": 0.3,
        "method": "temperature",
        "methods": {
            "temperature": {"parameters": {"temperature": 0.25}, "thresholds": points},
            "platt": {"parameters": {"a": 4.0, "b": -0.5}, "thresholds": points},
            "isotonic": {"parameters": {"knots": [[-1.0, 0.01], [1.0, 0.9]]}, "thresholds": points},
        },
        "pixels": 1000,
        "positive_pixels": 20,
        "unreliable": None,
        "groups": ["north", "south"],
        "channels": 1,
    }
    entry = {"format": 1, "records": {"d4": record}, "tta": "d4", "none_because": None}
    torch.save(
        {"state_dict": {"w": torch.tensor([1.0, 2.0])}, "pvlight_calibration": entry}, tmp_path / "a.ckpt"
    )
    assert load_calibration(tmp_path / "a.ckpt", tta="d4").to_dict() == record | {"arrays": []}


def edit_record(path, change):
    edit_checkpoint(path, lambda checkpoint: change(checkpoint["pvlight_calibration"]["records"]["none"]))


@pytest.mark.parametrize(
    "addition",
    [
        lambda record: record["methods"].update(beta={"parameters": {"c": 1.0}, "thresholds": {}}),
        lambda record: record.update(task="binary"),
        lambda record: record["methods"]["platt"].update(converged=True),
    ],
    ids=["method", "field", "field of a method"],
)
def test_what_a_later_release_adds_to_a_record_is_skipped(path, addition):
    before = load_calibration(path)
    edit_record(path, addition)
    assert load_calibration(path) == before


def test_a_record_without_isotonic_opens(path):
    edit_record(path, lambda record: record["methods"].pop("isotonic"))
    record = load_calibration(path)
    assert (list(record.methods), record.temperature) == (["temperature", "platt"], 0.5)


def test_a_method_in_use_that_is_unknown_is_never_replaced_by_another(path):
    edit_record(path, lambda record: record["methods"].update(beta=record["methods"]["platt"]))
    edit_record(path, lambda record: record.update(method="beta"))
    with pytest.raises(InputError, match=r"cannot be read.*'beta'"):
        load_calibration(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.update(format=2),
        lambda entry: entry.update(records=3),
        lambda entry: entry["records"]["d4"].update(format=2),
        lambda entry: entry["records"]["d4"].pop("methods"),
        lambda entry: entry["records"]["d4"]["methods"]["temperature"]["parameters"].update(temperature=-1),
        lambda entry: entry["records"]["d4"].update(tile_size="64"),
    ],
    ids=["later set", "no records", "later record", "no methods", "negative temperature", "text as size"],
)
def test_a_damaged_record_is_refused_with_its_cure(path, damage):
    edit_checkpoint(path, lambda checkpoint: damage(checkpoint["pvlight_calibration"]))
    with pytest.raises(InputError, match=r"cannot be read.*pvlight calibrate"):
        load_calibration(path)


def test_a_missing_mode_names_those_that_there_are(path):
    with pytest.raises(NotCalibratedError, match=r"'rot4', only for tta='none' and tta='d4'.*--tta MODE"):
        load_calibration(path, tta="rot4")


def test_edited_weights_lose_their_record(path):
    edit_checkpoint(path, lambda checkpoint: checkpoint["state_dict"]["weight"][0].add_(1e-6))
    with pytest.raises(NotCalibratedError, match=r"weights were changed.*pvlight calibrate"):
        load_calibration(path)


def test_the_fingerprint_follows_values_and_not_layout_or_compilation():
    weight = torch.randn(2, 3, 4, 5)
    state = {"net.w": weight, "net.n": torch.tensor(3), "net.h": weight.bfloat16(), "net.e": torch.empty(0)}
    same = {key.replace("net.", "net._orig_mod."): value for key, value in reversed(state.items())}
    same["net._orig_mod.w"] = weight.contiguous(memory_format=torch.channels_last)
    assert fingerprint(same) == fingerprint(state) != fingerprint(state | {"net.n": torch.tensor(4)})


def test_pickled_objects_are_refused_unless_trusted(path):
    edit_checkpoint(path, lambda checkpoint: checkpoint.update(hyper_parameters=OmegaConf.create({"a": 1})))
    with pytest.raises(InputError, match=r"omegaconf.*--trust-checkpoint"):
        load_calibration(path)
    assert load_calibration(path, trust=True).temperature == 0.5


def test_opening_a_checkpoint_runs_none_of_its_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"x": Touch()}, tmp_path / "a.ckpt")
    (tmp_path / "b.ckpt").write_bytes(pickle.dumps(Touch(), protocol=2))
    for name in ("a.ckpt", "b.ckpt"):
        with pytest.raises(InputError):
            load_segmenter(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("keep", [0, 10, -100])
def test_a_truncated_checkpoint_is_named(path, keep):
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"a\.ckpt is truncated"):
        load_calibration(path)


def test_a_later_format_asks_for_an_upgrade(path):
    edit_checkpoint(path, lambda checkpoint: checkpoint["pvlight_calibration"].update(format=2))
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        load_calibration(path)


@pytest.mark.parametrize("change", [{"encoder": "tu-hf-hub:someone/model"}, {"name": "os.system"}])
def test_an_architecture_is_a_name_and_never_an_address(path, change):
    edit_checkpoint(path, lambda checkpoint: checkpoint["pvlight_model"]["architecture"].update(change))
    with pytest.raises(InputError, match="cannot be read"):
        load_segmenter(path)


@pytest.mark.parametrize("is_installed", [False, True], ids=["no module", "no class"])
def test_a_trusted_checkpoint_whose_class_is_missing_names_the_module(tmp_path, monkeypatch, is_installed):
    module = types.ModuleType("their_lab")
    module.Config = type("Config", (), {"__module__": "their_lab"})
    monkeypatch.setitem(sys.modules, "their_lab", module)
    torch.save({"cfg": module.Config()}, tmp_path / "a.ckpt")
    del module.Config
    if not is_installed:
        monkeypatch.delitem(sys.modules, "their_lab")
    with pytest.raises(InputError, match=r"cannot be imported.*their_lab"):
        load_calibration(tmp_path / "a.ckpt", trust=True)
