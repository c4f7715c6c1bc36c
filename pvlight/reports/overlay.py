"""A picture of the arrays' outlines over the orthophoto."""

import math

import numpy as np
import shapely
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from matplotlib.transforms import Affine2D
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from numpy.typing import NDArray
from PIL import Image

# Low probabilities are magenta and high ones yellow. They differ in lightness, and from roofs and plants.
_SHADES = LinearSegmentedColormap.from_list("existence", ["#FF00E6", "#FF8A73", "#FFE600"])
# An array of under a millimetre on the page would vanish, so it gets a ring. Close arrays share a ring.
_RINGED_INCHES, _RING_INCHES = 0.03, 0.09


def overlay(
    picture: Image.Image,
    bounds: tuple[int, int, int, int],
    outlines: NDArray[np.object_],
    existence: NDArray[np.float64] | None,
    step: NDArray[np.float64],
    caption: str,
    side: int,
) -> Image.Image:
    """Draw the outlines on a map with north up and a scale bar.

    Args:
        picture: The background, at any resolution.
        bounds: The left, top, right and bottom of the picture, on the grid of ``outlines``.
        existence: Each array's existence probability, which sets its colour.
        step: The 2 × 2 matrix from a step on that grid to metres east and north.
        side: The map's longer side in inches. The smaller it is, the larger the lines and letters look.
    """
    left, top, right, bottom = bounds
    corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]]) @ step.T
    low, high = corners.min(axis=0), corners.max(axis=0)
    inches_per_metre = side / (high - low).max()
    inches = np.maximum((high - low) * inches_per_metre, (6, 1))
    dpi = max(100, max(picture.size) // side)
    foot = 0.9  # The scale bar and the legend stand below the map, where they hide nothing.
    height = inches[1] + 0.6 + foot
    figure = Figure(figsize=(inches[0], height), dpi=dpi, facecolor="none")
    axes = figure.add_axes((0, foot / height, 1, inches[1] / height))
    to_page = Affine2D(np.pad(step, (0, 1)) + np.diag([0, 0, 1])) + axes.transData

    pixel_inches = np.sqrt(abs(np.linalg.det(step))) * inches_per_metre
    page_inches = np.sqrt(shapely.area(outlines)) * pixel_inches
    shades = np.ones(len(outlines)) if existence is None else existence
    shown = page_inches * dpi > 2
    parts, wholes = shapely.get_parts(outlines[shown], return_index=True)
    rings, owners = shapely.get_rings(parts, return_index=True)
    ring_shades = shades[shown][wholes][owners]
    corners_of = [shapely.get_coordinates(ring) for ring in rings]
    colours = _SHADES(ring_shades)
    for colour, line_width in (("black", 2.2), (colours, 1.4)):
        lines = LineCollection(corners_of, colors=colour, linewidths=line_width, transform=to_page)
        lines.set_joinstyle("round")
        axes.add_collection(lines, autolim=False)
    if existence is not None:
        # The lower an array's probability, the more opaque its fill.
        fills = np.c_[colours[:, :3], 0.5 * (1 - ring_shades) * (np.diff(owners, prepend=-1) > 0)]
        axes.add_collection(
            PolyCollection(corners_of, facecolors=fills, linewidths=0, transform=to_page), autolim=False
        )
        bar = figure.add_axes((1 - 3.4 / inches[0], 0.55 / height, 3 / inches[0], 0.12 / height))
        figure.colorbar(
            ScalarMappable(cmap=_SHADES), bar, orientation="horizontal", format=PercentFormatter(1)
        )
        bar.set_xlabel("Existence probability", labelpad=2)
    # A shared ring has the colour of its least probable array.
    small = np.flatnonzero(page_inches < _RINGED_INCHES)
    small = small[np.argsort(shades[small], kind="stable")]
    middles = shapely.bounds(outlines[small]).reshape(-1, 2, 2).mean(axis=1)
    ringed = np.unique(middles * pixel_inches // (_RING_INCHES / 2), return_index=True, axis=0)[1]
    (x, y), size, edges = middles[ringed].T, (72 * _RING_INCHES) ** 2, _SHADES(shades[small[ringed]])
    axes.scatter(
        x, y, s=size, facecolors="none", edgecolors=edges.tolist(), linewidths=0.7, transform=to_page
    )

    quarter = max((high - low)[0] / 4, (high - low).max() / 20)
    decade = 10.0 ** math.floor(math.log10(quarter))
    metres = max(n * decade for n in (1, 2, 5) if n * decade <= quarter * 1.001)
    label, thickness = f"{metres / 1000:g} km" if metres >= 1000 else f"{metres:g} m", 0.04 / inches_per_metre
    axes.add_artist(
        AnchoredSizeBar(
            axes.transData,
            metres,
            label,
            "lower left",
            0.4,
            1.2,
            4,
            frameon=False,
            size_vertical=thickness,
            bbox_to_anchor=(0, 0),
        )
    )
    axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    axes.set_axis_off()
    figure.text(0.5, 1 - 0.3 / height, caption, ha="center", va="center", parse_math=False)

    # Pillow puts the picture under the drawing, since matplotlib would need twenty times the picture's size.
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    drawing = Image.fromarray(np.asarray(canvas.buffer_rgba()))
    scale = (right - left) / picture.width, (bottom - top) / picture.height
    placing = (
        Affine2D().scale(*scale).translate(left, top)
        + to_page
        + Affine2D().scale(1, -1).translate(0, drawing.height)
    )
    matrix = placing.inverted().get_matrix()[:2].ravel().tolist()
    page = picture.transform(
        drawing.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor="white"
    )
    page.paste(drawing, mask=drawing)
    return page
