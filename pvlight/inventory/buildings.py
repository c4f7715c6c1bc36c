"""Which buildings each array lies on, and the list of buildings with their totals."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from geopandas import GeoDataFrame, GeoSeries
from numpy.typing import NDArray
from pandas import DataFrame, Series, concat

from pvlight.errors import InputError, listed, warn
from pvlight.geo.exports import position_fields
from pvlight.geo.georeference import CRS, Georeference
from pvlight.geo.vector_files import as_text
from pvlight.geo.vectors import Polygons, Vectors, intersections, near_pairs, read_near, source_name
from pvlight.inventory.array_files import POSITION_TYPES, read_table
from pvlight.inventory.arrays import with_own_fields
from pvlight.inventory.summary import Findings

_SUMS = {"arrays": 4, "area_m2": 4, "modules": 4, "kwp": 6, "kwh_per_year": 2}  # With their decimals.
_COLUMNS = ["building", "zone", *_SUMS, "register_status", "plants", "register_kwp", *POSITION_TYPES]
# A building takes the first of these that one of its arrays has.
_REGISTER_STATUSES = ["unregistered", "other_size", "matched"]
# In an orthophoto, a roof leans and overhangs by up to about this far beyond its footprint.
_LEAN_M = 2
# No module fits on a narrower strip, so one over a party wall is the lean of the roof, if it is also under
# this share of the array's largest part.
_NARROWEST_M, _SMALL_SHARE = 1, 0.25
# A building just outside the map may have its roof inside. A file with none this near is refused.
_MARGIN_M = 500
# A house and its sheds lie closer together than this.
_SCATTERED_M = 100
# A farm or a school may have this many scattered footprints. A name that has more is a kind of building.
_MOST_SITES = 3


class BuildingTotals(NamedTuple):
    """The arrays' field ``building``, and a ``table`` of the buildings with PV and of the arrays on none."""

    fields: DataFrame
    table: DataFrame
    findings: Findings


