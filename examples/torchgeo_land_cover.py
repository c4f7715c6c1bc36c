"""CalibrationCallback on TorchGeo's SemanticSegmentationTask, unchanged, for five classes of land cover.

    pip install torchgeo
    python examples/torchgeo_land_cover.py DATA OUT

DATA is the Dubai data set of Humans in the Loop, or any other that is laid out as
{train,val,test}/{images,masks}. Its masks are PNG files of class numbers, with 255 for unlabelled pixels.
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor
from torch.utils.data import DataLoader
from torchgeo.trainers import SemanticSegmentationTask
from torchvision.io import decode_image

from pvlight import CalibrationCallback

CLASSES = ["building", "land", "road", "vegetation", "water"]
UNLABELLED, TILE_SIZE = 255, 224


def tiles(split: Path) -> list[dict[str, Tensor]]:
    """Cut a split's pictures into whole tiles, as the samples that TorchGeo expects."""
    samples = []
    for path in sorted(split.glob("images/*")):
        planes = torch.cat([decode_image(path, "RGB"), decode_image(split / "masks" / f"{path.stem}.png")])
        grid = planes.unfold(1, TILE_SIZE, TILE_SIZE).unfold(2, TILE_SIZE, TILE_SIZE).flatten(1, 2)
        samples += [{"image": tile[:3] / 127.5 - 1, "mask": tile[3].long()} for tile in grid.unbind(1)]
    return samples


def main(data: Path, out: Path, epochs: int, precision: str = "32-true", pretrained: bool = True) -> None:
    L.seed_everything(0)
    task = SemanticSegmentationTask(
        backbone="tu-resnet18.a1_in1k", weights=pretrained, num_classes=len(CLASSES), ignore_index=UNLABELLED
    )
    # This is all that pvlight needs. The task's network is `task.model`, and its labels are batch["mask"].
    calibration = CalibrationCallback(
        task="multiclass",
        logits_from="model",
        target_key="mask",
        ignore_index=UNLABELLED,
        class_names=CLASSES,
    )
    best = ModelCheckpoint(monitor="val/iou", mode="max")
    trainer = L.Trainer(
        callbacks=[calibration, best], max_epochs=epochs, devices=1, precision=precision, default_root_dir=out
    )
    trainer.fit(task, DataLoader(tiles(data / "train"), 8, shuffle=True), DataLoader(tiles(data / "val"), 8))
    trainer.test(task, DataLoader(tiles(data / "test"), 8), ckpt_path="best")
    print(calibration.record)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--precision", default="32-true", help="bf16-mixed is faster where it is native")
    main(**vars(parser.parse_args()))
