"""A model is passed on, so it names no folder and no site, and still knows the groups that it has seen."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import pvlight
from pvlight.checkpoints.groups import hashed_groups, known_groups
from pvlight.training.config import quoted
from pvlight.training.run_folder import without_folders
from tests.helpers import RELEASED, TINY_CHECKPOINT, edit_checkpoint, save_tiles
from tests.training.test_train_config import ONE_STEP

pytestmark = pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")

SITES = {"train": "48.712345,11.456789", "val": "-33.912345,18.456789"}


def assert_private(folder, secret_folder):
    secrets = re.compile(rb"12345,|" + re.escape(str(secret_folder).encode()))
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    assert [path.name for path in files if secrets.search(path.read_bytes())] == []


def manifest(folder, groups):
    """Lists the tiles by their absolute paths, from another folder."""
    tiles = save_tiles(folder / "tiles", count=1)
    rows = [
        {kind: str(next((tiles / split / f"{kind}s").iterdir())) for kind in ("image", "mask")}
        | {"split": split, "spatial_group": groups.get(split)}
        for split in ("train", "val")
    ]
    (folder / "list").mkdir()
    (folder / "list/manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "list"


@pytest.mark.parametrize(("groups", "logger"), [(SITES, "tensorboard"), ({}, "csv")], ids=["sites", "paths"])
def test_a_run_and_its_audit_hold_no_folder_or_site_and_a_shared_group_is_still_found(
    tmp_path, groups, logger
):
    data, out = manifest(tmp_path, groups), tmp_path / "out"
    start = quoted(str(shutil.copy(TINY_CHECKPOINT, tmp_path)))
    logs = f"+logger.save_dir={quoted(str(out / 'logs'))}"
    pvlight.train(data, out, [*ONE_STEP, f"init={start}", f"logger={logger}", logs])
    audit = pvlight.evaluate(data, out / "best.ckpt", split="val")
    audit.write(out / "evaluation")
    assert_private(out, tmp_path)
    assert "val0-a.png" in audit.summary["worst_groups"][0]["name"]
    assert any("also used for the calibration" in one for one in audit.summary["warnings"])

    # Here the model alone can tell, because the data has no train split.
    rows = (data / "manifest.jsonl").read_text().splitlines()
    (data / "manifest.jsonl").write_text(rows[0].replace('"split": "train"', '"split": "test"'))
    warnings = pvlight.evaluate(data, out / "best.ckpt").summary["warnings"]
    assert any("also used for training" in one for one in warnings)


def test_any_setting_that_is_a_path_or_a_url_is_stored_by_its_name():
    settings = {
        "logger": {"tracking_uri": "https://me:hunter2@example.org/runs?token=1"},
        "loss": {"weights": ["C:\\Users\\me\\a.pt", "/home/me/b.pt"], "mode": "binary"},
        "init": "../customers/c.ckpt",
    }
    assert without_folders(settings) == {
        "logger": {"tracking_uri": "runs"},
        "loss": {"weights": ["a.pt", "b.pt"], "mode": "binary"},
        "init": "c.ckpt",
    }


def with_secrets(path, folder):
    """Makes a checkpoint name its sites and its folder, as earlier releases did."""

    def change(checkpoint):
        checkpoint["pvlight_model"]["train_groups"] = [SITES["train"]]
        for record in checkpoint["pvlight_calibration"]["records"].values():
            record["groups"] = [SITES["val"]]
        for state in checkpoint["callbacks"].values():
            if "dirpath" in state:
                best = str(folder / Path(state["best_model_path"]).name)
                state |= {"dirpath": str(folder), "best_model_path": best, "kth_best_model_path": best}
                state["best_k_models"] = {best: state["kth_value"]}

    return edit_checkpoint(path, change)


def test_calibrating_or_saving_an_earlier_checkpoint_drops_its_secrets(tiles, tmp_path):
    earlier = with_secrets(shutil.copy(TINY_CHECKPOINT, tmp_path), tmp_path)
    pvlight.calibrate(tiles, earlier, tta="none").write(tmp_path / "out")
    pvlight.load_model(earlier).save(tmp_path / "out/saved.ckpt")
    assert_private(tmp_path / "out", tmp_path)
    model = pvlight.load_model(tmp_path / "out/calibrated.ckpt")
    assert known_groups(SITES.values(), model.card.train_groups) == {SITES["train"]}
    assert known_groups(SITES.values(), model.records["d4"].groups) == {SITES["val"]}


def test_exporting_an_earlier_model_drops_its_sites(tmp_path):
    earlier = RELEASED.with_name("release-2") / "onnx/int8.onnx"
    sites = pvlight.load_model(earlier).record.groups
    exported = pvlight.export(earlier, tmp_path)
    assert all(site.encode() in earlier.read_bytes() for site in sites)
    assert not any(site.encode() in exported.path.read_bytes() for site in sites)
    assert known_groups(sites, exported.model.record.groups) == set(sites) != set()


def test_resuming_an_earlier_run_drops_its_secrets_from_a_best_checkpoint_that_stays(tiles, tmp_path):
    settings = [*ONE_STEP, "callbacks.best.monitor=step", "callbacks.best.mode=min"]
    pvlight.train(tiles, tmp_path, settings)
    for name in ("best.ckpt", "last.ckpt"):
        with_secrets(tmp_path / name, tmp_path / "earlier")
    pvlight.train(tiles, tmp_path, [*settings, "trainer.max_epochs=2", "resume=true"])
    assert torch.load(tmp_path / "best.ckpt")["global_step"] == 1
    assert_private(tmp_path, tmp_path)


def test_each_data_set_has_its_own_salt_and_hashing_twice_changes_nothing():
    one, other = hashed_groups(["north", "south"]), hashed_groups(["north", "west"])
    assert not set(one) & set(other)
    assert hashed_groups(one) == one
    assert known_groups(["north", "west", "east", "old"], [*one, *other, "old"]) == {"north", "west", "old"}
