"""Which part of a raster is mapped, and on what grid."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import Geometry

from pvlight.errors import InputError
from pvlight.geo.georeference import Georeference
from pvlight.geo.ground import mean_gsd, shape_at
from pvlight.geo.raster import Part, Shape, burn, check_size
from pvlight.geo.vectors import read_area

log = logging.getLogger(__name__)

# Outlines are found this far beyond the area of interest, and then cut exactly at its edge.
_AOI_MARGIN_PX = 8


@dataclass(frozen=True)
class Extent:
    """``part`` of the raster once that is resampled to ``whole``. ``grid`` and ``aoi`` are that part's."""

    whole: Shape
    part: Part
    grid: Georeference
    aoi: Geometry | None

    def wanted(self, valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """The ``valid`` pixels that need a probability."""
        return valid if self.aoi is None else valid & burn(self.aoi.buffer(_AOI_MARGIN_PX), self.grid.shape)


def plan_extent(georeference: Georeference, gsd: float | None, aoi: Path | None, context_px: int) -> Extent:
    """The raster at ``gsd``, if given, and no more of it than ``aoi`` with ``context_px`` around it."""
    whole = shape_at(gsd, georeference.shape, georeference.pixel_size)
    if whole != georeference.shape:
        log.info(
            "Resampling from %.3g m per pixel to the model's %.3g m.", mean_gsd(georeference.pixel_size), gsd
        )
    grid = georeference.resampled(whole)
    part, area = (slice(0, whole[0]), slice(0, whole[1])), None
    if aoi:
        area = read_area(aoi, grid)
        if not area.area:
            raise InputError(f"The polygons in {aoi} lie outside the image. Check both coordinate systems.")
        margin = context_px + _AOI_MARGIN_PX + 1
        left, top, right, bottom = (
            (np.array(area.bounds) + np.repeat([-margin, margin], 2)).astype(int).tolist()
        )
        part = slice(max(top, 0), min(bottom, whole[0])), slice(max(left, 0), min(right, whole[1]))
        area = shapely.transform(area, lambda xy: xy - (part[1].start, part[0].start))
    grid = grid.cropped(part)
    check_size(grid.shape, "The area to map")
    return Extent(whole, part, grid, area)
