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
from rasterio import Affine, windows
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.features import geometry_mask, shapes
from rasterio.io import DatasetReader, MemoryFile
from shapely import Geometry
from shapely.geometry import shape as polygon_of

from pvlight.errors import InputError, UnreadableError
from pvlight.geo.sidecars import projection_file, world_file
from pvlight.geo.windows import Shape, Window, shape_of, window_at

MAX_PIXELS = 250_000_000
"""The most pixels that are read at once, as a labelled tile or as a block of a mosaic."""
GDAL_CACHE_BYTES = 64 * 2**20
"""The size of GDAL's block cache, which by default would take 5% of the machine's memory."""

PICTURE_SUFFIXES = {".bmp", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_SYNTHETIC_TAG = "PVLIGHT_SYNTHETIC"


@dataclass(frozen=True)
class Raster:
    """The header of a raster file.

    Attributes:
        transform: The transform from pixel corners to the coordinates of ``crs``.
        sources: For a VRT, the XML of each of its sources.
        threshold: The threshold that pvlight stored in a probability raster that it wrote.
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
    # The filter is permanent, because `catch_warnings` is not thread-safe.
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
                raise InputError(f"{path} has no bands of its own. Export the raster you need as a GeoTIFF.")
            yield dataset
    except (RasterioError, CPLE_BaseError) as error:
        raise UnreadableError(
            f"{path} is truncated, damaged or not an image ({error.__cause__ or error}). "
            "Copy it again, or save it as GeoTIFF, PNG or JPEG."
        ) from error


def check_size(shape: Shape, what: str) -> None:
    if shape[0] * shape[1] > MAX_PIXELS:
        raise InputError(
            f"{what} has {shape[1]:,} × {shape[0]:,} pixels, over the limit of {MAX_PIXELS:,}. "
            "Cut it into tiles, for example with gdal_retile."
        )


def describe(path: Path) -> Raster:
    """Read a raster's header, together with its world file and ``.prj`` if it has them."""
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
    """Return the RGBA colour of each palette index, or None if the raster has no palette."""
    if dataset.colorinterp[0] != ColorInterp.palette:
        return None
    entries = np.array(list(dataset.colormap(1).values()), dtype=np.uint8)
    return np.pad(entries, [(0, max(0, 256 - len(entries))), (0, 0)])


def check_bands(dataset: DatasetReader, path: Path, bands: list[int]) -> None:
    if not all(1 <= band <= dataset.count for band in bands):
        raise InputError(f"--bands names {bands}, but the bands of {path} are numbered 1 to {dataset.count}.")


def read_values(path: Path, window: Window | None = None, band: int | None = None) -> np.ma.MaskedArray:
    """Read the values (H, W) of a mask or a probability raster, with nodata masked.

    The values are the same whether the file is grey, 1-bit, palette or RGB.
    """
    with open_raster(path) as dataset:
        region = windows.Window.from_slices(*(window or window_at(0, 0, dataset.shape)))
        check_size((region.height, region.width), str(path))
        check_bands(dataset, path, [1 if band is None else band])
        values = dataset.read(band or 1, window=region, masked=True)
        others = [i + 1 for i, kind in enumerate(dataset.colorinterp) if i and kind != ColorInterp.alpha]
        if not band and not all(
            np.array_equal(dataset.read(i, window=region), values.data, equal_nan=True) for i in others
        ):
            raise InputError(
                f"The bands of {path} differ, as in a colour image, but a mask has one value per pixel. "
                "Save it in greyscale or, with vectorize --mask, choose a band with --bands N."
            )
        # The order of a black and white palette is arbitrary, so its grey levels are the values. In a
        # colour palette, the indices are the classes.
        if (entries := palette(dataset)) is not None and not _has_third_class(entries[:, :3]):
            used = entries[np.unique(values.compressed()), :3]
            shown = np.concatenate([entries[:2, :3], used])  # A window may use only one entry.
            is_plain = (shown == shown[:, :1]).all() and np.isin(shown, (0, 1, 255)).all()
            if is_plain and len(np.unique(used)) == len(used):
                values = np.ma.array(entries[values.data, 0], mask=values.mask)
        return values


def _has_third_class(colours: NDArray[np.uint8]) -> bool:
    """Return whether the palette defines a third class, even if no pixel uses it.

    Padding does not count: encoders pad a palette with black, or with the index as a grey level.
    """
    return bool((colours[:1] != colours[1:2]).any() and (colours[2:3] > 2).any())


def burn(area: Geometry, window: Window) -> NDArray[np.bool_]:
    """Return which pixels of ``window`` have their centres in ``area``, which is in pixel coordinates."""
    if area.is_empty:
        return np.zeros(shape_of(window), dtype=bool)
    _allow_unplaced()
    transform = Affine.translation(window[1].start, window[0].start)
    return geometry_mask([area], shape_of(window), transform, invert=True)


def staircases(mask: NDArray[np.bool_]) -> NDArray[np.object_]:
    """Return a polygon along the pixel edges for each 4-connected region of ``mask``."""
    _allow_unplaced()
    return np.array([polygon_of(one) for one, _ in shapes(mask.view(np.uint8), mask)], dtype=object)


def encoded(pixels: NDArray, tags: dict[str, str], **profile: Any) -> bytes:
    """Encode a raster in memory, and return the bytes of the file.

    Python should write them to disk, because GDAL only logs a write that fails on closing.
    """
    count, height, width = pixels.shape
    _allow_unplaced()
    with rasterio.Env(GDAL_PAM_ENABLED=False), MemoryFile() as memory:
        with memory.open(width=width, height=height, count=count, dtype=pixels.dtype, **profile) as dataset:
            dataset.write(pixels)
            dataset.update_tags(**tags)
        return bytes(memory.getbuffer())


def write_raster(path: Path, pixels: NDArray[np.uint8], synthetic: bool, **georeference: Any) -> None:
    """Write (bands, H, W) as PNG or GeoTIFF. A ``synthetic`` raster gets a tag that ``describe`` reads."""
    options = (
        {"driver": "PNG", "write_metadata_as_text": "YES"}
        if path.suffix == ".png"
        else {"driver": "GTiff", "compress": "deflate", "predictor": 2}
    )
    path.write_bytes(encoded(pixels, {_SYNTHETIC_TAG: "yes"} if synthetic else {}, **options, **georeference))
