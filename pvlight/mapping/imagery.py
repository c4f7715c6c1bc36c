"""Opening the imagery of a stored map again, and reading it on the map's grid.

A map holds no path. It records the names of its sheets and how they were read, and they are looked for by
those names. The close-ups that it keeps for its report then show whether it is the same imagery.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from geopandas import GeoSeries
from numpy.typing import NDArray
from PIL import Image

from pvlight.errors import InputError, UnreadableError, listed
from pvlight.files import name_of
from pvlight.geo.georeference import Georeference
from pvlight.geo.ground import mean_gsd, shape_at
from pvlight.geo.locations import Location
from pvlight.geo.mosaic import Mosaic, assemble, list_sheets, sheets_of
from pvlight.geo.pixels import NODATA_RGB, Colours, Pixels, check_colours, read_mosaic
from pvlight.geo.raster import check_size, describe
from pvlight.geo.services import find_service
from pvlight.geo.sheets import Faults
from pvlight.geo.vectors import united
from pvlight.geo.windows import Shape, Window, box_of, common, shape_of, window_at
from pvlight.inventory.backdrop import Backdrop, Patch, as_picture
from pvlight.inventory.map_files import FILE_NAMES
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.searched import SearchedGround
from pvlight.mapping.blocks import Images, image_paths

# The search for sheets goes this many folders deep, and gives up on a folder with more subfolders than this.
_DEPTH, _MAX_FOLDERS = 3, 2000
# This many of a map's pictures are compared with the imagery, each reduced to a square of this side.
_COMPARED, _COMPARED_PX = 5, 8
_MAX_COMPARED_PIXELS = 10_000_000
# Compressing or warping imagery moves these reduced pictures by a grey level or three, and another flight by
# tens of them.
_SAME_GREY_LEVELS = 8
# A mask may reach a little beyond the imagery that it was made from.
_MIN_COVERED = 0.9
# A service is read this far around the map's ground.
_SURROUNDINGS_M = 30

Record = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Imagery:
    """A ``mosaic`` of any resolution and coordinate system, which is read on a map's ``grid``."""

    mosaic: Mosaic
    colours: Colours
    grid: Georeference

    @property
    def full_scale(self) -> float:
        """The scale at which ``read`` has the imagery's own resolution."""
        return (self.grid.pixel_m2 / self.mosaic.georeference.pixel_m2) ** 0.5

    @property
    def synthetic(self) -> bool:
        return self.mosaic.first.synthetic

    def read(self, window: Window, scale: float = 1.0) -> Pixels:
        """Return a ``window`` of the grid, with ``scale`` pixels for each of the grid's.

        The window may reach beyond the imagery. At scale 1, a map's own imagery is as its network saw it.
        """
        height, width = (max(1, round(length * scale)) for length in shape_of(window))
        check_size((height, width), "The window of imagery")
        native = self.mosaic.georeference
        shape = native.shape
        if scale == 1 and self._shares_the_grids_corners:
            shape = self.grid.shape
        elif scale < self.full_scale:
            shape = shape_at(mean_gsd(self.grid.pixel_size) / scale, shape, native.pixel_size)

        # Over one window, any change of the coordinate system is affine.
        corners = self._corners(window, native.resampled(shape))
        left, top = (np.floor(corners.min(axis=0)) - 2).astype(int).tolist()
        right, bottom = (np.ceil(corners.max(axis=0)) + 2).astype(int).tolist()
        around = common((slice(top, bottom), slice(left, right)), window_at(0, 0, shape))
        if around is None:
            return np.tile(NODATA_RGB, (1, height, width)), np.zeros((height, width), bool)
        start, across, down, _ = corners - (around[1].start, around[0].start)
        steps = np.column_stack([(across - start) / width, (down - start) / height, start])
        return _warped(self._read_own_grid(around, shape), steps, (height, width))

    def covered_share(self, ground: SearchedGround) -> float:
        """Return the share of a map's ``ground`` that lies on the sheets."""
        sheets = SearchedGround(self.mosaic.georeference, united(self._sheet_boxes.geometries))
        return sheets.on(self.grid).area.intersection(ground.area).area / max(ground.area.area, 1)

    def shows(self, backdrop: Backdrop) -> bool:
        """Return whether the imagery looks like the pictures that a map kept of its own."""
        patches = (one for one in [*backdrop.close_ups, *backdrop.panels] if _is_small(one))
        differences = [self._difference(patch) for patch in islice(patches, _COMPARED)]
        return not differences or float(np.median(differences)) <= _SAME_GREY_LEVELS

    def _difference(self, patch: Patch) -> float:
        left, top, right, bottom = patch.bounds
        rgb, valid = self.read((slice(top, bottom), slice(left, right)))
        kept = np.asarray(patch.picture.convert("RGB").resize(valid.shape[::-1]))
        # A map's pictures are white where it did not look, as beyond its area of interest.
        valid &= kept.min(axis=2) < 250
        ours, theirs = (
            np.asarray(as_picture(one, valid).resize((_COMPARED_PX,) * 2, Image.Resampling.BOX), float)
            for one in (rgb, kept.transpose(2, 0, 1))
        )
        return float(np.abs(ours - theirs).mean() / max(valid.mean(), 0.01))

    @cached_property
    def _sheet_boxes(self) -> shapely.STRtree:
        return shapely.STRtree([box_of(sheet.place) for sheet in self.mosaic.sheets])

    @cached_property
    def _shares_the_grids_corners(self) -> bool:
        height, width = self.grid.shape
        corners = self._corners(window_at(0, 0, (height, width)), self.mosaic.georeference.resampled((1, 1)))
        return bool(
            np.allclose(corners * (width, height), [(0, 0), (width, 0), (0, height), (width, height)])
        )

    def _corners(self, window: Window, other: Georeference) -> NDArray[np.float64]:
        """Return the (x, y) on an ``other`` grid of a window's corners, row by row."""
        rows, columns = window
        points = [(x, y) for y in (rows.start, rows.stop) for x in (columns.start, columns.stop)]
        on_other = other.to_pixels(self.grid.project(shapely.points(points), other.crs), other.crs)
        return shapely.get_coordinates(on_other).round(4)

    def _read_own_grid(self, window: Window, shape: Shape) -> Pixels:
        """Read a ``window`` of the mosaic, which is resampled to ``shape``."""
        native = self.mosaic.georeference.shape
        # Resampling reads a few pixels beyond the window.
        near = shapely.transform(box_of(window).buffer(8), lambda xy: xy * np.divide(native, shape)[::-1])
        sheets = [self.mosaic.sheets[i] for i in np.sort(self._sheet_boxes.query(near))]
        faults: Faults = {}
        pixels = read_mosaic(sheets, native, shape, window, self.colours, faults)
        if faults:
            raise UnreadableError(next(iter(faults.values())))
        return pixels


