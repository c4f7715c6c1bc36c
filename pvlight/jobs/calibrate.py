"""``pvlight calibrate``: fit the scalers and thresholds, and write a calibrated copy of the checkpoint."""

import logging
from dataclasses import asdict, dataclass
from pathlib import Path

from omegaconf import DictConfig

from pvlight.audit.auditing import calibrate
from pvlight.audit.result import calibrated_name
from pvlight.checkpoints.storage import is_onnx
from pvlight.files import check_not_overwritten, check_writable
from pvlight.jobs.printing import evaluate_command, print_closing_lines
from pvlight.jobs.settings import DataSettings, NetworkSettings, typed
from pvlight.models.adopting import ModelSettings

log = logging.getLogger(__name__)


@dataclass
class CalibrateSettings(NetworkSettings):
    checkpoint: str
    threshold: str | None
    data: DataSettings
    split: str
    model: ModelSettings | None = None


def run(cfg: DictConfig) -> None:
    settings = typed(CalibrateSettings, cfg)
    options = asdict(settings)
    out, checkpoint, data = Path(options.pop("out")), options.pop("checkpoint"), options.pop("data")
    calibrated = out / calibrated_name(is_onnx(checkpoint))
    check_writable(out)
    check_not_overwritten(Path(checkpoint), [calibrated])
    audit = calibrate(data.pop("root"), checkpoint, architecture=options.pop("model"), **data, **options)
    written = audit.write(out)
    print(audit)
    if settings.threshold:
        log.info("--threshold does not become the default. Give it to evaluate and vectorize as well.")
    print_closing_lines(written, evaluate_command(settings.data, calibrated))
