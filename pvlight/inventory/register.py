"""Holding a map against a register of plants: what both have, what differs in size, and what one lacks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, Series, concat

from pvlight.errors import warn, warn_each
from pvlight.geo.georeference import CRS, Georeference
from pvlight.geo.places import positions
from pvlight.geo.vector_files import as_text
from pvlight.geo.vectors import Polygons, Vectors, near_pairs
from pvlight.inventory.array_files import POSITION_TYPES, read_table
from pvlight.inventory.arrays import ground_around, with_own_fields
from pvlight.inventory.buildings import Buildings
from pvlight.inventory.entries import MANY, MOST_KWP_PER_M2, common_shift, other_unit, read_entries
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
    "not_compared_because",
    *POSITION_TYPES,
]
_NO_POSITION, _AT_CENTRE = "it has no position", "it is placed at a centre"
_OUTSIDE = "its ground was not searched, or only in part"
_NO_POWER, _CUT = "a power is missing", "the edge of the searched ground cuts its arrays"

# Old and new modules differ from the stock's mean by up to a third, and outlines err too. So a plant has
# another size only if it is off by over this factor, and by over this many kWp.
_SIZE_FACTOR, _SIZE_KWP = 1.5, 1
# Entries whose address is unknown or withheld get the point of their town's centre. This many at one point
# may still share a roof, if it has the PV for half of their power. That many need the PV for all of it.
_MAYBE_CENTRE, _LIKELY_CENTRE = 3, 10
# Seen from above, a stock of plants has a power for each square metre between that of thin film on a flat
# roof and that of new modules on a steep one.
_LEAST_KWP_PER_M2, _HIGHEST_KWP_PER_M2 = 0.08, 0.28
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
        power, position: What messages call the field of the powers, and the source of the positions.
    """

    entries: GeoDataFrame
    fields: DataFrame
    power: str
    position: str
    pixel_m: float

    @classmethod
    def read(cls, source: Vectors, field: str, grid: Georeference, crs: str | None = None) -> Self:
        """Read points, polygons or a table, whose ``field`` holds kWp. ``crs`` replaces its own system."""
        return cls(*read_entries(source, field, grid, crs), grid.pixel_m2**0.5)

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
        dropped: Polygons,
    ) -> Comparison:
        """Match the entries to the ``arrays`` of a map that will be in ``crs``.

        The outlines that the map found and ``dropped`` can belong to an entry, but are never unregistered.
        """
        count = len(arrays)
        assumed = arrays["kwp"].sum() / arrays["area_m2"].sum() if arrays["kwp"].any() else MOST_KWP_PER_M2
        arrays = _with_dropped(arrays, dropped, grid)
        outlines = arrays.geometry.to_numpy()
        shapes = self._aligned(outlines, grid, assumed)
        of_entries, of_arrays, is_at_centre = self._matched(shapes, outlines, buildings, grid, assumed)
        is_cut = np.zeros(len(arrays), bool)
        if searched:
            is_cut = _reach_edge(outlines, searched)
        plants = _plants(self.entries.assign(match=of_entries), arrays.assign(match=of_arrays, is_cut=is_cut))
        usual = self._usual_kwp_per_m2(plants, assumed)
        plants = _with_statuses(plants, usual or assumed)
        of_entries[~np.isin(of_entries, plants.index)] = -1
        sure = plants[plants["is_sure"]]
        implied = sure["register_kwp"].sum() / sure["area_m2"].sum() if usual and len(sure) else None

        ground = searched or ground_around(outlines, grid, _AROUND_POLYGONS_M)
        distances_m = _distances_m(shapes, plants["seen"].reindex(of_entries), grid)
        is_outside = of_entries < 0
        is_outside[is_outside] = ~_were_searched(shapes[is_outside], ground, distances_m)
        reasons = np.select(
            [self.entries.geometry.isna(), is_outside, is_at_centre], [_NO_POSITION, _OUTSIDE, _AT_CENTRE], ""
        )
        of_arrays = of_arrays[:count]
        unregistered = _unregistered(arrays[:count][of_arrays < 0])
        rows = self._rows(plants, of_entries, reasons).assign(distance_m=distances_m, geometry=shapes)
        rows = concat([rows, unregistered], ignore_index=True)
        table = _table(rows, arrays, implied or assumed, buildings, grid, crs)
        fields = plants[["status", "plant"]].reindex(of_arrays).reset_index(drop=True)
        statuses = as_text(fields["status"]).fillna("unregistered")
        figures = _figures(table, implied)
        if usual:  # Otherwise the powers are the cause, which has been said.
            warn_each(self._cautions(figures))
        return Comparison(
            DataFrame({"register_status": statuses, "plant": as_text(fields["plant"])}),
            with_own_fields(table, self.fields, _COLUMNS),
            {"register": figures},
        )

    @property
    def _shapes(self) -> NDArray[np.object_]:
        """The entries' shapes, which are empty where they have no position."""
        return self.entries.geometry.fillna(shapely.Point()).to_numpy()

    def _aligned(self, outlines: Polygons, grid: Georeference, kwp_per_m2: float) -> NDArray[np.object_]:
        """Return the entries' shapes, without any shift that they share."""
        shapes, areas_m2 = self._shapes, self.entries["register_kwp"].to_numpy() / kwp_per_m2
        shift_m = common_shift(_in_metres(shapes, grid), areas_m2, _in_metres(outlines, grid))
        if shift_m is None:
            return shapes
        warn(
            f"{self.position} are all about {np.hypot(*shift_m):.0f} m off the arrays, and are moved by that "
            "much, also in register.csv. The usual cause is another datum, which --register-crs sets."
        )
        step = np.linalg.solve(grid.upright_step(), shift_m)
        return shapely.transform(shapes, lambda xy: xy + step)

    def _usual_kwp_per_m2(self, plants: DataFrame, assumed: float) -> float | None:
        """Return the median of the ``plants``, or None if no modules can have that."""
        ratios = (plants["register_kwp"] / plants["area_m2"])[~plants["is_cut"] & plants["is_kept"]].dropna()
        # What was assumed counts as three plants, so that a few alone cannot vouch for their own size.
        usual = float(np.median([*ratios, *[assumed] * 3]))
        lowest, highest = min(_LEAST_KWP_PER_M2, assumed / 1.25), max(_HIGHEST_KWP_PER_M2, assumed * 1.25)
        if lowest <= usual <= highest:
            return usual
        causes = "the outlines are far too large"
        if usual > highest:
            causes = "the register also lists batteries or repeats entries, or the outlines are far too small"
        warn(
            f"{self.power} gives {1000 * ratios.median():,.0f} Wp for each m² of PV, where plants have "
            f"{1000 * lowest:.0f} to {1000 * highest:.0f}. Either it is not the modules' kWp, or {causes}. "
            f"The map's own {1000 * assumed:.0f} Wp/m² are used, which --tilt and --module-wp set."
        )
        return None

    def _cautions(self, figures: dict[str, Any]) -> Iterator[str]:
        """Yield the reasons why many of the unregistered arrays may be in the register after all."""
        if figures["unregistered"] < MANY:
            return
        sought = figures["matched"] + figures["other_size"] + figures["not_seen"]
        unplaced = figures["without_position"] + figures["at_centre"]
        if len(self.entries) - unplaced >= MANY and (not sought or figures["matched"] < sought / 2):
            yield (
                f"{self.position} may be shifted or rounded: only {figures['matched']:,} of the {sought:,} "
                "entries on searched ground find arrays of their size. Check their coordinate system, which "
                "--register-crs sets, and that the plants are older than the imagery."
            )
        if unplaced >= MANY and figures["unplaced_kwp"] > figures["unregistered_kwp"] / 4:
            yield (
                f"{self.position} give {unplaced:,} entries with {figures['unplaced_kwp']:,.0f} kWp no "
                "position, or one that many share. Their arrays count as unregistered, so that total may be "
                "far too high. Give each plant's own position, for example by geocoding its address."
            )

    def _matched(
        self,
        shapes: NDArray[np.object_],
        outlines: Polygons,
        buildings: Buildings | None,
        grid: Georeference,
        kwp_per_m2: float,
    ) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.bool_]]:
        """Return the match of each entry and of each array, or -1, and which entries are at a centre."""
        shapes, outlines = _in_metres(shapes, grid), _in_metres(outlines, grid)
        placed = np.flatnonzero(~shapely.is_empty(shapes))
        # Entries with the same position are one site.
        bounds = shapely.bounds(shapes[placed]).round(1)
        _, firsts, site_of = np.unique(bounds, return_index=True, return_inverse=True, axis=0)
        site_of = site_of.ravel()
        counts = np.bincount(site_of)
        kwp = np.bincount(site_of, self.entries["register_kwp"].to_numpy()[placed]).astype(float)
        is_centre = counts >= _LIKELY_CENTRE
        matches = Matches(np.full(len(counts), -1), np.full(len(outlines), -1))
        if len(outlines):
            if buildings:
                buildings = replace(buildings, footprints=_in_metres(buildings.footprints, grid), pixel_m=1)
            candidates = Candidates.of(shapes[placed[firsts]], kwp, outlines, buildings)
            self._check_unit(candidates, kwp_per_m2)
            is_centre &= ~candidates.filling(kwp_per_m2)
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
            raise other_unit("MW", self.power, self.entries["register_kwp"])
        # A solar park in kWp also fits one of its tables in W, but then the map has that much PV in all.
        in_reach = np.nansum(candidates.kwp[candidates.links["site"].unique()])
        if (
            candidates.fitting(kwp_per_m2 * 1000) > least
            and in_reach > 3 * kwp_per_m2 * candidates.areas_m2.sum()
        ):
            raise other_unit("W", self.power, self.entries["register_kwp"])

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
            array=own["array"],
            arrays=own["arrays"],
            not_searched_because=reasons,
            not_compared_because=own["not_compared_because"],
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


