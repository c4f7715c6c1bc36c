"""A picture of the arrays' outlines over the orthophoto. Pillow draws it, as matplotlib is slow to import."""

import math

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

# Low probabilities are magenta and high ones yellow. They differ in lightness, and from roofs and plants.
_SHADES = np.array([(255, 0, 230), (255, 138, 115), (255, 230, 0)])
# An array of under a millimetre on the page would vanish, so it gets a ring. Close arrays share a ring.
_RINGED_INCHES, _RING_INCHES = 0.03, 0.09
# The caption stands above the map, and the scale bar and the legend below it, where they hide nothing.
_HEAD_INCHES, _FOOT_INCHES = 0.6, 0.9
# Pillow does not smooth lines, so a page of a lower resolution is drawn at twice its size and then reduced.
_SMOOTH_DPI = 160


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
    low, high = np.reshape(bounds, (2, 2))
    metres = np.abs(step) @ (high - low)
    inches = np.maximum(metres * side / metres.max(), (6, 1))
    dpi = max(100, max(picture.size) // side)
    zoom = 2 if dpi < _SMOOTH_DPI else 1
    width, height = (zoom * round(one * dpi) for one in (inches[0], inches[1] + _HEAD_INCHES + _FOOT_INCHES))
    dpi *= zoom
    pixels_per_metre = side * dpi / metres.max()
    linear = np.diag([1, -1]) @ step * pixels_per_metre
    shift = (width / 2, (_HEAD_INCHES + inches[1] / 2) * dpi) - linear @ (low + high) / 2

    to_picture = np.diag(picture.size / (high - low)) @ np.linalg.inv(linear)
    matrix = np.c_[to_picture * zoom, -to_picture @ (shift + linear @ low)].ravel().tolist()
    page = picture.transform(
        (width // zoom, height // zoom),
        Image.Transform.AFFINE,
        matrix,
        Image.Resampling.BILINEAR,
        fillcolor="white",
    ).resize((width, height), Image.Resampling.NEAREST)
    draw = ImageDraw.Draw(page, "RGBA")
    draw.font = ImageFont.load_default(0.15 * dpi)
    shades = np.ones(len(outlines)) if existence is None else existence
    _draw_arrays(draw, shapely.transform(outlines, lambda xy: xy @ linear.T + shift), shades, dpi, zoom)
    draw.text((width / 2, _HEAD_INCHES / 2 * dpi), caption, "black", anchor="mm")
    foot = height - 0.65 * dpi
    _draw_scale_bar(draw, foot, max(metres[0] / 4, metres.max() / 20), pixels_per_metre, dpi)
    if existence is not None:
        _draw_legend(draw, width - 3.4 * dpi, foot, dpi)
    return page.reduce(zoom)


def _colours(shades: NDArray[np.float64]) -> list[tuple[int, ...]]:
    channels = [np.interp(shades, [0, 0.5, 1], channel).round().astype(int).tolist() for channel in _SHADES.T]
    return list(zip(*channels, strict=True))


def _draw_arrays(
    draw: ImageDraw.ImageDraw, outlines: NDArray[np.object_], shades: NDArray[np.float64], dpi: int, zoom: int
) -> None:
    """Draw ``outlines``, which are in the pixels of the page."""
    sizes = np.sqrt(shapely.area(outlines))
    shown = sizes > 2 * zoom
    parts, wholes = shapely.get_parts(outlines[shown], return_index=True)
    rings, owners = shapely.get_rings(parts, return_index=True)
    ring_shades = shades[shown][wholes][owners]
    # Repeating the second corner gives the first one a joint too.
    corners = [
        [*one, *one[2:4]] for one in (shapely.get_coordinates(ring).ravel().tolist() for ring in rings)
    ]
    colours = _colours(ring_shades)
    # The lower an array's probability, the more opaque its fill.
    opacities = (127 * (1 - ring_shades) * (np.diff(owners, prepend=-1) > 0)).astype(int)
    for number in np.flatnonzero(opacities):
        draw.polygon(corners[number], (*colours[number], opacities[number]))
    for ring in corners:
        draw.line(ring, "black", round(0.03 * dpi), "curve")
    for ring, colour in zip(corners, colours, strict=True):
        draw.line(ring, colour, round(0.02 * dpi), "curve")

    # A shared ring has the colour of its least probable array.
    small = np.flatnonzero(sizes < _RINGED_INCHES * dpi)
    small, radius = small[np.argsort(shades[small], kind="stable")], _RING_INCHES / 2 * dpi
    middles = shapely.bounds(outlines[small]).reshape(-1, 2, 2).mean(axis=1)
    ringed = np.unique(middles // radius, return_index=True, axis=0)[1]
    for (x, y), colour in zip(middles[ringed].tolist(), _colours(shades[small[ringed]]), strict=True):
        draw.ellipse(
            (x - radius, y - radius, x + radius, y + radius), outline=colour, width=round(0.01 * dpi)
        )


def _draw_scale_bar(draw: ImageDraw.ImageDraw, top: float, most_m: float, per_metre: float, dpi: int) -> None:
    decade = 10.0 ** math.floor(math.log10(most_m))
    metres = max(n * decade for n in (1, 2, 5) if n * decade <= most_m * 1.001)
    left, length = 0.4 * dpi, metres * per_metre
    draw.rectangle((left, top + 0.08 * dpi, left + length, top + 0.12 * dpi), "black")
    label = f"{metres / 1000:g} km" if metres >= 1000 else f"{metres:g} m"
    draw.text((left + length / 2, top + 0.26 * dpi), label, "black", anchor="mm")


def _draw_legend(draw: ImageDraw.ImageDraw, left: float, top: float, dpi: int) -> None:
    for x, colour in enumerate(_colours(np.linspace(0, 1, 3 * dpi))):
        draw.line((left + x, top, left + x, top + 0.12 * dpi), colour)
    for share in np.linspace(0, 1, 5):
        draw.text((left + 3 * dpi * share, top + 0.26 * dpi), f"{share:.0%}", "black", anchor="mm")
    draw.text((left + 1.5 * dpi, top + 0.46 * dpi), "Existence probability", "black", anchor="mm")
