"""An image's red, green and blue in 8 bits, and where they are valid."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.io import DatasetReader
from rasterio.windows import Window

from pvlight.errors import InputError
from pvlight.geo.raster import Part, Shape, check_bands, check_size, opened, palette

# ImageNet's mean colour. A black void would look like the dark modules that the network is looking for.
_VOID_RGB = np.array([124, 116, 104], dtype=np.uint8)[:, None, None]
_STRIP_ROWS = 1024


@dataclass(frozen=True)
class Colours:
    """What a file may leave open: the bands of red, green and blue, and the values of black and white."""

    bands: list[int] | None = None
    value_range: list[float] | None = None

    def __post_init__(self) -> None:
        if self.bands is not None and len(self.bands) != 3:
            raise InputError(f"--bands names those of red, green and blue, such as 1,2,3, not {self.bands}.")
        ends = self.value_range
        if ends is not None and not (len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf):
            raise InputError(f"--value-range is the values of black and white, such as 0,65535, not {ends}.")


_AS_TAGGED = Colours()


def read_rgb(
    path: Path, shape: Shape | None = None, part: Part | None = None, colours: Colours = _AS_TAGGED
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """The colours (3, H, W) and where they are valid (H, W). Void pixels get a neutral colour.

    Args:
        shape: resample the whole raster to this many rows and columns.
        part: what to read of that grid.
    """
    with opened(path) as dataset:
        height, width = shape or dataset.shape
        rows, columns = part or (slice(0, height), slice(0, width))
        size = (rows.stop - rows.start, columns.stop - columns.start)
        check_size(size, str(path))
        down, across = dataset.height / height, dataset.width / width
        window = Window(columns.start * across, rows.start * down, size[1] * across, size[0] * down)
        if (entries := palette(dataset)) is not None:
            rgba = entries.T[:, dataset.read(1, window=window, out_shape=size)]
            rgb, valid = rgba[:3], rgba[3] > 0
        else:
            bands = _bands(dataset, path, colours)
            valid = np.ones(size, dtype=bool)
            infrared = _alpha_is_infrared(dataset, bands)
            if not infrared and MaskFlags.all_valid not in dataset.mask_flag_enums[bands[0] - 1]:
                valid = dataset.read_masks(bands, window=window, out_shape=size).any(axis=0)
            if infrared and (height, width) != dataset.shape:
                values = _resampled_without_alpha(dataset, bands, window, size)
            else:
                values = dataset.read(bands, window=window, out_shape=size, resampling=Resampling.bilinear)
            rgb = _to_bytes(values, valid, colours.value_range, path) if colours.value_range else values
    np.copyto(rgb, _VOID_RGB, where=~valid)
    return rgb, valid


def _bands(dataset: DatasetReader, path: Path, colours: Colours) -> list[int]:
    tags = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]
    if colours.bands:
        bands = colours.bands
    elif set(tags) <= set(dataset.colorinterp):
        bands = [dataset.colorinterp.index(tag) + 1 for tag in tags]
    elif dataset.count in (3, 4):
        bands = [1, 2, 3]
    else:
        cure = "name them with --bands R,G,B" if dataset.count > 4 else "a mask or probabilities need --mask"
        raise InputError(
            f"{path} has {dataset.count} band(s), and not red, green and blue. Give a colour image; {cure}."
        )
    check_bands(dataset, path, bands)
    if not colours.value_range and (dtype := dataset.dtypes[bands[0] - 1]) != "uint8":
        raise InputError(
            f"{path} has {dtype} pixels, whose value range is unknown. Give vectorize the values of "
            "black and white, such as --value-range 0,65535, or convert it: "
            "gdal_translate -ot Byte -scale LOW HIGH 0 255."
        )
    return bands


def _alpha_is_infrared(dataset: DatasetReader, bands: list[int]) -> bool:
    """Survey offices tag infrared as alpha. True alpha is clear or opaque nearly everywhere."""
    if MaskFlags.alpha not in dataset.mask_flag_enums[bands[0] - 1]:
        return False
    alpha = dataset.read(dataset.count, out_shape=(min(dataset.height, 256), min(dataset.width, 256)))
    return dataset.count in bands or bool(np.isin(alpha, (0, 255, 65535)).mean() <= 0.9)


def _resampled_without_alpha(
    dataset: DatasetReader, bands: list[int], window: Window, size: Shape
) -> NDArray:
    """GDAL would weight each pixel by its infrared, and blacken those that have none."""
    values = np.empty((len(bands), *size), dtype=dataset.dtypes[0])
    down, across = window.height / size[0], window.width / size[1]
    reach, strip = math.ceil(max(down, across)) + 1, math.ceil(_STRIP_ROWS / max(down, 1))
    for first in range(0, size[0], strip):
        rows = values[:, first : first + strip]
        x, y, height = window.col_off, window.row_off + first * down, rows.shape[1] * down
        left, top = max(0, int(x) - reach), max(0, int(y) - reach)
        around = (top, int(y + height) + reach + 1), (left, int(x + window.width) + reach + 1)
        for band, resampled in zip(
            dataset.read(bands, window=around, out_dtype="float32"), rows, strict=True
        ):
            far = np.minimum((x - left + window.width, y - top + height), band.shape[::-1])
            picture = Image.fromarray(band).resize(
                resampled.shape[::-1], Image.Resampling.BILINEAR, (x - left, y - top, *far)
            )
            resampled[:] = np.asarray(picture).round()
    return values


def _to_bytes(values: NDArray, valid: NDArray[np.bool_], ends: list[float], path: Path) -> NDArray[np.uint8]:
    """Scale ``values``, and take those that are not finite out of ``valid``."""
    rgb = np.empty(values.shape, dtype=np.uint8)
    for band, scaled in zip(values, rgb, strict=True):
        valid &= np.isfinite(band)
        shifted = np.where(valid, band, ends[0]).astype(np.float32) - np.float32(ends[0])
        scaled[:] = (shifted * np.float32(255 / (ends[1] - ends[0]))).clip(0, 255).round()
    brightest = rgb.max(axis=0)[valid]
    if brightest.size and (brightest.max() < 32 or (rgb.min(axis=0)[valid] == 255).mean() > 0.9):
        found = values[:, valid]
        raise InputError(
            f"--value-range {ends[0]:g},{ends[1]:g} leaves {path} nearly all black or white. "
            f"Its values run from {found.min():g} to {found.max():g}: give the range that it was made for."
        )
    return rgb
