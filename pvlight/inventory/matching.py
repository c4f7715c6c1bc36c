"""Which arrays belong to which sites of a register. All shapes are in metres.

A site is a position with the power that is registered there. A roof is a set of arrays that may be one plant:
a single array, near neighbours, or all arrays on a building. A match joins a roof to one site or several, and
has odds from its distance, its size and its building. `packing` chooses among all matches of the map at once,
so a site leaves the nearest array to the neighbour that needs it.

Registers differ in how exact they are. So the power for each square metre, the spread of the powers and of
the positions, and the shares of the sites that lie right on their array or in its building are fitted to the
register itself, by expectation maximization.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import scipy
import shapely
from numpy.typing import ArrayLike, NDArray
from pandas import DataFrame, Series, concat
from pandas.util import hash_array

from pvlight.geo.vectors import Polygons, intersections, near_pairs
from pvlight.inventory.buildings import Buildings
from pvlight.inventory.packing import Options

REACH_M = 20
"""A site is matched to no array that is farther off, unless both are on one building or both are large."""
SCATTER = 0.2
"""The usual standard deviation of log(power / area)."""
# The point of a large plant may be its gate. It reaches as far as the plant is wide, up to this limit.
_LONGEST_REACH_M, _USUAL_KWP_PER_M2 = 100, 0.2
# An address point lies up to this far from its plant. Beyond that, the odds fade over a few metres.
_OFFSET_M, _FADE_M = 15, 3
# A house's array reaches up to this far from its centre.
_SMALL_ROOF_M = 5
# A point this near to an array or a footprint lies on it.
_ON_M = 1
# Arrays with such gaps may be one plant: pieces of one array, faces of a roof, rows in a field.
_GAPS_M = (1.5, 4, 10)
# These limits keep the work linear where arrays or sites crowd together.
_NEIGHBOURS, _ARRAYS_PER_SITE, _ROOFS_PER_SITE, _PARTNERS = 3, 12, 15, 4

# The odds of a match are its density of positions times this area: nine in ten plants are seen, and an array
# that belongs to none stands on each hectare. A further site on the same roof is far rarer.
_FIRST_SITE_M2, _FURTHER_SITE_M2 = 100_000, 1_500
# Arrays of up to this size are common.
_COMMON_M2 = 200
# The odds that arrays are one plant fall by 1/e with each such gap, and are higher on one building.
_JOINED, _JOINED_GAP_M, _ONE_BUILDING, _SEVERAL_BUILDINGS = 0.7, 5, 3, 0.05
# This share of the powers is simply wrong. Those of a town spread over a factor of about e².
_WRONG_SIZE, _LOG_SIZE_RANGE = 0.15, 2.5
# An array that is left over joins a match beside it, if it is under this share of it or improves its fit.
_FRAGMENT = 0.2
# One that is farther off joins a site that has under 1 / this of its area, if that makes the sizes agree.
_TOO_SMALL, _AGREEING = 1.5, 1.25
_FITS = 6
# Points that scatter around their arrays fall into the building too, and give a fitted share of up to this.
_ON_PLOT_BY_CHANCE = 0.25
# What is assumed counts as this many matches in a spread.
_ASSUMED_MATCHES = 100


class Matches(NamedTuple):
    """The number of the match that each site and each array is in, or -1."""

    of_sites: NDArray[np.intp]
    of_arrays: NDArray[np.intp]


class _Spread(NamedTuple):
    """The ``densities`` of a quantity at some ``places``, and how far to ``trust`` them over the assumed."""

    places: ArrayLike = (0,)
    densities: ArrayLike = (0,)
    trust: float = 0

    @classmethod
    def of(cls, values: NDArray[np.float64], weights: NDArray[np.float64], low: float, high: float) -> Self:
        """Estimate the density with a kernel of half the usual width, which keeps sharp limits."""
        counts, edges = np.histogram(values, 200, (low, high), weights=weights)
        places, step, total = (edges[:-1] + edges[1:]) / 2, edges[1] - edges[0], counts.sum()
        if total < 1:
            return cls()
        deviation = np.cov(places, aweights=counts, ddof=0) ** 0.5
        smooth = scipy.ndimage.gaussian_filter1d(counts, max(0.5 * deviation * total**-0.2 / step, 1))
        return cls(
            np.r_[low, places],
            np.r_[smooth[0], smooth] / total / step,
            0.9 * total / (total + _ASSUMED_MATCHES),
        )

    def at(self, values: NDArray[np.float64], assumed: NDArray[np.float64]) -> NDArray[np.float64]:
        fitted = np.interp(values, np.asarray(self.places), np.asarray(self.densities), 0, 0)
        return self.trust * fitted + (1 - self.trust) * assumed


@dataclass(frozen=True)
class _Exactness:
    """How a register relates to its arrays. A misfit is the logarithm of a power over the expected one."""

    kwp_per_m2: float
    on_array: float = 0.1
    on_plot: float = 0.2
    misfits: _Spread = field(default_factory=_Spread)
    offsets: _Spread = field(default_factory=_Spread)

    def misfit(self, kwp: Series, area_m2: Series) -> NDArray[np.float64]:
        return np.log(np.asarray(kwp) / np.asarray(area_m2) / self.kwp_per_m2)

    def size_odds(self, misfit: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the odds from a size, and the part of them that takes the power to be right."""
        normal = np.exp(-0.5 * (misfit / SCATTER) ** 2) / (2 * np.pi) ** 0.5 / SCATTER
        right = (1 - _WRONG_SIZE) * self.misfits.at(misfit, normal)
        wrong = _WRONG_SIZE / np.pi / (1 + misfit**2)
        return np.nan_to_num((right + wrong) * _LOG_SIZE_RANGE, nan=1), np.nan_to_num(right * _LOG_SIZE_RANGE)

    def density(self, links: DataFrame) -> NDArray[np.float64]:
        """Return the density of each link's site around its roof, for each square metre."""
        offsets = links["offset_m"].to_numpy()
        flat = np.exp(-0.5 * ((offsets - _OFFSET_M).clip(min=0) / _FADE_M) ** 2) / _OFFSET_M
        off = self.offsets.at(offsets, flat) / links["ring_m"]
        on = self.on_array * links["on_array"] + self.on_plot * links["on_plot"]
        return (on + (1 - self.on_array - self.on_plot) * off).to_numpy()


