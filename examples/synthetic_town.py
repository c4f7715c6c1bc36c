"""Write the input of docs/your-own-data.md and docs/roofs.md: a town's orthophoto, and what goes with it.

python examples/synthetic_town.py OUT
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas
import rasterio
import shapely
from geopandas import GeoDataFrame, GeoSeries, read_file

import pvlight

KWP_PER_M2 = 0.4 / (1.722 * 1.134)  # This is vectorize's default module, lying flat.


def write_weather(path: Path, latitude: float, longitude: float) -> None:
    """Write a made-up year as an EPW file: each day has a random share of the clear sky's light."""
    import pvlib

    times = pandas.date_range("2023-01-01 00:30", periods=8760, freq="h", tz="Etc/GMT-1")
    place = pvlib.location.Location(latitude, longitude, altitude=300)
    ghi = place.get_clearsky(times)["ghi"] * np.random.default_rng(0).uniform(0.25, 1, 365).repeat(24)
    parts = pvlib.irradiance.erbs(ghi, place.get_solarposition(times)["zenith"], times)
    air = 10 - 9 * np.cos(2 * np.pi * times.day_of_year / 365) + ghi / 150
    columns = {
        0: 2023,
        1: times.month,
        2: times.day,
        3: times.hour + 1,
        6: air,
        13: ghi,
        14: parts["dni"],
        15: parts["dhi"],
        21: 2,
    }
    rows = pandas.DataFrame(columns, times).reindex(columns=range(35), fill_value=0).round(1)
    header = f"LOCATION,Synthetic town,-,-,made up,0,{latitude},{longitude},1,300\n" + "COMMENTS,\n" * 7
    path.write_text(header + rows.to_csv(header=False, index=False, lineterminator="\n"), encoding="utf-8")


def main(out: Path) -> None:
    arrays = pvlight.synthetic_roofs(
        out / "ortho.tif", shape=(2048, 3584), seed=0, dsm=out / "dsm.tif", buildings=out / "houses.gpkg"
    )
    with rasterio.open(out / "ortho.tif") as ortho:
        west, south, east, north = ortho.bounds
    area = shapely.box(west, south, (west + east) / 2, north)
    labels = arrays[arrays.intersects(area)]
    labels.to_file(out / "labels.gpkg")
    GeoSeries([area], crs=arrays.crs).to_file(out / "area.gpkg")
    arrays[arrays["id"] % 10 > 0].translate(0.7, 0.7).to_file(out / "earlier.gpkg")
    edges = np.linspace(west, east, 5)
    feeders = shapely.box(edges[:-1], south, edges[1:], north)
    GeoDataFrame({"name": list("ABCD")}, geometry=feeders, crs=arrays.crs).to_file(out / "feeders.gpkg")
    if find_spec("pvlib"):  # The yields need the extra `yield`, and the rest of the town does not.
        write_weather(out / "weather.epw", latitude=48.75, longitude=9)
    kwp = arrays.area.sum() * KWP_PER_M2
    print(f"The town has {len(arrays)} arrays and {kwp:,.1f} kWp. {len(labels)} arrays are labelled.")
    pitches = arrays.sjoin(read_file(out / "houses.gpkg"))["pitch_deg"]
    tilted = (arrays.area / np.cos(np.radians(pitches))).sum() * KWP_PER_M2
    print(f"At the roofs' own pitches, they have {tilted:,.1f} kWp.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
