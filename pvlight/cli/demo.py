"""``pvlight demo``: the whole job on synthetic roofs, with nothing to download."""

import logging
import shutil
from pathlib import Path

from omegaconf import DictConfig

from pvlight.audit.audit import calibrate, check_fitting_options
from pvlight.checkpoints.card import ModelCard
from pvlight.checkpoints.torch_file import read_checkpoint
from pvlight.cli.commands import print_closing_lines, run_train
from pvlight.data.synthetic import synthetic_roofs, write_tiles
from pvlight.errors import InputError
from pvlight.folders import check_out
from pvlight.geo.exports import write_feature_collection
from pvlight.geo.raster import describe
from pvlight.mapping.vectorize import vectorize
from pvlight.models.devices import choose_device
from pvlight.training.config import escaped, typed
from pvlight.training.settings import TrainSettings

log = logging.getLogger(__name__)

_VILLAGES = {"train": 20, "val": 10, "test": 4}
_TILE_SIZE = 128
_SCENE_SHAPE = (440, 770)
_ENTRIES = ("data", "run", "scene.tif", "scene.geojson", "arrays")


def run_demo(cfg: DictConfig) -> None:
    settings = typed(TrainSettings, cfg)
    out, data = Path(settings.out), Path(settings.out, "data")
    check_fitting_options(settings.tta, settings.method)
    choose_device(settings.device)
    check_out(out)
    _clear_earlier_demo(out)

    log.info("1/4 Drawing synthetic roofs")
    labelled = synthetic_roofs(out / "scene.tif", _SCENE_SHAPE, settings.seed + 1)
    write_feature_collection(out / "scene.geojson", labelled, {})
    write_tiles(data, _VILLAGES, _TILE_SIZE, settings.seed)

    log.info("\n2/4 Training")
    cfg.data.root, cfg.out = escaped(str(data)), escaped(str(out / "run"))
    run_train(cfg)

    checkpoint = out / "run" / "best.ckpt"
    options = {key: cfg[key] for key in ("device", "precision", "tta")}
    log.info("\n3/4 Calibrating")
    calibrate(data, checkpoint, method=settings.method, **options).write(out / "run" / "calibration")
    log.info("\n4/4 Vectorizing")
    pv_map = vectorize(out / "scene.tif", checkpoint, out=out / "arrays", **options)
    print(pv_map)

    found, truth = pv_map.arrays.union_all(), labelled.union_all()
    iou = (found & truth).area / (found | truth).area
    print(f"\nThe scene has {len(labelled)} arrays. The demo found {len(pv_map.arrays)}, at IoU {iou:.3f}.")
    print_closing_lines([out / name for name in _ENTRIES], ["tensorboard", "--logdir", out / "run"])


def _clear_earlier_demo(out: Path) -> None:
    """Make room for a new run, but touch nothing that a demo did not write."""
    scene, checkpoints = out / "scene.tif", [out / "run" / name for name in ("best.ckpt", "last.ckpt")]
    cards = (ModelCard.of(read_checkpoint(path)) for path in checkpoints if path.exists())
    is_demo = scene.is_file() and describe(scene).synthetic and all(card.synthetic for card in cards)
    if not is_demo and (taken := [out / name for name in _ENTRIES if (out / name).exists()]):
        raise InputError(f"{taken[0]} exists, and the demo would write over it. Choose an empty folder.")
    for path in checkpoints:
        path.unlink(missing_ok=True)
    shutil.rmtree(out / "run" / "tensorboard", ignore_errors=True)