@dataclass(frozen=True, eq=False)
class Candidates:
    """What may belong together.

    Attributes:
        members: Each ``roof`` with each of its ``array``s.
        links: Each ``site`` with each ``roof`` in its reach, their ``kwp`` and ``area_m2``, the roof's
            ``prior`` odds, and the density of the site's position if it was put ``on_array``, or anywhere
            ``on_plot``. Otherwise it lies ``offset_m`` off, somewhere on a ring whose length is ``ring_m``.
        gaps: Each ``array`` with each ``other`` that is near and not on another building, and their ``gap``.
    """

    kwp: NDArray[np.float64]
    areas_m2: NDArray[np.float64]
    members: DataFrame
    links: DataFrame
    gaps: DataFrame

    @classmethod
    def of(
        cls,
        sites: NDArray[np.object_],
        kwp: NDArray[np.float64],
        outlines: Polygons,
        buildings: Buildings | None,
    ) -> Self:
        """Find the candidates. ``kwp`` is NaN for a site whose power is not known."""
        shares = DataFrame({"array": [], "building": []}, dtype=int)
        if buildings:
            shares = buildings.shares(outlines)[["array", "building"]]
        building = (
            shares.drop_duplicates("array").set_index("array")["building"].reindex(range(len(outlines)))
        )
        gaps = _distances(outlines, outlines, _GAPS_M[-1], ["array", "other", "gap"]).query("array != other")
        plots = _plots(sites, outlines, buildings, shares)
        in_polygons = plots[shapely.area(sites)[plots["site"]] > 0]
        members, roofs = _roofs(outlines, gaps, building, in_polygons)
        links = _links(sites, kwp, outlines, plots, members, roofs)
        ours, theirs = building.to_numpy()[gaps["array"]], building.to_numpy()[gaps["other"]]
        gaps = gaps[(ours == theirs) | np.isnan(ours) | np.isnan(theirs)]
        return cls(kwp, shapely.area(outlines), members, links.assign(kwp=kwp[links["site"]]), gaps)

    def fitting(self, kwp_per_m2: float) -> int:
        """Return how many sites have a roof in reach that fits at this power, within a factor of 3."""
        misfit = _Exactness(kwp_per_m2).misfit(self.links["kwp"], self.links["area_m2"])
        return self.links["site"][np.abs(misfit) < np.log(3)].nunique()

    def filling(self, kwp_per_m2: float) -> NDArray[np.bool_]:
        """Return which sites lie at a single array or building that has just their power."""
        links = self.links[(self.links["prior"] >= 1) & (self.links["offset_m"] <= _OFFSET_M)]
        misfit = _Exactness(kwp_per_m2).misfit(links["kwp"], links["area_m2"])
        return np.isin(np.arange(len(self.kwp)), links["site"][np.abs(misfit) < np.log(_TOO_SMALL)])

    def match(self, kwp_per_m2: float, is_left_out: NDArray[np.bool_]) -> Matches:
        """Match the sites that are not left out. ``kwp_per_m2`` is where the fit of that figure starts."""
        of_sites, of_arrays = np.full(len(self.kwp), -1), np.full(len(self.areas_m2), -1)
        links, exactness = self.links[~is_left_out[self.links["site"]]], _Exactness(kwp_per_m2)
        for fit in range(_FITS + 1):
            if fit == _FITS // 2 and exactness.on_plot < _ON_PLOT_BY_CHANCE:
                is_near = links["offset_m"] <= _OFFSET_M
                links = links.assign(on_plot=links["on_plot"].mask(is_near, links["on_array"]))
            table, sites = _proposals(links, exactness)
            arrays = table[["roof"]].reset_index(names="match").merge(self.members)
            items = np.r_[sites["site"], len(self.kwp) + arrays["array"]].astype(int)
            options = Options(np.r_[sites["match"], arrays["match"]].astype(int), items)
            if fit < _FITS:
                exactness = _refitted(
                    exactness, kwp_per_m2, table, sites, options.probabilities(table["log_odds"].to_numpy())
                )
        is_chosen = options.choose(table["log_odds"].to_numpy())
        numbers = np.where(is_chosen, np.cumsum(is_chosen) - 1, -1)
        np.maximum.at(of_sites, sites["site"].to_numpy(int), numbers[sites["match"].to_numpy(int)])
        np.maximum.at(of_arrays, arrays["array"].to_numpy(int), numbers[arrays["match"].to_numpy(int)])
        wanted_m2 = table["kwp"][is_chosen].to_numpy() / exactness.kwp_per_m2
        of_arrays = self._with_neighbours(of_arrays, wanted_m2)
        return Matches(of_sites, self._with_outbuildings(of_sites, of_arrays, wanted_m2))

    def _with_neighbours(
        self, of_arrays: NDArray[np.intp], wanted_m2: NDArray[np.float64]
    ) -> NDArray[np.intp]:
        """Let arrays that are in no match join the nearest one that they fit into."""
        of_arrays = of_arrays.copy()
        for _ in _GAPS_M:  # One that has joined may bring its own neighbours within reach.
            held_m2 = np.bincount(of_arrays + 1, self.areas_m2, len(wanted_m2) + 1)[1:]
            beside = self.gaps.assign(
                match=of_arrays[self.gaps["other"]], area=self.areas_m2[self.gaps["array"]]
            )
            beside = beside[(of_arrays[beside["array"]] < 0) & (beside["match"] >= 0)]
            held, wanted = held_m2[beside["match"]], wanted_m2[beside["match"]]
            for_fragments = np.where(beside["gap"] <= _GAPS_M[1], _FRAGMENT * held, 0)
            for_better_fit = np.where(wanted > _AGREEING * held, wanted**2 / held - held, 0)
            beside = beside.assign(room=np.maximum(for_fragments, for_better_fit))
            beside = beside[beside["area"] < beside["room"]].drop_duplicates("array")
            joining = beside[beside.groupby("match")["area"].cumsum() < beside["room"]]
            of_arrays[joining["array"]] = joining["match"]
        return of_arrays

    def _with_outbuildings(
        self, of_sites: NDArray[np.intp], of_arrays: NDArray[np.intp], wanted_m2: NDArray[np.float64]
    ) -> NDArray[np.intp]:
        """Give each match that is far too small an array in its reach that is in none, and completes it."""
        held_m2 = np.bincount(of_arrays + 1, self.areas_m2, len(wanted_m2) + 1)[1:]
        near = self.links.merge(self.members.drop_duplicates("roof", keep=False))
        near = near.assign(match=of_sites[near["site"]])
        near = near[(near["match"] >= 0) & (of_arrays[near["array"]] < 0)]
        held, wanted = held_m2[near["match"]], wanted_m2[near["match"]]
        completes = np.abs(np.log((held + near["area_m2"]) / wanted)) < np.log(_AGREEING)
        near = near[(wanted > _TOO_SMALL * held) & completes].sort_values("offset_m", kind="stable")
        joining = near.drop_duplicates("array").drop_duplicates("match")
        of_arrays = of_arrays.copy()
        of_arrays[joining["array"]] = joining["match"]
        return of_arrays


