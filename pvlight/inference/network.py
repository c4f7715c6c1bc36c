"""What a model asks of a runtime. torch and ONNX Runtime each have a back end that provides it."""

from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from pvlight.calibration.record import CalibrationRecord
from pvlight.checkpoints.card import ModelCard
from pvlight.errors import PvlightError

AUTO = "auto"

Array = Any
"""A float32 array of a back end, on its device."""


class Backend(Protocol):
    """A network that is ready to run.

    Views and blending are written for any array library, so that on a GPU they stay on the device.

    Attributes:
        xp: The array library, such as NumPy or torch.
        device, precision: Their names, for summaries.
        batch_pixels: How many pixels a batch should hold at most.
        tiles_at_once: How many tiles should be predicted at the same time, each in a thread.
        drift: A warning if it does not give the logits that were calibrated, or else None.
    """

    xp: ModuleType
    device: str
    precision: str
    batch_pixels: int
    tiles_at_once: int
    drift: str | None

    def upload(self, values: NDArray[Any]) -> Array: ...

    def download(self, values: Array) -> NDArray[np.float32]: ...

    def __call__(self, images: Array) -> Array:
        """Map RGB in 0..1 of shape (N, 3, H, W) to raw logits of shape (N, H, W)."""


class Network(Protocol):
    """A network's weights, which can be started on a device, and stored in a file that ends in ``suffix``."""

    suffix: ClassVar[str]

    def start(self, device: str, precision: str) -> Backend: ...

    def calibrated_on(self, backend: Backend) -> Self:
        """Return the network with what it keeps of the back end on which its records were fitted."""

    def fingerprint(self) -> str: ...

    def serialize(self, card: ModelCard, records: Iterable[CalibrationRecord], tta: str) -> bytes: ...


class StoredNetwork(NamedTuple):
    """What a back end reads from a file. ``tta`` is the mode that the file uses by default."""

    network: Network
    card: ModelCard
    records: Mapping[str, CalibrationRecord]
    tta: str | None = None
    no_records_because: PvlightError | None = None
