"""How often the interval holds, and what checking a large map costs.

python -m benchmarks.sampling scenes WORK FOREIGN.ckpt SCENE.tif…   the built-in model, and one from elsewhere
python -m benchmarks.sampling district WORK                         scattered hamlets, with arrays missing
python -m benchmarks.sampling scale WORK                            a map of 1,000 km²

Each SCENE.tif has its labels in SCENE.geojson. Maps are kept in WORK, and made only if they are not there.
"""

import sys
import warnings
from pathlib import Path

import geopandas
import numpy as np
import pandas
import rasterio
import shapely
from rasterio.features import rasterize
from tabulate import tabulate

import pvlight
from benchmarks.measured import measured
from pvlight.geo.georeference import CRS, grid_over
from pvlight.inventory.arrays import MODULE_SIZE_M, MODULE_WP, TILT_DEG, Assumptions
from pvlight.inventory.frame import PLOT_SUMS, SamplingFrame, plot_side
from pvlight.inventory.layers import Layers
from pvlight.inventory.searched import SearchedGround
from pvlight.inventory.statistics import SQUARES_PER_PLOT, Evidence, fit_slopes
from pvlight.inventory.summary import provenance_of
from pvlight.inventory.survey import Survey
from pvlight.review.design import PLOT, SQUARE, Design

DRAWS = 500
ASSUMPTIONS = Assumptions.of(MODULE_SIZE_M, MODULE_WP, TILT_DEG, min_area_m2=1)
WEST, SOUTH, UTM = 660_000, 5_400_000, "EPSG:25832"
DISTRICT_M, HAMLETS = 6000, 60


def labels_of(scenes):
    files = pandas.concat(geopandas.read_file(Path(one).with_suffix(".geojson")) for one in scenes)
    return geopandas.GeoDataFrame(geometry=shapely.get_parts(files.make_valid().union_all()), crs=files.crs)


def kept_map(folder, images, model=None, **options):
    if not (folder / "summary.json").exists():
        pvlight.vectorize(images, model, out=folder, **options)
    return pvlight.read_map(folder)


def checked(pv_map, labels, plots=100, seed=0):
    """A review with the labels as the checker."""
    review = pvlight.draw_sample(pv_map, plots, seed)
    review.plots["checked"] = True
    review.arrays = labels.clip(review.plots, keep_geom_type=True)
    return review


class Population:
    """What a map and its labels have in every plot and square, so that a draw costs no geometry."""

    def __init__(self, pv_map, labels):
        frame, grid = pv_map.frame, pv_map.grid
        kwp_per_pixel = grid.pixel_m2 * ASSUMPTIONS.kwp_per_m2(TILT_DEG)
        outlines = [grid.to_pixels(one.geometry.to_numpy(), one.crs) for one in (pv_map.arrays, labels)]
        cells = [kwp_per_pixel * frame.areas_in_cells(frame.ground.clip(one)) for one in outlines]
        self.mapped, self.true = np.sum(cells, axis=1)
        self.array = self.mapped / len(pv_map.arrays)
        self.design = Design.of(frame, frame.has_pv)
        self.sums = {
            kind: np.array([np.bincount(units.owners + 1, one)[1:] for one in cells])
            for kind, units in self.design.units.items()
        }

    def estimate(self, plots, seed):
        """Return the estimate and the ends of its interval."""
        sizes = {PLOT: plots, SQUARE: round(plots * SQUARES_PER_PLOT)}
        draws = {kind: self.design.draw(kind, size, seed) for kind, size in sizes.items()}
        mapped, true = np.hstack([self.sums[kind][:, drawn] for kind, (drawn, _) in draws.items()])
        strata = [stratum for _, stratum in draws.values()]
        evidence = Evidence(strata, self.mapped, mapped, true, fit_slopes(strata, mapped, true), self.array)
        return evidence.estimate(), *evidence.interval()

    def draws(self, plots):
        """Return the estimates, the lower ends and the upper ends, as shares of the truth."""
        return np.transpose([self.estimate(plots, seed) for seed in range(DRAWS)]) / self.true


def figures(estimates, lows, highs):
    # Where a sample has seen all PV, the lower end is the truth itself, but for rounding.
    held, width = np.mean((lows.round(9) <= 1) & (highs.round(9) >= 1)), np.median(highs - lows)
    return f"{held:.1%}, {width:.0%}, {np.median(abs(estimates - 1)):.1%}, {np.mean(estimates - 1):+.1%}"


def print_coverage(maps, labels):
    rows = []
    for name, pv_map in maps.items():
        population = Population(pv_map, labels)
        whole = pvlight.estimate(pv_map, checked(pv_map, labels)).summary["kwp_interval"]
        quick = np.round(population.estimate(100, 0)[1:], 1).tolist()
        print(f"{name}, seed 0: `estimate` gives {whole}, and this script {quick}")
        small, default, doubled = map(population.draws, (30, 100, 200))
        widths = default[2] - default[1]
        if_wide = np.where(widths > np.median(widths), doubled, default)
        error = f"{population.mapped / population.true - 1:+.0%}"
        rows.append([name, error, *(figures(*one) for one in (default, small, doubled, if_wide))])
    print("Each cell: coverage, median width, median error, mean error.")
    print(tabulate(rows, ["map", "its error", "100 plots", "30 plots", "200 plots", "100, doubled if wide"]))


def scenes(work, foreign, *images):
    models = {"builtin": "builtin", "foreign": foreign}
    print_coverage(
        {name: kept_map(Path(work, name), images, one) for name, one in models.items()}, labels_of(images)
    )


