"""A town of terraced houses whose register is inexact, and the truth about which array is whose."""

from dataclasses import dataclass

import numpy as np
import shapely
from geopandas import GeoDataFrame
from pandas import DataFrame

CRS, CORNER = "EPSG:25832", np.array([680_000, 5_400_000])
WP_PER_M2 = 180
_WIDTH_M, _DEPTH_M, _IN_A_ROW, _LANE_M, _STREET_M = 6, 10, 10, 12, 32


@dataclass(frozen=True)
class Town:
    """The field ``house`` says which arrays and plants belong together. Matching does not look at it."""

    houses: GeoDataFrame
    arrays: GeoDataFrame
    plants: GeoDataFrame

    def right_share(self, register: DataFrame) -> float:
        """The share of the matches whose largest array is on the plant's own house."""
        rows = register[register["status"].isin(["matched", "other_size"])]
        found = self.arrays["house"].to_numpy()[rows["array"].astype(int) - 1]
        return float(np.mean(found == self.plants["house"].to_numpy()[rows.index]))

    def nearest_share(self) -> float:
        """That share, if each plant is joined to its nearest array."""
        joined = self.plants.sjoin_nearest(self.arrays)
        joined = joined[~joined.index.duplicated()]
        return float(np.mean(joined["house_left"] == joined["house_right"]))


def town(plants: int, pv_share: float, seed: int, offset_m: float = 15, odd_share: float = 0) -> Town:
    """Return rows of houses of 6 m × 10 m, of which ``pv_share`` have 8 to 45 m² of PV.

    Each entry lies 0 to ``offset_m`` off its array's centre, and its power is up to 15% off. Of the houses
    with PV, ``odd_share`` each have two arrays, two entries, no entry, or an entry and no array.
    """
    rng = np.random.default_rng(seed)
    number = np.arange(round(plants / pv_share))
    row, place = np.divmod(number, _IN_A_ROW)
    street, block = np.divmod(row, int(np.sqrt(len(number) / 20)) + 1)
    west = CORNER[0] + block * (_IN_A_ROW * _WIDTH_M + _LANE_M) + place * _WIDTH_M
    south = CORNER[1] + street * _STREET_M
    houses = GeoDataFrame(
        {"name": number}, geometry=shapely.box(west, south, west + _WIDTH_M, south + _DEPTH_M), crs=CRS
    )

    house = np.sort(rng.choice(number, plants, replace=False))
    kind = rng.choice(
        ["split", "shared", "unregistered", "unbuilt", "plain"],
        plants,
        p=[*[odd_share] * 4, 1 - 4 * odd_share],
    )
    width, depth = rng.uniform(3, 5.6, plants), rng.uniform(2.7, 8, plants)
    left = west[house] + rng.uniform(0.1, _WIDTH_M - 0.1 - width)
    low = south[house] + rng.uniform(0.2, _DEPTH_M - 1.2 - depth)
    is_split, cut = kind == "split", rng.uniform(0.3, 0.7, plants)
    lower = shapely.box(left, low, left + width, low + depth * np.where(is_split, cut, 1))
    upper = shapely.box(left, low + depth * cut + 1, left + width, low + depth + 1)
    is_built = kind != "unbuilt"
    arrays = GeoDataFrame(
        {"house": np.r_[house[is_built], house[is_split]]},
        geometry=np.r_[lower[is_built], upper[is_split]],
        crs=CRS,
    )

    is_shared, is_registered = kind == "shared", kind != "unregistered"
    entries = np.r_[np.flatnonzero(is_registered), np.flatnonzero(is_shared)]
    part = np.r_[np.where(is_shared, cut, 1)[is_registered], 1 - cut[is_shared]]
    kwp = (width * depth)[entries] * part * WP_PER_M2 / 1000 * rng.uniform(0.85, 1.15, len(entries))
    offset, angle = rng.uniform(0, offset_m, len(entries)), rng.uniform(0, 2 * np.pi, len(entries))
    x, y = (
        (left + width / 2)[entries] + offset * np.cos(angle),
        (low + depth / 2)[entries] + offset * np.sin(angle),
    )
    register = GeoDataFrame(
        {"house": house[entries], "kwp": kwp.round(2)}, geometry=shapely.points(x, y), crs=CRS
    )
    return Town(houses, arrays, register)
