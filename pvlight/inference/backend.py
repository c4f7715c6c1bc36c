"""What a runtime must provide to run a network: a batch goes in, and logits come out."""

from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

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
