"""Getting one logit and one label per pixel out of anyone's validation batch."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DistributedSampler

from pvlight.calibration.counting import check_shapes, widened
from pvlight.errors import InputError, warn


def from_outputs(outputs: Any, logits_key: str, target_key: str) -> tuple[Tensor, Tensor]:
    if isinstance(outputs, Mapping) and logits_key in outputs and target_key in outputs:
        return outputs[logits_key], outputs[target_key]
    came = f"the keys {list(outputs)}" if isinstance(outputs, Mapping) else type(outputs).__name__
    raise InputError(
        f"CalibrationCallback needs validation_step to return a dict with {logits_key!r} and {target_key!r}, "
        f"but it returned {came}. Return them, set logits_key and target_key, or pass extract=."
    )


def binary_logits(logits: Tensor, target: Tensor) -> Tensor:
    """One logit per label. That of a head with two channels is the second less the first."""
    has_channels = logits.ndim > 1 and (
        logits.ndim == target.ndim + 1 or (logits.ndim == target.ndim and target.shape[1] == 1)
    )
    if has_channels and logits.shape[1] > 2:
        raise InputError(
            f"The logits have {logits.shape[1]} channels (shape {tuple(logits.shape)}), and calibration is "
            "binary. Give one or two, or pass extract= to set one class against the rest."
        )
    if has_channels and logits.shape[1] == 2:
        logits = widened(logits[:, 1]) - widened(logits[:, 0])
    check_shapes(logits, target)
    return logits


def without_padding(logits: Tensor, target: Tensor, loader: Any, batch_idx: int) -> tuple[Tensor, Tensor]:
    """Drop the samples that a DistributedSampler repeats to give every rank as many."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or not loader.batch_size:
        return logits, target
    # The sampler deals its indices out in turn, the repeats last.
    genuine = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
    start = batch_idx * loader.batch_size
    samples = min(loader.batch_size, len(sampler) - start)
    if start + samples <= genuine:
        return logits, target
    if len(logits) != samples:
        warn(
            "A validation sample that DistributedSampler repeats is counted twice, because the logits' first "
            "axis is not the batch. Return them without flattening."
        )
        return logits, target
    return logits[: genuine - start], target[: genuine - start]