@dataclass(frozen=True, eq=False)
class Buildings:
    """The buildings near a grid, in the order of their names.

    Attributes:
        fields: Their own fields as text, by their number. A stored map has only those of buildings with PV.
    """

    names: Series
    footprints: Polygons
    fields: DataFrame
    pixel_m: float

    @classmethod
    def read(cls, source: Vectors, field: str, grid: Georeference) -> Self:
        pixel_m = grid.pixel_m2**0.5
        margin = int(_MARGIN_M / pixel_m)
        wider = grid.cropped((slice(-margin, grid.shape[0] + margin), slice(-margin, grid.shape[1] + margin)))
        polygons, fields = read_near(source, "--building-field", field, wider)
        polygons = shapely.transform(polygons, lambda xy: xy - margin)
        given = fields[field].where(fields[field].str.strip() != "")
        names = given.where(given.notna(), [f"(no name {row + 1})" for row in fields.index])
        footprints = _united(polygons, names).sort_index()
        if kinds := _kinds_among(given, footprints, pixel_m, f"The field {field} of {source_name(source)}"):
            names = names.mask(names.isin(kinds), [f"{name} ({row + 1})" for row, name in names.items()])
            footprints = _united(polygons, names).sort_index()
        if field == "building":
            fields = fields.drop(columns=field)
        firsts = fields.set_axis(names.array)[~names.duplicated().to_numpy()].loc[footprints.index]
        return cls(
            as_text(Series(footprints.index)), footprints.to_numpy(), firsts.reset_index(drop=True), pixel_m
        )

    def to_dict(self) -> dict[str, Any]:
        table = GeoDataFrame({"building": self.names}, geometry=self.footprints)
        return {"footprints": table, "fields": self.fields, "pixel_m": self.pixel_m}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        table = stored["footprints"]
        return cls(table["building"], table.geometry.to_numpy(), stored["fields"], stored["pixel_m"])

    def near(self, area: shapely.Geometry) -> Self:
        """Return the buildings that an array in ``area`` may lie on."""
        kept = np.sort(near_pairs(self.footprints, np.array([area]), 2 * _LEAN_M / self.pixel_m)[0])
        fields = self.fields.loc[self.fields.index.intersection(kept)]
        fields = fields.set_axis(np.searchsorted(kept, fields.index))
        return type(self)(
            self.names.iloc[kept].reset_index(drop=True), self.footprints[kept], fields, self.pixel_m
        )

    def with_fields_of(self, names: Series) -> Self:
        """Drop the own fields of all buildings but these. A cadastre's may name the owners."""
        return replace(self, fields=self.fields[self.names.isin(names).to_numpy()[self.fields.index]])

    @property
    def lacks_fields(self) -> bool:
        return len(self.fields) < len(self.names) and len(self.fields.columns) > 0

    def totals(
        self, arrays: GeoDataFrame, grid: Georeference, crs: CRS, register: DataFrame | None = None
    ) -> BuildingTotals:
        """List the buildings with PV, with what ``arrays`` and the ``register``'s table say of each."""
        shares = self.shares(arrays.geometry.to_numpy())
        main = shares.drop_duplicates("array").set_index("array")["building"].reindex(range(len(arrays)))
        off, no_building = np.flatnonzero(main.isna()), len(self.names)
        rows = concat(
            [shares, DataFrame({"array": off, "building": no_building, "share": 1.0})], ignore_index=True
        )
        own = arrays.iloc[rows["array"]].assign(arrays=1).set_axis(rows.index)
        parts = own[[name for name in _SUMS if name in own]].mul(rows["share"], axis=0)
        table = parts.groupby(rows["building"]).sum().round(_SUMS)
        on = table.index.drop(no_building, errors="ignore")

        table["building"] = as_text(self.names.reindex(table.index, fill_value=self._name_for_none()))
        if "zone" in arrays:
            by_zone = parts["area_m2"].groupby([rows["building"], own["zone"]], dropna=False).sum()
            largest = by_zone.sort_values(ascending=False).reset_index().drop_duplicates("building")
            table["zone"] = as_text(largest.set_index("building")["zone"].loc[on])
        if "register_status" in arrays:
            ranks = own["register_status"].map(_REGISTER_STATUSES.index).groupby(rows["building"]).min()
            table["register_status"] = as_text(ranks.loc[on].map(dict(enumerate(_REGISTER_STATUSES))))
        if register is not None:
            plants = register.dropna(subset="plant").groupby("building")
            table["plants"] = as_text(table["building"].map(plants["plant"].agg("; ".join)))
            table["register_kwp"] = table["building"].map(plants["register_kwp"].sum(min_count=1).round(6))
        table = table.join(self._positions(on.to_numpy(int), grid, crs))
        table = table[[name for name in _COLUMNS if name in table]]
        table = with_own_fields(table, self.fields, taken=_COLUMNS).reset_index(drop=True)
        if self.lacks_fields and len(added := on.difference(self.fields.index)):
            warn(
                f"{len(added):,} building(s) had no PV when the footprints were read, so their own fields "
                "are empty. Give --buildings again to fill them."
            )

        kwp_off = float(arrays["kwp"].iloc[off].sum())
        findings = Findings(
            buildings=len(on),
            kwp_on_buildings=round(float(arrays["kwp"].sum()) - kwp_off, 6),
            kwp_off_buildings=round(kwp_off, 6),
        )
        return BuildingTotals(DataFrame({"building": as_text(main.map(self.names))}), table, findings)

    def shares(self, outlines: Polygons) -> DataFrame:
        """Return each ``array``'s ``share`` on each ``building``, the largest first. Its shares add up to 1.

        An array is on buildings if half of it lies within the lean of their footprints.
        """
        footprints, lean = self.footprints, _LEAN_M / self.pixel_m
        arrays, near = near_pairs(outlines, footprints, lean)
        pieces = intersections(outlines[arrays], footprints[near])
        pairs = DataFrame({"array": arrays, "building": near, "share": shapely.area(pieces)})
        largest, half = pairs.groupby("array")["share"].transform("max"), shapely.area(outlines)[arrays] / 2

        # The lean matters only for the arrays that have no half on one footprint.
        is_unsure, reached = (largest < half).to_numpy(), pieces.copy()
        leaning, of_pair = np.unique(near[is_unsure], return_inverse=True)
        grown = shapely.buffer(footprints[leaning], lean, join_style="mitre")
        reached[is_unsure] = intersections(outlines[arrays[is_unsure]], grown[of_pair])
        in_reach = _united(reached[is_unsure], Series(arrays[is_unsure])).area.reindex(arrays).to_numpy()
        is_on = ~is_unsure | (in_reach >= half)

        is_lean = (pairs["share"] < _SMALL_SHARE * largest).to_numpy(copy=True)
        is_lean[is_lean] = shapely.is_empty(
            shapely.buffer(pieces[is_lean], -0.49 * _NARROWEST_M / self.pixel_m)
        )
        pairs = pairs.assign(reached=shapely.area(reached))[is_on & ~is_lean]
        pairs = pairs.sort_values(["share", "reached", "building"], ascending=[False, False, True])
        # An array that touches no footprint has one row, for the building that reaches most of it.
        pairs = pairs[(pairs["share"] > 0) | ~pairs["array"].duplicated()].drop(columns="reached")
        return pairs.assign(
            share=(pairs["share"] / pairs.groupby("array")["share"].transform("sum")).fillna(1)
        )

    def _positions(self, buildings: NDArray[np.intp], grid: Georeference, crs: CRS) -> DataFrame:
        inside = grid.project(shapely.point_on_surface(self.footprints[buildings]), crs)
        what = "The buildings' longitudes and latitudes"
        return position_fields(GeoSeries(inside, buildings, crs=crs), grid.placed, what)

    def _name_for_none(self) -> str:
        name = "(no building)"
        while (self.names == name).any():
            name = f"({name})"
        return name


