"""From orthophotos and label polygons to a data set of tiles."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from pandas import DataFrame
from tqdm import tqdm

from pvlight.checkpoints.card import MAX_TILE_SIZE, MIN_TILE_SIZE
from pvlight.data.layout import MANIFEST, SPLITS, assign_splits
from pvlight.data.masks import IGNORE_INDEX
from pvlight.errors import InputError, UnreadableError, check_range, library_call, warn
from pvlight.files import PathLike, name_of
from pvlight.folders import check_out, result_folder
from pvlight.geo.georeference import parse_crs
from pvlight.geo.ground import mean_gsd
from pvlight.geo.mosaic import assemble, list_sheets
from pvlight.geo.pixels import Colours, check_colours, read_mosaic
from pvlight.geo.raster import burn, write_raster
from pvlight.geo.sheets import Faults
from pvlight.geo.vectors import Vectors, clipped, read_labels, united
from pvlight.geo.windows import box_of
from pvlight.inventory.array_files import OWN_FIELDS
from pvlight.mapping.blocks import MAX_BLOCKS, Extent, Images, image_paths, plan_blocks, plan_extent
from pvlight.pages import Table

# Blocks are made smaller until this many hold PV: three for train, and one each for val and test.
_FEWEST_BLOCKS = 5
_COLUMNS = ["image", "mask", "row", "column", "pixels", "pv"]
# A tile holds a few houses, so that its edges cut few arrays.
_TILE_M = 50


@dataclass(frozen=True, repr=False)
class TileSet:
    """The data set that `tile` wrote. It serves as a path, and printing it gives the size of each split."""

    folder: Path
    description: str

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return self.description


@library_call()
def tile(
    image: Images,
    out: PathLike,
    labels: Vectors | None = None,
    *,
    aoi: Vectors | None = None,
    tile_size: int | None = None,
    group_size_m: float = 100.0,
    seed: int = 0,
    gsd: float | None = None,
    origin: Sequence[float] | None = None,
    source_crs: str | None = None,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
) -> TileSet:
    """Cut orthophotos and label polygons into tiles and masks, split into train, val and test.

    Args:
        image: A raster file, a folder of sheets, or a list of either.
        out: The folder for `images/`, `masks/` and `manifest.jsonl`.
        labels: The polygons of the PV arrays: a vector file, a GeoDataFrame, or a shapely geometry in the
            image's coordinate system.
        aoi: The area in which every array is labelled, given like `labels`. By default it is the whole image.
        tile_size: The side of a tile in pixels. By default a tile is about 50 m wide.
        group_size_m: The rough side of the blocks of tiles that each go into one split.
        seed: The seed of the split.
        gsd: As for `vectorize`.
        origin: As for `vectorize`.
        source_crs: As for `vectorize`.
        bands: As for `vectorize`.
        value_range: As for `vectorize`.

    Returns:
        The data set, which `train`, `calibrate` and `evaluate` take as their `data`.

    Examples:
        >>> import pvlight
        >>> labels = pvlight.read_map("map").arrays
        >>> pvlight.tile("ortho.tif", "tiles", labels, aoi=labels.union_all().envelope, tile_size=64)
        Tiles of 64 px at 0.2 m per pixel, split by blocks of 26 m...
    """
    if labels is None:
        raise InputError("Give the arrays' polygons with --labels FILE.")
    check_range("--tile-size", tile_size, MIN_TILE_SIZE, MAX_TILE_SIZE)
    check_range("group_size_m", group_size_m, 1, 100_000)
    out, colours = Path(out), Colours(bands, value_range)
    check_out(out)
    if taken := [out / name for name in (MANIFEST, "images", "masks") if (out / name).exists()]:
        raise InputError(f"{taken[0]} exists. Choose another folder, or delete the earlier data set.")
    mosaic = assemble(list_sheets(image_paths(image), []), gsd, origin, source_crs)
    if mosaic.unreadable:
        raise UnreadableError(next(iter(mosaic.unreadable.values())))
    check_colours(mosaic.sheets, colours)
    # Pixels that are not square on the ground, as in degrees, are made so.
    gsd = mean_gsd(mosaic.georeference.pixel_size)
    extent = plan_extent(mosaic, gsd, aoi)
    polygons = read_labels(labels, extent.grid, OWN_FIELDS)
    _check_labels(polygons, extent)
    size = tile_size or 32 * int(np.clip(round(_TILE_M / gsd / 32), 4, 20))

    with result_folder(out, "data set") as stage:
        tiles = DataFrame(_cut_tiles(extent, colours, polygons, size, stage), columns=_COLUMNS)
        side = _block_side(tiles, round(group_size_m / (size * gsd)))
        tiles["spatial_group"] = _group_names(tiles, side, size, extent)
        has_pv = tiles.groupby("spatial_group")["pv"].any()
        if has_pv.sum() < 2:
            raise InputError(
                f"Only {has_pv.sum()} tile(s) of {size} px hold labelled PV, and train and val each need "
                "some. Label a larger area, or give a smaller --tile-size."
            )
        tiles["split"] = tiles["spatial_group"].map(assign_splits(has_pv.to_dict(), seed))
        rows = tiles[["image", "mask", "split", "spatial_group"]].assign(gsd_m=gsd, ignore_value=IGNORE_INDEX)
        (stage / MANIFEST).write_text("".join(f"{json.dumps(row)}\n" for row in rows.to_dict("records")))
    heading = f"Tiles of {size} px at {gsd:.3g} m per pixel, split by blocks of {side * size * gsd:.0f} m."
    return TileSet(out, f"{heading}\n{_table(tiles, gsd)}")


def _check_labels(labels: NDArray[np.object_], extent: Extent) -> None:
    if not extent.aoi:
        warn(
            "Without --aoi, the whole image is taken as labelled: any array without a polygon is taught as "
            "background. If only a part is labelled, give its outline as --aoi FILE."
        )
    parts = clipped(labels, extent.footprint)
    inside = ~shapely.is_empty(parts)
    if not inside.any():
        raise InputError("No label polygon lies in the labelled area. Check --labels and --aoi.")
    if not inside.all():
        warn(
            f"{(~inside).sum():,} of {len(labels):,} label polygons lie outside the labelled area, "
            "and are not used."
        )
    if united(parts).area > 0.5 * extent.footprint.area:
        warn(
            "The labels cover over half of the labelled area. Check that --labels and --aoi are not swapped."
        )


def _cut_tiles(
    extent: Extent, colours: Colours, labels: NDArray[np.object_], size: int, folder: Path
) -> Iterator[tuple]:
    """Write each tile that has labelled pixels into ``folder``, and yield its ``_COLUMNS``."""
    rows, columns = (
        slice(span.start // size * size, min(math.ceil(span.stop / size) * size, length))
        for span, length in zip(extent.window, extent.grid.shape, strict=True)
    )
    if extent.footprint.area > MAX_BLOCKS * size**2:
        raise InputError(f"That makes over {MAX_BLOCKS:,} tiles, the limit. Give the labelled area as --aoi.")
    mosaic, tree = extent.mosaic, shapely.STRtree(labels)
    for kind in ("images", "masks"):
        (folder / kind).mkdir()
    blocks = plan_blocks(replace(extent, window=(rows, columns)), size, tile_size=None)
    for block in tqdm(blocks, "Cutting", unit="tile"):
        faults: Faults = {}
        window, frame = block.core, box_of(block.core)
        rgb, valid = read_mosaic(
            block.sheets, mosaic.georeference.shape, extent.grid.shape, window, colours, faults
        )
        if faults:
            raise UnreadableError(next(iter(faults.values())))
        if block.area:
            valid &= burn(block.area, window)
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


def _block_side(tiles: DataFrame, wanted: int) -> int:
    """Return a block's side in tiles: ``wanted``, or fewer if too few blocks would hold PV."""
    with_pv = tiles.loc[tiles["pv"] > 0, ["row", "column"]].to_numpy(int)
    sides = range(min(wanted, with_pv.max(initial=0)), 1, -1)
    return next((side for side in sides if len(np.unique(with_pv // side, axis=0)) >= _FEWEST_BLOCKS), 1)


def _group_names(tiles: DataFrame, side: int, size: int, extent: Extent) -> list[str]:
    """Name each tile's block by the place of its middle, so that other imagery gets other names."""
    middles = shapely.points((tiles[["column", "row"]].to_numpy(int) // side + 0.5) * side * size)
    places = shapely.get_coordinates(extent.grid.project(middles, parse_crs("EPSG:4326", "CRS")))
    prefix = "" if extent.grid.placed else f"{Path(name_of(extent.mosaic.first.path)).stem} "
    return [f"{prefix}{latitude:.6f},{longitude:.6f}" for longitude, latitude in places]


def _table(tiles: DataFrame, gsd: float) -> Table:
    rows = []
    for split in SPLITS:
        own = tiles[tiles["split"] == split]
        groups, pixels = own["spatial_group"].nunique(), own["pixels"].sum()
        hectares, share = pixels * gsd**2 / 1e4, own["pv"].sum() / max(pixels, 1)
        rows.append([split, f"{len(own):,}", f"{groups:,}", f"{hectares:,.2f}", f"{share:.2%}"])
    return Table(["split", "tiles", "groups", "labelled (ha)", "PV share"], rows)
