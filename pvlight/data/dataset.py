"""A data set's labelled tiles. Each is read once and checked, before any long work starts.

``load_splits`` turns a ``DataSet``, which says where the files are, into ``Tile`` objects. A tile holds no
pixels: it knows its size, its group and how its mask is read, and reads any window at any resolution.
"""

import logging
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from pvlight.checkpoints.card import MIN_TILE_SIZE
from pvlight.data.layout import (
    SPLITS,
    Entry,
    assign_splits,
    check_not_turned,
    further_bands,
    list_split,
    split_named,
)
from pvlight.data.masks import (
    IGNORE_INDEX,
    TRANSPARENT,
    MaskReading,
    check_pv_share,
    check_reading,
    choose_reading,
    distinct,
    read_mask,
    stated_reading,
    warn_if_drawn_in_alpha,
)
from pvlight.errors import InputError, public_text, warn, warn_each
from pvlight.geo.ground import PixelSize, check_gsd, mean_gsd, pixel_size_of, same_gsd, shape_at
from pvlight.geo.pixels import read_rgb
from pvlight.geo.raster import Raster, check_size, describe
from pvlight.geo.windows import Shape, Window, window_at

log = logging.getLogger(__name__)

# Larger tiles are cut up unless --tile-size says otherwise: a batch of them would not fit most GPUs.
_LARGEST_TYPICAL_TILE_SIZE = 640
# Only this many masks are sampled from an unused split, so a large train split costs an audit only seconds.
_SAMPLED_MASKS = 1000
# What these values mean is known only once all masks are read.
_UNDECIDED = (255, TRANSPARENT)
# `tile` names each group by its latitude and longitude.
_POSITION = re.compile(r"\d\.\d+, ?-?\d+\.\d")

Labelled = tuple[NDArray[np.uint8], NDArray[np.uint8]]
"""RGB (3, H, W) and a mask (H, W) of 0, 1 and ``IGNORE_INDEX``. Nodata pixels have ``IGNORE_INDEX``."""


@dataclass(frozen=True)
class DataSet:
    """The location of labelled tiles, and the settings that their files do not state.

    Attributes:
        gsd: The resolution in metres per pixel of tiles that do not state one. The others must agree with it.
        group_pattern: A regular expression that finds a tile's group in its file name: the first capture
            group, or else the whole match. A group in the manifest takes precedence.
    """

    root: Path
    gsd: float | None = None
    group_pattern: str | None = None
    mask_suffix: str | None = None
    positive_values: Sequence[float | str] | float | None = None
    mask_threshold: float | None = None

    def __post_init__(self) -> None:
        check_gsd(self.gsd)
        try:
            re.compile(self.group_pattern or "")
        except re.error as error:
            raise InputError(
                f"data.group_pattern {self.group_pattern!r} is not a regular expression: {error}."
            ) from error

    @cached_property
    def reading(self) -> MaskReading | None:
        """The stated reading of the masks, or None to decide it from their values."""
        return stated_reading(self.positive_values, self.mask_threshold)

    def entries(self, split: str | None) -> list[Entry]:
        """List a split's files. None lists those of a data set without splits."""
        return list_split(self.root, split, self.mask_suffix or "")

    def entries_if_any(self, split: str) -> list[Entry]:
        """List a split that the job does not need. The list is empty if the split is missing or invalid."""
        try:
            return self.entries(split)
        except InputError:
            return []

    def named_group(self, entry: Entry) -> str | None:
        """Return the group that the manifest or the pattern gives the tile, or None."""
        if entry.group or not self.group_pattern:
            return entry.group
        pattern = re.compile(self.group_pattern)
        match = pattern.search(entry.image.stem) or pattern.search(entry.image.name)
        if not match:
            return None
        return match[1] if pattern.groups else match[0]

    def group(self, entry: Entry) -> str:
        """Return the tile's group. A tile without one forms its own, named by its path in the data set."""
        folder = self.root.parent if self.root.is_file() else self.root
        path = entry.image.relative_to(folder) if entry.image.is_relative_to(folder) else entry.image
        return self.named_group(entry) or path.as_posix()


