"""A map's pictures: close-ups of arrays, the overlay, and the imagery that they are drawn on.

A picture of the arrays' outlines over the orthophoto. Pillow draws it, as matplotlib is slow to import.

The imagery that a map keeps for its pictures, so that a corrected map can be drawn without the sheets.
"""

import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import ZipFile, ZipInfo

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from shapely import Geometry

from pvlight import formats
from pvlight.geo.georeference import Georeference
from pvlight.geo.windows import Window

_CARD_PX = 280
_PAGE_PX = 2400

Bounds = tuple[int, int, int, int]
Patch = tuple[Bounds, Image.Image]
"""A picture, after its left, top, right and bottom in the pixels of the map's grid."""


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


MAX_PANELS = 9
# Imagery that is closer together than about this stays in one panel.
_GAP_M = 200
_MARGIN_M = 10
_MAX_CELLS = 1024


@dataclass(frozen=True)
class Backdrop:
    """A picture of each cluster of sheets, and close-ups of the arrays that the report has cards of."""

    panels: list[Patch]
    close_ups: list[Patch]

    @classmethod
    def blank(cls, shapes: Sequence[shapely.Geometry] | NDArray[np.object_], grid: Georeference) -> Self:
        """Return plain panels around ``shapes``, for a map without imagery."""
        pixel_m, ground = grid.pixel_m2**0.5, Image.new("RGB", (1, 1), "#E8EBEE")
        around = shapely.box(*(shapely.bounds(shapes) + np.repeat([-1, 1], 2) * _MARGIN_M / pixel_m).T)
        return cls([(bounds_of(window), ground) for window in cluster_windows(around, pixel_m)], [])

    def save(self, path: Path) -> None:
        patches = [*self.panels, *self.close_ups]
        index = {"panels": len(self.panels), "bounds": [bounds for bounds, _ in patches]}
        with ZipFile(path, "w") as archive:  # ZipInfo gives a fixed date, so that runs write the same bytes.
            archive.writestr(ZipInfo("index.json"), json.dumps(formats.BACKDROP.stamp(index)))
            for number, (_, picture) in enumerate(patches):
                with archive.open(ZipInfo(f"{number}.jpg"), "w") as file:
                    picture.save(file, "jpeg", quality=80)

    @classmethod
    def load(cls, path: Path) -> Self:
        with ZipFile(path) as archive:
            index = formats.BACKDROP.migrate(json.loads(archive.read("index.json")))
            patches = [
                (tuple(bounds), Image.open(io.BytesIO(archive.read(f"{number}.jpg")), formats=["JPEG"]))
                for number, bounds in enumerate(index["bounds"])
            ]
        return cls(patches[: index["panels"]], patches[index["panels"] :])  # type: ignore[arg-type]


def bounds_of(window: Window) -> Bounds:
    return window[1].start, window[0].start, window[1].stop, window[0].stop


def cluster_windows(shapes: Sequence[shapely.Geometry] | NDArray[np.object_], pixel_m: float) -> list[Window]:
    """Return the window around each cluster of ``shapes``, from the top down and at most ``MAX_PANELS``."""
    bounds = shapely.bounds(shapes).reshape(-1, 2, 2)
    origin = bounds.min(axis=(0, 1))
    cell = max(_GAP_M / pixel_m, (bounds - origin).max() / _MAX_CELLS)
    while True:
        corners = ((bounds - origin) // cell).astype(int).reshape(-1, 4)
        occupied = np.zeros(corners.max(axis=0)[:1:-1] + 1, bool)
        for left, top, right, bottom in np.unique(corners, axis=0):
            occupied[top : bottom + 1, left : right + 1] = True
        labels, count = ndimage.label(occupied, np.ones((3, 3)))
        if count <= MAX_PANELS:
            break
        cell *= 2
    windows, owners = [], labels[corners[:, 1], corners[:, 0]]
    for members in (bounds[owners == label] for label in range(1, count + 1)):
        (left, top), (right, bottom) = np.floor(members[:, 0].min(axis=0)), np.ceil(members[:, 1].max(axis=0))
        windows.append((slice(int(top), int(bottom)), slice(int(left), int(right))))
    return windows
