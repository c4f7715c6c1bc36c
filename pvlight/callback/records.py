"""Keeping the callback's record together with the weights that it was fitted to, and with no others."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer

from pvlight.calibration.record import CalibrationRecord
from pvlight.calibration.scalers import metric_prefixes, weight_checksums
from pvlight.callback.dashboards import is_a
from pvlight.checkpoints.torch_file import Checkpoint, fingerprint, store_records, stored_records
from pvlight.errors import PvlightError, public_text, warn

_SHARDED_TENSORS = ("DTensor", "ShardedTensor")


class Weights(NamedTuple):
    """What a record keeps of the weights that gave its logits."""

    fingerprint: str
    checksums: frozenset[int]


@dataclass
class RecordKeeper:
    """The last record, on its way into checkpoints and out of them.

    Attributes:
        none_because: Why there is no record, if there is none.
        sharded_because: Why this run's weights cannot be fingerprinted, or None if they can.
    """

    record: CalibrationRecord | None = None
    none_because: str = "no validation had run in the process that saved it"
    sharded_because: str | None = None

    def check_weights(self, trainer: Trainer, module: LightningModule) -> None:
        """Warn, only once, if no record can be tied to this run's weights."""
        reason = _why_sharded(trainer, module)
        if reason and reason != self.sharded_because:
            warn(
                f"The checkpoints will hold no calibration record, because {reason}. The figures are logged, "
                "and callback.record holds the fit. To store one, validate the whole weights on one device."
            )
        self.sharded_because = reason

    def weights(self, module: LightningModule) -> Weights | None:
        """Describe the module's present weights, or return None if they are sharded."""
        if self.sharded_because:
            return None
        state = module.state_dict()
        whole = _weights_fingerprint(module, state)
        return Weights(whole, weight_checksums(state)) if whole else None

    def record_of(self, weights: str | None) -> CalibrationRecord | None:
        """Return the record if it was fitted to the weights with this fingerprint."""
        return self.record if self.record and self.record.fingerprint == weights else None

    def why_not_applicable(self) -> str:
        """Return why `record_of` found no record."""
        stale = "the record was fitted to other weights" if self.record else "there is no record"
        return self.sharded_because or stale

    def drop(self, reason: str) -> None:
        """Forget the record, and keep the ``reason`` for the checkpoints."""
        self.record = None
        self.none_because = public_text(reason)

    def store(self, checkpoint: Checkpoint, module: LightningModule, saved: Mapping[str, Any]) -> None:
        """Write the record, or the reason why there is none for the ``saved`` state dict."""
        if self.sharded_because or self.record is None:
            store_records(checkpoint, [], none_because=self.sharded_because or self.none_because)
        elif self.record_of(_weights_fingerprint(module, saved)):
            # A reader has no module to tell metrics from weights, so it compares the whole state dict.
            metrics = metric_prefixes(module)
            has_metrics = any(key.startswith(metrics) for key in saved)
            whole = fingerprint(saved) if has_metrics else self.record.fingerprint
            store_records(checkpoint, [replace(self.record, fingerprint=whole)])
        else:
            store_records(checkpoint, [], none_because="its weights are not those of the last validation")

    def restore(self, checkpoint: Checkpoint, module: LightningModule, task: str, tta: str) -> None:
        """Take the record that belongs to the checkpoint's weights, or drop ours if it has none."""
        try:
            records = stored_records(checkpoint)
        except PvlightError:
            records = {}
        record = records.get(tta) or records.get("none")
        if record and record.task == task:
            weights = _weights_fingerprint(module, checkpoint["state_dict"])
            self.record = replace(record, fingerprint=weights or "")
        elif record:
            warn(f"The checkpoint's record is not used, because its task is {record.task!r}, not {task!r}.")
            self.drop("the checkpoint that it was loaded from had one of another task")
        elif records:
            modes = " or ".join(f"tta={mode!r}" for mode in records)
            warn(f"The checkpoint's record is not used, because it needs a callback with {modes}.")
            self.drop("the checkpoint that it was loaded from had one of another TTA mode")
        else:
            self.drop("the checkpoint that it was loaded from had none")


def state_to_be_saved(
    callback: Callback, trainer: Trainer, module: LightningModule, checkpoint: Checkpoint
) -> Mapping[str, Any]:
    """Return the state dict that ``checkpoint`` will hold once the callbacks after ``callback`` have run.

    Weight averaging replaces it in the same hook, so that hook is tried here on a shallow copy.
    """
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    copy = dict(checkpoint)
    for later in callbacks[callbacks.index(callback) + 1 :]:
        if is_a(later, "WeightAveraging"):
            later.on_save_checkpoint(trainer, module, copy)
    return copy.get("state_dict", {})


def _why_sharded(trainer: Trainer, module: LightningModule) -> str | None:
    if is_a(trainer.strategy, "DeepSpeedStrategy"):
        return "DeepSpeed saves the weights in shards of its own"
    if any(is_a(parameter, *_SHARDED_TENSORS) for parameter in module.parameters()):
        return "the weights are DTensors, which FSDP shards across the ranks"
    return None


def _weights_fingerprint(module: LightningModule, state: Mapping[str, Any]) -> str | None:
    """Return the fingerprint of a state dict of ``module``, or None if the weights in it are sharded.

    The states of persistent metrics are left out: they change with every batch, and give no logits.
    """
    if any(is_a(value, *_SHARDED_TENSORS) for value in state.values()):
        return None
    metrics = metric_prefixes(module)
    return fingerprint({key: value for key, value in state.items() if not key.startswith(metrics)})
