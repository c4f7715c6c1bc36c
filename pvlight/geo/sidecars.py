"""The small text files that place a picture: its world file and its ``.prj``."""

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
    """GDAL does not read the ``.prj`` that GIS programs write beside a picture."""
    path = _beside(image, [".prj"])
    return path.read_text("utf-8-sig", "replace").strip() if path else None


def world_file(image: Path, placed_by: Iterable[str] | None) -> Affine | None:
    """The transform of pixel corners. GDAL passes over a world file that it cannot read, or reads it in part.

    Args:
        placed_by: the files from which GDAL took a position, if it found one. A world file that is not
            among them has lost to a position inside the image.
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
            f"The world file {path} is not six plain numbers in UTF-8 text that give a pixel a size. "
            "Write one per line: pixel width, 0, 0, minus the pixel height, "
            "and x and y of the first pixel's centre."
        )
    return Affine(a, b, x, d, e, y) * Affine.translation(-0.5, -0.5)
