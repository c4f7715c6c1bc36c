"""Which buildings each array lies on, and the totals of each building."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import shapely
from geopandas import GeoDataFrame, GeoSeries
from pandas import DataFrame, Series, concat

from pvlight.geo.georeference import Georeference
from pvlight.geo.vectors import Polygons, Vectors, intersections, read_named
from pvlight.inventory.summary import Findings

BUILDING_TYPES = {"building": "str", "zone": "str"}
_OFF = "(no building)"
_SUMS = {"arrays": 4, "area_m2": 4, "modules": 4, "kwp": 6, "kwh_per_year": 2}  # With their decimals.
# In an orthophoto, a roof leans and overhangs by up to about this far beyond its footprint.
_LEAN_M = 2
# No module fits on a narrower strip, so one over a party wall is the lean of the roof, if it is also under
# this share of the array's largest part.
_NARROWEST_M, _SMALL_SHARE = 1, 0.25
# A building just outside the map may have its roof inside. A file with none this near is refused.
_MARGIN_M = 500


class BuildingTotals(NamedTuple):
    """Each array's ``main`` building, and a ``table`` of the buildings with PV and of the arrays on none."""

    main: Series
    table: DataFrame
    findings: Findings


@dataclass(frozen=True, eq=False)
class Buildings:
    """The footprints by name, in the pixels of a grid."""

    footprints: GeoSeries
    pixel_m: float

    @classmethod
    def read(cls, source: Vectors, field: str, grid: Georeference) -> Self:
        pixel_m = grid.pixel_m2**0.5
        margin = int(_MARGIN_M / pixel_m)
        wider = grid.cropped((slice(-margin, grid.shape[0] + margin), slice(-margin, grid.shape[1] + margin)))
        polygons, names, _ = read_named(source, "--building-field", field, wider)
        named = Series([name or f"(no name {number})" for number, name in enumerate(names, 1)], dtype="str")
        return cls(_united(shapely.transform(polygons, lambda xy: xy - margin), named), pixel_m)

    def totals(self, arrays: GeoDataFrame, has_zones: bool, has_yields: bool) -> BuildingTotals:
        shares = self._shares(arrays.geometry.to_numpy())
        main = shares.drop_duplicates("array").set_index("array")["building"].reindex(range(len(arrays)))
        off = np.flatnonzero(main.isna())
        rows = concat([shares, DataFrame({"array": off, "building": _OFF, "share": 1.0})], ignore_index=True)
        own = arrays.iloc[rows["array"]].assign(arrays=1).set_axis(rows.index)
        amounts = [name for name in _SUMS if has_yields or name != "kwh_per_year"]
        parts = own[amounts].mul(rows["share"], axis=0)
        table = parts.groupby(rows["building"]).sum().round(_SUMS)
        if has_zones:
            by_zone = parts["area_m2"].groupby([rows["building"], own["zone"]], dropna=False).sum()
            largest = by_zone.sort_values(ascending=False).reset_index().drop_duplicates("building")
            table.insert(0, "zone", largest.set_index("building")["zone"].drop(_OFF, errors="ignore"))
        table = table.sort_index(key=lambda names: names == _OFF, kind="stable").reset_index()
        table = table.astype({name: "str" for name in BUILDING_TYPES if name in table})
        kwp_off = float(arrays["kwp"].iloc[off].sum())
        findings = Findings(
            buildings=int(shares["building"].nunique()),
            kwp_on_buildings=round(float(arrays["kwp"].sum()) - kwp_off, 6),
            kwp_off_buildings=round(kwp_off, 6),
        )
        return BuildingTotals(main.astype("str"), table, findings)

    def _shares(self, outlines: Polygons) -> DataFrame:
        """Return each ``array``'s ``share`` on each ``building``, the largest first. Its shares add up to 1.

        An array is on buildings if half of it lies within the lean of their footprints.
        """
        footprints, lean = self.footprints.to_numpy(), _LEAN_M / self.pixel_m
        arrays, near = shapely.STRtree(footprints).query(outlines, "dwithin", lean)
        pieces = intersections(outlines[arrays], footprints[near])
        pairs = DataFrame(
            {"array": arrays, "building": self.footprints.index[near], "share": shapely.area(pieces)}
        )
        largest, half = pairs.groupby("array")["share"].transform("max"), shapely.area(outlines)[arrays] / 2

        # The lean matters only for the arrays that have no half on one footprint.
        is_unsure, reached = (largest < half).to_numpy(), pieces.copy()
        grown = shapely.buffer(footprints[near[is_unsure]], lean, join_style="mitre")
        reached[is_unsure] = intersections(outlines[arrays[is_unsure]], grown)
        in_reach = _united(reached[is_unsure], Series(arrays[is_unsure])).area.reindex(arrays).to_numpy()
        is_on = ~is_unsure | (in_reach >= half)

        is_lean = (pairs["share"] < _SMALL_SHARE * largest).to_numpy(copy=True)
        is_lean[is_lean] = shapely.is_empty(
            shapely.buffer(pieces[is_lean], -0.49 * _NARROWEST_M / self.pixel_m)
        )
        pairs = pairs.assign(reached=shapely.area(reached))[is_on & ~is_lean]
        pairs = pairs.sort_values(["share", "reached"], ascending=False)
        # An array that touches no footprint has one row, for the building that reaches most of it.
        pairs = pairs[(pairs["share"] > 0) | ~pairs["array"].duplicated()].drop(columns="reached")
        return pairs.assign(
            share=(pairs["share"] / pairs.groupby("array")["share"].transform("sum")).fillna(1)
        )


def _united(shapes: Polygons, keys: Series) -> GeoSeries:
    """Return the union of the shapes of each key, so that no overlap counts twice."""
    by_key, is_repeated = GeoSeries(shapes, index=keys.array), keys.duplicated(keep=False).to_numpy()
    unions = GeoDataFrame(geometry=by_key[is_repeated]).dissolve(level=0).geometry
    return concat([by_key[~is_repeated], unions])
