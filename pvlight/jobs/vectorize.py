"""``pvlight vectorize``: map the PV arrays of any amount of imagery, with module counts and kWp."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from pvlight.errors import IncompleteError
from pvlight.jobs.printing import print_closing_lines
from pvlight.jobs.settings import ImagerySettings, NetworkSettings, typed
from pvlight.mapping.vectorizing import vectorize
from pvlight.outlines.outliner import MIN_HOLE_M2


@dataclass
class ModuleSettings:
    size_m: list[float]
    wp: float


@dataclass
class VectorizeSettings(NetworkSettings, ImagerySettings):
    checkpoint: str | None
    threshold: str | None
    calibrate: bool | None
    mask: bool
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
    # A user's own config may be older than these keys.
    min_existence: float | None = None
    min_hole_m2: float = MIN_HOLE_M2
    positive_values: Any = None
    mask_threshold: float | None = None
    data: Any = None


def run(cfg: DictConfig) -> None:
    settings = typed(VectorizeSettings, cfg)
    options = asdict(settings)
    del options["data"]  # It only gives the mask's settings the names that they have in training.
    options |= {f"module_{key}": value for key, value in options.pop("module").items()}
    result = vectorize(model=options.pop("checkpoint"), **options)
    print(result)
    if settings.dry_run:
        return print("This was a dry run. Nothing was written.")
    written = [Path(settings.out, name) for name in result.summary["files"]]
    print_closing_lines(written, ["qgis", written[0]])
    if unreadable := result.summary["unreadable"]:
        names = ", ".join(unreadable[:10]) + (", …" if len(unreadable) > 10 else "")
        raise IncompleteError(
            f"The result is incomplete: {names} could not be read. Mend what the warnings name, and the same "
            "command maps what is missing."
        )
