"""The arrays' outlines over the orthophoto."""

import math

import numpy as np
import shapely
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.transforms import Affine2D
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from numpy.typing import NDArray
from PIL import Image

_MAP_INCHES = 10
_OUTLINE_COLOUR = "#FFE600"
# An array of under a millimetre on the page would vanish, so it gets a ring. Close ones share a ring.
_RINGED_INCHES, _RING_INCHES = 0.03, 0.09


def overlay(
    picture: NDArray[np.uint8],
    bounds: tuple[int, int, int, int],
    outlines: NDArray[np.object_],
    step: NDArray[np.float64],
    caption: str,
) -> Image.Image:
    """A map with north up and a scale bar.

    Args:
        picture: RGBA (H, W, 4), at any resolution.
        bounds: the left, top, right and bottom of the picture, on the grid that ``outlines`` are on.
        step: the 2 × 2 matrix from a step on that grid to metres east and north.
    """
    left, top, right, bottom = bounds
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]]) @ step.T
    low, high = corners.min(axis=0), corners.max(axis=0)
    inches_per_metre = _MAP_INCHES / (high - low).max()
    inches = np.maximum((high - low) * inches_per_metre, (6, 1))
    dpi = max(100, max(picture.shape) // _MAP_INCHES)
    figure = Figure(figsize=(inches[0], inches[1] + 0.6), dpi=dpi, facecolor="none")
    axes = figure.add_axes((0, 0, 1, inches[1] / (inches[1] + 0.6)))
    to_page = Affine2D(np.pad(step, (0, 1)) + np.diag([0, 0, 1])) + axes.transData

    pixel_inches = np.sqrt(abs(np.linalg.det(step))) * inches_per_metre
    page_inches = np.sqrt(shapely.area(outlines)) * pixel_inches
    rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(outlines[page_inches * dpi > 2])]
    for colour, line_width in (("black", 1.8), (_OUTLINE_COLOUR, 0.9)):
        lines = LineCollection(rings, colors=colour, linewidths=line_width, transform=to_page)
        lines.set_joinstyle("round")
        axes.add_collection(lines, autolim=False)
    small = shapely.bounds(outlines[page_inches < _RINGED_INCHES]).reshape(-1, 2, 2).mean(axis=1)
    x, y = small[np.unique(small * pixel_inches // (_RING_INCHES / 2), return_index=True, axis=0)[1]].T
    size = (72 * _RING_INCHES) ** 2
    axes.scatter(
        x, y, s=size, facecolors="none", edgecolors=_OUTLINE_COLOUR, linewidths=0.7, transform=to_page
    )

    quarter = max((high - low)[0] / 4, (high - low).max() / 20)
    decade = 10.0 ** math.floor(math.log10(quarter))
    metres = max(n * decade for n in (1, 2, 5) if n * decade <= quarter * 1.001)
    label, thickness = f"{metres / 1000:g} km" if metres >= 1000 else f"{metres:g} m", 0.04 / inches_per_metre
    axes.add_artist(
        AnchoredSizeBar(axes.transData, metres, label, "lower left", 0.4, 0.8, 4, size_vertical=thickness)
    )
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    axes.set_axis_off()
    figure.text(0.5, 1 - 0.3 / (inches[1] + 0.6), caption, ha="center", va="center", parse_math=False)

    # Pillow lays the picture under the drawing: matplotlib would take twenty times its memory.
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    drawing = Image.fromarray(np.asarray(canvas.buffer_rgba()))
    scale = (right - left) / picture.shape[1], (bottom - top) / picture.shape[0]
    placing = (
        Affine2D().scale(*scale).translate(left, top)
        + to_page
        + Affine2D().scale(1, -1).translate(0, drawing.height)
    )
    page = Image.new("RGB", drawing.size, "white")
    matrix = placing.inverted().get_matrix()[:2].ravel().tolist()
    placed = Image.fromarray(picture).transform(
        page.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR
    )
    for layer in (placed, drawing):
        page.paste(layer, mask=layer)
    return page
