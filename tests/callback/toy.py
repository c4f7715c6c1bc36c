"""Modules that know nothing of pvlight, data for each task, and a quiet Trainer."""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers import drawn

TASKS = ["binary", "multiclass", "multilabel"]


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


class Steps:
    """The methods of a module whose logits start as its inputs, for either of Lightning's namespaces."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return inputs * self.gain

    def training_step(self, batch, batch_idx):
        return self.gain**2

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return {"logits": self(batch[0]), "target": batch[1]}

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        return self.validation_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Identity(Steps, LightningModule):
    pass


def drawn_for(task, shape, temperature=2.0, seed=0):
    """Logits of ``shape``, and labels that follow them at ``temperature``. A binary task has one channel."""
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(shape, generator=generator)
    uniform = torch.rand(shape, generator=generator)
    if task == "multiclass":
        return logits * temperature, (logits - (-uniform.log()).log()).argmax(dim=1)
    target = (uniform < logits.sigmoid()).long()
    return (
        (logits * temperature, target)
        if task == "multilabel"
        else (logits[:, :1] * temperature, target[:, 0])
    )


def batches(logits, target, batch_size=2):
    return DataLoader(TensorDataset(logits, target), batch_size)


def loader(samples=8, batch_size=2, **options):
    logits, target = drawn((samples, 24, 32), **options)
    return batches(logits[:, None], target, batch_size)


def trainer(folder, *callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    settings = quiet | {"accelerator": "cpu", "max_epochs": 2} | options
    return Trainer(default_root_dir=folder, callbacks=list(callbacks), **settings)
