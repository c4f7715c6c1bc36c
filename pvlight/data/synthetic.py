"""Synthetic villages with PV on some roofs, for the demo, the examples and the tests.

A seed always draws the same village, and the tests' stored files depend on that.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from geopandas import GeoDataFrame, GeoSeries
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from shapely import LineString, Polygon, affinity, box

from pvlight.errors import check_range, library_call
from pvlight.files import PathLike, atomic_file, write_file
from pvlight.folders import result_folder
from pvlight.geo.georeference import CRS, DEFAULT_CRS, placed_at
from pvlight.geo.raster import encoded, write_raster

GSD = 0.2
_ORIGIN = (500_000, 5_400_000)
_PLOT_M = 22.0
_MODULE_M = (1.134, 1.722)
_SUPERSAMPLING = 3
_ROOF_COLOURS = [(168, 84, 62), (140, 72, 58), (188, 122, 88), (128, 126, 124), (92, 88, 86), (186, 182, 172)]


class House(NamedTuple):
    footprint: Polygon
    ridge: LineString


@dataclass(frozen=True)
class Village:
    """A synthetic image, its mask, and its shapes in metres east and south of the top left corner."""

    rgb: NDArray[np.uint8]
    mask: NDArray[np.uint8]
    arrays: list[Polygon]
    houses: list[House]


@library_call()
def synthetic_roofs(
    path: PathLike,
    shape: tuple[int, int] = (1024, 1024),
    seed: int = 0,
    *,
    dsm: PathLike | None = None,
    buildings: PathLike | None = None,
) -> GeoDataFrame:
    """Write an orthophoto of a synthetic village at 20 cm per pixel, to try pvlight without any data.

    Args:
        path: The GeoTIFF to write. It is in EPSG:25832.
        shape: Its height and width in pixels, each from 32 to 8,192.
        seed: The seed of the village.
        dsm: A GeoTIFF to write its surface model to, at 40 cm and with 5 cm of noise.
        buildings: A vector file to write its footprints to, each with its `name` and its roof's `pitch_deg`.

    Returns:
        The outlines of its PV arrays.

    Examples:
        >>> import pvlight
        >>> pvlight.synthetic_roofs("village.tif", (220, 330)).crs.to_epsg()
        25832
    """
    for side in shape:
        check_range("A side of the orthophoto", side, 32, 8192)
    drawn = village(*shape, np.random.default_rng(seed))
    grid = placed_at(_ORIGIN, GSD, CRS(DEFAULT_CRS), shape)
    with atomic_file(Path(path)) as staged:
        write_raster(staged, drawn.rgb, synthetic=True, transform=grid.transform, crs=DEFAULT_CRS)
    pitches = np.random.default_rng(seed).integers(20, 51, len(drawn.houses))
    if dsm:
        heights = _surface(drawn.houses, pitches, (shape[0] // 2, shape[1] // 2), 2 * GSD)
        coarse = placed_at(_ORIGIN, 2 * GSD, grid.crs, heights.shape[1:])
        write_file(dsm, encoded(heights, {}, driver="GTiff", transform=coarse.transform, crs=DEFAULT_CRS))
    if buildings:
        fields = {"name": [f"house {number + 1}" for number in range(len(pitches))], "pitch_deg": pitches}
        with result_folder(Path(buildings).parent, "village") as stage:  # A shapefile is several files.
            _on_map([one.footprint for one in drawn.houses], fields).to_file(stage / Path(buildings).name)
    return _on_map(drawn.arrays, {"id": np.arange(len(drawn.arrays)) + 1})


def write_tiles(root: Path, villages: Mapping[str, int], tile_size: int, seed: int) -> None:
    """Write the given number of villages per split, each as 3 × 3 tiles named ``<village>-<tile>.png``."""
    rng = np.random.default_rng(seed)
    with result_folder(root, "data set") as stage:
        for split, count in villages.items():
            images, masks = stage / split / "images", stage / split / "masks"
            images.mkdir(parents=True)
            masks.mkdir()
            for number in range(count):
                drawn = village(3 * tile_size, 3 * tile_size, rng)
                for row, column in product(range(3), repeat=2):
                    rows = slice(row * tile_size, (row + 1) * tile_size)
                    columns = slice(column * tile_size, (column + 1) * tile_size)
                    name = f"{split}{number:02}-{row}{column}.png"
                    write_raster(images / name, drawn.rgb[:, rows, columns], synthetic=True)
                    write_raster(masks / name, drawn.mask[None, rows, columns] * 255, synthetic=True)


def village(height: int, width: int, rng: np.random.Generator) -> Village:
    """Draw houses, roads, trees and pools on ``height`` × ``width`` pixels of ``GSD`` metres."""
    patches = gaussian_filter(rng.normal(size=(height, width)), 14) * 400
    grass = np.array([98, 120, 72]) + rng.normal(0, 6, 3) + patches[..., None] * [1.3, 0.9, 0.7]
    canvas = _Canvas((grass + rng.normal(0, 5, (height, width, 1))).clip(0, 255).astype(np.uint8))
    for y in np.arange(_PLOT_M, height * GSD, 2 * _PLOT_M):
        canvas.fill(box(0, y - 2, width * GSD, y + 2), np.full(3, rng.uniform(105, 150)))
    arrays = []
    houses = []
    for corner in product(np.arange(0, width * GSD, _PLOT_M), np.arange(0, height * GSD, _PLOT_M)):
        centre = np.add(corner, _PLOT_M / 2) + rng.uniform(-1.5, 1.5, 2)
        for _ in range(rng.integers(3)):
            trunk = shapely.Point(centre + rng.choice([-7, 7], 2) + rng.uniform(-1, 1, 2))
            crown = trunk.buffer(rng.uniform(1, 2.5))
            canvas.fill(affinity.translate(crown, 0.8, -0.8), (10, 16, 10), 0.4)
            canvas.fill(crown, np.array([52, 84, 46]) * rng.uniform(0.8, 1.2))
        house, own = _house(canvas, centre, rng)
        arrays += own
        houses.append(house)
    rgb = np.asarray(canvas.image.reduce(_SUPERSAMPLING)) * rng.uniform(0.9, 1.1)
    rgb += rng.normal(0, 3, rgb.shape)
    rows, columns = np.indices((height, width)) + 0.5
    mask = shapely.contains_xy(shapely.union_all(arrays), columns * GSD, rows * GSD)
    frame = box(0, 0, width * GSD, height * GSD)
    visible = [part for part in shapely.get_parts(shapely.intersection(arrays, frame)) if part.area]
    bands = rgb.clip(0, 255).astype(np.uint8).transpose(2, 0, 1)
    return Village(bands, mask.astype(np.uint8), visible, houses)


class _Canvas:
    """A picture that is drawn in metres, and larger than needed, so that reducing it smooths the edges."""

    def __init__(self, background: NDArray[np.uint8]) -> None:
        height, width = background.shape[:2]
        self.image = Image.fromarray(background).resize((width * _SUPERSAMPLING, height * _SUPERSAMPLING))
        self._draw = ImageDraw.Draw(self.image, "RGBA")

    def fill(self, shape: Polygon, colour: NDArray | tuple[int, ...], opacity: float = 1.0) -> None:
        corners = shapely.get_coordinates(shape.exterior) / GSD * _SUPERSAMPLING - 0.5
        red, green, blue = np.clip(colour, 0, 255).astype(int)
        self._draw.polygon(corners.round().ravel().tolist(), fill=(red, green, blue, int(255 * opacity)))


def _house(canvas: _Canvas, centre: NDArray, rng: np.random.Generator) -> tuple[House, list[Polygon]]:
    """Draw a gabled house, and return it with the array on it, if it has one."""
    half_length = rng.uniform(5, 7)
    half_depth = rng.uniform(4, 5.6)
    angle = rng.uniform(0, 360)

    def placed(*bounds: float) -> Polygon:
        return affinity.translate(affinity.rotate(box(*bounds), angle, origin=(0, 0)), *centre)

    if rng.random() < 0.2:
        canvas.fill(placed(-2.5, -half_depth - 3.4, 2.5, -half_depth - 0.8), (84, 176, 208))
    roof = placed(-half_length, -half_depth, half_length, half_depth)
    ridge = affinity.rotate(LineString([(-half_length, 0), (half_length, 0)]), angle, origin=(0, 0))
    house = House(roof, affinity.translate(ridge, *centre))
    canvas.fill(shapely.convex_hull(roof | affinity.translate(roof, 1.4, -1.4)), (12, 16, 20), 0.5)
    colour = np.array(_ROOF_COLOURS[rng.integers(len(_ROOF_COLOURS))]) + rng.normal(0, 5, 3)
    canvas.fill(roof, colour * 0.8)
    canvas.fill(placed(-half_length, 0, half_length, half_depth), colour)
    skylight = rng.uniform(1 - half_length, half_length - 2)
    canvas.fill(placed(skylight, -2.6, skylight + 0.8, -1.4), (170, 190, 205))
    if rng.random() < 0.3:
        return house, []
    across, down = _MODULE_M
    columns = rng.integers(4, int((2 * half_length - 0.6) / across) + 1)
    rows = int((half_depth - 0.4) / down)
    left = rng.uniform(0.3 - half_length, half_length - 0.3 - columns * across)
    array = placed(left, 0.2, left + columns * across, 0.2 + rows * down)
    cells = np.array([26, 38, 74]) * rng.uniform(0.7, 1.4)
    canvas.fill(array, cells + 60)
    for x, y in product(left + np.arange(columns) * across, 0.2 + np.arange(rows) * down):
        canvas.fill(placed(x + 0.07, y + 0.07, x + across - 0.07, y + down - 0.07), cells + rng.normal(0, 2))
    return house, [array]


def _surface(
    houses: list[House], pitches_deg: NDArray, shape: tuple[int, int], gsd: float
) -> NDArray[np.float32]:
    """Return heights of shape (1, H, W): level ground, and roofs whose ridges are 12 m above it."""
    heights = np.random.default_rng(0).normal(300, 0.05, shape)
    for house, pitch in zip(houses, pitches_deg, strict=True):
        left, top, right, bottom = (np.array(house.footprint.bounds) // gsd).astype(int)
        rows, columns = np.meshgrid(range(shape[0])[top : bottom + 1], range(shape[1])[left : right + 1])
        points = shapely.points((columns + 0.5) * gsd, (rows + 0.5) * gsd)
        roof = 12 - shapely.distance(points, house.ridge) * np.tan(np.radians(pitch))
        heights[rows.astype(int), columns.astype(int)] += roof * shapely.contains(house.footprint, points)
    return heights[None].astype(np.float32)


def _on_map(shapes: list[Polygon], fields: Mapping[str, Any]) -> GeoDataFrame:
    return GeoDataFrame(
        fields, geometry=GeoSeries(shapes, crs=DEFAULT_CRS).affine_transform([1, 0, 0, -1, *_ORIGIN])
    )
