"""The settings of ``pvlight vectorize``, and what can be said against them before any file is read."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pvlight.inventory.measuring import Assumptions
from pvlight.outlines.outliner import STYLES
from pvlight.errors import InputError, check_choice, check_range
from pvlight.geo.exports import WRITERS
from pvlight.jobs.settings import PredictionSettings
from pvlight.mapping.blocks import MAX_BLOCK_SIZE, MIN_BLOCK_SIZE


@dataclass
class ModuleSettings:
    size_m: list[float]
    wp: float


@dataclass
class ImagerySettings:
    image: Any
    gsd: float | None
    origin: list[float] | None
    source_crs: str | None
    bands: list[int] | None
    value_range: list[float] | None
    aoi: str | None

    @property
    def images(self) -> list[Path]:
        if self.image == []:
            raise InputError("image names no file. Give a raster, a folder or a list of them.")
        return [Path(str(one)) for one in (self.image if isinstance(self.image, list) else [self.image])]


@dataclass
class VectorizeSettings(PredictionSettings, ImagerySettings):
    mask: bool
    calibrate: bool | None
    outline: str
    min_area_m2: float
    tilt_deg: float
    module: ModuleSettings
    crs: str | None
    formats: list[str]
    probabilities: bool
    zones: str | None
    zone_field: str | None
    block_size: int
    workers: int | None
    scheduler: str | None
    dry_run: bool
    min_existence: float | None = None

    def __post_init__(self) -> None:
        check_choice("--outline", self.outline, STYLES)
        for name in self.formats:
            check_choice("--format", name, WRITERS)
        check_range("--block-size", self.block_size, MIN_BLOCK_SIZE, MAX_BLOCK_SIZE)
        check_range("--min-existence", self.min_existence, 0, 1)
        check_range("--workers", self.workers, 1, 256)
        for is_wrong, message in (
            (
                len(self.module.size_m) != 2,
                "--module-size is the length and width in metres, such as 1.722,1.134.",
            ),
            (
                not self.mask and not self.checkpoint,
                "Give a model with --checkpoint CHECKPOINT, or --mask if the raster is one already.",
            ),
            (
                self.mask and self.bands and len(self.bands) > 1,
                f"With --mask, --bands names one band, not {self.bands}.",
            ),
            (self.zone_field and not self.zones, "--zone-field needs the file of zones: --zones FILE."),
            (
                self.workers and self.scheduler,
                "--workers starts a cluster and --scheduler joins one. Give only one.",
            ),
            (
                self.on_cluster and not find_spec("distributed"),
                "--workers and --scheduler need Dask. Install pvlight's extra `dask`, or `pip install "
                "distributed`.",
            ),
        ):
            if is_wrong:
                raise InputError(message)
        for key in ("checkpoint", "calibrate", "tta", "tile_size", "method", "value_range", "min_existence"):
            if self.mask and getattr(self, key):
                raise InputError(
                    f"--mask runs no network, so --{key.replace('_', '-')} has no use. Leave one out."
                )

    @property
    def on_cluster(self) -> bool:
        return bool(self.workers or self.scheduler) and not self.dry_run

    @property
    def assumptions(self) -> Assumptions:
        length_m, width_m = self.module.size_m
        return Assumptions(length_m, width_m, self.module.wp, self.tilt_deg, self.min_area_m2)
