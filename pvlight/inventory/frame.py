"""The sampling frame: the searched ground in cells of 20 m, and what the map shows in each."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from pvlight import formats
from pvlight.geo.georeference import Georeference
from pvlight.geo.vectors import Polygons, clipped, intersections
from pvlight.geo.windows import Window
from pvlight.inventory.arrays import polygonal
from pvlight.inventory.searched import SearchedGround
from pvlight.inventory.zones import Zones

PLOT_M = 20
"""A plot's side. It holds about one house, which a person checks at a glance."""

PLOT_SUMS = np.dtype([("cell", "<i8"), ("ground", "<u4"), ("pv", "<u4"), ("doubt", "<u8")])
"""A cell's valid pixels, those above the threshold, and Σ p (1 − p). As integers they add up in any order."""

# Each term has a share of the sample, and a power that keeps a few large arrays from taking all of it.
# Doubt finds wrong outlines, PV finds confident mistakes, and ground leaves no cell without a chance.
# The shares were chosen on the South Tyrol val scenes.
_TERMS = {"doubt": (0.45, 0.75), "pv": (0.4, 0.5), "ground": (0.15, 1.0)}
_DOUBT_UNIT = 2**16
# A weight is stored in one byte, as the number of these steps below the largest weight.
_STEPS_PER_OCTAVE = 8
# Rounding leaves less than this of a cell that only borders on the searched ground.
_SLIVER_PX2 = 0.1
_FLAGS = ("has_pv", "is_built")


def plot_side(grid: Georeference) -> int:
    return max(1, round(PLOT_M / grid.pixel_m2**0.5))


def _columns(grid: Georeference) -> int:
    return math.ceil(grid.shape[1] / plot_side(grid))


def sum_plots(probabilities: NDArray, threshold: float, window: Window, grid: Georeference) -> NDArray[Any]:
    """Return the ``PLOT_SUMS`` of the cells that have valid pixels in ``window``. NaN marks the others."""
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


def in_steps(weights: NDArray[np.float64]) -> NDArray[np.uint8]:
    steps = -np.log2(weights / weights.max(initial=0)) * _STEPS_PER_OCTAVE
    return steps.round().clip(0, 255).astype(np.uint8)


def weights_of(steps: NDArray[np.uint8]) -> NDArray[np.float64]:
    return np.exp2(steps / -_STEPS_PER_OCTAVE)