def _distances_m(shapes: NDArray[np.object_], seen: Series, grid: Georeference) -> Series:
    """Return how far each entry lies from the arrays that were ``seen`` of it, if it has some."""
    arrays = seen.astype(object).where(seen.notna(), None).to_numpy()
    return Series(shapely.distance(_in_metres(shapes, grid), _in_metres(arrays, grid))).round(1)


def _were_searched(
    shapes: NDArray[np.object_], ground: SearchedGround, distances_m: Series
) -> NDArray[np.bool_]:
    """Return which shapes were searched, as far around as nine in ten entries lie from their arrays."""
    is_searched, radius = ground.covers(shapes), distances_m.quantile(0.9) / ground.grid.pixel_m2**0.5
    if radius > 0:
        is_searched[is_searched] = ground.covers(shapely.buffer(shapes[is_searched], radius, quad_segs=4))
    return is_searched


def _with_dropped(arrays: GeoDataFrame, dropped: Polygons, grid: Georeference) -> GeoDataFrame:
    """Return the ``arrays``, and after them the ``dropped`` outlines that none replaces, without an id."""
    dropped = np.delete(dropped, near_pairs(dropped, arrays.geometry.to_numpy(), 0)[0])
    # A check that is applied again drops the same outline again.
    inner, outer = shapely.STRtree(dropped).query(shapely.point_on_surface(dropped), "within")
    dropped = np.delete(dropped, inner[inner < outer])
    fields = {
        "id": as_text(Series([*arrays["id"], *[None] * len(dropped)], dtype=object)),
        "area_m2": np.r_[arrays["area_m2"], shapely.area(dropped) * grid.pixel_m2],
    }
    return GeoDataFrame(fields, geometry=np.r_[arrays.geometry.to_numpy(), dropped])


