"""``pvlight evaluate``: score a checkpoint and its record on labelled tiles. It fits nothing."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from pvlight.audit.counting import count_logits, say_resolution
from pvlight.audit.figures import audit_figures
from pvlight.data.tiles import load_splits
from pvlight.files import atomic_outputs, check_writable
from pvlight.jobs.audit_outputs import DIAGRAM, print_audit, write_audit
from pvlight.jobs.prediction import load_model, warn_if_synthetic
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
    card, predictor, record = model.card, model.predictor, model.record
    tiles = load_splits(Path(data.root), [split], data.gsd, data.group_pattern or card.group_pattern)[split]
    say_resolution(tiles, card.gsd)
    warn_if_synthetic(card, all(tile.synthetic for tile in tiles))

    figures = audit_figures(count_logits(predictor, tiles, card.gsd)[predictor.tta], record, model.threshold)
    with atomic_outputs(out) as stage:
        write_audit(
            stage / report.name,
            figures,
            checkpoint_sha256=model.sha256,
            split=split,
            tiles=len(tiles),
            tta=predictor.tta,
            record_tta=record and record.tta,
            tile_size=predictor.tile_size,
            gsd=card.gsd,
            unreliable=record and record.unreliable,
        )
    print_audit(figures)
    following = ["pvlight", "vectorize", "IMAGE", out.parent / "arrays", "--checkpoint", settings.checkpoint]
    print(closing_lines([report, out / DIAGRAM], following))