@dataclass(frozen=True)
class Tile:
    """An image and its mask, after they were checked.

    Attributes:
        pixels: The number of labelled pixels, which are neither ignored nor nodata.
        positive_pixels: How many of those are PV.
    """

    image: Path
    mask: Path
    shape: Shape
    pixel_size: PixelSize | None
    group: str
    synthetic: bool
    reading: MaskReading
    pixels: int
    positive_pixels: int

    @property
    def group_label(self) -> str:
        """What a report calls the tile's group, without a position or a folder."""
        if _POSITION.search(self.group):
            return f"the block of {self.image.name}"
        return public_text(self.group)

    def shape_at(self, gsd: float | None) -> Shape:
        """Return the tile's shape at ``gsd``, and refuse one that is too large to read."""
        shape = shape_at(gsd, self.shape, self.pixel_size)
        check_size(shape, f"At {gsd} m per pixel, {self.image}")
        return shape

    def read(self, gsd: float | None, window: Window | None = None) -> Labelled:
        """Read the tile, or a ``window`` of it, resampled to ``gsd``."""
        shape = self.shape_at(gsd)
        window = window or window_at(0, 0, shape)
        rgb, valid = read_rgb(self.image, shape, window)
        # A label is never blended: each pixel takes that of the mask's pixel under its centre.
        rows = _under_centres(window[0], shape[0], self.shape[0])
        columns = _under_centres(window[1], shape[1], self.shape[1])
        values = read_mask(self.mask, (slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)))
        target = self.reading.decode(values)[rows - rows[0]][:, columns - columns[0]]
        return rgb, np.where(valid, target, np.uint8(IGNORE_INDEX))


class _Scan(NamedTuple):
    """What one tile's mask holds where its image is valid.

    Attributes:
        values: The distinct mask values, or a selection if there are very many.
        counts: The number of pixels of background (0), of PV (1), and with each ``_UNDECIDED`` value.
    """

    raster: Raster
    values: set[float]
    counts: Counter[float]


def load_splits(data: DataSet, splits: Sequence[str], also_say: Sequence[str] = ()) -> dict[str, list[Tile]]:
    """Load and check every file of ``splits``, and log what they hold.

    If the data set has no splits, its groups are assigned to splits here.

    Args:
        also_say: Further splits to describe in the log. They may be missing.
    """
    names = [split_named(split) for split in splits]
    unsplit = data.entries(None)
    listed = {"": unsplit} if unsplit else {name: data.entries(name) for name in names}
    scans = _scan_all([entry for entries in listed.values() for entry in entries], data.reading)
    warn_each(further_bands(scans))
    values = set().union(*(scan.values for scan in scans.values()))
    reading = _settled_reading(data, scans, values, list(listed))
    tiles = {entry: _tile(data, entry, scan, reading) for entry, scan in scans.items()}
    pv_pixels = sum(tile.positive_pixels for tile in tiles.values())
    check_pv_share(pv_pixels, sum(tile.pixels for tile in tiles.values()), data.reading, "the masks")

    if unsplit:
        by_split = _split_by_group(list(tiles.values()), data.root, names)
    else:
        by_split = {name: [tiles[entry] for entry in entries] for name, entries in listed.items()}
        by_split |= {name: _unneeded_split(data, name, reading, values) for name in also_say}
    for name in [*names, *also_say]:
        if any(tile.pixels for tile in by_split[name]):
            log.info("%s: %s.", name, described(by_split[name]))
        elif name in names:
            raise InputError(f"Every pixel of the {name} split is ignored or nodata. Add labelled tiles.")
    for name, entries in listed.items():
        _warn_of_ungrouped(data, entries, f"{name} tiles" if name else "tiles")
    return {split: by_split[name] for split, name in zip(splits, names, strict=True)}


def check_both_classes(split: str, tiles: Sequence[Tile]) -> None:
    """Refuse a split that has only PV or only background."""
    pv = sum(tile.positive_pixels for tile in tiles)
    if pv in (0, sum(tile.pixels for tile in tiles)):
        raise InputError(
            f"The {split} masks hold no {'background' if pv else 'PV'} pixel. "
            "Add tiles so that the split has both PV and background."
        )


