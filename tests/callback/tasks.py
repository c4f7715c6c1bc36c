"""Data and a module for each task."""

import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader, TensorDataset

TASKS = ["binary", "multiclass", "multilabel"]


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
