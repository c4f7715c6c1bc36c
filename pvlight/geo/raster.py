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
from shapely import Geometry
from shapely.geometry import shape as polygon_of

from pvlight.errors import InputError, UnreadableError
from pvlight.geo.locations import Location, gdal_name
from pvlight.geo.sidecars import projection_file, world_file
from pvlight.geo.unreadable import why_no_raster
from pvlight.geo.windows import Shape, Window, shape_of

MAX_PIXELS = 250_000_000
"""The most pixels that are read at once, as a labelled tile or as a block of a mosaic."""
GDAL_CACHE_BYTES = 64 * 2**20
"""The size of GDAL's block cache, which by default would take 5% of the machine's memory."""

_SYNTHETIC_TAG = "PVLIGHT_SYNTHETIC"


@dataclass(frozen=True)
class Raster:
    """The header of a raster file.

    Attributes:
        transform: The transform from pixel corners to the coordinates of ``crs``.
        sources: For a VRT, the XML of each of its sources.
        threshold: The threshold that pvlight stored in a probability raster that it wrote.
        has_control_points: It has ground control points or a sensor model (RPC) in place of a transform.
    """

    path: Location
    shape: Shape
    transform: Affine | None
    crs: str | None
    synthetic: bool
    dtype: str
    nodata: float | None
    sources: list[str]
    threshold: str | None
    has_control_points: bool


def _allow_unplaced() -> None:
    # The filter is permanent, because `catch_warnings` is not thread-safe.
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


@contextmanager
def open_raster(path: Location) -> Iterator[DatasetReader]:
    if isinstance(path, Path) and not path.is_file():
        raise UnreadableError(f"There is no image file {path}. Check the path.")
    # By default GDAL pads a truncated JPEG with grey, and its fast PNG decoder misses a truncation too.
    strict = rasterio.Env(
        GDAL_ERROR_ON_LIBJPEG_WARNING=True,
        GDAL_PNG_WHOLE_IMAGE_OPTIM=False,
        GDAL_CACHEMAX=GDAL_CACHE_BYTES,
        GDAL_READDIR_LIMIT_ON_OPEN=50,  # In a larger folder, asking for each sidecar beats a listing.
    )
    _allow_unplaced()
    try:
        with strict, rasterio.open(gdal_name(path)) as dataset:
            if not dataset.count:
                raise InputError(f"{path} has no bands of its own. Export the raster you need as a GeoTIFF.")
            if "complex" in dataset.dtypes[0]:
                raise InputError(
                    f"{path} holds complex numbers, as radar does. Give a colour image or a mask."
                )
            yield dataset
    except (RasterioError, CPLE_BaseError) as error:
        raise UnreadableError(why_no_raster(path, error.__cause__ or error)) from error


def check_size(shape: Shape, what: str) -> None:
    if shape[0] * shape[1] > MAX_PIXELS:
        raise InputError(
            f"{what} has {shape[1]:,} × {shape[0]:,} pixels, over the limit of {MAX_PIXELS:,}. "
            "Cut it into tiles, for example with gdal_retile."
        )


def describe(path: Location) -> Raster:
    """Read a raster's header, together with its world file and ``.prj`` if it has them."""
    with open_raster(path) as dataset:
        height, width = dataset.shape
        # Each block of a huge truncated file would fail in turn. Its last pixel shows the fault at once.
        if height * width > MAX_PIXELS and dataset.driver != "VRT":
            dataset.read(1, window=((height - 1, height), (width - 1, width)))
        transform, crs = dataset.transform, dataset.crs.to_wkt() if dataset.crs else None
        if isinstance(path, Path):
            placed_by = None if _is_placeholder(transform, height) else dataset.files
            transform, crs = world_file(path, placed_by) or transform, crs or projection_file(path)
        is_placed = not _is_placeholder(transform, height)
        return Raster(
            path=path,
            shape=dataset.shape,
            transform=transform if is_placed else None,
            crs=crs,
            synthetic=_SYNTHETIC_TAG in dataset.tags(),
            dtype=dataset.dtypes[0],
            nodata=dataset.nodata,
            sources=list(dataset.tags(1, ns="vrt_sources").values()) if dataset.driver == "VRT" else [],
            threshold=dataset.tags().get("THRESHOLD"),
            has_control_points=not is_placed and bool(dataset.gcps[0] or dataset.tags(ns="RPC")),
        )


def _is_placeholder(transform: Affine, height: int) -> bool:
    """Return whether ``transform`` only counts pixels from a corner, as some tools write it for no place."""
    a, b, x, d, e, y = transform[:6]
    return (a, b, d, abs(e)) == (1, 0, 0, 1) and abs(x) <= 1 and min(abs(y), abs(y + e * height)) <= 1


def palette(dataset: DatasetReader) -> NDArray[np.uint8] | None:
    """Return the RGBA colour of each palette index, or None if the raster has no palette."""
    if dataset.colorinterp[0] != ColorInterp.palette:
        return None
    entries = np.array(list(dataset.colormap(1).values()), dtype=np.uint8)
    return np.pad(entries, [(0, max(0, 256 - len(entries))), (0, 0)])


def check_bands(dataset: DatasetReader, path: Location, bands: list[int]) -> None:
    if not all(1 <= band <= dataset.count for band in bands):
        raise InputError(f"--bands names {bands}, but the bands of {path} are numbered 1 to {dataset.count}.")


def burn(area: Geometry, window: Window, all_touched: bool = False) -> NDArray[np.bool_]:
    """Return which pixels of ``window`` have their centres in ``area``, which is in pixel coordinates.

    Args:
        all_touched: Also return the pixels that only have some other part in ``area``.
    """
    if area.is_empty:
        return np.zeros(shape_of(window), dtype=bool)
    _allow_unplaced()
    transform = Affine.translation(window[1].start, window[0].start)
    return geometry_mask([area], shape_of(window), transform, all_touched, invert=True)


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
