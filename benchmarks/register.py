"""How well a register is matched to a map, and how fast.

python -m benchmarks.register DATA [--only bern terraces speed] [--split val]
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from geopandas import GeoDataFrame
from PIL import Image
from rasterio import Affine
from tabulate import tabulate

import pvlight
from benchmarks.measured import measured
from benchmarks.terraces import CRS, town
from benchmarks.vectorize import save

SEEN = ["matched", "other_size"]
# Bern's chips have 125 px of 20 cm. The gap of nodata keeps an array from running into the next chip.
CHIP_PX, STEP_PX, CHIPS = 125, 149, Affine(0.2, 0, 680_000, 0, -0.2, 5_400_000)


def map_of_chips(data: Path, split: str, work: Path) -> tuple[pvlight.PVMap, GeoDataFrame]:
    """Map the chips of plants of up to 20 kWp from before 2023. Each plant's point is its chip's centre."""
    plants = pd.read_csv(data / "bern" / "register.csv")
    plants = plants[(plants.split == split) & (plants.kwp <= 20) & (plants.last_year < 2023)]
    columns = int(np.ceil(np.sqrt(len(plants))))
    tops, lefts = np.multiply(np.divmod(np.arange(len(plants)), columns), STEP_PX)
    rgba = Image.new("RGBA", (columns * STEP_PX, columns * STEP_PX))
    for name, left, top in zip(plants.image, lefts, tops, strict=True):
        rgba.paste(Image.open(data / "bern" / name), (left, top))
    bands = np.array(rgba).transpose(2, 0, 1)
    pv_map = pvlight.vectorize(save(work / "chips.tif", bands[:3], CHIPS, bands[3] > 0))
    centres = shapely.points(*(CHIPS * (lefts + CHIP_PX / 2, tops + CHIP_PX / 2)))
    return pv_map, GeoDataFrame({"kwp": plants.kwp.to_numpy()}, geometry=centres, crs=CRS)


def bern(data: Path, split: str, work: Path) -> None:
    """Remove each fifth of the register in turn, so that every plant is removed once."""
    pv_map, plants = map_of_chips(data, split, work)
    chips = plants.buffer(CHIP_PX / 2 * CHIPS.a, cap_style="square").to_frame("geometry")
    chip_of = pv_map.arrays.set_geometry(pv_map.arrays.representative_point()).sjoin(chips)["index_right"]
    largest = pv_map.arrays["area_m2"].groupby(chip_of).idxmax()
    fifths, rows = np.random.default_rng(0).permutation(len(plants)) % 5, []
    for fifth in range(5):
        kept, removed = plants.index[fifths != fifth], plants.index[fifths == fifth]
        result = pvlight.measure(pv_map, register=plants.loc[kept], register_field="kwp")
        statuses = result.register["status"][: len(kept)]
        is_unregistered = result.arrays["register_status"] == "unregistered"
        rows.append(
            {
                "remaining plants seen": statuses.isin(SEEN).mean(),
                "of the right size": (statuses == "matched").mean(),
                "with an unregistered array in their chip": kept.isin(chip_of[is_unregistered]).mean(),
                "removed plants unregistered": removed.isin(chip_of[is_unregistered]).mean(),
                "by their largest array": removed.isin(largest.index[is_unregistered[largest]]).mean(),
                "Wp/m²": result.summary["register"]["wp_per_m2"],
            }
        )
    print(f"Bern {split}: {len(plants)} plants, of which {len(largest)} have an outline in their chip.")
    print(pd.DataFrame(rows).agg(["mean", "min", "max"]).T.round(3))


def terraces() -> None:
    rows = []
    for pv_share, odd_share in ((0.2, 0), (0.5, 0), (1, 0), (0.2, 0.05), (0.5, 0.05)):
        one = town(2000, pv_share, seed=100, odd_share=odd_share)
        shares = [
            one.right_share(
                pvlight.measure(one.arrays, register=one.plants, register_field="kwp", **more).register
            )
            for more in ({}, {"buildings": one.houses, "building_field": "name"})
        ]
        rows.append([pv_share, 4 * odd_share, *shares, one.nearest_share()])
    headers = ["houses with PV", "not one to one", "right", "with --buildings", "nearest neighbour"]
    print(tabulate(rows, headers, floatfmt=(".0%", ".0%", ".1%", ".1%", ".1%")))


def speed(work: Path) -> None:
    """Time the whole command, with its report."""
    rows = []
    for count in (10_000, 100_000):
        one = town(count, 0.5, seed=100, odd_share=0.02)
        one.arrays.to_file(work / "arrays.gpkg")
        one.plants.to_file(work / "plants.gpkg")
        command = [sys.executable, "-m", "pvlight", "measure", work / "arrays.gpkg", work / f"map-{count}"]
        figures = measured(*command, "--register", work / "plants.gpkg", "--register-field", "kwp")
        rows.append([len(one.arrays), len(one.plants), *figures])
    print(tabulate(rows, ["arrays", "plants", "seconds", "MB"], floatfmt=".0f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="*", default=["bern", "terraces", "speed"])
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pvlight.PvlightWarning)
    with tempfile.TemporaryDirectory() as folder:
        if "bern" in arguments.only:
            bern(arguments.data, arguments.split, Path(folder))
        if "terraces" in arguments.only:
            terraces()
        if "speed" in arguments.only:
            speed(Path(folder))
