"""Opening, describing and writing rasters, and the one rule for which of their pixels are valid.

A pixel is valid if it is neither nodata nor transparent. GDAL's own mask is not enough for that. It heeds
only the first of mask band, nodata value and alpha that a file has, and alpha only as the second of two or
the fourth of four integer bands.
"""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import rasterio
import shapely
from numpy.typing import NDArray
from rasterio import Affine, windows
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.features import geometry_mask, shapes
from rasterio.io import DatasetReader, MemoryFile
from shapely import Geometry, MultiPolygon
from shapely.geometry import shape as polygon_of

from pvlight.errors import InputError, UnreadableError
from pvlight.geo.locations import TIMEOUT_S, Location, ServiceLayer, gdal_name, is_remote, redacted, sidecar
from pvlight.geo.windows import Shape, Window, shape_of, window_at

MAX_PIXELS = 250_000_000
"""The most pixels that are read at once, as a labelled tile or as a block of a mosaic."""
GDAL_CACHE_BYTES = 64 * 2**20
"""The size of GDAL's block cache, which by default would take 5% of the machine's memory."""

_SYNTHETIC_TAG = "PVLIGHT_SYNTHETIC"
_WORLD_FILE = re.compile(rb"(\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?(\s+|$)){6}")
# GDAL's WMS driver names its own blocks, and advises taking a failed tile as empty.
_WMS_DETAILS = re.compile(r"^.*GDALWMS: (Unable to download.*?(?=HTTP status))?|\sAdd the HTTP.*", re.DOTALL)
_SAMPLE_PX = 256
_POOLED_SOURCES = 100  # This is the default of GDAL_MAX_DATASET_POOL_SIZE.
_HUGE = 3.4e38  # This is just under the largest float32.
# Transparent, and opaque in each data type.
_ALPHA_VALUES = (0, 1, 255, 32767, 65535)
_RASTERIO_LOGGERS = [f"rasterio.{name}" for name in ("_env", "_err", "_base", "_io")]
_filters_lock = threading.Lock()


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


def describe(path: Location) -> Raster:
    """Read a raster's header, together with its world file and ``.prj`` if it has them."""
    forget_cached(path)
    with rasterio.Env(GDAL_HTTP_MAX_RETRY=3, GDAL_HTTP_RETRY_DELAY=0.5), open_raster(path) as dataset:
        height, width = dataset.shape
        # Each block of a huge truncated file would fail in turn. Its last pixel shows the fault at once.
        if height * width > MAX_PIXELS and dataset.driver != "VRT":
            dataset.read(1, window=((height - 1, height), (width - 1, width)))
        transform = dataset.transform
        crs = dataset.crs.to_wkt() if dataset.crs else None
        is_placed = not _is_placeholder(transform, height)
        if isinstance(path, Path):
            _check_world_file(path, is_placed, dataset.files)
            # GIS programs write a .prj beside an image, and GDAL does not read it.
            if not crs and (projection := sidecar(path, [".prj"])):
                crs = projection.read_text("utf-8-sig", "replace").strip()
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


@contextmanager
def open_raster(path: Location) -> Iterator[DatasetReader]:
    """Open a raster, and raise an ``UnreadableError`` if GDAL fails then or while the caller reads."""
    if isinstance(path, Path) and not path.is_file():
        raise UnreadableError(f"There is no image file {path}. Check the path.")
    # By default GDAL pads a truncated JPEG with grey, and its fast PNG decoder misses a truncation too.
    strict = rasterio.Env(
        GDAL_ERROR_ON_LIBJPEG_WARNING=True,
        GDAL_PNG_WHOLE_IMAGE_OPTIM=False,
        GDAL_CACHEMAX=GDAL_CACHE_BYTES,
        GDAL_READDIR_LIMIT_ON_OPEN=50,  # In a larger folder, asking for each sidecar beats a listing.
        GDAL_HTTP_CONNECTTIMEOUT=TIMEOUT_S,
        GDAL_HTTP_LOW_SPEED_TIME=TIMEOUT_S,
        GDAL_HTTP_LOW_SPEED_LIMIT=1,
    )
    _allow_unplaced()
    try:
        with strict, _redacted_log(path), rasterio.open(gdal_name(path)) as dataset:
            if not dataset.count:
                raise InputError(f"{path} has no bands of its own. Export the raster you need as a GeoTIFF.")
            if "complex" in dataset.dtypes[0]:
                raise InputError(
                    f"{path} holds complex numbers, as radar does. Give a colour image or a mask."
                )
            yield dataset
    except (RasterioError, CPLE_BaseError) as error:
        if str(path).lower().endswith(".vrt"):
            _forget_failed_sources()
        reason = _WMS_DETAILS.sub("", redacted(str(error.__cause__ or error), path))
        subject = f"The layer {path}" if isinstance(path, ServiceLayer) else path
        problem = f"{subject} cannot be read as an image ({' '.join(reason.split())})."
        if is_remote(path):  # A traceback would show GDAL's own error, with the URL's secrets.
            cure = "Check its address and its server, and run the same command again."
            raise UnreadableError(f"{problem} {cure}") from None
        cure = "If it is truncated or damaged, copy it again. Otherwise give it as GeoTIFF, PNG or JPEG."
        raise UnreadableError(f"{problem} {cure}") from error


