"""``pvlight evaluate``: score a checkpoint and its record on labelled tiles. It fits nothing."""

from dataclasses import asdict, dataclass
from pathlib import Path

from omegaconf import DictConfig

from pvlight.audit.auditing import evaluate
from pvlight.files import check_writable
from pvlight.jobs.printing import print_closing_lines
from pvlight.jobs.settings import DataSettings, NetworkSettings, typed


@dataclass
class EvaluateSettings(NetworkSettings):
    checkpoint: str
    threshold: str | None
    calibrate: bool | None
    data: DataSettings
    split: str


def run(cfg: DictConfig) -> None:
    options = asdict(typed(EvaluateSettings, cfg))
    out, checkpoint, data = Path(options.pop("out")), options.pop("checkpoint"), options.pop("data")
    check_writable(out)
    audit = evaluate(data.pop("root"), checkpoint, **data, **options)
    written = audit.write(out)
    print(audit)
    print_closing_lines(
        written, ["pvlight", "vectorize", "IMAGE", out.parent / "map", "--checkpoint", checkpoint]
    )
