"""What the callback adds to training, and the audit to its pass.

    python -m benchmarks.overhead train DATA OUT experiment=california_cpu
    python -m benchmarks.overhead calibrate DATA CHECKPOINT OUT --method auto
    python -m benchmarks.overhead torchgeo DATA OUT --precision bf16-mixed
    python -m benchmarks.overhead classes 150 OUT      # a U-Net on random pictures with so many classes

The first two take the arguments of `pvlight`, and the third those of examples/torchgeo_land_cover.py. The
parts are timed inside one run, since two runs differ by more than they cost. Times are CPU seconds, summed
over the threads, so set OMP_NUM_THREADS=1.
"""

import runpy
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import segmentation_models_pytorch as smp
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, TensorDataset

from pvlight import Audit, CalibrationCallback
from pvlight.audit import audit as auditing
from pvlight.audit import predictions as predicting
from pvlight.callback.batches import LogitSource
from pvlight.cli import main

seconds: Counter[str] = Counter()


def timed(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        try:
            return method(*args, **kwargs)
        finally:
            seconds[method.__name__] += time.process_time() - start

    return run


def training(run: Callable[[], object]) -> None:
    for name, hook in list(vars(CalibrationCallback).items()):
        if name.startswith("on_") or name == "state_dict":
            setattr(CalibrationCallback, name, timed(hook))
    LogitSource._keep, fit = timed(LogitSource._keep), timed(Trainer.fit)

    def fit_and_report(*args: Any, **kwargs: Any) -> None:
        fit(*args, **kwargs)
        rest = seconds.pop("fit") - (added := seconds.total())
        print(f"The callback adds {added:.2f} s to {rest:.1f} s: {added / rest:.2%}")
        print(", ".join(f"{name} {value:.2f} s" for name, value in seconds.most_common(3)))

    Trainer.fit = fit_and_report
    run()


def torchgeo_example() -> None:
    del sys.argv[1]
    runpy.run_module("examples.torchgeo_land_cover", run_name="__main__")


class Segmentation(LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.model = smp.Unet("resnet18", encoder_weights=None, classes=classes)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> dict[str, Tensor]:
        return {"logits": self.model(batch[0]), "target": batch[1]}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3, fused=True)


def many_classes() -> None:
    """Train one epoch of 1,280 pictures of 128 px, and validate on 128. Each class has a colour."""
    classes, out = int(sys.argv[2]), sys.argv[3]
    torch.manual_seed(0)
    colours, shares = torch.randn(classes, 3), 1 / torch.arange(1, classes + 1)

    def loader(pictures: int) -> DataLoader:
        patches = torch.multinomial(shares, pictures * 16, replacement=True).view(-1, 1, 4, 4)
        labels = interpolate(patches.float(), 128)[:, 0].long()
        images = colours[labels].movedim(-1, 1) + torch.randn(pictures, 3, 128, 128)
        return DataLoader(TensorDataset(images, labels), 8)

    callback = CalibrationCallback(task="multiclass")
    trainer = Trainer(callbacks=[callback], max_epochs=1, accelerator="cpu", default_root_dir=out)
    trainer.fit(Segmentation(classes), loader(1280), loader(128))


def audit() -> None:
    for owner, name in ((predicting._Pass, "_predict"), (auditing, "calibrate_on"), (Audit, "write")):
        setattr(owner, name, timed(getattr(owner, name)))
    main()
    statistics = seconds["calibrate_on"] - seconds["_predict"]
    print(f"To {seconds['_predict']:.1f} s of prediction, counting and statistics add {statistics:.2f} s,")
    print(f"and the charts and the report {seconds['write']:.2f} s.")


if __name__ == "__main__":
    if sys.argv[1] == "calibrate":
        audit()
    else:
        training({"train": main, "torchgeo": torchgeo_example, "classes": many_classes}[sys.argv[1]])
