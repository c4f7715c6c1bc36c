"""``pvlight calibrate``: fit the scalers and thresholds, and write a calibrated copy of the checkpoint."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from pvlight.audit.predicting import say_resolution
from pvlight.audit.fitting import calibrate_checkpoint
from pvlight.calibration.thresholds import OPERATING_POINTS
from pvlight.checkpoints.card import ModelCard
from pvlight.checkpoints.io import file_sha256, read_checkpoint, write_checkpoint
from pvlight.checkpoints.records import RECORDS_KEY
from pvlight.data.loading import load_splits
from pvlight.data.tiles import check_both_classes, typical_gsd, typical_tile_size
from pvlight.errors import warn_each
from pvlight.files import atomic_outputs, check_not_overwritten, check_writable
from pvlight.jobs.audit_outputs import DIAGRAM, PAGE, data_cautions, print_audit, write_audit
from pvlight.jobs.labelled import data_set, mask_overrides
from pvlight.jobs.prediction import Model, check_network_settings, threshold_for
from pvlight.jobs.settings import DataSettings, PredictionSettings, typed
from pvlight.jobs.thresholds import parse_threshold
from pvlight.jobs.weights import ModelSettings, adopt
from pvlight.inference.predictor import Predictor
from pvlight.models.segmenter import checkpoint_of
from pvlight.reports.tables import closing_lines

log = logging.getLogger(__name__)


@dataclass
class CalibrateSettings(PredictionSettings):
    checkpoint: str
    tta: str
    method: str
    data: DataSettings
    split: str
    model: ModelSettings | None = None


def run(cfg: DictConfig) -> None:
    settings = typed(CalibrateSettings, cfg)
    out, source, data, split = Path(settings.out), Path(settings.checkpoint), settings.data, settings.split
    report, calibrated = out / "calibration.json", out / "calibrated.ckpt"
    device, dtype = check_network_settings(settings, fits=True)
    parse_threshold(settings.threshold, OPERATING_POINTS)
    model_gsd = settings.model.gsd if settings.model else None
    check_writable(out)
    check_not_overwritten(source, [calibrated])

    original, sha256 = read_checkpoint(source, settings.trust_checkpoint), file_sha256(source)
    segmenter, architecture, own = adopt(original, settings.model)
    labelled = data_set(data, own.group_pattern if own else None)
    tiles = load_splits(labelled, [split])[split]
    check_both_classes(split, tiles)
    gsd = model_gsd or (own and own.gsd) or typical_gsd(tiles)
    tile_size = settings.tile_size or (own.tile_size if own else typical_tile_size(tiles, gsd))
    card = ModelCard(
        architecture,
        tile_size,
        gsd,
        labelled.group_pattern,
        bool(own and own.synthetic),
        own.train_groups if own else [],
    )
    if own is None:
        log.info("Assuming that it was trained on tiles of %d px; --tile-size sets another size.", tile_size)
    if gsd and not (model_gsd or (own and own.gsd)):
        log.info("Assuming that the weights suit the tiles' %g m per pixel; model.gsd sets another GSD.", gsd)
    say_resolution(tiles, gsd)
    cautions = warn_each(*data_cautions(card, tiles, labelled))

    checkpoint = checkpoint_of(segmenter, card)
    if own and RECORDS_KEY in original:
        checkpoint[RECORDS_KEY] = original[RECORDS_KEY]
    predictor = Predictor(segmenter, tile_size, settings.tta, device, dtype)
    threshold_of = partial(threshold_for, settings.threshold)
    record, counted, matched = calibrate_checkpoint(
        checkpoint, predictor, tiles, gsd, settings.method, threshold_of
    )
    if record.unreliable:
        cautions.append(f"The calibration is unreliable: {record.unreliable}.")
    model = Model(sha256, card, predictor, record, threshold_of(record), cautions)
    with atomic_outputs(out) as stage:
        write_checkpoint(stage / calibrated.name, checkpoint)
        audit = write_audit(stage / report.name, model, counted, matched, split, len(tiles), fitted_here=True)
    print_audit(audit)
    if settings.threshold:
        log.info("--threshold does not become the default. Give it to evaluate and vectorize as well.")
    following = ["pvlight", "evaluate", data.root, calibrated, out / "evaluation", *mask_overrides(data)]
    print(closing_lines([report, calibrated, out / DIAGRAM, out / PAGE], following))
