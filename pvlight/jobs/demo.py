"""``pvlight demo``: the whole job on synthetic roofs, with nothing to download."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import shapely
from hydra import compose
from omegaconf import DictConfig
from shapely.geometry import shape

from pvlight.checkpoints.card import ModelCard
from pvlight.checkpoints.io import read_checkpoint
from pvlight.data.synthetic import GSD, village, write_tiles
from pvlight.errors import InputError
from pvlight.files import atomic_outputs, check_writable
from pvlight.geo.exports import write_geojson
from pvlight.geo.georeference import DEFAULT_CRS, parse_crs, placed_at
from pvlight.geo.raster import describe, write_raster
from pvlight.jobs import calibrate, train, vectorize
from pvlight.jobs.overrides import escaped, quoted
from pvlight.jobs.prediction import check_network_settings
from pvlight.jobs.settings import typed
from pvlight.reports.tables import closing_lines

log = logging.getLogger(__name__)

_VILLAGES = {"train": 20, "val": 10, "test": 4}
_TILE_SIZE = 128
_SCENE_SHAPE = (440, 770)
_SCENE_ORIGIN = (500_000, 5_400_000)
_ENTRIES = ("data", "run", "scene.tif", "scene.geojson", "arrays")


def run(cfg: DictConfig) -> None:
    settings = typed(train.TrainSettings, cfg)
    out, data = Path(settings.out), Path(settings.out, "data")
    check_network_settings(settings, fits=True)
    check_writable(out)
    _clear_earlier_demo(out)

    log.info("1/4 Drawing synthetic roofs")
    labelled = _write_scene(out, settings.seed + 1)
    write_tiles(data, _VILLAGES, _TILE_SIZE, settings.seed)

    log.info("\n2/4 Training")
    cfg.data.root, cfg.out = escaped(str(data)), escaped(str(out / "run"))
    train.run(cfg)

    shared = {"checkpoint": out / "run" / "best.ckpt"} | {
        key: getattr(settings, key) for key in ("device", "precision", "tta")
    }
    log.info("\n3/4 Calibrating")
    audited = {"data.root": data, "method": settings.method, "out": out / "run" / "calibration"}
    calibrate.run(_config("calibrate", shared | audited))
    log.info("\n4/4 Vectorizing")
    vectorize.run(_config("vectorize", shared | {"image": out / "scene.tif", "out": out / "arrays"}))

    features = json.loads((out / "arrays" / "arrays.geojson").read_bytes())["features"]
    found = shapely.union_all([shape(feature["geometry"]) for feature in features])
    truth = shapely.union_all(labelled)
    iou = (found & truth).area / (found | truth).area
    print(f"\nThe scene has {len(labelled)} arrays. The demo found {len(features)}, at IoU {iou:.3f}.")
    print(closing_lines([out / name for name in _ENTRIES], ["tensorboard", "--logdir", out / "run"]))


def _config(job: str, values: dict[str, object]) -> DictConfig:
    return compose(job, [f"{key}={quoted(str(value))}" for key, value in values.items()])


def _clear_earlier_demo(out: Path) -> None:
    """Make room for a new run, but touch nothing that a demo did not write."""
    scene, checkpoints = out / "scene.tif", [out / "run" / name for name in ("best.ckpt", "last.ckpt")]
    is_demo = scene.is_file() and describe(scene).synthetic
    is_demo = is_demo and all(
        ModelCard.of(read_checkpoint(path)).synthetic for path in checkpoints if path.exists()
    )
    if not is_demo and (taken := [out / name for name in _ENTRIES if (out / name).exists()]):
        raise InputError(f"{taken[0]} exists, and the demo would write over it. Choose an empty folder.")
    for path in checkpoints:
        path.unlink(missing_ok=True)
    shutil.rmtree(out / "run" / "tensorboard", ignore_errors=True)


def _write_scene(out: Path, seed: int) -> np.ndarray:
    """Returns the true arrays, in the scene's coordinate system."""
    scene = village(*_SCENE_SHAPE, np.random.default_rng(seed))
    grid = placed_at(_SCENE_ORIGIN, GSD, parse_crs(DEFAULT_CRS, "CRS"), _SCENE_SHAPE)
    labelled = grid.project(shapely.transform(np.array(scene.arrays), lambda metres: metres / GSD), grid.crs)
    with atomic_outputs(out) as stage:
        write_raster(
            stage / "scene.tif", scene.rgb, synthetic=True, transform=grid.transform, crs=DEFAULT_CRS
        )
        write_geojson(stage / "scene.geojson", labelled, {"id": np.arange(len(labelled)) + 1}, grid.crs)
    return labelled