def _distances(one: Polygons, other: Polygons, reach_m: float, names: list[str]) -> DataFrame:
    """Return the pairs of shapes that are in reach of each other, with their distance, nearest first."""
    ours, theirs = near_pairs(one, other, reach_m)
    columns = ours, theirs, shapely.distance(one[ours], other[theirs]).round(3)
    return DataFrame(dict(zip(names, columns, strict=True))).sort_values(names[::-1], ignore_index=True)


def _plots(
    sites: NDArray[np.object_], outlines: Polygons, buildings: Buildings | None, shares: DataFrame
) -> DataFrame:
    """Return each ``site`` with each ``array`` on its own polygon or building, and that one's ``plot_m2``."""
    areas = shapely.area(sites)
    polygons, points = np.flatnonzero(areas > 0), np.flatnonzero(areas == 0)
    ours, arrays = near_pairs(sites[polygons], outlines, 0)
    plots = DataFrame({"site": polygons[ours], "array": arrays, "plot_m2": areas[polygons[ours]]})
    shared = shapely.area(intersections(sites[plots["site"]], outlines[arrays]))
    plots = plots[shared >= np.minimum(plots["plot_m2"], shapely.area(outlines)[arrays]) / 3]
    if not buildings:
        return plots
    homes = _distances(
        sites[points], buildings.footprints, _ON_M, ["site", "building", "gap"]
    ).drop_duplicates("site")
    homes = homes.assign(
        site=points[homes["site"]], plot_m2=shapely.area(buildings.footprints)[homes["building"]]
    )
    return concat([plots, homes.merge(shares)[plots.columns]], ignore_index=True)


