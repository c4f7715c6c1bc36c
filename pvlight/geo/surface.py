"""Reading the heights of a digital surface model (DSM), only around the shapes that need them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import rasterio
import scipy
import shapely
from numpy.typing import NDArray
from rasterio.enums import MaskFlags
from rasterio.io import DatasetReader
from rasterio.windows import Window

from pvlight.errors import InputError, check_choice, warn, warn_each
from pvlight.geo.georeference import CRS, Georeference, parse_crs
from pvlight.geo.locations import Location
from pvlight.geo.mosaic import list_sheets
from pvlight.geo.raster import describe, open_raster
from pvlight.geo.vectors import Polygons

UNITS = {"m": 1.0, "dm": 0.1, "cm": 0.01, "mm": 0.001, "ft": 0.3048}
# GDAL leaves a unit's spelling to the file's writer. The two kinds of feet differ by 2 in a million.
_SPELLINGS = {
    "centim": "cm",
    "millim": "mm",
    "decim": "dm",
    "met": "m",
    "foot": "ft",
    "feet": "ft",
    "ft": "ft",
}
# Survey offices also publish surface models as text.
_TEXT_SUFFIXES = {".asc", ".xyz"}
# Values outside the Earth's heights, such as −9999, are nodata even if the file does not say so.
_LOWEST_M, _HIGHEST_M = -500, 9000
# A larger shape is sampled at every third, fifth, … pixel, so that memory does not grow with it.
_MAX_PIXELS = 10_000
_STRIP_PX = 256
# Where sheets overlap, a height this far below the other's is not the surface.
_LOWER_M = 1.5


class Heights(NamedTuple):
    """The pixels in a shape.

    Attributes:
        points: (N, 3) metres east and true north of the shape's centre, and up. The height is NaN at nodata.
        spacing_m: The distance between two neighbouring points.
    """

    points: NDArray[np.float64]
    spacing_m: float


@dataclass(frozen=True)
class _Sheet:
    path: Location
    grid: Georeference
    metres_per_value: float
    is_crs_assumed: bool


@dataclass(frozen=True)
class SurfaceModel:
    """A surface model's sheets, which may differ in their grids. Shapes are in the pixels of ``grid``."""

    sheets: list[_Sheet]
    grid: Georeference

    @classmethod
    def open(cls, locations: Sequence[Location], unit: str | None, grid: Georeference) -> Self:
        """Read the headers, and refuse a model that does not reach ``grid``."""
        if unit is not None:
            check_choice("--dsm-unit", unit, UNITS)
        if not grid.placed:
            raise InputError("The image has no position, so --dsm cannot be laid over it. Give --origin X,Y.")
        # Without this option, GDAL hides the vertical system of an older GeoTIFF.
        with rasterio.Env(GTIFF_REPORT_COMPD_CS=True):
            sheets = [
                _read_header(path, unit, grid.crs) for path in list_sheets(locations, [], _TEXT_SUFFIXES)
            ]
        if unnamed := [sheet.path for sheet in sheets if sheet.is_crs_assumed]:
            warn(f"{unnamed[0]} names no coordinate system, and is taken as {grid.crs.name}.")
        for crs in dict.fromkeys(sheet.grid.crs for sheet in sheets):
            warn_each(grid.datum_cautions(crs, "The surface model's heights", "warp it to the map's system"))
        model = cls(sheets, grid)
        whole = shapely.box(0, 0, *grid.shape[::-1]).segmentize(max(grid.shape) / 16)
        reaching = [sheet for sheet, _, _ in model._overlaps(np.array([whole]))]
        if not reaching:
            raise InputError(
                f"The surface model {locations[0]} lies outside the map. Check both coordinate systems."
            )
        return cls(reaching, grid)

    def heights(self, shapes: Polygons) -> Iterator[tuple[int, Heights]]:
        """Yield the number and the heights of each shape that a sheet reaches, in no particular order."""
        overlaps = list(self._overlaps(shapes))
        centres = shapely.centroid(shapes)
        sheets_left = np.zeros(len(shapes), int)
        for _, numbers, _ in overlaps:
            sheets_left[numbers] += 1
        parts: defaultdict[int, list[Heights]] = defaultdict(list)
        for sheet, numbers, projected in overlaps:
            crs = sheet.grid.crs
            pixels = sheet.grid.to_pixels(projected, crs)
            middles = shapely.get_coordinates(
                sheet.grid.to_pixels(self.grid.project(centres[numbers], crs), crs)
            )
            steps = sheet.grid.ground_steps(middles)
            pixel_m = np.sqrt(np.abs(np.linalg.det(steps)))
            with open_raster(sheet.path) as dataset:
                for i, xy, values, stride in _read_inside(dataset, pixels):
                    up = values * sheet.metres_per_value
                    up[~((up > _LOWEST_M) & (up < _HIGHEST_M))] = np.nan
                    points = np.column_stack([(xy - middles[i]) @ steps[i].T, up])
                    number = int(numbers[i])
                    parts[number].append(Heights(points, stride * pixel_m[i]))
                    sheets_left[number] -= 1
                    if not sheets_left[number]:
                        yield number, reduce(_joined, parts.pop(number))

    def _overlaps(self, shapes: Polygons) -> Iterator[tuple[_Sheet, NDArray[np.intp], Polygons]]:
        """Yield each sheet that reaches some shapes, their numbers, and those shapes in its system."""
        trees: dict[CRS, shapely.STRtree] = {}
        for sheet in self.sheets:
            crs = sheet.grid.crs
            if crs not in trees:
                projected = self.grid.project(shapes, crs)
                projected[~np.isfinite(shapely.bounds(projected)).all(axis=1)] = None
                trees[crs] = shapely.STRtree(projected)
            (extent,) = sheet.grid.project(np.array([shapely.box(0, 0, *sheet.grid.shape[::-1])]), crs)
            numbers = trees[crs].query(extent, "intersects")
            if len(numbers):
                yield sheet, numbers, trees[crs].geometries[numbers]


