"""Which ground a person checks: small plots where the map saw PV, and large squares everywhere else.

Each cell of the frame that has PV is a plot. The other cells are grouped into squares of 5 × 5, so a square
has holes where plots lie, and all searched ground belongs to exactly one plot or square.

Plots and squares are each drawn by priority sampling. Each gets the rank u / weight, with u uniform on
(0, 1], and they are taken from the lowest rank up. If the first that was not taken has the rank r, each
inclusion probability counts as min(1, r × weight). Weighting by its inverse gives unbiased totals and
variances for any size that was fixed beforehand (Duffield, Lund and Thorup, "Priority sampling for estimation
of arbitrary subset sums", Journal of the ACM 54(6), 2007).

A stored review is verified by drawing it again, so a change of the weights needs a new format of reviews.
"""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from pvlight.geo.vectors import Polygons
from pvlight.inventory.frame import SamplingFrame, in_steps, weights_of
from pvlight.inventory.statistics import Floats, Stratum

PLOT, SQUARE = "plot", "square"

_SQUARE_CELLS = 5
# The shares of the squares that go by nearness to found arrays, by buildings, and by the cells' own weights,
# which stand for area and doubt. These and the next three were chosen on the South Tyrol val scenes and on
# synthetic districts with other seeds than the benchmark's.
_NEAR_SHARE, _BUILT_SHARE, _OWN_SHARE = 0.75, 0.75, 0.25
_REACH_CELLS, _DECAY, _NEIGHBOURS = 3, 3, 16


@dataclass(frozen=True, eq=False)
class Units:
    """All plots or all squares of a frame.

    Attributes:
        owners: For each cell of the frame, the number of the unit that it belongs to, or -1.
        weights: Each unit's weight.
    """

    owners: NDArray[np.intp]
    weights: Floats

    def __len__(self) -> int:
        return len(self.weights)

    def draw(self, count: int, seed: int | list[int]) -> tuple[NDArray[np.intp], Stratum]:
        """Return the numbers of the ``count`` units of lowest rank, and how likely each was to be drawn."""
        # NumPy keeps a bit generator's raw stream the same in all versions, but not its distributions.
        ranks = (np.random.PCG64(seed).random_raw(len(self)) + 1.0) / 2.0**64 / self.weights
        order = np.argsort(ranks)
        next_rank = float(ranks[order[count]]) if count < len(self) else np.inf
        drawn = order[:count]
        return drawn, Stratum(self.weights[drawn], next_rank, *np.unique(self.weights, return_counts=True))

    def cells_of(self, units: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        cells = np.flatnonzero(np.isin(self.owners, units))
        cells = cells[np.argsort(self.owners[cells], kind="stable")]
        starts, stops = np.searchsorted(self.owners[cells], [units, units + 1])
        return [cells[start:stop] for start, stop in zip(starts, stops, strict=True)]


@dataclass(frozen=True, eq=False)
class Design:
    """The ``units`` of each kind that a sample of ``frame`` is drawn from. A review carries its ``name``."""

    frame: SamplingFrame
    name: str
    units: dict[str, Units]

    @classmethod
    def of(cls, frame: SamplingFrame, has_pv: NDArray[np.bool_]) -> Self:
        plots = Units(np.where(has_pv, has_pv.cumsum() - 1, -1), frame.weights[has_pv])
        squares = _squares(frame, has_pv)
        built = b"" if frame.is_built is None else frame.is_built.tobytes()
        name = hashlib.sha256(frame.name.encode() + has_pv.tobytes() + built).hexdigest()[:10]
        return cls(frame, name, {PLOT: plots, SQUARE: squares})

    @classmethod
    def without_squares(cls, frame: SamplingFrame) -> Self:
        """Return the design of earlier releases, in which every cell is a plot."""
        return cls(frame, frame.name, {PLOT: Units(np.arange(len(frame.cells)), frame.weights)})

    def draw(self, kind: str, count: int, seed: int) -> tuple[NDArray[np.intp], Stratum]:
        if SQUARE not in self.units:
            return self.units[kind].draw(count, seed)
        # With the seed alone, the map of a model that was tuned on a sample would get those plots again.
        return self.units[kind].draw(count, [seed, int(self.name, 16), int(kind == SQUARE)])

    def polygons(self, kind: str, units: NDArray[np.intp]) -> Polygons:
        return self.frame.polygons(self.units[kind].cells_of(units))


def _squares(frame: SamplingFrame, has_pv: NDArray[np.bool_]) -> Units:
    """Group the cells without PV into squares, and weigh each by how likely it is to hold a missed array."""
    places = frame.rows_and_columns()
    rows, columns = (places[~has_pv] // _SQUARE_CELLS).T
    _, members = np.unique(rows * (columns.max(initial=0) + 1) + columns, return_inverse=True)
    owners = np.full(len(places), -1)
    owners[~has_pv] = members
    if not len(members):
        return Units(owners, np.empty(0))

    sizes = np.bincount(members)
    middles = np.column_stack([np.bincount(members, one) / sizes for one in places[~has_pv].T])
    # The variance is least with weights that follow the root of the number of arrays to be expected.
    terms = [
        (_OWN_SHARE, np.bincount(members, frame.weights[~has_pv])),
        (_NEAR_SHARE, np.sqrt(sizes * _density(places[has_pv], middles))),
    ]
    if frame.is_built is not None:
        terms.append((_BUILT_SHARE, np.sqrt(np.bincount(members, frame.is_built[~has_pv]))))
    weights = np.sum([share * term / term.sum() for share, term in terms if term.any()], axis=0)
    return Units(owners, weights_of(in_steps(weights)))


def _density(points: NDArray[np.int64], places: Floats) -> Floats:
    """Return a kernel density of the ``points`` at the ``places``, in no particular unit."""
    distances, _ = KDTree(points).query(places, _NEIGHBOURS)  # A neighbour that is lacking is infinitely far.
    return ((1 + (distances / _REACH_CELLS) ** 2) ** -_DECAY).sum(axis=1)
