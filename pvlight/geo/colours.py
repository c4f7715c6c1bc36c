"""An image's red, green and blue in 8 bits, and where they are valid."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.io import DatasetReader
from rasterio import windows

from pvlight.errors import InputError, UnreadableError
from pvlight.geo.mosaic import Faults, Sheet, paste
from pvlight.geo.windows import Window, Shape, window_at, shape_of
from pvlight.geo.raster import check_bands, check_size, open_raster, palette
from pvlight.geo.resampling import Pixels, resampled

# ImageNet's mean colour. A black void would look like the dark modules that the network is looking for.
_VOID_RGB = np.array([124, 116, 104], dtype=np.uint8)[:, None, None]
_SAMPLE_PX, _SAMPLED_SHEETS = 256, 8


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


def read_rgb(path: Path, shape: Shape | None = None, part: Window | None = None) -> Pixels:
    """One file's colours. Void pixels get a neutral one.

    Args:
        shape: resample the whole raster to this many rows and columns.
        part: what to read of that grid.
    """
    with open_raster(path) as dataset:
        shape = shape or dataset.shape
        part = part or window_at(0, 0, shape)
        check_size(shape_of(part), str(path))
        read = partial(_read, dataset, path, Colours(), window_at(0, 0, dataset.shape))
        return _neutral_void(*resampled(read, dataset.shape, shape, part))


def read_mosaic(
    sheets: Sequence[Sheet], source: Shape, shape: Shape, part: Window, colours: Colours, faults: Faults
) -> Pixels:
    """:func:`read_rgb` for a mosaic of the shape ``source``. ``faults`` gains its unreadable sheets."""

    def of_sheet(sheet: Sheet, own: Window) -> Pixels:
        with open_raster(sheet.path) as dataset:
            return _read(dataset, sheet.path, colours, sheet.part, own)

    def read(around: Window) -> Pixels:
        rgb = np.zeros((3, *shape_of(around)), dtype=np.uint8)
        return rgb, paste(sheets, around, of_sheet, rgb, faults)

    return _neutral_void(*resampled(read, source, shape, part))


def check_colours(sheets: Sequence[Sheet], colours: Colours) -> None:
    """Refuse files whose colours are unclear, and a value range that does not suit a sample of them."""
    for path in dict.fromkeys(sheet.path for sheet in sheets):
        with open_raster(path) as dataset:
            if palette(dataset) is None:
                _bands(dataset, path, colours)
    if not (ends := colours.value_range):
        return
    samples = [np.empty((3, 0))]
    for sheet in sheets[:: math.ceil(len(sheets) / _SAMPLED_SHEETS)]:
        with suppress(UnreadableError), open_raster(sheet.path) as dataset:
            values = _sample(dataset, _bands(dataset, sheet.path, colours), windows.Window.from_slices(*sheet.part))
            samples.append(values.data[:, ~values.mask.all(axis=0) & np.isfinite(values.data).all(axis=0)])
    found = np.concatenate(samples, axis=1)
    rgb = _to_bytes(found, np.ones(found.shape[1], dtype=bool), ends)
    if rgb.size and (rgb.max() < 32 or (rgb.min(axis=0) == 255).mean() > 0.9):
        raise InputError(
            f"--value-range {ends[0]:g},{ends[1]:g} leaves {sheets[0].name} nearly all black or white. "
            f"Its values run from about {found.min():g} to {found.max():g}: give the range that it was made "
            "for."
        )


def _neutral_void(rgb: NDArray[np.uint8], valid: NDArray[np.bool_]) -> Pixels:
    np.copyto(rgb, _VOID_RGB, where=~valid)
    return rgb, valid


def _read(dataset: DatasetReader, path: Path, colours: Colours, sheet: Window, part: Window) -> Pixels:
    """``part`` of the file, which lies in ``sheet``."""
    window = windows.Window.from_slices(*part)
    if (entries := palette(dataset)) is not None:
        rgba = entries.T[:, dataset.read(1, window=window)]
        return rgba[:3], rgba[3] > 0
    bands = _bands(dataset, path, colours)
    flags = dataset.mask_flag_enums[bands[0] - 1]
    values, valid = dataset.read(bands, window=window), np.ones(shape_of(part), dtype=bool)
    is_infrared = MaskFlags.alpha in flags and (
        dataset.count in bands
        or _alpha_is_infrared(path, windows.Window.from_slices(*sheet), path.stat().st_ctime_ns)
    )
    if not is_infrared and MaskFlags.all_valid not in flags:
        valid = dataset.read_masks(bands[:1] if MaskFlags.per_dataset in flags else bands, window=window).any(
            0
        )
    return _to_bytes(values, valid, colours.value_range) if colours.value_range else values, valid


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


def _sample(dataset: DatasetReader, bands: list[int], window: windows.Window) -> np.ma.MaskedArray:
    size = min(window.height, _SAMPLE_PX), min(window.width, _SAMPLE_PX)
    values = dataset.read(bands, window=window, out_shape=size, masked=True)
    return np.ma.array(values, mask=np.ma.getmaskarray(values))


@lru_cache(maxsize=4096)
def _alpha_is_infrared(path: Path, sheet: windows.Window, version: int) -> bool:
    """Survey offices tag infrared as alpha. True alpha is clear or opaque nearly everywhere."""
    with open_raster(path) as dataset:
        return bool(np.isin(_sample(dataset, [dataset.count], sheet).data, (0, 255, 65535)).mean() <= 0.9)


def _to_bytes(values: NDArray, valid: NDArray[np.bool_], ends: list[float]) -> NDArray[np.uint8]:
    """Scale ``values``, and take those that are not finite out of ``valid``."""
    rgb = np.empty(values.shape, dtype=np.uint8)
    for band, scaled in zip(values, rgb, strict=True):
        valid &= np.isfinite(band)
        shifted = np.where(valid, band, ends[0]).astype(np.float32) - np.float32(ends[0])
        scaled[:] = (shifted * np.float32(255 / (ends[1] - ends[0]))).clip(0, 255).round()
    return rgb
