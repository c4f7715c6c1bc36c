"""Labelled tiles, each read once and checked before any long work starts."""

import logging
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from pvlight.checkpoints.card import MIN_TILE_SIZE
from pvlight.data.listing import Entry, list_split
from pvlight.data.masks import MaskReading, choose_reading
from pvlight.errors import InputError, warn
from pvlight.geo.colours import read_rgb
from pvlight.geo.ground import PixelSize, check_gsd, mean_gsd, pixel_size_of, same_gsd, shape_at
from pvlight.geo.parts import Shape
from pvlight.geo.raster import Raster, check_size, describe, read_values

log = logging.getLogger(__name__)

# Larger tiles are cut up unless --tile-size says otherwise: a batch of them would not fit most GPUs.
_LARGEST_TYPICAL_TILE_SIZE = 640


@dataclass(frozen=True)
class Tile:
    image: Path
    mask: Path
    shape: Shape
    pixel_size: PixelSize | None
    group: str
    synthetic: bool
    reading: MaskReading
    pixels: int
    positive_pixels: int

    def shape_at(self, gsd: float | None) -> Shape:
        shape = shape_at(gsd, self.shape, self.pixel_size)
        check_size(shape, f"At {gsd} m per pixel, {self.image}")
        return shape

    def target(self) -> NDArray[np.uint8]:
        """The mask as 0, 1 and ``IGNORE_INDEX``."""
        return self.reading.decode(read_values(self.mask).data)


def load_splits(
    root: Path, splits: Sequence[str], gsd: float | None, group_pattern: str | None
) -> dict[str, list[Tile]]:
    """Check every file of ``splits``, and say what they hold.

    Args:
        gsd: metres per pixel of the tiles that do not state it. The others must agree.
        group_pattern: a regular expression. Its first group, or else its match, in a file's name is the
            tile's group, unless the manifest names one.
    """
    check_gsd(gsd)
    pattern = _compiled(group_pattern)
    listed = {split: list_split(root, split) for split in splits}
    every = [entry for entries in listed.values() for entry in entries]
    with tqdm(every, desc="Checking tiles", unit="tile", leave=False, delay=2) as progress:
        scans = {entry: _scan(entry) for entry in progress}
    reading = choose_reading({entry.mask: values.keys() for entry, (_, values) in scans.items()})
    log.info("Masks: %s.", reading.description)

    def tile(entry: Entry) -> Tile:
        raster, values = scans[entry]
        pv = values.get(reading.pv, 0)
        return Tile(
            image=entry.image,
            mask=entry.mask,
            shape=raster.shape,
            pixel_size=_pixel_size(entry, raster, gsd),
            group=_group(entry, pattern, root),
            synthetic=raster.synthetic,
            reading=reading,
            pixels=values.get(0, 0) + pv,
            positive_pixels=pv,
        )

    tiles = {split: [tile(entry) for entry in entries] for split, entries in listed.items()}
    for split, members in tiles.items():
        _report(split, members)
        if pattern and (alone := [one for one in listed[split] if not _named_group(one, pattern)]):
            warn(
                f"The group pattern {pattern.pattern!r} does not match {len(alone)} {split} tiles, such as "
                f"{alone[0].image.name}. Each counts as a group of its own; data.group_pattern sets another."
            )
    return tiles


def listed_groups(root: Path, split: str, group_pattern: str | None) -> set[str]:
    """A split's groups, by the names of its files alone. None if the split is absent or in disorder."""
    pattern = _compiled(group_pattern)
    try:
        return {_group(entry, pattern, root) for entry in list_split(root, split)}
    except InputError:
        return set()


def check_both_classes(split: str, tiles: Sequence[Tile]) -> None:
    pv = sum(tile.positive_pixels for tile in tiles)
    if pv in (0, sum(tile.pixels for tile in tiles)):
        raise InputError(
            f"The {split} masks hold no {'background' if pv else 'PV'} pixel. "
            "Add tiles so that the split has both PV and background."
        )


def typical_tile_size(tiles: Sequence[Tile], gsd: float | None) -> int:
    """The median tile's longer side at ``gsd``, within what a network's input should be."""
    side = statistics.median_high(max(tile.shape_at(gsd)) for tile in tiles)
    return max(MIN_TILE_SIZE, min(side, _LARGEST_TYPICAL_TILE_SIZE))


def typical_gsd(tiles: Sequence[Tile]) -> float | None:
    """The median resolution of the tiles that state one."""
    stated = sorted(mean_gsd(tile.pixel_size) for tile in tiles if tile.pixel_size)
    return stated[len(stated) // 2] if stated else None


def _scan(entry: Entry) -> tuple[Raster, dict[float, int]]:
    """The image's header, and the count of each mask value where the image is valid."""
    raster, labels = describe(entry.image), read_values(entry.mask).data
    if labels.shape != raster.shape:
        raise InputError(
            f"The mask {entry.mask} has {labels.shape[1]} × {labels.shape[0]} pixels and its image "
            f"{raster.shape[1]} × {raster.shape[0]}. Export both at the same size."
        )
    _, valid = read_rgb(entry.image)
    values, counts = np.unique(labels[valid], return_counts=True)
    # More than 256 values are no class codes, and these are enough to say so.
    return raster, dict(zip(values[:256].tolist(), counts.tolist(), strict=False))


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
            f"The GSD is set to {gsd:g} m, but {entry.image} is stated to have {mean_gsd(stated):.3g} m. "
            "Correct one, or leave out --gsd (data.gsd=null)."
        )
    return stated


def _compiled(group_pattern: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(group_pattern) if group_pattern else None
    except re.error as error:
        raise InputError(
            f"data.group_pattern {group_pattern!r} is no regular expression: {error}."
        ) from error


def _named_group(entry: Entry, pattern: re.Pattern[str] | None) -> str | None:
    match = pattern and (pattern.search(entry.image.stem) or pattern.search(entry.image.name))
    return entry.group or (match[min(1, match.re.groups)] if match else None)


def _group(entry: Entry, pattern: re.Pattern[str] | None, root: Path) -> str:
    """A tile that is in no group is its own, under its path in the data set."""
    folder = root.parent if root.is_file() else root
    alone = entry.image.relative_to(folder) if entry.image.is_relative_to(folder) else entry.image
    return _named_group(entry, pattern) or alone.as_posix()


def _report(split: str, tiles: Sequence[Tile]) -> None:
    pixels = sum(tile.pixels for tile in tiles)
    if not pixels:
        raise InputError(f"Every pixel of the {split} split is ignored or void. Add labelled tiles.")
    share = sum(tile.positive_pixels for tile in tiles) / pixels
    groups = len({tile.group for tile in tiles})
    log.info("%s: %d tiles in %d groups, %.2f%% PV pixels.", split, len(tiles), groups, 100 * share)
