"""Outlines for an array that the model missed, from the colours around a click.

The picture is turned so that the edges near the click run along its axes. A region then grows from the click
over the pixels of like colour and texture, once for each of a ladder of tolerances. The one that is most like
an array is squared off, its sides are moved onto the edges, and it is proposed. The other regions are offered
as the smaller and the larger outlines.

The constants were tuned on the South Tyrol val scenes. `benchmarks/checking.py` measures the proposals.
"""

import math
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy import ndimage
from shapely import Polygon, affinity

from pvlight.geo.raster import staircases
from pvlight.outlines.straightening import straighten

GSD = 0.15
"""Any imagery is resampled to this, so that the sizes in pixels below are sizes on the ground."""
REACH_M = 28
"""A proposal looks at the imagery this far from the click: to the corners of the turned square."""

_REACH_PX = 130  # A region reaches about 20 m from the click, and so spans a plot.
_AXES_REACH_PX = 25
_TOLERANCES = np.geomspace(2, 60, 18)
_CLEAR_CONTRAST = 25  # What stands out by more is no likelier an array, and often a whole roof.
_BRIGHTNESS_WEIGHT, _TEXTURE_WEIGHT = 0.7, 3.0
_BLUR_PX, _SEED_PX = 1.5, 4
_GAP_PX, _BRIDGE_PX = 3, 7  # Frames between modules are closed, and narrow bridges to other things are cut.
_RECTANGULAR = 0.85  # A region that has this IoU with its box becomes that box.
_OFFSETS_PX = np.arange(-1.5, 1.6, 0.25)
_STEP = 1.25  # The next outline that is offered has about this many times the area.
_USUAL_M2 = 20  # A region that is far smaller is often a single module of a larger array.
_MODULE_M = 1.0, 1.7

Field = NDArray[np.float32]
Region = NDArray[np.bool_]


class Proposals(NamedTuple):
    """Outlines from the smallest to the largest, and the position of the likeliest."""

    outlines: list[Polygon]
    best: int


def propose(rgb: NDArray[np.uint8], pixel_size: tuple[float, float], x: float, y: float) -> Proposals:
    """Propose outlines for the array at a point. Positions are in metres from the picture's top left corner.

    Args:
        rgb: The picture (3, H, W).
        pixel_size: The height and the width of its pixels, in metres.
    """
    angle = _axis_angle(_turned(rgb, pixel_size, x, y, 0, _AXES_REACH_PX))
    features = _features(_turned(rgb, pixel_size, x, y, angle, _REACH_PX))
    seed = slice(_REACH_PX - _SEED_PX, _REACH_PX + _SEED_PX + 1)
    distances = np.linalg.norm(features - np.median(features[:, seed, seed], (1, 2), keepdims=True), axis=0)
    edges = np.linalg.norm(np.gradient(features, axis=(1, 2)), axis=(0, 1))

    if regions := _growing_regions(distances):
        likeness = [_likeness(region, tolerance, edges) for tolerance, region in regions.items()]
        outlines = [_squared_off(region) for region in regions.values()]
        outlines, best = _in_steps(outlines, _on_edges(outlines[np.argmax(likeness)], edges))
    else:  # Nothing stands out, so one module is offered, whose sides can be dragged.
        half = np.divide(_MODULE_M, 2 * GSD)
        outlines, best = [shapely.box(*(_REACH_PX - half), *(_REACH_PX + half))], 0

    cos, sin, middle = GSD * np.cos(angle), GSD * np.sin(angle), _REACH_PX + 0.5
    centred = (affinity.translate(one, -middle, -middle) for one in outlines)
    return Proposals([affinity.affine_transform(one, [cos, -sin, sin, cos, x, y]) for one in centred], best)


def _turned(
    rgb: NDArray[np.uint8], pixel_size: tuple[float, float], x: float, y: float, angle: float, reach_px: int
) -> Field:
    """Return the square of the picture around a point, with its rows along ``angle``."""
    down, across = np.mgrid[-reach_px : reach_px + 1, -reach_px : reach_px + 1] * GSD
    rows = (y + across * np.sin(angle) + down * np.cos(angle)) / pixel_size[0] - 0.5
    columns = (x + across * np.cos(angle) - down * np.sin(angle)) / pixel_size[1] - 0.5
    bands = [ndimage.map_coordinates(band, [rows, columns], np.float32, order=1) for band in rgb]
    return np.stack(bands)


