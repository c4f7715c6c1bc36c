"""The names of the files in a map's folder."""

from collections.abc import Iterable, Sequence

from pvlight.errors import InputError, check_choice
from pvlight.inventory.array_files import ARRAY_FORMATS

SUMMARY, OVERLAY, ZONES, PROBABILITIES = "summary.json", "overlay.png", "zones.csv", "probabilities.tif"
REPORT, FRAME, BACKDROP, SURVEY = "report.html", "sampling.npz", "backdrop.zip", "survey.zip"
BUILDINGS, GONE, REGISTER, DRAWING = "buildings.csv", "gone.geojson", "register.csv", "arrays.dxf"
OPTIONAL_FILES = [REPORT, OVERLAY, ZONES, BUILDINGS, REGISTER, GONE, PROBABILITIES, FRAME, BACKDROP, SURVEY]
FILE_NAMES = [*(f"arrays.{name}" for name in ARRAY_FORMATS), SUMMARY, *OPTIONAL_FILES]
READABLE = ["arrays.gpkg", "arrays.geojson", "arrays.csv"]
"""The files that a map's arrays can be read from, the best first."""
FORMATS = ("geojson",)
"""The default formats of the arrays."""


def array_file_names(formats: Sequence[str] | str) -> list[str]:
    names = [formats] if isinstance(formats, str) or not isinstance(formats, Iterable) else list(formats)
    if not names:
        raise InputError(f"--format needs at least one of {', '.join(ARRAY_FORMATS)}.")
    for name in names:
        check_choice("--format", name, ARRAY_FORMATS)
    return [f"arrays.{name}" for name in dict.fromkeys(names)]
