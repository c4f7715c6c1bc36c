"""The sidecar files that georeference an image: its world file and its ``.prj``."""

import math
from collections.abc import Iterable
from pathlib import Path

from rasterio import Affine

from pvlight.errors import InputError


def _beside(image: Path, suffixes: Iterable[str]) -> Path | None:
    paths = (
        image.with_suffix(spelled) for suffix in suffixes for spelled in (suffix.lower(), suffix.upper())
    )
    return next((path for path in paths if path.is_file()), None)


def projection_file(image: Path) -> str | None:
    """Return the text of the ``.prj`` that GIS programs write beside an image, which GDAL does not read."""
    path = _beside(image, [".prj"])
    return path.read_text("utf-8-sig", "replace").strip() if path else None


def world_file(image: Path, placed_by: Iterable[str] | None) -> Affine | None:
    """Return the transform of pixel corners from the image's world file, or None if none applies.

    The file is parsed here because GDAL silently skips a malformed world file, or reads only a part of it.

    Args:
        placed_by: The files that GDAL used, if it found a position. A world file that is not among them is
            overridden by a position inside the image.
    """
    kind = image.suffix[1:] or "tif"
    path = _beside(image, [f".{kind[0]}{kind[-1]}w", f".{kind}w", ".wld"])
    if path is None or (
        placed_by is not None and path.name.lower() not in [Path(f).name.lower() for f in placed_by]
    ):
        return None
    try:
        numbers = [float(word.replace(",", ".")) for word in path.read_text("utf-8-sig").split()]
        a, d, b, e, x, y = numbers
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)) or a * e == b * d:
        raise InputError(
            f"The world file {path} must hold six plain numbers in UTF-8, with a pixel size other than 0. "
            "Write one per line: pixel width, 0, 0, minus the pixel height, "
            "and x and y of the first pixel's centre."
        )
    return Affine(a, b, x, d, e, y) * Affine.translation(-0.5, -0.5)
