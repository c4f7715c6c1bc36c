"""Places from any source: points, polygons, or the rows of a table with their coordinates in two columns."""

import re
from collections.abc import Iterable
from itertools import product

import numpy as np
import shapely
from geopandas import GeoDataFrame, GeoSeries
from numpy.typing import NDArray
from pandas import DataFrame, Series, to_numeric

from pvlight.errors import InputError, listed, warn, warn_each
from pvlight.geo.exports import rounded
from pvlight.geo.georeference import CRS, Georeference, parse_crs
from pvlight.geo.vector_files import as_text

# The words by which registers head their coordinates, in English, German, French and Italian.
_DEGREES = (
    "x?lon|x?long|lng|longitude|longitudine|l(ä|ae|a)ngengrad",
    "y?lat|latitude|latitudine|breitengrad",
)
_MAP_UNITS = (
    "x|xcoord|e|east|easting|ost|ostwert|rechtswert|gkode",
    "y|ycoord|n|north|northing|nord|nordwert|hochwert|gkodn",
)
_WGS84 = CRS.from_epsg(4326)
# For each decimal mark, the numbers that are written with it. The other mark may set thousands apart.
_NUMBERS = {
    ".": r"[+-]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?",
    ",": r"[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?",
}
# Places of which none comes this near to a grid are in another coordinate system than they are said to be.
_FAR_M = 5000
# Coordinates in such steps cannot tell houses apart. That this many places have no finer ones is no chance.
_COARSE_DEG, _COARSE_M, _MANY = 0.001, 50, 10


def numbers_in(columns: Iterable[Series], name: str) -> list[Series]:
    """Read columns of one table as numbers, with a decimal point or comma. A cell without a digit is a gap.

    Where a column leaves its mark open, as 1.200 and 9,840 do, the others decide.
    """
    columns = list(columns)
    texts = [_digits(column) for column in columns]
    marks = [_possible_marks(column, text, name) for column, text in zip(columns, texts, strict=True)]
    common = set(_NUMBERS).intersection(*marks)
    numbers = []
    for column, text, own in zip(columns, texts, marks, strict=True):
        possible = (own & common) or own
        with_comma = text[text.str.contains(",", regex=False)]
        if len(possible) > 1 and len(with_comma):
            raise InputError(
                f"{column.name} in {name} has {with_comma.iloc[0]}, whose comma may mark decimals or "
                "thousands. Save the numbers with a decimal point, and with no mark for thousands."
            )
        if column.dtype.kind in "iuf":
            numbers.append(column.astype(float))
        else:
            thousands, decimal = ",." if "." in possible else ".,"
            plain = text.str.replace(thousands, "", regex=False).str.replace(decimal, ".", regex=False)
            numbers.append(to_numeric(plain).astype(float).reindex(column.index))
    return numbers


def coordinate_columns(features: GeoDataFrame, name: str) -> list[str]:
    """Return the names of the two columns that place a table's rows, or none if it has shapes.

    A plain name, such as ``x``, goes before one with more words, such as ``installer longitude``.
    """
    if not features.geometry.isna().all():
        return []
    fields = features.columns.drop(features.geometry.name)
    for form, axes in product(("^({})$", r"(?<![^\W\d_])({})(?![^\W\d_])"), (_DEGREES, _MAP_UNITS)):
        xs, ys = (_headed(fields, form.format(words)) for words in axes)
        pairs = [[x, y] for x in xs for y in ys if x != y]
        if len(pairs) > 1:  # The names of a pair differ only in their axis.
            pairs = [[x, y] for x, y in pairs if xs[x] == ys[y]]
        if len(pairs) == 1:
            return pairs[0]
    raise InputError(
        f"{name} has no shapes, and it is unclear which of its columns hold the coordinates: "
        f"{listed(fields.astype(str))}. Rename the two that do to longitude and latitude, or to x and y. "
        "If one column holds both, split it in two, or if it reads like POINT (8 47), name it WKT in a CSV."
    )


def place(
    features: GeoDataFrame,
    coordinates: list[Series],
    grid: Georeference,
    crs: CRS | None,
    name: str,
    flag: str,
) -> NDArray[np.object_]:
    """Return each feature's point or polygon in the pixels of ``grid``, or None if it has no position.

    A shape that has no place in the grid's system is empty.

    Args:
        coordinates: The numbers in the `coordinate_columns`.
        crs: The system that the user gives with ``flag``. It replaces that of the features.
    """
    if not grid.placed:
        raise InputError(
            f"The image has no position, so it is unclear where {name} lies on it. Give --origin."
        )
    shapes = features.geometry.to_numpy()
    if coordinates:
        shapes = shapely.points(*(one.to_numpy() for one in coordinates))
    bounds = shapely.bounds(shapes)
    # For an address that was not found, exports write 0, -1 or -9999 as both coordinates.
    is_placeholder = (bounds == bounds[:, :1]).all(axis=1) & (bounds[:, 0] <= 0)
    has_position = np.isfinite(bounds).all(axis=1) & ~is_placeholder
    if not has_position.any():
        raise InputError(f"No entry of {name} has a position. Give points, polygons or coordinates.")
    shapes = shapely.force_2d(shapes[has_position])
    is_in_degrees = np.mean((np.abs(bounds[has_position]) <= 180).all(axis=1)) > 0.5
    crs = crs or features.crs or _assumed_crs(features, is_in_degrees, grid, name, flag)
    _check_rounding(bounds[has_position], crs, name)
    _warn_of_datum(grid, crs)

    pixels = np.full(len(features), None)
    pixels[has_position] = _on_grid(shapes, crs, grid)
    if not _is_near(pixels, grid):
        swapped = _on_grid(shapely.transform(shapes, np.fliplr), crs, grid)
        cure = f"It was read as {crs.name}. Name its coordinate system with {flag}, or in the file"
        if _is_near(swapped, grid):
            cure = "Its two coordinates are swapped: x, or the longitude, is the one that grows eastwards"
        raise InputError(f"All entries of {name} lie outside the map, and far from it. {cure}.")
    return pixels


