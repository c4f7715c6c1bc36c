"""SheetPixels pixels: an image as 8-bit RGB at any resolution, and a mask as one number for each pixel.

Images are resampled bilinearly, and each pixel gets the same value whichever window is read. GDAL's
resampling does not do that: it depends on the window and on overviews, stops at the borders of sheets, and
uses an infrared band that is tagged as alpha for weights.

In a mask, a grey pixel has its grey level, and a pixel of a class palette has its index. A pixel in any other
colour, and a transparent one, has a code far below the values that masks use.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rasterio import windows
from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader
from scipy.sparse import csr_array

from pvlight.errors import InputError, UnreadableError
from pvlight.geo.locations import Location
from pvlight.geo.raster import (
    check_bands,
    check_size,
    nodata_pixels,
    open_raster,
    palette,
    read_window,
    sample,
    transparent_pixels,
)
from pvlight.geo.sheets import Faults, Sheet, SheetPixels, paste
from pvlight.geo.windows import Shape, Window, shape_of, window_at, within

Pixels = tuple[NDArray[np.uint8], NDArray[np.bool_]]
"""RGB (3, H, W), and the mask of valid pixels (H, W)."""

TRANSPARENT = -(2**24)
"""The code of a transparent pixel. The code of the colour 0xRRGGBB is ``TRANSPARENT - 0xRRGGBB``."""

# Nodata is filled with ImageNet's mean colour, because a network would take black for a dark object.
NODATA_RGB = np.array([124, 116, 104], dtype=np.uint8)[:, None, None]
# JPEG leaves a collar up to this far from its colour. Black modules and shadows are lighter.
_BLANK_LEVELS = 8
_SAMPLED_SHEETS = 8
# The side of the source window that is read at once, and the rows that are held as floats at once.
_READ_PX, _STRIP_PX = 4096, 256
# Weights are whole multiples of 1 / _UNIT, so that they add up to exactly 1 in float32.
_UNIT = 2**16


@dataclass(frozen=True)
class Colours:
    """How to read colours from a file that does not state it.

    Attributes:
        bands: The numbers of the red, green and blue bands.
        value_range: The values of black and white.
    """

    bands: Sequence[int] | None = None
    value_range: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.bands is not None and len(self.bands) != 3:
            raise InputError(f"--bands needs the red, green and blue bands, such as 1,2,3, not {self.bands}.")
        ends = self.value_range
        if ends is not None and not (len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf):
            raise InputError(f"--value-range needs values for black and white, such as 0,65535, not {ends}.")


def read_rgb(path: Path, shape: Shape | None = None, window: Window | None = None) -> Pixels:
    """Read one file as RGB. Nodata pixels get a neutral colour.

    Args:
        shape: The rows and columns that the whole raster is resampled to.
        window: The window to read, on the resampled grid.
    """
    with open_raster(path) as dataset:
        shape = shape or dataset.shape
        window = window or window_at(0, 0, shape)
        check_size(shape_of(window), str(path))
        read = partial(_read, dataset, path, Colours(), window_at(0, 0, dataset.shape))
        return _fill_nodata(*_resampled(read, dataset.shape, shape, window))


def read_mosaic(
    sheets: Sequence[Sheet], source: Shape, shape: Shape, window: Window, colours: Colours, faults: Faults
) -> Pixels:
    """Read a window of a mosaic as RGB, like ``read_rgb``.

    Args:
        source: The mosaic's own shape.
        shape: The shape that it is resampled to.
        faults: Unreadable sheets are added to this.
    """

    def read_sheet(sheet: Sheet, in_file: Window) -> SheetPixels:
        with open_raster(sheet.path) as dataset:
            rgb, valid = _read(dataset, sheet.path, colours, sheet.part, in_file)
        return SheetPixels(rgb, valid, is_blank(rgb))

    def read(around: Window) -> Pixels:
        rgb = np.zeros((3, *shape_of(around)), dtype=np.uint8)
        return rgb, paste(sheets, around, read_sheet, rgb, faults)

    return _fill_nodata(*_resampled(read, source, shape, window))


def is_blank(rgb: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return which pixels are black, white or a pure colour such as magenta, as collars are."""
    return np.logical_and.reduce((rgb <= _BLANK_LEVELS) | (rgb >= 255 - _BLANK_LEVELS))