def forget_cached(path: Location) -> None:
    """Make GDAL ask the server anew. It otherwise keeps a file's bytes, and its failures, for good."""
    if is_remote(path) and not isinstance(path, ServiceLayer):
        # rasterio has no call for this. GDAL drops what it kept on closing a file that is not to be cached.
        with rasterio.Env(CPL_VSIL_CURL_NON_CACHED="/vsi"), suppress(InputError), open_raster(path):
            pass


def read_window(dataset: DatasetReader, bands: list[int], window: Window) -> NDArray:
    """Return the values (bands, H, W) of a ``window``."""
    region = windows.Window.from_slices(*window)
    values = dataset.read(bands, window=region)
    if dataset.driver == "VRT":
        # For a source that GDAL failed to open earlier, a read gives zeros and no error. A checksum fails.
        dataset.checksum(bands[0], window=region)
    return values


def check_size(shape: Shape, what: str) -> None:
    """Refuse a ``shape`` that is too large to read at once. ``what`` names it in the message."""
    if shape[0] * shape[1] > MAX_PIXELS:
        raise InputError(
            f"{what} has {shape[1]:,} × {shape[0]:,} pixels, over the limit of {MAX_PIXELS:,}. "
            "Cut it into tiles, for example with gdal_retile."
        )


def check_bands(dataset: DatasetReader, path: Location, bands: list[int]) -> None:
    """Refuse band numbers that the raster lacks."""
    if not all(1 <= band <= dataset.count for band in bands):
        raise InputError(f"--bands names {bands}, but the bands of {path} are numbered 1 to {dataset.count}.")


def palette(dataset: DatasetReader) -> NDArray[np.uint8] | None:
    """Return the RGBA colour of each palette index, or None if the raster has no palette."""
    if dataset.colorinterp[0] != ColorInterp.palette:
        return None
    entries = np.array(list(dataset.colormap(1).values()), dtype=np.uint8)
    return np.pad(entries, [(0, max(0, 256 - len(entries))), (0, 0)])


def sample(dataset: DatasetReader, bands: list[int], window: windows.Window) -> NDArray:
    """Return the values (bands, H, W) of an even grid of pixels in ``window``."""
    size = min(window.height, _SAMPLE_PX), min(window.width, _SAMPLE_PX)
    return dataset.read(bands, window=window, out_shape=(len(bands), *size))


def nodata_pixels(dataset: DatasetReader, bands: list[int], values: NDArray) -> NDArray[np.bool_]:
    """Return where the ``values`` (bands, H, W) of all ``bands`` are nodata, or those of any are NaN."""
    declared = [dataset.nodatavals[band - 1] for band in bands]
    nodata = np.zeros(values.shape[1:], dtype=bool)
    if values.dtype.kind == "f":
        nodata |= np.isnan(values).any(axis=0)
    if None not in declared:
        nodata |= np.all([_equals(band, one) for band, one in zip(values, declared, strict=True)], axis=0)
    return nodata


def transparent_pixels(
    dataset: DatasetReader, path: Location, bands: list[int], window: Window, sheet: Window
) -> NDArray[np.bool_]:
    """Return which pixels of ``window`` a mask band or an alpha band hides.

    Args:
        bands: The bands that are read as data, whatever they are tagged as.
        sheet: The window around ``window`` in which alpha is told from infrared.
    """
    region = windows.Window.from_slices(*window)
    flags = set(dataset.mask_flag_enums[bands[0] - 1])
    hidden = np.zeros((region.height, region.width), dtype=bool)
    # A nodata colour, which GDAL keeps in the tag NODATA_VALUES, has the flags per_dataset and nodata.
    if not flags & {MaskFlags.all_valid, MaskFlags.alpha} and flags != {MaskFlags.nodata}:
        hidden |= dataset.read_masks(bands[0], window=region) == 0
    for band, tag in enumerate(dataset.colorinterp, start=1):
        if tag == ColorInterp.alpha and band not in bands and not _is_infrared(path, band, sheet):
            hidden |= ~(dataset.read(band, window=region) > 0)
    return hidden


def has_further_bands(path: Location) -> bool:
    """Return whether a raster holds more than three bands and their transparency, such as infrared."""
    with open_raster(path) as dataset:
        if dataset.count == 4 and dataset.colorinterp[3] == ColorInterp.alpha:
            return _is_infrared(path, 4, window_at(0, 0, dataset.shape))
        return dataset.count > 3


