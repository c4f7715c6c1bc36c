"""What a labelled tile's file holds that is not used when it is read: further bands, and an EXIF rotation."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from pvlight.data.listing import Entry
from pvlight.geo.raster import open_raster

EXIF_CURE = (
    "pvlight reads the pixels as they are stored. If the mask was drawn on the upright picture, save the "
    "image upright, for example with `mogrify -auto-orient` or Pillow's ImageOps.exif_transpose."
)
# Real transparency is fully on or off nearly everywhere. Infrared that is tagged as alpha is not.
_MIN_CRISP_SHARE = 0.9


def oddities(entries: Iterable[Entry]) -> Iterator[str]:
    """Yield one message for each kind of oddity among the tiles."""
    entries = list(entries)
    if odd := [one.image for one in entries if _has_unused_band(one.image)]:
        yield (
            f"{len(odd)} tiles, such as {odd[0]}, have a fourth band or more, such as infrared. Only their "
            "red, green and blue bands are used."
        )
    if odd := [one.image for one in entries if is_turned(one)]:
        yield (
            f"{len(odd)} tiles, such as {odd[0]}, have an EXIF rotation that their masks do not share, so "
            f"the masks may not lie on them. {EXIF_CURE}"
        )


def is_turned(entry: Entry) -> bool:
    """Return whether a viewer would turn or mirror the image differently from its mask."""
    return _orientation(entry.image) != _orientation(entry.mask)


def _orientation(path: Path) -> int:
    """Return the EXIF orientation, in which 1 is upright. GDAL reports it for JPEG files only."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Pillow has many errors for files that only GDAL reads, which no viewer turns.
        return 1
    return orientation if orientation in range(2, 9) else 1


def _has_unused_band(path: Path) -> bool:
    with open_raster(path) as dataset:
        if dataset.count == 4 and dataset.colorinterp[3].name == "alpha":
            return bool(np.isin(dataset.read(4), (0, 255)).mean() <= _MIN_CRISP_SHARE)
        return dataset.count > 3