def check_colours(sheets: Sequence[Sheet], colours: Colours) -> None:
    """Raise if a file's colour bands are unclear, or the value range does not suit a sample of pixels."""
    for path in dict.fromkeys(sheet.path for sheet in sheets):
        with open_raster(path) as dataset:
            if palette(dataset) is None:
                _bands(dataset, path, colours)
    ends = colours.value_range
    if not ends:
        return
    samples = [np.empty((3, 0))]
    for sheet in sheets[:: math.ceil(len(sheets) / _SAMPLED_SHEETS)]:
        with suppress(UnreadableError), open_raster(sheet.path) as dataset:
            bands = _bands(dataset, sheet.path, colours)
            values = sample(dataset, bands, windows.Window.from_slices(*sheet.part))
            valid = ~nodata_pixels(dataset, bands, values) & np.isfinite(values).all(axis=0)
            samples.append(values[:, valid])
    found = np.concatenate(samples, axis=1)
    rgb = _to_bytes(found, np.ones(found.shape[1], dtype=bool), ends)
    # A sample of nothing but zeros is a transparent margin, and says nothing about the range.
    if found.any() and (rgb.max() < 32 or (rgb.min(axis=0) == 255).mean() > 0.9):
        raise InputError(
            f"--value-range {ends[0]:g},{ends[1]:g} leaves {sheets[0].name} nearly all black or white. "
            f"Its values run from about {found.min():g} to {found.max():g}. Give the range that it was made "
            "for."
        )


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
        layers = read_window(dataset, bands, window)
        values = _one_value(layers, path)
        nodata = nodata_pixels(dataset, bands, layers)
        entries = palette(dataset)
        if entries is not None and _is_black_and_white(entries[:, :3], values[~nodata]):
            values = entries[values, 0]
        hidden = transparent_pixels(dataset, path, bands, window, sheet or whole)
        if hidden.any():
            values = np.where(hidden, np.array(TRANSPARENT, np.result_type(values, np.int32)), values)
        return values, nodata & ~hidden


def is_colour(values: NDArray | float) -> NDArray[np.bool_]:
    """Return which of a mask's ``values`` are the codes of colours."""
    return np.greater(values, 2 * TRANSPARENT) & np.less(values, TRANSPARENT)


def brightness(values: NDArray) -> NDArray:
    """Return ``values``, with each colour replaced by the brightest of its red, green and blue."""
    coloured = is_colour(values)
    if not coloured.any():
        return values
    rgb = np.where(coloured, TRANSPARENT - values, 0).astype(np.int32)
    return np.where(coloured, np.max([rgb >> 16, rgb >> 8 & 255, rgb & 255], axis=0), values)


def _read(dataset: DatasetReader, path: Location, colours: Colours, sheet: Window, window: Window) -> Pixels:
    """Read a ``window`` of the file, which lies inside the window ``sheet``."""
    entries = palette(dataset)
    bands = _bands(dataset, path, colours) if entries is None else [1]
    values = read_window(dataset, bands, window)
    valid = ~(nodata_pixels(dataset, bands, values) | transparent_pixels(dataset, path, bands, window, sheet))
    if entries is not None:
        rgba = entries.T[:, values[0]]
        return rgba[:3], valid & (rgba[3] > 0)
    if colours.value_range:
        valid &= np.isfinite(values).all(axis=0)
        return _to_bytes(values, valid, colours.value_range), valid
    return values, valid


def _bands(dataset: DatasetReader, path: Location, colours: Colours) -> list[int]:
    """Return the numbers of the red, green and blue bands, or raise if they cannot be read as RGB."""
    tags = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]
    if colours.bands:
        bands = list(colours.bands)
    elif set(tags) <= set(dataset.colorinterp):
        bands = [dataset.colorinterp.index(tag) + 1 for tag in tags]
    elif dataset.count == 4 and dataset.colorinterp[0] == ColorInterp.alpha:
        bands = [2, 3, 4]
    elif dataset.count in (3, 4):
        bands = [1, 2, 3]
    else:
        cure = "name them with --bands R,G,B" if dataset.count > 4 else "a mask or probabilities need --mask"
        raise InputError(
            f"{path} has {dataset.count} band(s), not red, green and blue. Give a colour image; {cure}."
        )
    check_bands(dataset, path, bands)
    dtype = dataset.dtypes[bands[0] - 1]
    if not colours.value_range and dtype != "uint8":
        raise InputError(
            f"{path} has {dtype} pixels, whose value range is unknown. Give vectorize the values of "
            "black and white, such as --value-range 0,65535, or convert it: "
            "gdal_translate -ot Byte -scale LOW HIGH 0 255."
        )
    return bands