def imagery_record(mosaic: Mosaic, colours: Colours) -> Record:
    """Return what a map keeps of the imagery that its network saw."""
    files = list(dict.fromkeys(sheet.path for sheet in mosaic.sheets))
    return {
        "sheets": [str(path) if mosaic.is_service else name_of(path) for path in files],
        "layer": str(files[0]) if mosaic.is_service else None,
        "bands": None if colours.bands is None else [int(band) for band in colours.bands],
        "value_range": None if colours.value_range is None else [float(end) for end in colours.value_range],
        "source_crs": mosaic.source_crs,
    }


def open_imagery(pv_map: PVMap, given: Images | None = None) -> Imagery:
    """Open the imagery that a map was made from, or raise an error that names ``--imagery``.

    A map of a mask, or of an earlier release, has no record of its imagery, and takes any of its place.

    Args:
        given: The imagery, as for `vectorize`. By default the sheets are looked for by their names: among
            the inputs of a map that was just made, beside the map, and in the working folder.
    """
    if pv_map.frame is None:
        raise InputError("The map was not made from imagery. Give a map that `pvlight vectorize` made.")
    record, ground = pv_map.summary.get("imagery") or {}, pv_map.frame.ground
    if given is not None:
        return _checked(_given_mosaic(image_paths(given), record, ground), record, ground, pv_map.backdrop)
    if not record:
        raise InputError("The map does not name its imagery. Give the orthophotos of its place as --imagery.")
    if record["layer"]:
        raise InputError(
            f"The map's imagery is a service's layer {record['layer']}. Give its URL as --imagery."
        )
    roots = [*(one.absolute().parent for one in pv_map.folders), Path.cwd()]
    problem = "is neither beside the map nor in the working folder"
    for sheets in _sets_of_files(record["sheets"], pv_map.inputs, roots):
        problem = "was not found: the files of that name here are other imagery"
        with suppress(InputError):
            return _checked(_placed(sheets, record, ground.grid), record, ground, pv_map.backdrop)
    raise InputError(f"The map's imagery, {listed(record['sheets'])}, {problem}. Give it with --imagery.")


