"""Cutting a mosaic and its label polygons into tiles and masks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from tqdm import tqdm

from pvlight.data.masks import IGNORE_INDEX
from pvlight.errors import InputError, UnreadableError
from pvlight.geo.colours import Colours, read_mosaic
from pvlight.geo.mosaic import Faults
from pvlight.geo.raster import burn, write_raster
from pvlight.geo.windows import box_of
from pvlight.mapping.blocks import MAX_BLOCKS, plan_blocks
from pvlight.mapping.extent import Extent

# Blocks are made smaller until this many hold PV: three for train, and one each for val and test.
_FEWEST_BLOCKS = 5


@dataclass(frozen=True)
class WrittenTile:
    """A tile's file ``name`` and its counts of pixels. ``index`` is its row and column among the tiles."""

    name: str
    index: tuple[int, int]
    pixels: int
    positive_pixels: int


def cut_tiles(
    extent: Extent, colours: Colours, labels: NDArray[np.object_], size: int, folder: Path
) -> Iterator[WrittenTile]:
    """Write each tile that has labelled pixels to ``images`` and ``masks`` in ``folder``."""
    rows, columns = (
        slice(span.start // size * size, min(-(-span.stop // size) * size, length))
        for span, length in zip(extent.window, extent.grid.shape, strict=True)
    )
    if extent.footprint.area > MAX_BLOCKS * size**2:
        raise InputError(f"That makes over {MAX_BLOCKS:,} tiles, the limit. Give the labelled area as --aoi.")
    mosaic, tree = extent.mosaic, shapely.STRtree(labels)
    for kind in ("images", "masks"):
        (folder / kind).mkdir()
    for block in tqdm(
        plan_blocks(replace(extent, window=(rows, columns)), size, None), "Cutting", unit="tile"
    ):
        faults: Faults = {}
        window, frame = block.core, box_of(block.core)
        rgb, valid = read_mosaic(
            block.sheets, mosaic.georeference.shape, extent.grid.shape, window, colours, faults
        )
        if faults:
            raise UnreadableError(next(iter(faults.values())))
        if extent.aoi:
            valid &= burn(shapely.clip_by_rect(extent.aoi, *frame.buffer(1).bounds), window)
        if not valid.any():
            continue
        is_pv = burn(shapely.GeometryCollection(list(labels[tree.query(frame)])), window)
        mask = np.where(valid, is_pv, np.uint8(IGNORE_INDEX))
        index, grid = (window[0].start // size, window[1].start // size), extent.grid.cropped(window)
        name = "{:04}_{:04}.tif".format(*index)
        place = {"transform": grid.transform, "crs": grid.crs.to_wkt()} if grid.placed else {}
        write_raster(folder / "images" / name, rgb, mosaic.first.synthetic, **place)
        write_raster(folder / "masks" / name, mask[None], mosaic.first.synthetic, **place)
        yield WrittenTile(name, index, int(valid.sum()), int((mask == 1).sum()))


def block_side(cuts: Sequence[WrittenTile], wanted: int) -> int:
    """Return a block's side in tiles: ``wanted``, or fewer if too few blocks would hold PV."""
    with_pv = np.array([cut.index for cut in cuts if cut.positive_pixels]).reshape(-1, 2)
    sides = range(min(wanted, with_pv.max(initial=0)), 1, -1)
    return next((side for side in sides if len(np.unique(with_pv // side, axis=0)) >= _FEWEST_BLOCKS), 1)