def _roofs(
    outlines: Polygons, gaps: DataFrame, building: Series, in_polygons: DataFrame
) -> tuple[DataFrame, DataFrame]:
    """Return each ``roof`` with each of its ``array``s, and each roof's size, place and prior odds."""
    count = len(outlines)
    nearest = gaps.groupby("array").head(_NEIGHBOURS).reset_index(drop=True)
    two_nearest = nearest.groupby("array").head(2)
    kinds = [
        _sets(np.arange(count), np.arange(count), 0),
        _sets(
            np.tile(nearest.index, 2), np.r_[nearest["array"], nearest["other"]], np.tile(nearest["gap"], 2)
        ),
        _sets(
            np.tile(two_nearest["array"], 2),
            np.r_[two_nearest["array"], two_nearest["other"]],
            np.tile(two_nearest["gap"], 2),
        ),
        _sets(building.dropna(), building.dropna().index, _GAPS_M[1]),
        _sets(in_polygons["site"], in_polygons["array"], 0),
    ]
    for gap in _GAPS_M:
        close = gaps[gaps["gap"] <= gap]
        graph = scipy.sparse.coo_array(
            (np.ones(len(close)), (close["array"], close["other"])), (count, count)
        )
        kinds.append(_sets(scipy.sparse.csgraph.connected_components(graph)[1], np.arange(count), gap))
    members = (
        concat(kinds, ignore_index=True).sort_values("gap", kind="stable").drop_duplicates(["roof", "array"])
    )
    members["roof"] = members["roof"].factorize()[0]

    arrays = members["array"].to_numpy()
    areas, centres = (
        shapely.area(outlines)[arrays],
        shapely.get_coordinates(shapely.centroid(outlines))[arrays],
    )
    moments = DataFrame(
        {"area_m2": areas, "x": areas * centres[:, 0], "y": areas * centres[:, 1]}, members.index
    )
    roofs = moments.groupby(members["roof"]).sum()
    roofs[["x", "y"]] = roofs[["x", "y"]].div(roofs["area_m2"], axis=0)
    by_roof = members.assign(building=building.to_numpy()[arrays]).groupby("roof")
    roofs["arrays"], on_buildings = by_roof.size(), by_roof["building"].nunique()
    is_on_one = (on_buildings == 1) & (by_roof["building"].count() == roofs["arrays"])
    prior = _JOINED * np.exp(-by_roof["gap"].first() / _JOINED_GAP_M)
    prior *= np.select([is_on_one, on_buildings > 1], [_ONE_BUILDING, _SEVERAL_BUILDINGS], 1)
    roofs["prior"] = prior.where(roofs["arrays"] > 1, 1)
    return members[["roof", "array"]].reset_index(drop=True), roofs


