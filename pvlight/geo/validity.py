"""The one rule for which pixels of a raster are valid: those that are neither nodata nor transparent.

GDAL's own mask is not enough. It heeds only the first of mask band, nodata value and alpha that a file has,
and alpha only as the second of two or the fourth of four integer bands.
"""

from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rasterio import windows
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader

from pvlight.geo.locations import Location
from pvlight.geo.raster import open_raster
from pvlight.geo.windows import Window

_SAMPLE_PX = 256
_HUGE = 3.4e38
# Transparent, and opaque in each data type.
_ALPHA_VALUES = (0, 1, 255, 32767, 65535)


def nodata_pixels(dataset: DatasetReader, bands: list[int], values: NDArray) -> NDArray[np.bool_]:
    """Return where the ``values`` (bands, H, W) of all ``bands`` are nodata, or those of any are NaN."""
    declared = [dataset.nodatavals[band - 1] for band in bands]
    nodata = np.zeros(values.shape[1:], dtype=bool)
    if values.dtype.kind == "f":
        nodata |= np.isnan(values).any(axis=0)
    if None not in declared:
        nodata |= np.all([_equals(band, one) for band, one in zip(values, declared, strict=True)], axis=0)
    return nodata


def _equals(band: NDArray, nodata: float) -> NDArray[np.bool_]:
    # Files often state the lowest or the highest float with too few digits to be equal to it.
    return band * np.sign(nodata) > _HUGE if abs(nodata) > _HUGE else band == nodata


def transparent_pixels(
    dataset: DatasetReader, path: Location, bands: list[int], window: Window, sheet: Window
) -> NDArray[np.bool_]:
    """Return which pixels of ``window`` a mask band or an alpha band hides.

    Args:
        bands: The bands that are read as data, whatever they are tagged as.
        sheet: The window around ``window`` in which alpha is told from infrared.
    """
    region, flags = windows.Window.from_slices(*window), set(dataset.mask_flag_enums[bands[0] - 1])
    hidden = np.zeros((region.height, region.width), dtype=bool)
    # A nodata colour, which GDAL keeps in the tag NODATA_VALUES, has the flags per_dataset and nodata.
    if not flags & {MaskFlags.all_valid, MaskFlags.alpha} and flags != {MaskFlags.nodata}:
        hidden |= dataset.read_masks(bands[0], window=region) == 0
    for band, tag in enumerate(dataset.colorinterp, start=1):
        if tag == ColorInterp.alpha and band not in bands:
            version = path.stat().st_ctime_ns if isinstance(path, Path) else 0
            if not _is_infrared(path, band, windows.Window.from_slices(*sheet), version):
                hidden |= ~(dataset.read(band, window=region) > 0)
    return hidden


def sample(dataset: DatasetReader, bands: list[int], window: windows.Window) -> NDArray:
    """Return the values (bands, H, W) of an even grid of pixels in ``window``."""
    size = min(window.height, _SAMPLE_PX), min(window.width, _SAMPLE_PX)
    return dataset.read(bands, window=window, out_shape=(len(bands), *size))


@lru_cache(maxsize=4096)
def _is_infrared(path: Location, band: int, sheet: windows.Window, version: int) -> bool:
    """Return whether a band that is tagged as alpha holds infrared, as in some survey offices' files.

    Real alpha is fully transparent or at its highest value nearly everywhere. That value can be 4095 in
    12-bit imagery, or 128 in a half-transparent overlay. ``version`` only serves as a cache key.
    """
    with open_raster(path) as dataset:
        values = np.nan_to_num(sample(dataset, [band], sheet))
    return bool(np.isin(values, [*_ALPHA_VALUES, values.max()]).mean() <= 0.9)
