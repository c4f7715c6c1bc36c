"""The arrays' outlines over the orthophoto."""

import math

import numpy as np
import shapely
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.transforms import Affine2D
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from numpy.typing import NDArray

_MAP_INCHES = 10
_OUTLINE_COLOUR = "#FFE600"
MAX_SIDE = 2400
"""Pixels of imagery along the longer side that are worth passing in."""


def overlay(
    picture: NDArray[np.uint8],
    shape: tuple[int, int],
    outlines: NDArray[np.object_],
    step: NDArray[np.float64],
    caption: str,
) -> Figure:
    """A map with north up and a scale bar.

    Args:
        picture: RGBA (H, W, 4), at any resolution.
        shape: the rows and columns of the grid that the picture covers and ``outlines`` are on.
        step: the 2 × 2 matrix from a step on that grid to metres east and north.
    """
    height, width = shape
    corners = np.array([[0, 0], [width, 0], [width, height], [0, height]]) @ step.T
    low, high = corners.min(axis=0), corners.max(axis=0)
    inches_per_metre = _MAP_INCHES / (high - low).max()
    inches = np.maximum((high - low) * inches_per_metre, (6, 1))
    dpi = int(np.clip(max(picture.shape) / _MAP_INCHES, 100, MAX_SIDE / _MAP_INCHES))
    figure = Figure(figsize=(inches[0], inches[1] + 0.6), dpi=dpi)
    axes = figure.add_axes((0, 0, 1, inches[1] / (inches[1] + 0.6)))
    to_metres = Affine2D(np.pad(step, (0, 1)) + np.diag([0, 0, 1])) + axes.transData
    axes.imshow(picture, extent=(0, width, height, 0), transform=to_metres, interpolation="bilinear")

    rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(outlines)]
    for colour, line_width in (("black", 1.8), (_OUTLINE_COLOUR, 0.9)):
        lines = LineCollection(rings, colors=colour, linewidths=line_width, transform=to_metres)
        lines.set_joinstyle("round")
        axes.add_collection(lines, autolim=False)
    # An array of under a millimetre on the page would vanish, so it gets a ring around it.
    page_inches = np.sqrt(shapely.area(outlines) * abs(np.linalg.det(step))) * inches_per_metre
    x, y = shapely.get_coordinates(shapely.centroid(outlines[page_inches < 0.03])).T
    axes.scatter(
        x, y, s=40, facecolors="none", edgecolors=_OUTLINE_COLOUR, linewidths=0.7, transform=to_metres
    )

    quarter = (high - low)[0] / 4
    decade = 10.0 ** math.floor(math.log10(quarter))
    metres = max(n * decade for n in (1, 2, 5) if n * decade <= quarter * 1.001)
    thickness = 0.04 / inches_per_metre
    axes.add_artist(
        AnchoredSizeBar(
            axes.transData, metres, f"{metres:g} m", "lower left", 0.4, 0.8, 4, size_vertical=thickness
        )
    )
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    axes.set_axis_off()
    figure.text(0.5, 1 - 0.3 / (inches[1] + 0.6), caption, ha="center", va="center", parse_math=False)
    return figure
