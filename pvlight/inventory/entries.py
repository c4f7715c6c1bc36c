"""A register's entries: their names, powers and positions, and a shift that all positions share."""

import re
from typing import NamedTuple

import numpy as np
import scipy
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, Series, concat

from pvlight.errors import InputError, warn
from pvlight.geo.georeference import Georeference, parse_crs
from pvlight.geo.places import coordinate_columns, numbers_in, place
from pvlight.geo.vector_files import as_text
from pvlight.geo.vectors import Polygons, Vectors, named_field, read_source, source_name, text_fields
from pvlight.inventory.matching import REACH_M, SCATTER

MOST_KWP_PER_M2 = 0.25
"""No ground holds more than this."""
MANY = 10
"""So many entries show what a register is like."""
# One module has more than this.
_LEAST_KWP = 0.1
# These words head a register's own key, as in system_ID, MaStR-Nr. der Einheit and EinheitMastrNummer.
_KEY = r"(?<![a-z])(id|nr)(?![a-z])|(mastr|anlagen)nummer"
# A wrong datum moves positions by up to about this much. Address points scatter by that much around it.
_LONGEST_SHIFT_M, _SCATTER_M = 300, 5
# So many entries vote on a shift, each with so many arrays around it. It must win by this many deviations.
_VOTERS, _ARRAYS_AROUND, _LEAD = 2000, 500, 5


class Entries(NamedTuple):
    """A register as it was read. See `Register` for the meanings."""

    entries: GeoDataFrame
    fields: DataFrame
    power: str
    position: str


def read_entries(source: Vectors, field: str, grid: Georeference, crs: str | None) -> Entries:
    """Read the entries onto ``grid``, and each of them once. ``field`` holds their kWp."""
    name = source_name(source)
    features = read_source(source, grid.crs, all_fields=True, fid_as_id=False)
    powers = named_field(features, "--register-field", field, name)
    if features.empty:
        raise InputError(f"{name} has no entry. Give a register with a row for each plant.")
    columns = coordinate_columns(features, name)
    position = f"The columns {' and '.join(columns)} of {name}" if columns else f"The shapes of {name}"
    kwp, *coordinates = numbers_in([powers, *(features[one] for one in columns)], name)
    given_crs = parse_crs(crs, "--register-crs") if crs else None
    shapes = place(features, coordinates, grid, given_crs, name, "--register-crs")
    entries = GeoDataFrame({"register_kwp": kwp.where(kwp.between(0, 1e12, "neither"))}, geometry=shapes)

    fields = text_fields(features).drop(columns=[field, *columns])
    if len(kwp) > 3 and shapes[-1] is None and np.isclose(kwp.iloc[-1], kwp[:-1].sum(), rtol=0.001):
        entries, fields = entries[:-1].copy(), fields[:-1]  # That is a spreadsheet's row of totals.
    numbers = as_text(Series(entries.index + 1))
    facts = entries.bounds.assign(kwp=entries["register_kwp"])
    if key := _key_of(fields, facts):
        is_repeat = facts.assign(key=fields[key]).duplicated() & fields[key].notna()
        if is_repeat.any():
            warn(
                f"{is_repeat.sum():,} entries of {name} repeat the {key}, the position and the power of an "
                "earlier one, and are left out."
            )
        entries["plant"] = fields[key].fillna("(no id " + numbers + ")")
        if key.lower() == "id":
            fields = fields.drop(columns=key)
        entries = entries[~is_repeat].reset_index(drop=True)
        fields = fields[~is_repeat].reset_index(drop=True)
    else:
        entries["plant"] = numbers
        _warn_of_equal_rows(facts, fields, name)

    read = Entries(entries, fields, f"The field {field} of {name}", position)
    _check_powers(read, grid)
    return read


