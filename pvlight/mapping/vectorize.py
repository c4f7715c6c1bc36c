"""From imagery to a map of PV arrays."""

import atexit
import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, overload

from pvlight.checkpoints.card import BUILTIN
from pvlight.data.masks import stated_reading
from pvlight.errors import (
    IncompleteError,
    InputError,
    check_choice,
    check_range,
    library_call,
    listed,
    warn_each,
)
from pvlight.files import PathLike, name_of
from pvlight.folders import check_out
from pvlight.geo.cog import MAX_COG_PIXELS
from pvlight.geo.georeference import output_crs
from pvlight.geo.mosaic import assemble, list_sheets
from pvlight.geo.pixels import Colours, check_colours
from pvlight.geo.services import area_to_fetch, find_service
from pvlight.geo.vectors import Vectors
from pvlight.geo.windows import shape_of
from pvlight.inference.model import Model, ModelOptions, as_model
from pvlight.inventory.arrays import MODULE_SIZE_M, MODULE_WP, TILT_DEG, Assumptions
from pvlight.inventory.layers import LOSSES_PERCENT, Layers, LayerSources
from pvlight.inventory.map_files import FILE_NAMES, FORMATS, PROBABILITIES, array_file_names
from pvlight.inventory.pvmap import PVMap, local_paths, write_map
from pvlight.inventory.survey import Survey
from pvlight.mapping.blocks import (
    MAX_BLOCK_SIZE,
    MIN_BLOCK_SIZE,
    Images,
    image_paths,
    plan_blocks,
    plan_extent,
)
from pvlight.mapping.dry_run import Workload, estimate_workload
from pvlight.mapping.pipeline import FinishedBlocks, Runner, finish_blocks
from pvlight.mapping.sources import MaskSource, NetworkSource, Source, check_unused
from pvlight.mapping.store import open_store
from pvlight.mapping.worker import Plan
from pvlight.outlines.outliner import MIN_HOLE_M2, STYLES, Outliner


