"""Which part of a mosaic is mapped, and on what grid."""

import logging
import os
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from shapely import Geometry

from pvlight.errors import InputError
from pvlight.files import PathLike
from pvlight.geo.clipping import clipped, united
from pvlight.geo.georeference import Georeference
from pvlight.geo.ground import mean_gsd, shape_at
from pvlight.geo.locations import Location, location_of
from pvlight.geo.mosaic import Mosaic
from pvlight.geo.vectors import Vectors, read_area, source_name
from pvlight.geo.windows import Window, box_of, window_at

log = logging.getLogger(__name__)

AOI_MARGIN_PX = 8
"""Outlines are found this far beyond the area of interest, and then cut exactly at its edge."""
_SHOWN_MARGIN_PX = 32

Images = PathLike | Iterable[PathLike]


@dataclass(frozen=True)
class Extent:
    """A mosaic on the grid that it is mapped on. All shapes are in the pixels of that grid.

    Attributes:
        grid: The whole mosaic's grid, after resampling.
        window: The part of the grid that the results show.
        sheet_boxes: Where each of the mosaic's sheets lies.
    """

    mosaic: Mosaic
    grid: Georeference
    window: Window
    aoi: Geometry | None
    aoi_name: str | None
    sheet_boxes: np.ndarray

    @cached_property
    def footprint(self) -> Geometry:
        """The area that is mapped: the sheets, as far as they lie in the area of interest."""
        return self._mapped_part(self.sheet_boxes)

    def footprint_without(self, names: Container[str]) -> Geometry:
        kept = [sheet.name not in names for sheet in self.mosaic.sheets]
        return self.footprint if all(kept) else self._mapped_part(self.sheet_boxes[kept])

    def _mapped_part(self, boxes: np.ndarray) -> Geometry:
        sheets = united(boxes).simplify(0, preserve_topology=False)
        return sheets if self.aoi is None else united(clipped(shapely.get_parts(self.aoi), sheets))


def image_paths(image: Images) -> list[Location]:
    given = (
        [image] if isinstance(image, str | os.PathLike) or not isinstance(image, Iterable) else list(image)
    )
    if not given or not all(isinstance(one, str | os.PathLike) for one in given):
        raise InputError(
            "The image must be the path of a raster or a folder, or a list of paths. "
            "For pixels in memory, use Model.probabilities."
        )
    return [location_of(one) for one in given]


def plan_extent(mosaic: Mosaic, gsd: float | None, aoi: Vectors | None) -> Extent:
    """Resample the mosaic's grid to ``gsd``, and limit it to ``aoi``, where they are given."""
    native = mosaic.georeference
    shape = shape_at(gsd, native.shape, native.pixel_size)
    if shape != native.shape:
        own = mean_gsd(native.pixel_size)
        if own == gsd:
            log.info("Resampling to pixels that are square on the ground, of %.3g m.", gsd)
        else:
            log.info("Resampling from %.3g m per pixel to the model's %.3g m.", own, gsd)
    grid, scale = native.resampled(shape), np.divide(shape, native.shape)[::-1]
    boxes = shapely.transform(
        np.array([box_of(sheet.place) for sheet in mosaic.sheets]), lambda xy: xy * scale
    )
    window, area = window_at(0, 0, shape), None
    if aoi is not None:
        area = read_area(aoi, grid)
        margins = np.repeat([-_SHOWN_MARGIN_PX, _SHOWN_MARGIN_PX], 2)
        left, top, right, bottom = (area.bounds + margins).astype(int).clip(0, shape[::-1] * 2).tolist()
        window = slice(top, bottom), slice(left, right)
    extent = Extent(mosaic, grid, window, area, None if aoi is None else Path(source_name(aoi)).name, boxes)
    if not extent.footprint.area:
        raise InputError(
            f"The polygons in {extent.aoi_name} lie outside the image, in gaps between its sheets."
        )
    return extent
