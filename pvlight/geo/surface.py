"""Reading the heights of a digital surface model (DSM), only around the shapes that need them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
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

from pvlight.errors import InputError, UnreadableError, check_choice, warn, warn_each
from pvlight.files import name_of
from pvlight.geo.georeference import CRS, Georeference, parse_crs
from pvlight.geo.locations import Location, location_of
from pvlight.geo.mosaic import list_sheets
from pvlight.geo.raster import Raster, describe, open_raster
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
_TEXT_SUFFIXES = {".asc", ".xyz", ".gz"}
# Values outside the Earth's heights, such as −9999, are nodata even if the file does not say so.
_LOWEST_M, _HIGHEST_M = -500, 9000
# A larger shape is sampled at every third, fifth, … pixel, so that memory does not grow with it.
_MAX_PIXELS = 10_000
_STRIP_PX = 256
# Where sheets overlap, a height this far below the other's is not the surface.
_LOWER_M = 1.5
# Two sheets are compared within this distance of these places along their seam. No wall or cliff makes a
# step this high at all of them.
_SEAM_M, _SEAM_PLACES, _MAX_STEP_M = 8, (0.1, 0.3, 0.5, 0.7, 0.9), 25
# A run of equal pixels up to this long is one cell of a coarser model that was enlarged.
_MAX_CELL_M = 2.5
# Enlarging by a quarter makes a quarter of such runs longer than one pixel. Chance makes far fewer.
_MIN_REPEATED = 0.15


class Heights(NamedTuple):
    """The pixels in a shape.

    Attributes:
        points: (N, 3) metres east and true north of the shape's centre, and up. The height is NaN at nodata,
            and at pixels that only repeat a coarser model's cell.
        spacing_m: The distance between two neighbouring heights.
    """

    points: NDArray[np.float64]
    spacing_m: float


@dataclass(frozen=True)
class _Sheet:
    path: Location
    grid: Georeference
    metres_per_value: float
    is_crs_assumed: bool
    is_unit_assumed: bool

    @property
    def extent(self) -> Polygons:
        """The sheet's one rectangle, in its own coordinate system."""
        return self.grid.project(np.array([shapely.box(0, 0, *self.grid.shape[::-1])]), self.grid.crs)


