"""How often the interval holds, and what checking a map costs.

python -m benchmarks.sampling coverage WORK OWN.ckpt FOREIGN.ckpt SCENE.tif…   the interval of a sample
python -m benchmarks.sampling mend WORK FOREIGN.ckpt SCENE.tif…                fine-tuning on checked plots
python -m benchmarks.sampling scale WORK                                       a map of 1,000 km²

Each SCENE.tif has its labels in SCENE.geojson. Maps are kept in WORK, and made only if they are not there.
"""

import subprocess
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
from pvlight.geo.georeference import CRS, grid_over
from pvlight.inventory.arrays import MODULE_SIZE_M, MODULE_WP, Assumptions
from pvlight.inventory.backdrop import Backdrop
from pvlight.inventory.frame import SamplingFrame, plot_side
from pvlight.inventory.layers import Layers, LayerSources
from pvlight.inventory.summary import provenance_of
from pvlight.inventory.survey import Survey
from pvlight.review.review import Draw, cut_by
from pvlight.review.statistics import Evidence

DRAWS = 500
MODULES = Assumptions(*MODULE_SIZE_M, MODULE_WP, tilt_deg=0, min_area_m2=1)
KWP_PER_M2 = MODULES.kwp_per_m2(0)
# A small process starts the command, because a child's peak counts its parent's size at the fork.
MEASURED = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, capture_output=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
print(f"{time.perf_counter() - start:.0f} s, {peak:.0f} MB")
"""


def labels_of(scenes):
    files = pandas.concat(geopandas.read_file(Path(one).with_suffix(".geojson")) for one in scenes)
    return geopandas.GeoDataFrame(geometry=shapely.get_parts(files.make_valid().union_all()), crs=files.crs)


def kept_map(folder, images, model=None, **options):
    if not (folder / "summary.json").exists():
        pvlight.vectorize(images, model, out=folder, **options)
    return pvlight.read_map(folder)


def checked(pv_map, labels, plots, seed=0):
    """A review with the labels as the checker."""
    review = pvlight.draw_sample(pv_map, plots, seed)
    review.plots["checked"] = True
    review.arrays = labels.clip(review.plots, keep_geom_type=True)
    return review


def as_masks(folder, scenes, arrays):
    folder.mkdir(exist_ok=True)
    for scene in scenes:
        with rasterio.open(scene) as file:
            mask = rasterize(arrays.geometry, file.shape, transform=file.transform, dtype="uint8")
            profile = {
                "crs": file.crs,
                "transform": file.transform,
                "height": file.height,
                "width": file.width,
            }
            with rasterio.open(folder / Path(scene).name, "w", count=1, dtype="uint8", **profile) as out:
                out.write(mask, 1)
                out.write_mask(file.dataset_mask())
    return folder


def without_a_share(arrays, share):
    """Erase random arrays, as many as fit into that share of the area."""
    erased, room = [], share * arrays.area.sum()
    for number in np.random.default_rng(0).permutation(len(arrays)):
        if (area := arrays.area[number]) <= room:
            erased, room = [*erased, number], room - area
    return arrays.drop(erased)


class Population:
    """Every plot of a map beside its labels, so that a draw costs no geometry."""

    def __init__(self, pv_map, labels):
        frame, self.kwp_per_pixel = pv_map.frame, pv_map.frame.grid.pixel_m2 * KWP_PER_M2
        plots = frame.polygons(np.arange(len(frame.cells)))
        found, self.true = (
            frame.grid.to_pixels(one.geometry.to_numpy(), one.crs) for one in (pv_map.arrays, labels)
        )
        missed = np.delete(self.true, cut_by(found, self.true)["shape"])
        self.pieces = cut_by(plots, self.true)
        amounts = {"mapped": cut_by(plots, found), "checked": self.pieces, "missed": cut_by(plots, missed)}
        self.plots = self.kwp_per_pixel * pandas.DataFrame(
            {name: np.bincount(one["plot"], one.area, len(plots)) for name, one in amounts.items()}
        )
        self.weights = frame.weights

    def evidence(self, count, seed, uniform=False):
        weights = np.ones_like(self.weights) if uniform else self.weights
        draw = Draw.of(weights, count, seed)
        met = self.true[np.unique(self.pieces["shape"][self.pieces["plot"].isin(draw.plots)])]
        array = np.median(shapely.area(met)) * self.kwp_per_pixel if len(met) else 30 * KWP_PER_M2
        plots = self.plots.iloc[draw.plots].assign(weight=weights[draw.plots])
        return Evidence(self.plots["mapped"].sum(), plots, draw.rank, np.median(weights), array)

    def figures(self, count, uniform):
        truth = self.plots["checked"].sum()
        draws = (self.evidence(count, seed, uniform) for seed in range(DRAWS))
        total, low, high = np.transpose([(one.estimate(), *one.interval()) for one in draws]) / truth
        held = np.mean((low <= 1) & (high >= 1))
        return f"{held:.0%}, {np.median(high - low):.0%}, {np.median(abs(total - 1)):.1%}"


def coverage(work, own, foreign, *scenes):
    work, labels = Path(work), labels_of(scenes)
    maps = {
        "own model": kept_map(work / "own", scenes, own),
        "foreign model": kept_map(work / "foreign", scenes, foreign),
    }
    arrays = maps["own model"].arrays
    for name, shapes in (("mask", arrays), ("erased", without_a_share(arrays, 0.05))):
        maps[name] = kept_map(work / name, as_masks(work / f"{name}-sheets", scenes, shapes), mask=True)
    rows = []
    for name, pv_map in maps.items():
        population = Population(pv_map, labels)
        whole = pvlight.estimate(pv_map, checked(pv_map, labels, 100)).summary
        quick = np.round(population.evidence(100, 0).interval(), 1)
        print(f"{name}, seed 0: `estimate` gives {whole['kwp_interval']}, and this script {quick}")
        error = population.plots["mapped"].sum() / population.plots["checked"].sum() - 1
        cases = (30, False), (100, False), (300, False), (100, True)
        rows.append([name, f"{error:+.0%}", *(population.figures(*case) for case in cases)])
    print(f"{len(population.plots):,} plots. Each cell: coverage, median width, median error.")
    print(tabulate(rows, ["map", "its error", "30 plots", "100 plots", "300 plots", "100 uniform plots"]))


def mend(work, checkpoint, *scenes):
    work, labels = Path(work), labels_of(scenes)
    before = kept_map(work / "foreign", scenes, checkpoint)
    review = checked(before, labels, 100)
    data = pvlight.tile(scenes, work / "tiles", review.arrays, aoi=review.plots, tile_size=192)
    settings = [
        f"init={checkpoint}",
        "experiment=cpu",
        "trainer.max_time='00:00:05:00'",
        "trainer.max_epochs=1000",
    ]
    settings += [f"model.gsd={before.summary['model_gsd']}", "trainer.check_val_every_n_epoch=10"]
    after = kept_map(work / "mended", scenes, pvlight.train(data, work / "run", settings))
    plots, everywhere = review.plots.union_all(), labels.union_all()
    for name, pv_map in (("before", before), ("after", after)):
        found = pv_map.arrays.union_all()
        for where, one, true in (
            ("all", found, everywhere),
            ("outside the plots", found - plots, everywhere - plots),
        ):
            error, iou = one.area / true.area - 1, (one & true).area / (one | true).area
            print(f"{name}, {where}: error {error:+.0%}, IoU {iou:.2f}")


def scale(work):
    """The map is built from 250,000 rectangles, because finding them in 1,000 km² of imagery takes days."""
    work, rng, side = Path(work), np.random.default_rng(0), 31_620
    grid = grid_over((660_000, 5_400_000, 660_000 + side, 5_400_000 + side), CRS("EPSG:25832"))
    across, pixels = grid.shape[1] // plot_side(grid), plot_side(grid)
    with_pv = rng.choice(across**2, 250_000, replace=False)
    top, left = np.multiply(np.divmod(with_pv, across), pixels) + rng.integers(0, 90, (2, len(with_pv)))
    boxes = shapely.box(
        left, top, left + rng.integers(30, 100, len(left)), top + rng.integers(20, 60, len(left))
    )
    found = geopandas.GeoDataFrame(
        {"mean_probability": 0.9, "existence_probability": rng.random(len(boxes))}, geometry=boxes
    )
    steps = rng.integers(50, 60, across**2).astype(np.uint8)
    steps[with_pv] -= 40
    frame = SamplingFrame(grid, np.arange(across**2), steps, shapely.box(0, 0, *grid.shape), None)
    survey = Survey(grid, grid.crs, MODULES, None, Layers(LayerSources()))
    provenance = provenance_of(
        pvlight.measure(grid.project(boxes[:1], grid.crs)[0], source_crs="EPSG:25832").summary
    )
    backdrop = Backdrop.blank([frame.footprint], grid)
    pv_map = survey.to_map(survey.measure(found), provenance, backdrop, frame, changes=None)
    pv_map.write(work / "large")
    print(f"{len(frame.cells):,} plots take {(work / 'large/sampling.npz').stat().st_size / 1e6:.1f} MB")
    checked(pv_map, pv_map.arrays[::2], 100).write(work / "checked")
    for command in (["sample", "large", "review"], ["estimate", "large", "checked", "estimate"]):
        measured = [sys.executable, "-c", MEASURED, sys.executable, "-m", "pvlight", *command]
        print(command[0], subprocess.check_output(measured, cwd=work, text=True), end="")


if __name__ == "__main__":
    warnings.simplefilter("ignore", pvlight.PvlightWarning)
    {"coverage": coverage, "mend": mend, "scale": scale}[sys.argv[1]](*sys.argv[2:])