@overload
def vectorize(image: Images, model: Any = None, *, dry_run: Literal[True], **options: Any) -> Workload: ...
@overload
def vectorize(image: Images, model: Any = None, **options: Any) -> PVMap: ...
@library_call()
def vectorize(
    image: Images,
    model: Model | PathLike | None = None,
    *,
    mask: bool = False,
    positive_values: Sequence[float | str] | None = None,
    mask_threshold: float | None = None,
    aoi: Vectors | None = None,
    layer: str | None = None,
    gsd: float | None = None,
    origin: Sequence[float] | None = None,
    source_crs: str | None = None,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
    outline: str = "straight",
    min_area_m2: float = 1.0,
    min_hole_m2: float = MIN_HOLE_M2,
    min_existence: float | None = None,
    tilt_deg: float = TILT_DEG,
    module_size_m: Sequence[float] = MODULE_SIZE_M,
    module_wp: float = MODULE_WP,
    zones: Vectors | None = None,
    zone_field: str | None = None,
    dsm: PathLike | Sequence[PathLike] | None = None,
    dsm_unit: str | None = None,
    dsm_crs: str | None = None,
    buildings: Vectors | None = None,
    building_field: str | None = None,
    weather: PathLike | None = None,
    losses_percent: float = LOSSES_PERCENT,
    azimuth_deg: float | None = None,
    previous: PVMap | PathLike | None = None,
    register: Vectors | None = None,
    register_field: str | None = None,
    register_crs: str | None = None,
    crs: str | None = None,
    title: str | None = None,
    probabilities: bool = False,
    out: PathLike | None = None,
    formats: Sequence[str] = FORMATS,
    block_size: int = 2560,
    workers: int | None = None,
    scheduler: str | None = None,
    dry_run: bool = False,
    **model_options: Any,
) -> PVMap | Workload:
    """Find the PV arrays in orthophotos, and measure their outlines, modules and capacity.

    Args:
        image: A raster file, a folder of sheets, a URL or `/vsi…` path, or a list of these.
        model: A `Model`, or the path of a checkpoint or of an ONNX model. By default it is the built-in one.
        mask: The image is another tool's mask or probability raster, so no model is needed.
        positive_values: With `mask`, the class codes or colours that mean PV, such as `[211, "0xff0000"]`.
        mask_threshold: With `mask`, the value above which a pixel is PV. 0 suits an id for each object.
        aoi: Map only inside these polygons: a vector file, a GeoDataFrame, or a shapely geometry in the
            image's coordinate system.
        layer: The layer to map, if `image` is the URL of a WMS or a WMTS. It needs `aoi`.
        gsd: The metres per pixel of an image that does not state them, or at which a service is fetched.
        origin: The (x, y) of the top left corner of an image that has no position.
        source_crs: The coordinate system of an image that names none, such as `EPSG:25833`.
        bands: The bands of red, green and blue, counted from 1. With `mask`, the one band to read.
        value_range: The values of black and white, for pixels that are not 8-bit.
        outline: `straight` for straight edges and sharp corners, or `traced`.
        min_area_m2: The smallest array to keep.
        min_hole_m2: The smallest hole to keep in an array. Smaller ones are filled.
        min_existence: Keep only the arrays with at least this existence probability.
        tilt_deg: The assumed tilt of the modules from the horizontal.
        module_size_m: The assumed length and width of a module.
        module_wp: The assumed peak power of a module.
        zones: Polygons to total the arrays by, given like `aoi`.
        zone_field: The field that names the zones.
        dsm: A surface model, as a raster, a folder of sheets or a list of these. It gives each array on a
            pitched roof its own tilt and facing, and the others take `tilt_deg`.
        dsm_unit: The unit of its heights, if it states none or a wrong one: `m`, `dm`, `cm`, `mm` or `ft`.
        dsm_crs: The coordinate system of a surface model that names none, such as XYZ text.
        buildings: Footprints to total the arrays by, given like `aoi`.
        building_field: The field that names the buildings.
        weather: An EPW or TMY3 file, which gives each array its yield. It needs the extra `yield`.
        losses_percent: The losses from the modules to the grid.
        azimuth_deg: The facing of arrays whose own is unknown, clockwise from north. By default their yield
            is that of a mix of facings.
        previous: An earlier map of the place, or its folder. Arrays keep its ids, and get a `status`.
        register: Plants to hold the map against: points, polygons, or a table with columns of coordinates.
        register_field: The field that holds each plant's kWp.
        register_crs: The coordinate system of a register that names none.
        crs: The coordinate system of the result. By default it is the image's own if its areas are true,
            and otherwise the local UTM zone.
        title: The report's title.
        probabilities: Also keep the calibrated probabilities, as a Cloud Optimized GeoTIFF. Without `out`,
            it is a temporary file, which lasts until Python ends.
        out: A folder to write the map to. Finished blocks are saved there too, so that the same call goes on
            after an interruption. Without it, write the result with `PVMap.write`.
        formats: The formats of the arrays in `out`, as for `PVMap.write`.
        block_size: Roughly how many pixels a side are mapped at once. It does not change the result.
        workers: Start a local Dask cluster of this many processes.
        scheduler: Join the Dask cluster at this address.
        dry_run: Map nothing, and return the work's area, tiles and time to print, in place of a map.
        **model_options: Any keyword arguments of `load_model`, such as `tta` or `threshold`.

    Returns:
        The map, whose total is unchecked until `draw_sample` and `estimate` give it an interval.

    Raises:
        IncompleteError: Part of the imagery could not be read. Its `pv_map` is the map of the rest.

    Examples:
        >>> import pvlight
        >>> pvlight.vectorize("ortho.tif", "best.ckpt", tilt_deg=30, module_wp=400, precision=32)
        PVMap(5 arrays, 29.2 kWp)
    """
    # Refuse mistakes before the work starts.
    check_choice("--outline", outline, STYLES)
    check_range("--block-size", block_size, MIN_BLOCK_SIZE, MAX_BLOCK_SIZE)
    check_range("--min-hole", min_hole_m2, 0, 1e6)
    check_range("--min-existence", min_existence, 0, 1)
    array_file_names(formats)
    assumptions = Assumptions.of(module_size_m, module_wp, tilt_deg, min_area_m2)
    further = LayerSources.among(locals())
    runner = Runner(workers, scheduler)
    options = ModelOptions().updated(**model_options)
    mask_reading = stated_reading(positive_values, mask_threshold)
    if mask:
        check_unused(options, checkpoint=model, value_range=value_range, min_existence=min_existence)
    elif mask_reading:
        raise InputError("--positive-values and --mask-threshold describe a mask. Add --mask.")
    model_file = _file_of(model)

    # Open the imagery, and the source of its probabilities.
    images = image_paths(image)
    sheets = list_sheets(images, map(Path, FILE_NAMES))
    inputs = local_paths([*images, *sheets, model_file, aoi, *further.files()])
    if out:
        check_out(out, FILE_NAMES, inputs)
    load_model = cache(lambda: as_model(BUILTIN if model is None else model, **model_options))
    if service := find_service(images, layer):
        area = area_to_fetch(aoi, source_crs)
        mosaic = service.mosaic(area, gsd if gsd or mask else load_model().gsd)
    else:
        mosaic = assemble(sheets, gsd, origin, source_crs)
    warn_each(f"{fault} The other sheets are mapped." for fault in mosaic.unreadable.values())
    result_crs = output_crs(mosaic.georeference, crs)
    cure = "keep the image's own system with --crs"
    warn_each(mosaic.georeference.datum_cautions(result_crs, "The arrays' positions", cure))
    source: Source
    if mask:
        source = MaskSource(bands, options.threshold, mosaic, mask_reading)
    else:
        colours = Colours(bands, value_range)
        check_colours(mosaic.sheets, colours)
        source = NetworkSource(load_model(), colours, mosaic)
    if min_existence and (because := source.calibration.no_existence_because):
        raise InputError(f"--min-existence needs existence probabilities, and there are none: {because}.")

    # Lay everything over the grid that the source works on, and cut that into blocks.
    extent = plan_extent(mosaic, source.gsd, aoi)
    if probabilities and math.prod(shape_of(extent.window)) > MAX_COG_PIXELS:
        raise InputError(f"--probabilities has a limit of {MAX_COG_PIXELS:,} pixels. Map the area in parts.")
    grid, pixel_m2 = extent.grid, extent.grid.pixel_m2
    layers = Layers().updated(further, grid)
    outliner = Outliner(
        source.threshold, min_area_m2 / pixel_m2, outline, grid.upright_step(), min_hole_m2 / pixel_m2
    )
    plan = Plan.of(extent, source, outliner, probabilities)
    blocks = plan_blocks(extent, block_size, source.tile_size)
    if dry_run:
        return estimate_workload(plan, blocks, extent)

    # Map the blocks, put them together, and write the result.
    with ExitStack() as cleanup:
        folder = Path(out or cleanup.enter_context(tempfile.TemporaryDirectory(prefix="pvlight-")))
        with open_store(folder, blocks, plan.identity()) as store:
            finished = finish_blocks(store, plan, extent, runner)
            provenance = finished.provenance(min_existence)
            model_name = name_of(model_file) if model_file and not provenance["builtin_model"] else None
            provenance |= {"title": title, "model": model_name, "polygons": None}
            survey = Survey(grid, result_crs, assumptions, layers, provenance, inputs)
            pv_map = _put_together(finished, survey)
            raster = None
            if probabilities:
                raster = (store.folder if out else _lasting_folder()) / PROBABILITIES
                finished.write_probabilities(raster)
            if out:
                pv_map = write_map(pv_map, folder, formats, raster)
            else:
                pv_map = replace(pv_map, probabilities=raster)
            if pv_map.summary["complete"]:
                store.discard()
    if not pv_map.summary["complete"]:
        again = "the same command maps what is missing" if out else "map it again"
        raise IncompleteError(
            f"The result is incomplete: {listed(pv_map.summary['unreadable'])} could not be read. Mend what "
            f"the warnings name, and {again}.",
            pv_map,
        )
    return pv_map


def _file_of(model: Model | PathLike | None) -> PathLike | None:
    if isinstance(model, Model):
        return model.file[0] if model.file else None
    return model if isinstance(model, str | os.PathLike) else None


def _lasting_folder() -> Path:
    """Return a temporary folder that outlasts the map, because a caller may keep only the raster's path."""
    folder = Path(tempfile.mkdtemp(prefix="pvlight-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _put_together(finished: FinishedBlocks, survey: Survey) -> PVMap:
    arrays, dropped = survey.select(survey.measure(finished.outlines()), survey.provenance["min_existence"])
    frame, register = finished.frame(), survey.layers.register
    if buildings := survey.layers.buildings:
        frame = frame.with_buildings(buildings.footprints)
    places = register.likely_unseen(arrays.outlines, frame.ground) if register else ()
    backdrop = finished.backdrop(arrays.table, places)
    return replace(survey.without(dropped), frame=frame, backdrop=backdrop).to_map(arrays)
