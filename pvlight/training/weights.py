"""Telling whether a module or a checkpoint holds the weights that a record was fitted to."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torchmetrics import Metric

from pvlight.checkpoints.io import Checkpoint, fingerprint
from pvlight.training.namespaces import is_a

_SHARDED_TENSORS = ("DTensor", "ShardedTensor")


def why_no_fingerprint(trainer: Trainer, module: LightningModule) -> str | None:
    """Return the reason why this run's weights cannot be fingerprinted, or None if they can."""
    if is_a(trainer.strategy, "DeepSpeedStrategy"):
        return "DeepSpeed saves the weights in shards of its own"
    if any(is_a(parameter, *_SHARDED_TENSORS) for parameter in module.parameters()):
        return "the weights are DTensors, which FSDP shards across the ranks"
    return None


def weights_fingerprint(module: LightningModule, state: Mapping[str, Any]) -> str | None:
    """Return the fingerprint of a state dict of ``module``, or None if the weights in it are sharded.

    The states of persistent metrics are left out: they change with every batch, and give no logits.
    """
    if any(is_a(value, *_SHARDED_TENSORS) for value in state.values()):
        return None
    metrics = tuple(
        f"{name}." for name, one in module.named_modules(remove_duplicate=False) if isinstance(one, Metric)
    )
    return fingerprint({key: value for key, value in state.items() if not key.startswith(metrics)})


def state_to_be_saved(
    callback: Callback, trainer: Trainer, module: LightningModule, checkpoint: Checkpoint
) -> Mapping[str, Any]:
    """Return the state dict that ``checkpoint`` will hold once the callbacks after ``callback`` have run.

    Weight averaging replaces it in the same hook, so that hook is tried here on a shallow copy.
    """
    callbacks, copy = trainer.callbacks, dict(checkpoint)  # type: ignore[attr-defined]
    for later in callbacks[callbacks.index(callback) + 1 :]:
        if is_a(later, "WeightAveraging"):
            later.on_save_checkpoint(trainer, module, copy)
    return copy.get("state_dict", {})
