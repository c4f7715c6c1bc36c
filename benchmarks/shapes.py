"""Arrays of known shape, and the probabilities that a good network would give for them."""

from collections.abc import Callable

import numpy as np
import shapely
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter
from scipy.special import expit
from shapely import Polygon, affinity, box

_MARGIN_PX = 10


def _modules(rng: Generator) -> tuple[int, int, Callable[..., Polygon]]:
    """5 to 8 modules by 3 or 4, upright or lying, and a map from bounds in modules to metres."""
    across, down = rng.permutation([1.134, 1.722])
    return (
        rng.integers(5, 9),
        rng.integers(3, 5),
        lambda *bounds: box(*np.multiply(bounds, [across, down] * 2)),
    )


def rectangle(rng: Generator) -> Polygon:
    columns, rows, block = _modules(rng)
    return block(0, 0, columns, rows)


def l_shape(rng: Generator) -> Polygon:
    columns, rows, block = _modules(rng)
    return block(0, 0, columns, rows) - block(rng.integers(2, columns), rng.integers(1, rows), columns, rows)


def skylight(rng: Generator) -> Polygon:
    columns, rows, block = _modules(rng)
    column, row = rng.integers(1, columns - 1), rng.integers(1, rows - 1)
    return block(0, 0, columns, rows) - block(column, row, column + 1, row + 1)


def trapezoid(rng: Generator) -> Polygon:
    top, height = rng.uniform(3, 8), rng.uniform(3, 6)
    left, right = height * np.tan(np.radians(rng.uniform(8, 45, 2)))
    return Polygon([(-left, 0), (top + right, 0), (top, height), (0, height)])


def disc(rng: Generator) -> Polygon:
    return shapely.Point(0, 0).buffer(rng.uniform(1.5, 5), quad_segs=64)


def curved_row(rng: Generator) -> Polygon:
    radius, length = rng.uniform(8, 40), rng.uniform(10, 20)
    angles = np.linspace(0, length / radius, 100)
    middle = shapely.linestrings(radius * np.cos(angles), radius * np.sin(angles))
    return middle.buffer(rng.choice([1.722, 3.444]) / 2, cap_style="flat")


SHAPES = {
    "rectangle": rectangle,
    "L-shape": l_shape,
    "skylight": skylight,
    "trapezoid": trapezoid,
    "disc": disc,
    "curved row": curved_row,
}


def placed(shape: Polygon, gsd: float, rng: Generator) -> Polygon:
    """In pixels, at a random angle and offset."""
    turned = affinity.rotate(affinity.scale(shape, 1 / gsd, 1 / gsd), rng.uniform(0, 360))
    return affinity.translate(turned, *(_MARGIN_PX + rng.random(2) - turned.bounds[:2]))


def field_of(truth: Polygon, rng: Generator) -> NDArray[np.float64]:
    """σ of 12 × (pixel cover blurred by 1 px − 0.5), plus noise of 0.5 that is blurred by 1.5 px."""
    width, height = (np.array(truth.bounds[2:]) + _MARGIN_PX).astype(int)
    rows, columns = np.indices((height, width))
    cover = shapely.contains_xy(truth, columns + 0.5, rows + 0.5).astype(float)
    edge = shapely.contains_xy(truth.boundary.buffer(0.75), columns + 0.5, rows + 0.5)
    x, y = columns[edge], rows[edge]
    cover[edge] = shapely.area(shapely.intersection(truth, shapely.box(x, y, x + 1, y + 1)))
    noise = gaussian_filter(rng.normal(size=cover.shape), 1.5)
    return expit(12 * (gaussian_filter(cover, 1) - 0.5) + 0.5 * noise / noise.std())
