"""Shapes that invite quadratic work, at one and at ten times the size.

python -m benchmarks.sizes

Each case runs in a process of its own. Its seconds are CPU time, and its megabytes those beyond the imports.
"""

import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import shapely
from geopandas import GeoDataFrame
from tabulate import tabulate

from pvlight import PvlightWarning, measure


def frame(shapes: object, **fields: object) -> GeoDataFrame:
    shapes = shapely.transform(np.atleast_1d(shapes), lambda xy: xy + np.array([680_000, 5_400_000]))
    return GeoDataFrame(fields, geometry=shapes, crs=25832)


def tables(count: int, offset_m: float = 0) -> np.ndarray:
    """The tables of a solar park, of 10 m × 2 m."""
    row, column = np.divmod(np.arange(count), int(count**0.5))
    x, y = column * 10.5 + offset_m, row * 2.5 + offset_m / 2
    return shapely.box(x, y, x + 10, y + 2)


def earlier_array_of_many_parts(count: int) -> None:
    measure(frame(tables(count, 0.7)), previous=measure(frame(shapely.multipolygons(tables(count)))))


def later_array_of_many_parts(count: int) -> None:
    measure(frame(shapely.multipolygons(tables(count, 0.7))), previous=measure(frame(tables(count))))


def building_of_many_parts(count: int) -> None:
    parts = shapely.multipolygons(tables(count))
    measure(frame(tables(count, 0.7)), buildings=frame(parts, name=["park"]), building_field="name")


def identical_polygons(count: int) -> None:
    measure(frame([shapely.box(0, 0, 8, 4)] * count))


def nearly_identical_polygons(count: int) -> None:
    x, y = np.random.default_rng(0).normal(0, 0.2, (2, count))
    measure(frame(shapely.box(x, y, x + 8, y + 4)))


def entries_at_one_point(count: int) -> None:
    register = frame([shapely.Point(5, 1)] * count, kwp=np.full(count, 4))
    measure(frame(tables(count)), register=register, register_field="kwp")


def cost(case: object, count: int) -> tuple[float, float]:
    warnings.simplefilter("ignore", PvlightWarning)
    case(20)  # This loads what is imported late.
    seconds, kilobytes = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    case(count)
    return time.process_time() - seconds, (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - kilobytes
    ) / 1024


if __name__ == "__main__":
    cases = {
        earlier_array_of_many_parts: 5000,
        later_array_of_many_parts: 5000,
        building_of_many_parts: 5000,
        identical_polygons: 3000,
        nearly_identical_polygons: 3000,
        entries_at_one_point: 3000,
    }
    rows = []
    for case, count in cases.items():
        rows.append([case.__name__.replace("_", " "), count])
        for size in (count, 10 * count):
            with ProcessPoolExecutor(1) as process:
                rows[-1] += process.submit(cost, case, size).result()
    print(tabulate(rows, ["case", "count", "seconds", "MB", "seconds at × 10", "MB"], floatfmt=".1f"))