def _axis_angle(rgb: Field) -> float:
    """Return the direction that most edges follow or cross at a right angle."""
    down, across = (ndimage.gaussian_filter(rgb, 1, order, axes=(1, 2)) for order in ((1, 0), (0, 1)))
    gradients = across + 1j * down
    # Four times the angle is the same for all four sides of a rectangle.
    return float(np.angle(np.sum(np.abs(gradients) * np.exp(4j * np.angle(gradients)))) / 4)


def _features(rgb: Field) -> Field:
    """Return brightness, two colour differences and texture, blurred so that a module's frame is lost."""
    red, green, blue = rgb
    brightness = rgb.mean(axis=0)
    texture = np.abs(brightness - ndimage.median_filter(brightness, 3))
    layers = [
        _BRIGHTNESS_WEIGHT * brightness,
        red - green,
        blue - (red + green) / 2,
        _TEXTURE_WEIGHT * texture,
    ]
    return ndimage.gaussian_filter(np.stack(layers), _BLUR_PX, axes=(1, 2))


def _growing_regions(distances: Field) -> dict[float, Region]:
    """Return the region around the middle for each tolerance at which it could be an array."""
    # An opening and a closing of the distances close and open the regions of all tolerances at once.
    distances = ndimage.grey_closing(ndimage.grey_opening(distances, _GAP_PX), _BRIDGE_PX)
    regions = {}
    for tolerance in _TOLERANCES.tolist():
        labels, _ = ndimage.label(distances < tolerance)
        if own := labels[_REACH_PX, _REACH_PX]:
            region = labels == own
            if region.mean() > 0.5:
                break
            if region.sum() * GSD**2 >= math.prod(_MODULE_M):
                regions[tolerance] = region
    return regions


def _likeness(region: Region, tolerance: float, edges: Field) -> float:
    """Return how much a region looks like an array: it stands out sharply, fills its box and is compact."""
    box = ndimage.find_objects(region.view(np.uint8))[0]
    border = region & ~ndimage.minimum_filter(region, 3, mode="constant")
    sharpness = np.exp(np.log(edges[border] + 0.1).mean())
    compactness = region.sum() ** 0.6 / border.sum() ** 1.5
    size = min(region.sum() * GSD**2 / _USUAL_M2, 1) ** 0.2
    return float(sharpness * min(tolerance, _CLEAR_CONTRAST) * region[box].mean() ** 0.5 * compactness * size)


def _squared_off(region: Region) -> Polygon:
    """Return the region's outline with straight sides, or a rectangle if that fits nearly as well."""
    trace = Polygon(staircases(region)[0].exterior)
    # The box leaves out the rows and columns that the region barely enters.
    columns, rows = (np.flatnonzero(sums > sums.max() / 2) for sums in (region.sum(0), region.sum(1)))
    box = shapely.box(columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)
    straight = straighten(trace, unit=4) or trace.simplify(3)
    has_more_corners = len(straight.exterior.coords) > len(box.exterior.coords)
    return box if has_more_corners and (box & trace).area > _RECTANGULAR * (box | trace).area else straight


def _on_edges(outline: Polygon, edges: Field) -> Polygon:
    """Move all sides in or out to where the picture changes most. A tolerance ends anywhere in the blur."""

    def sharpness(polygon: Polygon) -> float:
        x, y = shapely.get_coordinates(polygon.segmentize(1)).T
        return float(ndimage.map_coordinates(edges, [y - 0.5, x - 0.5], order=1).mean())

    moved = (outline.buffer(offset, join_style="mitre") for offset in _OFFSETS_PX)
    return max((one for one in moved if isinstance(one, Polygon) and one.area), key=sharpness)


def _in_steps(outlines: list[Polygon], best: Polygon) -> Proposals:
    """Return the ``best`` outline among those that differ visibly from it, and from each other."""
    by_step = {round(math.log(one.area / best.area, _STEP)): one for one in (*outlines, best)}
    steps = sorted(by_step)
    return Proposals([by_step[step] for step in steps], steps.index(0))
