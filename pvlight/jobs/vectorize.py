"""``pvlight vectorize``: the PV arrays of any amount of imagery, with module counts and kWp."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from pvlight.outlines.tracing import smallest_trace_px
from pvlight.errors import IncompleteError, InputError, UnreadableError, warn, warn_each
from pvlight.files import check_not_overwritten, check_writable
from pvlight.geo.cog import MAX_COG_PIXELS
from pvlight.geo.georeference import CRS, output_crs
from pvlight.geo.ground import mean_gsd
from pvlight.geo.mosaic import Faults, Mosaic, assemble
from pvlight.geo.windows import shape_of
from pvlight.geo.sheets import list_sheets
from pvlight.jobs.map_settings import VectorizeSettings
from pvlight.jobs.map_sources import Chosen, choose_source
from pvlight.jobs.settings import typed
from pvlight.mapping.collecting import EXISTENCE, Arrays, collect_arrays
from pvlight.mapping.blocks import Block, plan_blocks
from pvlight.capacity.expectation import Expectation
from pvlight.mapping.workload import count_tiles, seconds_per_view, seconds_without_network
from pvlight.mapping.outputs import Outputs
from pvlight.mapping.running import Runner, complete, map_here
from pvlight.mapping.sources import Notes
from pvlight.mapping.store import open_store
from pvlight.mapping.work import Plan
from pvlight.inventory.zones import Zones
from pvlight.reports.tables import OUTSIDE_THE_INTERVAL, closing_lines, totals_table


def run(cfg: DictConfig) -> None:
    settings = typed(VectorizeSettings, cfg)
    assumptions, formats = settings.assumptions, list(dict.fromkeys(settings.formats))
    outputs = Outputs(Path(settings.out), formats, settings.probabilities, bool(settings.zones))
    check_writable(outputs.folder)
    paths = list_sheets(settings.images, outputs.possible_paths)
    for path in [*paths, *(Path(name) for name in (settings.aoi, settings.zones) if name)]:
        check_not_overwritten(path, outputs.paths)
    mosaic = assemble(paths, settings.gsd, settings.origin, settings.source_crs)
    for fault in mosaic.unreadable.values():
        warn(f"{fault} Mapping the other sheets.")
    crs = output_crs(mosaic.georeference, settings.crs)
    chosen = choose_source(settings, mosaic)
    extent, pixel_m2 = chosen.extent, chosen.extent.pixel_km2 * 1e6
    if settings.probabilities and math.prod(shape_of(extent.window)) > MAX_COG_PIXELS:
        raise InputError(
            f"--probabilities has a limit of {MAX_COG_PIXELS:,} pixels, gaps included. Map in parts."
        )
    zones = Zones(Path(settings.zones), settings.zone_field or "", extent) if settings.zones else None
    blocks = plan_blocks(extent, settings.block_size, chosen.origin.get("tile_size"))
    plan = Plan(
        chosen.source,
        extent.window,
        extent.grid.upright_step(),
        chosen.threshold,
        smallest_trace_px(min(assumptions.min_area_m2 / pixel_m2, chosen.arrays.min_area)),
        settings.outline,
        settings.probabilities,
    )
    if settings.dry_run:
        return _say_estimate(chosen, plan, blocks)

    with open_store(outputs.folder, blocks, _identity(settings, chosen, plan)) as store:
        notes = complete(store, plan, _runner(settings, chosen.gpus))
        faults = mosaic.unreadable | {name: why for one in notes for name, why in one.faults.items()}
        if all(sheet.name in faults for sheet in mosaic.sheets):
            store.discard()
            raise UnreadableError(faults[mosaic.sheets[0].name])
        _warn_if_void(mosaic, notes, settings.mask)
        found = collect_arrays(store, plan, extent, assumptions, chosen.arrays.existence)
        if zones:
            found.columns["zone"] = zones.of(found.outlines)
        kept = found.columns["area_m2"] >= assumptions.min_area_m2
        if settings.min_existence:
            kept &= found.columns[EXISTENCE] >= settings.min_existence
        mapped = extent.footprint_without(faults) if faults else extent.footprint
        # The pixels that were predicted leave out the void, but hold a margin around an area of interest.
        searched = min(sum(one.pixels for one in notes), mapped.area)
        expectation = Expectation(found, chosen.arrays, searched, pixel_m2, assumptions)
        totals = zones.totals(found, kept, expectation, assumptions, mapped) if zones else []
        arrays = found.where(kept)
        summary = _summary(settings, chosen, arrays, expectation, crs, notes, faults)
        outputs.write(arrays, summary, totals, extent, crs, store)
        if not faults:
            store.discard()
    print(totals_table(summary))
    print(closing_lines(outputs.paths, ["qgis", outputs.paths[0]]))
    if faults:
        names = ", ".join(summary["unreadable"][:10]) + (", …" if len(faults) > 10 else "")
        raise IncompleteError(
            f"The result is incomplete: {names} could not be read. {faults[summary['unreadable'][0]]} "
            "The same command then maps what is missing."
        )


def _runner(settings: VectorizeSettings, gpus: int) -> Runner:
    if not settings.on_cluster:
        return map_here
    from pvlight.mapping import cluster  # Without these flags there is no Dask.

    if settings.scheduler:
        return partial(cluster.map_on_cluster, cluster.joined_cluster(settings.scheduler))
    return partial(cluster.map_on_cluster, cluster.local_cluster(settings.workers or 1, gpus))


def _identity(settings: VectorizeSettings, chosen: Chosen, plan: Plan) -> str:
    """All that a block's result depends on, besides its own place, sheets and area."""
    grid, native = chosen.extent.grid, chosen.extent.mosaic.georeference
    place = grid.transform[:], grid.crs.to_wkt(), grid.placed, grid.shape, native.shape, plan.window
    reading = settings.mask, settings.bands, settings.value_range, settings.device, settings.precision
    tracing = plan.threshold, plan.min_area_px, plan.style, plan.keeps_probabilities
    return repr((version("pvlight"), place, reading, chosen.origin, tracing))


