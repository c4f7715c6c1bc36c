"""A map's pictures: the overlay of the outlines on the imagery, a card for a single array, and close-ups.

Pillow draws them, because matplotlib is slow to import.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps
from shapely import Geometry

from pvlight.geo.georeference import Georeference
from pvlight.geo.windows import Window, common, window_at
from pvlight.inventory.arrays import EXISTENCE
from pvlight.inventory.backdrop import Bounds, Patch, as_picture

CARDS = 8
"""The report shows this many cards under each heading."""
_CARD_PX = 280
# A card is this many times as wide as its array, and at least wide enough to show the roof around it.
_CARD_ROOM, _MIN_CARD_M = 1.3, 20
# A point is shown as a circle of this radius, which is how far an address may lie from its roof.
_AROUND_POINT_M = 15
# A map keeps close-ups of at most this many arrays, and reads at most this many pixels again for them.
_MAX_CLOSE_UPS, _MAX_READ_PIXELS = 1000, 100_000_000
# A wider close-up is not read, as its panel shows it well. Any other is reduced to the second side, and to
# the resolution at which single modules still show.
_MAX_READ_PX, _CLOSE_UP_PX, _CLOSE_UP_GSD = 2048, 400, 0.12
_PAGE_PX = 2400
# Low probabilities are magenta and high ones yellow. They differ in lightness, and from roofs and plants.
_SHADES = np.array([(255, 0, 230), (255, 138, 115), (255, 230, 0)])
# An array of under a millimetre on the page would vanish, so it gets a ring. Close arrays share a ring.
_RINGED_INCHES, _RING_INCHES = 0.03, 0.09
# The caption stands above the map, and the scale bar and the legend below it, where they hide nothing.
_HEAD_INCHES, _FOOT_INCHES = 0.6, 0.9
# Pillow does not smooth lines, so a page of a lower resolution is drawn at twice its size and then reduced.
_SMOOTH_DPI, _MIN_DPI = 160, 100
# A narrow map is padded to this width and height, so that the scale bar and the legend fit.
_MIN_MAP_INCHES = 6, 1


def overlay(
    patch: Patch,
    outlines: NDArray[np.object_],
    existence: NDArray[np.float64] | None,
    step: NDArray[np.float64],
    caption: str,
    side: int,
) -> Image.Image:
    """Draw the outlines on a map with north up and a scale bar.

    Args:
        patch: The background, on the grid of ``outlines``.
        existence: Each array's existence probability, which sets its colour.
        step: The 2 × 2 matrix from a step on that grid to metres east and north.
        side: The map's longer side in inches. The smaller it is, the larger the lines and letters look.
    """
    picture = patch.picture
    low, high = np.reshape(patch.bounds, (2, 2))
    metres = np.abs(step) @ (high - low)
    map_width, map_height = np.maximum(metres * side / metres.max(), _MIN_MAP_INCHES)
    final_dpi = max(_MIN_DPI, max(picture.size) // side)
    zoom = 2 if final_dpi < _SMOOTH_DPI else 1
    dpi = zoom * final_dpi
    width = zoom * round(map_width * final_dpi)
    height = zoom * round((map_height + _HEAD_INCHES + _FOOT_INCHES) * final_dpi)

    # A point x of the grid lies at linear @ x + shift on the page.
    pixels_per_metre = side * dpi / metres.max()
    linear = np.diag([1, -1]) @ step * pixels_per_metre
    shift = (width / 2, (_HEAD_INCHES + map_height / 2) * dpi) - linear @ (low + high) / 2
    to_picture = np.diag(picture.size / (high - low)) @ np.linalg.inv(linear)
    page = _warped(picture, (width, height), to_picture, -to_picture @ (shift + linear @ low), zoom)
    draw = ImageDraw.Draw(page, "RGBA")
    draw.font = ImageFont.load_default(0.15 * dpi)
    shades = np.ones(len(outlines)) if existence is None else existence
    _draw_arrays(draw, shapely.transform(outlines, lambda xy: xy @ linear.T + shift), shades, dpi, zoom)
    draw.text((width / 2, _HEAD_INCHES / 2 * dpi), caption, "black", anchor="mm")
    foot = height - 0.65 * dpi
    _draw_scale_bar(draw, foot, max(metres[0] / 4, metres.max() / 20), pixels_per_metre, dpi)
    if existence is not None:
        _draw_legend(draw, width - 3.4 * dpi, foot, dpi)
    return page.reduce(zoom) if zoom > 1 else page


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
    coordinates = (shapely.get_coordinates(ring).ravel().tolist() for ring in rings)
    corners = [[*one, *one[2:4]] for one in coordinates]
    colours = _colours(ring_shades)
    # The lower an array's probability, the more opaque its fill.
    is_shell = np.diff(owners, prepend=-1) > 0
    opacities = (127 * (1 - ring_shades) * is_shell).astype(int)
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


def contact_sheet(panels: Sequence[Image.Image]) -> Image.Image:
    """Lay the panels out in rows on one page. A single panel is the page."""
    if len(panels) == 1:
        return panels[0]
    columns = math.ceil(math.sqrt(len(panels)))
    side = min(1000, _PAGE_PX // columns)
    page = Image.new("RGB", (columns * side, math.ceil(len(panels) / columns) * side), "white")
    for number, panel in enumerate(panels):
        small = shrunk(panel, side - 20)
        row, column = divmod(number, columns)
        page.paste(small, (column * side + (side - small.width) // 2, row * side + 10))
    return page


def shrunk(picture: Image.Image, side: int) -> Image.Image:
    """Return a copy of the picture, reduced if need be to fit a square of this ``side``."""
    return ImageOps.contain(picture, (side, side)) if max(picture.size) > side else picture.copy()


def card_arrays(arrays: GeoDataFrame) -> dict[str, GeoDataFrame]:
    """Choose the arrays to show: the largest, and those with the most capacity that may be false."""
    largest = arrays.nlargest(CARDS, "area_m2")
    # Another tool's probability raster has only the pixels' probabilities to go by.
    doubt = 1 - arrays[EXISTENCE].fillna(arrays["mean_probability"])
    if "reviewed" in arrays:
        doubt = doubt.mask(arrays["reviewed"].eq(True), 0)
    at_risk = (doubt * arrays["area_m2"] ** 0.5)[doubt > 0].drop(largest.index, errors="ignore")
    doubtful = arrays.loc[at_risk.nlargest(CARDS).index]
    return {"The largest arrays": largest, "The most doubtful of the other arrays": doubtful}


def close_ups(
    arrays: GeoDataFrame,
    panels: Sequence[Patch],
    grid: Georeference,
    read: Callable[[Window], tuple[NDArray, NDArray[np.bool_]]],
    places: Iterable[Geometry] = (),
) -> list[Patch]:
    """Read the imagery again around the ``places``, the arrays on cards, and then the largest arrays.

    Which arrays a register will single out is not known yet, but the largest findings are large arrays.

    Args:
        read: A function that returns the values of a window of ``grid``, and which of them are valid.
    """
    pixel_m = grid.pixel_m2**0.5
    sharpness = min(1, pixel_m / _CLOSE_UP_GSD)
    if min(panel.sharpness for panel in panels) > 0.8 * sharpness:
        return []
    on_cards = [*places, *(shape for chosen in card_arrays(arrays).values() for shape in chosen.geometry)]
    shapes = [*on_cards, *arrays.nlargest(_MAX_CLOSE_UPS, "area_m2").geometry]
    patches, pixels = [], 0
    for number, bounds in enumerate(dict.fromkeys(card_bounds(shape, pixel_m) for shape in shapes)):
        left, top, right, bottom = bounds
        window = common((slice(top, bottom), slice(left, right)), window_at(0, 0, grid.shape))
        if not window or right - left > _MAX_READ_PX:
            continue
        values, valid = read(window)
        picture = Image.new("RGB", (right - left, bottom - top), "white")
        picture.paste(as_picture(values, valid), (window[1].start - left, window[0].start - top))
        side = min(_CLOSE_UP_PX, math.ceil(picture.width * sharpness))
        patches.append(Patch.of(bounds, shrunk(picture, side)))
        pixels += valid.size
        # A mask shows nothing that the outlines do not.
        if number >= len(on_cards) and (pixels > _MAX_READ_PIXELS or values.ndim == 2):
            break
    return patches


def card_picture(outline: Geometry, patches: Sequence[Patch], step: NDArray[np.float64]) -> Image.Image:
    """Draw an outline over the sharpest of the ``patches`` that hold it, with north up.

    Args:
        step: The 2 × 2 matrix from a step in pixels to metres east and north.
    """
    pixel_m = abs(np.linalg.det(step)) ** 0.5
    outline = _as_area(outline, pixel_m)
    centre, side = _card_square(outline, pixel_m)
    # The card is drawn at twice its size and then reduced, which smooths the outline.
    card = Image.new("RGB", (2 * _CARD_PX, 2 * _CARD_PX), "white")
    to_card = np.diag([1, -1]) @ step * card.width / (side * pixel_m)
    if patch := _sharpest(patches, outline):
        (left, top, right, bottom), picture = patch.bounds, patch.picture
        scale = np.diag([picture.width / (right - left), picture.height / (bottom - top)])
        linear = scale @ np.linalg.inv(to_card)
        shift = scale @ (centre - (left, top)) - linear @ (_CARD_PX, _CARD_PX)
        card = _warped(picture, card.size, linear, shift, zoom=2)
    draw = ImageDraw.Draw(card)
    for colour, width in (("black", 7), ("#FFE600", 4)):
        for ring in shapely.get_rings(shapely.get_parts(outline)):
            corners = (shapely.get_coordinates(ring) - centre) @ to_card.T + _CARD_PX
            draw.line(corners.ravel().tolist(), colour, width, "curve")
    return card.reduce(2)


def card_bounds(outline: Geometry, pixel_m: float) -> Bounds:
    """Return the square of imagery that the card of an outline shows."""
    centre, side = _card_square(_as_area(outline, pixel_m), pixel_m)
    left, top = np.floor(centre - side / 2).astype(int).tolist()
    whole_side = math.ceil(side) + 1
    return left, top, left + whole_side, top + whole_side


def _as_area(shape: Geometry, pixel_m: float) -> Geometry:
    return shape if shape.area else shape.buffer(_AROUND_POINT_M / pixel_m)


def _card_square(outline: Geometry, pixel_m: float) -> tuple[NDArray[np.float64], float]:
    """Return the centre and the side of a card, in pixels."""
    low, high = np.reshape(outline.bounds, (2, 2))
    return (low + high) / 2, max(_CARD_ROOM * (high - low).max(), _MIN_CARD_M / pixel_m)


def _sharpest(patches: Sequence[Patch], outline: Geometry) -> Patch | None:
    """Choose among the patches that the outline lies in. One that holds all of it comes first."""

    boxes, inside = (
        shapely.box(*np.transpose([one.bounds for one in patches])),
        outline.representative_point(),
    )
    holds_all = shapely.covers(boxes, outline)
    numbers = np.flatnonzero(shapely.contains(boxes, inside)).tolist()
    best = max(numbers, key=lambda one: (holds_all[one], round(patches[one].sharpness, 2)), default=None)
    return None if best is None else patches[best]


def _warped(
    picture: Image.Image, size: tuple[int, int], linear: NDArray, shift: NDArray, zoom: int
) -> Image.Image:
    """Return a picture whose point x shows the point ``linear`` @ x + ``shift`` of ``picture``.

    It will be reduced by ``zoom``, so only that many times fewer pixels a side are interpolated.
    """
    matrix = np.column_stack([linear * zoom, shift]).ravel().tolist()
    reduced = size[0] // zoom, size[1] // zoom
    warped = picture.transform(
        reduced, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor="white"
    )
    return warped.resize(size, Image.Resampling.NEAREST) if zoom > 1 else warped