def typical_tile_size(tiles: Sequence[Tile], gsd: float | None) -> int:
    """Return the median of the tiles' longer sides at ``gsd``, limited to a practical input size."""
    side = statistics.median_high(max(tile.shape_at(gsd)) for tile in tiles)
    return max(MIN_TILE_SIZE, min(side, _LARGEST_TYPICAL_TILE_SIZE))


def typical_gsd(tiles: Sequence[Tile]) -> float | None:
    """Return the median resolution of the tiles that state one."""
    stated = [mean_gsd(tile.pixel_size) for tile in tiles if tile.pixel_size]
    return statistics.median_high(stated) if stated else None


def log_resolution(tiles: Sequence[Tile], gsd: float | None) -> None:
    """Log what is assumed about the tiles' resolution, and whether they are resampled to ``gsd``."""
    if gsd is None:
        log.info("No ground resolution is known for this model, so nothing is resampled. --gsd states one.")
        return
    unstated = sum(tile.pixel_size is None for tile in tiles)
    resampled = sum(tile.shape_at(gsd) != tile.shape for tile in tiles)
    if unstated:
        log.info(
            "%d tiles state no ground resolution and are taken to have the model's, %g m.", unstated, gsd
        )
    if resampled:
        log.info("%d tiles are resampled to the model's ground resolution, %g m.", resampled, gsd)


def described(tiles: Sequence[Tile]) -> str:
    """Describe the tiles in a few words, for the log."""
    share = sum(tile.positive_pixels for tile in tiles) / sum(tile.pixels for tile in tiles)
    return f"{len(tiles)} tiles in {len({tile.group for tile in tiles})} groups, {share:.2%} PV pixels"


def _under_centres(span: slice, new: int, old: int) -> NDArray[np.intp]:
    """Return the source pixel under each centre in ``span``, on an axis resampled from ``old`` to ``new``."""
    return (2 * np.arange(span.start, span.stop) + 1) * old // (2 * new)


def _scan_all(entries: Sequence[Entry], reading: MaskReading | None) -> dict[Entry, _Scan]:
    with tqdm(entries, desc="Checking tiles", unit="tile", leave=False, delay=2) as progress:
        return {entry: _scan(entry, reading) for entry in progress}


def _scan(entry: Entry, reading: MaskReading | None) -> _Scan:
    raster = describe(entry.image)
    labels = read_mask(entry.mask)
    check_not_turned(entry)
    if labels.shape != raster.shape:
        raise InputError(
            f"The mask {entry.mask} has {labels.shape[1]} × {labels.shape[0]} pixels and its image "
            f"{raster.shape[1]} × {raster.shape[0]}. Export both at the same size."
        )
    _, valid = read_rgb(entry.image)
    values, counts = np.unique(labels[valid & ~np.isnan(labels)], return_counts=True)
    keys = np.where(np.isin(values, _UNDECIDED), values, reading.decode(values)) if reading else values
    totals = Counter({key: int(counts[keys == key].sum()) for key in (0.0, 1.0, *_UNDECIDED)})
    return _Scan(raster, distinct(values), totals)


def _settled_reading(
    data: DataSet, scans: dict[Entry, _Scan], values: set[float], read: Sequence[str]
) -> MaskReading:
    """Return and log how the masks of the splits ``read``, which hold ``values``, are to be read."""
    reading = data.reading
    if reading:
        check_reading(reading, values)
    else:
        reading = _reading_of(data, scans, read)
        warn_if_drawn_in_alpha(values, "the masks")
    reading = reading.with_background(values)
    log.info("Masks: %s.", reading.describe(values))
    return reading


def _reading_of(data: DataSet, scans: dict[Entry, _Scan], read: Sequence[str]) -> MaskReading:
    values_in = {entry.mask: scan.values for entry, scan in scans.items()}
    return choose_reading(values_in, lambda: _ignores_255(data, scans, read))


