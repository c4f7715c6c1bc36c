"""What the checking page asks for: the plots' pictures, proposed outlines, and at the end the estimate.

Positions are in metres, as in `corrections`.
"""

import io
import logging
import math
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from PIL import Image
from shapely import affinity

from pvlight.geo.windows import Window, shape_of
from pvlight.inventory.pvmap import PVMap, read_map
from pvlight.mapping.imagery import Imagery
from pvlight.review.corrections import Corrections
from pvlight.review.estimate import estimate
from pvlight.review.proposal import GSD, REACH_M, Proposals, propose

log = logging.getLogger(__name__)

ESTIMATE = "estimate"
_SURROUNDINGS_M = 30
# Only a square on imagery finer than 4 cm is reduced by this, and a plot on imagery finer than 2 cm.
_MAX_PICTURE_PX = 4096
_NO_IMAGERY_GREY = 40

Bounds = Sequence[float]


class Session:
    """The check of a map, whose review is at ``path``.

    Attributes:
        corrections: The review.
        result: The latest estimate, as it was written to ``result_folder``.
    """

    def __init__(self, pv_map: PVMap, path: Path, imagery: Imagery) -> None:
        self._map, self._imagery = pv_map, imagery
        self._pixel_size = imagery.grid.pixel_size
        self.corrections = Corrections(path, imagery.grid)
        self.result_folder = path.with_name(ESTIMATE)
        self.result: PVMap | None = None
        self._estimated: list[bytes] | None = None
        self._estimating = threading.Lock()

    def picture_bounds(self, plot: Bounds) -> Bounds:
        """Return the bounds of the picture of a plot and its surroundings."""
        return self._bounds(self._window(plot, _SURROUNDINGS_M))

    def picture(self, plot: Bounds) -> bytes:
        """Return that picture as a JPEG, at the imagery's own resolution."""
        window = self._window(plot, _SURROUNDINGS_M)
        scale = min(self._imagery.full_scale, _MAX_PICTURE_PX / max(shape_of(window)))
        rgb, valid = self._imagery.read(window, scale)
        picture = Image.fromarray(np.where(valid, rgb, np.uint8(_NO_IMAGERY_GREY)).transpose(1, 2, 0))
        file = io.BytesIO()
        picture.save(file, "JPEG", quality=95, subsampling=0)
        return file.getvalue()

    def proposals(self, x: float, y: float) -> Proposals:
        """Propose outlines for the array at a point."""
        window = self._window((x, y, x, y), REACH_M)
        rgb, _ = self._imagery.read(window, min(self._imagery.full_scale, max(self._pixel_size) / GSD))
        left, top, right, bottom = self._bounds(window)
        pixel_size = (bottom - top) / rgb.shape[1], (right - left) / rgb.shape[2]
        outlines, best = propose(rgb, pixel_size, x - left, y - top)
        return Proposals([affinity.translate(outline, left, top) for outline in outlines], best)

    def finish(self) -> PVMap | None:
        """Write the estimate of the review as it is now, and return it. Return None while plots are left."""
        with self._estimating:
            review = self.corrections.review()
            if not review.plots["checked"].all():
                return None
            content = shapely.to_wkb([*review.plots.geometry, *review.arrays.geometry]).tolist()
            if content != self._estimated or not self.result_folder.exists():
                estimate(self._map, review).write(self.result_folder)
                log.info("The estimate is in %s.", self.result_folder)
                self.result, self._estimated = read_map(self.result_folder), content
            return self.result

    def _window(self, bounds: Bounds, margin_m: float) -> Window:
        left, top, right, bottom = bounds
        height, width = self._pixel_size
        rows = slice(math.floor((top - margin_m) / height), math.ceil((bottom + margin_m) / height))
        columns = slice(math.floor((left - margin_m) / width), math.ceil((right + margin_m) / width))
        return rows, columns

    def _bounds(self, window: Window) -> Bounds:
        (rows, columns), (height, width) = window, self._pixel_size
        return columns.start * width, rows.start * height, columns.stop * width, rows.stop * height
