"""``pvlight vectorize``: map the PV arrays of any amount of imagery, with module counts and kWp."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from pvlight.errors import IncompleteError
from pvlight.jobs.printing import print_closing_lines
from pvlight.jobs.settings import ImagerySettings, MeasuringSettings, NetworkSettings, typed
from pvlight.mapping.vectorizing import vectorize
from pvlight.outlines.outliner import MIN_HOLE_M2


@dataclass
class VectorizeSettings(NetworkSettings, ImagerySettings, MeasuringSettings):
    checkpoint: str | None
    threshold: str | None
    calibrate: bool | None
    mask: bool
    outline: str
    probabilities: bool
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
    options = settings.keywords()
    del options["data"]  # It only gives the mask's settings the names that they have in training.
    result = vectorize(model=options.pop("checkpoint"), **options)
    print(result)
    if settings.dry_run:
        return print("This was a dry run. Nothing was written.")
    written = [Path(settings.out, name) for name in result.summary["files"]]
    review = Path(settings.out).absolute().name + "-review"
    print_closing_lines(written, ["pvlight", "sample", settings.out, Path(settings.out).parent / review])
    if unreadable := result.summary["unreadable"]:
        names = ", ".join(unreadable[:10]) + (", …" if len(unreadable) > 10 else "")
        raise IncompleteError(
            f"The result is incomplete: {names} could not be read. Mend what the warnings name, and the same "
            "command maps what is missing."
        )
