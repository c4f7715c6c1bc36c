"""What a person saw on a sample of a map's ground, and the corrected map that follows from it.

A `Check` holds no assumption, so the same one gives the totals under any tilt, zones or weather. All shapes
are in the pixels of the map's grid.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, Series, concat

from pvlight.geo.vectors import Polygons, clipped, united
from pvlight.inventory.arrays import complete_ids, highest_number
from pvlight.inventory.expected import Comparison, cut_by, shared_areas
from pvlight.inventory.pvmap import PVMap
from pvlight.inventory.statistics import Stratum
from pvlight.inventory.summary import UNCHECKED, SampleFigures
from pvlight.inventory.survey import Arrays, Checked, Survey
from pvlight.inventory.zones import without_estimates

SLIVER_PX = 0.02
"""Rounding leaves gaps and slivers narrower than this along the plots' edges."""


@dataclass(frozen=True, eq=False)
class Check:
    """The checked part of a review.

    Attributes:
        plots, squares: The checked ground, in the order of the draw. Earlier releases drew no squares.
        drawn: The outlines of all PV on that ground.
        strata: How likely each plot and each square was to be drawn.
        no_estimate_because: Why this is not yet a whole sample, if it is not. Then there are no strata.
    """

    plots: Polygons
    squares: Polygons | None
    drawn: Polygons
    seed: int
    strata: list[Stratum]
    no_estimate_because: str | None

    @property
    def ground(self) -> Polygons:
        return self.plots if self.squares is None else np.concatenate([self.plots, self.squares])

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"strata": [one.to_dict() for one in self.strata]}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), strata=[Stratum.from_dict(one) for one in stored["strata"]])


def checked_map(survey: Survey, mapped: Arrays, check: Check) -> PVMap:
    """Put the corrections into the ``mapped`` arrays, and estimate the totals of the whole map."""
    is_touched = np.isin(np.arange(len(mapped)), cut_by(check.ground, mapped.outlines)["shape"])
    before = mapped.rows(is_touched)
    after = survey.measure(_corrected_outlines(before.table, check))
    kept, dropped = survey.select(after)
    is_reviewed = _were_seen_whole(kept.outlines, before.outlines, check, survey)
    corrected = _merged(mapped.rows(~is_touched), kept, is_reviewed, mapped.table["id"])

    sample = SampleFigures(
        plots=len(check.plots),
        seed=check.seed,
        mapped_kwp=round(float(mapped.table["kwp"].sum()), 6),
        precision=None,
        recall=None,
        more_plots_to_halve=None,
    )
    if check.squares is not None:
        sample["squares"] = len(check.squares)
    if because := check.no_estimate_because:
        findings = UNCHECKED | {"no_interval_because": because, "sample": sample}
        zones = without_estimates(len(survey.zones.names) + 1, because) if survey.zones else None
    else:
        comparison = Comparison(survey, check.ground, check.strata, mapped, after, corrected)
        findings, zones = comparison.estimates(sample)
    unchecked = _outside(survey.dropped, check)
    survey = replace(survey, dropped=unchecked[shapely.area(unchecked) > 0]).without(dropped)
    return survey.to_map(corrected, Checked(mapped, check.to_dict(), findings, zones))


def _outside(outlines: Polygons, check: Check) -> Polygons:
    """Return the part of each outline that is not on checked ground."""
    checked = united(shapely.buffer(check.ground, SLIVER_PX, join_style="mitre"))
    return shapely.difference(outlines, clipped(shapely.buffer(shapely.envelope(outlines), 1), checked))


def _corrected_outlines(arrays: GeoDataFrame, check: Check) -> GeoDataFrame:
    """Return the ``arrays``, with what was drawn on the checked ground in place of their parts there.

    An array keeps its id and its fields. If it was split, its largest part does, and new arrays get none.
    """
    old = arrays.geometry.to_numpy()
    outside = _outside(old, check)
    # Growing the pieces and shrinking their union closes the seams along the plots' edges.
    grown = united(shapely.buffer(np.concatenate([outside, check.drawn]), 2 * SLIVER_PX, join_style="mitre"))
    new = shapely.get_parts(shapely.buffer(shapely.get_parts(grown), -2 * SLIVER_PX, join_style="mitre"))
    new = new[shapely.area(new) > 0]

    heirs, origins = _largest_overlaps(new, old)
    changed_areas = shapely.area(shapely.symmetric_difference(new[heirs], old[origins]))
    is_unchanged = changed_areas < SLIVER_PX * shapely.length(old[origins])
    new[heirs[is_unchanged]] = old[origins[is_unchanged]]

    fields = arrays.drop(columns="geometry").iloc[origins].set_axis(heirs)
    fields["id"] = fields["id"].convert_dtypes()  # Integers then stay integers beside gaps.
    return GeoDataFrame(fields.reindex(range(len(new))), geometry=new)


def _largest_overlaps(new: Polygons, old: Polygons) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Pair outlines one to one, the largest overlaps first. Return the positions of the new and the old."""
    pairs = DataFrame(shapely.STRtree(old).query(new, predicate="intersects").T, columns=["new", "old"])
    pairs["shared"] = shapely.area(shapely.intersection(new[pairs["new"]], old[pairs["old"]]))
    pairs = pairs[pairs["shared"] > 0].sort_values("shared", ascending=False)
    pairs = pairs.drop_duplicates("new").drop_duplicates("old")
    return pairs["new"].to_numpy(), pairs["old"].to_numpy()


def _were_seen_whole(outlines: Polygons, old: Polygons, check: Check, survey: Survey) -> NDArray[np.bool_]:
    """Return which outlines lie wholly on checked ground.

    One that was drawn up to the edge of that ground may go on beyond it, unless the map too ends it there.
    """
    assert survey.ground is not None  # Only a map with a frame can be checked.
    is_old = Series(shapely.to_wkb(outlines)).isin(shapely.to_wkb(old)).to_numpy()
    margins = np.where(is_old, -SLIVER_PX, 2 * SLIVER_PX)
    around = survey.ground.clip(shapely.buffer(outlines, margins, join_style="mitre"))
    return shapely.area(around) - shared_areas(around, check.ground) < SLIVER_PX


def _merged(untouched: Arrays, touched: Arrays, is_reviewed: NDArray[np.bool_], used_ids: Series) -> Arrays:
    """Return all arrays in the order of their ids. New ones are numbered after the ``used_ids``."""
    ids = complete_ids(touched.table["id"], highest_number(used_ids))
    tables = [untouched.table.assign(reviewed=False), touched.table.assign(id=ids, reviewed=is_reviewed)]
    # An empty table would change the types of the fields in pandas 2.
    table = concat([one for one in tables if len(one)] or tables[:1], ignore_index=True)
    merged = Arrays(table.astype({"id": used_ids.dtype}), np.concatenate([untouched.roofs, touched.roofs]))
    return merged.rows(merged.table["id"].argsort().to_numpy())
