"""The imagery that a map keeps for its pictures, so that a corrected map can be drawn without the sheets."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import ZipFile, ZipInfo

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from pvlight import formats
from pvlight.geo.georeference import Georeference
from pvlight.geo.windows import Window

MAX_PANELS = 9
# Imagery that is closer together than about this stays in one panel.
_GAP_M = 200
_MARGIN_M = 10
_MAX_CELLS = 1024

Bounds = tuple[int, int, int, int]
Patch = tuple[Bounds, Image.Image]
"""A picture, after its left, top, right and bottom in the pixels of the map's grid."""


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
