"""From the settings of ``vectorize`` to where its probabilities come from."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pvlight.capacity.array_fit import ArrayModel
from pvlight.errors import InputError, warn, warn_each
from pvlight.geo.colours import Colours, check_colours
from pvlight.geo.mosaic import Mosaic
from pvlight.jobs.map_settings import VectorizeSettings
from pvlight.jobs.thresholds import parse_threshold
from pvlight.mapping.extent import Extent, plan_extent
from pvlight.mapping.mask_source import MaskSource
from pvlight.mapping.sources import Source

if TYPE_CHECKING:
    from pvlight.inference.predictor import Predictor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chosen:
    """``origin`` is what the summary says of the source. ``gpus`` are those that local workers can have.

    ``pv_share`` is that of the calibration's pixels.
    """

    source: Source
    extent: Extent
    threshold: float
    origin: dict[str, Any]
    arrays: ArrayModel
    predictor: "Predictor | None" = None
    gpus: int = 0
    pv_share: float | None = None
    cautions: Sequence[str] = ()


def choose_source(settings: VectorizeSettings, mosaic: Mosaic) -> Chosen:
    return (_mask if settings.mask else _network)(
        settings, mosaic, Path(settings.aoi) if settings.aoi else None
    )


def _mask(settings: VectorizeSettings, mosaic: Mosaic, aoi: Path | None) -> Chosen:
    threshold = float(parse_threshold(settings.threshold, ()) or 0.5)
    if "float" not in mosaic.first.dtype and threshold != 0.5:
        warn(f"{mosaic.first.path} is a mask of integers, which --threshold does not change.")
        threshold = 0.5
    if not settings.threshold and (noted := mosaic.first.threshold) not in (None, "0.5"):
        warn(
            f"{mosaic.first.path} is cut at 0.5. For the arrays that came with it, give --threshold {noted}."
        )
    origin = dict.fromkeys(["tta", "method", "temperature", "checkpoint_sha256"])
    source = MaskSource(settings.bands[0] if settings.bands else None)
    return Chosen(
        source, plan_extent(mosaic, None, aoi), threshold, origin, ArrayModel.none("--mask runs no network")
    )


def _network(settings: VectorizeSettings, mosaic: Mosaic, aoi: Path | None) -> Chosen:
    colours = Colours(settings.bands, settings.value_range)
    check_colours(mosaic.sheets, colours)

    # Imported here, so that --mask loads no torch.
    import torch

    from pvlight.jobs.prediction import load_model, synthetic_on_real
    from pvlight.mapping.network_source import NetworkSource
    from pvlight.models.devices import choose_device
    from pvlight.models.recipe import Recipe

    # On a cluster only the workers predict, and this process keeps off the GPU.
    model = load_model(
        replace(settings, device="cpu") if settings.on_cluster else settings, settings.calibrate, True
    )
    predictor, record = model.predictor, model.record
    if settings.min_existence and (because := model.arrays.no_existence_because):
        raise InputError(f"--min-existence has no chance of being real to go by, because {because}.")
    cautions = warn_each(*model.cautions, *synthetic_on_real(model.card, mosaic.first.synthetic))
    if model.card.gsd is None:
        log.info("The checkpoint states no ground resolution, so the image is not resampled.")
    extent = plan_extent(mosaic, model.card.gsd, aoi)
    recipe = Recipe(
        Path(settings.checkpoint or "").absolute(),
        model.sha256,
        settings.trust_checkpoint,
        predictor.tile_size,
        predictor.tta,
        predictor.refine_above,
        settings.device,
        settings.precision,
    )
    origin = {
        "tta": predictor.tta,
        "method": record.method if record else "raw",
        "temperature": record.temperature if record else 1.0,
        "checkpoint_sha256": model.sha256,
        "record_tta": record and record.tta,
        "tile_size": predictor.tile_size,
        "model_gsd": model.card.gsd,
        "synthetic_model": model.card.synthetic,
    }
    build = recipe if settings.on_cluster else lambda: predictor
    source = NetworkSource(build, record, colours, mosaic.georeference.shape, extent.grid.shape)
    gpus = (
        torch.cuda.device_count() if settings.workers and choose_device(settings.device).type == "cuda" else 0
    )
    pv_share = record.positive_pixels / record.pixels if record else None
    return Chosen(source, extent, model.threshold, origin, model.arrays, predictor, gpus, pv_share, cautions)