def _sets(keys: object, arrays: object, gaps: object) -> DataFrame:
    """Make a ``roof`` of the arrays of each key, named by their hash, with the widest of their gaps."""
    rows = DataFrame({"key": np.asarray(keys), "array": np.asarray(arrays, int), "gap": gaps})
    rows["gap"] = rows.groupby("key")["gap"].transform("max").astype(float)
    rows = rows.drop_duplicates(["key", "array"])
    hashes = Series(hash_array(rows["array"].to_numpy() + 1).view(np.int64), rows.index)
    return rows.assign(roof=hashes.groupby(rows["key"]).transform("sum")).drop(columns="key")


def _links(
    sites: NDArray[np.object_],
    kwp: NDArray[np.float64],
    outlines: Polygons,
    plots: DataFrame,
    members: DataFrame,
    roofs: DataFrame,
) -> DataFrame:
    names, wanted_m2 = ["site", "array", "edge_m"], np.nan_to_num(kwp) / _USUAL_KWP_PER_M2
    large = np.where(wanted_m2 > REACH_M**2, sites, np.array(None))
    far = _distances(large, outlines, _LONGEST_REACH_M, names)
    kinds = [
        _distances(sites, outlines, REACH_M, names),
        far[far["edge_m"] > REACH_M],
        plots[["site", "array"]].assign(edge_m=np.inf),
    ]
    near = concat([one.groupby("site").head(_ARRAYS_PER_SITE) for one in kinds])
    links = near.merge(members).groupby(["site", "roof"], as_index=False)["edge_m"].min()
    width_m = np.minimum(wanted_m2[links["site"]], roofs["area_m2"].to_numpy()[links["roof"]]) ** 0.5
    links["reach_m"] = width_m.clip(REACH_M, _LONGEST_REACH_M)
    held = plots.merge(members).groupby(["site", "roof"])["plot_m2"].agg(["first", "size"])
    links = links.join(held, on=["site", "roof"])
    links = links[(links["edge_m"] <= links["reach_m"]) | links["size"].notna()].reset_index(drop=True)
    roof = roofs.iloc[links["roof"]].set_axis(links.index)
    site_xy = shapely.get_coordinates(shapely.centroid(sites))[links["site"]]
    distance = np.hypot(site_xy[:, 0] - roof["x"], site_xy[:, 1] - roof["y"])
    radius = np.sqrt(roof["area_m2"] / np.pi)

    # The offset from a large roof counts from its edge, and is spread over a longer ring.
    offset = np.minimum(distance, links["edge_m"] * (REACH_M / links["reach_m"]) + _SMALL_ROOF_M)
    ring = 2 * np.pi * np.hypot(distance, radius / 2) * (1 + radius / _OFFSET_M)

    # A site with a polygon or a building is on a roof that lies there. Another is on one that it touches.
    touching = (links["edge_m"] <= _ON_M) / (np.pi * (radius + _ON_M) ** 2)
    in_plot = (links["size"] / roof["arrays"] / links["first"]).fillna(0)
    on_plot = touching.mask(links["site"].isin(plots["site"]), in_plot)
    return links[["site", "roof"]].assign(
        area_m2=roof["area_m2"],
        prior=roof["prior"],
        on_array=touching.mask(shapely.area(sites)[links["site"]] > 0, on_plot),
        on_plot=on_plot,
        offset_m=offset,
        ring_m=ring,
    )


