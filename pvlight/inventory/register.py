"""Holding a map against a register of plants: what both have, what differs in size, and what one lacks."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from geopandas import GeoDataFrame, GeoSeries
from numpy.typing import NDArray
from pandas import DataFrame, Series, concat

from pvlight.errors import InputError
from pvlight.geo.exports import position_fields
from pvlight.geo.georeference import CRS, Georeference, parse_crs
from pvlight.geo.places import coordinate_columns, numbers_in, place
from pvlight.geo.vector_files import as_text
from pvlight.geo.vectors import (
    Polygons,
    Vectors,
    named_field,
    near_pairs,
    read_source,
    source_name,
    text_fields,
)
from pvlight.inventory.array_files import POSITION_TYPES, read_table
from pvlight.inventory.arrays import ground_around, with_own_fields
from pvlight.inventory.buildings import Buildings
from pvlight.inventory.matching import REACH_M, Candidates, Matches
from pvlight.inventory.searched import SearchedGround

STATUSES = ("matched", "other_size", "not_seen", "not_searched", "unregistered")
_FIGURES = dict.fromkeys(["register_kwp", "seen_kwp", "difference_kwp", "area_m2", "distance_m"], "float")
_COLUMNS = [
    "status",
    "plant",
    *_FIGURES,
    "array",
    "arrays",
    "building",
    "not_searched_because",
    *POSITION_TYPES,
]
_NO_POSITION, _AT_CENTRE, _OUTSIDE = (
    "it has no position",
    "it is placed at a centre",
    "its ground was not searched",
)

# Old and new modules differ from the stock's mean by up to a third, and outlines err too. So a plant has
# another size only if it is off by over this factor, and by over this many kWp.
_SIZE_FACTOR, _SIZE_KWP = 1.5, 1
# Entries whose address is unknown or withheld get the point of their town's centre. This many at one point
# may still share a roof, if it has the PV for half of their power. That many do not.
_MAYBE_CENTRE, _SURELY_CENTRE = 3, 10
# One module has more than this, and no ground holds more than that for each square metre.
_LEAST_KWP, _MOST_KWP_PER_M2 = 0.1, 0.25
# The plants among and around polygons that come without imagery count as searched for, up to this far out.
_AROUND_POLYGONS_M = 50
# The ids of a solar park's tables would not fit in a spreadsheet's cell.
_MAX_IDS = 500


class Comparison(NamedTuple):
    """The arrays' ``fields`` from the register, the ``table`` of register.csv, and the summary's field."""

    fields: DataFrame
    table: DataFrame
    findings: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Register:
    """The entries of a register.

    Attributes:
        entries: Each one's name as ``plant``, its ``register_kwp`` if that is known, and its point or
            polygon in the pixels of a grid, or None.
        fields: Their own fields, as text.
        power: What messages call the field of the powers.
    """

    entries: GeoDataFrame
    fields: DataFrame
    power: str
    pixel_m: float

    @classmethod
    def read(cls, source: Vectors, field: str, grid: Georeference, crs: str | None = None) -> Self:
        """Read points, polygons or a table, whose ``field`` holds kWp. ``crs`` replaces its own system."""
        name = source_name(source)
        features = read_source(source, grid.crs, all_fields=True)
        powers = named_field(features, "--register-field", field, name)
        if features.empty:
            raise InputError(f"{name} has no entry. Give a register with a row for each plant.")
        columns = coordinate_columns(features, name)
        kwp, *coordinates = numbers_in([powers, *(features[one] for one in columns)], name)
        given_crs = parse_crs(crs, "--register-crs") if crs else None
        shapes = place(features, coordinates, grid, given_crs, name, "--register-crs")

        fields = text_fields(features).drop(columns=[field, *columns])
        plants = as_text(Series(features.index + 1))
        if ids := [one for one in fields if one.lower() == "id"]:
            plants = fields.pop(ids[0]).fillna("(no id " + plants + ")")
        entries = GeoDataFrame(
            {"plant": plants, "register_kwp": kwp.where(kwp.between(0, 1e12, "neither"))}, geometry=shapes
        )
        register = cls(entries, fields, f"The field {field} of {name}", grid.pixel_m2**0.5)
        register._check_powers(grid)
        return register

    def to_dict(self) -> dict[str, Any]:
        return vars(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(**stored)

    def likely_unseen(
        self, outlines: Polygons, searched: SearchedGround, count: int = 50
    ) -> NDArray[np.object_]:
        """Return the points of the largest plants that have no array nearby, which are worth a picture."""
        entries = self.entries[searched.covers(self._shapes)]
        has_array, _ = near_pairs(entries.geometry.to_numpy(), outlines, REACH_M / 4 / self.pixel_m)
        unseen = entries.drop(entries.index[has_array]).nlargest(count, "register_kwp")
        return shapely.point_on_surface(unseen.geometry.to_numpy())

    def match(
        self,
        arrays: GeoDataFrame,
        buildings: Buildings | None,
        searched: SearchedGround | None,
        grid: Georeference,
        crs: CRS,
    ) -> Comparison:
        """Match the entries to the ``arrays`` of a map that will be in ``crs``."""
        arrays, shapes = arrays.reset_index(drop=True), self._shapes
        outlines = arrays.geometry.to_numpy()
        assumed = arrays["kwp"].sum() / arrays["area_m2"].sum() if arrays["kwp"].any() else _MOST_KWP_PER_M2
        of_entries, of_arrays, is_at_centre = self._matched(outlines, buildings, grid, assumed)
        is_cut = np.zeros(len(arrays), bool)
        if searched:
            is_cut = _reach_edge(outlines, searched)
        plants = _plants(
            self.entries.assign(match=of_entries), arrays.assign(match=of_arrays, is_cut=is_cut), assumed
        )
        sure = plants[plants["is_sure"]]
        implied = sure["register_kwp"].sum() / sure["area_m2"].sum() if len(sure) else None

        ground = searched or ground_around(outlines, grid, _AROUND_POLYGONS_M)
        is_outside = (of_entries < 0) & ~ground.covers(shapes)
        reasons = np.select(
            [self.entries.geometry.isna(), is_outside, is_at_centre], [_NO_POSITION, _OUTSIDE, _AT_CENTRE], ""
        )
        rows = concat(
            [self._rows(plants, of_entries, reasons), _unregistered(arrays[of_arrays < 0])], ignore_index=True
        )
        table = _table(rows, arrays, implied or assumed, buildings, grid, crs)
        fields = plants[["status", "plant"]].reindex(of_arrays).reset_index(drop=True)
        statuses = as_text(fields["status"]).fillna("unregistered")
        return Comparison(
            DataFrame({"register_status": statuses, "plant": as_text(fields["plant"])}),
            with_own_fields(table, self.fields, _COLUMNS),
            {"register": _figures(table, implied)},
        )

    @property
    def _shapes(self) -> NDArray[np.object_]:
        """The entries' shapes, which are empty where they have no position."""
        return self.entries.geometry.fillna(shapely.Point()).to_numpy()

    def _check_powers(self, grid: Georeference) -> None:
        """Refuse what cannot be kWp, before a long run."""
        kwp = self.entries["register_kwp"].dropna()
        if kwp.empty:
            raise InputError(
                f"{self.power} holds no power. Give --register-field the field with each plant's kWp."
            )
        if kwp.median() < _LEAST_KWP:
            raise self._other_unit("MW")
        kwp = kwp[self.entries.intersects(shapely.box(0, 0, *grid.shape[::-1]))]
        capacity = _MOST_KWP_PER_M2 * grid.pixel_m2 * grid.shape[0] * grid.shape[1]
        if len(kwp) >= _SURELY_CENTRE and kwp.median() > max(1000, 2 * capacity / len(kwp)):
            raise self._other_unit("W")

    def _other_unit(self, unit: str) -> InputError:
        cure = "Divide it by 1,000" if unit == "W" else "Multiply it by 1,000"
        return InputError(
            f"{self.power} seems to be in {unit}, where kWp is meant: its median is "
            f"{self.entries['register_kwp'].median():,g}. {cure}, or give --register-field a field in kWp."
        )

    def _matched(
        self, outlines: Polygons, buildings: Buildings | None, grid: Georeference, kwp_per_m2: float
    ) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.bool_]]:
        """Return the match of each entry and of each array, or -1, and which entries are at a centre."""
        shapes, outlines = _in_metres(self._shapes, grid), _in_metres(outlines, grid)
        placed = np.flatnonzero(~shapely.is_empty(shapes))
        # Entries with the same position are one site.
        positions = shapely.bounds(shapes[placed]).round(1)
        _, firsts, site_of = np.unique(positions, return_index=True, return_inverse=True, axis=0)
        site_of = site_of.ravel()
        counts = np.bincount(site_of)
        kwp = np.bincount(site_of, self.entries["register_kwp"].to_numpy()[placed]).astype(float)
        is_centre = counts >= _SURELY_CENTRE
        matches = Matches(np.full(len(counts), -1), np.full(len(outlines), -1))
        if len(outlines):
            if buildings:
                buildings = replace(buildings, footprints=_in_metres(buildings.footprints, grid), pixel_m=1)
            candidates = Candidates.of(shapes[placed[firsts]], kwp, outlines, buildings)
            self._check_unit(candidates, kwp_per_m2)
            matches = candidates.match(kwp_per_m2, is_centre)
        areas_m2 = np.bincount(matches.of_arrays + 1, shapely.area(outlines), 1)[matches.of_sites + 1]
        lacks_arrays = (matches.of_sites < 0) | (areas_m2 * kwp_per_m2 < kwp / 2)
        is_centre |= (counts >= _MAYBE_CENTRE) & lacks_arrays
        if (matches.of_sites[is_centre] >= 0).any():
            matches = candidates.match(kwp_per_m2, is_centre)
        of_entries, is_at_centre = np.full(len(shapes), -1), np.zeros(len(shapes), bool)
        of_entries[placed], is_at_centre[placed] = matches.of_sites[site_of], is_centre[site_of]
        return of_entries, matches.of_arrays, is_at_centre

    def _check_unit(self, candidates: Candidates, kwp_per_m2: float) -> None:
        """Refuse powers that fit the arrays far better in another unit."""
        least = 2 * candidates.fitting(kwp_per_m2)
        if candidates.fitting(kwp_per_m2 / 1000) > least:
            raise self._other_unit("MW")
        # A solar park in kWp also fits one of its tables in W, but then the map has that much PV in all.
        in_reach = np.nansum(candidates.kwp[candidates.links["site"].unique()])
        if (
            candidates.fitting(kwp_per_m2 * 1000) > least
            and in_reach > 3 * kwp_per_m2 * candidates.areas_m2.sum()
        ):
            raise self._other_unit("W")

    def _rows(self, plants: DataFrame, of_entries: NDArray[np.intp], reasons: NDArray[np.str_]) -> DataFrame:
        """Return a row for each entry. Those of one match share its area in proportion to their power."""
        own = plants.reindex(of_entries).reset_index(drop=True)
        shares = (self.entries["register_kwp"] / own["register_kwp"]).fillna(1 / own["entries"])
        status = np.select(
            [reasons != "", of_entries < 0], ["not_searched", "not_seen"], own["status"].to_numpy(object)
        )
        return DataFrame(self.entries).assign(
            status=status,
            area_m2=(shares * own["area_m2"]).mask(status == "not_seen", 0),
            largest=own["largest"],
            arrays=own["arrays"],
            seen=own["seen"],
            not_searched_because=reasons,
        )


