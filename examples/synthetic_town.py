"""Writes what docs/your-own-data.md starts from: an orthophoto, and polygons for its western half.

python examples/synthetic_town.py OUT
"""

import sys
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from rasterio import Affine

from pvlight.data.synthetic import GSD, village
from pvlight.geo.raster import write_raster

CRS, WEST, NORTH = "EPSG:25832", 680_000, 5_400_000
HEIGHT, WIDTH = 2048, 3584
KWP_PER_M2 = 0.4 / (1.722 * 1.134)  # vectorize's default module, lying flat


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    town = village(HEIGHT, WIDTH, np.random.default_rng(0))
    transform = Affine(GSD, 0, WEST, 0, -GSD, NORTH)
    write_raster(out / "ortho.tif", town.rgb, synthetic=True, transform=transform, crs=CRS)
    arrays = shapely.transform(town.arrays, lambda metres: metres * (1, -1) + (WEST, NORTH))
    area = shapely.box(WEST, NORTH - HEIGHT * GSD, WEST + WIDTH * GSD / 2, NORTH)
    labels = arrays[shapely.intersects(arrays, area)]
    for name, shapes in (("labels.gpkg", labels), ("area.gpkg", [area])):
        pyogrio.raw.write(out / name, shapely.to_wkb(shapes), [], [], geometry_type="Polygon", crs=CRS)
    kwp = shapely.area(arrays).sum() * KWP_PER_M2
    print(f"The town has {len(arrays)} arrays and {kwp:,.1f} kWp. {len(labels)} are labelled.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
