"""The table of arrays: its fields, their sizes on the ground, their capacity, their ids and overlaps."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, Self

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from pandas import DataFrame, Series, to_numeric
from shapely import Geometry, GeometryType

from pvlight.errors import InputError, check_range, warn
from pvlight.geo.georeference import Georeference
from pvlight.geo.vector_files import as_text
from pvlight.geo.vectors import Polygons
from pvlight.inventory.searched import SearchedGround

SIZES = ["area_m2", "length_m", "width_m", "orientation_deg"]
MEASURED = [*SIZES, "modules", "kwp"]
EXISTENCE = "existence_probability"
ROOF_FIELDS = {"tilt_deg": "float", "azimuth_deg": "float", "tilt_source": "str", "roof_faces": "int64"}
LAYER_FIELDS = {
    "dsm": ROOF_FIELDS,
    "buildings": {"building": "str"},
    "weather": ROOF_FIELDS | {"kwh_per_year": "float"},  # A yield states the tilt that it rests on.
    "previous": {"status": "str", "added_m2": "float"},
    "register": {"register_status": "str", "plant": "str"},
}
"""The fields that each further input gives an array, with their types."""
GONE_FIELDS = ["id", "area_m2", "modules", "kwp"]

TILT_DEG = 30.0
"""The default tilt. It is the median of the 17,365 plants in the French BDAPPV register."""
MODULE_SIZE_M = (1.722, 1.134)
"""The default module's size, which is that of the common module of 108 half cells."""
MODULE_WP = 310.0
"""The default module's power, which is 159 Wp/m², like the installed stock and unlike a new module's 205.

At the default tilt, that is the median of 1,684 registered plants in Bern's train split, which have up to
20 kWp and date from before 2023. The median in BDAPPV is 137 Wp/m².
"""

# Polygons that were snapped together overlap by rounding. Less than this share of one is not worth a warning.
_SLIVER = 1e-3
# Up to this many polygons are compared pair by pair.
_FEW_POLYGONS = 128
# Ground that is farther than one or two times this from every polygon of a file may lie beyond its extent.
_NEIGHBOURS_M = 100


def layer_fields(sources: Mapping[str, Any]) -> dict[str, str]:
    """Return the further fields that a map with these sources has."""
    used = [fields for name, fields in LAYER_FIELDS.items() if sources.get(name) is not None]
    return {field: kind for fields in used for field, kind in fields.items()}


@dataclass(frozen=True)
class Assumptions:
    """What an outline cannot tell. Every module count and capacity rests on these values."""

    module_length_m: float
    module_width_m: float
    module_wp: float
    tilt_deg: float
    min_area_m2: float

    def __post_init__(self) -> None:
        check_range("The module's length in metres", self.module_length_m, 0.1, 5)
        check_range("The module's width in metres", self.module_width_m, 0.1, 5)
        check_range("The module's power in Wp", self.module_wp, 5, 2000)
        check_range("The tilt in degrees", self.tilt_deg, 0, 80)
        check_range("The minimum area in m²", self.min_area_m2, 0, 1e6)

    @classmethod
    def of(
        cls, module_size_m: Sequence[float], module_wp: float, tilt_deg: float, min_area_m2: float
    ) -> Self:
        if np.shape(module_size_m) != (2,):
            raise InputError("--module-size is the length and width in metres, such as 1.722,1.134.")
        return cls(module_size_m[0], module_size_m[1], module_wp, tilt_deg, min_area_m2)

    def modules_per_m2(self, tilt_deg: ArrayLike) -> NDArray[np.float64]:
        """Return the number of modules at this tilt in a square metre, as seen from above."""
        return 1 / (np.cos(np.radians(tilt_deg)) * self.module_length_m * self.module_width_m)

    def kwp_per_m2(self, tilt_deg: ArrayLike) -> NDArray[np.float64]:
        return self.modules_per_m2(tilt_deg) * self.module_wp / 1000


def measure_sizes(outlines: Polygons, grid: Georeference) -> DataFrame:
    """Return the ``SIZES`` on the ground of each outline, which is in the pixels of ``grid``."""
    centres = shapely.get_coordinates(shapely.centroid(outlines))
    sizes = np.fromiter(map(_size_on_ground, outlines, centres, grid.ground_steps(centres)), (float, 4))
    table = DataFrame(sizes[:, :3].round(3), columns=SIZES[:3])
    table["orientation_deg"] = (sizes[:, 3] % 180).round(2) % 180  # Rounding can give 180 again.
    return table


def _size_on_ground(outline: Geometry, centre: NDArray, step: NDArray) -> tuple[float, float, float, float]:
    """Return the area, and the length, width and azimuth of the smallest rectangle around the outline."""
    in_metres = shapely.transform(outline, lambda xy: (xy - centre) @ step.T)
    corners = shapely.get_coordinates(shapely.oriented_envelope(in_metres))
    short, long = sorted(np.diff(corners[:3], axis=0), key=lambda side: math.hypot(*side))
    return in_metres.area, math.hypot(*long), math.hypot(*short), math.degrees(math.atan2(*long))