def district(work):
    """Hamlets of very different sizes, and a tenth of the arrays on lone farms. The maps are masks of 1 m."""
    rng = np.random.default_rng(0)
    sizes = np.ceil(rng.lognormal(np.log(11), 0.7, HAMLETS)).astype(int)
    sizes = np.append(sizes, np.ones(sizes.sum() // 9, int))
    hamlets = np.repeat(np.arange(len(sizes)), sizes)
    centres = rng.uniform(400, DISTRICT_M - 400, (len(sizes), 2))[hamlets]
    spread_m = 20 * np.sqrt(sizes[hamlets, None])
    middles = rng.normal(centres, spread_m)
    areas = rng.lognormal(np.log(35), 0.7, len(hamlets))
    true, found = (_boxes(middles, one) for one in (areas, areas * rng.lognormal(0, 0.1, len(areas))))
    by_array = rng.permutation(len(areas)) / len(areas)
    by_hamlet = rng.permutation(len(sizes))[hamlets] / len(sizes)
    # One house in five has PV.
    houses = np.concatenate([middles, *(rng.normal(centres, spread_m) for _ in range(4))])
    footprints = geopandas.GeoDataFrame(
        {"name": range(len(houses))}, geometry=_boxes(houses, np.full(len(houses), 120)), crs=UTM
    )

    work, maps = Path(work), {}
    for share in (0, 0.1, 0.25, 0.4):
        maps[f"{share:.0%} of the arrays missing"] = _district_map(
            work / f"{share:.2f}", found[by_array >= share]
        )
    in_kept_hamlets = found[by_hamlet >= 0.25]
    maps["25% of the hamlets missing"] = _district_map(work / "hamlets", in_kept_hamlets)
    maps["the same, with buildings"] = _district_map(
        work / "buildings", in_kept_hamlets, buildings=footprints, building_field="name"
    )
    print(f"{len(true):,} arrays in {DISTRICT_M**2 / 1e6:.0f} km²")
    print_coverage(maps, geopandas.GeoDataFrame(geometry=shapely.get_parts(shapely.union_all(true)), crs=UTM))


def _district_map(folder, outlines, **options):
    folder.mkdir(parents=True, exist_ok=True)
    transform = rasterio.Affine(1, 0, WEST, 0, -1, SOUTH + DISTRICT_M)
    profile = {"crs": UTM, "transform": transform, "height": DISTRICT_M, "width": DISTRICT_M, "count": 1}
    with rasterio.open(folder / "mask.tif", "w", dtype="uint8", compress="deflate", **profile) as file:
        file.write(rasterize(outlines, file.shape, transform=transform, dtype="uint8"), 1)
    return kept_map(folder / "map", folder / "mask.tif", mask=True, **options)


def _boxes(middles, areas):
    """Rectangles that are twice as long as they are wide."""
    halves = np.sqrt(np.outer(areas, [2, 0.5])) / 2
    return shapely.box(*(middles - halves + (WEST, SOUTH)).T, *(middles + halves + (WEST, SOUTH)).T)


def large_map(folder):
    """The map is built from 250,000 rectangles, because finding them in 1,000 km² of imagery takes days."""
    if (folder / "summary.json").exists():
        return pvlight.read_map(folder)
    rng, side = np.random.default_rng(0), 31_620
    grid = grid_over((WEST, SOUTH, WEST + side, SOUTH + side), CRS(UTM))
    across, pixels = grid.shape[1] // plot_side(grid), plot_side(grid)
    with_pv = rng.choice(across**2, 250_000, replace=False)
    top, left = np.multiply(np.divmod(with_pv, across), pixels) + rng.integers(0, 90, (2, len(with_pv)))
    boxes = shapely.box(
        left, top, left + rng.integers(30, 100, len(left)), top + rng.integers(20, 60, len(left))
    )
    found = geopandas.GeoDataFrame(
        {"mean_probability": 0.9, "existence_probability": rng.random(len(boxes))}, geometry=boxes
    )
    sums = np.zeros(across**2, PLOT_SUMS)
    sums["cell"], sums["ground"], sums["pv"][with_pv] = np.arange(across**2), pixels**2, shapely.area(boxes)
    frame = SamplingFrame.of([sums], SearchedGround(grid, shapely.box(0, 0, *grid.shape)))
    provenance = provenance_of(pvlight.measure(grid.project(boxes[:1], grid.crs)[0], source_crs=UTM).summary)
    survey = Survey(grid, grid.crs, ASSUMPTIONS, Layers(), provenance, inputs=(), frame=frame)
    survey.to_map(survey.measure(found)).write(folder)
    return pvlight.read_map(folder)


def scale(work):
    work = Path(work)
    large, review = work / "large", work / "checked"
    pv_map = large_map(large)
    print(f"{len(pv_map.frame.cells):,} cells take {(large / 'sampling.npz').stat().st_size / 1e6:.1f} MB")
    checked(pv_map, pv_map.arrays[::2]).write(review)
    for command in (["sample", large, work / "review"], ["estimate", large, review, work / "estimate"]):
        seconds, megabytes = measured(sys.executable, "-m", "pvlight", *command)
        print(f"{command[0]}: {seconds:.0f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    warnings.simplefilter("ignore", pvlight.PvlightWarning)
    {"scenes": scenes, "district": district, "scale": scale}[sys.argv[1]](*sys.argv[2:])
