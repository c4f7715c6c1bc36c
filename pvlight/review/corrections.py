"""The plots of a stored review as the page sees them, and saving a change to one of them.

A change says what a plot's outlines were before and after a gesture. Only the difference is applied to the
file: what was taken away is taken away, and what was added is added. So nothing is undone that a second tab,
a second server or QGIS has saved meanwhile, a change may safely arrive twice, and its reverse undoes it.

Shapes are in metres right of and below the corner of the map's grid, so that right angles look right.
"""

import sqlite3
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry, Polygon

from pvlight.errors import InputError
from pvlight.geo.geopackage import Layer, transaction
from pvlight.geo.georeference import CRS, Georeference
from pvlight.geo.vectors import Polygons
from pvlight.review.review import Review, as_review

# Changes of coordinate system leave gaps and slivers far narrower than this, and a hand leaves wider ones.
_SLIVER_M = 0.002
_SAME_PLACE_M = 0.1


class OtherPlotError(InputError):
    """A change was made to a plot that the review no longer has."""


@dataclass(frozen=True)
class Plot:
    """The ``ground`` of a plot, and the ``outlines`` of the PV on it."""

    ground: Geometry
    outlines: list[Polygon]


@dataclass(frozen=True)
class Change:
    """What one gesture did to the plot of this ``number``.

    Attributes:
        bounds: Those of the plot that the person saw.
        before: All that was outlined before the gesture.
        after: All that was outlined after it.
        checked: The plot's new tick, or None if it stays.
    """

    number: int
    bounds: tuple[float, ...]
    before: Geometry
    after: Geometry
    checked: bool | None


class Corrections:
    """The review at ``path``. It is opened anew for each call, because other programs may change it too."""

    def __init__(self, path: Path, grid: Georeference) -> None:
        self.path, self._grid = path, grid
        self._metres = np.array(grid.pixel_size[::-1])
        # GDAL has a SQLite of its own, and closing the file there would drop this process's locks on it.
        self._lock = threading.Lock()
        # The shape and the fields of each array that was deleted, for an undo.
        self._deleted: list[tuple[Geometry, dict[str, Any]]] = []

    def review(self) -> Review:
        with self._lock:
            return as_review(self.path)

    def plot(self, number: int) -> Plot:
        with self._lock, transaction(self.path, write=False) as database:
            plots, arrays = _layers(database)
            _, ground = self._ground(plots, number)
            _, shapes = self._arrays_on(ground, arrays)
        return Plot(ground, _tidy_parts(shapely.union_all(shapes) & ground))

    def apply(self, change: Change) -> None:
        """Save a change, as far as it lies inside its plot."""
        with self._lock, transaction(self.path, write=True) as database:
            plots, arrays = _layers(database)
            row, ground = self._ground(plots, change.number)
            if not np.allclose(ground.bounds, change.bounds, rtol=0, atol=_SAME_PLACE_M):
                raise OtherPlotError(f"{self.path.name} now holds another sample. Reload the page.")
            if change.checked is not None:
                plots.add_boolean_field("seen_in_page")
                plots.update(row, {"checked": change.checked, "seen_in_page": True})
            self._redraw(arrays, ground, change)

    def _redraw(self, arrays: Layer, ground: Geometry, change: Change) -> None:
        """Rewrite the arrays that the change touches. Each keeps its row, and so its fields, if it can."""
        removed = shapely.union_all(_tidy_parts((change.before - change.after) & ground))
        added = shapely.union_all(_tidy_parts((change.after - change.before) & ground))
        rows, shapes = self._arrays_on(ground, arrays)
        is_touched = shapely.dwithin(shapes, removed, _SLIVER_M) | shapely.dwithin(shapes, added, _SLIVER_M)
        touched = dict(zip(rows[is_touched].tolist(), shapes[is_touched], strict=True))
        parts = _tidy_parts((shapely.union_all(shapes[is_touched]) - removed) | added)
        for part in sorted(parts, key=shapely.area, reverse=True):
            stored = self._grid.project(shapely.transform(part, lambda xy: xy / self._metres), arrays.crs)
            shared = {row: (shape & part).area for row, shape in touched.items()}
            if any(shared.values()):
                row = max(shared, key=shared.__getitem__)
                arrays.reshape(row, stored)
                del touched[row]
            else:
                arrays.add(stored, self._fields_before_deletion(part) or {"plot": change.number})
        for row, shape in touched.items():
            self._deleted.append((shape, arrays.fields(row)))
            arrays.delete(row)

    def _fields_before_deletion(self, part: Polygon) -> dict[str, Any] | None:
        """Return the fields of the array that last had this shape, if there was one."""
        for shape, fields in reversed(self._deleted):
            if (shape ^ part).area < _SLIVER_M * part.length:
                return fields
        return None

    def _ground(self, plots: Layer, number: int) -> tuple[int, Geometry]:
        rows, shapes = plots.shapes(plot=number)
        if len(rows) != 1:
            raise OtherPlotError(f"{self.path.name} no longer has one plot {number}. Reload the page.")
        return int(rows[0]), self._in_metres(shapes, plots.crs)[0]

    def _arrays_on(self, ground: Geometry, arrays: Layer) -> tuple[NDArray[np.int64], Polygons]:
        """Return the rows and the whole shapes of the arrays that reach onto ``ground``."""
        rows, shapes = arrays.shapes()
        shapes = self._in_metres(shapes, arrays.crs)
        is_on = shapely.intersects(ground.buffer(-_SLIVER_M), shapes) & (shapely.area(shapes) > 0)
        return rows[is_on], shapes[is_on]

    def _in_metres(self, shapes: Polygons, crs: CRS) -> Polygons:
        return enclosed(shapely.transform(self._grid.to_pixels(shapes, crs), lambda xy: xy * self._metres))


def _layers(database: sqlite3.Connection) -> tuple[Layer, Layer]:
    plots = Layer(database, "plots")
    return plots, Layer(database, "arrays", plots.crs)


def enclosed(shapes: Polygons) -> Polygons:
    """Return the areas that outlines enclose, also if they cross themselves."""
    return shapely.make_valid(shapes, method="structure", keep_collapsed=False)


def _tidy_parts(shape: Geometry) -> list[Polygon]:
    """Return the polygons of a shape, without slivers, hairline gaps and corners that turn nowhere."""
    for distance in (-_SLIVER_M, 2 * _SLIVER_M, -_SLIVER_M):
        shape = shape.buffer(distance, join_style="mitre", mitre_limit=50)
    return [part for part in shapely.get_parts(shape.simplify(_SLIVER_M)) if not part.is_empty]
