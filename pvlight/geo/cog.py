"""A probability field of any size as one Cloud Optimized GeoTIFF, from files that each hold a part."""

from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import rasterio.shutil
from numpy.typing import NDArray
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

from pvlight.geo.georeference import Georeference
from pvlight.geo.windows import Window, shape_of
from pvlight.geo.raster import GDAL_CACHE_BYTES, encoded

MAX_COG_PIXELS = 200_000_000_000


def encoded_part(field: NDArray[np.float32]) -> bytes:
    return encoded(field[None], {}, driver="GTiff", tiled=True, compress="zstd", zstd_level=1, predictor=3)


def write_cog(path: Path, parts: Iterable[tuple[Path, Window]], grid: Georeference, threshold: float) -> None:
    """NaN is nodata. ``parts`` are files of :func:`encoded_part`, and their places on ``grid``."""
    vrt = Element("VRTDataset", rasterYSize=str(grid.shape[0]), rasterXSize=str(grid.shape[1]))
    SubElement(vrt, "SRS").text = grid.crs.to_wkt()
    SubElement(vrt, "GeoTransform").text = ",".join(map(str, grid.transform.to_gdal()))
    SubElement(SubElement(vrt, "Metadata"), "MDI", key="THRESHOLD").text = str(threshold)
    band = SubElement(vrt, "VRTRasterBand", dataType="Float32", band="1")
    SubElement(band, "NoDataValue").text = "nan"
    for file, part in parts:
        source, (height, width) = SubElement(band, "SimpleSource"), map(str, shape_of(part))
        SubElement(source, "SourceFilename").text = str(file.absolute())
        for name, y, x in (("SrcRect", 0, 0), ("DstRect", part[0].start, part[1].start)):
            SubElement(source, name, xOff=str(x), yOff=str(y), xSize=width, ySize=height)
    options = {
        "compress": "deflate",
        "predictor": "yes",
        "overview_resampling": "average",
        "bigtiff": "if_safer",
    }
    try:
        with rasterio.Env(GDAL_PAM_ENABLED=False, GDAL_CACHEMAX=GDAL_CACHE_BYTES):
            rasterio.shutil.copy(tostring(vrt, "unicode"), path.absolute(), "COG", **options)
            # GDAL only logs a write that fails on closing. The last pixels are the last that it writes.
            with rasterio.open(path.absolute()) as written:
                written.read(window=((grid.shape[0] - 1, grid.shape[0]), (grid.shape[1] - 1, grid.shape[1])))
    except (RasterioError, CPLE_BaseError) as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error