def _ignores_255(data: DataSet, scans: dict[Entry, _Scan], read: Sequence[str]) -> bool:
    """Return whether 255 means "ignore": the manifest says so, or another split has a mask with 1 and 255."""
    if any(entry.ignores_255 for entry in scans):
        return True
    for split in (name for name in SPLITS if name not in read):
        entries = data.entries_if_any(split)
        for entry in entries[:: 1 + len(entries) // _SAMPLED_MASKS]:
            with suppress(InputError):
                values = read_mask(entry.mask)
                if (values == 1).any() and np.isin(values, (0, 1, 255)).all() and values.max() == 255:
                    return True
    return False


def _tile(data: DataSet, entry: Entry, scan: _Scan, reading: MaskReading) -> Tile:
    counts = Counter({0: scan.counts[0], 1: scan.counts[1]})
    for value, kind in zip(_UNDECIDED, reading.decode(np.array(_UNDECIDED)).tolist(), strict=True):
        counts[kind] += scan.counts[value]
    return Tile(
        image=entry.image,
        mask=entry.mask,
        shape=scan.raster.shape,
        pixel_size=_pixel_size(entry, scan.raster, data.gsd),
        group=data.group(entry),
        synthetic=scan.raster.synthetic,
        reading=reading,
        pixels=counts[0] + counts[1],
        positive_pixels=counts[1],
    )


def _pixel_size(entry: Entry, raster: Raster, gsd: float | None) -> PixelSize | None:
    if entry.gsd:
        stated = (entry.gsd, entry.gsd)
    elif raster.transform and raster.crs:
        stated = pixel_size_of(raster.transform, raster.crs, raster.shape)
        check_gsd(mean_gsd(stated), f"The resolution of {entry.image}")
    else:
        return (gsd, gsd) if gsd else None
    if gsd and not same_gsd(gsd, mean_gsd(stated)):
        raise InputError(
            f"The GSD is set to {gsd:g} m, but {entry.image} has a stated GSD of {mean_gsd(stated):.3g} m. "
            "Correct one, or leave out --gsd (data.gsd=null)."
        )
    return stated


def _split_by_group(tiles: Sequence[Tile], root: Path, needed: Sequence[str]) -> dict[str, list[Tile]]:
    with_pv = {tile.group for tile in tiles if tile.positive_pixels}
    split_of = assign_splits({tile.group: tile.group in with_pv for tile in tiles})
    splits = {name: [tile for tile in tiles if split_of[tile.group] == name] for name in SPLITS}
    if empty := [name for name in needed if not splits[name]]:
        raise InputError(
            f"{root} has no splits, and too few groups to fill {empty[0]}: {len(split_of)}, of which "
            f"{len(with_pv)} with PV. Add groups, or move tiles to {root / empty[0]}."
        )
    log.info(
        "%s has no splits, so its %d groups are assigned to train, val and test in the ratio 3:1:1. "
        "This seeded split is always the same for the same groups.",
        root,
        len(split_of),
    )
    if len(split_of) == len(tiles):
        warn(
            "Each tile counts as a group of its own. If some are neighbours, the val and test scores are too "
            "optimistic. Name their scenes with data.group_pattern."
        )
    return splits


def _unneeded_split(data: DataSet, name: str, reading: MaskReading, values: set[float]) -> list[Tile]:
    """Load a split that is only described. If it is missing or faulty, it has no tiles."""
    entries = data.entries_if_any(name)
    if not entries:
        return []
    try:
        scans = _scan_all(entries, data.reading)
        if not data.reading:
            reading = _reading_of(data, scans, [name]).with_background(values)
        return [_tile(data, entry, scan, reading) for entry, scan in scans.items()]
    except InputError as error:
        warn(f"The {name} split is not needed now, but it has a problem: {error}")
        return []


def _warn_of_ungrouped(data: DataSet, entries: Sequence[Entry], what: str) -> None:
    ungrouped = [one for one in entries if not data.named_group(one)]
    if data.group_pattern and ungrouped:
        warn(
            f"The group pattern {data.group_pattern!r} does not match {len(ungrouped)} {what}, such as "
            f"{ungrouped[0].image.name}. Each counts as a group of its own. To group them, change "
            "data.group_pattern."
        )
