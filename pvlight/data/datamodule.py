"""Square crops of labelled tiles at one ground resolution, batched as ``{"image", "mask"}``."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, Dataset

from pvlight.data.augment import augment
from pvlight.data.masks import IGNORE_INDEX
from pvlight.data.tiles import Tile
from pvlight.geo.colours import read_rgb

Sample = dict[str, Tensor]

# PV is some 2% of the pixels, so most crops placed blindly would hold none of it.
_SHARE_OF_CROPS_ON_PV = 0.6


def _target_at(tile: Tile, gsd: float | None) -> Tensor:
    return interpolate(torch.from_numpy(tile.target())[None, None], tile.shape_at(gsd), mode="nearest-exact")[
        0, 0
    ]


def _crop(tile: Tile, target: Tensor, corner: Sequence[int], size: int) -> tuple[Tensor, Tensor]:
    """A square of the tile on the grid of ``target``. What lies outside is mirrored, and ignored."""
    height, width = target.shape
    top, left = corner
    part = slice(top, min(top + size, height)), slice(left, min(left + size, width))
    rgb, valid = read_rgb(tile.image, (height, width), part)
    padding = [(0, size - length) for length in valid.shape]
    image = np.pad(rgb, [(0, 0), *padding], "symmetric")
    mask = np.pad(np.where(valid, target[part].numpy(), IGNORE_INDEX), padding, constant_values=IGNORE_INDEX)
    return torch.from_numpy(image).float() / 255, torch.from_numpy(mask)


class RandomCrops(Dataset[Sample]):
    """Augmented crops, as many of each tile as would cover it, and ``at_least`` so many in all."""

    def __init__(self, tiles: Sequence[Tile], size: int, gsd: float | None, at_least: int) -> None:
        self.size, self.gsd = size, gsd
        self.tiles = [t for t in tiles for _ in range(max(1, round(math.prod(t.shape_at(gsd)) / size**2)))]
        self.tiles *= math.ceil(at_least / len(self.tiles))

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, index: int) -> Sample:
        target = _target_at(self.tiles[index], self.gsd)
        slack = (torch.tensor(target.shape) - self.size).clamp(min=0)
        corner = (torch.rand(2) * (slack + 1)).long()
        if torch.rand(()) < _SHARE_OF_CROPS_ON_PV and len(pv := (target == 1).nonzero()):
            corner = pv[torch.randint(len(pv), ())] - torch.randint(self.size, (2,))
        corner = corner.clamp(min=0).minimum(slack)
        image, mask = augment(*_crop(self.tiles[index], target, corner.tolist(), self.size))
        return {"image": image, "mask": mask}


class GridCrops(Dataset[Sample]):
    """Crops that hold every labelled pixel exactly once."""

    def __init__(self, tiles: Sequence[Tile], size: int, gsd: float | None) -> None:
        self.size, self.gsd = size, gsd
        self.crops = [
            (tile, corner)
            for tile in tiles
            for corner in product(*(range(0, length, size) for length in tile.shape_at(gsd)))
        ]

    def __len__(self) -> int:
        return len(self.crops)

    def __getitem__(self, index: int) -> Sample:
        tile, corner = self.crops[index]
        image, mask = _crop(tile, _target_at(tile, self.gsd), corner, self.size)
        return {"image": image, "mask": mask}


class TileDataModule(LightningDataModule):
    """Trains on crops of ``crop_size``, and validates on squares of ``tile_size``, as prediction will."""

    def __init__(
        self,
        train: Sequence[Tile],
        val: Sequence[Tile],
        *,
        gsd: float | None,
        crop_size: int,
        tile_size: int,
        batch_size: int,
        num_workers: int,
    ) -> None:
        super().__init__()
        self.train_tiles, self.val_tiles, self.gsd = train, val, gsd
        self.crop_size, self.tile_size = crop_size, tile_size
        self.batch_size, self.num_workers = batch_size, num_workers

    def train_dataloader(self) -> DataLoader[Sample]:
        # Only whole batches: DeepLabV3+ normalizes its pooled features over the batch, so needs several.
        ranks = self.trainer.world_size if self.trainer else 1
        crops = RandomCrops(self.train_tiles, self.crop_size, self.gsd, at_least=self.batch_size * ranks)
        return self._loader(crops, self.batch_size, training=True)

    def val_dataloader(self) -> DataLoader[Sample]:
        # As many pixels to a batch as in training, so that what trains also validates.
        batch_size = max(1, self.batch_size * self.crop_size**2 // self.tile_size**2)
        return self._loader(GridCrops(self.val_tiles, self.tile_size, self.gsd), batch_size, training=False)

    def _loader(self, crops: Dataset[Sample], batch_size: int, training: bool) -> DataLoader[Sample]:
        return DataLoader(
            crops,
            batch_size,
            shuffle=training,
            drop_last=training,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
        )
