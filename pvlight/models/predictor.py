"""The one prediction path: overlapping tiles, each averaged over its views, blended into one field."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pvlight.errors import InputError
from pvlight.models.devices import memory_format
from pvlight.models.folding import folded
from pvlight.models.tiling import Tiling
from pvlight.models.tta import VIEWS, View

# Pixels per forward pass. Larger batches were no faster on a CPU; a GPU needs them to be kept busy.
_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**22}


class Predictor:
    """Logits from a network that only ever sees squares of ``tile_size``.

    DeepLabV3+ pools over its whole input, so its logits depend on that input's size. An image smaller
    than a tile is therefore mirrored out to one.

    Args:
        refine_above: a tile gets its other views only if the first has a logit above this.
    """

    def __init__(
        self,
        network: nn.Module,
        tile_size: int,
        tta: str,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        refine_above: float = -math.inf,
    ) -> None:
        self.network = folded(network).to(device, memory_format=memory_format(device))  # type: ignore[call-overload]
        self.tile_size, self.tta, self.device, self.dtype = tile_size, tta, device, dtype
        self.refine_above = refine_above
        self._batch_size = max(1, _BATCH_PIXELS.get(device.type, 2**21) // tile_size**2)

    def logits_by_mode(self, rgb: NDArray[np.uint8]) -> dict[str, Tensor]:
        """The logits (H, W) of ``none`` and of the TTA mode, from one pass over ``rgb`` (3, H, W)."""
        down, across = (Tiling(length, self.tile_size) for length in rgb.shape[1:])
        fields = torch.zeros(2, *rgb.shape[1:], device=self.device)
        for row, column in product(range(len(down)), range(len(across))):
            part = down.span(row), across.span(column)
            weights = self.weights(down.weights(row), across.weights(column))
            views = self.views(rgb[:, *part], weights)
            fields[:, *part] += torch.stack([views[0], views.mean(dim=0)]) * weights
        return dict(zip(("none", self.tta), fields.cpu(), strict=True))

    def weights(self, down: NDArray[np.float32], across: NDArray[np.float32]) -> Tensor:
        return torch.outer(*(torch.from_numpy(axis).to(self.device) for axis in (down, across)))

    @torch.no_grad()
    def views(self, rgb: NDArray[np.uint8], weights: Tensor) -> Tensor:
        """One tile's logits in each view, turned back, on the device: (views, H, W).

        Args:
            weights: of its pixels in the result. Those that neighbouring tiles decide call for no more views.
        """
        height, width = rgb.shape[1:]
        square = np.pad(rgb, [(0, 0), (0, self.tile_size - height), (0, self.tile_size - width)], "symmetric")
        image, views = torch.from_numpy(square).to(self.device).float() / 255, VIEWS[self.tta]
        if self.refine_above == -math.inf:
            return self._predict(image, views)[:, :height, :width]
        first = self._predict(image, views[:1])[:, :height, :width]
        # Of the tiles over a pixel, one nearly always weighs a quarter.
        if not ((first > self.refine_above) & (weights > 0.1)).any():
            return first
        return torch.cat([first, self._predict(image, views[1:])[:, :height, :width]])

    def _predict(self, image: Tensor, views: Sequence[View]) -> Tensor:
        logits: list[Tensor] = []
        while batch := views[len(logits) : len(logits) + self._batch_size]:
            try:
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    outputs = self.network(torch.stack([view.apply(image) for view in batch]))[:, 0].float()
            except RuntimeError as error:
                if "out of memory" not in str(error):  # MPS has no error class for it.
                    raise
                if len(batch) == 1:
                    raise InputError(
                        f"The {self.device.type} device is out of memory for one tile of {self.tile_size} "
                        "px. Free it, or use --precision bf16 or --device cpu."
                    ) from error
                self._batch_size = len(batch) // 2
                continue
            logits += [view.undo(one) for view, one in zip(batch, outputs, strict=True)]
        if not (stacked := torch.stack(logits)).sum().isfinite():
            raise InputError(
                "The network gives logits that are not finite. "
                "Use --precision 32; if they stay so, its training has diverged."
            )
        return stacked
