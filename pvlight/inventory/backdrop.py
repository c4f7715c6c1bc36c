"""The imagery that a map keeps for its pictures, so that it can be drawn later, and without the sheets.

It is a reduced picture, or panel, of each cluster of sheets, and close-ups of many arrays.
"""

import io
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self
from zipfile import ZipFile, ZipInfo

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from pvlight import formats
from pvlight.geo.georeference import Georeference
from pvlight.geo.vectors import Polygons
from pvlight.geo.windows import Window, common, shape_of, within

MAX_PANELS = 9
# Imagery that is closer together than about this stays in one panel.
_GAP_M = 200
# Clusters are found on a raster of at most this many cells a side.
_MAX_CELLS = 1024
# All panels together have no more pixels than a square of this side.
_MAX_SIDE_PX = 2400
_BLANK_MARGIN_M, _BLANK_COLOUR = 10, "#E8EBEE"
# A probability of 0 is shown in this grey, and one of 1 is this much more red, green and blue.
_PROBABILITY_GREY, _PROBABILITY_GAINS = 50, (20, 90, 190)

Bounds = tuple[int, int, int, int]
"""The left, top, right and bottom, in the pixels of the map's grid."""


class Patch(NamedTuple):
    """A picture of the ground inside ``bounds``, at any resolution. It is kept as a JPEG file."""

    bounds: Bounds
    jpeg: bytes

    @classmethod
    def of(cls, bounds: Bounds, picture: Image.Image, quality: int = 80) -> Self:
        file = io.BytesIO()
        picture.save(file, "jpeg", quality=quality)
        return cls(bounds, file.getvalue())

    @property
    def picture(self) -> Image.Image:
        return Image.open(io.BytesIO(self.jpeg), formats=["JPEG"])

    @property
    def sharpness(self) -> float:
        """The picture's pixels for each pixel of the grid."""
        left, _, right, _ = self.bounds
        return self.picture.width / (right - left)


@dataclass(frozen=True)
class Backdrop:
    """The ``close_ups`` are in the order of their importance."""

    panels: list[Patch]
    close_ups: list[Patch]

    @classmethod
    def blank(cls, shapes: Polygons, grid: Georeference) -> Self:
        """Return plain panels around ``shapes``, for a map without imagery."""
        pixel_m, ground = grid.pixel_m2**0.5, Image.new("RGB", (1, 1), _BLANK_COLOUR)
        around = shapely.box(*(shapely.bounds(shapes) + np.repeat([-1, 1], 2) * _BLANK_MARGIN_M / pixel_m).T)
        return cls([Patch.of(bounds_of(window), ground) for window in cluster_windows(around, pixel_m)], [])

    def save(self, path: Path) -> None:
        patches = [*self.panels, *self.close_ups]
        index = {"panels": len(self.panels), "bounds": [bounds for bounds, _ in patches]}
        with ZipFile(path, "w") as archive:  # ZipInfo gives a fixed date, so that runs write the same bytes.
            archive.writestr(ZipInfo("index.json"), json.dumps(formats.BACKDROP.stamp(index)))
            for number, patch in enumerate(patches):
                archive.writestr(ZipInfo(f"{number}.jpg"), patch.jpeg)

    @classmethod
    def load(cls, path: Path) -> Self:
        with ZipFile(path) as archive:
            index = formats.BACKDROP.migrate(json.loads(archive.read("index.json")))
            patches = [
                Patch(tuple(bounds), archive.read(f"{number}.jpg"))
                for number, bounds in enumerate(index["bounds"])
            ]
        return cls(patches[: index["panels"]], patches[index["panels"] :])


def bounds_of(window: Window) -> Bounds:
    return window[1].start, window[0].start, window[1].stop, window[0].stop


def cluster_windows(shapes: Polygons, pixel_m: float) -> list[Window]:
    """Return the window around each cluster of ``shapes``, from the top down and at most ``MAX_PANELS``."""
    bounds = shapely.bounds(shapes).reshape(-1, 2, 2)
    origin = bounds.min(axis=(0, 1))
    cell = max(_GAP_M / pixel_m, (bounds - origin).max() / _MAX_CELLS)
    while True:
        corners = ((bounds - origin) // cell).astype(int).reshape(-1, 4)
        occupied = np.zeros((corners[:, 3].max() + 1, corners[:, 2].max() + 1), bool)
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


def as_picture(values: NDArray, valid: NDArray[np.bool_]) -> Image.Image:
    """Show colours (3, H, W) as they are, and probabilities (H, W) from grey to blue. Nodata is white."""
    bands = []
    for number, gain in enumerate(_PROBABILITY_GAINS):
        band = values[number] if values.ndim == 3 else (values * gain + _PROBABILITY_GREY).astype(np.uint8)
        bands.append(Image.fromarray(np.where(valid, band, np.uint8(255))))
    return Image.merge("RGB", bands)


def thumbnails(values: NDArray, valid: NDArray[np.bool_], core: Window, panels: Sequence[Window]) -> bytes:
    """Return the RGB bytes of a block's part in each of the ``panels``, one after another."""
    pixels = b""
    for panel in panels:
        if part := common(core, panel):
            size = shape_of(_place(part, panel, len(panels)))
            # Sampling 2 × 2 values for each pixel of the thumbnail is enough to avoid aliasing.
            rows, columns = (
                slice(span.start, span.stop, max(1, (span.stop - span.start) // length // 2))
                for span, length in zip(within(part, core), size, strict=True)
            )
            picture = as_picture(values[..., rows, columns], valid[rows, columns])
            picture = picture.resize(size[::-1], Image.Resampling.BOX)
            pixels += picture.tobytes()
    return pixels


def assemble_panels(blocks: Iterable[tuple[Window, bytes]], panels: Sequence[Window]) -> list[Patch]:
    """Assemble the picture of each panel from the blocks' cores and thumbnails. Gaps are white."""
    pictures = [Image.new("RGB", shape_of(_place(one, one, len(panels)))[::-1], "white") for one in panels]
    for core, pixels in blocks:
        stream = io.BytesIO(pixels)
        for panel, picture in zip(panels, pictures, strict=True):
            if part := common(core, panel):
                place = _place(part, panel, len(panels))
                height, width = shape_of(place)
                thumbnail = Image.frombytes("RGB", (width, height), stream.read(3 * width * height))
                picture.paste(thumbnail, bounds_of(place))
    return [Patch.of(bounds_of(panel), picture) for panel, picture in zip(panels, pictures, strict=True)]


def _place(part: Window, panel: Window, panels: int) -> Window:
    """Return where ``part`` of the grid lies in the picture of ``panel``. It has at least one pixel."""
    scale = min(1, _MAX_SIDE_PX / math.sqrt(panels) / max(shape_of(panel)))
    spans = []
    for span, length in zip(within(part, panel), shape_of(panel), strict=True):
        size = math.ceil(length * scale)
        start = min(round(span.start * size / length), size - 1)
        spans.append(slice(start, max(start + 1, round(span.stop * size / length))))
    return spans[0], spans[1]
