"""``pvlight tile``: a labelled data set from orthophotos and polygons."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from omegaconf import DictConfig

from pvlight.capacity.totals import MIN_GROUPS, MIN_GROUPS_WITH_PV
from pvlight.checkpoints.card import MAX_TILE_SIZE, MIN_TILE_SIZE
from pvlight.data.listing import MANIFEST, SPLITS
from pvlight.data.masks import IGNORE_INDEX
from pvlight.data.splitting import assign_splits
from pvlight.errors import InputError, UnreadableError, check_range, warn
from pvlight.files import atomic_outputs, check_writable
from pvlight.geo.colours import Colours, check_colours
from pvlight.geo.georeference import parse_crs
from pvlight.geo.ground import mean_gsd
from pvlight.geo.mosaic import assemble
from pvlight.geo.sheets import list_sheets
from pvlight.geo.vectors import read_labels
from pvlight.jobs.map_settings import ImagerySettings
from pvlight.jobs.settings import typed
from pvlight.mapping.cutting import Cut, block_side, cut_tiles
from pvlight.mapping.extent import Extent, plan_extent
from pvlight.reports.tables import Table, closing_lines

log = logging.getLogger(__name__)

# A few houses, so that few arrays are cut by a tile's edge.
_TILE_M = 50


@dataclass
class TileSettings(ImagerySettings):
    out: str
    labels: str | None
    tile_size: int | None
    group_size_m: float
    seed: int

    def __post_init__(self) -> None:
        if not self.labels:
            raise InputError("Give the arrays' polygons with --labels FILE.")
        check_range("--tile-size", self.tile_size, MIN_TILE_SIZE, MAX_TILE_SIZE)
        check_range("group_size_m", self.group_size_m, 1, 100_000)


def run(cfg: DictConfig) -> None:
    settings = typed(TileSettings, cfg)
    out, colours = Path(settings.out), Colours(settings.bands, settings.value_range)
    written = [out / name for name in (MANIFEST, "images", "masks")]
    check_writable(out)
    if taken := [path for path in written if path.exists()]:
        raise InputError(f"{taken[0]} exists. Choose another folder, or delete the earlier data set.")
    mosaic = assemble(list_sheets(settings.images, []), settings.gsd, settings.origin, settings.source_crs)
    if mosaic.unreadable:
        raise UnreadableError(next(iter(mosaic.unreadable.values())))
    check_colours(mosaic.sheets, colours)
    # Pixels that are not square on the ground, as in degrees, are made so.
    gsd = mean_gsd(mosaic.georeference.pixel_size)
    extent = plan_extent(mosaic, gsd, Path(settings.aoi) if settings.aoi else None)
    labels = read_labels(Path(settings.labels or ""), extent.grid)
    _check_labels(labels, extent)
    size = settings.tile_size or 32 * int(np.clip(round(_TILE_M / gsd / 32), 4, 20))

    with atomic_outputs(out) as stage:
        cuts = list(cut_tiles(extent, colours, labels, size, stage))
        side = block_side(cuts, round(settings.group_size_m / (size * gsd)))
        groups = _group_names(cuts, side, size, extent)
        with_pv = {group for cut, group in zip(cuts, groups, strict=True) if cut.positive_pixels}
        if len(with_pv) < 2:
            raise InputError(
                f"Only {len(with_pv)} tile(s) of {size} px hold labelled PV, and train and val each need "
                "some. Label a larger area, or give a smaller --tile-size."
            )
        split_of = assign_splits({group: group in with_pv for group in groups}, settings.seed)
        rows = (
            {
                "image": f"images/{cut.name}",
                "mask": f"masks/{cut.name}",
                "split": split_of[group],
                "gsd_m": gsd,
                "spatial_group": group,
                "ignore_value": IGNORE_INDEX,
            }
            for cut, group in zip(cuts, groups, strict=True)
        )
        (stage / MANIFEST).write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    print(f"Tiles of {size} px at {gsd:.3g} m per pixel, split by blocks of {side * size * gsd:.0f} m.")
    print(_table(cuts, groups, split_of, gsd))
    val = {group for group, split in split_of.items() if split == "val"}
    if len(val) < MIN_GROUPS or len(val & with_pv) < MIN_GROUPS_WITH_PV:
        print(
            f"\nA capacity's interval needs {MIN_GROUPS} groups in val, {MIN_GROUPS_WITH_PV} with PV. "
            f"There are {len(val)} and {len(val & with_pv)}: label a larger area for one."
        )
    print(closing_lines(written, ["pvlight", "train", out, out.parent / "run", "experiment=cpu"]))


def _check_labels(labels: NDArray[np.object_], extent: Extent) -> None:
    if not extent.aoi:
        warn(
            "Without --aoi, the whole image is taken as labelled: any array without a polygon is taught as "
            "background. If only a part is labelled, give its outline as --aoi FILE."
        )
    inside = shapely.intersects(extent.footprint, labels)
    if not inside.any():
        raise InputError("No label polygon lies in the labelled area. Check --labels and --aoi.")
    if not inside.all():
        warn(
            f"{(~inside).sum():,} of {len(labels):,} label polygons lie outside the labelled area, "
            "and are not used."
        )
    if shapely.area(labels[inside]).sum() > 0.5 * extent.footprint.area:
        warn(
            "The labels cover over half of the labelled area. Check that --labels and --aoi are not swapped."
        )


def _group_names(cuts: Sequence[Cut], side: int, size: int, extent: Extent) -> list[str]:
    """By the place of each block's middle, so that names do not clash with those of other imagery."""
    middles = shapely.points(
        [(np.array(cut.index[::-1]) // side + 0.5) * side * size for cut in cuts] or np.empty((0, 2))
    )
    places = shapely.get_coordinates(extent.grid.project(middles, parse_crs("EPSG:4326", "CRS")))
    prefix = "" if extent.grid.placed else f"{extent.mosaic.first.path.stem} "
    return [f"{prefix}{latitude:.6f},{longitude:.6f}" for longitude, latitude in places]


def _table(cuts: Sequence[Cut], groups: Sequence[str], split_of: dict[str, str], gsd: float) -> Table:
    rows = []
    for split in SPLITS:
        own = [cut for cut, group in zip(cuts, groups, strict=True) if split_of[group] == split]
        pixels, pv = sum(cut.pixels for cut in own), sum(cut.positive_pixels for cut in own)
        count, hectares = list(split_of.values()).count(split), pixels * gsd**2 / 1e4
        rows.append([split, f"{len(own):,}", f"{count:,}", f"{hectares:,.2f}", f"{pv / max(pixels, 1):.2%}"])
    return Table(["split", "tiles", "groups", "labelled (ha)", "PV share"], rows)
