"""The back end for torch: a network from a checkpoint, run on the CPU, CUDA or MPS."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib.metadata import version
from types import ModuleType
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pvlight.calibration.record import CalibrationRecord
from pvlight.checkpoints.card import ModelCard
from pvlight.checkpoints.torch_file import (
    Checkpoint,
    fingerprint,
    read_checkpoint,
    serialize,
    store_records,
    stored_head,
    stored_records,
    stored_tta,
)
from pvlight.errors import InputError, NotCalibratedError, PvlightError
from pvlight.files import PathLike
from pvlight.inference.network import Backend, StoredNetwork
from pvlight.models.devices import choose_device, choose_dtype, memory_format
from pvlight.models.segmenter import adopt, folded
from pvlight.models.settings import ModelSettings

_PREFIX = "segmenter."
# Larger batches were no faster on a CPU, whereas a GPU needs them to be kept busy.
_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**22, "mps": 2**21}


class TorchBackend:
    xp: ModuleType = torch
    tiles_at_once = 1
    drift: str | None = None

    def __init__(self, network: nn.Module, device: str, precision: str) -> None:
        place = choose_device(device, network)
        self._dtype = choose_dtype(precision, place)
        self.device, self.precision = place.type, str(self._dtype).removeprefix("torch.")
        self.batch_pixels = _BATCH_PIXELS[self.device]
        self.network = folded(network).to(place, memory_format=memory_format(place))  # type: ignore[call-overload]

    def upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self.device).float()

    def download(self, values: Tensor) -> NDArray[np.float32]:
        return values.cpu().numpy()

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Run the network, in smaller batches from now on if this one does not fit in memory."""
        pixels = images[0, 0].numel()
        if len(images) > (batch_size := max(1, self.batch_pixels // pixels)):
            return torch.cat([self(part) for part in images.split(batch_size)])
        try:
            with torch.autocast(self.device, self._dtype, enabled=self._dtype != torch.float32):
                return self.network(images)[:, 0].float()
        except RuntimeError as error:
            if "out of memory" not in str(error):  # MPS has no error class for it.
                raise
            if len(images) == 1:
                raise InputError(
                    f"The {self.device} device is out of memory for one tile of {images.shape[-1]} px. "
                    "Free its memory, or use --precision bf16 or --device cpu."
                ) from error
        self.batch_pixels = len(images) // 2 * pixels
        return self(images)


@dataclass(frozen=True)
class TorchNetwork:
    """A module that maps RGB in 0..1 of shape (N, 3, H, W) to logits of shape (N, 1, H, W)."""

    module: nn.Module
    suffix: ClassVar[str] = ".ckpt"

    def calibrated_on(self, backend: Backend) -> Self:
        return self

    def start(self, device: str, precision: str) -> TorchBackend:
        return TorchBackend(self.module, device, precision)

    def fingerprint(self) -> str:
        return fingerprint(self.module.state_dict(prefix=_PREFIX))

    def serialize(self, card: ModelCard, records: Iterable[CalibrationRecord], tta: str) -> bytes:
        """Return a checkpoint with the keys that training gives it, but without the training's state."""
        weights = self.module.state_dict(prefix=_PREFIX)
        checkpoint = {"pytorch-lightning_version": version("lightning"), "state_dict": weights}
        card.store(checkpoint)
        store_records(checkpoint, bound_to(checkpoint, records), tta=tta)
        return serialize(checkpoint)


def bound_to(checkpoint: Checkpoint, records: Iterable[CalibrationRecord]) -> list[CalibrationRecord]:
    """Give a network's records the fingerprint of a checkpoint of it, which may hold a loss's state too."""
    weights = fingerprint(checkpoint["state_dict"])
    return [replace(record, fingerprint=weights) for record in records]


def read_network(path: PathLike, trust: bool, settings: ModelSettings | None) -> StoredNetwork:
    checkpoint = read_checkpoint(path, trust)
    task, channels = stored_head(checkpoint) or ("binary", 1)
    # Two classes are background and PV to someone who says so, and can be calibrated anew as such.
    if task != "binary" and not (settings and (task, settings.classes) == ("multiclass", channels)):
        raise InputError(
            f"{path} was calibrated for a {task} task with {channels} channels, but models and maps are "
            "binary. Open its record with pvlight.load_calibration, and apply it with record.wrap(network)."
        )
    segmenter, card = adopt(checkpoint, settings)
    network = TorchNetwork(segmenter)
    if task != "binary":
        reason = NotCalibratedError(f"Its record is for a {task} task.")
        return StoredNetwork(network, card, {}, no_records_because=reason)
    try:
        return StoredNetwork(network, card, stored_records(checkpoint), stored_tta(checkpoint))
    except PvlightError as error:
        # The traceback would keep the whole checkpoint in memory.
        return StoredNetwork(network, card, {}, no_records_because=error.with_traceback(None))
