"""The size of a district's report, and the time that drawing it takes.

python -m benchmarks.report OUT [N]     N arrays, 250,000 by default, with 250 on each km². OUT gets the page

The arrays have zones, tilts and yields, all random. The imagery is noise, which compresses
worse than a photograph.
"""

import re
import sys
import time
from pathlib import Path

import numpy as np
import shapely
from geopandas import GeoDataFrame
from PIL import Image

import pvlight
from pvlight.inventory.backdrop import Backdrop, Patch
from pvlight.inventory.pictures import card_bounds
from pvlight.inventory.report import draw_map

CRS, WEST, SOUTH = "EPSG:25832", 660_000, 5_380_000


def random_outlines(count: int, side_m: float, rng: np.random.Generator) -> np.ndarray:
    """Return rectangles and, for a third of the arrays, L shapes, from north to south."""
    box, corner = [(0, 0), (2, 0), (2, 1), (0, 1)], [(0, 0), (2, 0), (2, 1), (1, 1), (1, 2), (0, 2)]
    outlines = np.empty(count, object)
    for shape, chosen in ((box, np.arange(count) % 3 > 0), (corner, np.arange(count) % 3 == 0)):
        xy = np.array(shape) * rng.lognormal(1.2, 0.4, (chosen.sum(), 1, 2))
        turned = (xy[..., 0] + 1j * xy[..., 1]) * np.exp(2j * np.pi * rng.random((chosen.sum(), 1)))
        placed = turned + rng.random((chosen.sum(), 2)) @ [[side_m], [1j * side_m]] + complex(WEST, SOUTH)
        outlines[chosen] = shapely.polygons(np.stack([placed.real, placed.imag], axis=-1))
    return outlines[np.argsort(-shapely.bounds(outlines)[:, 3])]


def main(out: str, arrays: str = "250000") -> None:
    count, rng = int(arrays), np.random.default_rng(0)
    side_m = 1000 * (count / 250) ** 0.5
    outlines = random_outlines(count, side_m, rng)
    district = shapely.box(WEST, SOUTH, WEST + side_m, SOUTH + side_m)
    seeds = shapely.multipoints(rng.random((max(2, count // 500), 2)) * side_m + (WEST, SOUTH))
    cells = shapely.intersection(
        shapely.get_parts(shapely.voronoi_polygons(seeds, extend_to=district)), district
    )
    zones = GeoDataFrame({"name": [f"Feeder {n}" for n in range(len(cells))]}, geometry=cells, crs=CRS)
    pv_map = pvlight.measure(GeoDataFrame(geometry=outlines, crs=CRS), zones=zones, zone_field="name")

    count = len(pv_map.arrays)
    table = pv_map.arrays.assign(
        existence_probability=rng.beta(4, 1, count),
        tilt_deg=rng.uniform(10, 55, count),
        azimuth_deg=rng.uniform(60, 300, count),
        tilt_source="dsm",
        roof_faces=1,
        kwh_per_year=pv_map.arrays["kwp"] * rng.uniform(800, 1100, count),
    )
    weather = {"file": "year.epw", "losses_percent": 14, "assumed_azimuth_deg": None}
    summary = pv_map.summary | {"assumed_tilt_share": 0, "weather": weather, "kwh_per_year": 0, "peak_kw": 0}

    def noise(bounds: tuple[int, int, int, int], side: int) -> Patch:
        return Patch.of(bounds, Image.fromarray(rng.integers(60, 160, (side, side, 3), np.uint8)))

    grid, largest = pv_map.grid, table.nlargest(1000, "area_m2").geometry.to_numpy()
    close_ups = [noise(card_bounds(one, 0.1), 200) for one in grid.to_pixels(largest, table.crs)]
    backdrop = Backdrop([noise((0, 0, *grid.shape[::-1]), 2400)], close_ups)
    start = time.process_time()
    page = draw_map(table, pv_map.zones, None, summary, grid, backdrop, zone_shapes=pv_map.zone_shapes).report
    seconds = time.process_time() - start
    Path(out).mkdir(exist_ok=True)
    size = Path(out, "report.html").write_bytes(page.encode())
    print(
        f"{count:,} arrays on {side_m**2 / 1e6:,.0f} km²: {size / 1e6:.2f} MB, in {seconds:.0f} CPU seconds"
    )
    print(*re.findall(r"To keep this file small.*", page))


if __name__ == "__main__":
    main(*sys.argv[1:])
