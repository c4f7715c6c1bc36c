"""The interval over many draws, on sums for each cell of a district of hamlets."""

import numpy as np
import pytest
import shapely

from pvlight.geo.georeference import CRS, grid_over
from pvlight.inventory.frame import PLOT_SUMS, SamplingFrame, plot_side
from pvlight.inventory.searched import SearchedGround
from pvlight.inventory.statistics import Evidence, fit_slopes
from pvlight.review.design import Design

CELLS, DRAWS = 150, 200


class District:
    """3 km × 3 km with 400 arrays, of which the map misses a share. It has false ones, scattered anywhere."""

    def __init__(self, missed, false=0.0, hamlets=25):
        rng = np.random.default_rng(7)
        places = rng.uniform(0, CELLS, (hamlets, 2))[rng.integers(hamlets, size=400)] + rng.normal(
            0, 3, (400, 2)
        )
        cells, areas = places.astype(int) % CELLS @ [CELLS, 1], rng.lognormal(3.5, 0.6, 400)
        found = areas * rng.lognormal(0, 0.15, 400) * (rng.random(400) >= missed)
        self.true, self.mapped = (np.bincount(cells, one, CELLS**2) for one in (areas, found))
        self.mapped[rng.integers(CELLS**2, size=int(400 * false))] += rng.lognormal(
            3.5, 0.6, int(400 * false)
        )

        grid = grid_over((680_000, 5_400_000, 683_000, 5_403_000), CRS("EPSG:25832"))
        columns = -(-grid.shape[1] // plot_side(grid))
        sums = np.zeros(CELLS**2, PLOT_SUMS)
        sums["cell"] = np.add.outer(np.arange(CELLS) * columns, np.arange(CELLS)).ravel()
        sums["ground"], sums["pv"] = 400, self.mapped.round()
        frame = SamplingFrame.of([sums], SearchedGround(grid, shapely.box(0, 0, *grid.shape[::-1])))
        self.design = Design.of(frame, frame.has_pv)
        self.sums = {
            kind: np.array([np.bincount(units.owners + 1, one)[1:] for one in (self.mapped, self.true)])
            for kind, units in self.design.units.items()
        }

    def evidence(self, seed, plots=100):
        draws = {
            kind: self.design.draw(kind, n, seed) for kind, n in (("plot", plots), ("square", plots * 2 // 5))
        }
        mapped, checked = np.hstack([self.sums[kind][:, drawn] for kind, (drawn, _) in draws.items()])
        strata = [stratum for _, stratum in draws.values()]
        return Evidence(strata, self.mapped.sum(), mapped, checked, fit_slopes(strata, mapped, checked), 40)


@pytest.mark.parametrize(
    ("missed", "false", "hamlets", "widest"),
    [
        (0, 0, 25, 0.25),
        (0.1, 0, 25, 0.4),
        (0.2, 0, 400, 0.8),
        (0.4, 0, 25, 0.9),
        (0, 0.03, 25, 0.3),
        (0.1, 2, 25, 1.2),
    ],
)
def test_nine_intervals_in_ten_hold_the_truth_however_the_map_errs(missed, false, hamlets, widest):
    district = District(missed, false, hamlets)
    draws, truth = [district.evidence(seed) for seed in range(DRAWS)], district.true.sum()
    low, high = np.transpose([one.interval() for one in draws])
    estimates = [one.estimate() for one in draws]
    assert np.mean(estimates) == pytest.approx(truth, rel=0.01, abs=3 * np.std(estimates) / DRAWS**0.5)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.87
    assert np.median(high - low) < widest * truth


def test_it_holds_when_all_but_a_few_plots_are_checked():
    district = District(0, 0.3, hamlets=1)
    plots, truth = len(district.design.units["plot"]) - 2, district.true.sum()
    intervals = [district.evidence(seed, plots).interval() for seed in range(100)]
    assert np.mean([low - 1e-6 <= truth <= high for low, high in intervals]) >= 0.87


def test_the_larger_sample_that_it_asks_for_about_halves_the_interval():
    district, ratios = District(0.1, 1), []
    for seed in range(20):
        first = district.evidence(seed, 50)
        second = district.evidence(seed, 50 + first.more_to_halve()[0])
        ratios.append(np.ptp(second.interval()) / np.ptp(first.interval()))
    assert np.median(ratios) == pytest.approx(0.5, abs=0.1)
