"""A record as torch modules, made only of operations that ``torch.export`` and ONNX can express."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from pvlight.calibration.tensors import LARGEST_LOGIT, channel_difference, widened
from pvlight.errors import InputError, warn

if TYPE_CHECKING:
    from pvlight.calibration.record import CalibrationRecord

# Fewer logits than this may well lie between 0 and 1 by chance.
_FEWEST_VALUES = 8


class CalibratedHead(nn.Module):
    """Maps raw logits to the calibrated probabilities of a record, by one of its methods."""

    def __init__(self, record: "CalibrationRecord", method: str) -> None:
        super().__init__()
        self.task, self.channels = record.task, record.channels
        self.scalers = nn.ModuleList(one.scaler(method) for one in record.labels or [record])

    def forward(self, logits: Tensor) -> Tensor:
        if self.task == "binary":
            has_two_channels = self.channels == 2 and logits.shape[1:2] == (2,)
            return self.scalers[0](channel_difference(logits) if has_two_channels else logits).sigmoid()
        if logits.shape[1:2] != (self.channels,):
            raise InputError(
                f"This {self.task} record needs logits with {self.channels} channels on axis 1, not of shape "
                f"{tuple(logits.shape)}. For a single image, add a batch axis."
            )
        if self.task == "multiclass":
            return self.scalers[0](widened(logits).clamp(-LARGEST_LOGIT, LARGEST_LOGIT)).softmax(dim=1)
        return torch.stack([scaler(logits[:, i]) for i, scaler in enumerate(self.scalers)], dim=1).sigmoid()


class CalibratedNetwork(nn.Module):
    """A network followed by its calibration: it maps the network's input to calibrated probabilities."""

    def __init__(self, network: nn.Module, head: CalibratedHead) -> None:
        super().__init__()
        self.network, self.head = network, head

    def forward(self, inputs: Tensor) -> Tensor:
        logits = self.network(inputs)
        if isinstance(logits, Mapping | tuple | list):
            raise InputError(
                f"record.wrap needs a network that returns the logits, but it returned a "
                f"{type(logits).__name__}. Wrap a module whose forward() picks the logits out of that."
            )
        return self.head(logits)


def warn_if_probabilities(logits: Tensor) -> None:
    """Warn if all values lie between 0 and 1. A graph that is being traced has no values to look at."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or logits.is_meta:
        return
    if logits.numel() < _FEWEST_VALUES:
        return
    low, high = logits.detach().aminmax()
    if 0 <= low < high <= 1:
        warn(
            "All these values lie between 0 and 1, so they look like probabilities. "
            "The record needs the logits from before the sigmoid or softmax."
        )
