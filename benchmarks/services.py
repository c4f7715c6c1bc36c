"""The area that the built-in model finds in a scene's file, and in the same scene from a WMS and a WMTS.

    python -m benchmarks.services DATA/scenes/site*.tif

The server is the tests' MapProxy. Its WMTS has the file's own pixels, and JPEG tiles in Web Mercator.
"""

import argparse
import os
import tempfile
import warnings
from pathlib import Path

import rasterio
import shapely
from geopandas import GeoSeries
from tabulate import tabulate

import pvlight
from tests.mapping.map_service import map_service

WMTS = "/wmts/1.0.0/WMTSCapabilities.xml"
SERVICES = {
    "WMS": ("/service", {"layer": "ortho"}),
    "WMS, --gsd 0.1": ("/service", {"layer": "ortho", "gsd": 0.1}),
    "WMTS": (WMTS, {"layer": "ortho"}),
    "WMTS, Web Mercator": (WMTS, {"layer": "mercator"}),
}


def areas_of(scene, model):
    """Return the area in the file, and that from each service."""
    with rasterio.open(scene) as raster:
        aoi = GeoSeries([shapely.box(*raster.bounds)], crs=raster.crs)
    maps = [pvlight.vectorize(scene, model)]
    with tempfile.TemporaryDirectory() as folder, map_service(scene, Path(folder)) as address:
        for path, options in SERVICES.values():
            maps.append(pvlight.vectorize(address + path, model, aoi=aoi, **options))
    return [pv_map.summary["area_m2"] for pv_map in maps]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="+", type=Path)
    os.environ["no_proxy"] = "127.0.0.1"
    warnings.simplefilter("ignore")
    model, rows = pvlight.load_model(), []
    for scene in parser.parse_args().scenes:
        own, *served = areas_of(scene, model)
        rows.append([scene.stem, f"{own:,.0f}", *(f"{area / own - 1:+.1%}" for area in served)])
    print(tabulate(rows, ["scene", "file (m²)", *SERVICES], "github"))


if __name__ == "__main__":
    main()