def _joined(one: Heights, other: Heights) -> Heights:
    """Join two sheets' heights. Where they overlap, one that is far lower is a terrain model or a collar."""
    spacing_m = max(one.spacing_m, other.spacing_m)
    kept = []
    for own, rest in ((one.points, other.points), (other.points, one.points)):
        tree = scipy.spatial.KDTree(rest[:, :2])
        _, nearest = tree.query(own[:, :2], distance_upper_bound=0.75 * spacing_m)
        beside = np.append(rest[:, 2], np.nan)[nearest]
        kept.append(own[~(beside > own[:, 2] + _LOWER_M)])
    return Heights(np.concatenate(kept), spacing_m)


def _read_header(path: Location, unit: str | None, assumed_crs: CRS) -> _Sheet:
    raster = describe(path)
    with open_raster(path) as dataset:
        bands = dataset.count
        band_unit = dataset.units[0]
        is_scaled = dataset.scales[0] != 1
    if bands > 2 or (raster.dtype == "uint8" and not is_scaled):
        raise InputError(
            f"{path} is a picture, not a surface model. Give --dsm a raster with one band of heights."
        )
    if raster.transform is None:
        raise InputError(f"The surface model {path} has no position. Give one with a georeference.")
    crs = parse_crs(raster.crs, f"What {path} names") if raster.crs else assumed_crs
    vertical = [axis.unit_name for axis in CRS(raster.crs or crs).axis_info if axis.direction == "up"]
    stated = (band_unit or "".join(vertical)).strip().lower()
    is_whole = "int" in raster.dtype and not is_scaled
    metres_per_value = UNITS[_height_unit(path, unit, stated, is_whole, crs)]
    return _Sheet(path, Georeference(raster.transform, crs, raster.shape), metres_per_value, not raster.crs)


def _height_unit(path: Location, unit: str | None, stated: str, is_whole: bool, crs: CRS) -> str:
    """Return the user's ``unit``, or else the one that the file has ``stated``, or metres if that is safe."""
    own = stated if stated in UNITS else next((to for part, to in _SPELLINGS.items() if part in stated), None)
    if unit and own and unit != own:
        warn(f"--dsm-unit {unit} replaces the unit {own} that the surface model states.")
    unit = unit or own
    if unit == "m" and is_whole:
        raise InputError(f"{path} has its heights in whole metres, too coarse for tilts. Give finer ones.")
    if not unit and "foot" in crs.axis_info[0].unit_name.lower():
        raise InputError(
            f"{path} has its coordinates in feet, and does not state whether its heights are too. Give "
            "--dsm-unit ft or --dsm-unit m."
        )
    if not unit and (stated or is_whole):
        held = f"in the unit {stated!r}" if stated else "as whole numbers, without a unit"
        raise InputError(f"{path} has its heights {held}. Give --dsm-unit, as one of {', '.join(UNITS)}.")
    return unit or "m"


def _read_inside(dataset: DatasetReader, shapes: Polygons) -> Iterator[tuple[int, NDArray, NDArray, int]]:
    """Yield each shape's number, the centres and the values of its pixels, and how far apart those are."""
    bounds = shapely.bounds(shapes)
    low = np.floor(bounds[:, :2]).clip(min=0).astype(int)
    high = np.ceil(bounds[:, 2:]).clip(max=dataset.shape[::-1]).astype(int)
    # A long, slanted shape fills little of its window, which is limited too.
    pixels = np.maximum(shapely.area(shapes), (high - low).prod(axis=1) / 100)
    # With an odd stride, GDAL takes the pixel that lies at the very centre of each cell.
    strides = np.ceil(np.sqrt(pixels / _MAX_PIXELS)).astype(int) | 1
    places = np.column_stack([low, (high - low) // strides[:, None], strides]).tolist()
    scale, offset, nodata = dataset.scales[0], dataset.offsets[0], dataset.nodata
    has_mask_band = MaskFlags.per_dataset in dataset.mask_flag_enums[0]
    # In this order, GDAL's cache holds the blocks that neighbouring shapes share.
    for number in np.lexsort([low[:, 0], low[:, 1] // _STRIP_PX]).tolist():
        left, top, columns, rows, stride = places[number]
        if min(columns, rows) < 1:
            yield number, np.empty((0, 2)), np.empty(0), stride
            continue
        part = {"window": Window(left, top, columns * stride, rows * stride), "out_shape": (rows, columns)}
        stored = dataset.read(1, **part)
        is_void = dataset.read_masks(1, **part) == 0 if has_mask_band else stored == nodata
        x = left + (np.arange(columns) + 0.5) * stride
        y = top + (np.arange(rows) + 0.5) * stride
        inside = shapely.contains_xy(shapes[number], x, y[:, None]).nonzero()
        shapely.destroy_prepared(shapes[number])  # Its index would stay in memory.
        values = np.where(is_void[inside], np.nan, stored[inside].astype(float) * scale + offset)
        yield number, np.array([x[inside[1]], y[inside[0]]]).T, values, stride