def read_buildings_table(path: Path) -> DataFrame:
    return read_table(path, dict.fromkeys([*_SUMS, "register_kwp"], "float") | POSITION_TYPES)


def _kinds_among(names: Series, footprints: GeoSeries, pixel_m: float, what: str) -> list[str]:
    """Return the names that are kinds of building, such as OpenStreetMap's ``yes``, unless most are."""
    counts = names[~names.index.duplicated()].value_counts()
    shared = footprints.loc[counts.index[counts > 1]].to_numpy()
    parts, owners = shapely.get_parts(shared, return_index=True)
    largest_part = Series(shapely.minimum_bounding_radius(parts)).groupby(owners).max().to_numpy()
    gaps_m = 2 * (shapely.minimum_bounding_radius(shared) - largest_part) * pixel_m
    scattered = counts[counts > 1][gaps_m > _SCATTERED_M]
    has_one_name = len(counts) == 1 and len(shared) == 1 and (len(parts) > 1 or counts.iloc[0] > 2)
    if has_one_name or scattered.sum() > counts.sum() / 2:
        raise InputError(
            f"{what} names nothing: {counts.iloc[0]:,} footprints are called {counts.index[0]!r}. Give "
            "--building-field a field that differs from building to building, such as an id."
        )
    kinds, sites = scattered.index[scattered > _MOST_SITES], scattered.index[scattered <= _MOST_SITES]
    if len(kinds):
        warn(
            f"{what} gives many footprints that lie far apart the name {listed(kinds)}, which names nothing. "
            "Each is a building of its own, with the number of its feature after that name."
        )
    if len(sites):
        warn(
            f"{what} gives footprints that lie far apart the same name: {listed(sites)}. Each name is one "
            "row of the list of buildings."
        )
    return kinds.tolist()


def _united(shapes: Polygons, keys: Series) -> GeoSeries:
    """Return the union of the shapes of each key, so that no overlap counts twice."""
    by_key, is_repeated = GeoSeries(shapes, index=keys.array), keys.duplicated(keep=False).to_numpy()
    unions = GeoDataFrame(geometry=by_key[is_repeated]).dissolve(level=0).geometry
    return concat([by_key[~is_repeated], unions]) if len(unions) else by_key
