"""The expected totals of a map and of its zones, from how its checked ground differs before and after.

Capacity, area and yield are each estimated as `statistics` describes. The modules follow from the capacity,
and the peak is that of the corrected outlines, scaled to each zone's capacity.
"""

from dataclasses import replace

import numpy as np
import shapely
from geopandas import GeoDataFrame
from numpy.typing import NDArray
from pandas import DataFrame, Series

from pvlight.errors import warn
from pvlight.geo.vector_files import as_text
from pvlight.geo.vectors import Polygons, intersections, united
from pvlight.inventory.arrays import polygonal
from pvlight.inventory.earlier_interval import EarlierEvidence, median_inclusion
from pvlight.inventory.energy import Output, yearly_output
from pvlight.inventory.roofs import Roofs, face_table, tilts_of
from pvlight.inventory.statistics import MIN_PLOTS, Evidence, Floats, Stratum, fit_slopes
from pvlight.inventory.summary import Estimates, SampleFigures
from pvlight.inventory.survey import Arrays, Survey
from pvlight.inventory.zones import without_estimates

# A house's array. It stands in for the size of missed arrays if neither the map nor the review has any.
_USUAL_ARRAY_M2 = 30
# A map is poor if over a fifth of its outlines' area is false, or over a fifth of the PV is not outlined.
_POOR_SHARE = 0.8


def cut_by(plots: Polygons, shapes: Polygons) -> GeoDataFrame:
    """Return the piece of each ``shape`` in each ``plot`` that it overlaps."""
    plot, shape = shapely.STRtree(shapes).query(plots, predicate="intersects")
    pieces = polygonal(intersections(plots[plot], shapes[shape]))
    return GeoDataFrame({"plot": plot, "shape": shape}, geometry=pieces)[shapely.area(pieces) > 0]


def shared_areas(shapes: Polygons, others: Polygons) -> Floats:
    """Return how much of each shape the ``others`` cover, which do not overlap."""
    pieces = cut_by(others, shapes)
    return np.bincount(pieces["shape"], pieces.area, len(shapes)).astype(float)


