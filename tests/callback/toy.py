"""A module that knows nothing of pvlight, with its data and a quiet Trainer."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import drawn


class Toy(LightningModule):
    """Starts as the identity, so its logits are its inputs."""

    def __init__(self, head=lambda logits: logits, learning_rate=0.1):
        super().__init__()
        self.net = torch.nn.Conv2d(1, 1, 1)
        torch.nn.init.ones_(self.net.weight)
        torch.nn.init.zeros_(self.net.bias)
        self.head, self.learning_rate = head, learning_rate

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.binary_cross_entropy_with_logits(self(batch[0])[:, 0], batch[1].float())

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return {"logits": self.head(self(batch[0])), "target": batch[1]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.learning_rate)


def loader(samples=8, batch_size=2, **options):
    logits, target = drawn((samples, 24, 32), **options)
    return DataLoader(TensorDataset(logits[:, None], target), batch_size)


def trainer(folder, *callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    settings = quiet | {"accelerator": "cpu", "max_epochs": 2} | options
    return Trainer(default_root_dir=folder, callbacks=list(callbacks), **settings)
