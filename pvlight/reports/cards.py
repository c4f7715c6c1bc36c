"""Close-ups of single arrays, and several panels on one page."""

import math
from collections.abc import Sequence

import numpy as np
import shapely
from PIL import Image, ImageDraw
from shapely import Geometry

_CARD_PX = 280
_PAGE_PX = 2400

Patch = tuple[Sequence[int], Image.Image]


def card_bounds(outline: Geometry, pixel_m: float) -> tuple[int, int, int, int]:
    """Return a square around an outline in pixels, wide enough to show the roof that it lies on."""
    low, high = np.reshape(outline.bounds, (2, 2))
    side = math.ceil(max(1.3 * (high - low).max(), 20 / pixel_m))
    left, top = ((low + high - side) / 2).round().astype(int).tolist()
    return left, top, left + side, top + side


def card_picture(outline: Geometry, patches: Sequence[Patch], step: np.ndarray) -> Image.Image:
    """Draw an outline over the sharpest of the ``patches`` that hold it, with north up.

    Args:
        step: The 2 × 2 matrix from a step in pixels to metres east and north.
    """
    pixel_m = abs(np.linalg.det(step)) ** 0.5
    square = np.reshape(card_bounds(outline, pixel_m), (2, 2))
    # The card is drawn at twice its size and then reduced, which smooths the outline.
    to_card = np.diag([1, -1]) @ step * 2 * _CARD_PX / (np.ptp(square[:, 0]) * pixel_m)
    centre, card = square.mean(axis=0), Image.new("RGB", (2 * _CARD_PX,) * 2, "white")
    holding = [patch for patch in patches if shapely.box(*patch[0]).contains(outline.representative_point())]
    if holding:
        (left, top, right, bottom), picture = max(
            holding,
            key=lambda one: (
                shapely.box(*one[0]).covers(outline),
                round(one[1].width / (one[0][2] - one[0][0]), 2),
            ),
        )
        scale = np.diag([picture.width / (right - left), picture.height / (bottom - top)])
        linear = scale @ np.linalg.inv(to_card)
        matrix = (
            np.c_[linear, scale @ (centre - (left, top)) - linear @ (_CARD_PX, _CARD_PX)].ravel().tolist()
        )
        card = picture.transform(
            card.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor="white"
        )
    for colour, width in (("black", 5), ("#FFE600", 3)):
        for ring in shapely.get_rings(shapely.get_parts(outline)):
            corners = (shapely.get_coordinates(ring) - centre) @ to_card.T + _CARD_PX
            ImageDraw.Draw(card).line(corners.ravel().tolist(), colour, width, "curve")
    return card.reduce(2)


def contact_sheet(panels: Sequence[Image.Image]) -> Image.Image:
    """Lay the panels out in rows on one page. A single panel is the page."""
    if len(panels) == 1:
        return panels[0]
    columns = math.ceil(math.sqrt(len(panels)))
    side = min(1000, _PAGE_PX // columns)
    page = Image.new("RGB", (columns * side, math.ceil(len(panels) / columns) * side), "white")
    for number, panel in enumerate(panels):
        (small := panel.copy()).thumbnail((side - 20, side - 20))
        page.paste(
            small, (number % columns * side + (side - small.width) // 2, number // columns * side + 10)
        )
    return page