def _to_bytes(values: NDArray, valid: NDArray[np.bool_], ends: Sequence[float]) -> NDArray[np.uint8]:
    """Scale ``values`` from the range ``ends`` to uint8. Those that are not ``valid`` become black."""
    rgb = np.empty(values.shape, dtype=np.uint8)
    for band, scaled in zip(values, rgb, strict=True):
        shifted = np.where(valid, band, ends[0]).astype(np.float32) - np.float32(ends[0])
        scaled[:] = (shifted * np.float32(255 / (ends[1] - ends[0]))).clip(0, 255).round()
    return rgb


def _fill_nodata(rgb: NDArray[np.uint8], valid: NDArray[np.bool_]) -> Pixels:
    np.copyto(rgb, NODATA_RGB, where=~valid)
    return rgb, valid


def _one_value(layers: NDArray, path: Location) -> NDArray:
    """Return a mask's one value for each pixel: that which all bands share, or a colour's code."""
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


def _resampled(read: Callable[[Window], Pixels], source: Shape, shape: Shape, window: Window) -> Pixels:
    """Read a ``window`` of a raster as if the raster were resampled from ``source`` to ``shape``.

    ``read`` reads a window of the original raster. Nodata pixels get no weight.
    """
    if shape == source:
        return read(window)
    rgb = np.empty((3, *shape_of(window)), dtype=np.uint8)
    valid = np.empty(shape_of(window), dtype=bool)
    row_spans = _split(window[0], _READ_PX * shape[0] // source[0])
    column_spans = _split(window[1], _READ_PX * shape[1] // source[1])
    for rows, columns in product(row_spans, column_spans):
        around = _reach(rows, shape[0], source[0]), _reach(columns, shape[1], source[1])
        colours, known = read(around)
        across, nearest_columns = _kernel(columns, shape[1], source[1])
        for strip in _split(rows, _STRIP_PX * shape[0] // source[0]):
            down, nearest_rows = _kernel(strip, shape[0], source[0])
            near = within((_reach(strip, shape[0], source[0]), around[1]), around)
            here = within((strip, columns), window)
            mask = known[near]
            sums = [(across @ (down @ band).T).T for band in colours[:, *near] * mask]
            weight = (across @ (down @ mask).T).T
            rgb[:, *here] = (sums / weight.clip(min=1e-9)).round()
            valid[here] = mask[nearest_rows][:, nearest_columns]
    return rgb, valid


def _split(span: slice, step: int) -> list[slice]:
    step = max(1, step)
    return [slice(start, min(start + step, span.stop)) for start in range(span.start, span.stop, step)]


def _reach(span: slice, new: int, old: int) -> slice:
    """Return the source pixels that contribute to ``span``, on an axis resampled from ``old`` to ``new``."""
    radius = math.ceil(old / new)
    return slice(max(0, span.start * old // new - radius), min(old, span.stop * old // new + radius + 1))


def _kernel(span: slice, new: int, old: int) -> tuple[csr_array, NDArray[np.intp]]:
    """Return the weights from the pixels of ``_reach`` to ``span``, and each pixel's nearest source pixel."""
    reach = _reach(span, new, old)
    radius = max(1, old / new)
    centres = (np.arange(span.start, span.stop) + 0.5) * (old / new)
    nearest = centres.astype(int)
    taps = nearest[:, None] + np.arange(-math.ceil(radius), math.ceil(radius) + 1)
    weights = (radius - np.abs(taps + 0.5 - centres[:, None])).clip(min=0)
    weights[(taps < 0) | (taps >= old)] = 0
    whole = np.diff((weights.cumsum(axis=1) / weights.sum(axis=1)[:, None] * _UNIT).round(), prepend=0)
    rows, used = whole.nonzero()
    shares = (whole[rows, used] / _UNIT).astype(np.float32)
    columns = taps[rows, used] - reach.start
    matrix = csr_array((shares, (rows, columns)), shape=(len(centres), reach.stop - reach.start))
    return matrix, nearest - reach.start
