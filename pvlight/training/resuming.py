"""Going on with a run from its checkpoint, on any device."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from pvlight.checkpoints.card import ModelCard
from pvlight.checkpoints.io import read_checkpoint
from pvlight.errors import InputError

# These options choose an optimizer's kernels, and so belong to the device and not to the run.
_KERNEL_OPTIONS = ("fused", "foreach", "capturable")


def resumed_card(card: ModelCard, optimizer: str, path: Path) -> ModelCard:
    """Add the run's earlier training groups to ``card``, or raise if the run cannot go on in this way."""
    checkpoint = read_checkpoint(path)
    if not checkpoint.get("optimizer_states"):
        raise InputError(
            f"{path} holds no optimizer state to resume from. Fine-tune it into another folder with --init."
        )
    begun = ModelCard.of(checkpoint)
    fixed = ("architecture", "tile_size", "gsd", "group_pattern")
    changed = [name for name in fixed if getattr(card, name) != getattr(begun, name)]
    if checkpoint.get("hyper_parameters", {}).get("optimizer", "AdamW") != optimizer:
        changed.append("optimizer")
    if changed:
        raise InputError(
            f"The run in {path.parent} had another {' and '.join(changed)}. "
            "Repeat its command with --resume added; its config.yaml lists the settings."
        )
    return replace(card, train_groups=sorted({*card.train_groups, *begun.train_groups}))


def adapt_to_this_device(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Return a saved optimizer state with this optimizer's kernels, and in its parameters' memory layout.

    A fused kernel takes the layout for granted, and the CPU's differs from an accelerator's.
    """
    groups, states = [], dict(saved["state"])
    for own, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        groups.append(group | {key: own[key] for key in _KERNEL_OPTIONS if key in own})
        for parameter, index in zip(own["params"], group["params"], strict=True):
            if index in states:
                states[index] = {key: _laid_out(value, parameter) for key, value in states[index].items()}
    return {"state": states, "param_groups": groups}


def _laid_out(value: Any, parameter: torch.Tensor) -> Any:
    if torch.is_tensor(value) and value.ndim and value.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(value)
    return value