@dataclass(frozen=True)
class SurfaceModel:
    """A surface model's sheets, which may differ in their grids. Shapes are in the pixels of ``grid``."""

    sheets: list[_Sheet]
    grid: Georeference

    @classmethod
    def open(
        cls, locations: Sequence[Location], unit: str | None, grid: Georeference, crs: str | None = None
    ) -> Self:
        """Read the headers, and refuse a model that does not reach ``grid``.

        Args:
            unit, crs: The unit of the heights and the coordinate system, if the user states them.
        """
        if unit is not None:
            check_choice("--dsm-unit", unit, UNITS)
        if not grid.placed:
            raise InputError("The image has no position, so --dsm cannot be laid over it. Give --origin X,Y.")
        given_crs = parse_crs(crs, "--dsm-crs") if crs else None
        # Without this option, GDAL hides the vertical system of an older GeoTIFF.
        with rasterio.Env(GTIFF_REPORT_COMPD_CS=True):
            sheets = [_sheet_of(raster, unit, given_crs, grid.crs) for raster in _height_rasters(locations)]
        model = cls(sheets, grid)
        whole = shapely.box(0, 0, *grid.shape[::-1]).segmentize(max(grid.shape) / 16)
        reaching = [sheet for sheet, _, _ in model._overlaps(np.array([whole]))]
        if not reaching:
            first = sheets[0]
            raise InputError(
                f"The surface model {name_of(first.path)} lies outside the map if its corner "
                f"({first.grid.transform.c:.10g}, {first.grid.transform.f:.10g}) is in "
                f"{first.grid.crs.name}. Name its coordinate system with --dsm-crs, such as EPSG:25832, or "
                "EPSG:4647 for eastings that start with the zone's number 32."
            )
        if unnamed := [name_of(sheet.path) for sheet in reaching if sheet.is_crs_assumed]:
            warn(
                f"{unnamed[0]} names no coordinate system, and is taken as {grid.crs.name}. --dsm-crs names "
                "another."
            )
        for own in dict.fromkeys(sheet.grid.crs for sheet in reaching):
            warn_each(grid.datum_cautions(own, "The surface model's heights", "warp it to the map's system"))
        model = cls(reaching, grid)
        model._check_seams()
        return model

    @property
    def is_unit_assumed(self) -> bool:
        """Whether some heights are taken as metres only because nothing states their unit."""
        return any(sheet.is_unit_assumed for sheet in self.sheets)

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
                for i, xy, values, spacing_px in _read_inside(dataset, pixels, _MAX_CELL_M / pixel_m):
                    up = values * sheet.metres_per_value
                    up[~((up > _LOWEST_M) & (up < _HIGHEST_M))] = np.nan
                    points = np.column_stack([(xy - middles[i]) @ steps[i].T, up])
                    number = int(numbers[i])
                    parts[number].append(Heights(points, spacing_px * pixel_m[i]))
                    sheets_left[number] -= 1
                    if not sheets_left[number]:
                        yield number, reduce(_joined, parts.pop(number))

    def _check_seams(self) -> None:
        """Refuse sheets whose ground is at different heights where they meet, as that of two units is."""
        reach_px = _SEAM_M / self.grid.pixel_m2**0.5
        extents = np.array([self.grid.to_pixels(one.extent, one.grid.crs)[0] for one in self.sheets])
        grown = shapely.buffer(extents, reach_px / 4, join_style="mitre")
        pairs = shapely.STRtree(grown).query(grown, "intersects").T
        pairs = pairs[pairs[:, 0] < pairs[:, 1]]
        seams = shapely.oriented_envelope(shapely.intersection(*grown[pairs.T]))
        pairs, seams = pairs[shapely.area(seams) > 0], seams[shapely.area(seams) > 0]
        diagonals = shapely.linestrings(shapely.get_coordinates(seams).reshape(-1, 5, 2)[:, [0, 2]])
        points = shapely.line_interpolate_point(diagonals[:, None], _SEAM_PLACES, normalized=True)
        places = shapely.buffer(points, reach_px)

        levels = np.full((2, *places.shape), np.nan)
        for number in np.unique(pairs):
            rows, sides = np.nonzero(pairs == number)
            alone = replace(self, sheets=[self.sheets[number]])
            with suppress(UnreadableError):  # It is refused once an array needs it.
                for place, heights in alone.heights(places[rows].ravel()):
                    row, column = divmod(place, len(_SEAM_PLACES))
                    up = heights.points[:, 2]
                    if len(up := up[up > 0]):  # The others may be voids.
                        levels[sides[row], rows[row], column] = up.min()
        for pair, steps in zip(pairs, np.abs(levels[0] - levels[1]), strict=True):
            steps = steps[~np.isnan(steps)]
            if len(steps) > len(_SEAM_PLACES) / 2 and steps.min() > _MAX_STEP_M:
                one, other = (name_of(self.sheets[number].path) for number in pair)
                raise InputError(
                    f"The heights of {one} and {other} differ by {np.median(steps):,.0f} m where they meet. "
                    "One has another unit, or is no surface model. Convert it, or leave it out of --dsm."
                )

    def _overlaps(self, shapes: Polygons) -> Iterator[tuple[_Sheet, NDArray[np.intp], Polygons]]:
        """Yield each sheet that reaches some shapes, their numbers, and those shapes in its system."""
        trees: dict[CRS, shapely.STRtree] = {}
        for sheet in self.sheets:
            crs = sheet.grid.crs
            if crs not in trees:
                projected = self.grid.project(shapes, crs)
                projected[~np.isfinite(shapely.bounds(projected)).all(axis=1)] = None
                trees[crs] = shapely.STRtree(projected)
            numbers = trees[crs].query(sheet.extent[0], "intersects")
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


def _height_rasters(locations: Sequence[Location]) -> list[Raster]:
    """Return the headers of the sheets. A folder may also hold pictures and a map's results."""
    rasters = [_header(path) for path in list_sheets(locations, [], _TEXT_SUFFIXES)]
    heights = []
    for raster in rasters:
        if not _is_picture(raster):
            heights.append(raster)
        elif raster.path in locations or (raster is rasters[-1] and not heights):
            raise InputError(
                f"{name_of(raster.path)} is a picture, not a surface model. Give --dsm a raster with one "
                "band of heights."
            )
    return heights


def _header(path: Location) -> Raster:
    try:
        return describe(path)
    except UnreadableError as error:
        if not str(path).lower().endswith((".xyz", ".xyz.gz")):
            raise
        raise InputError(
            f"{name_of(path)} cannot be read as a grid ({error.__cause__}). XYZ text must list the points of "
            "one regular grid row by row. Sort it, with `sort -k2,2nr -k1,1n` for example, or grid the "
            "points with gdal_grid."
        ) from error


def _is_picture(raster: Raster) -> bool:
    with open_raster(raster.path) as dataset:
        has_colours = dataset.count > 2 or (raster.dtype == "uint8" and dataset.scales[0] == 1)
    return has_colours or raster.threshold is not None


def _sheet_of(raster: Raster, unit: str | None, given_crs: CRS | None, assumed_crs: CRS) -> _Sheet:
    name = name_of(raster.path)
    if raster.transform is None:
        raise InputError(f"The surface model {name} has no position. Give one with a georeference.")
    if given_crs and raster.crs and not given_crs.equals(CRS(raster.crs).to_2d(), ignore_axis_order=True):
        warn("--dsm-crs replaces the coordinate system that the surface model names.")
    crs = given_crs or (parse_crs(raster.crs, f"What {name} names") if raster.crs else assumed_crs)
    with open_raster(raster.path) as dataset:
        is_whole = "int" in raster.dtype and dataset.scales[0] == 1
    unit = _height_unit(name, unit, _stated_unit(raster), is_whole, crs)
    grid = Georeference(raster.transform, crs, raster.shape)
    return _Sheet(raster.path, grid, UNITS[unit or "m"], not (raster.crs or given_crs), not unit)


