"""Run as a script in the light install, this trains with the callback, and uses its checkpoint."""

import gc
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader, TensorDataset

import pvlight

ABSENT = ["rasterio", "pyogrio", "geopandas", "pandas", "segmentation_models_pytorch", "hydra", "onnxruntime"]


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Conv2d(3, 3, 1)
        torch.nn.init.dirac_(self.model.weight)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        return {"logits": self.model(batch[0]), "target": batch[1]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    gc.freeze()  # Each search for garbage, and the exit, would go through all that the imports have made.
    assert Path(pvlight.__file__).is_relative_to(sys.prefix)
    assert not any(map(find_spec, ABSENT))
    torch.manual_seed(0)
    images = torch.randn(8, 3, 16, 16)
    labels = (images + torch.randn_like(images)).argmax(dim=1)
    loader, module = DataLoader(TensorDataset(images, labels), 4), Module()
    callback = pvlight.CalibrationCallback(task="multiclass")
    loggers = [TensorBoardLogger("boards"), CSVLogger("tables")]
    Trainer(callbacks=[callback], logger=loggers, max_epochs=1, accelerator="cpu").fit(module, loader, loader)
    (path,) = Path().rglob("*.ckpt")
    record = pvlight.load_calibration(path)
    assert record == callback.record
    assert record.wrap(module.model)(images).shape == images.shape
    assert pvlight.fit_calibration([(images, labels)], "multiclass").pixels == labels.numel()