def read_register_table(path: Path) -> DataFrame:
    return read_table(path, _FIGURES | POSITION_TYPES)


def _in_metres(shapes: NDArray[np.object_], grid: Georeference) -> NDArray[np.object_]:
    step = grid.upright_step()
    return shapely.transform(shapes, lambda xy: xy @ step.T)


def _reach_edge(outlines: Polygons, searched: SearchedGround) -> NDArray[np.bool_]:
    """Return which outlines may go on beyond the searched ground."""
    edges = shapely.get_parts(shapely.boundary(shapely.get_parts(searched.area)))
    cut, _ = near_pairs(outlines, edges, 1 / searched.grid.pixel_m2**0.5)
    return np.isin(np.arange(len(outlines)), cut)


def _plants(entries: DataFrame, arrays: GeoDataFrame, assumed_kwp_per_m2: float) -> DataFrame:
    """Return a row for each match, with its status. One ``is_sure`` if both sizes are known and agree."""
    entries = entries[entries["match"] >= 0].sort_values("register_kwp", ascending=False, kind="stable")
    arrays = arrays[arrays["match"] >= 0].sort_values("area_m2", ascending=False, kind="stable")
    by_entry, by_array = entries.groupby("match"), DataFrame(arrays).reset_index(names="row").groupby("match")
    is_known = by_entry["register_kwp"].count() == by_entry.size()
    plants = DataFrame(
        {
            "plant": by_entry["plant"].first(),
            "entries": by_entry.size(),
            "register_kwp": by_entry["register_kwp"].sum().where(is_known),
            "area_m2": by_array["area_m2"].sum(),
            "largest": by_array["row"].first(),
            "arrays": as_text(arrays["id"]).groupby(arrays["match"]).agg(_joined),
        }
    )
    by_match = arrays.sort_values("match")
    plants["seen"] = (
        shapely.geometrycollections(by_match.geometry.to_numpy(), indices=by_match["match"])
        if len(plants)
        else None
    )
    is_cut = by_array["is_cut"].any()
    ratios = (plants["register_kwp"] / plants["area_m2"])[is_known & ~is_cut]
    # What was assumed counts as three plants, so that a few alone cannot vouch for their own size.
    seen_kwp = plants["area_m2"] * np.median([*ratios, *[assumed_kwp_per_m2] * 3])
    is_larger = seen_kwp > np.maximum(
        plants["register_kwp"] * _SIZE_FACTOR, plants["register_kwp"] + _SIZE_KWP
    )
    is_smaller = plants["register_kwp"] > np.maximum(seen_kwp * _SIZE_FACTOR, seen_kwp + _SIZE_KWP)
    plants["status"] = np.where(is_larger | (is_smaller & ~is_cut), "other_size", "matched")
    return plants.assign(is_sure=is_known & ~is_larger & ~is_smaller)


