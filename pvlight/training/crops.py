"""Training crops: sampled, augmented, and batched as ``{"image", "mask"}`` at one ground resolution."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from pvlight.data.dataset import Labelled, Tile
from pvlight.data.masks import IGNORE_INDEX
from pvlight.errors import check_range
from pvlight.geo.pixels import read_rgb
from pvlight.geo.windows import Shape, Window
from pvlight.inference.blender import mirror_into_nodata
from pvlight.training.augmentation import (
    Augmentation,
    Crop,
    happens,
    paste_arrays,
    random_factor,
    resize_and_turn,
)

Sample = dict[str, Tensor]

# Up to this many pixels, at 4 bytes each, tiles are cached. Reading files costs a quarter of a CPU step.
_KEPT_PIXELS = 2**29


@dataclass(frozen=True)
class CropShares:
    """The shares of crops that are drawn on PV and on false positives. The rest are drawn uniformly."""

    on_pv: float
    on_errors: float

    def __post_init__(self) -> None:
        check_range("data.crops_on_pv", self.on_pv, 0, 1)
        check_range("data.crops_on_errors", self.on_errors, 0, 1)
        check_range("data.crops_on_pv + data.crops_on_errors", self.on_pv + self.on_errors, 0, 1)


class CellSampler(Sampler[int]):
    """Draws ``length`` cells in each epoch, given the number of ``labelled`` and ``pv`` pixels in each cell.

    PV and false positives are weighted by the square root of their pixel counts. Otherwise one solar farm, or
    one large array that the labels miss, would get most of the crops.
    """

    def __init__(self, labelled: Tensor, pv: Tensor, shares: CropShares, length: int) -> None:
        self.labelled = labelled.double()
        self.pv = pv.double().sqrt()
        self.shares, self.length = shares, length
        self.errors = torch.zeros_like(self.labelled)

    def note(self, cells: Tensor, false_pixels: Tensor) -> None:
        """Record the number of false positive pixels in the latest crops of ``cells``.

        Crops of the same cell differ, so a crop without errors only halves the cell's earlier weight.
        """
        cells = cells.cpu()
        self.errors[cells] = torch.maximum(self.errors[cells] / 2, false_pixels.cpu().double().sqrt())

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        on_pv, on_errors = self.shares.on_pv, self.shares.on_errors
        pools = [(on_pv, self.pv), (on_errors, self.errors), (1 - on_pv - on_errors, self.labelled)]
        pools = [(share, pool if pool.any() else self.labelled) for share, pool in pools]
        cdf = torch.stack([share * pool / pool.sum() for share, pool in pools]).sum(dim=0).cumsum(dim=0)
        # Systematic sampling gives each cell its expected number of crops, to within one.
        draws = (torch.randperm(self.length) + torch.rand((), dtype=torch.float64)).double() / self.length
        yield from torch.searchsorted(cdf, draws * cdf[-1], right=True).clamp(max=len(cdf) - 1).tolist()


def _read(tile: Tile, gsd: float | None, window: Window | None = None) -> Labelled:
    """Read a tile or a window of it, with the imagery mirrored into its nodata as it is for a map."""
    rgb, target = tile.read(gsd, window)
    if (target == IGNORE_INDEX).any():
        rgb = mirror_into_nodata(*read_rgb(tile.image, tile.shape_at(gsd), window))
    return rgb, target


def _crop_window(corner: Sequence[int], size: int, shape: Shape) -> Window:
    rows, columns = (slice(start, min(start + size, end)) for start, end in zip(corner, shape, strict=True))
    return rows, columns


def _padded_square(pixels: Labelled, size: int) -> Crop:
    """Pad a crop to ``size`` × ``size``. The image is mirrored, and the mask's padding is ignored."""
    rgb, target = pixels
    padding = [(0, size - length) for length in target.shape]
    image = np.pad(rgb, [(0, 0), *padding], "symmetric")
    mask = np.pad(target, padding, constant_values=IGNORE_INDEX)
    return torch.from_numpy(image).float() / 255, torch.from_numpy(mask)


