"""Where training crops are drawn: on PV, where the network saw PV that is not there, and anywhere."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import Sampler

from pvlight.errors import check_range


@dataclass(frozen=True)
class CropShares:
    """The shares of the crops that lie ``on_pv`` and ``on_errors``. The others lie anywhere."""

    on_pv: float
    on_errors: float

    def __post_init__(self) -> None:
        check_range("data.crops_on_pv", self.on_pv, 0, 1)
        check_range("data.crops_on_errors", self.on_errors, 0, 1)
        check_range("data.crops_on_pv + data.crops_on_errors", self.on_pv + self.on_errors, 0, 1)


class CellSampler(Sampler[int]):
    """Draws ``length`` cells in each epoch, given each one's ``labelled`` and ``pv`` pixels.

    PV and errors weigh by the square root of their pixels, so that one solar farm, or one large array that
    the labels miss, does not take most of the crops.
    """

    def __init__(self, labelled: Tensor, pv: Tensor, shares: CropShares, length: int) -> None:
        self.labelled, self.pv, self.shares, self.length = (
            labelled.double(),
            pv.double().sqrt(),
            shares,
            length,
        )
        self.errors = torch.zeros_like(self.labelled)

    def note(self, cells: Tensor, false_pixels: Tensor) -> None:
        """Crops of one cell differ, so a clean one only halves what earlier ones showed."""
        cells = cells.cpu()
        self.errors[cells] = torch.maximum(self.errors[cells] / 2, false_pixels.cpu().double().sqrt())

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        on_pv, on_errors = self.shares.on_pv, self.shares.on_errors
        pools = [(on_pv, self.pv), (on_errors, self.errors), (1 - on_pv - on_errors, self.labelled)]
        pools = [(share, pool if pool.any() else self.labelled) for share, pool in pools]
        steps = torch.stack([share * pool / pool.sum() for share, pool in pools]).sum(dim=0).cumsum(dim=0)
        # Evenly spaced draws give each cell its due to within one crop.
        draws = (torch.randperm(self.length) + torch.rand((), dtype=torch.float64)).double() / self.length
        yield from torch.searchsorted(steps, draws * steps[-1], right=True).clamp(max=len(steps) - 1).tolist()
