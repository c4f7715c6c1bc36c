"""Data and a module for each task. Run as a script, it validates and tests them on two processes."""

import sys
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader, TensorDataset

from pvlight import CalibrationCallback
from tests.callback.toy import trainer

TASKS = ["binary", "multiclass", "multilabel"]
# The first has more pixels than the sample keeps. In the last two, one rank has only a repeated sample.
ON_TWO_RANKS = [
    ("multiclass", (5, 4, 512, 512)),
    ("multilabel", (1, 2, 32, 32)),
    ("multiclass", (1, 3, 32, 32)),
]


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


def validated_and_tested(folder, task, shape, **options):
    callback, module = CalibrationCallback(task=task), Identity()
    runner = trainer(folder, callback, **options)
    (figures,) = runner.validate(module, batches(*drawn_for(task, shape)), verbose=False)
    (held_out,) = runner.test(module, batches(*drawn_for(task, shape, seed=1)), verbose=False)
    return callback.record, figures | held_out


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for case, (task, shape) in enumerate(ON_TWO_RANKS):
        record, figures = validated_and_tested(folder, task, shape, devices=2, strategy="ddp")
        rank = torch.distributed.get_rank()
        torch.save({"record": record.to_dict(), "figures": figures}, folder / f"{case}-{rank}.pt")