def positions(shapes: NDArray[np.object_], grid: Georeference, crs: CRS) -> DataFrame:
    """Return the ``x``, ``y``, ``longitude`` and ``latitude`` of shapes in pixels, where they have some."""
    inside = shapely.point_on_surface(shapes)
    on_map = GeoSeries(rounded(grid.project(inside, crs), crs))
    degrees = GeoSeries(grid.project(inside, _WGS84))
    _warn_of_datum(grid, _WGS84)
    fields = {"x": on_map.x, "y": on_map.y, "longitude": degrees.x.round(7), "latitude": degrees.y.round(7)}
    return DataFrame(fields).replace([np.inf, -np.inf], np.nan)


def _warn_of_datum(grid: Georeference, crs: CRS) -> None:
    """Warn in the same words of degrees that are read and that are written, so that it is said once."""
    warn_each(grid.datum_cautions(crs, "The register's positions", "keep to x and y in the image's system"))


def _digits(column: Series) -> Series:
    """Return the cells that are text with a digit, without the spaces and apostrophes that group digits."""
    if column.dtype.kind in "iuf":
        return Series([], dtype="str", name=column.name)
    text = as_text(column).dropna()
    return text[text.str.contains(r"\d")].str.replace(r"[\s'\u2019]", "", regex=True).str.replace("−", "-")


def _possible_marks(column: Series, text: Series, name: str) -> set[str]:
    fits = {mark: text.str.fullmatch(pattern).astype(bool) for mark, pattern in _NUMBERS.items()}
    marks = {mark for mark, own in fits.items() if own.all()}
    if not marks:
        row = max(fits.values(), key=Series.sum).idxmin()
        raise InputError(
            f"{text.name} in {name} must hold plain numbers with one kind of decimal mark, but entry "
            f"{row + 1} has {str(column[row])[:40]!r}. Correct it, and leave out any unit."
        )
    return marks


def _headed(fields: Iterable[str], pattern: str) -> dict[str, str]:
    """Return the fields whose name holds the ``pattern``, each with the rest of that name."""
    names = {field: str(field).strip().lower() for field in fields}
    return {field: re.sub(pattern, "", name) for field, name in names.items() if re.search(pattern, name)}


def _check_rounding(bounds: NDArray[np.float64], crs: CRS, name: str) -> None:
    steps = bounds / (_COARSE_DEG if crs.is_geographic else _COARSE_M)
    if len(steps) < _MANY or (np.abs(steps - steps.round()) < 1e-6).all(axis=1).mean() <= 0.9:
        return
    if crs.is_geographic:
        raise InputError(
            f"The degrees in {name} have at most 3 decimals, which is 100 m and cannot tell one house from "
            "the next. Export them with 5 or more. A spreadsheet saves only those that it shows."
        )
    warn(
        f"The coordinates in {name} are all multiples of {_COARSE_M}. If they were rounded, they cannot tell "
        "one house from the next, and most findings are false. Give the exact ones."
    )


def _assumed_crs(
    features: GeoDataFrame, is_in_degrees: bool, grid: Georeference, name: str, flag: str
) -> CRS:
    for field in features.columns:
        if str(field).lower() in ("crs", "epsg") and as_text(features[field]).nunique() == 1:
            return parse_crs(as_text(features[field]).dropna().iloc[0], f"The column {field} of {name}")
    if is_in_degrees:
        return _WGS84
    if grid.crs.is_geographic:
        raise InputError(f"{name} names no coordinate system. Give it with {flag}, such as EPSG:25833.")
    warn(f"{name} names no coordinate system and is taken to be in the map's. {flag} sets another.")
    return grid.crs


def _on_grid(shapes: NDArray[np.object_], crs: CRS, grid: Georeference) -> NDArray[np.object_]:
    """Convert polygons to valid ones in pixels, and all other shapes to a point."""
    pixels = grid.to_pixels(shapes, crs)
    pixels[~np.isfinite(shapely.bounds(pixels)).all(axis=1)] = shapely.Point()
    pixels = shapely.make_valid(pixels, method="structure")
    return np.where(shapely.area(pixels) > 0, pixels, shapely.centroid(pixels))


def _is_near(pixels: NDArray[np.object_], grid: Georeference) -> bool:
    frame = shapely.box(0, 0, *grid.shape[::-1])
    return bool((shapely.distance(pixels, frame) <= _FAR_M / grid.pixel_m2**0.5).any())
