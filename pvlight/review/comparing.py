"""Comparing a map with its corrections, plot by plot."""

import numpy as np
import shapely
from geopandas import GeoDataFrame
from pandas import DataFrame, Series, concat

from pvlight.capacity.expectation import Kwp
from pvlight.inventory.frame import SamplingFrame
from pvlight.inventory.measuring import Assumptions
from pvlight.inventory.zones import Zones
from pvlight.review.correcting import cut_by
from pvlight.review.design import Draw
from pvlight.review.statistics import MIN_PLOTS, Evidence

_AMOUNTS = ["mapped", "checked", "missed", "agreed"]
# A house's array. It stands in for the size of missed arrays if the plots hold none at all.
_USUAL_ARRAY_M2 = 30


class Comparison:
    """The capacity in each checked plot, ``before`` and ``after`` the correction. Shapes are in pixels."""

    def __init__(
        self,
        frame: SamplingFrame,
        draw: Draw,
        before: GeoDataFrame,
        after: GeoDataFrame,
        assumptions: Assumptions,
    ) -> None:
        self._plots, self._assumptions = frame.polygons(draw.plots), assumptions
        self._weights, self._rank = frame.weights[draw.plots], draw.rank
        self._blank_weight = float(np.median(frame.weights))
        self._array = self._kwp(after).median() if len(after) else _USUAL_ARRAY_M2 * assumptions.kwp_per_m2
        mapped, checked = (cut_by(self._plots, one.geometry.to_numpy()) for one in (before, after))
        is_missed = _shared_areas(after, before) == 0
        # Each piece counts at the tilt of its array.
        was, now = (
            assumptions.tilt_factors(before)[mapped["shape"]],
            assumptions.tilt_factors(after)[checked["shape"]],
        )
        pieces = [
            _rows(mapped, before).assign(mapped=mapped.area * was),
            _rows(checked, after).assign(
                checked=checked.area * now,
                missed=checked.area * now * is_missed[checked["shape"]],
                agreed=_shared_areas(checked, before) * now,
            ),
        ]
        self._pieces = concat(pieces, ignore_index=True).reindex(columns=["plot", "zone", *_AMOUNTS])
        steps = frame.grid.ground_steps(shapely.get_coordinates(shapely.centroid(self._plots)))
        self._kwp_per_pixel = np.abs(np.linalg.det(steps)) * assumptions.kwp_per_m2

    def _kwp(self, arrays: DataFrame) -> Series:
        """Return the arrays' capacities, without rounding them to whole modules."""
        return arrays["area_m2"] * self._assumptions.tilt_factors(arrays) * self._assumptions.kwp_per_m2

    def evidence(self, arrays: DataFrame, zone: str | None = None) -> Evidence:
        """Return what the plots say about ``arrays``: all of the map's, or those of one ``zone``."""
        pieces = self._pieces if zone is None else self._pieces[self._pieces["zone"] == zone]
        areas = pieces.groupby("plot")[_AMOUNTS].sum().reindex(range(len(self._plots)), fill_value=0)
        plots = areas.mul(self._kwp_per_pixel, axis=0).assign(weight=self._weights)
        return Evidence(self._kwp(arrays).sum(), plots, self._rank, self._blank_weight, self._array)

    def by_zone(self, zones: Zones, arrays: DataFrame, corrected: DataFrame, total: float) -> list[Kwp]:
        """Estimate each zone, and last what lies in no zone.

        A zone with enough plots is estimated from them alone. The others share what remains of the ``total``,
        in proportion to their corrected outlines.
        """
        plots, polygons = shapely.STRtree(zones.polygons).query(
            shapely.point_on_surface(self._plots), "intersects"
        )
        counts = np.bincount(
            np.unique([zones.owners[polygons], plots], axis=1)[0], minlength=len(zones.names) + 1
        )
        is_census, members = np.isinf(self._rank), zones.members(arrays["zone"])
        own = {
            number: self.evidence(arrays.iloc[members[number]], zones.names[number]).capacity()
            for number in np.flatnonzero(counts >= MIN_PLOTS).tolist()
        }
        areas = np.bincount(zones.numbers(corrected["zone"]), self._kwp(corrected), len(counts))
        areas[list(own)] = 0
        rest = max(0, total - sum(one.expected or 0 for one in own.values()))
        shares = (areas / (areas.sum() or 1) * rest).round(2).tolist()
        because = f"fewer than {MIN_PLOTS} checked plots lie in the zone"
        return [
            own.get(number) or (Kwp(share, [share, share], None) if is_census else Kwp(share, None, because))
            for number, share in enumerate(shares)
        ]


def _shared_areas(shapes: GeoDataFrame, others: GeoDataFrame) -> np.ndarray:
    pieces = cut_by(others.geometry.to_numpy(), shapes.geometry.to_numpy())
    return np.bincount(pieces["shape"], pieces.area, len(shapes))


def _rows(pieces: GeoDataFrame, arrays: GeoDataFrame) -> DataFrame:
    zones = arrays["zone"].to_numpy()[pieces["shape"]] if "zone" in arrays else None
    return DataFrame({"plot": pieces["plot"], "zone": zones})
