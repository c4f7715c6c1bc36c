"""Which part of a mosaic is mapped, and on what grid."""

import logging
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from shapely import Geometry

from pvlight.errors import InputError
from pvlight.geo.georeference import Georeference
from pvlight.geo.ground import mean_gsd, shape_at
from pvlight.geo.mosaic import Mosaic
from pvlight.geo.windows import Window, box_of, window_at
from pvlight.geo.vectors import read_area

log = logging.getLogger(__name__)

AOI_MARGIN_PX = 8
"""Outlines are found this far beyond the area of interest, and then cut exactly at its edge."""
_SHOWN_MARGIN_PX = 32


@dataclass(frozen=True)
class Extent:
    """``grid`` is the whole mosaic's, resampled, and the shapes are in its pixels.

    Attributes:
        window: the part of it that the results show.
        sheet_boxes: where each of the mosaic's sheets lies.
    """

    mosaic: Mosaic
    grid: Georeference
    window: Window
    aoi: Geometry | None
    sheet_boxes: np.ndarray

    @cached_property
    def footprint(self) -> Geometry:
        """What is mapped: the sheets, as far as they lie in the area of interest."""
        return self.footprint_without(())

    def footprint_without(self, names: Container[str]) -> Geometry:
        sheets = shapely.union_all(
            self.sheet_boxes[[sheet.name not in names for sheet in self.mosaic.sheets]]
        )
        footprint = sheets if self.aoi is None else sheets.intersection(self.aoi).buffer(0)
        shapely.prepare(footprint)
        return footprint

    @cached_property
    def pixel_km2(self) -> float:
        return abs(float(np.linalg.det(self.grid.upright_step()))) / 1e6


def plan_extent(mosaic: Mosaic, gsd: float | None, aoi: Path | None) -> Extent:
    """The mosaic at ``gsd``, if given, and no more of it than ``aoi``."""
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
    if aoi:
        area = read_area(aoi, grid)
        margins = np.repeat([-_SHOWN_MARGIN_PX, _SHOWN_MARGIN_PX], 2)
        left, top, right, bottom = (area.bounds + margins).astype(int).clip(0, shape[::-1] * 2).tolist()
        window = slice(top, bottom), slice(left, right)
    extent = Extent(mosaic, grid, window, area, boxes)
    if not extent.footprint.area:
        raise InputError(f"The polygons in {aoi} lie outside the image, in gaps between its sheets.")
    return extent