def _plants(entries: DataFrame, arrays: GeoDataFrame) -> DataFrame:
    """Return a row for each match."""
    entries = entries[entries["match"] >= 0].sort_values("register_kwp", ascending=False, kind="stable")
    arrays = arrays[arrays["match"] >= 0].sort_values("area_m2", ascending=False, kind="stable")
    kept = arrays[arrays["id"].notna()]
    by_entry, by_array = entries.groupby("match"), DataFrame(arrays).reset_index(names="row").groupby("match")
    is_known = by_entry["register_kwp"].count() == by_entry.size()
    plants = DataFrame(
        {
            "plant": by_entry["plant"].first(),
            "entries": by_entry.size(),
            "register_kwp": by_entry["register_kwp"].sum().where(is_known),
            "area_m2": by_array["area_m2"].sum(),
            "largest": by_array["row"].first(),
            "array": by_array["id"].first(),
            "arrays": kept["id"].groupby(kept["match"]).agg(_joined),
            "is_kept": by_array["id"].count() > 0,
            "is_cut": by_array["is_cut"].any(),
        }
    )
    by_match = arrays.sort_values("match")
    plants["seen"] = (
        shapely.geometrycollections(by_match.geometry.to_numpy(), indices=by_match["match"])
        if len(plants)
        else None
    )
    return plants