@dataclass(frozen=True, eq=False)
class SamplingFrame:
    """The searched ``ground`` as square cells, each the size of a plot. Shapes are in its grid's pixels.

    Attributes:
        cells: Each cell's number on the grid of cells, counted row by row, in ascending order.
        steps: Each cell's weight, in steps below the largest.
        has_pv: Whether each cell has a pixel above the threshold. Earlier releases did not store it.
        is_built: Whether each cell holds the middle of a building, if the map was made with buildings.
        edit: A hash of the outlines, if they were edited after the ground was searched.
        zones: The map's zones, which only earlier releases stored here.
    """

    ground: SearchedGround
    cells: NDArray[np.int64]
    steps: NDArray[np.uint8]
    has_pv: NDArray[np.bool_] | None = None
    is_built: NDArray[np.bool_] | None = None
    edit: str = ""
    zones: Zones | None = None

    @classmethod
    def of(cls, blocks: Iterable[NDArray[Any]], ground: SearchedGround) -> Self:
        """Add up the blocks' ``PLOT_SUMS``, and weigh the cells."""
        sums = np.concatenate([_inside(one, ground) for one in blocks])
        cells, owners = np.unique(sums["cell"], return_inverse=True)
        weights = sum(_term(name, np.bincount(owners, sums[name])) for name in _TERMS)
        has_pv = np.bincount(owners, sums["pv"]) > 0
        return cls(ground, cells, in_steps(np.asarray(weights)), has_pv)

    @property
    def grid(self) -> Georeference:
        return self.ground.grid

    def with_buildings(self, footprints: Polygons) -> Self:
        """Return the frame with these buildings, near which a sample looks for missed arrays more often."""
        x, y = shapely.get_coordinates(shapely.centroid(footprints)).T
        rows, columns = (np.floor(one / plot_side(self.grid)).astype(np.int64) for one in (y, x))
        on_grid = (columns >= 0) & (columns < _columns(self.grid))
        return replace(self, is_built=np.isin(self.cells, (rows * _columns(self.grid) + columns)[on_grid]))

    def renewed(self, outlines: Polygons) -> Self:
        """Return a frame of the same ground for edited ``outlines``. Its samples are drawn afresh."""
        areas = self.areas_in_cells(outlines)
        weights = self.weights / self.weights.sum() + _term("pv", areas)
        edit = hashlib.sha256(b"".join(shapely.to_wkb(outlines))).hexdigest()
        return replace(self, steps=in_steps(weights), has_pv=areas > 0, edit=edit)

    @cached_property
    def weights(self) -> NDArray[np.float64]:
        return weights_of(self.steps)

    @cached_property
    def name(self) -> str:
        """A short hash of the ground and its weights."""
        place = repr([round(one, 9) for one in self.grid.transform[:6]]).encode()
        content = place + self.cells.astype("<i8").tobytes() + self.steps.tobytes() + self.edit.encode()
        return hashlib.sha256(content).hexdigest()[:10]

    def rows_and_columns(self) -> NDArray[np.int64]:
        return np.column_stack(np.divmod(self.cells, _columns(self.grid)))

    def polygons(self, groups: Iterable[NDArray[np.intp]]) -> Polygons:
        """Return the searched ground of each group of cells, which are given by their positions."""
        united = [shapely.union_all(_squares(self.cells[group], self.grid)).simplify(0) for group in groups]
        return polygonal(self.ground.clip(np.array(united, dtype=object)))

    def areas_in_cells(self, outlines: Polygons) -> NDArray[np.float64]:
        """Return how many pixels of each cell the ``outlines`` cover."""
        side, columns = plot_side(self.grid), _columns(self.grid)
        parts = shapely.get_parts(outlines[shapely.area(outlines) > 0])
        boxes = (shapely.bounds(parts) // side).astype(int)
        near = [
            (number, row * columns + column)
            for number, (left, top, right, bottom) in enumerate(boxes.tolist())
            for row in range(top, bottom + 1)
            for column in range(max(left, 0), min(right + 1, columns))
        ]
        numbers, cells = np.array(near, dtype=np.int64).reshape(-1, 2).T
        areas = shapely.area(intersections(_squares(cells, self.grid), parts[numbers]))
        is_searched = np.isin(cells, self.cells)
        positions = np.searchsorted(self.cells, cells[is_searched])
        return np.bincount(positions, areas[is_searched], len(self.cells)).astype(float)

    def save(self, path: Path) -> None:
        zones = self.zones.to_dict() if self.zones else None
        about = formats.SAMPLING_FRAME.stamp(
            {
                "grid": self.grid.to_dict(),
                "footprint": self.ground.area.wkb_hex,
                "zones": zones,
                "edit": self.edit,
            }
        )
        text = np.frombuffer(json.dumps(about).encode(), np.uint8)
        flags = {name: getattr(self, name) for name in _FLAGS if getattr(self, name) is not None}
        np.savez_compressed(path, about=text, gaps=np.diff(self.cells, prepend=0), steps=self.steps, **flags)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path, allow_pickle=False) as file:
            about = formats.SAMPLING_FRAME.migrate(json.loads(file["about"].tobytes()))
            cells, steps = file["gaps"].cumsum(), file["steps"]
            flags = {name: file[name] for name in _FLAGS if name in file}
        grid, footprint = Georeference.from_dict(about["grid"]), shapely.from_wkb(about["footprint"])
        zones = Zones.from_dict(about["zones"]) if about["zones"] else None
        if "has_pv" not in flags:  # An earlier release's footprint includes the cells that hold only nodata.
            footprint = clipped(np.array([footprint]), _united(cells, grid))[0]
        return cls(
            SearchedGround(grid, footprint), cells, steps, edit=about.get("edit", ""), zones=zones, **flags
        )


def _term(name: str, sums: NDArray[Any]) -> NDArray[np.float64]:
    share, power = _TERMS[name]
    return share * sums**power / max((sums**power).sum(), 1)


def _squares(cells: NDArray[np.int64], grid: Georeference) -> NDArray[np.object_]:
    side = plot_side(grid)
    top, left = np.multiply(np.divmod(cells, _columns(grid)), side)
    return shapely.box(left, top, left + side, top + side)


def _united(cells: NDArray[np.int64], grid: Georeference) -> Geometry:
    # Uniting the runs of cells along each row is far faster than uniting the cells.
    starts_run = (np.diff(cells, prepend=-2) > 1) | (cells % _columns(grid) == 0)
    firsts, lasts = cells[starts_run], cells[np.roll(starts_run, -1)]
    return shapely.union_all(shapely.envelope(shapely.union(_squares(firsts, grid), _squares(lasts, grid))))


def _inside(sums: NDArray[Any], ground: SearchedGround) -> NDArray[Any]:
    """Drop the cells that were not searched, such as those in the margin around an area of interest."""
    side = plot_side(ground.grid)
    top, left = np.multiply(np.divmod(sums["cell"], _columns(ground.grid)), side)
    shapely.prepare(ground.area)
    is_inside = shapely.contains_xy(ground.area, left + side / 2, top + side / 2)
    edge = ground.clip(_squares(sums["cell"][~is_inside], ground.grid))
    is_inside[~is_inside] = shapely.area(edge) > _SLIVER_PX2
    return sums[is_inside]
