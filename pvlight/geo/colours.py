"""Reading an image as 8-bit RGB, with a mask of its valid pixels."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rasterio import windows
from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader

from pvlight.errors import InputError, UnreadableError
from pvlight.geo.locations import Location
from pvlight.geo.mosaic import Faults, Sheet, paste
from pvlight.geo.raster import check_bands, check_size, open_raster, palette
from pvlight.geo.resampling import Pixels, resampled
from pvlight.geo.validity import nodata_pixels, sample, transparent_pixels
from pvlight.geo.windows import Shape, Window, shape_of, window_at

# Nodata is filled with ImageNet's mean colour, because black would look like dark PV modules.
_NODATA_RGB = np.array([124, 116, 104], dtype=np.uint8)[:, None, None]
_SAMPLED_SHEETS = 8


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
        return _fill_nodata(*resampled(read, dataset.shape, shape, window))


def read_mosaic(
    sheets: Sequence[Sheet], source: Shape, shape: Shape, window: Window, colours: Colours, faults: Faults
) -> Pixels:
    """Read a window of a mosaic as RGB, like ``read_rgb``.

    Args:
        source: The mosaic's own shape.
        shape: The shape that it is resampled to.
        faults: Unreadable sheets are added to this.
    """

    def read_sheet(sheet: Sheet, in_file: Window) -> Pixels:
        with open_raster(sheet.path) as dataset:
            return _read(dataset, sheet.path, colours, sheet.part, in_file)

    def read(around: Window) -> Pixels:
        rgb = np.zeros((3, *shape_of(around)), dtype=np.uint8)
        return rgb, paste(sheets, around, read_sheet, rgb, faults)

    return _fill_nodata(*resampled(read, source, shape, window))


def check_colours(sheets: Sequence[Sheet], colours: Colours) -> None:
    """Raise if a file's colour bands are unclear, or the value range does not suit a sample of pixels."""
    for path in dict.fromkeys(sheet.path for sheet in sheets):
        with open_raster(path) as dataset:
            if palette(dataset) is None:
                _bands(dataset, path, colours)
    if not (ends := colours.value_range):
        return
    samples = [np.empty((3, 0))]
    for sheet in sheets[:: math.ceil(len(sheets) / _SAMPLED_SHEETS)]:
        with suppress(UnreadableError), open_raster(sheet.path) as dataset:
            bands = _bands(dataset, sheet.path, colours)
            values = sample(dataset, bands, windows.Window.from_slices(*sheet.part))
            samples.append(
                values[:, ~nodata_pixels(dataset, bands, values) & np.isfinite(values).all(axis=0)]
            )
    found = np.concatenate(samples, axis=1)
    rgb = _to_bytes(found, np.ones(found.shape[1], dtype=bool), ends)
    # A sample of nothing but zeros is a transparent margin, and says nothing about the range.
    if found.any() and (rgb.max() < 32 or (rgb.min(axis=0) == 255).mean() > 0.9):
        raise InputError(
            f"--value-range {ends[0]:g},{ends[1]:g} leaves {sheets[0].name} nearly all black or white. "
            f"Its values run from about {found.min():g} to {found.max():g}. Give the range that it was made "
            "for."
        )


def _fill_nodata(rgb: NDArray[np.uint8], valid: NDArray[np.bool_]) -> Pixels:
    np.copyto(rgb, _NODATA_RGB, where=~valid)
    return rgb, valid


def _read(dataset: DatasetReader, path: Location, colours: Colours, sheet: Window, window: Window) -> Pixels:
    """Read a ``window`` of the file, which lies inside the window ``sheet``."""
    entries = palette(dataset)
    bands = _bands(dataset, path, colours) if entries is None else [1]
    values = dataset.read(bands, window=windows.Window.from_slices(*window))
    valid = ~(nodata_pixels(dataset, bands, values) | transparent_pixels(dataset, path, bands, window, sheet))
    if entries is not None:
        rgba = entries.T[:, values[0]]
        return rgba[:3], valid & (rgba[3] > 0)
    return _to_bytes(values, valid, colours.value_range) if colours.value_range else values, valid


def _bands(dataset: DatasetReader, path: Location, colours: Colours) -> list[int]:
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
    if not colours.value_range and (dtype := dataset.dtypes[bands[0] - 1]) != "uint8":
        raise InputError(
            f"{path} has {dtype} pixels, whose value range is unknown. Give vectorize the values of "
            "black and white, such as --value-range 0,65535, or convert it: "
            "gdal_translate -ot Byte -scale LOW HIGH 0 255."
        )
    return bands


def _to_bytes(values: NDArray, valid: NDArray[np.bool_], ends: Sequence[float]) -> NDArray[np.uint8]:
    """Scale ``values`` from the range ``ends`` to uint8, and mark non-finite ones as invalid in ``valid``."""
    rgb = np.empty(values.shape, dtype=np.uint8)
    for band, scaled in zip(values, rgb, strict=True):
        valid &= np.isfinite(band)
        shifted = np.where(valid, band, ends[0]).astype(np.float32) - np.float32(ends[0])
        scaled[:] = (shifted * np.float32(255 / (ends[1] - ends[0]))).clip(0, 255).round()
    return rgb
