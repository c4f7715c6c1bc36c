"""A command's settings are its library function's parameters, with their defaults and types."""

from pathlib import Path

import pytest
from omegaconf import OmegaConf

import pvlight
from tests.helpers import RELEASED, box_mask, flattened, read_json, save_raster

MANUAL = read_json(RELEASED.with_name("release-2") / "interface.json")
# In calibrate, a null has come to stand for d4, and vectorize's mask settings no longer refer to `data`.
REWORDED = {"calibrate": {"tta"}, "vectorize": {"positive_values", "mask_threshold"}}
# CHANGELOG.md has the upgrade steps for these. In measure, a null stands for the map's own, or the default.
CHANGED = {
    "calibrate": {"method": "auto"},
    "vectorize": {"tilt_deg": 30, "module.wp": 310},
    "measure": dict.fromkeys(["tilt_deg", "module.wp", "module.size_m", "min_area_m2", "losses_percent"]),
}


@pytest.mark.parametrize("job", sorted(MANUAL["flags"].keys() - {"train", "demo"}))
def test_cfg_job_lists_the_released_defaults(command_line, job):
    positional = {name: key for name, key in MANUAL["flags"][job].items() if name.isupper()}
    printed = command_line(job, *positional, "--cfg", "job")
    config = flattened(OmegaConf.to_container(OmegaConf.create(printed)))
    expected = MANUAL["config"][job] | CHANGED.get(job, {})
    for key in config.keys() & expected.keys() - {*positional.values(), *REWORDED.get(job, ())}:
        assert config[key] == expected[key], key


def test_a_default_in_the_signature_is_the_commands_default(command_line, monkeypatch):
    monkeypatch.setitem(pvlight.measure.__wrapped__.__kwdefaults__, "module_wp", 455.0)
    assert OmegaConf.create(command_line("measure", "a.gpkg", "out", "--cfg", "job")).module.wp == 455


def test_overrides_reach_the_function_with_its_types(command_line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("2024").mkdir()
    save_raster(Path("2024/a.tif"), box_mask() * 7)
    overrides = ["image=2024", "out=2025", "mask=true", "positive_values=7", "module.size_m=[2,1]"]
    command_line("vectorize", "IMAGE", "OUT", *overrides, "module.wp='500'", "formats=csv", "tilt_deg=0")
    summary = read_json(Path("2025/summary.json"))
    assert (summary["modules"], summary["kwp"], summary["files"][0]) == (16, 8, "arrays.csv")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tilt_deg=steep", "tilt_deg: Value 'steep'"),
        ("module.size_m=[long,1]", "module.size_m"),
        ("mask=perhaps", "mask: Value 'perhaps'"),
        ("+tilt=30", "tilt"),
        ("formats=null", "--format must be one of"),
        ("formats=[]", "--format needs at least one"),
        ("data.positive_values=7", "Key 'data'"),
    ],
)
def test_a_wrong_key_or_type_is_named(refused, tmp_path, override, message):
    assert message in refused("vectorize", "a.tif", tmp_path, override)