def _joined(ids: Series) -> str:
    listed = "; ".join(ids.to_numpy()[:_MAX_IDS])
    return f"{listed}; …" if len(ids) > _MAX_IDS else listed


def _unregistered(arrays: GeoDataFrame) -> DataFrame:
    rows = {"status": "unregistered", "area_m2": arrays["area_m2"], "largest": arrays.index}
    return DataFrame(rows).assign(arrays=as_text(arrays["id"]), geometry=arrays.geometry)


def _table(
    rows: DataFrame,
    arrays: GeoDataFrame,
    kwp_per_m2: float,
    buildings: Buildings | None,
    grid: Georeference,
    crs: CRS,
) -> DataFrame:
    """Value the rows' areas, and give them their positions and buildings."""
    shapes = rows["geometry"].to_numpy()
    table = rows.assign(
        seen_kwp=rows["area_m2"] * kwp_per_m2, array=rows["largest"].map(as_text(arrays["id"]))
    )
    table["difference_kwp"] = table["seen_kwp"] - table["register_kwp"].mask(
        rows["status"] == "unregistered", 0
    )
    seen = rows["seen"].astype(object).where(rows["seen"].notna(), None).to_numpy()
    table["distance_m"] = shapely.distance(_in_metres(shapes, grid), _in_metres(seen, grid)).round(1)
    if buildings:
        shares = buildings.shares(arrays.geometry.to_numpy()).drop_duplicates("array")
        table["building"] = rows["largest"].map(shares.set_index("array")["building"]).map(buildings.names)
    points = GeoSeries(grid.project(shapely.point_on_surface(shapes), crs), crs=crs)
    points = points.where(np.isfinite(points.bounds).all(axis=1))
    table = table.join(
        position_fields(points, grid.placed, "The longitudes and latitudes of the register's table")
    )
    table = table[[name for name in _COLUMNS if name in table]]
    texts = {name: as_text(table[name]) for name in table if name not in _FIGURES | POSITION_TYPES}
    return table.assign(**texts).astype(_FIGURES).round({"seen_kwp": 2, "difference_kwp": 2, "area_m2": 3})


def _figures(table: DataFrame, kwp_per_m2: float | None) -> dict[str, Any]:
    """Return the summary's field ``register``."""
    rows = {status: table[table["status"] == status] for status in STATUSES}
    searched = table[table["status"] != "not_searched"]
    return {
        **{status: len(own) for status, own in rows.items()},
        "wp_per_m2": round(1000 * float(kwp_per_m2), 1) if kwp_per_m2 else None,
        "without_position": int((table["not_searched_because"] == _NO_POSITION).sum()),
        "at_centre": int((table["not_searched_because"] == _AT_CENTRE).sum()),
        "registered_kwp": round(float(searched["register_kwp"].sum()), 2),
        "unregistered_kwp": round(float(rows["unregistered"]["seen_kwp"].sum()), 2),
        "not_seen_kwp": round(float(rows["not_seen"]["register_kwp"].sum()), 2),
        "other_size_kwp": round(float(rows["other_size"]["difference_kwp"].sum()), 2),
    }
