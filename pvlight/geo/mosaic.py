"""Sheets as one surface."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from pvlight.errors import InputError, UnreadableError, warn
from pvlight.geo.georeference import Georeference, locate, parse_crs
from pvlight.geo.ground import mean_gsd
from pvlight.geo.windows import Window, common, window_at, shape_of, within
from pvlight.geo.raster import Raster, describe
from pvlight.geo.sheets import filled_parts, stamp, stamps

MAX_SIDE_PX = 10_000_000
_UNNOTICED_SHIFT_PX = 0.05

Faults = dict[str, str]
"""Why a sheet could not be read, by its name."""


@dataclass(frozen=True)
class Sheet:
    """``part`` of the file ``path`` is ``place`` in the mosaic. For a VRT, ``name`` is that part's source."""

    path: Path
    name: str
    part: Window
    place: Window
    stamp: str


@dataclass(frozen=True)
class Mosaic:
    """``first`` is the header of one sheet, with which all others agree."""

    georeference: Georeference
    sheets: list[Sheet]
    first: Raster
    unreadable: Faults


def assemble(
    paths: Sequence[Path], gsd: float | None, origin: Sequence[float] | None, source_crs: str | None
) -> Mosaic:
    """Place the sheets on the grid of the first, and refuse any that do not belong on it."""
    rasters, unreadable = [], {}
    for path in tqdm(paths, "Reading headers", unit="sheet", delay=2):
        try:
            rasters.append(describe(path))
        except UnreadableError as error:
            unreadable[str(path)] = str(error)
    if not rasters:
        raise UnreadableError(next(iter(unreadable.values())))
    if len(paths) > 1:
        _refuse("have no position, which each sheet needs", [one for one in rasters if not one.transform])
    first = next((one for one in rasters if one.crs), rasters[0])
    grid = locate(first, gsd, origin, source_crs)
    corners = _corners(rasters, first, grid, source_crs) if len(rasters) > 1 else np.zeros((1, 2), dtype=int)
    top, left = corners.min(axis=0).tolist()
    height, width = ((corners + [one.shape for one in rasters]).max(axis=0) - (top, left)).tolist()
    if max(height, width) > MAX_SIDE_PX:
        raise InputError(
            f"The imagery spans {width:,} × {height:,} pixels, over the limit of {MAX_SIDE_PX:,} a side. "
            "Check for a misplaced sheet, or map it in parts."
        )
    sheets = [
        sheet
        for raster, (row, column) in zip(rasters, (corners - (top, left)).tolist(), strict=True)
        for sheet in _sheets(raster, row, column)
    ]
    first = replace(first, synthetic=all(one.synthetic for one in rasters))
    return Mosaic(grid.cropped(window_at(top, left, (height, width))), sheets, first, unreadable)


def _sheets(raster: Raster, top: int, left: int) -> list[Sheet]:
    sheets = []
    for source, part in filled_parts(raster):
        digest = hashlib.sha256(repr((stamp(raster.path), stamps(source))).encode()).hexdigest()
        place = window_at(top + part[0].start, left + part[1].start, shape_of(part))
        sheets.append(Sheet(raster.path.absolute(), str(source), part, place, digest))
    return sheets


def _refuse(fault: str, rasters: Sequence[Raster], cure: str = "") -> None:
    if rasters:
        names = ", ".join(str(one.path) for one in rasters[:5]) + (", …" if len(rasters) > 5 else "")
        cure = cure or "Leave them out, or give them world files"
        raise InputError(f"{len(rasters)} of the sheets {fault}: {names}. {cure}.")


@lru_cache
def _same_crs(one: str, other: str) -> bool:
    a, b = (parse_crs(text, "What a sheet names") for text in (one, other))
    return a.equals(b, ignore_axis_order=True) or (a.to_epsg() or 0) == b.to_epsg()


def _corners(
    rasters: Sequence[Raster], first: Raster, grid: Georeference, source_crs: str | None
) -> NDArray[np.int64]:
    """Each sheet's first row and column on ``grid``."""
    warp = "Map them apart, or bring them to one grid with gdalwarp"
    if first.crs:
        others = [
            one for one in rasters if one.crs and one.crs != first.crs and not _same_crs(one.crs, first.crs)
        ]
        if others:
            theirs, ours = (parse_crs(one.crs or "", "What a sheet names").name for one in (others[0], first))
            _refuse(
                f"are in another coordinate system (CRS) than {first.path} ({theirs}, not {ours})",
                others,
                warp,
            )
        if not source_crs:
            unnamed = [one for one in rasters if not one.crs]
            _refuse("name no coordinate system (CRS)", unnamed, "If all have the same, give --source-crs")
    others = [one for one in rasters if one.dtype != first.dtype]
    _refuse(
        f"have other pixels than the {first.dtype} of {first.path}",
        others,
        "Convert them with gdal_translate",
    )

    relative = np.array([~grid.transform * one.transform for one in rasters]).reshape(-1, 3, 3)[:, :2]
    sizes = np.array([one.shape[::-1] for one in rasters])
    drift_px = (np.abs(relative[..., :2] - np.eye(2)) @ sizes[..., None]).max(axis=(1, 2))
    if (unlike := np.flatnonzero(~(drift_px < 0.5))).size:
        gsd = mean_gsd(grid.pixel_size)
        own = gsd * abs(np.linalg.det(relative[unlike[0], :, :2])) ** 0.5
        _refuse(
            f"have another ground resolution (GSD) or rotation than {first.path} ({own:.4g} m, against "
            f"{gsd:.4g} m)",
            [rasters[i] for i in unlike.tolist()],
            warp,
        )
    corners = relative[:, ::-1, 2]
    if (shifts := np.abs(corners - corners.round()).max(axis=1)).max() > _UNNOTICED_SHIFT_PX:
        warn(
            f"{(shifts > _UNNOTICED_SHIFT_PX).sum()} of the sheets lie between the pixels of {first.path}, "
            f"and are moved onto them, {rasters[shifts.argmax()].path} by {shifts.max():.2f} px. gdalwarp "
            "-tap avoids that."
        )
    return corners.round().astype(int)


def paste(
    sheets: Sequence[Sheet],
    part: Window,
    read: Callable[[Sheet, Window], tuple[NDArray, NDArray[np.bool_]]],
    out: NDArray,
    faults: Faults,
) -> NDArray[np.bool_]:
    """Fill ``out`` with ``part`` of the mosaic, and return where it is valid.

    Later sheets cover earlier ones, except with their void.

    Args:
        read: the values of a part of a sheet's file, and where they are valid.
        faults: gains the sheets that cannot be read. They stay void.
    """
    valid = np.zeros(shape_of(part), dtype=bool)
    for sheet in sheets:
        if shared := common(sheet.place, part):
            rows, columns = within(shared, sheet.place)
            own = window_at(
                sheet.part[0].start + rows.start, sheet.part[1].start + columns.start, shape_of(shared)
            )
            try:
                values, known = read(sheet, own)
            except UnreadableError as error:
                faults[sheet.name] = str(error)
                continue
            np.copyto(out[..., *within(shared, part)], values, where=known)
            valid[within(shared, part)] |= known
    return valid
