"""Run as a script, this trains, validates and tests on two processes, and writes its results to a folder.

All cases share one launch, and the ranks are forked, since the imports take longer than all of the cases.
"""

import gc
import os
import sys
from pathlib import Path

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.callbacks import ModelCheckpoint

from benchmarks.choice import weighted_logits
from pvlight import BinaryECE, CalibrationCallback
from tests.callback.toy import Identity, Toy, batches, drawn_for, loader, trainer

SAMPLES_AND_BATCH_SIZES = [(3, 1), (3, 2), (1, 4), (9, 2), (4, 2)]
# The first has more pixels than the sample keeps. In the last two, one rank has only a repeated sample.
TASKS_AND_SHAPES = [
    ("multiclass", (5, 4, 512, 512)),
    ("multilabel", (1, 2, 32, 32)),
    ("multiclass", (1, 3, 32, 32)),
]
# The ranks merge their pools of images at different times, and one has a repeated sample.
WEIGHTED = {
    "multiclass": (weighted_logits([1, 2, 4, 8, 16], 1.5, 0, images=65, side=24), {}),
    "binary": (weighted_logits([1, 10], 1.5, 0, images=65, side=24), {"target_recall": 0.9}),
}


class Logging(Toy):
    def __init__(self):
        super().__init__(head=torch.clone, learning_rate=0)
        self.ece = BinaryECE(from_logits=True)

    def validation_step(self, batch, batch_idx):
        outputs = super().validation_step(batch, batch_idx)
        self.ece.update(outputs["logits"], outputs["target"])
        self.log("own_ece", self.ece)
        return outputs


def trained(folder, strategy, samples, batch_size):
    saver = ModelCheckpoint(folder, "best", monitor="val/iou", mode="max")
    ranks = trainer(folder, CalibrationCallback(), saver, devices=2, strategy=strategy, max_epochs=1)
    ranks.fit(Logging(), loader(), loader(samples, batch_size))
    return ranks


def validated_and_tested(folder, task, shape, **options):
    callback, module = CalibrationCallback(task=task), Identity()
    runner = trainer(folder, callback, **options)
    (figures,) = runner.validate(module, batches(*drawn_for(task, shape)), verbose=False)
    (held_out,) = runner.test(module, batches(*drawn_for(task, shape, seed=1)), verbose=False)
    return callback.record, figures | held_out


def chosen(folder, task, **options):
    data, arguments = WEIGHTED[task]
    callback = CalibrationCallback(task=task, **arguments)
    trainer(folder, callback, **options).validate(Identity(), batches(*data, 8), verbose=False)
    return callback.record


def run_rank(rank, folder, port):
    """Lightning takes a process with these variables for one that a launcher has started."""
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for samples, batch_size in SAMPLES_AND_BATCH_SIZES:
        place = folder / f"{samples}-{batch_size}"
        ranks = trained(place, "ddp", samples, batch_size)
        if ranks.is_global_zero:
            torch.save(ranks.callback_metrics, place / "seen.pt")
    for case, (task, shape) in enumerate(TASKS_AND_SHAPES):
        record, figures = validated_and_tested(folder, task, shape, devices=2, strategy="ddp")
        torch.save({"record": record.to_dict(), "figures": figures}, folder / f"{case}-{rank}.pt")
    for task in WEIGHTED:
        torch.save(chosen(folder, task, devices=2, strategy="ddp").to_dict(), folder / f"{task}-{rank}.pt")


def main(folder):
    trained(folder / "workers", "ddp_fork", 3, 2)  # It is ddp_spawn without the imports.
    port = find_free_network_port()
    torch.multiprocessing.start_processes(run_rank, (folder, port), nprocs=2, start_method="fork")


if __name__ == "__main__":
    gc.freeze()  # Each search for garbage would go through all that the imports have made.
    torch.set_num_threads(1)  # A forked process cannot use its parent's threads.
    main(Path(sys.argv[1]))
