"""The accuracy of the tilts, and the time that all further inputs take.

python -m benchmarks.roofs delft FOLDER              dsm.tif and roof-faces.geojson, with tilt and azimuth
python -m benchmarks.roofs scale WEATHER.epw [N]     a synthetic town of N arrays, 100,000 by default
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import geopandas
import numpy as np
import rasterio
import shapely
from pyproj import Proj
from rasterio import Affine

import pvlight
from benchmarks.measured import measured

# An array without a plane then counts as flat, so that no assumed tilt hides its error.
FLAT_400 = {"tilt_deg": 0, "module_wp": 400}


def delft(folder: str) -> None:
    faces = geopandas.read_file(Path(folder, "roof-faces.geojson"))
    faces = faces[(faces.area >= 10) & (faces["tilt"] >= 10)].reset_index(drop=True)
    # The reference's azimuths are from grid north.
    place = faces.centroid.to_crs(4326)[0]
    azimuths = faces["azimuth"] + Proj(faces.crs).get_factors(place.x, place.y).meridian_convergence
    kwp = (faces.area / np.cos(np.radians(faces["tilt"])) / (1.722 * 1.134)).round().sum() * 0.4
    flat = pvlight.measure(faces.geometry, **FLAT_400).summary["kwp"]
    print(f"{len(faces)} faces, with {kwp:.1f} kWp by the reference tilts and {flat:.1f} kWp if flat")
    for degrees in (None, *range(0, 360, 45)):
        east, north = (0, 0) if degrees is None else 0.5 * np.sin(np.radians([degrees, degrees + 90]))
        arrays = pvlight.measure(faces.translate(east, north), dsm=Path(folder, "dsm.tif"), **FLAT_400).arrays
        # An array without a plane counts with its whole error.
        tilt = (arrays["tilt_deg"] - faces["tilt"]).abs()
        azimuth = ((arrays["azimuth_deg"] - azimuths + 180) % 360 - 180).abs().fillna(180)
        print(
            "as they are:      " if degrees is None else f"0.5 m towards {degrees:3}:",
            "tilt {:.2f}°, {:.2f}°;".format(*tilt.quantile([0.5, 0.9])),
            "azimuth {:.2f}°, {:.2f}°;".format(*azimuth.quantile([0.5, 0.9])),
            f"kWp {arrays['kwp'].sum() / kwp - 1:+.1%}; {(arrays['tilt_source'] != 'dsm').sum()} assumed",
        )


def scale(weather: str, count: str = "100000") -> None:
    """Gabled houses of 12 × 10 m stand 20 m apart, each with its own pitch and direction."""
    side, rng, crs = round(int(count) ** 0.5 + 0.49), np.random.default_rng(0), "EPSG:32632"
    west, north = 420_000, 4_985_000
    angles, slopes = (
        rng.uniform(0, 2 * np.pi, (side, side)),
        np.tan(np.radians(rng.uniform(15, 50, (side, side)))),
    )
    rows, columns = np.indices((side, side)).reshape(2, -1)

    def placed(*bounds: float) -> geopandas.GeoSeries:
        along, across = shapely.get_coordinates(shapely.box(*bounds)).T
        cos, sin = np.cos(angles).reshape(-1, 1), np.sin(angles).reshape(-1, 1)
        x = west + 20 * columns[:, None] + 10 + along * cos - across * sin
        y = north - 20 * rows[:, None] - 10 + along * sin + across * cos
        return geopandas.GeoSeries(shapely.polygons(np.stack([x, y], axis=-1))[: int(count)], crs=crs)

    with tempfile.TemporaryDirectory() as name:
        folder, offsets = Path(name), np.arange(40) / 2 - 9.75
        profile = {"width": 40 * side, "height": 40 * side, "count": 1, "dtype": "float32", "tiled": True}
        transform = Affine(0.5, 0, west, 0, -0.5, north)
        with rasterio.open(
            folder / "dsm.tif", "w", crs=crs, transform=transform, compress="deflate", zlevel=1, **profile
        ) as dsm:
            for row in range(side):
                cos, sin, x, y = (
                    np.cos(angles[row, :, None]),
                    np.sin(angles[row, :, None]),
                    offsets,
                    -offsets[:, None, None],
                )
                along, across = np.abs(x * cos + y * sin), np.abs(y * cos - x * sin)
                heights = np.where((along < 6) & (across < 5), 10 - across * slopes[row, :, None], 0)
                heights = (heights + rng.normal(0, 0.05, heights.shape)).round(2).reshape(40, -1)
                dsm.write(heights.astype("float32"), 1, window=((40 * row, 40 * row + 40), (0, 40 * side)))
        # Every tenth array lies across the ridge.
        arrays = placed(-4, 0.5, 4, 4.5).mask(np.arange(int(count)) % 10 == 0, placed(-4, -3, 4, 3))
        arrays.to_file(folder / "arrays.gpkg")
        placed(-6, -5, 6, 5).to_frame("geometry").assign(name=range(int(count))).to_file(
            folder / "houses.gpkg"
        )
        x, y = np.indices((side // 10 + 1,) * 2).reshape(2, -1) * 200
        feeders = shapely.box(west + x, north - y - 200, west + x + 200, north - y)
        geopandas.GeoDataFrame({"name": range(len(x))}, geometry=feeders, crs=crs).to_file(
            folder / "feeders.gpkg"
        )
        arrays[rng.random(int(count)) < 0.9].translate(0.7, -0.7).to_file(folder / "earlier.gpkg")
        command = [sys.executable, "-m", "pvlight", "measure"]
        subprocess.run(
            [*command, folder / "earlier.gpkg", folder / "earlier"], check=True, capture_output=True
        )
        seconds, megabytes = measured(
            *(
                *command,
                folder / "arrays.gpkg",
                folder / "map",
                "--dsm",
                folder / "dsm.tif",
                "--weather",
                weather,
            ),
            *(
                "--buildings",
                folder / "houses.gpkg",
                "--building-field",
                "name",
                "--previous",
                folder / "earlier",
            ),
            *("--zones", folder / "feeders.gpkg", "--zone-field", "name"),
        )
        pv_map = pvlight.read_map(folder / "map")
    print(f"{pv_map}\n{seconds:.0f} s, {megabytes:.0f} MB")
    for name in ("kwp", "kwh_per_year"):
        print(
            name,
            pv_map.summary[name],
            "by zone",
            pv_map.zones[name].sum(),
            "by building",
            pv_map.buildings[name].sum(),
        )


if __name__ == "__main__":
    {"delft": delft, "scale": scale}[sys.argv[1]](*sys.argv[2:])