def _stated_unit(raster: Raster, inside: tuple[Location, ...] = ()) -> str:
    """Return the unit that a raster states, or else that of the sheets behind it, which a VRT drops.

    Args:
        inside: The VRTs that lead to this raster.
    """
    with open_raster(raster.path) as dataset:
        band_unit = dataset.units[0]
        # A VRT that scales its sheets' values no longer has their unit.
        has_sheets = dataset.driver == "VRT" and not any("ScaleRatio" in one for one in raster.sources)
        behind = [location_of(name) for name in dataset.files[1:]] if has_sheets else []
    axes = CRS(raster.crs).axis_info if raster.crs else []
    stated = (band_unit or "".join(one.unit_name for one in axes if one.direction == "up")).strip().lower()
    if stated:
        return next((unit for spelling, unit in _SPELLINGS.items() if spelling in stated), stated)
    units = set()
    for path in behind:
        if path not in inside and not str(path).endswith((".ovr", ".msk")):
            with suppress(UnreadableError):  # It is refused once an array needs it.
                units.add(_stated_unit(describe(path), (*inside, path)))
    if len({unit or "m" for unit in units}) > 1:
        raise InputError(
            f"The sheets behind {name_of(raster.path)} have their heights in different units. Give --dsm the "
            "sheets themselves."
        )
    return min(units, default="")


def _height_unit(name: str, unit: str | None, stated: str, is_whole: bool, crs: CRS) -> str | None:
    """Return the user's ``unit``, or else the one that the file has ``stated``. None may stand for metres."""
    own = stated if stated in UNITS else None
    if unit and own and unit != own:
        warn(f"--dsm-unit {unit} replaces the unit {own} that the surface model states.")
    unit = unit or own
    if unit == "m" and is_whole:
        raise InputError(f"{name} has its heights in whole metres, too coarse for tilts. Give finer ones.")
    if not unit and "foot" in crs.axis_info[0].unit_name.lower():
        raise InputError(
            f"{name} has its coordinates in feet, and does not state whether its heights are too. Give "
            "--dsm-unit ft or --dsm-unit m."
        )
    if not unit and (stated or is_whole):
        held = f"in the unit {stated!r}" if stated else "as whole numbers, without a unit"
        raise InputError(f"{name} has its heights {held}. Give --dsm-unit, as one of {', '.join(UNITS)}.")
    return unit


def _read_inside(
    dataset: DatasetReader, shapes: Polygons, max_cells_px: NDArray[np.float64]
) -> Iterator[tuple[int, NDArray, NDArray, float]]:
    """Yield each shape's number, the positions and values of its pixels, and how far apart the values are."""
    bounds = shapely.bounds(shapes)
    # With this margin, the window holds the whole of each enlarged cell that the shape cuts.
    margins = max_cells_px[:, None]
    low = np.floor(bounds[:, :2] - margins).clip(min=0).astype(int)
    high = np.ceil(bounds[:, 2:] + margins).clip(max=dataset.shape[::-1]).astype(int)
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
        longest = max_cells_px[number] / stride
        x, is_middle_column = _cell_centres(stored, longest)
        y, is_middle_row = _cell_centres(stored.T, longest)
        x, y = left + x * stride, top + y.T * stride
        inside = shapely.contains_xy(shapes[number], x, y)
        shapely.destroy_prepared(shapes[number])  # Its index would stay in memory.
        is_own = (is_middle_column & is_middle_row.T)[inside]
        values = np.where(is_own & ~is_void[inside], stored[inside].astype(float) * scale + offset, np.nan)
        pixels_per_value = len(is_own) / is_own.sum() if is_own.any() else 1
        yield number, np.column_stack([x[inside], y[inside]]), values, stride * pixels_per_value**0.5


def _cell_centres(values: NDArray, longest: float) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return where in its row each pixel's value was measured, and whether the pixel itself lies there.

    Enlarging by nearest neighbour turns a slope into steps, of which only the middles lie on the roof. A run
    of equal values that is over ``longest`` pixels long is level, and stays as it is.
    """
    starts_run = np.ones(values.shape, bool)
    starts_run[:, 1:] = values[:, 1:] != values[:, :-1]
    starts = np.flatnonzero(starts_run)
    lengths = np.diff(starts, append=values.size)
    columns = np.arange(values.shape[1])
    cells = lengths[lengths <= longest]
    if (cells > 1).sum() <= _MIN_REPEATED * len(cells):
        return np.broadcast_to(columns + 0.5, values.shape), np.ones(values.shape, bool)
    middles = np.repeat(starts % values.shape[1] + lengths / 2, lengths).reshape(values.shape)
    is_cell = np.repeat(lengths <= longest, lengths).reshape(values.shape)
    centres = np.where(is_cell, middles, columns + 0.5)
    return centres, centres.astype(int) == columns
