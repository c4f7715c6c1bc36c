"""The one prediction path: overlapping tiles, each averaged over its views, blended into one field."""

import math
from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm import tqdm

from pvlight.errors import InputError
from pvlight.models.devices import memory_format
from pvlight.models.tta import VIEWS

# Pixels per forward pass. Larger batches were no faster on a CPU; a GPU needs them to be kept busy.
_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**22}

_Span = tuple[slice, Tensor]
"""A tile's pixels along one axis, and their weights in the blend."""


class Predictor:
    """Logits for an image of any size, from a network that only ever sees squares of ``tile_size``.

    DeepLabV3+ pools over its whole input, so its logits depend on that input's size. An image smaller
    than a tile is therefore mirrored out to one.
    """

    def __init__(
        self,
        network: nn.Module,
        tile_size: int,
        tta: str,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.network = network.to(device, memory_format=memory_format(device)).eval()  # type: ignore[call-overload]
        self.tile_size, self.tta, self.device, self.dtype = tile_size, tta, device, dtype
        self._overlap = tile_size // 4
        from_edge = torch.arange(tile_size).minimum(torch.arange(tile_size).flip(0)) + 0.5
        self._taper = (from_edge / self._overlap).clamp(max=1) ** 2

    def logits(self, rgb: NDArray[np.uint8], wanted: NDArray[np.bool_]) -> Tensor:
        """The mean logit over the TTA mode's views, (H, W), for ``rgb`` of shape (3, H, W).

        Tiles with no ``wanted`` pixel are skipped, so the logits of other pixels mean nothing.
        """
        tiles = [(down, across) for down, across in self._tiles(rgb) if wanted[down[0], across[0]].any()]
        with tqdm(tiles, desc=f"Predicting ({self.tta})", unit="tile") as progress:
            return self._blend(rgb, progress, [self.tta])[0]

    def logits_by_mode(self, rgb: NDArray[np.uint8]) -> dict[str, Tensor]:
        """The logits of ``none`` and of the TTA mode, from one pass."""
        modes = list(dict.fromkeys(["none", self.tta]))
        return dict(zip(modes, self._blend(rgb, self._tiles(rgb), modes), strict=True))

    def _tiles(self, rgb: NDArray[np.uint8]) -> Iterable[tuple[_Span, _Span]]:
        return product(self._spans(rgb.shape[1]), self._spans(rgb.shape[2]))

    @torch.no_grad()
    def _blend(
        self, rgb: NDArray[np.uint8], tiles: Iterable[tuple[_Span, _Span]], modes: list[str]
    ) -> Tensor:
        fields = torch.zeros(len(modes), *rgb.shape[1:])
        for (rows, row_weights), (columns, column_weights) in tiles:
            views = self._views(rgb[:, rows, columns])
            means = torch.stack([views[: len(VIEWS[mode])].mean(dim=0) for mode in modes]).cpu()
            if not means.isfinite().all():
                raise InputError(
                    "The network gives logits that are not finite. "
                    "Use --precision 32; if they stay so, its training has diverged."
                )
            fields[:, rows, columns] += means * row_weights[:, None] * column_weights
        return fields

    def _spans(self, length: int) -> Iterator[_Span]:
        """Evenly spread tiles along one axis, with weights that add up to 1 at every pixel."""
        size = min(self.tile_size, length)
        steps = math.ceil((length - size) / (self.tile_size - self._overlap))
        starts = np.linspace(0, length - size, steps + 1).round().astype(int).tolist()
        total = torch.zeros(length)
        for start in starts:
            total[start : start + size] += self._taper[:size]
        for start in starts:
            yield slice(start, start + size), self._taper[:size] / total[start : start + size]

    def _views(self, rgb: NDArray[np.uint8]) -> Tensor:
        """One tile's logits in every view, each turned back: (views, H, W)."""
        height, width = rgb.shape[1:]
        square = np.pad(rgb, [(0, 0), (0, self.tile_size - height), (0, self.tile_size - width)], "symmetric")
        image = torch.from_numpy(square).to(self.device).float() / 255
        views = VIEWS[self.tta]
        batch_size = max(1, _BATCH_PIXELS.get(self.device.type, 2**21) // self.tile_size**2)
        batches = torch.stack([view.apply(image) for view in views]).split(batch_size)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits = torch.cat([self.network(batch)[:, 0] for batch in batches]).float()
        return torch.stack([view.undo(one) for view, one in zip(views, logits, strict=True)])[
            :, :height, :width
        ]
