"""The one prediction path: overlapping tiles, each averaged over its views, blended into one field."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pvlight.errors import InputError
from pvlight.models.devices import keep_freed_memory, memory_format
from pvlight.models.folding import folded
from pvlight.inference.refining import windows_around
from pvlight.inference.tiling import Tiling
from pvlight.inference.tta import VIEWS, View

# Pixels per forward pass. Larger batches were no faster on a CPU; a GPU needs them to be kept busy.
_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**22}
# Of the way from a tile's typical logit to the bar. Windows on the val scenes drift by about a tenth.
_MOST_DRIFT = 1 / 3


class TileLogits(NamedTuple):
    """The ``first`` view's and the views' ``mean``. ``refined`` is the share of the tile that had all."""

    first: Tensor
    mean: Tensor
    refined: float


class Predictor:
    """Logits from a network that is shown squares of ``tile_size``.

    DeepLabV3+ pools over its whole input, so its logits depend on that input's size. An image smaller
    than a tile is therefore mirrored out to one.

    Args:
        refine_above: spend the other views only around pixels whose first logit is above this.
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
        self._batch_pixels = _BATCH_PIXELS.get(device.type, 2**21)
        if device.type == "cpu":
            keep_freed_memory()

    def logits_by_mode(self, rgb: NDArray[np.uint8]) -> dict[str, Tensor]:
        """The logits (H, W) of ``none`` and of the TTA mode, from one pass over ``rgb`` (3, H, W)."""
        down, across = (Tiling(length, self.tile_size) for length in rgb.shape[1:])
        fields = torch.zeros(2, *rgb.shape[1:], device=self.device)
        for row, column in product(range(len(down)), range(len(across))):
            part = down.span(row), across.span(column)
            weights = self.weights(down.weights(row), across.weights(column))
            logits = self.tile(rgb[:, *part], weights)
            fields[:, *part] += torch.stack([logits.first, logits.mean]) * weights
        return dict(zip(("none", self.tta), fields.cpu(), strict=True))

    def weights(self, down: NDArray[np.float32], across: NDArray[np.float32]) -> Tensor:
        return torch.outer(*(torch.from_numpy(axis).to(self.device) for axis in (down, across)))

    @torch.no_grad()
    def tile(self, rgb: NDArray[np.uint8], weights: Tensor) -> TileLogits:
        """``weights`` are its pixels' in the result. Those that other tiles decide call for no more views."""
        height, width = rgb.shape[1:]
        square = np.pad(rgb, [(0, 0), (0, self.tile_size - height), (0, self.tile_size - width)], "symmetric")
        image, views = torch.from_numpy(square).to(self.device).float() / 255, VIEWS[self.tta]
        if self.refine_above == -math.inf:
            every = self._predict(image, views)
            first, mean, refined = every[0], every.mean(dim=0), 1.0
        else:
            (first,) = self._predict(image, views[:1])
            candidates = torch.zeros_like(first, dtype=torch.bool)
            candidates[:height, :width] = (first[:height, :width] > self.refine_above) & (weights > 0.1)
            mean, refined = self._in_windows(image, first, candidates) or (
                torch.cat([first[None], self._predict(image, views[1:])]).mean(dim=0),
                1.0,
            )
        return TileLogits(first[:height, :width], mean[:height, :width], refined)

    def _in_windows(self, image: Tensor, first: Tensor, candidates: Tensor) -> tuple[Tensor, float] | None:
        """The mean logits and the share refined, or None where only the whole tile will do.

        A window gives other logits than its tile. So it only tells how far the mean of all views lies from
        the first, and that is added to the tile's own first view.
        """
        if (windows := windows_around(candidates.cpu().numpy())) is None:
            return None
        mean, pixels, (unchanged, *others) = first.clone(), 0, VIEWS[self.tta]
        for window in windows:
            crop = image[:, *window]
            (own,) = self._predict(crop, [unchanged])
            # Some networks lean so much on the whole tile that a window tells nothing about it.
            drift = (own - first[window])[candidates[window]].abs().mean()
            if drift > _MOST_DRIFT * (self.refine_above - first.median()):
                return None
            by_shape = ([view for view in others if view.turns % 2 == odd] for odd in (0, 1))
            rest = torch.cat([self._predict(crop, views) for views in by_shape])
            mean[window] += (rest - own).sum(dim=0) / (len(rest) + 1)
            pixels += own.numel()
        return mean, pixels / first.numel()

    def _predict(self, image: Tensor, views: Sequence[View]) -> Tensor:
        """The logits in each view, turned back: (views, H, W)."""
        logits: list[Tensor] = []
        while batch := views[len(logits) : len(logits) + max(1, self._batch_pixels // image[0].numel())]:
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
                self._batch_pixels = len(batch) // 2 * image[0].numel()
                continue
            logits += [view.undo(one) for view, one in zip(batch, outputs, strict=True)]
        if not (stacked := torch.stack(logits)).sum().isfinite():
            raise InputError(
                "The network gives logits that are not finite. "
                "Use --precision 32; if they stay so, its training has diverged."
            )
        return stacked
