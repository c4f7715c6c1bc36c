"""``pvlight export``: write a calibrated model as one ONNX file."""

from dataclasses import asdict, dataclass

from omegaconf import DictConfig

from pvlight.exporting.exporting import export
from pvlight.jobs.printing import print_closing_lines
from pvlight.jobs.settings import DataSettings, typed


@dataclass
class OptionalDataSettings(DataSettings):
    root: str | None  # type: ignore[assignment]


@dataclass
class ExportSettings:
    checkpoint: str
    out: str
    int8: bool
    data: OptionalDataSettings
    probabilities: bool
    tile_size: int | None
    method: str | None
    threshold: str | None
    trust_checkpoint: bool


def run(cfg: DictConfig) -> None:
    options = asdict(typed(ExportSettings, cfg))
    data = options.pop("data")
    exported = export(options.pop("checkpoint"), data=data.pop("root"), **data, **options)
    print(exported)
    path = exported.path
    following = [
        "pvlight",
        "vectorize",
        "IMAGE",
        path.parent / "map",
        "--checkpoint",
        path,
        "--tta",
        "adaptive",
    ]
    print_closing_lines([path], [] if options["probabilities"] else following)
