"""Writing a probability field of any size as one Cloud Optimized GeoTIFF, from one file per window."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import rasterio.shutil
from numpy.typing import NDArray
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from pvlight.geo.georeference import Georeference
from pvlight.geo.locations import gdal_name
from pvlight.geo.raster import GDAL_CACHE_BYTES, encoded
from pvlight.geo.windows import Window, shape_of

log = logging.getLogger(__name__)

MAX_COG_PIXELS = 200_000_000_000
# For a COG and its overviews GDAL visits every pixel, also in gaps. This many take it a few seconds.
_CHEAP_GAP_PIXELS = 250_000_000


def write_cog(path: Path, parts: Sequence[tuple[Path, Window]], grid: Georeference, threshold: float) -> None:
    """Merge files into one Cloud Optimized GeoTIFF, with NaN as nodata.

    Gaps take no room. A raster that is nearly all gaps is written as a tiled GeoTIFF without overviews.

    Args:
        parts: Files that hold the output of ``encoded_part``, each with its window on ``grid``.
    """
    filled_pixels = sum(math.prod(shape_of(window)) for _, window in parts)
    if math.prod(grid.shape) <= _CHEAP_GAP_PIXELS + 4 * filled_pixels:
        driver = "COG"
        options = {"predictor": "yes", "overview_resampling": "average"}
    else:
        log.info("%s is mostly gaps, so it is a sparse GeoTIFF without overviews.", path.name)
        driver = "GTiff"
        options = {"predictor": "3", "tiled": "yes", "blockxsize": "512", "blockysize": "512"}
    options |= {"compress": "deflate", "bigtiff": "if_safer", "sparse_ok": "yes"}
    try:
        with rasterio.Env(GDAL_PAM_ENABLED=False, GDAL_CACHEMAX=GDAL_CACHE_BYTES):
            rasterio.shutil.copy(_vrt(parts, grid, threshold), gdal_name(path), driver, **options)
            # If a write fails on closing, GDAL only logs it. So read back the pixel that it writes last.
            with rasterio.open(path.absolute()) as written:
                written.read(window=((grid.shape[0] - 1, grid.shape[0]), (grid.shape[1] - 1, grid.shape[1])))
    except (RasterioError, CPLE_BaseError) as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error


def encoded_part(field: NDArray[np.float32]) -> bytes:
    """Encode one window of the field as a GeoTIFF, for ``write_cog``."""
    return encoded(field[None], {}, driver="GTiff", tiled=True, compress="zstd", zstd_level=1, predictor=3)


def _vrt(parts: Sequence[tuple[Path, Window]], grid: Georeference, threshold: float) -> str:
    """Return the XML of a virtual raster that holds each file in its window."""
    vrt = Element("VRTDataset", rasterYSize=str(grid.shape[0]), rasterXSize=str(grid.shape[1]))
    SubElement(vrt, "SRS").text = grid.crs.to_wkt()
    SubElement(vrt, "GeoTransform").text = ",".join(map(str, grid.transform.to_gdal()))
    SubElement(SubElement(vrt, "Metadata"), "MDI", key="THRESHOLD").text = str(threshold)
    band = SubElement(vrt, "VRTRasterBand", dataType="Float32", band="1")
    SubElement(band, "NoDataValue").text = "nan"
    for file, window in parts:
        height, width = shape_of(window)
        source = SubElement(band, "SimpleSource")
        SubElement(source, "SourceFilename").text = gdal_name(file)
        for name, y, x in (("SrcRect", 0, 0), ("DstRect", window[0].start, window[1].start)):
            SubElement(source, name, xOff=str(x), yOff=str(y), xSize=str(width), ySize=str(height))
    return tostring(vrt, "unicode")