def numbers_of(ids: Series) -> Series:
    """Return the ids as numbers, with NaN for text and for long codes, which count nothing."""
    if ids.dtype.kind not in "iuf":  # The id 1e5 is no number.
        ids = ids.where(ids.astype(str).str.fullmatch(r"\d{1,15}", na=False))
    numbers = to_numeric(ids, errors="coerce").astype(float)
    return numbers.where(numbers.abs() < 1e15)


def highest_number(ids: Series) -> int:
    return int(np.nan_to_num(numbers_of(ids).max()))


def complete_ids(ids: Series, highest_used: int = 0) -> Series:
    """Number the arrays that have no id, after the highest number that is or was in use."""
    first = max(highest_used, highest_number(ids)) + 1
    numbers = Series(np.arange(ids.isna().sum()) + first, ids.index[ids.isna()])
    if ids.dtype.kind in "iuf" and (ids.dropna() % 1 == 0).all():
        return ids.fillna(numbers).astype("int64")
    return as_text(ids.astype(object).where(ids.notna(), as_text(numbers)))


def distinct_names(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Add ``_given`` to names until they differ from all others in more than their case, as GDAL needs."""
    used, distinct = {name.lower() for name in taken}, []
    for name in names:
        while name.lower() in used:
            name += "_given"
        used.add(name.lower())
        distinct.append(name)
    return distinct


def with_own_fields(table: DataFrame, own: DataFrame, taken: Iterable[str]) -> DataFrame:
    """Add a user's ``own`` fields to the rows of ``table``, under names that are not ``taken``."""
    return table.join(own.set_axis(distinct_names(own.columns, taken), axis=1))


def ground_around(outlines: Polygons, grid: Georeference, margin_m: float) -> SearchedGround:
    """Return the ground that whoever drew these outlines must have seen: that between neighbours."""
    pixel_m = grid.pixel_m2**0.5
    side = _NEIGHBOURS_M / pixel_m
    cells = np.unique(np.floor(shapely.bounds(outlines) / side) + np.array([-1, -1, 2, 2]), axis=0)
    near = shapely.union_all(shapely.box(*(cells * side).T))
    hull = shapely.convex_hull(shapely.geometrycollections(outlines))
    return SearchedGround(grid, near.intersection(hull.buffer(margin_m / pixel_m)))


def polygonal(shapes: Polygons) -> Polygons:
    """Drop the points and lines that cutting leaves in a shape."""
    is_polygonal = np.isin(shapely.get_type_id(shapes), [GeometryType.POLYGON, GeometryType.MULTIPOLYGON])
    return shapely.buffer(shapes, 0, out=shapes.copy(), where=~is_polygonal)


def repaired(polygons: Polygons, name: str) -> Polygons:
    """Make each invalid polygon the area that its rings enclose, with a warning."""
    if not (is_invalid := ~shapely.is_valid(polygons)).any():
        return polygons
    warn(
        f"{is_invalid.sum():,} polygon(s) in {name} are invalid, as those that cross themselves are. The "
        f"first is in row {is_invalid.argmax() + 1} of its table. Each counts with the area that it encloses."
    )
    polygons = polygons.copy()
    polygons[is_invalid] = shapely.make_valid(polygons[is_invalid], method="structure", keep_collapsed=False)
    return polygons


def without_overlaps(polygons: Polygons, name: str) -> Polygons:
    """Cut from each polygon what earlier ones cover, with a warning. One that they cover becomes empty."""
    trimmed = polygons.copy()
    _trim_among(np.arange(len(polygons)), polygons, trimmed)
    if (is_cut := shapely.area(trimmed) < (1 - _SLIVER) * shapely.area(polygons)).any():
        warn(
            f"{is_cut.sum():,} polygon(s) in {name} overlap others. The first is in row "
            f"{is_cut.argmax() + 1} of its table. The area that they share counts once."
        )
    return trimmed


def _trim_among(members: NDArray[np.intp], polygons: Polygons, trimmed: Polygons) -> None:
    """Trim the ``members`` half by half. Polygons that are covered drop out, so copies form few pairs."""
    members = members[~shapely.is_empty(trimmed[members])]
    if len(members) <= _FEW_POLYGONS:
        _trim(members, members, polygons, trimmed)
        return
    first, second = np.array_split(members, 2)
    _trim_among(first, polygons, trimmed)
    _trim(second, first[~shapely.is_empty(trimmed[first])], polygons, trimmed)
    _trim_among(second, polygons, trimmed)


def _trim(later: NDArray[np.intp], earlier: NDArray[np.intp], polygons: Polygons, trimmed: Polygons) -> None:
    """Cut from each ``later`` polygon what those of the ``earlier`` cover that come before it."""
    ours, theirs = shapely.STRtree(polygons[earlier]).query(trimmed[later])
    ours, theirs = later[ours], earlier[theirs]
    is_before = theirs < ours
    ours, theirs = ours[is_before], theirs[is_before]
    meet = shapely.intersects(trimmed[ours], polygons[theirs])
    for own, pairs in groupby(zip(ours[meet], theirs[meet], strict=True), key=itemgetter(0)):
        # A copy is covered by the first few, and the others need not be united.
        for others in np.split(polygons[[other for _, other in pairs]], [1, 8, 64]):
            if len(others) and not trimmed[own].is_empty:
                rest = trimmed[own].difference(shapely.union_all(others))
                trimmed[own] = rest if rest.area > _SLIVER * polygons[own].area else shapely.Polygon()
