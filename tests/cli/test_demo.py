import re
import shutil

import pytest
import shapely

from tests.helpers import RELEASED, TINY_NETWORK, iou, read_arrays


def test_the_demo_reports_its_true_overlap_and_can_run_again(command_line, tmp_path, monkeypatch):
    monkeypatch.setattr("pvlight.cli.demo._VILLAGES", {"train": 4, "val": 1, "test": 1})
    monkeypatch.setattr("pvlight.cli.demo._TILE_SIZE", 96)
    tiny = [*TINY_NETWORK, "optimizer.learning_rate=0.01", "tta=none"]
    # The folder holds what an earlier demo leaves: a synthetic scene, and a run on such roofs.
    shutil.copy(RELEASED / "scene.tif", tmp_path)
    shutil.copytree(RELEASED / "run", tmp_path / "run")
    printed = command_line(
        "demo", tmp_path, *tiny, "trainer.max_epochs=8", "trainer.check_val_every_n_epoch=8"
    )
    found, truth = (
        shapely.union_all(read_arrays(tmp_path / name)[0]) for name in ("arrays", "scene.geojson")
    )
    assert float(re.findall(r"at IoU (\d\.\d+)", printed)[-1]) == pytest.approx(iou(found, truth), abs=1e-3)
    assert iou(found, truth) > 0.3  # PV covers 5% of the scene.
    assert "synthetic roofs, and" not in printed


def test_the_demo_writes_over_nothing_of_the_users(refused, tmp_path):
    (tmp_path / "data").mkdir()
    assert "Choose an empty folder" in refused("demo", tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["data"]