def _warn_if_void(mosaic: Mosaic, notes: Sequence[Notes], is_mask: bool) -> None:
    path, nodata = mosaic.first.path, mosaic.first.nodata
    if not any(one.pixels for one in notes):
        warn(f"Every pixel that was to be mapped is transparent or nodata. Check the mask of {path}.")
    elif is_mask and "float" in mosaic.first.dtype:
        if nodata == 1:
            warn(f"{path} declares 1 as nodata, so pixels that are certainly PV are void. Unset nodata.")
    elif is_mask and nodata in (1, 255) and not any(one.pv_values for one in notes):
        warn(f"{path} declares {nodata:g} as nodata and holds no PV. If {nodata:g} is PV, unset nodata.")


def _summary(
    settings: VectorizeSettings,
    chosen: Chosen,
    arrays: Arrays,
    expectation: Expectation,
    crs: CRS,
    notes: Sequence[Notes],
    faults: Faults,
) -> dict[str, Any]:
    modules, native = int(arrays.columns["modules"].sum()), chosen.extent.mosaic.georeference
    kwp_expected, kwp_interval = expectation.kwp()
    void = "no pixel was mapped" if kwp_expected is None else None
    summary = {
        "arrays": len(arrays.outlines),
        "area_m2": round(float(arrays.columns["area_m2"].sum()), 3),
        "modules": modules,
        "kwp": settings.assumptions.kwp(modules),
        "kwp_expected": kwp_expected,
        "kwp_interval": kwp_interval,
        "no_existence_because": chosen.arrays.no_existence_because,
        "no_interval_because": chosen.arrays.no_interval_because or void,
        "min_existence": settings.min_existence,
        "assumptions": asdict(settings.assumptions),
        "note": OUTSIDE_THE_INTERVAL,
        "warnings": [*chosen.cautions, *warn_each(*expectation.cautions(chosen.pv_share))],
        "complete": not faults,
        "unreadable": sorted(faults),
        "aoi": settings.aoi and Path(settings.aoi).name,
        "crs": crs.to_string(),
        "gsd": mean_gsd(native.pixel_size),
        "placed": native.placed,
        "outline": settings.outline,
        "threshold": chosen.threshold,
        **chosen.origin,
    }
    if chosen.predictor:
        tiles, refined = sum(one.tiles for one in notes), sum(one.refined_tiles for one in notes)
        summary["precision"] = ", ".join(sorted({one.precision or "" for one in notes}))
        summary["tiles"] = tiles
        summary["refined_share"] = round(refined / max(tiles, 1), 4) if summary["tta"] == "adaptive" else None
    return summary


def _say_estimate(chosen: Chosen, plan: Plan, blocks: Sequence[Block]) -> None:
    extent, predictor = chosen.extent, chosen.predictor
    files = len({sheet.name for sheet in extent.mosaic.sheets})
    print(
        f"Area:   {extent.footprint.area * extent.pixel_km2:,.4g} km² in {files:,} sheet(s)\nBlocks: "
        f"{len(blocks):,}"
    )
    times = {"": seconds_without_network(plan, blocks, is_mask=not predictor)}
    if predictor:
        from pvlight.inference.tta import ADAPTIVE, VIEWS

        tiles, views = count_tiles(extent, blocks, predictor.tile_size), len(VIEWS[predictor.tta])
        print(f"Tiles:  {tiles:,} of {predictor.tile_size} px, TTA {predictor.tta}")
        cases = {"": float(views)}
        if predictor.tta == ADAPTIVE:
            cases = {" if a fifth is refined": 1 + views / 5, " if all is": views}
        view_seconds = seconds_per_view(predictor)
        times = {case: max(times[""], tiles * n * view_seconds) for case, n in cases.items()}
    else:
        print("Tiles:  0, as --mask runs no network")
    said = ", or ".join(f"{timedelta(seconds=math.ceil(seconds))}{case}" for case, seconds in times.items())
    print(
        f"Time:   about {said} (h:mm:ss, in one process on this machine)\nThis was a dry run. Nothing was "
        "written."
    )