def cell_sums(pixels: NDArray[np.bool_], crop_size: int) -> NDArray[np.int32]:
    """Count the true ``pixels`` in each cell of a tile."""
    rows, columns = (np.arange(0, length, crop_size // 2) for length in pixels.shape)
    return np.add.reduceat(np.add.reduceat(pixels, rows, dtype=np.int32), columns, axis=1)


class RandomCrops(Dataset[Sample]):
    """Augmented random crops, one around each cell of the tiles. A cell is half as wide as a crop.

    Attributes:
        cells: The tile number, top row and left column of each cell.
        labelled: The number of labelled pixels in each cell.
        pv: The number of PV pixels in each cell.
    """

    def __init__(
        self, tiles: Sequence[Tile], size: int, gsd: float | None, augmentation: Augmentation
    ) -> None:
        self.tiles, self.size, self.gsd, self.augmentation = tiles, size, gsd, augmentation
        self.areas = [math.prod(tile.shape_at(gsd)) for tile in tiles]
        self._cache: list[Labelled] = []
        cells, use_cache = [], sum(self.areas) <= _KEPT_PIXELS
        for number, tile in enumerate(tiles):
            rgb, target = _read(tile, gsd)
            if use_cache:
                self._cache.append((rgb, target))
            rows, columns = (np.arange(0, length, size // 2) for length in target.shape)
            counts = cell_sums(target != IGNORE_INDEX, size), cell_sums(target == 1, size)
            fields = np.broadcast_arrays(number, rows[:, None], columns, *counts)
            cells.append(np.stack(fields, axis=-1).reshape(-1, 5))
        table = torch.from_numpy(np.concatenate(cells))
        self.cells, self.labelled, self.pv = table[:, :3], table[:, 3], table[:, 4]
        self._cells_with_pv = self.pv.nonzero()[:, 0]

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: int) -> Sample:
        image, mask = self._crop_around(index)
        if happens(self.augmentation.pasted_arrays):
            other = self._cells_with_pv[torch.randint(len(self._cells_with_pv), ())]
            image, mask = paste_arrays(self._crop_around(int(other)), onto=(image, mask))
        return {"image": self.augmentation.vary(image, mask), "mask": mask, "cell": torch.tensor(index)}

    def _crop_around(self, index: int) -> Crop:
        number, *cell = self.cells[index].tolist()
        shape = self.tiles[number].shape_at(self.gsd)
        side = round(self.size * random_factor(self.augmentation.scale_jitter))
        corner = torch.tensor(cell) - torch.randint(max(1, side - self.size // 2 + 1), (2,))
        window = _crop_window(corner.minimum(torch.tensor(shape) - side).clamp(min=0).tolist(), side, shape)
        if self._cache:
            rgb, target = self._cache[number]
            pixels = rgb[:, *window], target[window]
        else:
            pixels = _read(self.tiles[number], self.gsd, window)
        return resize_and_turn(*_padded_square(pixels, side), self.size)


class GridCrops(Dataset[Sample]):
    """Crops on a regular grid, which together hold every labelled pixel exactly once."""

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
        window = _crop_window(corner, self.size, tile.shape_at(self.gsd))
        image, mask = _padded_square(_read(tile, self.gsd, window), self.size)
        return {"image": image, "mask": mask}


class TileDataModule(LightningDataModule):
    """Random crops of ``crop_size`` for training, and squares of ``tile_size`` for validation.

    Validation uses the tile size that prediction will use.
    """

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
        shares: CropShares,
        augmentation: Augmentation,
    ) -> None:
        super().__init__()
        self.val_tiles, self.gsd, self.tile_size = val, gsd, tile_size
        self.batch_size, self.num_workers = batch_size, num_workers
        self.crops = RandomCrops(train, crop_size, gsd, augmentation)
        # An epoch has as many crops as it takes to cover the area of the tiles.
        length = sum(max(1, round(area / crop_size**2)) for area in self.crops.areas)
        self.sampler = CellSampler(self.crops.labelled, self.crops.pv, shares, length)

    def train_dataloader(self) -> DataLoader[Sample]:
        # Batches must be full: DeepLabV3+ batch-normalizes its pooled features, which needs several crops.
        ranks = self.trainer.world_size if self.trainer else 1
        self.sampler.length = max(self.sampler.length, self.batch_size * ranks)
        return self._loader(self.crops, self.batch_size, self.sampler)

    def val_dataloader(self) -> DataLoader[Sample]:
        # A batch has as many pixels as in training, so that validation fits in memory if training does.
        batch_size = max(1, self.batch_size * self.crops.size**2 // self.tile_size**2)
        return self._loader(GridCrops(self.val_tiles, self.tile_size, self.gsd), batch_size, None)

    def _loader(
        self, crops: Dataset[Sample], batch_size: int, sampler: CellSampler | None
    ) -> DataLoader[Sample]:
        return DataLoader(
            crops,
            batch_size,
            sampler=sampler,
            drop_last=sampler is not None,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
        )