class Comparison:
    """The amounts on each piece of checked ``ground``, before and after the correction.

    Args:
        mapped, corrected: All arrays of the map, before and after.
        after: Those that touch the checked ground afterwards, including any that are too small to keep.
    """

    def __init__(
        self,
        survey: Survey,
        ground: Polygons,
        strata: list[Stratum],
        mapped: Arrays,
        after: Arrays,
        corrected: Arrays,
    ) -> None:
        self._survey, self._ground, self._strata, self._roofs = survey, ground, strata, corrected.roofs
        self._has_squares = len(strata) > 1  # Earlier releases drew none.
        self._zone_count = len(survey.zones.names) + 1 if survey.zones else 1
        steps = survey.grid.ground_steps(shapely.get_coordinates(shapely.centroid(ground)))
        self._pixel_m2 = np.abs(np.linalg.det(steps))
        self._mapped, self._after, self._corrected = map(self._amounts_of, (mapped, after, corrected))
        self._mapped_pieces = self._pieces_of(mapped.outlines, self._mapped)
        self._checked_pieces = pieces = self._pieces_of(after.outlines, self._after)
        self._agreed_kwp = (
            pieces["kwp"] * shared_areas(pieces.geometry.to_numpy(), mapped.outlines) / pieces.area
        )
        is_missed = shared_areas(after.outlines, mapped.outlines) == 0
        self._missed_kwp = pieces["kwp"] * is_missed[pieces["shape"]]

    def estimates(self, sample: SampleFigures) -> tuple[Estimates, DataFrame | None]:
        """Return the summary's fields, and a row for each zone and for what lies in none."""
        capacity = self._evidence("kwp")
        has_own = self._have_enough_plots()
        unchecked_shares = self._unchecked_shares()
        kwp = self._by_zone("kwp", has_own, unchecked_shares)
        expected = {
            "kwp_expected": _rounded_alike(kwp, 2),
            "area_m2_expected": _rounded_alike(self._by_zone("area_m2", has_own, unchecked_shares), 1),
            "modules_expected": _rounded_alike(kwp * 1000 / self._survey.assumptions.module_wp, 0),
        }
        precision, recall = self._precision_and_recall(capacity)
        sample = sample | {"precision": precision, "recall": recall}
        if more := capacity.more_to_halve():
            sample["more_plots_to_halve"] = more[0]
            if self._has_squares:
                sample["more_squares_to_halve"] = more[1]
        findings = Estimates(
            kwp_expected=round(capacity.estimate(), 2),
            kwp_interval=[round(end, 2) for end in capacity.interval()],
            area_m2_expected=round(float(expected["area_m2_expected"].sum()), 1),
            modules_expected=int(expected["modules_expected"].sum()),
            interval_method="sample",
            headline="kwp_expected",
            no_interval_because=None,
            poor_map=any(share is not None and share < _POOR_SHARE for share in (precision, recall)),
            sample=sample,
        )
        if self._survey.layers.weather:
            output = self._scaled_output(kwp)
            expected["kwh_expected"] = _rounded_alike(self._by_zone("kwh", has_own, unchecked_shares), 1)
            expected["peak_kw_expected"] = output.zone_peaks_kw.round(2)
            findings["kwh_expected"] = round(float(expected["kwh_expected"].sum()), 1)
            findings["peak_kw_expected"] = round(output.peak_kw, 2)
        if not self._has_squares and median_inclusion(self._strata[0]) < 0.5:
            warn(
                "An earlier release drew this review. It sees little of the ground without outlines, so its "
                "interval holds only if the map misses few arrays. A new sample needs no such assumption."
            )
        if not self._survey.zones:
            return findings, None
        return findings, self._zone_intervals(expected["kwp_expected"], has_own).assign(**expected)

    def _amounts_of(self, arrays: Arrays) -> DataFrame:
        """Return each array's zone number, its area, and its capacity and yield without whole modules."""
        zones, area_m2 = self._survey.zones, arrays.table["area_m2"].to_numpy(float)
        numbers = zones.numbers(arrays.table["zone"]) if zones else np.zeros(len(arrays), int)
        kwp_per_m2 = self._survey.assumptions.kwp_per_m2(tilts_of(arrays.roofs))
        kwh_per_m2 = np.zeros(len(arrays))
        if self._survey.layers.weather:
            kwh_per_m2 = self._output(arrays.roofs, kwp_per_m2, numbers).kwh
        rates = DataFrame({"zone": numbers, "kwp_per_m2": kwp_per_m2, "kwh_per_m2": kwh_per_m2})
        return _with_area(rates, area_m2)

    def _pieces_of(self, outlines: Polygons, amounts: DataFrame) -> GeoDataFrame:
        """Cut arrays by the checked ground. Each piece has the zone of its array, and counts at its tilt."""
        pieces = cut_by(self._ground, outlines).reset_index(drop=True)
        rates = amounts.iloc[pieces["shape"]].reset_index(drop=True)
        return pieces.join(_with_area(rates, pieces.area.to_numpy() * self._pixel_m2[pieces["plot"]]))

    def _output(self, roofs: Roofs, kwp: Floats, zones: NDArray[np.intp]) -> Output:
        layers = self._survey.layers
        assert layers.weather is not None
        faces = face_table(roofs, Series(kwp))
        return yearly_output(
            layers.weather, faces, zones, self._zone_count, layers.losses_percent, layers.azimuth_deg
        )

    def _scaled_output(self, zone_kwp: Floats) -> Output:
        zones, outlined = self._corrected["zone"].to_numpy(), self._zone_sums(self._corrected, "kwp")
        return self._output(self._roofs, self._corrected["kwp"] * zone_kwp[zones] / outlined[zones], zones)

    def _zone_sums(self, amounts: DataFrame, amount: str) -> Floats:
        return np.bincount(amounts["zone"], amounts[amount], self._zone_count).astype(float)

    def _plot_sums(self, pieces: DataFrame, values: Series) -> Floats:
        return np.bincount(pieces["plot"], values, len(self._ground)).astype(float)

    def _evidence(self, amount: str, zones: NDArray[np.intp] | None = None) -> Evidence:
        """Return the evidence on the total of an ``amount``, in these ``zones`` or else in the whole map.

        Only the capacity has an interval, so the size of a typical array is always in kWp.
        """
        before, after = self._mapped_pieces, self._checked_pieces
        slopes = fit_slopes(
            self._strata, self._plot_sums(before, before[amount]), self._plot_sums(after, after[amount])
        )
        zones = np.arange(self._zone_count) if zones is None else zones
        total = float(self._zone_sums(self._mapped, amount)[zones].sum())
        mapped, checked = (
            self._plot_sums(one, one[amount] * one["zone"].isin(zones)) for one in (before, after)
        )
        assumptions = self._survey.assumptions
        usual_kwp = float(_USUAL_ARRAY_M2 * assumptions.kwp_per_m2(assumptions.tilt_deg))
        if not self._has_squares:
            array_kwp = self._after["kwp"].median() if len(self._after) else usual_kwp
            missed = self._missed_kwp[after["zone"].isin(zones)].sum()
            return EarlierEvidence(self._strata, total, mapped, checked, slopes, array_kwp, missed)
        array_kwp = self._corrected["kwp"].mean() if len(self._corrected) else usual_kwp
        # A map of nothing but specks says nothing about the size of what it misses.
        return Evidence(self._strata, total, mapped, checked, slopes, max(array_kwp, usual_kwp / 2))

    def _precision_and_recall(self, capacity: Evidence) -> tuple[float | None, float | None]:
        mapped, true = capacity.total, capacity.estimate()
        agreed = self._plot_sums(self._checked_pieces, self._agreed_kwp)
        slopes = fit_slopes(self._strata, capacity.mapped, agreed)
        both = min(replace(capacity, checked=agreed, slopes=slopes).estimate(), mapped, true)
        return round(both / mapped, 3) if mapped else None, round(both / true, 3) if true else None

    def _have_enough_plots(self) -> NDArray[np.bool_]:
        """Return which zones have enough plots and squares for an estimate of their own."""
        if not (zones := self._survey.zones):
            return np.ones(1, bool)
        middles = shapely.point_on_surface(self._ground)
        plots, polygons = shapely.STRtree(zones.polygons).query(middles, "intersects")
        zone_of_each_plot, _ = np.unique([zones.owners[polygons], plots], axis=1)
        return np.bincount(zone_of_each_plot, minlength=self._zone_count) >= MIN_PLOTS

    def _unchecked_shares(self) -> Floats:
        """Return the share of each zone's searched ground that nobody looked at."""
        zones, ground = self._survey.zones, self._survey.ground
        if not zones or not ground:
            return np.ones(1)
        searched = zones.areas_within(ground.area).clip(min=1)
        return np.append(1 - zones.areas_within(united(self._ground)) / searched, 1).clip(min=1e-9)

    def _by_zone(self, amount: str, has_own: NDArray[np.bool_], unchecked_shares: Floats) -> Floats:
        """Split the estimate among the zones. Each gets what was seen in it, and a share of the rest."""
        whole, seen = self._evidence(amount), self._zone_sums(self._checked_pieces, amount)
        unseen = np.zeros(self._zone_count)
        for zone in np.flatnonzero(has_own):
            unseen[zone] = self._evidence(amount, np.array([zone])).estimate() - seen[zone]

        # The other zones are estimated together. Their outlines that nobody looked at count as much as the
        # map's do on average, and what is left goes to where both PV and unchecked ground are.
        others = np.flatnonzero(~has_own)
        together = self._evidence(amount, others).estimate() - seen[others].sum()
        unchecked = self._zone_sums(self._mapped, amount) - self._zone_sums(self._mapped_pieces, amount)
        outlined = whole.slopes.mean() * unchecked[others].clip(min=0)
        unseen[others] = _split(min(together, outlined.sum()), outlined)
        room = (seen[others] + outlined) * unchecked_shares[others]
        unseen[others] += _split(together - unseen[others].sum(), room)
        return seen + _split(whole.estimate() - seen.sum(), unseen.clip(min=0))

    def _zone_intervals(self, kwp: Floats, has_own: NDArray[np.bool_]) -> DataFrame:
        table = without_estimates(self._zone_count, f"fewer than {MIN_PLOTS} checked plots lie in the zone")
        if all(one.is_whole for one in self._strata):
            intervals = {zone: [value, value] for zone, value in enumerate(kwp.tolist())}
        else:
            intervals = {}
            for zone in np.flatnonzero(has_own).tolist():
                low, high = self._evidence("kwp", np.array([zone])).interval()
                # Making the zones add up may have moved the estimate.
                intervals[zone] = np.round([min(low, kwp[zone]), max(high, kwp[zone])], 2).tolist()
        rows, ends = list(intervals), list(intervals.values())
        table.loc[rows, ["kwp_low", "kwp_high"]] = np.reshape(ends, (-1, 2))
        table["kwp_interval"] = as_text(Series(map(str, ends), rows).reindex(table.index))
        table.loc[rows, "no_interval_because"] = np.nan
        return table


def _with_area(rates: DataFrame, area_m2: Floats) -> DataFrame:
    return rates.assign(area_m2=area_m2, kwp=area_m2 * rates["kwp_per_m2"], kwh=area_m2 * rates["kwh_per_m2"])


def _split(total: float, shares: Floats) -> Floats:
    return total * shares / shares.sum() if shares.any() else np.zeros(len(shares))


def _rounded_alike(parts: Floats, decimals: int) -> Floats:
    """Round the parts so that they add up to their rounded sum: those with the largest remainders go up."""
    units, remainders = np.divmod(parts * 10**decimals, 1)
    units[np.argsort(-remainders)[: round(remainders.sum())]] += 1
    return units / 10**decimals