def _checked(mosaic: Mosaic, record: Record, ground: SearchedGround, backdrop: Backdrop | None) -> Imagery:
    """Refuse a ``mosaic`` unless it covers the ``ground``, and looks like the imagery on record."""
    imagery = Imagery(mosaic, Colours(record.get("bands"), record.get("value_range")), ground.grid)
    check_colours(mosaic.sheets, imagery.colours)
    if (share := imagery.covered_share(ground)) < _MIN_COVERED:
        raise InputError(
            f"The imagery covers {share:.0%} of the map's ground. Give all of it with --imagery."
        )
    if record and backdrop and not imagery.shows(backdrop):
        raise InputError(
            f"This is other imagery than the map was made from, {listed(record['sheets'])}. Give that with "
            "--imagery."
        )
    return imagery


def _given_mosaic(images: Sequence[Location], record: Record, ground: SearchedGround) -> Mosaic:
    grid = ground.grid
    is_url = isinstance(images[0], str)
    if service := find_service(images, record.get("layer") if is_url else None):
        margin_px = _SURROUNDINGS_M / grid.pixel_m2**0.5
        around = shapely.buffer(shapely.simplify(shapely.get_parts(ground.area), margin_px / 2), margin_px)
        # Few services say how fine their imagery is, and it is often finer than a model's.
        return service.mosaic(GeoSeries(grid.project(around, grid.crs), crs=grid.crs), grid.pixel_m2**0.5 / 2)
    return _placed(list_sheets(images, map(Path, FILE_NAMES)), record, grid)


def _placed(sheets: Sequence[Location], record: Record, grid: Georeference) -> Mosaic:
    """Assemble the sheets. What they leave open about their position is taken from the map's ``grid``."""
    first = describe(sheets[0]) if len(sheets) == 1 else None
    if first is None or first.transform:
        return assemble(sheets, None, None, record.get("source_crs"))
    if abs(first.shape[0] * grid.shape[1] / (first.shape[1] * grid.shape[0]) - 1) > 0.02:
        raise InputError(f"{first.path} has no position, and not the map's shape. Give other --imagery.")
    return Mosaic(grid.resampled(first.shape), sheets_of(first, 0, 0), first, {})


def _sets_of_files(
    names: Sequence[str], inputs: Sequence[Path], roots: Sequence[Path]
) -> Iterator[list[Location]]:
    """Yield the files of these ``names`` among the ``inputs``, and then in each folder that has them all."""
    wanted = Counter(names)
    known = {file for file in inputs if file.name in wanted and file.is_file()}
    if Counter(file.name for file in known) == wanted:
        yield [*sorted(known)]
    for root in dict.fromkeys(roots):
        below: dict[Path, list[Path]] = defaultdict(list)
        for file in _files_near(root):
            if file.name in wanted:
                for parent in file.relative_to(root).parents:
                    below[parent].append(file)
        for parent, files in below.items():
            own = [file for file in files if file.parent == root / parent]
            for found in dict.fromkeys([tuple(own), tuple(files)]):
                if Counter(file.name for file in found) == wanted:
                    yield [*sorted(found)]


def _files_near(root: Path) -> Iterator[Path]:
    """Yield the files in ``root`` and a little below it, the nearest first."""
    folders = [root]
    for _ in range(_DEPTH + 1):
        deeper = []
        for folder in folders[:_MAX_FOLDERS]:
            _, subfolders, files = next(os.walk(folder), (folder, [], []))
            yield from (folder / name for name in sorted(files))
            deeper += [folder / name for name in sorted(subfolders) if not name.startswith(".")]
        folders = deeper


def _is_small(patch: Patch) -> bool:
    left, top, right, bottom = patch.bounds
    return (right - left) * (bottom - top) <= _MAX_COMPARED_PIXELS


def _warped(pixels: Pixels, steps: NDArray[np.float64], shape: Shape) -> Pixels:
    """Resample ``pixels`` to ``shape``. The 2 × 3 matrix ``steps`` maps the result's (x, y, 1) to theirs."""
    rgb, valid = pixels

    def warp(band: NDArray, resampling: Image.Resampling) -> NDArray:
        picture = Image.fromarray(band)
        return np.array(picture.transform(shape[::-1], Image.Transform.AFFINE, [*steps.flat], resampling))

    valid = warp(valid.view(np.uint8), Image.Resampling.NEAREST) > 0
    rgb = np.stack([warp(band, Image.Resampling.BILINEAR) for band in rgb])
    return np.where(valid, rgb, NODATA_RGB), valid
