"""CalibrationCallback on a LightningModule that imports nothing else from pvlight.

python examples/own_module.py
"""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.ops import sigmoid_focal_loss

from pvlight import CalibrationCallback


class BlobFinder(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, masks = batch
        return sigmoid_focal_loss(self.net(images), masks, alpha=-1, reduction="mean")

    def validation_step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        images, masks = batch
        return {"logits": self.net(images), "target": masks}  # All that the callback needs.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def blobs(count: int) -> DataLoader:
    masks = (nn.functional.avg_pool2d(torch.randn(count, 1, 40, 40), 9, stride=1) > 0.1).float()
    return DataLoader(TensorDataset(masks + torch.randn_like(masks), masks), batch_size=8)


def main(folder: Path) -> str:
    L.seed_everything(0)
    best = ModelCheckpoint(monitor="val/iou", mode="max")
    trainer = L.Trainer(
        callbacks=[CalibrationCallback(), best], max_epochs=3, devices=1, default_root_dir=folder
    )
    trainer.fit(BlobFinder(), blobs(400), blobs(100))
    for name in ("val/ece", "val/ece_calibrated", "val/temperature"):
        print(f"{name}: {trainer.callback_metrics[name]:.4f}")
    print(f"pvlight.load_calibration reads the record from {best.best_model_path}")
    return best.best_model_path


if __name__ == "__main__":
    main(Path("outputs/own_module"))
