"""``pvlight vectorize``: an orthophoto's PV arrays, with module counts and kWp."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from omegaconf import DictConfig

from pvlight.arrays.metrics import Assumptions
from pvlight.arrays.outlines import STYLES
from pvlight.errors import InputError, check_choice, warn, warn_each
from pvlight.files import check_spared, check_writable
from pvlight.geo.colours import Colours
from pvlight.geo.exports import WRITERS
from pvlight.geo.georeference import Georeference, locate, output_crs
from pvlight.geo.ground import mean_gsd
from pvlight.geo.raster import Raster, describe
from pvlight.jobs.settings import PredictionSettings, typed
from pvlight.jobs.thresholds import parse_threshold
from pvlight.mapping.arrays import find_arrays
from pvlight.mapping.extent import Extent, plan_extent
from pvlight.mapping.masks import read_probabilities
from pvlight.mapping.outputs import Outputs, field_picture, image_picture
from pvlight.reports.tables import closing_lines, totals_table

log = logging.getLogger(__name__)


@dataclass
class ModuleSettings:
    size_m: list[float]
    wp: float


@dataclass
class VectorizeSettings(PredictionSettings):
    image: str
    mask: bool
    calibrate: bool | None
    gsd: float | None
    origin: list[float] | None
    source_crs: str | None
    bands: list[int] | None
    value_range: list[float] | None
    aoi: str | None
    outline: str
    min_area_m2: float
    tilt_deg: float
    module: ModuleSettings
    crs: str | None
    formats: list[str]
    probabilities: bool

    def __post_init__(self) -> None:
        check_choice("--outline", self.outline, STYLES)
        for name in self.formats:
            check_choice("--format", name, WRITERS)
        if len(self.module.size_m) != 2:
            raise InputError("--module-size is the length and width in metres, such as 1.722,1.134.")
        if not self.mask and not self.checkpoint:
            raise InputError(
                "Give a model with --checkpoint CHECKPOINT, or --mask if the raster is one already."
            )
        for key in ("checkpoint", "calibrate", "tta", "tile_size", "method", "value_range"):
            if self.mask and getattr(self, key):
                raise InputError(
                    f"--mask runs no network, so --{key.replace('_', '-')} has no use. Leave one out."
                )


@dataclass(frozen=True)
class _Field:
    """Probabilities, and what the summary and the overlay say of their origin."""

    probabilities: NDArray[np.float32]
    extent: Extent
    threshold: float
    picture: NDArray[np.uint8]
    origin: dict[str, Any]


def run(cfg: DictConfig) -> None:
    settings = typed(VectorizeSettings, cfg)
    length_m, width_m = settings.module.size_m
    assumptions = Assumptions(length_m, width_m, settings.module.wp, settings.tilt_deg, settings.min_area_m2)
    outputs = Outputs(Path(settings.out), list(dict.fromkeys(settings.formats)), settings.probabilities)
    check_writable(outputs.folder)
    for source in filter(None, (settings.image, settings.aoi)):
        check_spared(Path(source), outputs.paths)
    raster = describe(Path(settings.image))
    georeference = locate(raster, settings.gsd, settings.origin, settings.source_crs)
    crs = output_crs(georeference, settings.crs)

    field = (_from_mask if settings.mask else _from_network)(settings, raster, georeference)
    arrays = find_arrays(field.probabilities, field.extent, field.threshold, assumptions, settings.outline)
    modules = sum(array.metrics.modules for array in arrays)
    summary = {
        "arrays": len(arrays),
        "area_m2": round(float(sum(array.metrics.area_m2 for array in arrays)), 3),
        "modules": modules,
        "kwp": assumptions.kwp(modules),
        "assumptions": asdict(assumptions),
        "crs": crs.to_string(),
        "gsd": mean_gsd(georeference.pixel_size),
        "placed": georeference.placed,
        "outline": settings.outline,
        "threshold": field.threshold,
        **field.origin,
    }
    outputs.write(arrays, summary, field.extent.grid, crs, field.probabilities, field.picture)
    print(totals_table(summary))
    print(closing_lines(outputs.paths, ["qgis", outputs.paths[0]]))


def _from_network(settings: VectorizeSettings, raster: Raster, georeference: Georeference) -> _Field:
    # Imported here, so that --mask loads no torch.
    from pvlight.jobs.prediction import load_model, synthetic_on_real
    from pvlight.mapping.probabilities import predict_probabilities

    colours = Colours(settings.bands, settings.value_range)
    model = load_model(settings, settings.calibrate)
    predictor, record = model.predictor, model.record
    warn_each(*model.cautions, *synthetic_on_real(model.card, raster.synthetic))
    if model.card.gsd is None:
        log.info("The checkpoint states no ground resolution, so the image is not resampled.")
    extent = plan_extent(georeference, model.card.gsd, _path(settings.aoi), predictor.tile_size // 2)
    probabilities = predict_probabilities(raster.path, colours, extent, predictor, record)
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
    return _Field(probabilities, extent, model.threshold, image_picture(raster.path, colours, extent), origin)


def _from_mask(settings: VectorizeSettings, raster: Raster, georeference: Georeference) -> _Field:
    threshold = float(parse_threshold(settings.threshold, ()) or 0.5)
    if settings.bands is not None and len(settings.bands) != 1:
        raise InputError(f"With --mask, --bands names one band, not {settings.bands}.")
    extent = plan_extent(georeference, None, _path(settings.aoi), 0)
    probabilities, is_hard = read_probabilities(
        raster.path, settings.bands[0] if settings.bands else None, extent
    )
    if is_hard and threshold != 0.5:
        warn(f"{raster.path} is a mask of integers, which --threshold does not change.")
    origin = dict.fromkeys(["tta", "method", "temperature", "checkpoint_sha256"])
    return _Field(probabilities, extent, 0.5 if is_hard else threshold, field_picture(probabilities), origin)


def _path(text: str | None) -> Path | None:
    return Path(text) if text else None
