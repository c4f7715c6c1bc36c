"""The one raster reader, for orthophotos, tiles and masks alike."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio import Affine
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.windows import Window

from pvlight.errors import InputError

MAX_PIXELS = 250_000_000
"""A raster is held in memory whole. This admits a 2 km sheet of 20 cm pixels resampled to 13 cm."""

_SYNTHETIC_TAG = "PVLIGHT_SYNTHETIC"
# ImageNet's mean colour. A black void would look like the dark modules that the network is looking for.
_VOID_RGB = np.array([124, 116, 104], dtype=np.uint8)[:, None, None]

Shape = tuple[int, int]


@dataclass(frozen=True)
class Raster:
    """What a file's header says. ``transform`` maps pixel corners to the coordinates of ``crs``."""

    path: Path
    shape: Shape
    transform: Affine | None
    crs: str | None
    synthetic: bool


@contextmanager
def _opened(path: Path) -> Iterator[DatasetReader]:
    if not path.is_file():
        raise InputError(f"There is no image file {path}. Check the path.")
    # By default GDAL pads a truncated JPEG with grey, and its fast PNG decoder misses a truncation too.
    strict = rasterio.Env(GDAL_ERROR_ON_LIBJPEG_WARNING=True, GDAL_PNG_WHOLE_IMAGE_OPTIM=False)
    try:
        with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning), strict:
            with rasterio.open(path.absolute()) as dataset:
                check_size(dataset.shape, str(path))
                yield dataset
    except RasterioError as error:
        raise InputError(
            f"{path} is truncated, damaged or no image ({error.__cause__ or error}). "
            "Copy it again, or save it as GeoTIFF, PNG or JPEG."
        ) from error


def check_size(shape: Shape, what: str) -> None:
    if shape[0] * shape[1] > MAX_PIXELS:
        raise InputError(
            f"{what} has {shape[1]:,} × {shape[0]:,} pixels, over the limit of {MAX_PIXELS:,}. "
            "Cut it into sheets, for example with gdal_retile."
        )


def describe(path: Path) -> Raster:
    with _opened(path) as dataset:
        return Raster(
            path=path,
            shape=dataset.shape,
            transform=None if dataset.transform.is_identity else dataset.transform,
            crs=dataset.crs.to_wkt() if dataset.crs else None,
            synthetic=_SYNTHETIC_TAG in dataset.tags(),
        )


def read_rgb(
    path: Path, shape: Shape | None = None, part: tuple[slice, slice] | None = None
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """The colours (3, H, W) and where they are valid (H, W). Void pixels get a neutral colour.

    Args:
        shape: resample the whole raster to this many rows and columns.
        part: the rows and columns to read, on the resampled grid.
    """
    with _opened(path) as dataset:
        height, width = shape or dataset.shape
        rows, columns = part or (slice(0, height), slice(0, width))
        size = (rows.stop - rows.start, columns.stop - columns.start)
        down, across = dataset.height / height, dataset.width / width
        window = Window(columns.start * across, rows.start * down, size[1] * across, size[0] * down)
        if dataset.colorinterp[0] == ColorInterp.palette:
            rgba = _palette(dataset).T[:, dataset.read(1, window=window, out_shape=size)]
            rgb, valid = rgba[:3], rgba[3] > 0
        else:
            bands = _colour_bands(dataset, path)
            rgb = dataset.read(bands, window=window, out_shape=size, resampling=Resampling.bilinear)
            if _has_void(dataset):
                valid = dataset.read_masks(bands, window=window, out_shape=size).any(axis=0)
            else:
                valid = np.ones(size, dtype=bool)
    np.copyto(rgb, _VOID_RGB, where=~valid)
    return rgb, valid


def _colour_bands(dataset: DatasetReader, path: Path) -> list[int]:
    if dataset.count < 3:
        raise InputError(f"{path} has {dataset.count} band(s). Give an image with red, green and blue.")
    if dataset.dtypes[0] != "uint8":
        raise InputError(
            f"{path} has {dataset.dtypes[0]} pixels, whose value range is unknown. "
            "Convert them to 8 bits: gdal_translate -ot Byte -scale LOW HIGH 0 255 IN OUT."
        )
    colours = [ColorInterp.red, ColorInterp.green, ColorInterp.blue]
    if set(colours) <= set(dataset.colorinterp):
        return [dataset.colorinterp.index(colour) + 1 for colour in colours]
    return [1, 2, 3]


def _has_void(dataset: DatasetReader) -> bool:
    flags = dataset.mask_flag_enums[0]
    if MaskFlags.alpha not in flags:
        return MaskFlags.all_valid not in flags
    # Survey offices tag infrared as alpha. True alpha is clear or opaque nearly everywhere.
    alpha = dataset.read(dataset.count, out_shape=(min(dataset.height, 256), min(dataset.width, 256)))
    return bool(np.isin(alpha, (0, 255)).mean() > 0.9)


def _palette(dataset: DatasetReader) -> NDArray[np.uint8]:
    return np.array(list(dataset.colormap(1).values()), dtype=np.uint8)


def read_labels(path: Path) -> NDArray:
    """A mask's values (H, W), the same whether it was saved as grey, 1-bit, palette or RGB."""
    with _opened(path) as dataset:
        bands = dataset.read([1, 2, 3] if dataset.count >= 3 else [1])
        if (bands != bands[0]).any() and len(bands) > 1:
            raise InputError(
                f"The mask {path} is in colour. Save it in grey, with 0 as background and 1 as PV."
            )
        if dataset.colorinterp[0] != ColorInterp.palette:
            return bands[0]
        # In a palette of black and white, the order of the entries is the encoder's whim. In one of
        # colours, the indices are the classes.
        palette = _palette(dataset)[:, :3]
        used = palette[np.unique(bands[0])]
        is_grey = (used == used[:, :1]).all() and np.isin(used, (0, 1, 255)).all()
        return palette[bands[0], 0] if is_grey and len(np.unique(used)) == len(used) else bands[0]


def write_synthetic(path: Path, pixels: NDArray[np.uint8], **georeference: object) -> None:
    """Write (bands, H, W) as PNG or GeoTIFF, tagged so that :func:`describe` knows it for synthetic."""
    count, height, width = pixels.shape
    # GDAL puts a PNG's tags in a side file unless told otherwise.
    options = {"WRITE_METADATA_AS_TEXT": "YES"} if path.suffix == ".png" else {"compress": "deflate"}
    with (
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        rasterio.Env(GDAL_PAM_ENABLED=False),
        rasterio.open(
            path, "w", width=width, height=height, count=count, dtype="uint8", **options, **georeference
        ) as dataset,
    ):
        dataset.write(pixels)
        dataset.update_tags(**{_SYNTHETIC_TAG: "yes"})
