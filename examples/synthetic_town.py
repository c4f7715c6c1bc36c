"""Write the input of docs/your-own-data.md: an orthophoto of a town, and labels for its western half.

python examples/synthetic_town.py OUT
"""

import sys
from pathlib import Path

import rasterio
import shapely
from geopandas import GeoSeries

import pvlight

KWP_PER_M2 = 0.4 / (1.722 * 1.134)  # This is vectorize's default module, lying flat.


def main(out: Path) -> None:
    arrays = pvlight.synthetic_roofs(out / "ortho.tif", shape=(2048, 3584), seed=0)
    with rasterio.open(out / "ortho.tif") as ortho:
        west, south, east, north = ortho.bounds
    area = shapely.box(west, south, (west + east) / 2, north)
    labels = arrays[arrays.intersects(area)]
    labels.to_file(out / "labels.gpkg")
    GeoSeries([area], crs=arrays.crs).to_file(out / "area.gpkg")
    kwp = arrays.area.sum() * KWP_PER_M2
    print(f"The town has {len(arrays)} arrays and {kwp:,.1f} kWp. {len(labels)} arrays are labelled.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