def write_raster(path: Path, pixels: NDArray[np.uint8], synthetic: bool, **georeference: Any) -> None:
    """Write (bands, H, W) as PNG or GeoTIFF. A ``synthetic`` raster gets a tag that ``describe`` reads."""
    options: dict[str, Any]
    if path.suffix == ".png":
        options = {"driver": "PNG", "write_metadata_as_text": "YES"}
    else:
        options = {"driver": "GTiff", "compress": "deflate", "predictor": 2}
    tags = {_SYNTHETIC_TAG: "yes"} if synthetic else {}
    path.write_bytes(encoded(pixels, tags, **options, **georeference))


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


def touched_squares(mask: NDArray[np.bool_], window: Window, side: int) -> Geometry:
    """Return the union of those squares of a grid that hold any pixel of ``mask``, which fills ``window``.

    The squares are ``side`` pixels wide and start at the pixel (0, 0), so the windows do not show in them.
    """
    top, left = (span.start // side * side for span in window)
    for axis, span in enumerate(window):
        starts = np.arange(span.start // side * side, span.stop, side) - span.start
        mask = np.logical_or.reduceat(mask, starts.clip(min=0), axis)
    squares = MultiPolygon(list(staircases(np.ascontiguousarray(mask))))
    return shapely.transform(squares, lambda xy: xy * side + (left, top))


def _forget_failed_sources() -> None:
    """Make GDAL try a VRT's failed sources anew. Only other sources can push them out of its pool."""
    for _ in range(_POOLED_SOURCES):
        source = f"<SimpleSource><SourceFilename>/vsimem/{uuid4()}</SourceFilename></SimpleSource>"
        band = f'<VRTRasterBand dataType="Byte">{source}</VRTRasterBand>'
        vrt = f'<VRTDataset rasterXSize="1" rasterYSize="1">{band}</VRTDataset>'
        with suppress(RasterioError, CPLE_BaseError), rasterio.open(vrt) as dataset:
            dataset.read()


@contextmanager
def _redacted_log(path: Location) -> Iterator[None]:
    """Keep the secrets of a URL out of GDAL's messages, which rasterio logs."""

    def redact(record: logging.LogRecord) -> bool:
        record.msg, record.args = redacted(record.getMessage(), path), ()
        return True

    loggers = [logging.getLogger(name) for name in _RASTERIO_LOGGERS if is_remote(path)]
    # Other threads log meanwhile, so each list is replaced and never changed.
    with _filters_lock:
        for logger in loggers:
            logger.filters = [*logger.filters, redact]
    try:
        yield
    finally:
        with _filters_lock:
            for logger in loggers:
                logger.filters = [one for one in logger.filters if one is not redact]


def _is_placeholder(transform: Affine, height: int) -> bool:
    """Return whether ``transform`` only counts pixels from a corner, as some tools write it for no place."""
    a, b, x, d, e, y = transform[:6]
    return (a, b, d, abs(e)) == (1, 0, 0, 1) and abs(x) <= 1 and min(abs(y), abs(y + e * height)) <= 1


def _check_world_file(image: Path, is_placed: bool, files_read: list[str]) -> None:
    """Refuse a malformed world file. GDAL skips one in silence, and reads 680 000.05 in one as 680."""
    kind = image.suffix[1:] or "tif"
    path = sidecar(image, [f".{kind[0]}{kind[-1]}w", f".{kind}w", ".wld"])
    if path is None:
        return
    is_read = path.name.lower() in [Path(one).name.lower() for one in files_read]
    if is_placed and not is_read:  # A position inside the image wins.
        return
    if not (is_read and _WORLD_FILE.fullmatch(path.read_bytes())):
        raise InputError(
            f"The world file {path} cannot be used. It must hold six plain numbers in ASCII, one per line: "
            "pixel width, 0, 0, minus the pixel height, and x and y of the first pixel's centre. If it does, "
            f"the format of {image.name} takes none, or a placeholder in it hides it: save it as a plain PNG."
        )


def _equals(band: NDArray, nodata: float) -> NDArray[np.bool_]:
    # Files often state the lowest or the highest float with too few digits to be equal to it.
    return band * np.sign(nodata) > _HUGE if abs(nodata) > _HUGE else band == nodata


def _is_infrared(path: Location, band: int, sheet: Window) -> bool:
    """Return whether a band that is tagged as alpha holds infrared, as in some survey offices' files.

    Real alpha is fully transparent or at its highest value nearly everywhere. That value can be 4095 in
    12-bit imagery, or 128 in a half-transparent overlay.
    """
    if isinstance(path, ServiceLayer):
        return False
    changed_at = path.stat().st_ctime_ns if isinstance(path, Path) else 0
    return _crisp_share(path, band, windows.Window.from_slices(*sheet), changed_at) <= 0.9


@lru_cache(maxsize=4096)
def _crisp_share(path: Location, band: int, sheet: windows.Window, changed_at: int) -> float:
    """Return the share of pixels that are fully transparent or opaque. ``changed_at`` renews the cache."""
    with open_raster(path) as dataset:
        values = np.nan_to_num(sample(dataset, [band], sheet))
    return float(np.isin(values, [*_ALPHA_VALUES, values.max()]).mean())


def _allow_unplaced() -> None:
    # The filter is permanent, because `catch_warnings` is not thread-safe.
    warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
