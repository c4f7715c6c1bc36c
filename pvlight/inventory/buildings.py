"""Which buildings each array lies on, and the totals of each building."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import shapely
from geopandas import GeoDataFrame
from pandas import DataFrame, Series, concat

from pvlight.geo.clipping import Polygons, intersections
from pvlight.geo.georeference import Georeference
from pvlight.geo.vectors import Vectors, read_named

BUILDING_TYPES = {"building": "str", "zone": "str"}
_OFF = "(no building)"
_SUMS = {"arrays": 4, "area_m2": 4, "modules": 4, "kwp": 6, "kwh_per_year": 2}  # With their decimals.
# In an orthophoto, a roof leans and overhangs by up to about this far beyond its footprint.
_LEAN_M = 2
# No module fits on a narrower strip, so one that reaches over a party wall is the lean of the roof.
_NARROWEST_M = 1


@dataclass(frozen=True, eq=False)
class Buildings:
    """Footprints in the pixels of a grid. Polygons of one name are one building."""

    polygons: Polygons
    names: Series
    pixel_m: float

    @classmethod
    def read(cls, source: Vectors, field: str, grid: Georeference) -> Self:
        # A building just outside the map may have its roof inside.
        pixel_m = grid.pixel_m2**0.5
        margin = int(5 * _LEAN_M / pixel_m)
        wider = grid.cropped((slice(-margin, grid.shape[0] + margin), slice(-margin, grid.shape[1] + margin)))
        polygons, names, _ = read_named(source, "--building-field", field, wider)
        named = [name or f"(no name {number})" for number, name in enumerate(names, 1)]
        return cls(shapely.transform(polygons, lambda xy: xy - margin), Series(named, dtype="str"), pixel_m)

    def shares(self, outlines: Polygons) -> DataFrame:
        """Return each ``array``'s ``share`` on each ``building``, the largest first. Its shares add up to 1.

        An array is on buildings if half of it lies within the lean of their footprints.
        """
        lean, areas = _LEAN_M / self.pixel_m, shapely.area(outlines)
        arrays, near = shapely.STRtree(self.polygons).query(outlines, "dwithin", lean)
        pieces = intersections(outlines[arrays], self.polygons[near])
        inside = shapely.area(pieces)
        # The lean matters only for the arrays that lie mostly off the footprints.
        reached, is_off = inside.copy(), (np.bincount(arrays, inside, len(areas)) < areas / 2)[arrays]
        grown = shapely.buffer(self.polygons[near[is_off]], lean, join_style="mitre")
        reached[is_off] = shapely.area(intersections(outlines[arrays[is_off]], grown))
        is_on = (np.bincount(arrays, reached, len(areas)) >= areas / 2)[arrays]

        is_shared = np.bincount(arrays, inside > 0, len(areas))[arrays] > 1
        is_wide = inside > 0
        is_wide[is_shared] = ~shapely.is_empty(
            shapely.buffer(pieces[is_shared], -0.49 * _NARROWEST_M / self.pixel_m)
        )
        pairs = DataFrame(
            {"array": arrays, "building": self.names.iloc[near].array, "share": inside, "reached": reached}
        )
        pairs = pairs.assign(is_wide=is_wide)[is_on].sort_values(["share", "reached"], ascending=False)
        pairs = pairs[pairs["is_wide"] | ~pairs["array"].duplicated()]
        pairs = pairs.groupby(["array", "building"], as_index=False, sort=False)["share"].sum()
        # An array that touches no footprint has one row, for the building that reaches most of it.
        pairs["share"] = (pairs["share"] / pairs.groupby("array")["share"].transform("sum")).fillna(1)
        return pairs.sort_values("share", ascending=False, kind="stable")


def main_buildings(shares: DataFrame, count: int) -> Series:
    return shares.drop_duplicates("array").set_index("array")["building"].reindex(range(count)).astype("str")


def building_totals(
    arrays: GeoDataFrame, shares: DataFrame, has_zones: bool, has_yields: bool
) -> tuple[DataFrame, dict[str, Any]]:
    """Return a row for each building with PV and one for the arrays on none, and the summary's fields."""
    off = DataFrame(
        {"array": np.setdiff1d(np.arange(len(arrays)), shares["array"]), "building": _OFF, "share": 1.0}
    )
    rows = concat([shares, off], ignore_index=True)
    own = arrays.iloc[rows["array"]].assign(arrays=1).set_axis(rows.index)
    parts = own[[name for name in _SUMS if has_yields or name != "kwh_per_year"]].mul(rows["share"], axis=0)
    table = parts.groupby(rows["building"]).sum().round(_SUMS)
    if has_zones:
        by_zone = parts["area_m2"].groupby([rows["building"], own["zone"]], dropna=False).sum()
        largest = by_zone.sort_values(ascending=False).reset_index().drop_duplicates("building")
        table.insert(0, "zone", largest.set_index("building")["zone"].drop(_OFF, errors="ignore"))
    table = table.sort_index(key=lambda names: names == _OFF, kind="stable").reset_index()
    kwp_off = float(arrays["kwp"].iloc[off["array"]].sum())
    return table.astype({name: "str" for name in BUILDING_TYPES if name in table}), {
        "buildings": int(shares["building"].nunique()),
        "kwp_on_buildings": round(float(arrays["kwp"].sum()) - kwp_off, 6),
        "kwp_off_buildings": round(kwp_off, 6),
    }
