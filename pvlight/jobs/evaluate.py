"""``pvlight evaluate``: score a checkpoint and its record on labelled tiles. It fits nothing."""

from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import DictConfig

from pvlight.audit.cautions import shared_groups, unlike_the_record
from pvlight.audit.predicting import count_logits, say_resolution
from pvlight.audit.matching import Outlining, match_arrays
from pvlight.data.loading import load_splits
from pvlight.errors import warn_each
from pvlight.files import atomic_outputs, check_writable
from pvlight.jobs.audit_outputs import DIAGRAM, PAGE, data_cautions, print_audit, write_audit
from pvlight.jobs.labelled import data_set
from pvlight.jobs.prediction import load_model
from pvlight.jobs.settings import DataSettings, PredictionSettings, typed
from pvlight.reports.tables import closing_lines


@dataclass
class EvaluateSettings(PredictionSettings):
    checkpoint: str
    data: DataSettings
    split: str
    calibrate: bool | None


def run(cfg: DictConfig) -> None:
    settings = typed(EvaluateSettings, cfg)
    out, data, split = Path(settings.out), settings.data, settings.split
    report = out / "evaluation.json"
    check_writable(out)
    model = load_model(settings, settings.calibrate)
    card, record = model.card, model.record
    labelled = data_set(data, card.group_pattern)
    tiles = load_splits(labelled, [split])[split]
    say_resolution(tiles, card.gsd)
    cautions = [*model.cautions, *data_cautions(card, tiles, labelled)]
    if record:
        cautions += [
            *shared_groups(tiles, record.groups, "the calibration"),
            *unlike_the_record(tiles, record),
        ]
    model = replace(model, cautions=warn_each(*cautions))

    counted = count_logits(model.predictor, tiles, card.gsd)
    (matched,) = match_arrays(
        counted.logits[counted.tta], card.gsd, [Outlining(model.scaler, model.threshold)]
    )
    with atomic_outputs(out) as stage:
        audit = write_audit(
            stage / report.name, model, counted, matched, split, len(tiles), fitted_here=False
        )
    print_audit(audit)
    following = ["pvlight", "vectorize", "IMAGE", out.parent / "arrays", "--checkpoint", settings.checkpoint]
    print(closing_lines([report, out / DIAGRAM, out / PAGE], following))
