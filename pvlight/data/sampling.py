"""Sampling training crops: on PV, on the network's false positives, and uniformly."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import Sampler

from pvlight.errors import check_range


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
