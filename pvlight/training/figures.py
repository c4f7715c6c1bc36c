"""Logging the callback's figures, without getting in the way of those that the module logs itself."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from lightning.pytorch import LightningModule, Trainer

from pvlight.errors import warn


def prefix_in_test(prefix: str) -> str:
    """Return the prefix of the held-out figures: ``test/`` for ``val/``, and ``test/own/`` for ``own/``."""
    renamed, count = re.subn(r"(?<![a-z])val(id(ation)?)?(?![a-z])", "test", prefix)
    return renamed if count else f"test/{prefix}"


def forget_figures(trainer: Trainer, prefix: str, names: Iterable[str]) -> None:
    """Drop the values of an earlier pass. Any that are there at the end of this one are the module's own."""
    for name in names:
        trainer.callback_metrics.pop(prefix + name, None)


def log_figures(
    trainer: Trainer, module: LightningModule, prefix: str, figures: Mapping[str, float], taken: set[str]
) -> None:
    """Log each figure, unless the module has logged its name in this pass or the name is ``taken``."""
    taken = taken | set(trainer.callback_metrics)
    with _apart_from_the_module(module):
        for figure, value in figures.items():
            if (name := prefix + figure) in taken:
                cure = "For both, set prefix='calibration/'."
                warn(f"The module logs {name}, so the callback skips it. {cure}")
                continue
            # All ranks hold the same values, so reducing by the maximum does not change them.
            logged = torch.tensor(value, dtype=torch.float32, device=module.device)
            module.log(name, logged, prog_bar=figure == "iou", sync_dist=True, reduce_fx="max")


@contextmanager
def _apart_from_the_module(module: LightningModule) -> Iterator[None]:
    """Log as if from the hook at the start of the epoch, so that the module's own values replace ours.

    Lightning refuses a name that is logged twice from one hook, and the module's hook at the end of the
    epoch runs after the callback's. No public member avoids this. If the private one is gone, this does
    nothing.
    """
    attribute = "_current_fx_name"
    hook = getattr(module, attribute, None)
    setattr(module, attribute, hook and hook.replace("epoch_end", "epoch_start"))
    try:
        yield
    finally:
        setattr(module, attribute, hook)
