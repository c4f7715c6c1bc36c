"""Cutting a mosaic and its label polygons into tiles and masks."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from pandas import DataFrame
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
TILE_COLUMNS = ["image", "mask", "row", "column", "pixels", "pv"]


def cut_tiles(
    extent: Extent, colours: Colours, labels: NDArray[np.object_], size: int, folder: Path
) -> Iterator[tuple]:
    """Write each tile that has labelled pixels into ``folder``, and yield its ``TILE_COLUMNS``."""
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
        yield (f"images/{name}", f"masks/{name}", *index, int(valid.sum()), int((mask == 1).sum()))


def block_side(tiles: DataFrame, wanted: int) -> int:
    """Return a block's side in tiles: ``wanted``, or fewer if too few blocks would hold PV."""
    with_pv = tiles.loc[tiles["pv"] > 0, ["row", "column"]].to_numpy(int)
    sides = range(min(wanted, with_pv.max(initial=0)), 1, -1)
    return next((side for side in sides if len(np.unique(with_pv // side, axis=0)) >= _FEWEST_BLOCKS), 1)
