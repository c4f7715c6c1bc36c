"""Opening, describing and writing rasters: orthophotos, tiles and masks alike."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio import Affine
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.features import geometry_mask, shapes
from rasterio.io import DatasetReader, MemoryFile
from rasterio import windows
from shapely import Geometry
from shapely.geometry import shape as polygon_of

from pvlight.errors import InputError, UnreadableError
from pvlight.geo.windows import Window, Shape, shape_of
from pvlight.geo.sidecars import projection_file, world_file

MAX_PIXELS = 250_000_000
"""Of what is read at once: a labelled tile, or a block of a mosaic."""
GDAL_CACHE_BYTES = 64 * 2**20
"""In place of GDAL's 5% of the machine's memory."""

_SYNTHETIC_TAG = "PVLIGHT_SYNTHETIC"


@dataclass(frozen=True)
class Raster:
    """What a file's header says. ``transform`` maps pixel corners to the coordinates of ``crs``.

    ``sources`` are a VRT's, each as XML. ``threshold`` is the one that pvlight noted in its probabilities.
    """

    path: Path
    shape: Shape
    transform: Affine | None
    crs: str | None
    synthetic: bool
    dtype: str
    nodata: float | None
    sources: list[str]
    threshold: str | None


def _allow_unplaced() -> None:
    # For good, since `catch_warnings` is not safe in threads.
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


@contextmanager
def open_raster(path: Path) -> Iterator[DatasetReader]:
    if not path.is_file():
        raise UnreadableError(f"There is no image file {path}. Check the path.")
    # By default GDAL pads a truncated JPEG with grey, and its fast PNG decoder misses a truncation too.
    strict = rasterio.Env(
        GDAL_ERROR_ON_LIBJPEG_WARNING=True, GDAL_PNG_WHOLE_IMAGE_OPTIM=False, GDAL_CACHEMAX=GDAL_CACHE_BYTES
    )
    _allow_unplaced()
    try:
        with strict, rasterio.open(path.absolute()) as dataset:
            if not dataset.count:
                raise InputError(
                    f"{path} has no bands of its own. Export the one raster that is meant as GeoTIFF."
                )
            yield dataset
    except (RasterioError, CPLE_BaseError) as error:
        raise UnreadableError(
            f"{path} is truncated, damaged or no image ({error.__cause__ or error}). "
            "Copy it again, or save it as GeoTIFF, PNG or JPEG."
        ) from error


def check_size(shape: Shape, what: str) -> None:
    if shape[0] * shape[1] > MAX_PIXELS:
        raise InputError(
            f"{what} has {shape[1]:,} × {shape[0]:,} pixels, over the limit of {MAX_PIXELS:,}. "
            "Cut it into tiles, for example with gdal_retile."
        )


def describe(path: Path) -> Raster:
    with open_raster(path) as dataset:
        transform = None if dataset.transform.is_identity else dataset.transform
        return Raster(
            path=path,
            shape=dataset.shape,
            transform=world_file(path, dataset.files if transform else None) or transform,
            crs=dataset.crs.to_wkt() if dataset.crs else projection_file(path),
            synthetic=_SYNTHETIC_TAG in dataset.tags(),
            dtype=dataset.dtypes[0],
            nodata=dataset.nodata,
            sources=list(dataset.tags(1, ns="vrt_sources").values()) if dataset.driver == "VRT" else [],
            threshold=dataset.tags().get("THRESHOLD"),
        )


def palette(dataset: DatasetReader) -> NDArray[np.uint8] | None:
    """RGBA by index, for a raster that has a palette."""
    if dataset.colorinterp[0] != ColorInterp.palette:
        return None
    entries = np.array(list(dataset.colormap(1).values()), dtype=np.uint8)
    return np.pad(entries, [(0, max(0, 256 - len(entries))), (0, 0)])


def check_bands(dataset: DatasetReader, path: Path, bands: list[int]) -> None:
    if not all(1 <= band <= dataset.count for band in bands):
        raise InputError(f"--bands names {bands}, but the bands of {path} are numbered 1 to {dataset.count}.")


def read_values(path: Path, part: Window | None = None, band: int | None = None) -> np.ma.MaskedArray:
    """A mask's or probability raster's values (H, W), with its void masked.

    The values are the same whether the file is grey, 1-bit, palette or RGB.
    """
    with open_raster(path) as dataset:
        window = windows.Window.from_slices(*part) if part else windows.Window(0, 0, dataset.width, dataset.height)
        check_size((window.height, window.width), str(path))
        check_bands(dataset, path, [1 if band is None else band])
        values = dataset.read(band or 1, window=window, masked=True)
        others = (
            []
            if band
            else [i + 1 for i, kind in enumerate(dataset.colorinterp) if i and kind != ColorInterp.alpha]
        )
        if not all(
            np.array_equal(dataset.read(i, window=window), values.data, equal_nan=True) for i in others
        ):
            raise InputError(
                f"The bands of {path} differ, as a picture's do, and a mask has one value per pixel. "
                "Save it in grey, or in vectorize --mask pick one with --bands N."
            )
        # In a palette of black and white, the order of the entries is the encoder's whim. In one of
        # colours, the indices are the classes.
        if (entries := palette(dataset)) is not None and not _has_third_class(entries[:, :3]):
            used = entries[np.unique(values.compressed()), :3]
            shown = np.concatenate([entries[:2, :3], used])  # A part of the file may use one entry only.
            is_plain = (shown == shown[:, :1]).all() and np.isin(shown, (0, 1, 255)).all()
            if is_plain and len(np.unique(used)) == len(used):
                values = np.ma.array(entries[values.data, 0], mask=values.mask)
        return values


def _has_third_class(colours: NDArray[np.uint8]) -> bool:
    """Whether or not these pixels use it. Encoders pad a palette with black, or with the index as grey."""
    return bool((colours[:1] != colours[1:2]).any() and (colours[2:3] > 2).any())


def burn(area: Geometry, part: Window) -> NDArray[np.bool_]:
    """The pixels of ``part`` whose centres lie in ``area``, which is in pixel coordinates."""
    if area.is_empty:
        return np.zeros(shape_of(part), dtype=bool)
    _allow_unplaced()
    return geometry_mask(
        [area], shape_of(part), Affine.translation(part[1].start, part[0].start), invert=True
    )


def staircases(mask: NDArray[np.bool_]) -> NDArray[np.object_]:
    """A polygon along the pixels' edges for each region of ``mask`` whose pixels share edges."""
    _allow_unplaced()
    return np.array([polygon_of(one) for one, _ in shapes(mask.view(np.uint8), mask)], dtype=object)


def encoded(pixels: NDArray, tags: dict[str, str], **profile: Any) -> bytes:
    """A file's bytes, for Python to write: GDAL only logs a write that fails on closing."""
    count, height, width = pixels.shape
    _allow_unplaced()
    with rasterio.Env(GDAL_PAM_ENABLED=False), MemoryFile() as memory:
        with memory.open(width=width, height=height, count=count, dtype=pixels.dtype, **profile) as dataset:
            dataset.write(pixels)
            dataset.update_tags(**tags)
        return bytes(memory.getbuffer())


def write_raster(path: Path, pixels: NDArray[np.uint8], synthetic: bool, **georeference: Any) -> None:
    """Write (bands, H, W) as PNG or GeoTIFF. A ``synthetic`` one is tagged, for :func:`describe`."""
    options = (
        {"driver": "PNG", "write_metadata_as_text": "YES"}
        if path.suffix == ".png"
        else {"driver": "GTiff", "compress": "deflate", "predictor": 2}
    )
    path.write_bytes(encoded(pixels, {_SYNTHETIC_TAG: "yes"} if synthetic else {}, **options, **georeference))
