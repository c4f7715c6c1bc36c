"""Reading a mask or a probability raster as one number for each pixel, however it was saved.

A grey pixel has its grey level, and a pixel of a class palette has its index. A pixel in any other colour,
and a transparent one, has a code far below the values that masks use.
"""

import numpy as np
from numpy.typing import NDArray
from rasterio import windows
from rasterio.enums import ColorInterp

from pvlight.errors import InputError
from pvlight.geo.locations import Location
from pvlight.geo.raster import check_bands, check_size, open_raster, palette
from pvlight.geo.validity import nodata_pixels, transparent_pixels
from pvlight.geo.windows import Window, shape_of, window_at

TRANSPARENT = -(2**24)
"""The code of a transparent pixel. The code of the colour 0xRRGGBB is ``TRANSPARENT - 0xRRGGBB``."""


def read_values(
    path: Location, window: Window | None = None, band: int | None = None, sheet: Window | None = None
) -> tuple[NDArray, NDArray[np.bool_]]:
    """Return the values (H, W) of a ``window``, and which of them the file declares as nodata.

    Args:
        sheet: For a VRT, the window of the source that ``window`` lies in.
    """
    with open_raster(path) as dataset:
        whole = window_at(0, 0, dataset.shape)
        window = window or whole
        check_size(shape_of(window), str(path))
        not_alpha = [i + 1 for i, kind in enumerate(dataset.colorinterp) if kind != ColorInterp.alpha]
        bands = (not_alpha or [1]) if band is None else [band]
        check_bands(dataset, path, bands)
        layers = dataset.read(bands, window=windows.Window.from_slices(*window))
        values, nodata = _one_value(layers, path), nodata_pixels(dataset, bands, layers)
        if (entries := palette(dataset)) is not None and _is_black_and_white(entries[:, :3], values[~nodata]):
            values = entries[values, 0]
        if (hidden := transparent_pixels(dataset, path, bands, window, sheet or whole)).any():
            values = np.where(hidden, np.array(TRANSPARENT, np.result_type(values, np.int32)), values)
        return values, nodata & ~hidden


def is_colour(values: NDArray | float) -> NDArray[np.bool_]:
    return np.greater(values, 2 * TRANSPARENT) & np.less(values, TRANSPARENT)


def brightness(values: NDArray) -> NDArray:
    """Return ``values``, with each colour replaced by the brightest of its red, green and blue."""
    if not (coloured := is_colour(values)).any():
        return values
    rgb = np.where(coloured, TRANSPARENT - values, 0).astype(np.int32)
    return np.where(coloured, np.max([rgb >> 16, rgb >> 8 & 255, rgb & 255], axis=0), values)


def _one_value(layers: NDArray, path: Location) -> NDArray:
    if all(np.array_equal(layer, layers[0], equal_nan=True) for layer in layers[1:]):
        return layers[0]
    if len(layers) != 3 or layers.dtype != np.uint8:
        raise InputError(
            f"The bands of {path} differ, and are not 8-bit colours, but a mask has one value per pixel. "
            "Save it with one band or, with vectorize --mask, choose a band with --bands N."
        )
    red, green, blue = layers.astype(np.int32)
    return np.where((red == green) & (red == blue), red, TRANSPARENT - (red << 16 | green << 8 | blue))


def _is_black_and_white(colours: NDArray[np.uint8], indices: NDArray) -> bool:
    """Return whether a palette's grey levels are the values, because the order of its entries is arbitrary.

    In any other palette the indices are the classes. That holds if it defines a third class, even one that no
    pixel uses. Padding does not count: encoders pad with black, or with the index as a grey level.
    """
    if (colours[0] == colours[1]).all() or (colours[2] > 2).any():
        return False
    used = colours[np.unique(indices)]
    shown = np.concatenate([colours[:2], used])  # A window may use only one entry.
    is_plain = (shown == shown[:, :1]).all() and np.isin(shown, (0, 1, 255)).all()
    return bool(is_plain and len(np.unique(used)) == len(used))