def _proposals(links: DataFrame, exactness: _Exactness) -> tuple[DataFrame, DataFrame]:
    """Return the matches that are worth weighing, and each ``match`` with each of its ``site``s."""
    misfit = exactness.misfit(links["kwp"], links["area_m2"])
    links = links.assign(density=exactness.density(links))
    odds = (
        _first_site_m2(links, exactness) * links["density"] * links["prior"] * exactness.size_odds(misfit)[0]
    )
    alone = links.assign(odds=odds)[odds > 1].sort_values("odds", ascending=False, kind="stable")
    alone = alone.groupby("site").head(_ROOFS_PER_SITE)

    # Sites that are too small for a roof may share it: any two of the nearest, or the nearest that fill it.
    small = links[(misfit < 0) & (links["density"] > 1 / _FIRST_SITE_M2) & (links["prior"] >= 1)]
    small = small.sort_values("density", ascending=False, kind="stable").reset_index(drop=True)
    few = small.groupby("roof").head(_PARTNERS)["roof"].reset_index()
    pairs = few.merge(few, on="roof").query("index_x < index_y")
    wanted = small["area_m2"] * exactness.kwp_per_m2
    filling = small[small.groupby("roof")["kwp"].cumsum() - small["kwp"] / 2 < wanted]
    filling = filling[filling.groupby("roof")["site"].transform("size") > 2]
    shared = concat(
        [
            small.iloc[np.r_[pairs["index_x"], pairs["index_y"]]].assign(
                match=np.tile(np.arange(len(pairs)), 2)
            ),
            filling.assign(match=len(pairs) + filling["roof"]),
        ]
    )
    by_match = shared.assign(log_odds=np.log(_FURTHER_SITE_M2 * shared["density"])).groupby("match")
    together = by_match[["roof", "area_m2", "prior"]].first().join(by_match[["kwp", "log_odds"]].sum())
    right = exactness.size_odds(exactness.misfit(together["kwp"], together["area_m2"]))[1]
    first_m2 = _first_site_m2(together, exactness)
    with np.errstate(divide="ignore"):
        together["log_odds"] += np.log(first_m2 / _FURTHER_SITE_M2 * together["prior"] * right)
    together = together[together["log_odds"] > 0]
    shared = shared.assign(match=len(alone) + together.index.get_indexer(shared["match"]))
    shared = shared[shared["match"] >= len(alone)]

    alone = alone.assign(log_odds=np.log(alone["odds"]), match=np.arange(len(alone)))
    columns = ["roof", "kwp", "area_m2", "log_odds"]
    of_sites = ["match", "site", "on_array", "on_plot", "offset_m", "density"]
    sites = concat([alone[of_sites], shared[of_sites]], ignore_index=True)
    return concat([alone[columns], together[columns]], ignore_index=True), sites


def _first_site_m2(matches: DataFrame, exactness: _Exactness) -> Series:
    """The larger a plant and a roof both are, the less likely it is that they meet by chance."""
    smaller_m2 = np.fmin(matches["area_m2"], matches["kwp"] / exactness.kwp_per_m2)
    return _FIRST_SITE_M2 * np.maximum(smaller_m2 / _COMMON_M2, 1)


def _refitted(
    exactness: _Exactness,
    assumed_kwp_per_m2: float,
    table: DataFrame,
    sites: DataFrame,
    probabilities: NDArray,
) -> _Exactness:
    """Fit the exactness to the matches, each as far as it is likely. What was assumed counts as a few."""
    assumed, few = _Exactness(assumed_kwp_per_m2), 2
    odds, right = exactness.size_odds(exactness.misfit(table["kwp"], table["area_m2"]))
    of_right_size = probabilities * right / odds
    misfits = np.nan_to_num(assumed.misfit(table["kwp"], table["area_m2"]))
    mean = of_right_size @ misfits / (of_right_size.sum() + few)
    of_sites = probabilities[sites["match"].to_numpy(int)]
    on_array = of_sites * (exactness.on_array * sites["on_array"] / sites["density"]).to_numpy(float)
    on_plot = of_sites * (exactness.on_plot * sites["on_plot"] / sites["density"]).to_numpy(float)
    off = (of_sites - on_array - on_plot).clip(min=0)
    return _Exactness(
        kwp_per_m2=assumed_kwp_per_m2 * np.exp(mean),
        on_array=(on_array.sum() + assumed.on_array / few) / (of_sites.sum() + 1 / few),
        on_plot=(on_plot.sum() + assumed.on_plot / few) / (of_sites.sum() + 1 / few),
        misfits=_Spread.of(misfits - mean, of_right_size, -1, 1),
        offsets=_Spread.of(sites["offset_m"].to_numpy(float), off, 0, REACH_M + _SMALL_ROOF_M),
    )