def _with_statuses(plants: DataFrame, kwp_per_m2: float) -> DataFrame:
    """Compare the matches' sizes. One ``is_sure`` if both are known in full, and agree."""
    is_cut, is_known = plants["is_cut"], plants["register_kwp"].notna()
    seen_kwp = plants["area_m2"] * kwp_per_m2
    is_larger = seen_kwp > np.maximum(
        plants["register_kwp"] * _SIZE_FACTOR, plants["register_kwp"] + _SIZE_KWP
    )
    is_smaller = plants["register_kwp"] > np.maximum(seen_kwp * _SIZE_FACTOR, seen_kwp + _SIZE_KWP)
    is_other = is_larger | (is_smaller & ~is_cut)
    plants = plants.assign(
        status=np.where(is_other, "other_size", "matched"),
        not_compared_because=np.select([~is_known, is_cut & ~is_other], [_NO_POWER, _CUT], ""),
        is_sure=is_known & ~is_cut & ~is_other,
    )
    return plants[plants["is_kept"] | ~is_smaller]  # A speck that the map dropped is no sign of a plant.


def _joined(ids: Series) -> str:
    listed = "; ".join(ids.to_numpy()[:_MAX_IDS])
    return f"{listed}; …" if len(ids) > _MAX_IDS else listed


def _unregistered(arrays: GeoDataFrame) -> DataFrame:
    rows = {"status": "unregistered", "area_m2": arrays["area_m2"], "largest": arrays.index}
    return DataFrame(rows).assign(array=arrays["id"], arrays=arrays["id"], geometry=arrays.geometry)


def _table(
    rows: DataFrame,
    arrays: GeoDataFrame,
    kwp_per_m2: float,
    buildings: Buildings | None,
    grid: Georeference,
    crs: CRS,
) -> DataFrame:
    """Value the rows' areas, and give them their positions and buildings."""
    table = rows.assign(seen_kwp=rows["area_m2"] * kwp_per_m2)
    registered = table["register_kwp"].mask(rows["status"] == "unregistered", 0)
    table["difference_kwp"] = (table["seen_kwp"] - registered).mask(rows["not_compared_because"] == _CUT)
    if buildings:
        shares = buildings.shares(arrays.geometry.to_numpy()).drop_duplicates("array")
        table["building"] = rows["largest"].map(shares.set_index("array")["building"]).map(buildings.names)
    table = table.join(positions(rows["geometry"].to_numpy(), grid, crs))
    table = table[[name for name in _COLUMNS if name in table]]
    texts = {name: as_text(table[name]) for name in table if name not in _FIGURES | POSITION_TYPES}
    return table.assign(**texts).astype(_FIGURES).round({"seen_kwp": 2, "difference_kwp": 2, "area_m2": 3})


def _figures(table: DataFrame, kwp_per_m2: float | None) -> dict[str, Any]:
    """Return the summary's field ``register``."""
    rows = {status: table[table["status"] == status] for status in STATUSES}
    searched = table[table["status"] != "not_searched"]
    unplaced = table[table["not_searched_because"].isin([_NO_POSITION, _AT_CENTRE])]
    return {
        **{status: len(own) for status, own in rows.items()},
        "wp_per_m2": round(1000 * float(kwp_per_m2), 1) if kwp_per_m2 else None,
        "without_position": int((table["not_searched_because"] == _NO_POSITION).sum()),
        "at_centre": int((table["not_searched_because"] == _AT_CENTRE).sum()),
        "at_edge": int((table["not_compared_because"] == _CUT).sum()),
        "unplaced_kwp": round(float(unplaced["register_kwp"].sum()), 2),
        "registered_kwp": round(float(searched["register_kwp"].sum()), 2),
        "unregistered_kwp": round(float(rows["unregistered"]["seen_kwp"].sum()), 2),
        "not_seen_kwp": round(float(rows["not_seen"]["register_kwp"].sum()), 2),
        "other_size_kwp": round(float(rows["other_size"]["difference_kwp"].sum()), 2),
    }
