"""The sampling frame: every plot of ground that was searched, with its weight in a sample."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from pvlight import formats
from pvlight.geo.georeference import Georeference
from pvlight.geo.vectors import clipped
from pvlight.geo.windows import Window
from pvlight.inventory.zones import Zones

PLOT_M = 20
"""A plot's side. It holds about one house, which a person checks at a glance."""

PLOT_SUMS = np.dtype([("cell", "<i8"), ("ground", "<u4"), ("pv", "<u4"), ("doubt", "<u8")])
"""A plot's valid pixels, those above the threshold, and Σ p (1 − p). As integers they add up in any order."""

# Each term has a share of the sample, and a power that keeps a few large arrays from taking all of it.
# Doubt finds wrong outlines, PV finds confident mistakes, and ground finds the arrays that were missed.
# The shares were chosen on the South Tyrol val scenes.
_DESIGN = {"doubt": (0.45, 0.75), "pv": (0.4, 0.5), "ground": (0.15, 1.0)}
_DOUBT_UNIT = 2**16
# A weight is stored in one byte, as the number of these steps below the largest weight.
_STEPS_PER_OCTAVE = 8


def plot_side(grid: Georeference) -> int:
    return max(1, round(PLOT_M / grid.pixel_m2**0.5))


def _columns(grid: Georeference) -> int:
    return math.ceil(grid.shape[1] / plot_side(grid))


def sum_plots(probabilities: NDArray, threshold: float, window: Window, grid: Georeference) -> NDArray[Any]:
    """Return the ``PLOT_SUMS`` of the plots that have valid pixels in ``window``. NaN marks the others."""
    side = plot_side(grid)
    rows, columns = (np.arange(span.start // side, (span.stop - 1) // side + 1) for span in window)
    tops, lefts = (
        (cells * side - span.start).clip(min=0) for cells, span in zip((rows, columns), window, strict=True)
    )
    sums = np.zeros((len(rows), len(columns)), PLOT_SUMS)
    sums["cell"] = rows[:, None] * _columns(grid) + columns
    for row, strip in zip(sums, np.split(probabilities, tops[1:]), strict=True):  # A strip fits in the cache.
        doubt = np.fmax(strip * (1 - strip) * _DOUBT_UNIT, 0).astype(np.uint16)
        for name, values in (("ground", ~np.isnan(strip)), ("pv", strip > threshold), ("doubt", doubt)):
            row[name] = np.add.reduceat(values.sum(axis=0, dtype=np.uint32), lefts, dtype=np.uint64)
    return sums[sums["ground"] > 0]


@dataclass(frozen=True, eq=False)
class SamplingFrame:
    """The searched ground as square plots on ``grid``. Shapes are in the pixels of that grid.

    Attributes:
        cells: Each plot's number on the grid of plots, counted row by row, in ascending order.
        steps: Each plot's weight, in steps below the largest.
        footprint: The readable sheets, as far as they lie in the area of interest. It cuts the plots.
    """

    grid: Georeference
    cells: NDArray[np.int64]
    steps: NDArray[np.uint8]
    footprint: Geometry
    zones: Zones | None

    @classmethod
    def of(
        cls, blocks: Iterable[NDArray[Any]], grid: Georeference, footprint: Geometry, zones: Zones | None
    ) -> Self:
        """Add up the blocks' ``PLOT_SUMS``, and weigh the plots."""
        sums = np.concatenate([_inside(one, grid, footprint) for one in blocks])
        cells, owners = np.unique(sums["cell"], return_inverse=True)
        weights = np.zeros(len(cells))
        for name, (share, power) in _DESIGN.items():
            term = np.bincount(owners, sums[name]) ** power
            weights += share * term / max(term.sum(), 1)
        steps = -np.log2(weights / weights.max(initial=0)) * _STEPS_PER_OCTAVE
        return cls(grid, cells, steps.round().clip(0, 255).astype(np.uint8), footprint, zones)

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        return np.exp2(self.steps / -_STEPS_PER_OCTAVE)

    @cached_property
    def name(self) -> str:
        """A short hash, by which a review is known to belong to this frame."""
        place = repr([round(one, 9) for one in self.grid.transform[:6]]).encode()
        content = place + self.cells.astype("<i8").tobytes() + self.steps.tobytes()
        return hashlib.sha256(content).hexdigest()[:10]

    def polygons(self, plots: NDArray[np.intp]) -> NDArray[np.object_]:
        return clipped(_squares(self.cells[plots], self.grid), self.footprint)

    @cached_property
    def searched_area(self) -> Geometry:
        """The footprint without the plots that hold only nodata."""
        # Uniting the runs of plots along each row is far faster than uniting the plots.
        starts_run = (np.diff(self.cells, prepend=-2) > 1) | (self.cells % _columns(self.grid) == 0)
        firsts, lasts = self.cells[starts_run], self.cells[np.roll(starts_run, -1)]
        runs = shapely.envelope(shapely.union(_squares(firsts, self.grid), _squares(lasts, self.grid)))
        return clipped(np.array([self.footprint]), shapely.union_all(runs))[0]

    def save(self, path: Path) -> None:
        zones = self.zones.to_dict() if self.zones else None
        about = formats.SAMPLING_FRAME.stamp(
            {"grid": self.grid.to_dict(), "footprint": self.footprint.wkb_hex, "zones": zones}
        )
        text = np.frombuffer(json.dumps(about).encode(), np.uint8)
        np.savez_compressed(path, about=text, gaps=np.diff(self.cells, prepend=0), steps=self.steps)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as file:
            about = formats.SAMPLING_FRAME.migrate(json.loads(file["about"].tobytes()))
            cells, steps = file["gaps"].cumsum(), file["steps"]
        zones = Zones.from_dict(about["zones"]) if about["zones"] else None
        return cls(
            Georeference.from_dict(about["grid"]), cells, steps, shapely.from_wkb(about["footprint"]), zones
        )


def in_whole_plots(
    shapes: NDArray[np.object_], blocks: Iterable[NDArray[Any]], grid: Georeference
) -> NDArray[np.bool_]:
    """Return which shapes are no larger than a plot, and touch only plots in which every pixel is valid."""
    sums, side = np.concatenate(list(blocks)), plot_side(grid)
    cells, owners = np.unique(sums["cell"], return_inverse=True)
    whole = cells[np.bincount(owners, sums["ground"]) == side**2]
    left, top, right, bottom = (shapely.bounds(shapes) // side).astype(int).T
    corners = [row * _columns(grid) + column for row in (top, bottom) for column in (left, right)]
    return np.isin(corners, whole).all(axis=0) & (right - left <= 1) & (bottom - top <= 1)


def _squares(cells: NDArray[np.int64], grid: Georeference) -> NDArray[np.object_]:
    side = plot_side(grid)
    top, left = np.multiply(np.divmod(cells, _columns(grid)), side)
    return shapely.box(left, top, left + side, top + side)


def _inside(sums: NDArray[Any], grid: Georeference, footprint: Geometry) -> NDArray[Any]:
    """Drop the plots that lie only in the margin around an area of interest."""
    side = plot_side(grid)
    top, left = np.multiply(np.divmod(sums["cell"], _columns(grid)), side)
    is_inside = shapely.contains_xy(footprint, left + side / 2, top + side / 2)
    edge = _squares(sums["cell"][~is_inside], grid)
    is_inside[~is_inside] = shapely.intersects(footprint, edge) & ~shapely.touches(footprint, edge)
    return sums[is_inside]
