"""How the time and memory of `vectorize --mask` grow with each kind of large input.

    python benchmarks/scaling.py [CASE ...]

Each case is mapped at one and at ten times its size, each time in a new process. The time is the CPU
time of the library call, from reading the files to writing the map, without Python's start and its imports.
"""

import argparse
import math
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import rasterio
import shapely
from geopandas import GeoDataFrame
from rasterio import Affine
from tabulate import tabulate

PLOT_PX = 40


def save_mask(path, mask, gsd, top=0, left=0, nodata=None):
    place = Affine(gsd, 0, 690_000, 0, -gsd, 5_336_000) * Affine.translation(left, top)
    profile = {
        "dtype": "uint8",
        "crs": "EPSG:25832",
        "transform": place,
        "compress": "deflate",
        "tiled": True,
        "nodata": nodata,
    }
    with rasterio.open(path, "w", "GTiff", *mask.shape[::-1], 1, **profile) as file:
        file.write(mask.astype(np.uint8), 1)
    return path


def save_polygons(path, polygons):
    """Save polygons that are in the pixels of a town."""
    placed = shapely.transform(np.array(polygons), lambda xy: xy * (0.5, -0.5) + (690_000, 5_336_000))
    GeoDataFrame({"name": range(len(placed))}, geometry=placed, crs=25832).to_file(path)
    return path


def farm(folder, hectares, slope=0):
    """One array at 10 cm: rows of modules that a service row connects."""
    side = round(1000 * hectares**0.5)
    y, x = (axis.astype(np.int32) for axis in np.ogrid[:side, :side])
    rows = (y - (slope * x).astype(np.int32)) % 60 < 40
    frame = (np.minimum(x, y) > 5) & (np.maximum(x, y) < side - 5)
    return {"image": save_mask(folder / "a.tif", (rows | (x < 40) | (y < 40)) & frame, 0.1)}


def slanted_farm(folder, hectares):
    """The same with slanted rows, whose traces turn at every few pixels."""
    return farm(folder, hectares, slope=0.3)


def pinholes(folder, count):
    """One array with holes of 0.09 m², which are filled."""
    y, x = np.ogrid[: 20 * math.isqrt(count), : 20 * math.isqrt(count)]
    return {"image": save_mask(folder / "a.tif", (abs(y % 20 - 10) > 1) | (abs(x % 20 - 10) > 1), 0.1)}


def holes(folder, count):
    """The same, with all holes kept."""
    return pinholes(folder, count) | {"min_hole_m2": 0}


def town_mask(plots):
    y, x = (axis % PLOT_PX for axis in np.ogrid[: PLOT_PX * plots, : PLOT_PX * plots])
    return (y >= 8) & (y < 16) & (x >= 12) & (x < 24)


def plot_corners(arrays):
    return product(range(0, PLOT_PX * math.isqrt(arrays), PLOT_PX), repeat=2)


def town(folder, arrays):
    """Small arrays at 50 cm. The following cases add their input to it."""
    return {"image": save_mask(folder / "a.tif", town_mask(math.isqrt(arrays)), 0.5)}


def footprints(folder, arrays):
    """An area of interest with a polygon for each array, which cuts it."""
    boxes = [shapely.box(x + 9, y + 9, x + 30, y + 30) for x, y in plot_corners(arrays)]
    return town(folder, arrays) | {"aoi": save_polygons(folder / "aoi.gpkg", boxes)}


def border(folder, arrays):
    """An area of interest whose ragged border has ten vertices for each array."""
    turn, half = np.linspace(0, math.tau, 10 * arrays, endpoint=False), PLOT_PX * math.isqrt(arrays) / 2
    radii = half - 20 + np.random.default_rng(0).uniform(-10, 10, len(turn))
    ring = np.c_[np.cos(turn), np.sin(turn)] * radii[:, None] + half
    return town(folder, arrays) | {"aoi": save_polygons(folder / "aoi.gpkg", [shapely.Polygon(ring)])}


def zones(folder, arrays):
    """As many zones as arrays, with each array in two of them."""
    boxes = [shapely.box(x - 20, y, x + 20, y + PLOT_PX) for x, y in plot_corners(arrays)]
    return town(folder, arrays) | {"zones": save_polygons(folder / "zones.gpkg", boxes), "zone_field": "name"}


def void_background(folder, arrays):
    """The town in a mask whose background is nodata."""
    return {"image": save_mask(folder / "a.tif", town_mask(math.isqrt(arrays)), 0.5, nodata=0)}


def gaps(folder, arrays):
    """The town with a gap beside each array, so that the searched ground has as many holes."""
    mask = town_mask(math.isqrt(arrays))
    return {"image": save_mask(folder / "a.tif", mask + 255 * np.roll(mask, 20, 0), 0.5, nodata=255)}


def too_many(folder, millions):
    """More arrays than the limit, of one pixel each. The time is that until they are refused."""
    is_odd = np.arange(round(2000 * millions**0.5)) % 2 == 1
    return {"image": save_mask(folder / "a.tif", is_odd[:, None] & is_odd, 1.5)}


def sheets(folder, count):
    """Sheets of 40 px in one folder, with one array each."""
    for left, top in plot_corners(count):
        save_mask(folder / f"{top}_{left}.tif", town_mask(1), 0.5, top, left)
    return {"image": folder}


CASES = {farm: 10, slanted_farm: 2.5, pinholes: 2_500, holes: 400, town: 1_000}
CASES |= {footprints: 1_000, border: 1_000, zones: 400, sheets: 200}
CASES |= {void_background: 1_000, gaps: 1_000, too_many: 6}


def mapped(options):
    """Return the arrays, seconds and peak megabytes of one call."""
    from pvlight import InputError, vectorize

    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as out:
        start = time.process_time()
        try:
            arrays = vectorize(mask=True, out=out, **options).summary["arrays"]
        except InputError:
            arrays = "refused"
        seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return arrays, seconds, peak / 1e6


def in_new_process(function, *arguments):
    """A process inherits its parent's peak memory, so the inputs too are made in one of their own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    cases = {case.__name__: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--sizes", nargs="+", type=int, help="in place of each case's own two")
    arguments, rows = parser.parse_args(), []
    for case in map(cases.__getitem__, arguments.cases):
        times = []
        for size in arguments.sizes or (CASES[case], 10 * CASES[case]):
            with tempfile.TemporaryDirectory() as folder:
                arrays, seconds, megabytes = in_new_process(mapped, in_new_process(case, Path(folder), size))
            times.append(seconds)
            rows.append([case.__name__, size, arrays, seconds, seconds / times[0], round(megabytes)])
    print(tabulate(rows, ["case", "size", "arrays", "seconds", "ratio", "MB"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
