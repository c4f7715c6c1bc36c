import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from tests.helpers import (
    RELEASED,
    SMALL_RUN,
    TINY_CHECKPOINT,
    TINY_ONNX,
    box_mask,
    photo_of,
    read_json,
    save_picture,
    save_raster,
    save_tiles,
)

ROOT = Path(__file__).parents[2]


def test_mapping_with_an_onnx_model_loads_no_torch_and_no_matplotlib(tmp_path):
    script = "import sys; from pvlight.cli import main; main(); print(*sys.modules)"
    words = ["vectorize", RELEASED / "scene.tif", tmp_path, "--checkpoint", TINY_ONNX, "--tta", "none"]
    printed = subprocess.check_output([sys.executable, "-c", script, *words], text=True)
    loaded = set(printed.splitlines()[-1].split())
    assert "onnxruntime" in loaded
    assert not loaded & {"torch", "matplotlib", "onnx", "distributed", "pvlib", "ezdxf"}


@pytest.mark.parametrize(
    "name",
    [
        "a b",
        "a=b,c",
        "[a]{b}(c)",
        "${oc.env:HOME}",
        "\\${a}",
        "Zürich",
        'it\'s "a"',
        "a\\",
        "null",
        "1e3",
        "???",
        "#*",
    ],
)
def test_paths_work_as_typed_from_any_folder(command_line, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    save_raster(tmp_path / "a.tif", box_mask()).rename(tmp_path / f"{name}.tif")
    command_line("vectorize", f"{name}.tif", name, "--mask")
    assert read_json(tmp_path / name / "summary.json")["arrays"] == 1
    assert len(list(tmp_path.iterdir())) == 2


def test_flags_are_overrides_and_those_that_follow_win(command_line):
    flags = [
        "--gsd",
        "0.2",
        "--tta",
        "flips",
        "tta=rot4",
        "experiment=california_cpu",
        "trainer.max_epochs=3",
    ]
    cfg = OmegaConf.create(command_line("train", "my data", "out", *flags, "--cfg", "job"))
    assert (cfg.data.root, cfg.data.gsd, cfg.tta, cfg.trainer.max_epochs) == ("my data", 0.2, "rot4", 3)
    assert cfg.trainer.max_time  # The experiment sets it.


@pytest.mark.parametrize("job", ["train", "calibrate", "vectorize"])
def test_the_top_level_scripts_are_hydra_apps(job, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [f"{job}.py", "tta=flips", "--cfg", "job"])
    runpy.run_path(str(ROOT / f"{job}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert OmegaConf.create(printed).tta == "flips"


def test_a_mistake_exits_with_one_line_and_no_traceback(tmp_path):
    ended = subprocess.run(
        [sys.executable, ROOT / "vectorize.py"], check=False, capture_output=True, text=True, cwd=tmp_path
    )
    assert (ended.returncode, ended.stderr) == (1, "error: image is not set. Add image=… to the command.\n")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train nowhere out", "no data folder nowhere"),
        ("train data a.png", "a.png is a file"),
        ("train data out --device cuda", "cuda is not available here. Use --device cpu"),
        ("train data out --device gpu", "auto, cuda, mps, cpu"),
        ("train data out --tta d8", "none, flips, rot4, d4"),
        ("train data out --precision 8", "auto, 32, bf16, 16"),
        ("train data out --gsd 30", "30 cm"),
        ("train data out --gsd 0,3", "invalid float"),
        ("train data out --epochs 3", "--epochs is neither"),
        ("train data out --resume", "to resume from"),
        ("train data out model=unet", "deeplabv3plus_resnet18"),
        ("train data out model.encoder=nonsense", "Cannot build the encoder"),
        ("train data out data.batch_size=1", "from 2"),
        ("train data out data.batch_size=many", "data.batch_size"),
        ("train data out data.group_pattern='('", "not a regular expression"),
        ("train data out trainer.max_epoch=3", "max_epoch"),
        (f"train data out trainer.max_epochs=many {' '.join(SMALL_RUN)}", "trainer"),
        ("train data out +tilesize=3", "tilesize"),
        ("calibrate data nowhere.ckpt out", "no checkpoint file nowhere.ckpt"),
        ("calibrate data a.png out", "not a PyTorch checkpoint"),
        ("calibrate data best.ckpt out --threshold 50", "between 0 and 1"),
        ("calibrate data best.ckpt out model.gsd=0.2", "needs a model="),
        ("calibrate data calibrated.ckpt .", "replace the input"),
        ("evaluate data best.ckpt out model=deeplabv3plus_resnet18", "only train and calibrate"),
        ("evaluate data best.ckpt out", "no folder data/test"),
        ("evaluate data best.ckpt out --method beta", "temperature, platt"),
        ("vectorize a.png out --mask --aoi a.gpkg --aoi b.gpkg", "--aoi takes one file"),
        ("vectorize a.png out --mask --gsd 0.1 --bands 0", "numbered 1 to 3"),
        ("vectorize a.png out --checkpoint best.ckpt", "--gsd 0.10"),
        ("vectorize nowhere.tif out --checkpoint best.ckpt", "no image file or folder nowhere.tif"),
        ("vectorize best.ckpt out --checkpoint best.ckpt", "best.ckpt cannot be read as an image"),
        ("vectorize a.png out --checkpoint best.ckpt --gsd 0.1 --tile-size 5", "from 32"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(refused, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    for name in ("best.ckpt", "calibrated.ckpt"):
        shutil.copy(TINY_CHECKPOINT, name)
    save_tiles(tmp_path / "data")
    save_picture(tmp_path / "a.png", photo_of(box_mask()).transpose(1, 2, 0))
    assert message in refused(*command.split())
    assert not (tmp_path / "out").exists()