def common_shift(
    shapes: NDArray[np.object_], areas_m2: NDArray[np.float64], outlines: Polygons
) -> NDArray[np.float64] | None:
    """Return the step that takes entries to arrays of their ``areas_m2``, if it is beyond their reach.

    All shapes are in metres. Each entry votes for the steps to the arrays around it, as far as their sizes
    agree. In a dense town that finds a shift although most entries would meet some array by chance.
    """
    is_known = ~shapely.is_empty(shapes) & np.isfinite(areas_m2)
    places, centres = (shapely.get_coordinates(shapely.centroid(one)) for one in (shapes[is_known], outlines))
    tree = scipy.spatial.KDTree(centres)
    is_near = np.isfinite(tree.query(places, distance_upper_bound=_LONGEST_SHIFT_M)[0])
    voters = np.flatnonzero(is_near & ~DataFrame(places).duplicated(keep=False))
    voters = voters[:: len(voters) // _VOTERS + 1]
    if len(voters) < MANY:
        return None
    _, around = tree.query(places[voters], _ARRAYS_AROUND, distance_upper_bound=_LONGEST_SHIFT_M)
    is_found = around < len(centres)
    entries, arrays = np.repeat(voters, is_found.sum(axis=1)), around[is_found]
    misfits = np.log(areas_m2[is_known][entries] / shapely.area(outlines)[arrays])
    steps = np.arange(-_LONGEST_SHIFT_M, _LONGEST_SHIFT_M + 1)
    edges, weights = np.r_[steps, steps[-1] + 1] - 0.5, np.exp(-0.5 * (misfits / SCATTER) ** 2)
    votes, _ = np.histogramdd(centres[arrays] - places[entries], [edges, edges], weights=weights)
    votes = scipy.ndimage.gaussian_filter(votes, _SCATTER_M) * 2 * np.pi * _SCATTER_M**2
    xs, ys = np.meshgrid(steps, steps, indexing="ij")
    x, y = xs.flat[votes.argmax()], ys.flat[votes.argmax()]
    # In an estate of equal houses many steps fit, so the winner must lead all others, and not only no step.
    is_rival = (np.hypot(xs, ys) <= REACH_M) | (np.hypot(xs - x, ys - y) > REACH_M)
    has_won = votes.max() - votes[is_rival].max() > _LEAD * (votes.max() / 2) ** 0.5
    return np.array([x, y], float) if has_won else None


def other_unit(unit: str, power: str, kwp: Series) -> InputError:
    cure = "Divide it by 1,000" if unit == "W" else "Multiply it by 1,000"
    return InputError(
        f"{power} seems to be in {unit}, where kWp is meant: its median is {kwp.median():,g}. {cure}, or "
        "give --register-field a field in kWp."
    )


def _key_of(fields: DataFrame, facts: DataFrame) -> str | None:
    """Return the field ``id``, or the first field if it is headed as a key and tells the plants apart."""
    named_id = next((one for one in fields if one.lower() == "id"), None)
    if named_id or fields.empty:
        return named_id
    first = fields.columns[0]
    keys = fields[first][~facts.assign(key=fields[first]).duplicated()]
    return first if re.search(_KEY, first.lower()) and keys.nunique() > 0.9 * len(keys) else None


def _warn_of_equal_rows(facts: DataFrame, fields: DataFrame, name: str) -> None:
    """Without a key, equal rows may be one plant, or equal plants at one address."""
    is_equal = concat([facts, fields], axis=1, ignore_index=True).duplicated() & facts["minx"].notna()
    if is_equal.any():
        warn(
            f"{is_equal.sum():,} entries of {name} equal an earlier one in every cell, first entry "
            f"{is_equal.idxmax() + 1}. Each counts as a plant. Delete any repeats, or add a field id."
        )


def _check_powers(read: Entries, grid: Georeference) -> None:
    """Refuse what cannot be kWp, before a long run."""
    kwp = read.entries["register_kwp"].dropna()
    if kwp.empty:
        raise InputError(
            f"{read.power} holds no power. Give --register-field the field with each plant's kWp."
        )
    if kwp.median() < _LEAST_KWP:
        raise other_unit("MW", read.power, kwp)
    on_map = kwp[read.entries.intersects(shapely.box(0, 0, *grid.shape[::-1]))]
    capacity = MOST_KWP_PER_M2 * grid.pixel_m2 * grid.shape[0] * grid.shape[1]
    if len(on_map) >= MANY and on_map.median() > max(1000, 2 * capacity / len(on_map)):
        raise other_unit("W", read.power, kwp)
